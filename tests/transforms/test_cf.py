"""`decode=True` against xarray, on files that xarray and netCDF4 wrote."""

import pickle
import warnings

import netCDF4
import numpy as np
import pytest
import xarray

import chunkflow
from chunkflow import SourceError
from tests.helpers import assert_same, joined, run_command
from tests.science import write_month, xarrays


@pytest.fixture
def months(tmp_path):
    return [write_month(tmp_path / f"{month}.nc", month) for month in (1, 2, 3)]


def assert_as_xarray(ds, expected):
    order = joined(ds.batches(5, shuffle=True, row_index="row"))
    loaded = joined(part.load() for part in ds.partitions(2))
    for name in ds.columns:
        values = expected[name].values
        assert_same(order[name], values[order["row"]])
        assert_same(loaded[name], values)
        assert_same(ds.take([1, 0])[name], values[[1, 0]])
        assert_same(ds[name].compute(), values)


def test_one_file_is_what_xarray_gives(months):
    ds, expected = chunkflow.open_dataset(months[0], decode=True), xarray.load_dataset(months[0])
    assert_as_xarray(ds, expected)
    xarray.testing.assert_identical(ds.to_xarray().load(), expected)
    assert "decode=True" not in repr(ds)
    assert "decode=True would change: time, t2m" in repr(
        chunkflow.open_dataset(months[0], columns=["time", "t2m"])
    )


@pytest.mark.parametrize("budget", ["1GiB", "6MiB"])
def test_months_with_their_own_packing_and_origin_are_joined(tmp_path, budget):
    paths = [
        write_month(tmp_path / f"{m}.nc", m, 20, grid=(90, 120), chunksizes=(2, 45, 60))
        for m in (1, 2, 3)
    ]
    with pytest.raises(SourceError, match="decode=True joins"):
        chunkflow.open_dataset(paths)
    ds = chunkflow.open_dataset(paths[::-1], decode=True, sort="time", memory_budget=budget)
    assert_as_xarray(pickle.loads(pickle.dumps(ds)), xarrays(paths))


def test_the_cache_holds_what_is_stored(tmp_path):
    path = write_month(
        tmp_path / "1.nc", 1, 28, grid=(200, 300), chunksizes=(1, 200, 300), scale_factor=0.5
    )
    ds = chunkflow.open_dataset(path, columns="t2m", decode=True, memory_budget="12MiB")
    assert ds.nbytes > 12 * 2**20
    loader = ds.batches(1, shuffle=True, shuffle_window=2)
    first, read = joined(loader), ds.stats.bytes_read
    assert np.nansum(joined(loader)["t2m"]) == pytest.approx(np.nansum(first["t2m"]))
    assert ds.stats.bytes_read == read


def test_months_of_other_types_are_promoted(tmp_path, months):
    write_month(months[1], 2, scale_factor=0.01, add_offset=280.0)
    write_month(months[2], 3, dtype="f4", scale_factor=np.float32(1), _FillValue=-999.0)
    assert_as_xarray(chunkflow.open_dataset(months, decode=True), xarrays(months))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_store_has_the_decoded_values_and_verify_compares_those(months, target, shuffle):
    result = run_command(
        "convert", *months, target, "--concat", "--decode", *["--shuffle"] * shuffle
    )
    assert result.exit_code == 0
    stored, expected = xarray.open_zarr(target).sortby("time").load(), xarrays(months)
    xarray.testing.assert_equal(stored.drop_vars("source_row", errors="ignore"), expected)
    assert chunkflow.verify(target, months[::-1]).problems == []
    for decode in (False, True):
        batch = chunkflow.open_dataset(target, decode=decode).take(slice(None))
        assert_same(batch["t2m"][np.argsort(batch["time"])], expected.t2m.values)
    copy = chunkflow.convert(target, target.with_name("copy.zarr")).target
    assert chunkflow.verify(copy, target)
    assert chunkflow.verify(copy, months)
    assert chunkflow.export(target, target.with_name("back.h5")).datasets == 5
    with netCDF4.Dataset(months[1], "a") as file:
        file["t2m"].add_offset += 1
    assert "/t2m differs" in str(chunkflow.verify(target, months))


@pytest.mark.parametrize("calendar", ["noleap", "360_day", "julian"])
def test_calendars_that_numpy_lacks_are_those_of_cftime(tmp_path, target, calendar):
    paths = [write_month(tmp_path / f"{m}.nc", m, 30, calendar) for m in (2, 4)]
    ds, expected = chunkflow.open_dataset(paths, decode=True), xarrays(paths)
    assert_as_xarray(ds, expected)
    xarray.testing.assert_equal(ds.to_xarray().load(), expected)
    chunkflow.convert(paths, target, decode=True)
    xarray.testing.assert_equal(xarray.open_zarr(target).load(), expected)
    assert_as_xarray(chunkflow.open_dataset(target, decode=True), expected)
    assert chunkflow.verify(target, paths)
    with pytest.raises(SourceError, match=f"{calendar} dates"):
        chunkflow.open_dataset([paths[0], write_month(tmp_path / "9.nc", 9)], decode=True)


