"""What goes in comes out, to plain zarr, tensorstore, xarray and chunkflow."""

import ctypes
import itertools
import tempfile
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkflow
from chunkflow.formats.hdf5 import filters
from tests.helpers import assert_same, joined, read_with_tensorstore, read_with_zarr, write_hdf5

NUMBERS = ["?", "i1", "u1", "<i2", ">u2", ">i4", "u4", "i8", "u8", "f2", ">f4", "f8", "c8", ">c16"]


def random_bits(shape, dtype, seed=0):
    """Any bit pattern: NaN payloads, negative zeros and extreme integers too."""
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(seed).integers(0, 256, (*shape, dtype.itemsize), np.uint8)
    return (raw % 2 if dtype.kind == "b" else raw).view(dtype).reshape(shape)


def assert_carried(source, target, expected, **options):
    chunkflow.convert(source, target, **options)
    trees = chunkflow.open_datatree(source), chunkflow.open_datatree(target)
    for path, values in expected.items():
        assert_same(read_with_zarr(target, path), values)
        for tree in trees:
            assert_same(tree[path].data.compute(scheduler="synchronous"), values)
        if np.asarray(values).dtype.kind in "biufc":
            assert_same(read_with_tensorstore(target, path), values)


@pytest.mark.parametrize("compression", ["auto", "lz4", "zstd", None])
def test_numbers_of_every_type_and_shape(tmp_path, target, compression):
    shapes = {"scalar": (), "empty": (0, 3), "hollow": (4, 0), "table": (70, 3, 5)}
    arrays = {
        f"{name}/{number}": random_bits(shape, dtype)
        for name, shape in shapes.items()
        for number, dtype in enumerate(NUMBERS)
    }
    source = write_hdf5(tmp_path / "in.h5", arrays)
    assert_carried(source, target, arrays, compression=compression, chunks=16)


@pytest.mark.parametrize("compression", ["auto", "zstd"])
def test_strings(tmp_path, target, compression):
    text = np.array([["", "naïve"], ["日本語", "x" * 5000], ["a\nb", " "]], object)
    arrays = {
        "text": text,
        "one": np.array("héllo", object),
        "fixed": np.array([b"ab", b"", b"\xff\x00z"]),
    }
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("text", data=text, dtype=h5py.string_dtype())
        file["one"], file["fixed"] = "héllo", arrays["fixed"]
        file.create_dataset("mislabelled", data=["é".encode()], dtype=h5py.string_dtype("ascii"))
        file.create_dataset("none", (0,), h5py.string_dtype())
        file.create_dataset("utf8", data=np.array(["é".encode()], h5py.string_dtype("utf-8", 4)))
    arrays |= {"mislabelled": np.array(["é"], object), "none": np.array([], object)}
    arrays["utf8"] = np.array(["é".encode()], "S4")
    assert_carried(tmp_path / "in.h5", target, arrays, chunks=2, compression=compression)


FILTERS = {
    "none": {},
    "gzip": {"compression": "gzip"},
    "shuffle+gzip": {"compression": "gzip", "shuffle": True},
    "fletcher32": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "szip": {"compression": "szip"},
    "scaleoffset": {"scaleoffset": 0},
    "blosc": hdf5plugin.Blosc(),
    "blosc2": hdf5plugin.Blosc2(),
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "bzip2": hdf5plugin.BZip2(),
    "lz4": hdf5plugin.LZ4(),
    "zstd": hdf5plugin.Zstd(),
}


@pytest.mark.parametrize("options", FILTERS.values(), ids=FILTERS)
def test_every_filter_with_edge_chunks_and_unwritten_ones(tmp_path, target, options):
    with h5py.File(tmp_path / "in.h5", "w", userblock_size=512) as file:
        for name, dtype in (("little", "<i4"), ("big", ">i4")):
            dataset = file.create_dataset(
                name, (130, 70), dtype, chunks=(48, 32), fillvalue=-7, **options
            )
            dataset[:40] = np.arange(2800).reshape(40, 70)
            dataset[100:, 40:] = 5
    with h5py.File(tmp_path / "in.h5") as file:
        expected = {name: file[name][()] for name in file}
    assert_carried(tmp_path / "in.h5", target, expected, chunks=25)
    assert zarr.open_array(target, path="big", mode="r").fill_value == -7


