"""Joins and shuffles of arrays with named dimensions, against xarray."""

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray

import chunkflow
from chunkflow import ChunkflowError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:numpy.ndarray size changed"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
]
ALL = slice(None)
DAYS = {"units": "days since 2000-01-01"}


def grid(number):
    """Every dimension is as long as the others, so that only names can tell them apart."""
    values = np.arange(27.0).reshape(3, 3, 3) + 100 * number
    variables = {"a": (("time", "y", "x"), values), "dz": ("z", [1.0, 2, 4]), "height": 2}
    coordinates = {
        "time": ("time", np.arange(3) + 3 * number, DAYS),
        "y": [10.0, 20, 30],
        "x": [5, 6, 7],
        "z": [0, 1, 2],
        "lat": (("y", "x"), np.eye(3)),
    }
    return xarray.Dataset(variables, coordinates)


def write(folder, parts, suffix=".nc", **options):
    paths = [folder / f"part{number}{suffix}" for number in range(len(parts))]
    for part, path in zip(parts, paths, strict=True):
        (part.to_netcdf if suffix == ".nc" else part.to_zarr)(path, **options)
    return paths


def by_xarray(paths, **options):
    minimal = {"data_vars": "minimal", "coords": "minimal", "compat": "equals", "join": "exact"}
    with xarray.open_mfdataset(paths, **minimal | options) as joined:
        return joined.load()


def assert_joined(paths, target, expected, **options):
    chunkflow.convert(paths, target, **options)
    assert chunkflow.verify(target, paths).problems == []
    views = [chunkflow.open_dataset(paths, **options), chunkflow.open_dataset(target)]
    for found in (xarray.open_zarr(target), *(xarray.decode_cf(ds.to_xarray()) for ds in views)):
        xarray.testing.assert_equal(found, expected)


def routes(paths, name):
    """Every way to join one array, and not those that it depends on."""
    folder = paths[0].parent

    def stores(**options):
        return [
            chunkflow.convert(p, folder / f"{p.stem}.store", overwrite=True, **options).target
            for p in paths
        ]

    yield lambda: chunkflow.open_dataset(paths, columns=name)
    yield lambda: chunkflow.convert(paths, folder / "part.zarr", include=name)
    yield lambda: chunkflow.load(paths, name)
    yield lambda: chunkflow.open_dataset([store / name for store in stores()])
    yield lambda: chunkflow.open_dataset(stores(include=name))
    if paths[0].suffix == ".zarr":
        yield lambda: chunkflow.open_dataset([path / name for path in paths])


@pytest.mark.parametrize(
    ("suffix", "options"), [(".nc", {}), (".nc", {"unlimited_dims": ["time"]}), (".zarr", {})]
)
def test_what_does_not_run_along_time_is_kept_once(tmp_path, target, suffix, options):
    paths = write(tmp_path, [grid(0), grid(1)], suffix, **options)
    assert_joined(paths, target, by_xarray(paths, engine="zarr" if suffix == ".zarr" else None))
    assert sorted(chunkflow.open_dataset(paths).columns) == ["a", "time"]


@pytest.mark.parametrize("rows", ["sample", "cast", "n"])
def test_rows_need_not_be_times(tmp_path, target, rows):
    parts = [grid(n).drop_vars(["time", "z"]).rename(time=rows, z="k") for n in (0, 1)]
    paths = write(tmp_path, parts)
    assert_joined(paths, target, by_xarray(paths, combine="nested", concat_dim=rows))


