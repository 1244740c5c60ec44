"""Many files as one dataset."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import assert_rows, joined, record_of, write_hdf5

BOUNDS = {1: (0, 30), 2: (30, 30), 9: (30, 31), 10: (31, 100)}
DATA = {
    "g/x": np.arange(300).reshape(100, 3),
    "text": np.array([f"é{n}" for n in range(100)], object),
    "code": np.array([b"x" * (1 + n // 10) for n in range(100)]),
}
TABLE = np.rec.fromarrays([np.arange(100), DATA["code"]], names="n,code")


@pytest.fixture
def parts(tmp_path):
    (folder := tmp_path / "run [1]").mkdir()
    for number, (start, stop) in BOUNDS.items():
        width = f"S{1 + (stop - 1) // 10}"
        with h5py.File(folder / f"part{number}.h5", "w") as file:
            file["g/x"] = DATA["g/x"][start:stop].astype(">i8" if number == 9 else "<i8")
            file.create_dataset("text", data=DATA["text"][start:stop], dtype=h5py.string_dtype())
            file["code"] = DATA["code"][start:stop].astype(width)
            file["table"] = TABLE[start:stop].astype([("n", "i8"), ("code", width)])
            file["count"], file.attrs["day"], file.attrs["title"] = stop - start, number, "all"
    return [folder / f"part{number}.h5" for number in BOUNDS]


def test_a_list_or_a_glob_is_joined_in_natural_order(parts, tmp_path, target):
    pattern = str(parts[0].parent / "part*.h5")
    chunkflow.convert(pattern, target, chunks=7)
    expected = DATA | {"table/n": TABLE["n"], "table/code": TABLE["code"]}
    for source in (parts, pattern, parts[0].parent.glob("*"), target):
        ds = pickle.loads(pickle.dumps(chunkflow.open_dataset(source)))
        epoch = joined(ds.batches(16, shuffle=True, row_index="row"))
        assert sorted(epoch["row"]) == list(range(100))
        assert_rows(epoch, expected, epoch["row"])
        assert ds["g/x"][29:33].compute().tolist() == DATA["g/x"][29:33].tolist()
    assert chunkflow.verify(target, parts).problems == []
    assert not chunkflow.verify(target, parts[:-1])
    with h5py.File(chunkflow.export(target, tmp_path / "all.h5").target) as file:
        assert file["table"][()].tolist() == TABLE.tolist()
    assert chunkflow.verify(target, tmp_path / "all.h5").problems == []


def test_scalars_and_attributes_that_differ_are_recorded(parts, target):
    root = zarr.open_group(chunkflow.convert(parts, target).target, mode="r")
    record = root.attrs["_nc_chunkflow"]
    assert "differ in /@day, /count." in str(chunkflow.verify(target))
    assert (root.attrs["day"], root["count"][()]) == (1, 30)
    assert [source["name"] for source in record["sources"]] == [f"part{n}.h5" for n in BOUNDS]
    assert record["parts"]["3"] == {"attributes": {"day": {"value": 10}}}
    assert record_of(target, "count")["parts"]["3"] == {"value": {"value": 69}}


def test_sources_of_any_format_and_stores_are_joined(tmp_path, target):
    np.save(tmp_path / "1.npy", [1, 2])
    np.savez_compressed(tmp_path / "2.npz", data=[3])
    chunkflow.convert(write_hdf5(tmp_path / "in.h5", {"data": [4, 5]}), tmp_path / "3.zarr")
    with pytest.raises(ChunkflowError, match=r"matches files, and also .*3\.zarr"):
        chunkflow.convert(tmp_path / "[123].*", target)
    sources = sorted(tmp_path.glob("[123].*"))
    assert "of 3 sources" in str(chunkflow.convert(sources, target))
    assert chunkflow.open_dataset(target).take(slice(None))["data"].tolist() == [1, 2, 3, 4, 5]
    assert chunkflow.verify(target, sources)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": [1, 2]}, r"it is in .*a\.h5, but not in .*b\.h5"),
        ({"x": [1, 2], "y": [1.0, 2.0]}, r"float64 in rows of shape \(\) in .*b\.h5, but int64"),
        ({"x": [1, 2], "y": [[1], [2]]}, r"shape \(1,\) in .*b\.h5"),
        ({"x": [1, 2], "y/z": [1, 2]}, r"a group in .*b\.h5"),
        ({"x": [1, 2, 3], "y": [1, 2]}, r"3 rows in .*a\.h5, where 'x' has 2"),
    ],
)
def test_a_mismatch_names_the_file_and_the_column(tmp_path, target, second, message):
    first = {"x": [1, 2], "y": [1, 2, 3][: len(second["x"])]}
    paths = [write_hdf5(tmp_path / "a.h5", first), write_hdf5(tmp_path / "b.h5", second)]
    with pytest.raises(ChunkflowError, match=f"/y: .*{message}"):
        chunkflow.convert(paths, target)
    with pytest.raises(ChunkflowError, match=f"'y' .*{message}"):
        chunkflow.open_dataset(paths)
    assert len(chunkflow.open_dataset(paths, columns="x")) == 2 + len(second["x"])


def test_a_file_with_a_short_column_is_named(tmp_path, target):
    paths = [write_hdf5(tmp_path / f"{n}.h5", {"x": [1, 2], "y": [1, 2][:n]}) for n in (1, 2, 3)]
    for job in (chunkflow.open_dataset, lambda paths: chunkflow.convert(paths, target)):
        with pytest.raises(ChunkflowError, match=r"y.*1 row in .*1\.h5, where 'x' has 2"):
            job(paths)


def test_wrong_lists(parts, tmp_path):
    (tmp_path / "alias").symlink_to(parts[0])
    for source, message in (
        ([], "empty"),
        ([parts[0], tmp_path / "alias"], "more than once"),
        (tmp_path / "*.hdf", "matches nothing"),
    ):
        with pytest.raises(ChunkflowError, match=message):
            chunkflow.open_dataset(source)


def test_two_tables_that_happen_to_be_as_long_in_one_file(tmp_path, target):
    for name, train, test in (("a", 10, 10), ("b", 20, 4)):
        lengths = {"x_train": train, "y_train": train, "x_test": test, "y_test": test}
        write_hdf5(tmp_path / f"{name}.h5", {column: np.ones(n) for column, n in lengths.items()})
    chunkflow.convert(tmp_path / "*.h5", target)
    assert len(chunkflow.open_dataset(target, columns="*_test")) == 14


@pytest.mark.parametrize("name", ["unit", "_Unsigned", "scale_factor", "values_block_0_kind"])
def test_numbers_that_mean_other_things_are_not_joined(tmp_path, name):
    for number in (1, 2):
        with h5py.File(
            write_hdf5(tmp_path / f"{number}.h5", {"x": np.ones(2, "i1,i1")}), "a"
        ) as file:
            file["x"].attrs[name] = number
    with pytest.raises(ChunkflowError, match=rf"has the {name} 2 in .*2\.h5"):
        chunkflow.open_dataset(tmp_path / "*.h5")


of_pandas = pytest.mark.filterwarnings("ignore:The default value of .track_times")
DAY = pd.to_datetime(["2020-01-01"])


def write_frames(folder, frames, options=({}, {})):
    paths = [folder / "a.h5", folder / "b.h5"]
    for path, frame, own in zip(paths, frames, options, strict=True):
        frame.to_hdf(path, key="df", **{"format": "table"} | own)
    return paths


@pytest.mark.slow
@of_pandas
@pytest.mark.parametrize("options", [{}, {"data_columns": True}])
def test_pandas_tables_that_agree_are_joined(tmp_path, target, options):
    times = pd.date_range("2020", periods=5, tz="Europe/Paris", name="when")
    whole = pd.DataFrame(
        {"c": pd.Categorical(list("bacab")), "t": times, "s": ["a", "b", "c", "long", ""]}, times
    ).assign(x=np.arange(5.0))
    paths = write_frames(tmp_path, [whole[:2], whole[2:]], [options] * 2)
    chunkflow.convert(paths, target)
    assert chunkflow.verify(target, paths).problems == []
    for source in (paths, target):
        pd.testing.assert_frame_equal(chunkflow.load(source, "df"), whole)
        assert chunkflow.open_dataset(source).take(slice(None))["c"].tolist() == list("bacab")
    exported = chunkflow.export(target, tmp_path / "all.h5").target
    found = pd.read_hdf(exported, "df", where="index > '2020-01-01'")
    assert found.to_dict("list") == whole[1:].to_dict("list")


@pytest.mark.slow
@of_pandas
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (pd.Categorical(["cat", "dog"]), pd.Categorical(["ant", "bee"]), "categories of"),
        (pd.Categorical(["a"], ["a", "b"]), pd.Categorical(["a"], ["b", "a"]), "categories of"),
        (pd.Categorical(["a"]), pd.Categorical(["a"], ordered=True), "order of"),
        (DAY.as_unit("ns"), DAY.as_unit("us"), r"type of .*datetime64\[us"),
        (DAY, pd.Index([1]), "type of"),
        (DAY.tz_localize("UTC"), DAY.tz_localize("Asia/Tokyo"), "Asia/Tokyo"),
        (DAY.tz_localize("UTC"), DAY, "UTC"),
    ],
)
def test_pandas_columns_that_mean_other_things_are_not_joined(
    tmp_path, target, first, second, message
):
    paths = write_frames(tmp_path, [pd.DataFrame({"c": values}) for values in (first, second)])
    for job in (chunkflow.load, chunkflow.open_dataset, lambda p: chunkflow.convert(p, target)):
        with pytest.raises(ChunkflowError, match=rf"{message}.*pandas\.concat"):
            job(paths)


@of_pandas
@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (lambda frame: frame.rename(columns={"x": "y"}), {}, "the columns"),
        (lambda frame: frame.set_axis(DAY.as_unit("s")), {}, "type of the index"),
        (lambda frame: frame.set_axis(DAY.tz_localize("UTC")), {}, "zone of the index"),
        (pd.DataFrame.copy, {"nan_rep": "none"}, "nan_rep"),
        (pd.DataFrame.copy, {"encoding": "latin-1"}, "encoding"),
        (pd.DataFrame.copy, {"format": "fixed"}, "format='table'"),
    ],
)
def test_pandas_frames_stored_in_other_ways_are_not_joined(tmp_path, second, options, message):
    frame = pd.DataFrame({"x": [1.0], "s": pd.array([None], "string")}, DAY)
    paths = write_frames(tmp_path, [frame, second(frame)], [{}, options])
    with pytest.raises(ChunkflowError, match=message):
        chunkflow.load(paths)


@of_pandas
def test_fixed_frames_are_not_joined_nor_frames_gathered_as_rows(tmp_path, target):
    frames = [pd.DataFrame({name: [1.0, 2.0]}) for name in "ab"]
    paths = write_frames(tmp_path, frames, [{"format": "fixed"}] * 2)
    stores = [chunkflow.convert(path, path.with_suffix(".zarr")).target / "df" for path in paths]
    for source in (paths, stores):
        with pytest.raises(ChunkflowError, match="format='table'"):
            chunkflow.open_dataset(source)
    for key in ("run1/df", "run2/df"):
        frames[0].to_hdf(tmp_path / "runs.h5", key=key, format="table")
    with pytest.raises(ChunkflowError, match="cannot be one row"):
        chunkflow.convert(tmp_path / "runs.h5", target, gather="run*")


def test_saved_roots_are_not_joined(tmp_path, target):
    stores = [tmp_path / "a.zarr", tmp_path / "b.zarr"]
    for number, store in enumerate(stores):
        chunkflow.save({f"r{number}": {"v": number}}, store)
    for job in (
        lambda: chunkflow.load(stores),
        lambda: chunkflow.load([store / "data" for store in stores]),
        lambda: dict(chunkflow.open_mapping(stores)),
        lambda: chunkflow.convert(stores, target),
    ):
        with pytest.raises(ChunkflowError, match="load each source by itself"):
            job()


@pytest.mark.slow
def test_an_attribute_named_like_that_of_episodes_changes_nothing(tmp_path, target):
    for name in "ab":
        with h5py.File(write_hdf5(tmp_path / f"{name}.h5", {"length": [50, 60]}), "a") as file:
            file["length"].attrs["episode_names"] = [f"{name}0", f"{name}1"]
    chunkflow.convert(tmp_path / "*.h5", target)
    for source in (tmp_path / "*.h5", target):
        assert chunkflow.load(source, "length").tolist() == [50, 60, 50, 60]
        assert len(chunkflow.open_dataset(source).sequences(2)) == 3
    assert "/length@episode_names" in str(chunkflow.verify(target))
