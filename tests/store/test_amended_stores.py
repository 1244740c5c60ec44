"""What another program adds to a store, or copies from it, keeps its meaning or is named."""

import json

import h5py
import numpy as np
import pytest
import xarray
import zarr

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.base.errors import ChunkflowWarning
from tests.helpers import assert_same, write_hdf5

GAPPED = [1.0, np.nan, 3.0]
PACKED = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 1.0, "_FillValue": -1}
REPACKED = {"dtype": "i2", "scale_factor": 0.125, "_FillValue": -99}


def from_netcdf(store, group=None, **encoding):
    file = store.with_suffix(".nc")
    xarray.Dataset({"a": ("t", GAPPED)}).to_netcdf(file, group=group, encoding={"a": encoding})
    return chunkflow.convert(file, store).target


def add_variable(store, name="c", rows=4):
    xarray.Dataset({name: ("other", np.arange(rows))}).to_zarr(store, mode="a")


@pytest.mark.parametrize("before", [{}, PACKED, {"_FillValue": 0.5}])
@pytest.mark.parametrize("after", [{}, REPACKED, {"_FillValue": 3.5}])
def test_a_copy_in_another_encoding(target, tmp_path, before, after):
    loaded = xarray.open_zarr(from_netcdf(target, **before)).load().drop_encoding()
    loaded.to_zarr(copy := tmp_path / "copy.zarr", encoding={"a": after})
    again = chunkflow.convert(copy, tmp_path / "again.zarr").target
    for found in (
        xarray.open_zarr(again),
        xarray.decode_cf(chunkflow.open_dataset(copy).to_xarray()),
    ):
        np.testing.assert_array_equal(found["a"], GAPPED)
    chunkflow.export(again, tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_equal(file["a"].attrs["_FillValue"], after.get("_FillValue", np.nan))


def test_a_copy_with_other_attributes(target, tmp_path):
    with h5py.File(source := write_hdf5(tmp_path / "in.h5", {"x": np.arange(4)}), "a") as file:
        file["x"].attrs.update(kept=np.int8(3), empty=h5py.Empty("f4"), one=np.ones(1, "i1"))
    loaded = xarray.open_zarr(chunkflow.convert(source, target).target).load()
    loaded["x"].attrs.update(empty=2, one="m")
    loaded.to_zarr(tmp_path / "copy.zarr")
    found = chunkflow.open_dataset(tmp_path / "copy.zarr").to_xarray()["x"].attrs
    assert (found, found["kept"].dtype) == ({"kept": 3, "empty": 2, "one": "m"}, np.int8)


def test_a_record_that_came_through_netcdf_is_no_attribute(target, tmp_path):
    xarray.open_zarr(from_netcdf(target)).to_netcdf(copy := tmp_path / "copy.nc")
    assert list(chunkflow.open_dataset(copy).to_xarray()["a"].attrs) == ["_FillValue"]


@pytest.mark.parametrize("layout", [{}, {"chunks": 4, "shards": 8}])
def test_a_shuffled_store_whose_every_shard_is_rewritten(target, tmp_path, layout):
    source = write_hdf5(tmp_path / "in.h5", {"b": np.arange(20)})
    chunkflow.convert(source, target, shuffle=True, **layout)
    loaded = xarray.open_zarr(target).load()
    loaded["c"] = loaded["b"] * 2
    loaded.to_zarr(target, mode="a")
    loaded.to_zarr(tmp_path / "copy.zarr")
    with pytest.warns(ChunkflowWarning, match="goes unnoticed"):
        amended = chunkflow.open_dataset(target)
    for ds in (amended, chunkflow.open_dataset(tmp_path / "copy.zarr")):
        with pytest.raises(ChunkflowError, match="shuffled"):
            ds.sequences(3)


def test_values_keep_their_meaning_without_the_root_s_record(target, tmp_path):
    numbers = np.arange(4)
    plain = {"x": numbers, "X": -numbers, "__p": numbers, "long": numbers.astype(np.longdouble)}
    with h5py.File(source := write_hdf5(tmp_path / "in.h5", plain), "a") as file:
        file.create_dataset("ragged", (4,), h5py.vlen_dtype("i4"))[2] = [5, 6]
        file["g/records"] = np.rec.fromarrays([numbers, -numbers], names="a,b")
        file["g/link"] = file["link"] = h5py.SoftLink("/x")
    add_variable(chunkflow.convert(source, target).target)
    with pytest.warns(ChunkflowWarning, match="links in the root.*pack"):
        report = chunkflow.convert(target, tmp_path / "copy.zarr")
    assert "links in the root" in "".join(report.omissions)
    with pytest.warns(ChunkflowWarning):
        assert chunkflow.verify(report.target, target)
    found = chunkflow.load(report.target)
    for name, values in plain.items():
        assert_same(found[name], values)
    assert found["ragged"][2].tolist() == [5, 6]
    assert_same(found["g"]["link"], numbers)
    assert found["g"]["records"].dtype.names == ("a", "b")


def test_a_record_that_xarray_gives_to_another_array_does_not_count(target, tmp_path):
    values = {"__p": np.arange(4).astype(np.longdouble)}
    chunkflow.convert(write_hdf5(tmp_path / "in.h5", values), target)
    (own,) = xarray.open_zarr(target).load().values()
    xarray.Dataset({"c": own.astype("f4").drop_encoding()}).to_zarr(target, mode="a")
    with pytest.warns(ChunkflowWarning):
        found = chunkflow.load(target)
    assert {name: found[name].dtype for name in found} == {"__p": np.longdouble, "c": "f4"}


def test_episodes_stay_apart(target, tmp_path):
    source = write_hdf5(tmp_path / "in.h5", {f"d{n}/o": np.arange(3) + 10 * n for n in range(2)})
    add_variable(chunkflow.convert(source, target, gather="d*", gather_as="episodes").target)
    with pytest.warns(ChunkflowWarning):
        ds = chunkflow.open_dataset(target, columns="o")
    assert ds.sequences(3).take(slice(None))["o"].tolist() == [[0, 1, 2], [10, 11, 12]]


def edit_root(store, change):
    document = json.loads((file := store / "zarr.json").read_text())
    change(document["attributes"])
    file.write_text(json.dumps(document))


def test_the_remedies_after_an_append_below_the_root(target):
    from_netcdf(target, "g")
    xarray.Dataset({"a": ("t", [7.0])}).to_zarr(target, group="g", append_dim="t")
    with pytest.raises(ChunkflowError, match=r"whole attribute, if .* lengthened"):
        chunkflow.load(target)
    edit_root(target, lambda attributes: attributes["_nc_chunkflow"].pop("checksum"))
    with pytest.raises(ChunkflowError, match="delete _nc_chunkflow from the store's own"):
        chunkflow.load(target)
    edit_root(target, lambda attributes: attributes.pop("_nc_chunkflow"))
    with pytest.warns(ChunkflowWarning):
        np.testing.assert_array_equal(chunkflow.load(target, "g/a"), [*GAPPED, 7])


def test_the_remedy_for_a_copy_with_the_root_s_record(target, tmp_path):
    store = zarr.open_group(from_netcdf(target), mode="r")
    group = zarr.open_group(copy := tmp_path / "copy.zarr", attributes=dict(store.attrs))
    group.create_array("a", data=store["a"][:], attributes=dict(store["a"].attrs))
    with pytest.raises(ChunkflowError, match="delete _nc_chunkflow from the store's own"):
        chunkflow.load(copy)
    del group.attrs["_nc_chunkflow"]
    np.testing.assert_array_equal(chunkflow.load(copy, "a"), GAPPED)