def test_tiles_and_samples_that_each_file_counts_anew(tmp_path, target):
    tiles = [
        grid(n).a[0].drop_vars(["time", "lat"]).assign_coords(y=np.arange(3) + 3 * n)
        for n in (0, 1)
    ]
    samples = [grid(n).a.rename(time="case").assign_coords(case=[0, 1, 2]) for n in (0, 1)]
    for parts, rows in ((tiles, "y"), (samples, "case")):
        (folder := tmp_path / rows).mkdir()
        paths = write(folder, parts)
        expected = by_xarray(paths, combine="nested", concat_dim=rows)
        assert_joined(paths, folder / "out.zarr", expected)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ds: ds.transpose("time", "x", "y", "z"), r"dimensions \('time', 'x', 'y'\)"),
        (lambda ds: ds.transpose("y", "time", "x", "z"), r"dimensions \('y', 'time', 'x'\)"),
        (lambda ds: ds.rename(x="level"), r"dimensions \('time', 'y', 'level'\)"),
        (lambda ds: ds.assign_coords(y=[30.0, 20, 10]), "depends on the coordinate y"),
        (lambda ds: ds.assign_coords(lat=ds.lat + 1), "depends on the coordinate lat"),
    ],
)
def test_another_grid_is_refused_by_every_route(tmp_path, target, suffix, change, message):
    paths = write(tmp_path, [grid(0), change(grid(1))], suffix)
    for job in routes(paths, "a"):
        with pytest.raises(ChunkflowError, match=message):
            job()
    assert "/a" in chunkflow.convert(paths, target, skip_unreadable=True).skipped


def test_the_same_grid_is_joined_by_every_route(tmp_path):
    other = grid(1).assign_coords(y=np.array([10, 20, 30], "f4"))
    for job in routes(write(tmp_path, [grid(0), other], ".zarr"), "a"):
        job()
    found = chunkflow.load(tmp_path / "part.zarr", "a")
    assert found.tolist() == np.concatenate([grid(0).a, grid(1).a]).tolist()


@pytest.mark.parametrize(
    "dropped",
    [[], ["lat"], ["y", "x", "lat"], ["time"], ["time", "y", "x"], ["time", "y", "x", "lat"]],
    ids=str,
)
def test_images_are_not_glued_and_can_be_stacked(tmp_path, target, dropped):
    paths = write(tmp_path, [grid(n).a[0].drop_vars(dropped) for n in (0, 1)])
    for job in (
        chunkflow.open_dataset,
        lambda p: chunkflow.convert(p, target),
        *[lambda p: next(routes(p, "a"))()],
    ):
        with pytest.raises(ChunkflowError, match=r"share the dimension y.*stack=True"):
            job(paths)
    rows = "row" if "time" in dropped else "time"
    expected = by_xarray(paths, combine="nested", concat_dim=rows, data_vars="all")
    assert_joined(paths, target, expected, stack=True)
    with h5py.File(chunkflow.export(target, tmp_path / "back.h5").target) as back:
        assert back["a"][()].tolist() == expected.a.values.tolist()
        assert [axis.label for axis in back["a"].dims][1:] == ["y", "x"]


def test_images_on_other_grids_are_not_stacked(tmp_path):
    paths = write(tmp_path, [grid(0).a[0], grid(1).a[0].assign_coords(y=[1.0, 2, 3])])
    with pytest.raises(ChunkflowError, match="depends on the coordinate y"):
        chunkflow.open_dataset(paths, columns="a", stack=True)


