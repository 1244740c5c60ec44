"""Once decoded, a view is what xarray opens, and xarray can save it."""

import h5py
import numpy as np
import pytest
import xarray

import chunkflow
from tests.formats.test_netcdf import ENCODING, dataset, weather

pytestmark = [
    pytest.mark.stores,  # Python 3.11 has an older xarray too
    pytest.mark.filterwarnings("ignore:variable .* has data in the form of a dask array"),
    pytest.mark.filterwarnings("ignore:numpy.ndarray size changed"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
    pytest.mark.filterwarnings("ignore:The data type .* does not have a Zarr V3 specification"),
]


@pytest.fixture(params=["file", "store", "xarray's store"])
def opened(request, tmp_path):
    """A source, and what xarray makes of it."""
    made = weather().rename(Time="level").assign_coords(member=3)
    made["bounds"] = (("time", "side"), np.stack([made.time, made.time], 1))
    made["across"] = (("y", "time"), np.arange(6.0).reshape(2, 3))
    made["single"] = ("time", np.array([1, 2, np.nan], "f4"))
    made.time.attrs["bounds"] = "bounds"
    made.attrs |= {"n": np.int16(3), "names": ["a", "é"], "text": "é", "numbers": [1.5, 2]}
    narrow = {"dtype": "i1", "scale_factor": np.float32(0.5), "_FillValue": -1}
    options = {"encoding": ENCODING | {"single": narrow}, "unlimited_dims": ["time"]}
    made.to_netcdf(path := tmp_path / "in.nc", **options)
    with dataset(path, "a") as file:
        file.createVariable("side", "i4", "y")[:] = [8, 9]
        file["masked"].setncattr_string("one", "text")
    expected = xarray.load_dataset(path, decode_timedelta=True)
    if request.param == "store":
        return chunkflow.convert(path, tmp_path / "in.zarr").target, expected
    if request.param == "file":
        return path, expected
    expected.drop_vars("side").to_zarr(store := tmp_path / "in.zarr")
    return store, xarray.open_zarr(store, decode_timedelta=True).load()


def assert_decodes_to(view, expected):
    found = xarray.decode_cf(view, decode_timedelta=True).compute()
    xarray.testing.assert_identical(found, expected)
    numbers = [name for name in expected.variables if expected[name].dtype.kind in "biufmM"]
    assert [found[name].dtype for name in numbers] == [expected[name].dtype for name in numbers]


def test_views_decode_to_what_xarray_opens(opened):
    source, expected = opened
    ds = chunkflow.open_dataset(source)
    assert_decodes_to(ds.to_xarray(), expected)
    assert_decodes_to(chunkflow.open_datatree(source).to_dataset(), expected)
    for rows in ([2, 0], slice(1, 3)):
        assert_decodes_to(ds.subset(rows).to_xarray(), expected.isel(time=rows))
    chosen = chunkflow.open_dataset(source, columns="packed").to_xarray()
    assert list(chosen.data_vars) == ["packed"]
    xarray.testing.assert_identical(xarray.decode_cf(chosen).packed, expected.packed)
    windows = ds.sequences(2).to_xarray()
    assert (windows.packed.dims, windows.lat.dims) == (("sequence", "time", "y"), ("y",))


def test_views_can_be_saved_again(opened, tmp_path):
    source, expected = opened
    raw = [chunkflow.open_dataset(source).to_xarray(), chunkflow.open_datatree(source).to_dataset()]
    decoded = xarray.decode_cf(raw[0], decode_timedelta=True)
    # xarray gives undecoded letters one more axis each time that it saves them.
    for number, view in enumerate([*(view.drop_vars("code") for view in raw), decoded]):
        view.to_netcdf(file := tmp_path / f"{number}.nc")
        view.to_zarr(store := tmp_path / f"{number}.zarr")
        for path in (file, store):
            found = xarray.load_dataset(path, decode_timedelta=True)
            xarray.testing.assert_equal(found, expected.drop_vars(expected.keys() - view.keys()))


def test_a_tree_decodes_to_that_of_xarray_and_can_be_saved(tmp_path):
    groups = {"/": weather()[["masked"]], "inner/most": weather()[["packed"]]}
    xarray.DataTree.from_dict(groups).to_netcdf(path := tmp_path / "in.nc")
    tree = chunkflow.open_datatree(path)
    tree.to_netcdf(tmp_path / "again.nc")
    with (
        xarray.open_datatree(path) as expected,
        xarray.open_datatree(tmp_path / "again.nc") as again,
    ):
        xarray.testing.assert_identical(tree.map_over_datasets(xarray.decode_cf), expected)
        xarray.testing.assert_identical(again, expected)


def test_the_attributes_of_plain_hdf5_can_be_saved(tmp_path):
    with h5py.File(path := tmp_path / "in.h5", "w") as file:
        file["x"] = np.array([1, 2, -1], "i2")
        for node in (file, file["x"]):
            node.attrs.update(
                text=np.bytes_("a"), names=np.array([b"a", b"bc"]), none=h5py.Empty("S1")
            )
        file["x"].attrs.update(scale_factor=[0.5], _FillValue=np.array([-1], "i2"))
    view = chunkflow.open_dataset(path).subset(slice(1, None)).to_xarray()
    view.to_netcdf(tmp_path / "out.nc")
    view.to_zarr(tmp_path / "out.zarr")
    for found in map(xarray.load_dataset, (tmp_path / "out.nc", tmp_path / "out.zarr")):
        np.testing.assert_equal(found.x.values, [1, np.nan])
        assert found.attrs == found.x.attrs == {"text": "a", "names": ["a", "bc"], "none": ""}


def test_a_view_is_computed_together_with_other_dask_arrays(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(5)
    view = chunkflow.open_dataset(path)["x"]
    both = xarray.Dataset({"x": ("row", view), "twice": ("row", view * 2)}).compute()
    assert both["x"].values.tolist() == [0, 1, 2, 3, 4]
    assert both["twice"].values.tolist() == [0, 2, 4, 6, 8]
