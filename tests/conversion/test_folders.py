"""A folder of unlike files as one store, against h5py and xarray."""

import h5py
import numpy as np
import pytest
import xarray

import chunkflow
from chunkflow import SourceError
from tests.helpers import read_with_zarr, run_command, write_hdf5
from tests.science import write_month


@pytest.fixture
def folder(tmp_path):
    (top := tmp_path / "data" / "deep").mkdir(parents=True)
    with h5py.File(top / "linked.h5", "w") as file:
        file["g/x"], file["soft"], file["kind"] = [1, 2, 3], h5py.SoftLink("/g/x"), np.dtype("i2")
        file["hard"], file.attrs["best"] = file["g/x"], file["g/x"].ref
        file.create_dataset("typed", data=[4], dtype=file["kind"])
        file.create_dataset("part", data=[file["g/x"].regionref[1:]], dtype=h5py.regionref_dtype)
    write_month(top.parent / "month.nc", 1)
    write_hdf5(top.parent / "a.h5", {"x": np.arange(5)})
    np.save(top.parent / "a.npy", np.ones(2))
    chunkflow.convert(top.parent / "a.h5", top.parent / "mixed.zarr", shuffle=True)
    (top.parent / "README.md").write_text("Some words.")
    (top.parent / ".DS_Store").write_text("?")
    return top.parent


def test_files_become_groups(folder, target, tmp_path):
    report = chunkflow.convert(folder, target)
    assert list(report.skipped) == ["/README.md"] or "/README.md" in str(report)
    assert read_with_zarr(target, "a.h5/x").tolist() == [0, 1, 2, 3, 4]
    assert chunkflow.open_dataset(target, "deep/linked", "soft").take([2])["soft"] == 3
    expected = xarray.load_dataset(folder / "month.nc")
    xarray.testing.assert_allclose(xarray.open_zarr(target, group="month").load(), expected)
    assert chunkflow.verify(target, folder)
    chunkflow.export(target, tmp_path / "all.h5")
    with h5py.File(tmp_path / "all.h5") as file:
        own = file["deep/linked"]
        assert own["soft"] == own["hard"] == file[own.attrs["best"]] == own["g/x"]
        assert file[own["part"][0]][own["part"][0]].tolist() == [2, 3]
        assert own["typed"].id.get_type().committed()
        assert file["month/t2m"].dims[1][0] == file["month/lat"]
        assert file["mixed/x"][:].tolist() == [0, 1, 2, 3, 4]


def test_verify_covers_each_file(folder, target):
    chunkflow.convert(folder, target)
    np.save(folder / "a.npy", np.zeros(2))
    write_hdf5(folder / "new.h5", {"x": [1]})
    problems = str(chunkflow.verify(target, folder))
    assert "/a.npy/" in problems
    assert "/new is not in the store" in problems


def test_a_store_may_lie_in_its_folder_and_hold_decoded_values(folder):
    for _ in range(2):
        result = run_command("convert", folder, folder / "all.zarr", "--decode", "--overwrite")
        assert result.exit_code == 0, result.output
    assert chunkflow.verify(folder / "all.zarr", folder)
    assert read_with_zarr(folder / "all.zarr", "month/t2m").dtype.kind == "f"


def test_a_damaged_file_is_named(folder, target):
    (folder / "broken.h5").write_bytes(b"")
    with pytest.raises(SourceError, match=r"/broken: .* is empty(.|\n)*skip_unreadable"):
        chunkflow.convert(folder, target)
    assert "/broken" in chunkflow.convert(folder, target, skip_unreadable=True).skipped
    assert chunkflow.verify(target, folder)
