"""Past a limit, the refusal names it, and comes before the memory is taken."""

import json
import tracemalloc
from contextlib import contextmanager

import h5py
import numpy as np
import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.base import limits
from chunkflow.base.sizes import MiB
from tests.helpers import ROOT, write_hdf5


@contextmanager
def refused(words):
    tracemalloc.start()
    try:
        with pytest.raises(ChunkflowError, match=words):
            yield
        assert tracemalloc.get_traced_memory()[1] < 4 * MiB
    finally:
        tracemalloc.stop()


@pytest.fixture(autouse=True, scope="module")
def imported(store):
    """So that no module counts as memory of the job."""
    chunkflow.load(store)


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(("name", "depth"), [("g", 5000), ("n" * 250, 20)], ids=["deep", "long"])
def test_a_path(tmp_path, target, name, depth):
    with h5py.File(source := write_hdf5(tmp_path / "in.h5", {"x": [1]}), "a") as file:
        file[f"{name}/" * depth + "x"] = [2]
    with refused("over 200 names or 3,000 bytes"):
        chunkflow.convert(source, target)
    assert chunkflow.open_dataset(source, columns="x").take([0])["x"] == [1]


def test_the_deepest_path_is_converted(tmp_path, target):
    path = "g/" * (limits.MOST_NAMES - 1) + "x"
    chunkflow.convert(write_hdf5(tmp_path / "in.h5", {path: [7]}), target)
    assert chunkflow.load(target, path) == [7]


@pytest.mark.parametrize("shape", ["flat", "spread", "fields", "npz"])
def test_the_number_of_objects(tmp_path, target, monkeypatch, shape):
    names = [f"{n // 10}/{n}" if shape == "spread" else f"n{n}" for n in range(101)]
    arrays = dict.fromkeys(names, (1,))
    if shape == "npz":
        np.savez(source := tmp_path / "in.npz", **arrays)
    else:
        arrays = {"t": np.zeros(1, [(n, "i1") for n in names])} if shape == "fields" else arrays
        source = write_hdf5(tmp_path / "in.h5", arrays)
    monkeypatch.setattr(limits, "MOST_OBJECTS", 100)
    with pytest.raises(ChunkflowError, match="over 100 groups, arrays and links"):
        chunkflow.convert(source, target)
    if shape == "spread":
        assert chunkflow.open_mapping(source)["0"]["7"] == [1]


@pytest.mark.parametrize("kind", ["numbers", "text"])
def test_an_attribute(tmp_path, target, kind):
    size = limits.MOST_ATTRIBUTE_NBYTES + 1
    with h5py.File(source := tmp_path / "in.h5", "w", libver="latest") as file:
        file["x"], file.attrs["huge"] = [1], "?" * size if kind == "text" else np.ones(size, "u1")
    words = "/@huge: it takes 16 MiB, and the limit"
    with refused(words) if kind == "numbers" else pytest.raises(ChunkflowError, match=words):
        chunkflow.convert(source, target)
    with pytest.warns(UserWarning, match="attrs lacks 'huge'"):
        chunkflow.open_dataset(source)
    assert list(chunkflow.convert(source, target, skip_unreadable=True).skipped) == ["/@huge"]


@pytest.mark.parametrize("depth", [limits.MOST_NESTING + 1, 400, 100_000])
def test_nested_json(tmp_path, target, depth):
    zarr.create_array(source := tmp_path / "in.zarr", name="x", data=np.ones(1))
    document = json.loads((source / "zarr.json").read_text()) | {"attributes": {"deep": "?"}}
    (source / "zarr.json").write_text(
        json.dumps(document).replace('"?"', "[" * depth + "]" * depth)
    )
    with pytest.raises(ChunkflowError, match=r"nested over 100 deep|is damaged"):
        chunkflow.convert(source, target)
    with pytest.raises(ChunkflowError, match="nested over 100 deep"):
        chunkflow.save(nested(depth), target)
    with chunkflow.Writer(target) as writer:
        with pytest.raises(ChunkflowError, match="cannot be stored"):
            writer.attrs["deep"] = nested(depth)
        writer.attrs["deep"] = nested(limits.MOST_NESTING)
    assert chunkflow.open_mapping(target).attrs == {"deep": nested(limits.MOST_NESTING)}


READS = {
    "convert": lambda source: chunkflow.convert(source, source.with_name("out.zarr")),
    "take": lambda source: chunkflow.open_dataset(source).take([0]),
    "load": chunkflow.load,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize(("items", "words"), [(2**28, "too small"), (2**30, "the limit is 4 GiB")])
def test_a_chunk(tmp_path, read, items, words):
    (source := tmp_path / "in.zarr").mkdir()
    zarr.create_array(source, shape=(2,), chunks=(items,), dtype="f8")
    (source / "c").mkdir()
    (source / "c/0").write_bytes(b"?")
    with refused(words):
        read(source)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_an_hdf5_chunk(tmp_path, monkeypatch, read):
    source = write_hdf5(tmp_path / "in.h5", {"x": np.ones(1000)}, chunks=1000, compression="gzip")
    # HDF5 1.14 writes no chunk past the real limit.
    monkeypatch.setattr(limits, "MOST_CHUNK_NBYTES", 7999)
    with refused("each of its chunks takes"):
        read(source)


def test_a_chunk_to_be_written(tmp_path, target):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", (10**9,), "f8", chunks=(1000,))
    with refused("the limit is 1 GiB"):
        chunkflow.convert(tmp_path / "in.h5", target, chunks="3GiB", memory_budget="99GiB")


def test_an_array_that_no_memory_holds(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", (2**55,), "f8", chunks=(1000,))
    with pytest.raises(ChunkflowError, match="too much to load at once"):
        chunkflow.load(tmp_path / "in.h5")


def test_the_manual_states_them():
    page = (ROOT / "docs/limits.md").read_text()
    for name in (name for name in vars(limits) if name.startswith("MOST_")):
        value = getattr(limits, name)
        assert (limits.format_size(value) if value % MiB == 0 else f"{value:,}") in page
