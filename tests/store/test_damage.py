"""A damaged store is an error that names the file, never a fill value."""

import shutil
from pathlib import Path
from random import Random

import h5py
import numpy as np
import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from tests.formats.kinds import STORES, unpack
from tests.helpers import assert_rows, flip, spelled, write_hdf5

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


@pytest.mark.parametrize("most_held_open", [0, 1000])
def test_a_store_replaced_during_an_epoch(copy, data, tmp_path, monkeypatch, most_held_open):
    monkeypatch.setattr("chunkflow.store.read.folder._MOST_HELD_OPEN", most_held_open)
    other = write_hdf5(tmp_path / "other.h5", {name: values + 1 for name, values in data.items()})
    ds = chunkflow.open_dataset(copy)
    batches = iter(ds.batches(10, shuffle=True, shuffle_window=2, row_index="row"))
    received = [next(batches)]
    chunkflow.convert(other, copy, chunks=10, shards=100, overwrite=True)
    with pytest.raises(ChunkflowError, match=f"{copy} was replaced or removed"):
        received += batches
    for batch in received:
        assert_rows(batch, data, batch["row"])


@pytest.mark.parametrize("name", STORES)
def test_harm_to_any_file_of_any_kind_of_store_gives_its_data_or_names_the_file(tmp_path, name):
    store, random = unpack(1, tmp_path) / f"{name}.zarr", Random(name)
    expected = spelled(chunkflow.load(store, ""))
    files = sorted(filter(Path.is_file, store.rglob("*")))
    documents = [file for file in files if file.name == "zarr.json" and file.parent != store]
    shards = [file for file in files if file.name != "zarr.json"]
    for file in [store / "zarr.json", random.choice(documents), *random.choices(shards, k=2)]:
        content = file.read_bytes()
        for harm in ("deleted", "truncated", "flipped"):
            if harm == "deleted":
                file.unlink()
            elif harm == "truncated":
                file.write_bytes(content[: random.randrange(len(content))])
            else:
                flip(file, random.randrange(len(content)))
            found = outcome(lambda: spelled(chunkflow.load(store, "")))
            assert found == expected or names(file, found), (file, harm)
            assert names(file, outcome(lambda: chunkflow.verify(store).problems)), (file, harm)
            file.write_bytes(content)


def outcome(read):
    try:
        return read()
    except ChunkflowError as error:
        return str(error)


def names(file, message):
    return str(file) in str(message) or f"{file.parent} is a folder, but no Zarr" in str(message)


@pytest.mark.slow
def test_no_flipped_bit_of_the_root_changes_what_is_read(tmp_path, target):
    source = write_hdf5(tmp_path / "in.h5", {"__x": np.array([b"\xe9"], object), "y": [7]})
    root = chunkflow.convert(source, target).target / "zarr.json"
    content, expected = root.read_bytes(), spelled(chunkflow.load(target))
    for position in range(len(content)):
        flip(root, position)
        found = outcome(lambda: spelled(chunkflow.load(target)))
        assert found == expected or names(root, found), content[: position + 1][-40:]
        root.write_bytes(content)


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
