"""The order of joined sources, each as one row, and which rows came from which."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray

import chunkflow
from chunkflow import ChunkflowError, ChunkflowWarning
from tests.helpers import run_command, write_hdf5

pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
ALL = slice(None)


@pytest.fixture
def months(tmp_path):
    """Each counts its days from its own first one, as xarray has it."""
    paths = [tmp_path / f"{name}.nc" for name in ("jan", "feb", "mar")]
    for month, path in enumerate(paths, 1):
        times = pd.date_range(f"2020-{month}-01", periods=month + 1)
        values = {"month": ("time", np.full(month + 1, month))}
        xarray.Dataset(values, {"time": times}, {"number": month}).to_netcdf(path)
    return paths


def months_of(source, **options):
    ds = chunkflow.open_dataset(source, columns="month", **options)
    return list(dict.fromkeys(ds.take(ALL)["month"].tolist()))


def test_a_list_that_is_reordered_gets_a_warning_whose_remedies_work(months):
    with pytest.warns(ChunkflowWarning) as caught:
        assert months_of(months) == [2, 1, 3]
    order, time = (str(warning.message) for warning in caught)
    assert "feb.nc, jan.nc, mar.nc" in order
    assert all(remedy in order for remedy in ("sort=False", "sort=True"))
    assert "sort='time'" in time
    assert {warning.filename for warning in caught} == {__file__}
    assert months_of(months, sort=True) == [2, 1, 3]
    assert months_of(months[::-1], sort=False) == [3, 2, 1]
    assert months_of(months[::-1], sort="time") == [1, 2, 3]


def test_a_glob_has_no_order_to_lose_but_its_time_may_run_backwards(months, tmp_path):
    for source in (tmp_path / "*.nc", tmp_path.glob("*.nc"), set(months)):
        with pytest.warns(ChunkflowWarning, match=r"backwards from .*feb.nc to .*jan.nc") as caught:
            months_of(source)
        assert len(caught) == 1


def test_times_that_overlap_are_named_and_recordings_that_start_anew_are_not(tmp_path):
    for number in (0, 1):
        grid = xarray.Dataset({"month": ("time", [number] * 3)}, {"time": np.arange(3) + number})
        grid.to_netcdf(tmp_path / f"{number}.nc")
        write_hdf5(tmp_path / f"{number}.h5", {"month": [number] * 3, "time": [0, 1, 2]})
        write_hdf5(tmp_path / f"{number}.hdf", {"month": [number], "time": [9 - number]})
    for sort in (None, "time"):
        with pytest.warns(ChunkflowWarning, match="overlap. Give sort=True"):
            months_of(tmp_path / "*.nc", sort=sort)
    assert months_of(tmp_path / "*.nc", sort=True) == months_of(tmp_path / "*.h5") == [0, 1]
    with pytest.warns(ChunkflowWarning, match="sort='time'"):
        months_of(tmp_path / "*.hdf")


@pytest.mark.parametrize(
    "keys",
    [
        [[3.5], [-1.0], [10.0]],
        [[b"run2"], [b"run1"], [b"run10"]],
        [[[1, 2]], [[1, 1]], [[2, 0]]],
        [5, 4, 6],
    ],
)
def test_sources_are_sorted_by_any_column_of_the_group(tmp_path, keys):
    for number, key in enumerate(keys):
        write_hdf5(tmp_path / f"{number}.h5", {"g/month": [number], "g/key": key})
    assert months_of(tmp_path / "*.h5", group="g", sort="key") == [1, 0, 2]


@pytest.mark.filterwarnings("ignore:The default value of .track_times")
def test_frames_are_sorted_by_a_column(tmp_path):
    for number, day in enumerate(["2021", "2020"]):
        frame = pd.DataFrame({"month": [number], "when": pd.to_datetime([day])})
        frame.to_hdf(tmp_path / f"{number}.h5", key="df", format="table")
    assert months_of(tmp_path / "*.h5", sort="when") == [1, 0]


def test_wrong_choices(tmp_path):
    for number, key in enumerate([np.nan, 1]):
        write_hdf5(tmp_path / f"{number}.h5", {"month": [number], "key": [float(key)]})
    for options, message in (
        ({"sort": "Key"}, "Did you mean 'key'"),
        ({"sort": "key"}, r"first value in .*0\.h5 is missing.*sort=False"),
        ({"sort": ["key"]}, "the name of one column"),
        ({"stack": "yes"}, "True or False"),
    ):
        with pytest.raises(ChunkflowError, match=message):
            months_of(tmp_path / "*.h5", **options)


@pytest.mark.parametrize(
    ("sort", "flags", "expected"),
    [
        (False, ["--no-sort"], [3, 1, 2]),
        (True, ["--sort", "natural"], [2, 1, 3]),
        ("time", ["--sort", "time"], [1, 2, 3]),
    ],
)
def test_verify_takes_sources_in_the_order_of_the_store(months, target, sort, flags, expected):
    listed, other = [months[2], *months[:2]], target.with_name("other.zarr")
    chunkflow.convert(listed, target, sort=sort, exclude="time")
    result = run_command("convert", *listed, other, "--concat", "--exclude", "time", *flags)
    assert "Warning" not in result.output
    for store in (target, other):
        assert months_of(store) == expected
        for source in (listed, months, months[0].with_name("*.nc")):
            assert chunkflow.verify(store, source).problems == []
    with h5py.File(months[0], "a") as file:
        file["month"][0] = 9
    assert not chunkflow.verify(target, months)


def test_the_command_warns_in_its_own_words(months, target):
    result = run_command("convert", *months, target, "--concat", "--exclude", "time")
    assert result.exit_code == 0
    assert all(words in result.stderr for words in ("Give --no-sort", "--sort 'time'"))


def test_each_source_has_its_name_rows_and_attributes(months, target):
    chunkflow.convert(months, target, sort=False, exclude="time")
    direct = chunkflow.open_dataset(months, columns="month", sort="time")
    for ds in (
        direct,
        pickle.loads(pickle.dumps(direct.subset([1]))),
        chunkflow.open_dataset(target),
    ):
        assert [(s.name, s.rows, s.attrs["number"].item()) for s in ds.sources] == [
            ("jan.nc", range(2), 1),
            ("feb.nc", range(2, 5), 2),
            ("mar.nc", range(5, 9), 3),
        ]
    chunkflow.convert(months, target, sort=False, exclude="time", shuffle=True, overwrite=True)
    for source, rows in ((target, 9), (months[0], 2)):
        (only,) = chunkflow.open_dataset(source).sources
        assert (only.name, only.rows) == (source.name, range(rows))


def test_sources_of_one_name_are_told_apart(tmp_path):
    for run in "ab":
        (tmp_path / run).mkdir()
        write_hdf5(tmp_path / run / "data.h5", {"x": [1]})
    ds = chunkflow.open_dataset(tmp_path / "*/data.h5")
    assert [source.name for source in ds.sources] == ["a/data.h5", "b/data.h5"]


@pytest.mark.parametrize("count", [1, 3])
def test_each_file_is_one_row_and_its_scalars_are_columns(tmp_path, target, count):
    images = np.arange(count * 6).reshape(count, 2, 3)
    for number, image in enumerate(images):
        record = np.array((number, 0.5), "i4,f4")
        values = {"image": image, "g/label": -number, "name": f"é{number}", "record": record}
        write_hdf5(tmp_path / f"{number}.h5", values)
    files = tmp_path / "?.h5"
    assert run_command("convert", files, target, "--stack").exit_code == 0
    assert chunkflow.verify(target, files).problems == []
    copy = chunkflow.convert(target, tmp_path / "copy.zarr").target
    assert chunkflow.verify(copy, target).problems == []
    back = chunkflow.export(target, tmp_path / "back.h5").target
    for ds in (
        chunkflow.open_dataset(files, stack=True),
        *map(chunkflow.open_dataset, (target, back)),
    ):
        rows = ds.take(ALL)
        assert rows["image"].tolist() == images.tolist()
        assert rows["g/label"].tolist() == (-rows["record/f0"]).tolist() == [0, -1, -2][:count]
        assert rows["name"].tolist() == ["é0", "é1", "é2"][:count]
    ds = chunkflow.open_dataset(files, stack=True, sort="g/label")
    assert [(s.name, s.rows) for s in ds.sources] == [
        (f"{count - 1 - row}.h5", range(row, row + 1)) for row in range(count)
    ]


def test_gathered_stores_are_numbered_through_as_the_error_advises(tmp_path, target):
    files = [
        write_hdf5(tmp_path / f"{name}.h5", {f"{name}{n}/x": [n] for n in range(2)})
        for name in "ab"
    ]
    with pytest.raises(ChunkflowError, match="Convert each, and open the stores as a list"):
        chunkflow.convert(files, target, gather="*")
    for how, column in (("rows", "group_number"), ("episodes", "episode")):
        stores = [tmp_path / f"{how}{number}.zarr" for number in (0, 1)]
        for file, store in zip(files, stores, strict=True):
            chunkflow.convert(file, store, gather="*", gather_as=how)
        view = chunkflow.open_dataset(stores).to_xarray()[column]
        (names,) = view.attrs.values()
        assert [names[number] for number in view.values] == ["a0", "a1", "b0", "b1"]


@pytest.mark.parametrize("kind", ["shuffled", "sparse", "compound"])
def test_rows_that_a_store_cannot_take_are_opened_beside_it(tmp_path, target, kind):
    source, name = tmp_path / "in.h5", "t/x" if kind == "compound" else "x"
    values = np.arange(4) * (kind != "sparse")
    if kind == "sparse":
        with h5py.File(source, "w") as file:
            file.create_dataset("x", (4,), "i8", chunks=(2,))
    else:
        write_hdf5(source, {"t": values.astype([("x", "i8")])} if "/" in name else {"x": values})
    chunkflow.convert(source, target, shuffle=kind == "shuffled")
    with pytest.raises(ChunkflowError, match="another store, and open the two as a list"):
        chunkflow.Writer(target, "append")
    with chunkflow.Writer(more := tmp_path / "more.zarr") as writer:
        writer.append({name: np.array([8, 9])})
    found = chunkflow.open_dataset([target, more], sort=False).take(ALL)
    assert (list(found), sorted(found[name])) == ([name], [*values, 8, 9])
    both = chunkflow.convert([target, more], tmp_path / "both.zarr", sort=False).target
    with h5py.File(chunkflow.export(both, tmp_path / "both.h5").target) as file:
        assert sorted(file[name]) == [*values, 8, 9]


def test_so_are_those_of_a_netcdf_store(tmp_path, target):
    parts = [xarray.Dataset({"x": (("time", "y"), [[n]])}, {"y": [5]}) for n in (1, 2)]
    for number, part in enumerate(parts):
        part.to_netcdf(tmp_path / f"{number}.nc")
    chunkflow.convert(tmp_path / "0.nc", target)
    with pytest.raises(ChunkflowError, match="a file like its source, and open the two as a list"):
        chunkflow.Writer(target, "append")
    view = chunkflow.open_dataset([target, tmp_path / "1.nc"], sort=False).to_xarray()
    xarray.testing.assert_equal(view, xarray.concat(parts, "time"))
