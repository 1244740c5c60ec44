"""Views and writes on a real cluster, whose workers cache, write and die."""

import os

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray
from distributed import get_task_stream

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.store.spec.shards import ShardWriter
from tests.cluster.test_cluster import die_once, until
from tests.helpers import assert_same, contents, read_with_tensorstore, read_with_zarr, write_hdf5

pytestmark = pytest.mark.slow


@pytest.fixture
def only_workers_write(monkeypatch):
    def refuse(*_):
        raise AssertionError("the client has written a chunk")

    monkeypatch.setattr(ShardWriter, "add", refuse)


def test_views_use_each_workers_cache_and_count_in_stats(client, store, data):
    ds, one = chunkflow.open_dataset(store), {"workers": list(client.nthreads())[:1]}
    assert client.compute(ds["id"].sum(), **one).result() == data["id"].sum()
    first = ds.stats
    assert (first.hits, first.misses) == (0, 101)
    assert client.compute(ds["id"][:20].max(), **one).result() == 19
    assert (ds.stats.hits, ds.stats.bytes_read) == (2, first.bytes_read)
    assert_same(ds.to_xarray()["x"].compute(), data["x"])
    assert ds.to_dask_dataframe()["id"].sum().compute() == data["id"].sum()
    assert_same(xarray.open_dataset(store, engine="chunkflow", chunks=500)["x"].values, data["x"])


def test_workers_let_go_of_a_file_that_a_view_has_read(client, tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"x": np.arange(9)}, compression="lzf")
    with chunkflow.open_dataset(path) as ds:
        assert ds["x"].sum().compute() == 36

    def is_free():
        try:
            h5py.File(path, "r+").close()
        except OSError:
            return False
        return True

    until(is_free)


def test_workers_add_columns_with_the_default_client(hdf5, data, target, request):
    chunkflow.convert(hdf5, target)
    request.getfixturevalue("only_workers_write")
    request.getfixturevalue("client")
    x = chunkflow.open_dataset(target)["x"].rechunk((300, -1, -1)).persist()
    pids = x.map_blocks(lambda block: np.full(len(block), os.getpid()), drop_axis=(1, 2), dtype=int)
    chunkflow.add_columns(target, {"x": x * 2, "pid": pids}, overwrite=True)
    assert_same(read_with_tensorstore(target, "x"), data["x"] * 2)
    assert os.getpid() not in read_with_zarr(target, "pid")
    assert not list(target.glob("*scratch*"))


@pytest.mark.parametrize("is_remote", [False, True])
def test_workers_write_datasets_results_and_further_rows(
    client, ds, hdf5, data, target, only_workers_write, request, is_remote
):
    bucket = request.getfixturevalue("bucket") if is_remote else None
    where, access = (f"{bucket.url}/a.zarr", bucket.access) if bucket else (target, {})

    def even(part):
        return {"id": part["id"][::2], "text": list(map(str, part["id"][::2]))}

    ds.map_partitions(even, client, rows=100, target=where, **access)
    assert chunkflow.open_dataset(where, **access).take([-1])["text"] == "1002"
    chunkflow.convert(ds.subset(slice(500)), where, overwrite=True, client=client, **access)
    chunkflow.convert(hdf5, where, append=True, client=client, **access)
    found = chunkflow.open_dataset(where, **access).take(slice(None))
    assert_same(found["x"], np.concatenate([data["x"][:500], data["x"]]))
    assert chunkflow.verify(where, **access)


def test_writes_outlive_a_worker(client, ds, data, target, tmp_path):
    def dying(flag):
        def function(values):
            die_once(tmp_path / flag)
            return values

        return function

    ds.map_partitions(dying("a"), client, rows=100, target=target)
    lazy = da.arange(1003, chunks=100)
    chunkflow.add_columns(
        target, {"n": lazy.map_blocks(dying("b"), meta=lazy._meta)}, client=client
    )
    assert_same(read_with_zarr(target, "x"), data["x"])
    assert_same(read_with_zarr(target, "n"), data["id"])
    assert chunkflow.verify(target)


def test_a_graph_that_raises_on_a_worker_changes_nothing(client, hdf5, target):
    chunkflow.convert(hdf5, target)
    before, lazy = contents(target), da.arange(1003, chunks=100)
    failing = lazy.map_blocks(lambda block: block + 1 // (900 - int(block[0])), meta=lazy._meta)
    with pytest.raises(ChunkflowError, match="ZeroDivisionError"):
        chunkflow.add_columns(target, {"w": failing}, client=client)
    assert contents(target) == before


def test_short_items_share_tasks_and_keep_their_order_up_to_an_error(client, ds):
    def first_id(part):
        return 0 // (900 - int(part["id"][0])) + int(part["id"][0])

    found = []
    with get_task_stream(client) as stream, pytest.raises(ChunkflowError, match="rows 900 to 900"):
        found.extend(ds.map_partitions(first_id, client, rows=1))
    assert found == list(range(900))
    assert len(stream.data) < 450