def write_variable(path, values, dimensions=("time",), **attributes):
    with netCDF4.Dataset(path, "w") as file:
        for name, length in zip(dimensions, np.shape(values), strict=True):
            file.createDimension(name, None if name == "time" else length)
        fill = attributes.pop("_FillValue", None)
        variable = file.createVariable("v", values.dtype, dimensions, fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable[:] = values
        variable.setncatts(attributes)
    return path


BYTES = np.arange(-128, 128, dtype="i1").repeat(2)
VARIABLES = {
    "unsigned": (BYTES, {"_Unsigned": "true"}),
    "unsigned and packed": (BYTES, {"_Unsigned": "true", "_FillValue": -1, "scale_factor": 0.1}),
    "several missing": (BYTES, {"_FillValue": 3, "missing_value": np.array([4, 5], "i1")}),
    "wide integers": (np.arange(9), {"_FillValue": 4}),
    "floats": (np.arange(9.0), {"missing_value": 4.0, "add_offset": 2}),
    "not a number": (np.array([1, np.nan], "f4"), {"_FillValue": np.nan}),
    "missing times": (
        np.arange(9),
        {"units": "days since 2001-1-1 0:0", "_FillValue": 4, "add_offset": 7300},
    ),
    "fractions of days": (np.arange(9) / 7, {"units": "days since 1999-12-31T06:00+02:00"}),
    "durations": (np.arange(9), {"units": "hours", "dtype": "timedelta64[s]"}),
    "far future": (np.arange(9), {"units": "days since 2300-01-01"}),
    "flags": (BYTES % 2, {"dtype": "bool"}),
    "letters": (np.array([b"ab", b"c"]).view("S1").reshape(2, 2), {"dimensions": ("time", "n")}),
    "text": (
        np.array(["é".encode(), b"c"]).view("S1").reshape(2, 2),
        {"dimensions": ("time", "n"), "_Encoding": "utf-8"},
    ),
}


@pytest.mark.parametrize("name", VARIABLES)
def test_each_coding_is_xarrays(tmp_path, target, name):
    values, attributes = VARIABLES[name]
    path = write_variable(tmp_path / "v.nc", values, **attributes)
    with warnings.catch_warnings(action="ignore"):
        expected = xarray.load_dataset(path)
    assert_as_xarray(chunkflow.open_dataset(path, decode=True), expected)
    chunkflow.convert(path, target, decode=True)
    assert_as_xarray(chunkflow.open_dataset(target, decode=True), expected)
    assert chunkflow.verify(target, path).problems == []


def test_years_on_both_sides_of_numpys_last_are_joined(tmp_path):
    paths = [
        write_variable(tmp_path / f"{y}.nc", np.arange(2), units=f"days since {y}-01-01")
        for y in (2200, 2300)
    ]
    dates = chunkflow.open_dataset(paths, decode=True).take(slice(None))["v"]
    assert [(date.year, date.day) for date in dates] == [(2200, 1), (2200, 2), (2300, 1), (2300, 2)]


def test_a_missing_date_of_cftime_is_none(tmp_path):
    clock = {"units": "days since 2000-01-01", "calendar": "360_day"}
    path = write_variable(tmp_path / "v.nc", np.array([0, np.nan, 59]), **clock)
    dates = chunkflow.open_dataset(path, decode=True).take(slice(None))["v"]
    assert [date and date.strftime("%m-%d") for date in dates] == ["01-01", None, "02-30"]


def test_time_bounds_count_as_their_coordinate(months):
    with netCDF4.Dataset(months[0], "a") as file:
        file.createDimension("ends", 2)
        file.createVariable("bounds", "f8", ("time", "ends"))[:] = np.arange(12).reshape(6, 2)
        file["time"].bounds = "bounds"
    assert_as_xarray(chunkflow.open_dataset(months[0], decode=True), xarray.load_dataset(months[0]))


def test_times_that_xarray_cannot_decode_are_named(tmp_path):
    path = write_variable(tmp_path / "v.nc", np.arange(3), units="steps since start")
    with pytest.raises(SourceError, match=r"'v' \(xarray cannot decode it: .*steps since start"):
        chunkflow.open_dataset(path, decode=True)
    path = write_variable(
        tmp_path / "w.nc", np.array([0, 200_000, 1]), units="days since 2000-01-01"
    )
    with pytest.raises(SourceError, match="times that NumPy cannot hold"):
        chunkflow.open_dataset(path, decode=True).take([1])


def test_an_export_names_the_times_that_netcdf_cannot_read(tmp_path, target):
    grid = xarray.Dataset({"t": ("time", [1.0, 2.0])}, {"time": np.array([0, 1], "M8[D]")})
    grid.to_netcdf(tmp_path / "a.nc")
    chunkflow.convert(tmp_path / "a.nc", target, decode=True)
    assert "/time hold NumPy's times" in str(chunkflow.export(target, tmp_path / "b.h5"))
    xarray.open_zarr(target).drop_encoding().to_netcdf(tmp_path / "b.nc")
    in_nanoseconds = grid.assign_coords(time=grid["time"].astype("M8[ns]"))  # as xarray loads it
    xarray.testing.assert_equal(xarray.load_dataset(tmp_path / "b.nc"), in_nanoseconds)
