"""A shard that is sound, but does not belong there, is an error by every way of reading."""

import json
import os
import pickle
import re
import shutil

import h5py
import numpy as np
import pytest
import xarray
import zarr
from zarr.storage import LocalStore

import chunkflow
from chunkflow import ChunkflowError, Writer
from chunkflow.base.errors import ChunkflowWarning
from chunkflow.sources import open_source
from tests.formats.kinds import BATCH, unpack
from tests.helpers import assert_same, read_with_tensorstore, read_with_zarr, record_of, write_hdf5

OLD = np.arange(1, 91)
LAYOUT = {"chunks": 10, "shards": 40, "compression": "none"}


def converted(store, values=OLD):
    source = write_hdf5(store.with_suffix(".h5"), {"x": values, "y": -values, "n": values[0]})
    return chunkflow.convert(source, store, **LAYOUT).target


def append(store, values, **options):
    with Writer(store, "append", **LAYOUT, **options) as writer:
        writer.append({"x": values})
    return store


def read(store, **options):
    return chunkflow.open_dataset(store, columns="x", **options).take(slice(None))["x"]


def of_another_store(store):
    other = converted(store.with_name("other.zarr"), OLD + 1000)
    shutil.copy(other / "x/c/1", converted(store) / "x/c/1")
    return "x/c/1", "another store or array"


def of_another_array(store):
    shutil.copy(converted(store) / "y/c/1", store / "x/c/1")
    return "x/c/1", "another store or array"


def of_another_position(store):
    shutil.copy(converted(store) / "x/c/0", store / "x/c/1")
    return "x/c/1", "another position"


def from_before_an_append(store):
    older = (append(store, OLD[:85]) / "x/c/2").read_bytes()
    (append(store, OLD[85:]) / "x/c/2").write_bytes(older)
    return "x/c/2", "an earlier commit"


def from_an_earlier_commit_of_one_writer(store):
    with Writer(store, **LAYOUT) as writer:
        writer.append({"x": OLD[:85]})
        writer.commit()
        older = (store / "x/c/2").read_bytes()
        writer.append({"x": OLD[85:]})
    (store / "x/c/2").write_bytes(older)
    return "x/c/2", "an earlier commit"


def of_a_copy_that_took_other_rows(store):
    twin = shutil.copytree(append(store, OLD[:85]), store.with_name("twin.zarr"))
    shutil.copy(append(twin, -OLD) / "x/c/2", append(store, OLD[85:]) / "x/c/2")
    return "x/c/2", "another copy"


def begun_by_another_store(store):
    """As a copy leaves it that writes in place, and is stopped."""
    other = converted(store.with_name("other.zarr"), OLD + 1000)
    with (converted(store) / "x/c/1").open("r+b") as file:
        file.write((other / "x/c/1").read_bytes()[: 2 * 84])
    return "x/c/1", "another chunk"


def written_by_zarr(store):
    zarr.open_array(converted(store) / "x")[45] = 0
    return "x/c/1", "another program"


MISPLACED = [
    of_another_store,
    of_another_array,
    of_another_position,
    from_before_an_append,
    from_an_earlier_commit_of_one_writer,
    of_a_copy_that_took_other_rows,
    begun_by_another_store,
    written_by_zarr,
]


@pytest.mark.parametrize("misplace", MISPLACED)
def test_a_shard_that_does_not_belong(target, tmp_path, misplace):
    key, cause = misplace(target)
    message = f"{key} is damaged: .*{cause}"
    for place, options in (
        (target, {}),
        (LocalStore(target), {}),
        (LocalStore(target), {"cache_dir": tmp_path}),
    ):
        with pytest.raises(ChunkflowError, match=message):
            read(place, **options)
        (problem,) = chunkflow.verify(place).problems
        assert key in problem
    with pytest.raises(ChunkflowError, match=message):
        chunkflow.convert(target, tmp_path / "copy.zarr")


@pytest.mark.parametrize("misplace", [of_another_store, from_before_an_append])
@pytest.mark.parametrize("place", [str, LocalStore])
def test_zarr_python_is_not_left_to_read_one(target, tmp_path, misplace, place):
    """It reads the store that is given to `verify` as a source."""
    key, cause = misplace(target)
    sound = chunkflow.convert(write_hdf5(tmp_path / "in.h5", {"x": OLD}), tmp_path / "b").target
    assert re.search(f"{key} is damaged: .*{cause}", str(chunkflow.verify(sound, place(target))))


@pytest.mark.parametrize("rows", [85, 90])
def test_a_writer_does_not_put_its_stamp_on_a_foreign_shard(target, tmp_path, rows):
    other = append(tmp_path / "other.zarr", -OLD[:rows])
    shutil.copy(other / "x/c/2", append(target, OLD[:rows]) / "x/c/2")
    with pytest.raises(ChunkflowError, match="another store"):
        append(target, OLD)


