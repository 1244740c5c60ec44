"""xarray sees in the store what it sees in the netCDF file."""

import h5py
import numpy as np
import pytest
import xarray

import chunkflow
from tests.oracle import there_and_back

# netCDF4 brings an HDF5 library of its own, and warns about NumPy's structures as it is imported.
pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")


def dataset(path, mode="w"):
    import netCDF4

    return netCDF4.Dataset(path, mode)


def assert_seen_alike(source, store, group=None):
    with xarray.open_dataset(source, group=group, engine="netcdf4") as expected:
        found = xarray.open_zarr(store, group=group)
        for item in (found, *found.variables.values()):
            item.attrs.pop("_nc_chunkflow", None)
        xarray.testing.assert_identical(found, expected)
        assert {n: v.dtype.kind for n, v in found.items() if v.dtype.kind != "T"}.items() <= {
            n: v.dtype.kind for n, v in expected.items()
        }.items()


def weather(start=0):
    variables = {
        "packed": (("time", "y"), [[1.5, np.nan], [2, 3], [4, 5]], {"units": "K"}),
        "masked": ("time", np.array([1, np.nan, 3], "f4"), {"valid_range": [0, 9]}),
        "flag": ("time", [True, False, True]),
        "label": ("time", np.array(["a", "é", ""], object)),
        "code": ("y", np.array([b"ab", b"c"])),
        "wait": ("time", np.array([1, 2, 3], "m8[s]")),
        "Time": ("z", [1, 2, 3, 4]),
        "height": 2.5,
    }
    times = np.datetime64("2020-01-01", "ns") + np.arange(start, start + 3).astype("m8[D]")
    return xarray.Dataset(variables, {"time": times, "lat": ("y", [10.0, 20])}, {"title": ""})


ENCODING = {
    "packed": {
        "dtype": "i2",
        "scale_factor": 0.5,
        "add_offset": 1.0,
        "_FillValue": -9,
        "zlib": True,
    },
    "masked": {"_FillValue": -1.0},
    "time": {"units": "days since 2000-01-01"},
}


def test_masks_scaling_times_and_coordinates(tmp_path):
    source = tmp_path / "in.nc"
    weather().to_netcdf(source, encoding=ENCODING, unlimited_dims=["time"], engine="netcdf4")
    store = there_and_back(source)
    with xarray.open_dataset(source) as expected, xarray.open_dataset(tmp_path / "back.h5") as back:
        xarray.testing.assert_identical(back, expected)
        found = xarray.open_zarr(store).rename({"Time~2": "Time"})
        xarray.testing.assert_equal(found, expected)
        assert [found[name].dtype for name in ("flag", "masked")] == [bool, "f4"]
        lazy = xarray.decode_cf(chunkflow.open_datatree(store).to_dataset())
        xarray.testing.assert_equal(lazy, expected)


def test_the_corners_of_the_data_model(tmp_path):
    with dataset(tmp_path / "in.nc") as file:
        for name, length in (("t", None), ("x", 2), ("bare", 3), ("station", 2), ("letters", 3)):
            file.createDimension(name, length)
        file.createVariable("t", "i4", "t", fill_value=-1)[:1] = [5]
        file.createVariable("long", "f4", ("t", "x"))[:3] = np.ones((3, 2))
        file.createVariable("short", "i2", ("t", "x"), fill_value=-1)[:2] = 7
        file.createVariable("unfilled", "i2", "t", fill_value=False)[:1] = 7
        file.createVariable("x", "i1", "bare")[:] = [1, 2, 3]
        file.createVariable("station", "S1", ("station", "letters"))[:] = [list("abc"), list("def")]
        file.createVariable("kind", file.createEnumType("u1", "kinds", {"a": 0}), "x")[:] = [0, 0]
        child = file.createGroup("child")
        child.createDimension("x", 4)
        child.createVariable("x", "f8", "x")[:] = np.arange(4)
        child.createVariable("v", "u1", ("x", "bare"))[:] = 200
        child.createVariable("bare", "i1")[...] = 1
        child.renameVariable("bare", "t")
    store = there_and_back(tmp_path / "in.nc")
    for group in (None, "child"):
        assert_seen_alike(tmp_path / "in.nc", store, group)
    assert chunkflow.open_datatree(store)["child/v"].shape == (4, 3)