def test_stored_bytes_that_are_not_the_values(tmp_path, target):
    with h5py.File(tmp_path / "in.h5", "w", userblock_size=512) as file:
        twelve_bits = h5py.h5t.STD_I16LE.copy()
        twelve_bits.set_precision(12)
        h5py.h5d.create(file.id, b"narrow", twelve_bits, h5py.h5s.create_simple((3,)))
        file["narrow"][:] = [-5, 0, 2047]
        file.create_dataset("never_written", (3,), "f4", fillvalue=np.nan)
        skipped = file.create_dataset("skipped", (1500,), "i8", chunks=(1024,), compression="gzip")
        skipped[:1024] = np.arange(1024)
        skipped.id.write_direct_chunk((1024,), np.arange(1024, 2048).tobytes(), filter_mask=1)
        file.create_dataset(
            "roomy", data=np.arange(5), chunks=(4096,), maxshape=(None,), compression="gzip"
        )
    expected = {
        "narrow": np.array([-5, 0, 2047], "i2"),
        "never_written": np.full(3, np.nan, "f4"),
        "skipped": np.arange(1500),
        "roomy": np.arange(5),
    }
    assert_carried(tmp_path / "in.h5", target, expected)


@pytest.mark.slow
@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_every_kind_of_chunk_index(tmp_path, target, libver, compression):
    expected = {}
    with h5py.File(tmp_path / "in.h5", "w", libver=libver) as file:
        for number, maxshape in enumerate(itertools.product((None, 40, 90), repeat=3)):
            values = random_bits((24, 24, 24), "i8", number)
            options = {"chunks": (8, 8, 8), "maxshape": maxshape, "compression": compression}
            dataset = file.create_dataset(str(number), data=values, **options)
            if number % 2:
                dataset.resize((13, 30, 24))
            expected[str(number)] = dataset[()]
        expected["single"] = file.create_dataset("single", data=values, chunks=values.shape)[()]
    assert_carried(tmp_path / "in.h5", target, expected)


