"""Google Cloud Storage and Azure, against their emulators on loopback."""

import base64
import json
import socket
import sys
import uuid
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import unquote

import fsspec
import h5py
import numpy as np
import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import ROOT, assert_rows, assert_same, joined, needs, run_python, write_hdf5
from tests.servers import SECRET, Proxy, Reply, running

pytestmark = pytest.mark.extras

needs("adlfs", "gcsfs", "gcp_storage_emulator")
AZURITE = ROOT / "build/azurite/node_modules/.bin/azurite-blob"
if not AZURITE.exists():
    pytest.skip("needs Azurite, which `make test-all` installs", allow_module_level=True)

ACCOUNT, ACCOUNT_KEY = "tester", base64.b64encode(SECRET.encode()).decode()
LAYOUT = {"chunks": 100, "shards": 600}


class Cloud(NamedTuple):
    """A test's own bucket or container. `files` is the service's own client."""

    url: str
    proxy: Proxy
    files: fsspec.AbstractFileSystem
    access: dict

    def upload(self, path):
        for file in filter(lambda each: each.is_file(), [path, *path.rglob("*")]):
            self.files.pipe_file(f"{self.url}/{file.relative_to(path.parent)}", file.read_bytes())
        return f"{self.url}/{path.name}"


def options_for(protocol, endpoint):
    if protocol == "gs":
        return {"endpoint_url": endpoint, "token": "anon", "project": "test"}
    account = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY}"
    return {"connection_string": f"{account};BlobEndpoint={endpoint}/{ACCOUNT}"}