def test_a_scalar_coordinate_that_differs_goes_with_its_rows(tmp_path, target):
    paths = write(tmp_path, [grid(n).assign_coords(level=500 + n) for n in (0, 1)])
    expected = by_xarray(paths, combine="nested", concat_dim="time", coords="different")
    assert expected.level.values.tolist() == [500] * 3 + [501] * 3
    assert_joined(paths, target, expected)
    assert sorted(chunkflow.open_dataset(paths).columns) == ["a", "time"]
    back = chunkflow.export(target, tmp_path / "back.nc").target
    assert xarray.load_dataset(back).level.values.tolist() == expected.level.values.tolist()


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (DAYS, {"units": "days since 2000-01-01 00:00:00"}, True),
        (DAYS, {"units": "day since 2000-1-1T00:00:00Z", "calendar": "Gregorian"}, True),
        (DAYS, DAYS | {"calendar": "proleptic_gregorian"}, True),
        (DAYS | {"calendar": "noleap"}, DAYS | {"calendar": "365_day"}, True),
        (DAYS, {"units": "days since 2000-01-01 12:00:00"}, False),
        (DAYS, {"units": "days since 2000-01-01 00:00:00 +01:00"}, False),
        (DAYS, {"units": "hours since 2000-01-01"}, False),
        (DAYS, DAYS | {"calendar": "noleap"}, False),
        ({"units": "days since 1-1-1"}, {"units": "days since 2001-01-01"}, False),
        ({"units": "steps since start"}, {"units": "steps since reset"}, False),
    ],
)
def test_times_are_joined_if_they_mean_the_same(tmp_path, target, first, second, is_same):
    parts = [grid(0), grid(1)]
    parts[0].time.attrs, parts[1].time.attrs = first, second
    paths = write(tmp_path, parts)
    if is_same:
        assert_joined(paths, target, by_xarray(paths))
    else:
        with pytest.raises(ChunkflowError, match=r"/time: it has the (units|calendar)"):
            chunkflow.convert(paths, target, sort=True)


def test_the_remedies_for_other_origins_and_other_packing(tmp_path, target):
    paths = [tmp_path / "0.nc", tmp_path / "1.nc"]
    for number, path in enumerate(paths):
        part = grid(number).assign(p=lambda ds: ds.a)
        part["time"] = pd.date_range(f"202{number}", periods=3)
        packing = {"dtype": "i2", "scale_factor": 1 / (1 + number), "_FillValue": -1}
        part.to_netcdf(path, encoding={"p": packing})
    expected = by_xarray(paths).drop_vars(["time", "p"])
    with pytest.raises(ChunkflowError, match=r"(?s)units.*as in columns=\['a'\]"):
        chunkflow.open_dataset(paths)
    view = chunkflow.open_dataset(paths, columns=["a"]).to_xarray()
    xarray.testing.assert_equal(xarray.decode_cf(view).a, expected.a)
    with pytest.raises(ChunkflowError, match="skip_unreadable=True"):
        chunkflow.convert(paths, target)
    for options in ({"skip_unreadable": True}, {"exclude": ["time", "p"]}):
        chunkflow.convert(paths, target, overwrite=True, **options)
        assert chunkflow.verify(target, paths).problems == []
        back = chunkflow.export(target, tmp_path / "back.nc", overwrite=True).target
        xarray.testing.assert_equal(xarray.open_zarr(target), expected)
        assert xarray.load_dataset(back).a.values.tolist() == expected.a.values.tolist()


def test_a_coordinate_as_long_as_the_rows_is_no_column(tmp_path, target):
    (path,) = write(tmp_path, [grid(0)])
    chunkflow.convert(path, target)
    for source in (path, target):
        for columns in (None, "*"):
            assert sorted(chunkflow.open_dataset(source, columns=columns).columns) == ["a", "time"]
        view = chunkflow.open_dataset(source).subset([2, 0]).to_xarray()
        xarray.testing.assert_equal(xarray.decode_cf(view), by_xarray([path]).isel(time=[2, 0]))
        with pytest.raises(ChunkflowError, match=r"'y' runs along the dimension y.*Leave one"):
            chunkflow.open_dataset(source, columns=["a", "y"])
        assert chunkflow.open_dataset(source, columns="y").take(ALL)["y"].tolist() == [10, 20, 30]


def test_a_shuffle_moves_only_the_rows(tmp_path, target):
    (path,) = write(tmp_path, [grid(0)])
    chunkflow.convert(path, target, shuffle=True, seed=1)
    again = chunkflow.convert(target, tmp_path / "again.zarr", shuffle=True, seed=2).target
    for store in (target, again):
        found = xarray.open_zarr(store)
        order = found.source_row.values
        assert order.tolist() != [0, 1, 2]
        xarray.testing.assert_equal(
            found.drop_vars("source_row"), by_xarray([path]).isel(time=order)
        )
        assert chunkflow.verify(store, path).problems == []
    with pytest.raises(ChunkflowError, match=r"earlier shuffle.*Shuffle its source"):
        chunkflow.convert(target, again, shuffle_columns="dz", overwrite=True)
    chunkflow.convert(path, again, shuffle_columns="dz", overwrite=True)
    assert xarray.open_zarr(again).time.equals(by_xarray([path]).time)


