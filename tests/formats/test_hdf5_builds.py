"""What differs between builds and releases of HDF5. `.ci/conda` runs these on several."""

import ctypes
import sys

import h5py
import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.formats.hdf5 import binding
from chunkflow.formats.hdf5.library import DEFAULT, call, open_with, space_of, transfer
from tests.helpers import add_unknown_filter, assert_same, read_with_zarr, write_hdf5
from tests.oracle import there_and_back

LAYOUTS = {
    "contiguous": {},
    "chunked": {"chunks": (1000, 2)},
    "gzip": {"chunks": (1000, 2), "compression": "gzip", "shuffle": True},
    "lzf": {"chunks": (1000, 2), "compression": "lzf"},
    "growing": {"chunks": (1000, 2), "maxshape": (None, 4)},
    "widening": {"chunks": (1000, 2), "maxshape": (5000, None)},
}


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("user_block", [0, 512, 4096])
def test_values_after_a_user_block_are_those_of_h5py(tmp_path, user_block, libver):
    values, source = np.arange(20_000).reshape(5000, 4), tmp_path / "in.h5"
    with h5py.File(source, "w", userblock_size=user_block, libver=libver) as file:
        for name, layout in LAYOUTS.items():
            file.create_dataset(name, data=values, **layout)
        file.create_dataset("gaps", (5000, 4), "i8", chunks=(1000, 2))[2000:3000] = 7
        file["text"] = values[:, 0].astype(str).astype(object)
    rows, store = chunkflow.open_dataset(source).take(slice(None)), there_and_back(source)
    assert rows.pop("text").tolist() == list(map(str, values[:, 0]))
    with h5py.File(source) as file:
        for name, found in rows.items():
            assert_same(found, file[name][()])
            assert_same(read_with_zarr(store, name), file[name][()])


def test_a_missing_filter_is_named_only_where_it_was_applied(tmp_path, target):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        add_unknown_filter(file, "applied")
        file.create_dataset("skipped", data=[7], compression=40_000, allow_unknown_filter=True)
    report = chunkflow.convert(tmp_path / "in.h5", target, skip_unreadable=True)
    assert (list(report.skipped), list(report.arrays)) == (["/applied"], ["skipped"])


@pytest.fixture
def hidden_symbols(monkeypatch):
    """Stand for an h5py that has HDF5 built in, by looking for that in a library that lacks it."""
    other = ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: other)
    binding.function.cache_clear()
    yield
    binding.function.cache_clear()


def test_ordinary_files_need_no_symbols_of_the_library(tmp_path, hidden_symbols):
    arrays = {
        "numbers": np.arange(3, dtype=">f4"),
        "fixed": np.array([b"a", b"bc", b""]),
        "text": np.array(["é", "", "long"], object),
        "records": np.array([(1, "a")] * 3, [("n", "i2"), ("s", h5py.string_dtype())]),
    }
    with h5py.File(source := write_hdf5(tmp_path / "in.h5", arrays), "a", libver="latest") as file:
        file.attrs.update(arrays | {"title": "é", "reference": file["text"].ref})
        file.create_dataset("ragged", (3,), h5py.vlen_dtype("i4"))[1] = [1, 2]
        wide = {"chunks": (2, 1024), "maxshape": (3, None), "fillvalue": 9}
        file.create_dataset("wide", (3, 4096), "i8", **wide)[:, 2000:] = np.arange(2096)
        file["numbers"].make_scale()
        file["fixed"].dims[0].attach_scale(file["numbers"])
    there_and_back(source)
    row = chunkflow.open_dataset(source).take([0])
    assert (row["text"], row["records/s"], row["wide"][0, 0], row["wide"][0, -1]) == (
        "é",
        "a",
        9,
        2095,
    )
    assert chunkflow.open_datatree(source)["fixed"].dims == ("numbers",)


def test_what_needs_a_hidden_symbol_is_refused_by_name(tmp_path, target, hidden_symbols):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["type"] = np.dtype("i4")
    chunkflow.convert(tmp_path / "in.h5", target)
    with pytest.raises(ChunkflowError, match=r"/type .*H5Tcommit_anon.*PyPI or conda-forge"):
        chunkflow.export(target, tmp_path / "back.h5")
    assert not (tmp_path / "back.h5").exists()


@pytest.fixture
def new_references(tmp_path):
    library = ctypes.CDLL(h5py.defs.__file__)
    with h5py.File(write_hdf5(tmp_path / "in.h5", {"x": [1]}), "a") as file:
        stored = open_with("H5Tcopy", ctypes.c_int64.in_dll(library, "H5T_STD_REF_g"))
        call("H5Rcreate_object", file.id, b"x", DEFAULT, made := np.zeros(1, "V64"))
        dataset = h5py.h5d.create(file.id, b"new", stored, space_of((1,)))
        transfer("H5Dwrite", dataset, stored, (slice(0, 1),), made)
        call("H5Rdestroy", made)
    return tmp_path / "in.h5"


def test_only_references_of_hdf5_1_12_are_then_unreadable(new_references, target, hidden_symbols):
    report = chunkflow.convert(new_references, target, skip_unreadable=True)
    assert (list(report.arrays), list(report.skipped)) == (["x"], ["/new"])
    assert "needs H5Rcopy" in report.skipped["/new"]


def write_family(pattern, values):
    with h5py.File(pattern, "w", driver="family", memb_size=2**16) as file:
        file["x"] = values


@pytest.mark.parametrize("rows", [10, 50_000])
@pytest.mark.parametrize(("pattern", "first"), [("a%01d.h5", "a0.h5"), ("r10-%03d", "r10-000")])
def test_a_family_of_files_is_refused_by_name(tmp_path, pattern, first, rows):
    write_family(tmp_path / pattern, np.arange(rows))
    for source in (tmp_path / first, tmp_path / "*"):
        with pytest.raises(ChunkflowError, match=f"family.*h5repart.*{pattern}"):
            chunkflow.open_dataset(source)


def test_a_split_file_is_refused_by_name(tmp_path):
    with h5py.File(tmp_path / "in", "w", driver="split") as file:
        file["x"] = np.arange(9)
    with pytest.raises(ChunkflowError, match="split or multi-file"):
        chunkflow.open_dataset(tmp_path / "in-m.h5")


def test_a_truncated_file_among_numbered_ones_is_no_family(tmp_path):
    first, _ = (write_hdf5(tmp_path / f"{n}.h5", {"x": np.arange(999)}) for n in (0, 1))
    first.write_bytes(first.read_bytes()[:-99])
    with pytest.raises(ChunkflowError, match="is truncated"):
        chunkflow.open_dataset(first)
