"""The store of an Icechunk session."""

import pickle

import numpy as np
import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import assert_rows, joined, needs

pytestmark = pytest.mark.extras

needs("icechunk")


@pytest.fixture
def repository(tmp_path):
    import icechunk

    return icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path / "ice")))


@pytest.mark.parametrize(
    "layout", [{}, {"shards": (500,)}, {"shards": (500,), "compressors": zarr.codecs.GzipCodec()}]
)
def test_a_snapshot_is_a_source(repository, layout, target, tmp_path):
    session = repository.writable_session("main")
    group = zarr.open_group(session.store, attributes={"title": "ice"})
    group.create_array("id", data=np.arange(1003), chunks=(100,), **layout)
    gaps = group.create_array(
        "in/gaps", shape=(1003,), dtype="i2", chunks=(100,), fill_value=7, **layout
    )
    gaps[600:610] = 1
    session.commit("first")
    store = repository.readonly_session("main").store
    expected = {name: zarr.open_group(store, mode="r")[name][:] for name in ("id", "in/gaps")}
    opened = [chunkflow.open_dataset(store, cache_dir=folder) for folder in (None, tmp_path)]

    later = repository.writable_session("main")
    zarr.open_array(later.store, path="id")[:] = -1
    later.commit("second")
    for ds in (*opened, pickle.loads(pickle.dumps(opened[0]))):
        assert_rows(joined(ds.batches(300)), expected, ...)
    chunkflow.convert(store, target)
    assert_rows(copy := zarr.open_group(target), expected, ...)
    assert copy.attrs["title"] == "ice"
    assert chunkflow.verify(target, store).problems == []
    newest = chunkflow.open_dataset(repository.readonly_session("main").store, cache_dir=tmp_path)
    assert newest.take([5])["id"] == -1


def test_a_session_is_refused_as_a_target_before_any_write(repository, hdf5):
    session = repository.writable_session("main")
    for write in (
        lambda: chunkflow.convert(hdf5, session.store),
        lambda: chunkflow.Writer(session.store).append({"x": [1]}),
        lambda: chunkflow.save({"x": np.arange(3)}, session.store),
    ):
        with pytest.raises(ChunkflowError, match="can only be read"):
            write()
    assert not session.has_uncommitted_changes