def test_groups_on_other_grids_are_not_gathered(tmp_path, target):
    for name, other in (
        ("swapped", grid(1).transpose("time", "x", ...)),
        ("moved", grid(1).assign_coords(x=[1, 2, 3])),
    ):
        xarray.DataTree.from_dict({"run0": grid(0), "run1": other}).to_netcdf(
            tmp_path / f"{name}.nc"
        )
    options = {"gather": "run*", "include": "run*/a"}
    for how in ("rows", "episodes"):
        with pytest.raises(ChunkflowError, match="/a: it has the dimensions"):
            chunkflow.convert(tmp_path / "swapped.nc", target, gather_as=how, **options)
    with pytest.raises(ChunkflowError, match="/a: it depends on the coordinate x"):
        chunkflow.convert(tmp_path / "moved.nc", target, gather_as="episodes", **options)
    chunkflow.convert(tmp_path / "moved.nc", target, gather="run*")
    assert chunkflow.load(target, "x").tolist() == [[5, 6, 7], [1, 2, 3]]


def test_counted_rows_of_cf_go_on_with_their_counts(tmp_path, target):
    counts = ("station", [1, 2], {"sample_dimension": "obs"})
    parts = [xarray.Dataset({"size": counts, "t": ("obs", np.arange(3) + 3 * n)}) for n in (0, 1)]
    paths = write(tmp_path, parts, unlimited_dims=["obs"])
    chunkflow.convert(paths, target)
    assert chunkflow.load(target, "size").tolist() == [1, 2, 1, 2]
    with pytest.raises(ChunkflowError, match="'size' is an index"):
        chunkflow.convert(paths[0], target, shuffle_columns="t", overwrite=True)


def test_indexed_rows_of_cf_need_the_same_stations(tmp_path):
    index = ("obs", [0, 1, 1], {"instance_dimension": "station"})
    parts = [xarray.Dataset({"of": index, "id": ("station", ids)}) for ids in ([7, 8], [8, 7])]
    with pytest.raises(ChunkflowError, match="depends on the order of id"):
        chunkflow.open_dataset(write(tmp_path, parts), columns="of")


def test_chunks_by_dimension_are_as_in_xarray(tmp_path, target):
    (path,) = write(tmp_path, [grid(0)])
    chunks = {"time": 2, "y": 1, "x": -1}
    report = chunkflow.convert(path, target, chunks={"dz": 2} | chunks, shards={"time": 2})
    expected = grid(0).chunk(chunks)
    for name in ("a", "lat"):
        assert report.arrays[name].chunks == expected[name].data.chunksize
    assert (report.arrays["dz"].chunks, report.arrays["a"].shards) == ((2,), (2, 3, 3))
    with pytest.raises(ChunkflowError, match=r"No array or dimension matches 'tmie'.*'time'"):
        chunkflow.convert(path, target, chunks={"tmie": 2}, overwrite=True)


def raster(number):
    return grid(number).drop_vars("lat").rename(y="row", x="col")


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_a_dimension_may_really_be_called_row(tmp_path, target, suffix):
    paths = write(tmp_path, [raster(0), raster(1)], suffix)
    assert_joined(paths, target, by_xarray(paths, engine="zarr" if suffix == ".zarr" else None))
    chunkflow.convert(paths[0], mixed := tmp_path / "mixed.zarr", shuffle=True, seed=1)
    assert xarray.open_zarr(mixed).row.values.tolist() == [10, 20, 30]
    (folder := tmp_path / "images").mkdir()
    paths = write(folder, [raster(n).a[0].drop_vars(["row", "col"]) for n in (0, 1)], suffix)
    with pytest.raises(ChunkflowError, match="stack=True"):
        chunkflow.open_dataset(paths)
    assert chunkflow.open_dataset(paths, stack=True).to_xarray().a.dims == ("time", "row", "col")


