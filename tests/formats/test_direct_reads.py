"""Rows and regions that are read by their offsets, against h5py and NumPy."""

import os
from contextlib import closing, contextmanager

import h5py
import numpy as np
import pytest

from chunkflow import ChunkflowError, kernel
from chunkflow.formats.hdf5 import chunks
from chunkflow.io.locations import AccessOptions
from chunkflow.model.arrays import independent
from chunkflow.model.raw_array import RawArray
from chunkflow.plans.regions import whole
from chunkflow.sources import open_source
from tests.helpers import assert_same, flip, write_hdf5

VALUES = np.arange(2500 * 2 * 600).reshape(2500, 2, 600)
PICKED = {
    "in.npy": None,
    "in.npz": None,
    "contiguous.h5": {},
    "rows.h5": {"chunks": (1, 2, 600)},
    "runs.h5": {"chunks": (7, 2, 600)},
}


@pytest.fixture(params=["compiled", "numpy"] if kernel.is_compiled else ["numpy"], autouse=True)
def _each_kernel(request, monkeypatch):
    monkeypatch.setattr(kernel, "is_compiled", request.param == "compiled")


def write(path, values, options=None):
    if path.suffix == ".h5":
        return write_hdf5(path, {"data": values}, **options)
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        (options or np.savez)(path, first=[1], data=values)
    return path


@contextmanager
def array_in(path):
    with closing(open_source(path, AccessOptions())) as source:
        yield source.arrays["data"]


def pick(array, rows):
    assert array.has_whole_rows
    out = np.ones((len(rows), *array.shape[1:]), array.dtype)
    array.pick_rows(np.array(rows, np.int64), out)
    return out


@pytest.mark.parametrize("dtype", ["<i4", ">f4"])
@pytest.mark.parametrize("name", PICKED)
def test_rows_are_picked_in_any_order(tmp_path, name, dtype):
    values, some = VALUES.astype(dtype), np.random.default_rng(0).integers(0, 2500, 1100)
    with array_in(write(tmp_path / name, values, PICKED[name])) as array:
        for rows in ([], [2499], [5, 6, 7, 8, 8, 7, 0], some):
            assert_same(pick(array, rows), values[rows])
        assert_same(array.values((slice(3, 2500), *whole((2, 600)))), values[3:])
        assert array.pick_rows(some[:3], np.empty((3, 2, 600), array.dtype)) == values[:3].nbytes
        for row in (-1, 2500):
            with pytest.raises(IndexError, match="not all among 2500"):
                pick(array, [0, row])
        with pytest.raises(ValueError, match="contiguous"):
            array.pick_rows(some[:2], np.empty((4, 2, 600), array.dtype)[::2])
        with pytest.raises(TypeError, match="into an array of uint32"):
            array.pick_rows(some[:2], np.empty((2, 2, 600), "u4"))


@pytest.mark.parametrize("dtype", [">c8", ">U3", ">M8[s]", "S5", "?"])
def test_items_of_any_fixed_type_are_picked(tmp_path, dtype):
    values = np.arange(9).astype(dtype)
    with array_in(write(tmp_path / "in.npy", values)) as array:
        assert_same(pick(array, [8, 0, 1]), values[[8, 0, 1]])


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("in.npy", np.asfortranarray(VALUES[:9]), None),
        ("in.npy", np.array(3), None),
        ("in.npz", VALUES[:9], np.savez_compressed),
        ("in.h5", VALUES[:9], {"chunks": (3, 1, 600)}),
        ("in.h5", VALUES[:9], {"chunks": (3, 2, 700), "maxshape": (9, 2, 700)}),
        ("in.h5", VALUES[:9], {"chunks": (3, 2, 600), "compression": "gzip"}),
    ],
)
def test_rows_that_are_not_in_one_piece_are_only_read(tmp_path, name, values, options):
    with array_in(write(tmp_path / name, values, options)) as array:
        for each in (array, independent(array)):
            assert not (isinstance(each, RawArray) and each.has_whole_rows)
            assert_same(each.values(whole(values.shape)), values)