def test_a_scalar_of_another_store(target, tmp_path):
    shutil.copy(converted(tmp_path / "other.zarr", OLD + 1) / "n/c", converted(target) / "n/c")
    for place in (target, LocalStore(target)):
        with pytest.raises(ChunkflowError, match="n/c is damaged: it holds another chunk"):
            chunkflow.load(place, "n")
        assert len(chunkflow.verify(place).problems) == 1


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("skipped", ["", "zarr.json"])
def test_a_store_that_is_copied_over_an_open_one(target, tmp_path, dtype, skipped):
    other = converted(tmp_path / "other.zarr", (OLD + 1000).astype(dtype))
    converted(target)
    opened = [chunkflow.open_dataset(place, columns="x") for place in (target, LocalStore(target))]
    assert [ds.take([0])["x"] for ds in opened] == [1, 1]
    shutil.copytree(other, target, dirs_exist_ok=True, ignore=lambda *_: [skipped])
    for ds in opened:
        for row in (15, 45):  # with an index that is known, and one that is not
            with pytest.raises(ChunkflowError, match="another store" if skipped else "Open it"):
                ds.take([row])


def test_so_is_one_that_is_copied_over_a_store_of_format_1(tmp_path):
    store = unpack(1, tmp_path / "1") / "joined.zarr"
    ds = chunkflow.open_dataset(store)
    assert ds.take([0], cache=False)["id"] == [20]
    other = unpack(1, tmp_path / "2") / "shuffled.zarr"
    shutil.copytree(other, store, dirs_exist_ok=True)
    with pytest.raises(ChunkflowError, match="replaced or removed"):
        ds.take([0], cache=False)


@pytest.mark.parametrize("is_remote", [False, True])
def test_readers_survive_writers_that_commit_and_writers_that_fail(target, tmp_path, is_remote):
    place = LocalStore(target) if is_remote else target
    unread, warm = [], []
    for start, stop in [(0, 3), (3, 5), (5, 17), (17, 40), (40, 41), (41, 90)]:
        if start:
            with pytest.raises(ZeroDivisionError), Writer(target, "append") as writer:  # noqa: PT012
                writer.append({"x": -OLD})
                writer._appender.settle()  # its shards are in place, and its root never is
                _ = 1 / 0
            assert chunkflow.verify(target).problems == []
        append(target, OLD[start:stop])
        warm.append(chunkflow.open_dataset(place, cache_dir=tmp_path))
        unread.append(pickle.dumps(warm[-1]))
        for ds in (*warm, *map(pickle.loads, unread)):
            assert_same(ds.take(slice(None), cache=False)["x"], OLD[: len(ds)])
    assert_same(read_with_zarr(target, "x"), OLD)
    assert_same(read_with_tensorstore(target, "x"), OLD)


def test_a_reader_does_not_follow_a_copy_that_took_other_rows(target, tmp_path):
    twin = shutil.copytree(append(target, OLD[:3]), tmp_path / "twin.zarr")
    ds = chunkflow.open_dataset(append(target, OLD[3:6]))
    shutil.copytree(append(append(twin, -OLD[:4]), -OLD[:4]), target, dirs_exist_ok=True)
    with pytest.raises(ChunkflowError, match="another copy of the store"):
        ds.take([4])


def test_the_record_grows_with_writers_and_not_with_commits(target):
    for _ in range(2):
        with Writer(target, "append", **LAYOUT) as writer:
            for _ in range(3):
                writer.append({"x": OLD[:7]})
                writer.commit()
    stamps = record_of(target, "x")["stamps"]
    assert sorted(stamps["rows"].values()) == [21, 42]


def test_a_commit_flushes_its_own_files_and_folders_and_no_others(target, monkeypatch):
    flushed, fsync, counts = [], os.fsync, []
    monkeypatch.setattr(os, "fsync", lambda d: (flushed.append(os.fstat(d).st_ino), fsync(d)))
    with Writer(target, chunks=1, shards=1) as writer:
        for rows in (1, 30):
            writer.append({"x": np.ones((rows, 2))})
            writer.commit()
            flushed.clear()
            writer.append({"x": np.ones((1, 2))})
            writer.commit()
            counts.append(len(flushed))
    assert counts[0] == counts[1]
    assert set(flushed) >= {(target / key).stat().st_ino for key in ("x/c", "x/c/32", "x/c/32/0")}


def test_stamps_take_no_request(bucket, target):
    url = bucket.upload(converted(target))
    ds = chunkflow.open_dataset(url, columns="x", **bucket.access)
    bucket.requests()
    for row in range(0, 90, 10):
        assert ds.take([row])["x"] == OLD[row]
    ranges = [request.range for request in bucket.requests() if "/x/" in request.path]
    assert len(ranges) == 3 + 9  # an index for each shard, and the chunks
    assert sum(part.startswith("bytes=-") for part in ranges) == 3


