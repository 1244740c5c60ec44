"""What was never written costs nothing, and is not mistaken for what was lost."""

import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.formats.hdf5.library import call
from chunkflow.plans.coverage import boxes_of_cells, occupied
from tests.helpers import assert_same, read_with_tensorstore, shard_files, write_hdf5

LENGTH = 10**11
ROWS = [0, 5 * 10**10 + 7, LENGTH - 1]


@pytest.fixture
def source(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        numbers = file.create_dataset("x", (LENGTH,), "f4", chunks=(1000,), fillvalue=-1)
        text = file.create_dataset("text", (LENGTH,), h5py.string_dtype(), chunks=(100,))
        table = file.create_dataset("table", (LENGTH,), "i1,i8", chunks=(1000,), compression="gzip")
        file.create_dataset("never", (LENGTH,), "i1")
        for row in ROWS:
            numbers[row], text[row], table[row] = 5, "here", (1, row)
    return tmp_path / "in.h5"


@pytest.mark.slow
def test_a_vast_dataset_goes_there_and_back_with_a_file_for_each_written_part(
    source, tmp_path, target
):
    report = chunkflow.convert(source, target)
    assert len(shard_files(target)) == 4 * len(ROWS)
    assert report.files == sum(path.is_file() for path in target.rglob("*"))
    again = chunkflow.convert(target, tmp_path / "again.zarr", chunks=50_000).target
    back = chunkflow.export(again, tmp_path / "back.h5").target
    assert back.stat().st_size < 10**7
    for other in (source, back, again):
        assert chunkflow.verify(target, other).problems == []
    rows = chunkflow.open_dataset(target).take([ROWS[1], ROWS[1] + 10**6, 10**10])
    assert rows["x"].tolist() == [5, -1, -1]
    assert (rows["text"].tolist(), rows["table/f1"].tolist()) == (["here", "", ""], [ROWS[1], 0, 0])
    assert zarr.open_array(target, path="x", mode="r")[-2:].tolist() == [-1, 5]


def test_a_lost_file_is_told_from_an_unwritten_one(source, target):
    chunkflow.convert(source, target, include="x")
    lost = shard_files(target)[1]
    lost.unlink()
    (problem,) = chunkflow.verify(target).problems
    assert f"{lost} is missing" in problem
    with pytest.raises(ChunkflowError, match="is missing"):
        chunkflow.open_dataset(target).take(ROWS)


def test_data_that_only_the_source_has_is_found(source, target):
    chunkflow.convert(source, target, include="x")
    with h5py.File(source, "a") as file:
        file["x"][10**10] = 1
    assert "first in row 10000000000." in str(chunkflow.verify(target, source))


@pytest.mark.parametrize("budget", ["1GiB", "2.4MiB"])
def test_gaps_in_two_dimensions(tmp_path, target, budget):
    with h5py.File(write_hdf5(tmp_path / "in.h5", {}), "a") as file:
        options = {"chunks": (3000, 2), "fillvalue": -np.nan, "compression": "gzip"}
        dataset = file.create_dataset("x", (9000, 60), "f8", **options)
        dataset[10:20, 3], dataset[8000, 50:] = 1, 2
        expected = dataset[()]
    report = chunkflow.convert(
        tmp_path / "in.h5", target, chunks=(50, 20), shards=(500, 40), memory_budget=budget
    )
    assert report.scratch_bytes or budget == "1GiB"
    assert len(shard_files(target)) == 12
    assert_same(read_with_tensorstore(target, "x"), expected)
    assert_same(chunkflow.open_dataset(target).take(slice(None))["x"], expected)


@pytest.mark.slow
def test_a_billion_chunks_of_another_store_become_few_files(tmp_path, target):
    zarr.create_array(tmp_path / "in.zarr", shape=(10**9,), chunks=(1,), dtype="f8")[
        123_456_789
    ] = 5
    assert chunkflow.convert(tmp_path / "in.zarr", target).files == 3
    assert chunkflow.open_dataset(target).take([0, 123_456_789])["data"].tolist() == [0, 5]


@given(st.data())
def test_the_regions_to_copy_cover_each_written_cell_once(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=3)))
    cell, step = (tuple(data.draw(st.integers(1, 4)) for _ in shape) for _ in "12")
    shard = tuple(length * data.draw(st.integers(1, 3)) for length in step)
    grid = [-(-length // size) for length, size in zip(shape, cell, strict=True)]
    is_written = np.random.default_rng(data.draw(st.integers(0, 99))).random(grid) < 0.3
    wanted = np.kron(is_written, np.ones(cell, bool))[tuple(map(slice, shape))]
    covered = np.zeros(shape, int)
    boxes = boxes_of_cells(np.argwhere(is_written), cell, shape)
    for index, regions in occupied(shape, shard, boxes, step):
        assert any(wanted[region].any() for region in regions)
        for region in regions:
            covered[region] += 1
            for axis, position, size, unit in zip(region, index, shard, step, strict=True):
                assert axis.start // size == (axis.stop - 1) // size == position
                assert axis.start % unit == 0
    assert covered.max() <= 1
    assert covered[wanted].all()


def test_a_file_where_none_was_written_is_not_data(source, target):
    chunkflow.convert(source, target, include="x")
    zarr.open_array(target, path="x", mode="r+")[10**10] = 77
    assert "was not written by the conversion" in str(chunkflow.verify(target))
    with pytest.raises(ChunkflowError, match="did not write it"):
        chunkflow.open_dataset(target).take([10**10])


def test_tiles_in_a_vast_plane_stay_small_both_ways(tmp_path, target):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        plane = file.create_dataset("x", (10**6, 10**6), "f4", chunks=(100, 100))
        for corner in (0, 300_000, 999_999):
            plane[corner, 999_999 - corner] = 1
    assert chunkflow.convert(tmp_path / "in.h5", target).files == 2 + 3
    back = chunkflow.export(target, tmp_path / "back.h5").target
    assert chunkflow.verify(target, tmp_path / "in.h5").ok
    with h5py.File(back) as file:
        assert (file["x"].id.get_num_chunks(), file["x"][300_000, 699_999]) == (3, 1)


def test_gaps_of_virtual_datasets_and_with_no_fill_value(tmp_path, target):
    with h5py.File(write_hdf5(tmp_path / "in.h5", {"part": np.arange(100)}), "a") as file:
        layout = h5py.VirtualLayout((LENGTH,), "i8")
        layout[10**10 : 10**10 + 100] = h5py.VirtualSource(file["part"])
        file.create_virtual_dataset("virtual", layout, fillvalue=-1)
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        call("H5Pset_fill_value", properties, h5py.h5t.STD_I8LE, None)
        h5py.h5d.create(
            file.id, b"undefined", h5py.h5t.STD_I8LE, h5py.h5s.create_simple((3,)), properties
        )
    chunkflow.convert(tmp_path / "in.h5", target)
    assert len(shard_files(target)) == 2
    assert chunkflow.verify(target, tmp_path / "in.h5").problems == []
    rows = chunkflow.open_dataset(target, columns="virtual").take([0, 10**10 + 99])
    assert rows["virtual"].tolist() == [-1, 99]


@pytest.mark.parametrize("written", [0, 1000, 2000])
@pytest.mark.parametrize("is_gzip", [False, True])
def test_large_chunks_with_no_fill_value(tmp_path, target, is_gzip, written):
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_chunk((1000,))
        if is_gzip:
            properties.set_deflate(1)
        call("H5Pset_fill_value", properties, h5py.h5t.STD_I64LE, None)
        space = h5py.h5s.create_simple((2000,))
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I64LE, space, properties))[
            :written
        ] = 7
    chunkflow.convert(source, target)
    for each in (source, target):
        assert chunkflow.load(each, "x").tolist() == [7] * written + [0] * (2000 - written)