@pytest.fixture(scope="module")
def gcs_proxy():
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory"]
    with running(*command, "--host", "127.0.0.1", "--port") as port, Proxy(port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def azure_proxy():
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    command = [AZURITE, *flags, "--blobHost", "127.0.0.1", "--blobPort"]
    accounts = f"{ACCOUNT}:{ACCOUNT_KEY}"
    with running(*command, AZURITE_ACCOUNTS=accounts) as port, Proxy(port) as proxy:
        yield proxy


@contextmanager
def new_cloud(protocol, proxy):
    options, name = options_for(protocol, proxy.url), f"bucket-{uuid.uuid4().hex}"
    files = fsspec.filesystem(protocol, **options, use_listings_cache=False)
    if protocol == "gs":
        body, kind = json.dumps({"name": name}), {"Content-Type": "application/json"}
        assert proxy.forward("POST", "/storage/v1/b?project=test", body, kind).status == 200
    else:
        container = files.service_client.create_container
        fsspec.asyn.sync(files.loop, container, name, public_access="blob")
    proxy.requests = []
    yield Cloud(f"{protocol}://{name}", proxy, files, {"storage_options": options})
    proxy.fault = lambda _: None


@pytest.fixture
def gcs(gcs_proxy, short_pauses):
    with new_cloud("gs", gcs_proxy) as cloud:
        yield cloud


@pytest.fixture
def azure(azure_proxy, short_pauses):
    with new_cloud("az", azure_proxy) as cloud:
        yield cloud


@pytest.fixture(params=["gcs", "azure"])
def cloud(request):
    return request.getfixturevalue(request.param)


def assert_holds(cloud, url, data, folder):
    """zarr-python reads a download of it."""
    for key in cloud.files.find(url):
        (file := folder / key).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(cloud.files.cat_file(key))
    group = zarr.open_group(folder / url.partition("://")[2], mode="r", use_consolidated=False)
    members = group.members(max_depth=None)
    arrays = {name: member for name, member in members if isinstance(member, zarr.Array)}
    assert sorted(arrays) == sorted(data)
    assert_rows({name: array[:] for name, array in arrays.items()}, data, ...)


def test_a_store_is_converted_replaced_appended_to_and_exported(cloud, hdf5, data, tmp_path):
    source, url = cloud.upload(hdf5), f"{cloud.url}/out.zarr"
    chunkflow.convert(write_hdf5(tmp_path / "old.h5", {"old": [1]}), url, **cloud.access)
    with pytest.raises(ChunkflowError, match="already exists"):
        chunkflow.convert(source, url, **cloud.access)
    chunkflow.convert(source, url, overwrite=True, **LAYOUT, **cloud.access)
    assert_holds(cloud, url, data, tmp_path / "replaced")
    assert chunkflow.verify(url, hdf5, **cloud.access).problems == []

    with chunkflow.Writer(url, mode="append", **cloud.access) as writer:
        writer.append({name: values[:300] for name, values in data.items()})
    longer = {name: np.concatenate([values, values[:300]]) for name, values in data.items()}
    assert_holds(cloud, url, longer, tmp_path / "appended")
    assert_rows(joined(chunkflow.open_dataset(url, **cloud.access).batches(500)), longer, ...)

    chunkflow.export(url, f"{cloud.url}/back.h5", **cloud.access)
    (back := tmp_path / "back.h5").write_bytes(cloud.files.cat_file(f"{cloud.url}/back.h5"))
    with h5py.File(back) as file:
        assert_rows(file, longer, ...)


def test_odd_names_are_kept(cloud, tmp_path):
    arrays = {"odd #name?/50% é": np.arange(9), "a b+c": np.arange(9) * 2}
    url = f"{cloud.url}/out.zarr"
    chunkflow.convert(write_hdf5(tmp_path / "in.h5", arrays), url, **cloud.access)
    assert_rows(chunkflow.load(url, **cloud.access), {"a b+c": arrays["a b+c"]}, ...)
    assert_rows(chunkflow.open_dataset(url, **cloud.access).take(slice(None)), arrays, ...)


def test_globs_and_other_programs_stores_are_read(cloud, tmp_path, data):
    for number in (10, 2):
        cloud.upload(write_hdf5(tmp_path / f"part{number}.h5", {"id": [number]}))
    parts = chunkflow.open_dataset(f"{cloud.url}/part*.h5", **cloud.access)
    assert parts.take([0, 1])["id"].tolist() == [2, 10]
    group = zarr.open_group(tmp_path / "foreign.zarr", mode="w")
    group.create_array("id", data=data["id"], chunks=(100,), shards=(600,))
    group.create_array("id2", shape=(1003,), dtype="i2", chunks=(600,), fill_value=7)[:5] = 1
    ds = chunkflow.open_dataset(cloud.upload(tmp_path / "foreign.zarr"), **cloud.access)
    assert_rows(joined(ds.batches(500)), {name: group[name][:] for name in group}, ...)


def test_a_changed_file_is_an_error_and_never_comes_from_the_cache(cloud, tmp_path):
    def opened(value):
        url = cloud.upload(write_hdf5(tmp_path / "in.h5", {"x": np.full(10**5, value)}))
        return chunkflow.open_dataset(url, cache_dir=tmp_path, **cloud.access)

    stale = opened(0)
    assert [opened(value).take([5])["x"] for value in (1, 2)] == [1, 2]
    with pytest.raises(ChunkflowError, match="has changed since it was opened"):
        stale.take([5])


def test_what_is_missing_is_named(cloud, hdf5):
    with pytest.raises(ChunkflowError, match="neither a file nor a Zarr store"):
        chunkflow.open_dataset(f"{cloud.url}/nothing", **cloud.access)
    with pytest.raises(ChunkflowError, match="its bucket does not exist"):
        chunkflow.convert(hdf5, f"{cloud.url}-no/out.zarr", **cloud.access)


@pytest.mark.parametrize(
    ("status", "attempts", "message"), [(403, 1, "Check the credentials"), (503, 8, "8 times")]
)
def test_a_denial_is_tried_once_and_a_failure_eight_times(cloud, hdf5, status, attempts, message):
    ds = chunkflow.open_dataset(cloud.upload(hdf5), columns="id", **cloud.access)
    ds.take([0], cache=False)
    cloud.proxy.requests, cloud.proxy.fault = [], lambda _: status
    with pytest.raises(ChunkflowError, match=message) as error:
        ds.take([0], cache=False)
    assert len(cloud.proxy.requests) == attempts
    assert ACCOUNT_KEY not in str(error.value)
    with pytest.raises(ChunkflowError, match=message):
        chunkflow.open_dataset(f"{cloud.url}/data.h5", **cloud.access)


def test_the_environment_s_proxy_is_used_and_a_forked_child_ends(cloud, hdf5):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        options = options_for(cloud.url[:2], f"http://127.0.0.1:{deaf.getsockname()[1]}")
        script = f"""if True:
            import os, sys, chunkflow
            os.environ["http_proxy"] = {cloud.proxy.url!r}
            ds = chunkflow.open_dataset({cloud.upload(hdf5)!r}, storage_options={options})
            if child := os.fork():
                os.waitpid(child, 0)
            print(ds.take([7])["id"])
        """
        result = run_python("-c", script)
    assert (result.returncode, result.stdout) == (0, "[7]\n[7]\n"), result.stderr


def test_a_replacement_on_azure_does_not_rely_on_copies_that_are_pending(
    azure, hdf5, data, tmp_path
):
    """The emulator ends a copy at once. Azure may answer first, and fail when its source goes."""
    url = f"{azure.url}/out.zarr"
    chunkflow.convert(write_hdf5(tmp_path / "old.h5", {"old": [1]}), url, **azure.access)

    def fault(request):
        if "x-ms-copy-source" in request.headers:
            return Reply(202, {"x-ms-copy-status": "pending"})
        is_late = request.method == "PUT" and "out.zarr/x/c/1" in unquote(request.path)
        return 403 if is_late and is_stopped else None

    azure.proxy.fault, is_stopped = fault, True
    with pytest.raises(ChunkflowError, match="credentials"):
        chunkflow.convert(hdf5, url, overwrite=True, **LAYOUT, **azure.access)
    with pytest.raises(ChunkflowError, match="unfinished"):
        chunkflow.open_dataset(url, **azure.access)
    is_stopped = False
    chunkflow.convert(hdf5, url, overwrite=True, **LAYOUT, **azure.access)
    assert_holds(azure, url, data, tmp_path / "copy")


def test_shards_are_read_from_the_web_address_of_an_azure_container(azure, hdf5, data):
    chunkflow.convert(hdf5, f"{azure.url}/out.zarr", **LAYOUT, **azure.access)
    ds = chunkflow.open_dataset(f"{azure.proxy.url}/{ACCOUNT}/{azure.url[5:]}/out.zarr")
    assert_same(joined(ds.batches(500))["x"], data["x"])