def test_a_store_of_format_1_stays_so_until_it_is_converted(tmp_path, target):
    store = unpack(1, tmp_path) / "written.zarr"
    with Writer(store, "append") as writer:
        writer.append(BATCH)
        writer.copy(tmp_path / "kinds.h5", "scalar")
        writer.copy(tmp_path / "kinds.h5", "numbers")
    chunkflow.save(1, store)
    text = (store / "zarr.json").read_text()
    assert json.loads(text)["attributes"]["chunkflow"]["version"] == 1
    assert not any(word in text for word in ("_nc_chunkflow", "stamps"))
    chunkflow.convert(store, target)
    assert zarr.open_group(target, mode="r").attrs["_nc_chunkflow"]["version"] == 2
    assert chunkflow.verify(target, store).problems == chunkflow.verify(store).problems == []


@pytest.fixture
def weather(tmp_path):
    attributes = {"units": "K", "range": np.array([1, 2], "f4"), "note": "é", "empty": ""}
    variables = {"heat": ("time", OLD / 2, attributes), "name": ("time", OLD.astype(str)), "n": 3}
    dataset = xarray.Dataset(variables, {"time": OLD}, {"title": "weather", "raw": np.bytes_("a")})
    dataset.to_netcdf(tmp_path / "weather.nc", engine="netcdf4")
    return tmp_path / "weather.nc"


def test_xarray_saves_a_store_again(weather, target, tmp_path):
    chunkflow.convert(weather, target, **LAYOUT)
    expected = xarray.load_dataset(weather)
    xarray.open_zarr(target).to_netcdf(tmp_path / "again.nc")
    again = xarray.load_dataset(tmp_path / "again.nc")
    for variable in again.variables.values():
        del variable.attrs["_nc_chunkflow"]
    xarray.testing.assert_identical(again, expected)
    assert chunkflow.verify(chunkflow.convert(tmp_path / "again.nc", tmp_path / "b").target)
    xarray.open_zarr(target).load().to_zarr(copy := tmp_path / "copy.zarr")
    assert chunkflow.open_dataset(copy).take(slice(None))["heat"].tolist() == list(OLD / 2)
    assert open_source(copy).kind == "Zarr v3"


def test_so_it_does_with_the_bytes_and_the_library_s_own_attributes_of_hdf5(tmp_path, target):
    with h5py.File(source := write_hdf5(tmp_path / "in.h5", {"x": OLD}), "a") as file:
        file.attrs["_NCProperties"] = np.bytes_("version=2")
        file["x"].attrs.update(unit=np.bytes_("m"), labels=np.array([b"cat", b"dog"]))
    xarray.open_zarr(chunkflow.convert(source, target).target).to_netcdf(tmp_path / "again.nc")
    found = xarray.load_dataset(tmp_path / "again.nc")["x"]
    del found.attrs["_nc_chunkflow"]
    assert (found.values.tolist(), found.attrs) == (
        list(OLD),
        {"unit": "m", "labels": ["cat", "dog"]},
    )


def test_a_copy_that_xarray_has_put_in_order_is_not_taken_for_shuffled(target, tmp_path):
    chunkflow.convert(write_hdf5(tmp_path / "in.h5", {"x": OLD}), target, shuffle=True, **LAYOUT)
    xarray.open_zarr(target).load().sortby("source_row").to_zarr(tmp_path / "copy.zarr")
    sequences = chunkflow.open_dataset(tmp_path / "copy.zarr").sequences(2)
    assert sequences.take([0])["x"].tolist() == [[1, 2]]


@pytest.mark.parametrize("layout", [LAYOUT, {"chunks": 10, "shards": 100}])
def test_a_store_to_which_xarray_has_appended(target, tmp_path, layout):
    chunkflow.convert(write_hdf5(tmp_path / "in.h5", {"x": OLD}), target, shuffle=True, **layout)
    before = xarray.open_zarr(target).load()
    before.to_zarr(target, append_dim="row")
    with pytest.warns(ChunkflowWarning, match="a lost or misplaced file goes unnoticed"):
        ds = chunkflow.open_dataset(target)
    with pytest.raises(ChunkflowError, match="shuffled"):
        ds.sequences(2)
    with pytest.warns(ChunkflowWarning):
        copy = chunkflow.convert(target, tmp_path / "copy.zarr").target
    assert_same(read(copy), np.tile(before["x"], 2))
    assert chunkflow.verify(copy)


@pytest.mark.parametrize("version", [1, 2])
def test_one_to_which_it_has_added_a_variable(tmp_path, version):
    store = unpack(version, tmp_path) / "shuffled.zarr"
    xarray.Dataset({"new": ("row", np.arange(20))}).to_zarr(store, mode="a")
    with pytest.warns(ChunkflowWarning, match="goes unnoticed"):
        assert "new" in chunkflow.open_dataset(store).columns


def test_values_that_zarr_has_changed_are_read_without_the_root_s_record(target):
    written_by_zarr(target)
    with pytest.raises(
        ChunkflowError, match="delete _nc_chunkflow from the store's own attributes"
    ):
        read(target)
    del zarr.open_group(target).attrs["_nc_chunkflow"]
    with pytest.warns(ChunkflowWarning):
        assert read(target)[44:47].tolist() == [45, 0, 47]
