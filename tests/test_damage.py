"""A damaged store is an error that names the file, never a fill value."""

import json
import shutil

import h5py
import numpy as np
import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import flip, write_hdf5

DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "bit in a chunk": lambda path: flip(path, 40),
    "bit in the index": lambda path: flip(path, -20),
}


@pytest.fixture
def copy(store, target):
    return shutil.copytree(store, target)


@pytest.mark.parametrize("budget", ["1GiB", "400KiB"])
@pytest.mark.parametrize("column", ["x", "nested/tokens"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_shard(copy, column, damage, budget):
    (shard,) = (path for path in (copy / column / "c" / "3").rglob("*") if path.is_file())
    damage(shard)
    ds = chunkflow.open_dataset(copy, memory_budget=budget)
    for read in (
        lambda: list(ds.batches(64)),
        lambda: ds.take([300]),
        ds.partitions(count=1)[0].load,
    ):
        with pytest.raises(
            ChunkflowError, match=rf"rows 3\d0 to 3\d9 of column '{column}'"
        ) as error:
            read()
        assert str(shard) in str(error.value)
    with pytest.raises(ChunkflowError, match=str(shard)):
        ds[column].compute()
    assert ds.take([299])["id"] == [299]


def test_a_lost_array_is_not_just_left_out(copy):
    shutil.rmtree(copy / "nested")
    with pytest.raises(ChunkflowError, match="nested/tokens/c/0/0 is missing"):
        chunkflow.open_dataset(copy).take([0])


def test_a_group_opened_by_its_path_is_checked_like_the_store(copy):
    (copy / "nested/tokens/c/0/0").unlink()
    with pytest.raises(ChunkflowError, match="is missing"):
        chunkflow.open_dataset(copy / "nested").take([0])


def test_damaged_metadata(copy):
    (copy / "zarr.json").write_text('{"zarr_form')
    with pytest.raises(ChunkflowError, match=r"zarr\.json is damaged"):
        chunkflow.open_dataset(copy)


def test_a_later_format_is_refused(copy):
    document = json.loads((copy / "zarr.json").read_text())
    document["attributes"]["chunkflow"]["version"] = 2
    (copy / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(ChunkflowError, match="Upgrade chunkflow"):
        chunkflow.open_dataset(copy)


def test_a_store_replaced_during_an_epoch(copy, hdf5):
    batches = iter(chunkflow.open_dataset(copy).batches(10, shuffle=True, shuffle_window=2))
    next(batches)
    chunkflow.convert(hdf5, copy, chunks=10, shards=100, overwrite=True)
    with pytest.raises(ChunkflowError, match="replaced or removed"):
        list(batches)


@pytest.mark.parametrize("compressor", [None, zarr.codecs.BloscCodec(), zarr.codecs.ZstdCodec()])
def test_a_chunk_of_the_wrong_size_in_a_store_without_checksums(target, compressor):
    for name, rows in (("x", 8), ("short", 4)):
        zarr.create_array(
            target, name=name, data=np.arange(1, 9), chunks=(rows,), compressors=compressor
        )
    shutil.copy(target / "short/c/0", target / "x/c/0")
    with pytest.raises(ChunkflowError, match="holds 32 bytes instead of 64"):
        chunkflow.open_dataset(target, columns="x").take([7])


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"fletcher32": True}])
def test_a_damaged_hdf5_chunk(tmp_path, target, options):
    source = write_hdf5(tmp_path / "in.h5", {"x": np.arange(3000)}, chunks=(1000,), **options)
    with h5py.File(source) as file:
        offset = file["x"].id.get_chunk_info(1).byte_offset
    flip(source, offset + 50)
    with pytest.raises(ChunkflowError, match=r"'x' in .*in\.h5 is damaged"):
        chunkflow.convert(source, target)
    assert not target.exists()
