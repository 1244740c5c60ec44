"""Samples along a later axis, against `numpy.moveaxis` and xarray's `transpose`."""

import h5py
import numpy as np
import pytest
import xarray

import chunkflow
from chunkflow import SourceError, UnknownNameError, UsageError
from tests.helpers import assert_rows, assert_same, joined, read_with_zarr, run_command, write_hdf5

RANDOM = np.random.default_rng(0)
STORED = {
    "images": RANDOM.random((5, 4, 300), np.float32),
    "label": np.arange(300.0)[None],
    "id": np.arange(300),
}
MOVED = {name: np.moveaxis(values, -1, 0) for name, values in STORED.items()}


@pytest.mark.parametrize("options", [{}, {"chunks": True}, {"compression": "gzip"}])
@pytest.mark.parametrize("row_axis", [-1, {"images": 2, "lab*": -1}])
def test_matlabs_last_axis_is_the_rows(tmp_path, options, row_axis):
    path = write_hdf5(tmp_path / "m.mat", STORED, **options)
    with pytest.raises(UsageError, match="give row_axis=-1"):
        chunkflow.open_dataset(path)
    ds = chunkflow.open_dataset(path, row_axis=row_axis)
    batch = joined(ds.batches(64, shuffle=True))
    assert_rows(batch, MOVED, batch["id"])
    assert_same(ds["images"][7:, 1].compute(), MOVED["images"][7:, 1])


@pytest.mark.parametrize("shuffle", [[], ["--shuffle"]])
def test_a_store_has_the_rows_first_and_exports_the_original(tmp_path, target, shuffle):
    path = write_hdf5(tmp_path / "m.mat", STORED, compression="gzip")
    pairs = np.array(list(zip(range(600), range(600, 0, -1), strict=True)), "i2,f4").reshape(2, 300)
    with h5py.File(path, "a") as file:
        file.create_dataset("pairs", data=pairs, chunks=(1, 7), maxshape=(2, None))
        file["names"] = np.array([b"x" * (n % 9) for n in range(600)], object).reshape(2, 300)
    assert run_command("convert", path, target, "--row-axis", "-1", *shuffle).exit_code == 0
    rows = read_with_zarr(target, "id")
    assert_same(read_with_zarr(target, "images"), MOVED["images"][rows])
    assert_same(read_with_zarr(target, "pairs/f0"), pairs["f0"].T[rows])
    assert chunkflow.verify(target, path).problems == []
    chunkflow.export(target, tmp_path / "back.mat")
    with h5py.File(path) as original, h5py.File(tmp_path / "back.mat") as back:
        for name, dataset in original.items():
            assert_same(back[name][...], dataset[...])
            assert (back[name].chunks, back[name].maxshape) == (dataset.chunks, dataset.maxshape)
    with h5py.File(path, "a") as file:
        file["images"][0, 1, 2] = 9
    assert "/images differs in 1 value" in str(chunkflow.verify(target, path))


@pytest.mark.parametrize("row_axis", ["time", 1])
def test_stations_by_time_are_joined_along_time(tmp_path, target, row_axis):
    years = [
        xarray.Dataset(
            {
                "flow": (("station", "time"), RANDOM.random((3, 3))),
                "place": (("station", "xy"), np.ones((3, 2))),
            },
            {"station": [10, 20, 30], "time": np.arange(3) + 3 * year},
        )
        for year in range(2)
    ]
    paths = [tmp_path / f"{number}.nc" for number in range(2)]
    for year, path in zip(years, paths, strict=True):
        year.to_netcdf(path)
    expected = xarray.concat(years, "time", data_vars="minimal")
    chunkflow.convert(paths, target, row_axis=row_axis)
    for ds in chunkflow.open_dataset(paths, row_axis=row_axis), chunkflow.open_dataset(target):
        assert sorted(ds.columns) == ["flow", "time"]
        xarray.testing.assert_equal(ds.to_xarray().load(), expected.transpose("time", ...))
    assert chunkflow.verify(target, paths).problems == []
    chunkflow.export(target, tmp_path / "back.nc")
    xarray.testing.assert_equal(xarray.load_dataset(tmp_path / "back.nc"), expected)


def test_the_dimension_that_is_chosen_beats_time(tmp_path, target):
    flow = xarray.Dataset(
        {"flow": (("time", "station"), RANDOM.random((4, 4)))}, {"time": range(4)}
    )
    flow.to_netcdf(path := tmp_path / "flow.nc", unlimited_dims="time")
    chunkflow.convert(path, target, row_axis="station")
    for ds in chunkflow.open_dataset(path, row_axis="station"), chunkflow.open_dataset(target):
        assert ds.columns == ["flow"]
        assert_same(ds.take(slice(None))["flow"], flow.flow.values.T)


def test_a_wrong_row_axis_is_explained(tmp_path):
    path = write_hdf5(tmp_path / "m.mat", STORED)
    with pytest.raises(SourceError, match="it has no axis 2; give row_axis a dict, or -1"):
        chunkflow.open_dataset(path, row_axis=2)
    assert len(chunkflow.open_dataset(path, columns="images", row_axis=2)) == 300
    for row_axis, error in [
        (3, UsageError),
        (1.0, UsageError),
        ("time", UnknownNameError),
        ({"x": 1}, UnknownNameError),
    ]:
        with pytest.raises(error):
            chunkflow.open_dataset(path, row_axis=row_axis)