def test_edge_chunks_stored_without_their_filters(tmp_path, target):
    values = np.arange(1500)
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((1024,))
    properties.set_deflate(4)
    # h5py has no call for H5D_CHUNK_DONT_FILTER_PARTIAL_CHUNKS.
    assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(properties.id), 2) == 0
    with h5py.File(tmp_path / "in.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=values, dcpl=properties)
        assert file["x"].id.get_chunk_info(1).size == 1024 * 8
    assert_carried(tmp_path / "in.h5", target, {"x": values})


def test_unwritten_chunks_with_no_fill_value_are_zeros(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for name, chunks in (("large", (1024,)), ("small", (8,))):
            file.create_dataset(name, (8192,), "i8", chunks=chunks, fill_time="never")[:2048] = 7
    epoch = joined(
        chunkflow.open_dataset(tmp_path / "in.h5").batches(
            64, True, shuffle_window=1, cache=False, row_index="n"
        )
    )
    for name in ("large", "small"):
        assert_same(epoch[name], np.where(epoch["n"] < 2048, 7, 0))


NUMPY_ARRAYS = {
    "rolls": random_bits((50, 4, 6, 3), "?"),
    "fortran": np.asfortranarray(random_bits((3000, 7, 5), "f4")),
    "big": random_bits((9,), ">i8"),
    "unicode": np.array(["a", "naïve"]),
    "dates": np.array(["2020-01-01", "NaT"], "M8[s]"),
    "spans": np.array([3, -1], "m8[ms]"),
    "scalar": np.float32(2),
    "group/empty": np.zeros((0, 2)),
}


@pytest.mark.parametrize("name", NUMPY_ARRAYS)
def test_npy(tmp_path, target, name):
    np.save(tmp_path / "in.npy", NUMPY_ARRAYS[name])
    assert_carried(tmp_path / "in.npy", target, {"data": NUMPY_ARRAYS[name]}, chunks=7)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, target, save):
    save(tmp_path / "in.npz", **NUMPY_ARRAYS)
    assert_carried(tmp_path / "in.npz", target, NUMPY_ARRAYS)


@pytest.mark.slow
@pytest.mark.parametrize("order", "CF")
def test_a_compressed_npz_larger_than_the_budget(tmp_path, target, order):
    values = np.asarray(np.arange(1_200_000).reshape(2000, 20, 30), order=order)
    np.savez_compressed(tmp_path / "in.npz", x=values)
    report = chunkflow.convert(tmp_path / "in.npz", target, memory_budget="4MiB")
    assert report.peak_bytes <= 4 * 2**20
    assert_same(read_with_zarr(target, "x"), values)


@settings(max_examples=40)
@given(st.data())
def test_any_source_chunks_into_any_layout(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 40), min_size=1, max_size=3)))
    source_chunks, chunks = (
        tuple(data.draw(st.integers(1 + n // 6, n)) for n in shape) for _ in "12"
    )
    shards = tuple(length * data.draw(st.integers(1, 3)) for length in chunks)
    values = random_bits(shape, "c16")
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "chunks": source_chunks,
            "compression": data.draw(st.sampled_from([None, "gzip"])),
        }
        source = write_hdf5(Path(folder, "in.h5"), {"x": values}, **options)
        assert_carried(source, Path(folder, "out"), {"x": values}, chunks=chunks, shards=shards)


@pytest.fixture
def inflated(monkeypatch):
    """A list that grows by one with each gzip chunk decoded."""
    calls, inflate = [], filters.inflate
    monkeypatch.setattr(filters, "inflate", lambda *a, **k: calls.extend(a[0]) or inflate(*a, **k))
    return calls


@pytest.mark.parametrize(
    ("chunks", "count", "staged"), [((20_000, 1), 64, True), ((625, 16), 128, False)]
)
def test_each_source_chunk_is_decoded_once_inside_the_budget(
    tmp_path, target, inflated, chunks, count, staged
):
    values = np.arange(20_000 * 64).reshape(20_000, 64)
    source = write_hdf5(tmp_path / "in.h5", {"x": values}, chunks=chunks, compression="gzip")
    budget = chunkflow.MemoryBudget("4MiB")
    report = chunkflow.convert(
        source, target, memory_budget=budget, compression="none", chunks=250, shards=2500
    )
    assert len(inflated) == count
    assert bool(report.scratch_bytes) == staged
    assert report.peak_bytes <= budget.nbytes
    assert report.files == sum(path.is_file() for path in target.rglob("*"))
    assert_same(read_with_zarr(target, "x"), values)


def test_a_row_larger_than_a_chunk_is_split(tmp_path, target):
    values = random_bits((2, 3, 500, 400), "f4")
    assert_carried(write_hdf5(tmp_path / "in.h5", {"x": values}), target, {"x": values})
    assert zarr.open_array(target, path="x", mode="r").chunks == (1, 1, 500, 400)
    assert_same(chunkflow.open_dataset(target).take([1])["x"], values[[1]])


@pytest.mark.slow
def test_a_tree_of_uneven_groups_opens_in_plain_xarray(tmp_path, target):
    shapes = {"x": (5, 2), "y": (7,), "x_1": (), "row_5": (3,), "g/x": (6, 3), "g/h/x": (5, 4, 4)}
    arrays = {path: np.ones(shape) for path, shape in shapes.items()}
    source = write_hdf5(tmp_path / "in.h5", arrays)
    with h5py.File(source, "a") as file:
        file.create_group("g/empty")
    chunkflow.convert(source, target)
    assert set(xarray.open_zarr(target).data_vars) == {"x", "y", "x_1", "row_5"}
    tree = xarray.open_datatree(target, engine="zarr")
    assert set(tree.groups) == {"/", "/g", "/g/h", "/g/empty"}
    assert {path: tree[path].shape for path in shapes} == shapes


@settings(max_examples=25)
@given(
    st.sets(st.lists(st.sampled_from(["a", "a-b", "a.", "B"]), max_size=3).map(tuple), min_size=1)
)
def test_any_hierarchy_is_listed_whole(groups):
    arrays = {"/".join([*group, name]): [1] for group in sorted(groups) for name in ("A", "z")}
    with tempfile.TemporaryDirectory() as folder:
        store = chunkflow.convert(
            write_hdf5(Path(folder, "in.h5"), arrays), Path(folder, "out")
        ).target
        assert set(chunkflow.open_dataset(store).columns) == set(arrays)


def test_columns_share_their_first_dimension_in_plain_xarray(store, data):
    dataset = xarray.open_zarr(store)
    assert (dataset["id"].dims, dataset["x"].dims) == (("row",), ("row", "x_1", "x_2"))
    assert_same(dataset["x"].values, data["x"])


@pytest.mark.parametrize("limit", [2**63, 2**64 - 2])
def test_a_maximum_shape_beyond_int64(tmp_path, target, limit):
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", data=[1, 2], maxshape=(limit,), chunks=(2,))
    chunkflow.convert(source, target)
    assert chunkflow.load(target, "x").tolist() == [1, 2]
    with h5py.File(chunkflow.export(target, tmp_path / "back.h5").target) as file:
        assert file["x"].maxshape == (limit,)
