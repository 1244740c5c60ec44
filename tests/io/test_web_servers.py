"""Web servers that answer in their own ways, and proxies in front of them."""

import socket

import numpy as np
import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import assert_rows, joined, run_python
from tests.servers import Reply

pytestmark = pytest.mark.slow

# As long as a chunk, so that nothing but its kind gives it away.
PAGE = Reply(200, {"Content-Type": "text/html"}, b"<!DOCTYPE html>Please sign in".ljust(500))
LAYOUTS = {
    "chunks": {"compressors": None},
    "shards": {"shards": (1000,)},
    "small shards": {"shards": (500,), "compressors": None},
    "shards for zarr-python": {"shards": (1000,), "compressors": zarr.codecs.GzipCodec()},
    "chunks for zarr-python": {"compressors": zarr.codecs.GzipCodec()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_page_in_place_of_a_shard_or_chunk_is_an_error(bucket, tmp_path, target, layout):
    values = np.arange(2000).astype("u1")
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(500,), **LAYOUTS[layout])
    bucket.upload(tmp_path / "a.zarr")
    bucket.proxy.fault = lambda request: PAGE if request.path.endswith("/c/1") else None
    url, message = f"{bucket.http}/a.zarr", "a web page in place of http.*/a.zarr/c/1"
    for folder in (None, tmp_path):
        with pytest.raises(ChunkflowError, match=message):
            chunkflow.open_dataset(url, cache_dir=folder).take(slice(None))
    with pytest.raises(ChunkflowError, match=message):
        chunkflow.convert(url, target, skip_unreadable=True)


def test_pages_for_folders_and_data_that_is_html_do_no_harm(bucket, tmp_path):
    values = np.frombuffer(PAGE.content, "u1")
    zarr.create_array(tmp_path / "a.zarr", data=values, compressors=None)
    bucket.upload(tmp_path / "a.zarr")
    bucket.proxy.fault = lambda request: PAGE if request.path.endswith("a.zarr") else None
    found = chunkflow.open_dataset(f"{bucket.http}/a.zarr").take(slice(None))
    assert_rows(found, {"data": values}, ...)


@pytest.mark.parametrize("answer", ["no ranges", 400, 416])
def test_a_server_need_not_count_from_the_end_of_a_file(bucket, store, data, answer):
    bucket.upload(store)
    bucket.proxy.fault = lambda request: answer if "=-" in (request.range or "") else None
    ds = chunkflow.open_dataset(f"{bucket.http}/data.zarr", columns="x")
    ds.take([0])
    bucket.requests()
    assert_rows(joined(ds.batches(500)), {"x": data["x"]}, ...)
    assert not any("=-" in (request.range or "") for request in bucket.requests())


def test_the_environment_s_proxy_is_used_but_not_for_the_hosts_it_excepts(bucket, hdf5):
    bucket.upload(hdf5)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        options = {"s3": bucket.access["storage_options"] | {"endpoint_url": nowhere}}
        script = f"""if True:
            import os, chunkflow
            def show(url):
                print(chunkflow.open_dataset(url, storage_options={options}).take([7])["id"])
            os.environ["http_proxy"] = {bucket.proxy.url!r}
            show("{nowhere}/{bucket.name}/data.h5")
            show("{bucket.url}/data.h5")
            os.environ.update(http_proxy={nowhere!r}, no_proxy="127.0.0.1")
            show("{bucket.http}/data.h5")
        """
        result = run_python("-c", script)
    assert (result.returncode, result.stdout) == (0, "[7]\n" * 3), result.stderr