def test_dimension_scales_and_labels_of_plain_hdf5(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["x"], file["seconds"] = np.ones((3, 2)), [0.5, 1, 2]
        file["seconds"].make_scale("time")
        file["x"].dims[0].attach_scale(file["seconds"])
        file["x"].dims[1].label = "channel"
    found = xarray.open_zarr(there_and_back(tmp_path / "in.h5"))
    assert (found["x"].dims, list(found.coords)) == (("seconds", "channel"), ["seconds"])


def test_files_are_joined_along_their_unlimited_dimension(tmp_path, target):
    for start in (0, 3):
        path = tmp_path / f"day{start}.nc"
        weather(start).drop_vars("Time").to_netcdf(path, encoding=ENCODING, unlimited_dims=["time"])
    chunkflow.convert(tmp_path / "day*.nc", target)
    parts = [weather(start).drop_vars("Time") for start in (0, 3)]
    expected = xarray.concat(parts, "time", data_vars="minimal", coords="minimal", compat="equals")
    xarray.testing.assert_equal(xarray.open_zarr(target), expected)
    chunkflow.export(target, tmp_path / "joined.nc")
    with xarray.open_dataset(tmp_path / "joined.nc") as back:
        xarray.testing.assert_equal(back, expected)
    with dataset(path, "a") as file:
        file["time"].units, file["lat"][0] = "days since 2020-01-01", 11
    with pytest.raises(chunkflow.ChunkflowError, match=r"(?s)/time: .*units.*day3.*/lat: .*day3"):
        chunkflow.convert(tmp_path / "day*.nc", target, overwrite=True)


def test_files_without_an_unlimited_dimension_share_their_other_coordinates(tmp_path, target):
    parts = [
        xarray.Dataset({"a": (("t", "x"), np.full((2, 3), n))}, {"x": [7, 8, 9]}) for n in (0, 1)
    ]
    for number, part in enumerate(parts):
        part.to_netcdf(tmp_path / f"{number}.nc")
    chunkflow.convert(tmp_path / "*.nc", target)
    with xarray.open_dataset(chunkflow.export(target, tmp_path / "back.h5").target) as back:
        for found in (back, xarray.open_zarr(target)):
            xarray.testing.assert_equal(found, xarray.concat(parts, "t"))


def test_a_variable_that_grows_along_a_later_axis_is_not_joined(tmp_path, target):
    part = xarray.Dataset({"a": ("t", [1, 2]), "m": (("x", "t"), np.ones((3, 2)))})
    for number in (0, 1):
        part.to_netcdf(tmp_path / f"{number}.nc", unlimited_dims=["t"])
    with pytest.raises(chunkflow.ChunkflowError, match="/m: the dimension t grows"):
        chunkflow.convert(tmp_path / "*.nc", target)


def test_an_unnamed_array_and_a_selection_without_its_coordinates(tmp_path, target):
    xarray.DataArray([1, 2], {"__c": ("x", [3, 4]), "x": [5, 6]}, "x").to_netcdf(tmp_path / "in.nc")
    assert_seen_alike(tmp_path / "in.nc", chunkflow.convert(tmp_path / "in.nc", target).target)
    chunkflow.convert(tmp_path / "in.nc", target, include="__c", overwrite=True)
    assert "DIMENSION_LIST" in str(chunkflow.export(target, tmp_path / "back.h5"))
    with dataset(tmp_path / "back.h5", "r") as file:
        assert file["__c"][:].tolist() == [3, 4]


def test_a_short_variable_is_filled_up_unless_it_is_taken_alone_from_the_file(tmp_path, target):
    with dataset(source := tmp_path / "in.nc") as file:
        file.createDimension("t", None)
        file.createVariable("a", "i4", ("t",))[:3] = 1
        file.createVariable("b", "i4", ("t",), fill_value=-1)[:2] = 2
    chunkflow.convert(source, target)
    for found in (
        chunkflow.load(source)["b"],
        chunkflow.load(target, "b"),
        chunkflow.open_dataset(source, columns="b").take(slice(None))["b"],
    ):
        assert found.tolist() == [2, 2, -1]
    for found in (chunkflow.load(source, "b"), chunkflow.open_mapping(source)["b"]):
        assert found.tolist() == [2, 2]