def with_steps(unit):
    return lambda ds: ds.rename(x="step").assign_coords(step=pd.to_timedelta([0, 1, 2], unit=unit))


def projected(zone):
    crs = (
        (),
        0,
        {"grid_mapping_name": "transverse_mercator", "longitude_of_central_meridian": zone},
    )
    return lambda ds: ds.assign(crs=crs, a=ds.a.assign_attrs(grid_mapping="crs"))


def bounded(origin):
    def change(ds):
        ds.time.attrs = {"units": f"days since {origin}", "bounds": "a"}
        return ds.assign(a=(("time", "side"), np.ones((3, 2))))

    return change


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (with_steps("h"), with_steps("D"), "the units of step"),
        (projected(3.0), projected(9.0), "the projection crs"),
        (bounded("2000-01-01"), bounded("2001-01-01"), "the units of time"),
        (lambda ds: ds > 1, lambda ds: ds.astype("i1"), "has the dtype"),
        (
            lambda ds: ds.drop_vars("time"),
            lambda ds: ds.drop_vars("time").rename(time="lev"),
            "dimensions",
        ),
    ],
)
def test_the_same_numbers_with_another_meaning_are_refused(tmp_path, first, second, message):
    for job in routes(write(tmp_path, [first(grid(0)), second(grid(1))]), "a"):
        with pytest.raises(ChunkflowError, match=message):
            job()


def test_a_climatology_is_not_the_rows(tmp_path, target):
    parts = [grid(n).assign(usual=("month", np.arange(12.0))) for n in (0, 1)]
    paths = write(tmp_path, parts)
    assert_joined(paths, target, by_xarray(paths))
    samples = xarray.Dataset({"x": ("sample", np.ones(40)), "usual": parts[0].usual})
    samples.to_netcdf(path := tmp_path / "samples.nc")
    with pytest.raises(ChunkflowError, match="These line up"):
        chunkflow.open_dataset(path)


def test_mere_labels_do_not_part_columns_of_one_length(tmp_path, target):
    for number in (0, 1):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["x"], file["y"] = np.arange(8) + 8 * number, np.arange(8)
            file["x"].dims[0].label, file["y"].dims[0].label = "time", "sample"
    chunkflow.convert(tmp_path / "*.h5", target, shuffle=True)
    rows = chunkflow.open_dataset(target).take(ALL)
    assert (rows["x"] % 8).tolist() == rows["y"].tolist() != sorted(rows["y"])


@pytest.mark.parametrize("times", [["2020-03-01", "2020-01-01T06"], ["2020", "2021"]])
def test_images_whose_times_each_have_their_own_origin_are_stacked(tmp_path, target, times):
    parts = [grid(n).a[0].assign_coords(time=pd.Timestamp(time)) for n, time in enumerate(times)]
    paths = write(tmp_path, parts)
    expected = by_xarray(paths, combine="nested", concat_dim="time", data_vars="all")
    assert_joined(paths, target, expected.sortby("time"), stack=True, sort="time")


@pytest.mark.parametrize("coordinates", [{}, {"station": ["a", "b"]}])
def test_tables_of_a_day_each_are_joined_with_their_days(tmp_path, target, coordinates):
    days = pd.date_range("2020", periods=2)
    parts = [
        xarray.Dataset({"v": ("station", [n, 9])}, coordinates | {"day": days[n]}) for n in (0, 1)
    ]
    paths = write(tmp_path, parts)
    assert_joined(
        paths, target, xarray.concat(parts, "station", coords="different", compat="equals")
    )