@pytest.mark.parametrize("dtype", ["<i8", ">i8"])
@pytest.mark.parametrize(
    "options",
    [
        {"chunks": (3, 2, 600)},
        {"chunks": (3, 2, 600), "compression": "gzip"},
        {"chunks": (7, 1, 90), "compression": "gzip", "shuffle": True},
    ],
)
def test_any_region_of_a_dataset_with_unwritten_chunks(tmp_path, options, dtype):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("data", (200, 2, 600), dtype, fillvalue=258, **options)
        for rows in (slice(150, 200), slice(4, 90)):
            dataset[rows, :, 100:] = VALUES[rows, :, 100:]
        values = dataset[()]
    random = np.random.default_rng(0)
    with array_in(tmp_path / "in.h5") as array:
        regions = [whole(values.shape)]
        for number in range(12):
            ends = [np.sort(random.choice(n + 1, 2, replace=False)) for n in values.shape]
            region = tuple(slice(*pair.tolist()) for pair in ends)
            regions.append(region if number % 2 else (region[0], *whole((2, 600))))
        for region in regions:
            assert_same(array.values(region), values[region])
            if "compression" in options:
                out = np.ones(values[region].shape, array.dtype, "F")
                array.fetch([region])[0].decode(out)
                assert_same(out, values[region])
        if "compression" not in options:
            rows = random.integers(0, 200, 1100)
            assert_same(pick(array, rows), values[rows])


def test_a_damaged_gzip_chunk_spoils_only_the_reads_that_meet_it(tmp_path):
    path = write(tmp_path / "in.h5", VALUES[:9], {"chunks": (3, 2, 600), "compression": "gzip"})
    with h5py.File(path) as file:
        chunk = file["data"].id.get_chunk_info(1)
    flip(path, chunk.byte_offset + chunk.size // 2)
    with array_in(path) as array:
        assert_same(array.values(whole((3, 2, 600))), VALUES[:3])
        with pytest.raises(ChunkflowError, match="is damaged"):
            array.values(whole((4, 2, 600)))


@pytest.mark.parametrize("change", ["truncated", "rewritten"])
@pytest.mark.parametrize("name", [*PICKED, "gzip.h5"])
def test_a_file_that_changes_gives_no_rows(tmp_path, name, change):
    options = PICKED.get(name, {"chunks": (3, 2, 600), "compression": "gzip"})
    with array_in(path := write(tmp_path / name, VALUES[:20], options)) as array:
        read = (lambda: pick(array, [19])) if name in PICKED else lambda: array.values(region)
        region = (slice(19, 20), *whole((2, 600)))
        assert_same(read(), VALUES[19:20])
        if change == "truncated":
            os.truncate(path, path.stat().st_size // 2)
        else:
            flip(path, -1)
            os.utime(path, (0, 0))  # the clock may not have ticked
        with pytest.raises(ChunkflowError, match="has changed since it was opened"):
            read()


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_chunks_are_listed_as_hdf5_tells_of_each(tmp_path, libver):
    with h5py.File(tmp_path / "in.h5", "w", libver=libver) as file:
        dataset = file.create_dataset("x", (90, 7), "i2", chunks=(2, 3), compression="gzip")
        dataset[10:80] = VALUES[:70, 0, :7]
        dataset.id.write_direct_chunk((88, 6), bytes(12), filter_mask=1)
    with h5py.File(tmp_path / "in.h5") as file:
        told = [file["x"].id.get_chunk_info(number) for number in range(106)]
        expected = [[*e.chunk_offset, e.byte_offset, e.size, e.filter_mask] for e in told]
        for room in (106, 135):
            assert chunks.listed(file["x"].id, room).tolist() == expected
        assert chunks.listed(file["x"].id, 105) is None
