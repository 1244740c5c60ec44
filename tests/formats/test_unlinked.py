"""Objects of an HDF5 file that only references lead to."""

import pickle
import shutil

import h5py
import numpy as np
import pytest

import chunkflow
from tests.helpers import assert_same, read_with_zarr, write_hdf5
from tests.oracle import there_and_back

WEIGHTS = np.arange(6000.0).reshape(3, 2000)


@pytest.fixture
def model(tmp_path):
    """Like a file of JLD2: records with references, which lead to further ones."""
    with h5py.File(tmp_path / "in.h5", "w", userblock_size=512) as file:
        hidden = file.create_group("hidden")
        hidden["itself"] = hidden  # keeps it in the file without its name
        weights = hidden.create_dataset("w", data=WEIGHTS, chunks=(1, 2000), compression="gzip")
        names = hidden.create_dataset("names", data=["a", "b", "é"], chunks=(2,))
        hidden["bias"], hidden["settings/rate"], hidden["type"] = [1, 2, 3], 0.5, np.dtype("i2")
        file["rows"] = hidden["settings/rows"] = np.arange(3)
        layer = np.array((weights.ref, 7), [("weights", h5py.ref_dtype), ("size", "i4")])
        hidden["layer"] = layer
        weights.attrs.update(owner=hidden["layer"].ref, type=hidden["type"].ref)
        weights.attrs["rate"] = hidden["settings/rate"].ref
        file["layers"] = np.array([hidden["layer"].ref, names.ref, names.ref], h5py.ref_dtype)
        file.attrs["settings"] = hidden["settings"].ref
        file["rows"].attrs["part"] = hidden["bias"].regionref[1:]
        del file["hidden"]
    return tmp_path / "in.h5"


@pytest.mark.filterwarnings("ignore:The references in .* keep the row numbers")
@pytest.mark.parametrize("options", [{}, {"pack": True}, {"shuffle_columns": "rows"}])
def test_they_go_there_and_back(model, options):
    assert chunkflow.verify(there_and_back(model, **options)).omissions == []
    with h5py.File(model.with_name("back.h5")) as file:
        assert list(file) == ["layers", "rows"]
        assert_same(file[file[file["layers"][0]]["weights"]][()], WEIGHTS)


def test_a_reference_is_the_path_of_its_object(model, target):
    chunkflow.convert(model, target)
    layer = read_with_zarr(target, "layers")[0]
    assert_same(read_with_zarr(target, read_with_zarr(target, f"{layer}/weights").item()), WEIGHTS)
    for source in (model, target):
        mapping = pickle.loads(pickle.dumps(chunkflow.open_mapping(source)))
        assert mapping["layers"][0] == chunkflow.load(source)["layers"][0] == layer
        assert_same(chunkflow.load(source, chunkflow.load(source, layer)["weights"]), WEIGHTS)
        ds = pickle.loads(
            pickle.dumps(chunkflow.open_dataset(source, columns=mapping["layers"][1]))
        )
        assert [*ds.take([2]).values()] == ["é"]


def test_they_are_no_rows_of_a_dataset(model, tmp_path, target):
    report = chunkflow.convert(model, target, shuffle=True)
    assert sorted(report.shuffled) == ["layers", "rows", "source_row"]
    for source in (model, target):
        assert chunkflow.open_dataset(source).columns == ["layers", "rows"]
    with h5py.File(model, "a") as file:
        del file["layers"]
    both = [model, shutil.copy(model, tmp_path / "more.h5")]
    assert chunkflow.open_dataset(both).columns == ["rows"]
    with pytest.raises(chunkflow.ChunkflowError, match=r"#unlinked#: .*belongs to one file"):
        chunkflow.convert(both, tmp_path / "both.zarr")


def test_verify_sees_a_change_in_one(model, target):
    chunkflow.convert(model, target)
    with h5py.File(model, "a") as file:
        file[file[file["layers"][0]]["weights"]][1, 5] = -1
    (problem,) = chunkflow.verify(target, model).problems
    assert problem.startswith("/#unlinked#/")
    assert "differs in 1 value" in problem


def test_a_group_of_the_same_name_stays_what_it_is(model):
    with h5py.File(model, "a") as file:
        file["#unlinked#/0"] = [4]
    assert read_with_zarr(there_and_back(model), "#unlinked#/0") == [4]


def test_those_that_no_reference_is_left_to_are_exported_by_name(model, tmp_path, target):
    chunkflow.convert(model, target, exclude="layers")
    with h5py.File(chunkflow.export(target, tmp_path / "back.h5").target) as file:
        assert_same(file[file["#unlinked#/1"]["weights"]][()], WEIGHTS)


def test_those_of_a_linked_file_are_carried(model, tmp_path, target):
    with h5py.File(tmp_path / "top.h5", "w") as file:
        file["layers"] = h5py.ExternalLink("in.h5", "layers")
    chunkflow.convert(tmp_path / "top.h5", target)
    assert read_with_zarr(target, read_with_zarr(target, "layers")[1]).tolist() == ["a", "b", "é"]


def test_external_storage_is_found_beside_the_file(tmp_path, target, monkeypatch):
    np.arange(4, dtype="u1").tofile(tmp_path / "raw")
    with h5py.File(tmp_path / "in.h5", "w") as file:
        hidden = file.create_group("hidden")
        hidden["itself"] = hidden
        file.attrs["x"] = hidden.create_dataset("x", (4,), "u1", external=[("raw", 0, 4)]).ref
        del file["hidden"]
    (tmp_path / "decoy").mkdir()
    (tmp_path / "decoy/raw").write_bytes(bytes(4))
    monkeypatch.chdir(tmp_path / "decoy")
    chunkflow.convert(tmp_path / "in.h5", target)
    assert read_with_zarr(target, "#unlinked#/0").tolist() == [0, 1, 2, 3]


def test_a_deleted_dataset_is_not_brought_back_by_its_scale(tmp_path, target):
    source = write_hdf5(tmp_path / "in.h5", {"time": [1, 2], "gone": [3, 4], "kept": [5, 6]})
    with h5py.File(source, "a") as file:
        file["time"].make_scale()
        for name in ("gone", "kept"):
            file[name].dims[0].attach_scale(file["time"])
    with h5py.File(source, "a") as file:
        del file["gone"]
    report = chunkflow.convert(source, target)
    assert list(report.arrays) == ["kept", "time"]
    assert "References to 1 object" in str(report)


def test_a_reference_to_what_was_overwritten_is_counted(tmp_path, target):
    source = write_hdf5(tmp_path / "in.h5", {"gone": [3, 4]})
    with h5py.File(source, "a") as file:
        file["references"] = np.array([file["gone"].ref], h5py.ref_dtype)
        address = h5py.h5o.get_info(file["gone"].id).addr
        del file["gone"]
    with source.open("r+b") as stream:
        stream.seek(address)
        stream.write(bytes(16))
    assert "References to 1 object" in str(chunkflow.convert(source, target))
    assert read_with_zarr(target, "references").tolist() == [""]
