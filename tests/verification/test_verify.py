"""`verify` and `export` notice each thing that can be wrong."""

import json
import resource
import shutil

import h5py
import numpy as np
import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.formats.hdf5 import filters
from chunkflow.formats.hdf5.library import call
from tests.helpers import assert_same, flip, run_python, smallest_budget, snapshot, write_hdf5
from tests.oracle import there_and_back


@pytest.fixture
def source(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w", userblock_size=512) as file:
        file.create_dataset("x", data=np.zeros((100, 3)), chunks=(7, 3), maxshape=(None, 3))
        file["g/text"], file["table"], file["one"] = ["a", "b"], np.ones(4, "i1,f4"), 1.0
        file["link"], file["x"].attrs["unit"] = h5py.SoftLink("/x"), np.float32(2)
        file["g"].attrs.update(zero=0.0)
        file["one"].attrs["_ARRAY_DIMENSIONS"] = ["t"]
    return tmp_path / "in.h5"


def replaced(name, *arguments, **options):
    def change(file):
        del file[name]
        if arguments:
            (file[name],) = arguments
        elif options:
            file.create_dataset(name, **options).attrs["unit"] = np.float32(2)

    return change


CHANGES = [
    (
        lambda f: f["x"].__setitem__(np.s_[[41, 42, 97], 1:], -0.0),
        "6 values, first in rows 41, 42, 97",
    ),
    (lambda f: f["g/text"].__setitem__(1, "B"), "/g/text differs in 1 value, first in row 1."),
    (lambda f: f["table"].__setitem__(3, (1, np.nan)), "/table/f1 differs in 1 value"),
    (lambda f: f["one"].__setitem__((), 2), "/one differs."),
    (replaced("table", np.ones(4, "i1,>f4")), "/table has another type"),
    (replaced("g"), "/g is not in the source"),
    (lambda f: f.create_group("g/new"), "/g/new is not in the store"),
    (lambda f: f["x"].resize((101, 3)), "(101, 3) in the source, but float64 of shape (100, 3)"),
    (replaced("x", data=np.zeros((100, 3))), "The maximum shape of /x"),
    (
        replaced("x", data=np.zeros((100, 3)), maxshape=(None, 3), fillvalue=1),
        "The fill value of /x",
    ),
    (replaced("link", h5py.SoftLink("/one")), "/link is a soft link to /one in the source"),
    (lambda f: f["x"].attrs.create("unit", np.float32(3)), "/x@unit is 3.0 in the source, but 2.0"),
    (lambda f: f["x"].attrs.create("unit", 2.0), "/x@unit has another type"),
    (lambda f: f["g"].attrs.create("zero", -0.0), "/g@zero is -0.0 in the source"),
    (lambda f: f.attrs.create("new", 1), "/@new is not in the store"),
]


@pytest.mark.parametrize(("change", "message"), CHANGES)
def test_each_difference_from_the_source_is_named(source, target, change, message):
    chunkflow.convert(source, target, chunks=10, shards=20)
    assert chunkflow.verify(target, source)
    with h5py.File(source, "a") as file:
        change(file)
    report = chunkflow.verify(target, source)
    assert not report
    assert len(report.problems) == 1
    assert message in str(report)


def test_the_user_block_is_compared(source, target):
    chunkflow.convert(source, target)
    flip(source, 3)
    assert chunkflow.verify(target, source).problems == ["The user block differs."]


def test_a_fault_in_the_fast_path_is_caught(tmp_path, target, monkeypatch):
    source = write_hdf5(
        tmp_path / "in.h5", {"x": np.ones(2000)}, chunks=(1000,), compression="gzip"
    )
    monkeypatch.setattr(filters, "inflate", lambda *arguments, **_: arguments[-1].fill(2.0))
    chunkflow.convert(source, target)
    assert "2,000 values" in str(chunkflow.verify(target, source))


@pytest.mark.parametrize("harm", ["deleted", "truncated", "flipped"])
def test_harm_to_any_file_is_found_without_the_source(source, tmp_path, target, harm):
    chunkflow.convert(source, target, chunks=20, shards=40)
    for file in (path for path in target.rglob("*") if path.is_file()):
        content = file.read_bytes()
        if harm == "flipped":
            flip(file, len(content) // 3)
        else:
            file.unlink() if harm == "deleted" else file.write_bytes(content[:-3])
        (problem,) = chunkflow.verify(target).problems
        assert str(file.parent if file.parent == target else file) in problem
        if file.name != "zarr.json":
            with pytest.raises(ChunkflowError, match=str(file)):
                chunkflow.export(target, tmp_path / "back.h5")
            assert {path.name for path in tmp_path.iterdir()} == {"in.h5", "out.zarr"}
        file.write_bytes(content)
    assert chunkflow.verify(target)


def test_an_edit_of_the_roots_attributes_is_found(source, target):
    chunkflow.convert(source, target)
    document = json.loads((target / "zarr.json").read_text())
    document["attributes"]["new"] = 1
    (target / "zarr.json").write_text(json.dumps(document))
    assert "edited" in str(chunkflow.verify(target))
    for job in (chunkflow.export, chunkflow.convert, lambda store, _: chunkflow.load(store)):
        with pytest.raises(ChunkflowError, match=r'edited.*delete "checksum"'):
            job(target, target.with_name("copy"))
    del document["attributes"]["_nc_chunkflow"]["checksum"]
    (target / "zarr.json").write_text(json.dumps(document))
    with h5py.File(chunkflow.export(target, target.with_name("copy")).target) as file:
        assert file.attrs["new"] == 1


def test_wrong_arguments(source, tmp_path, target):
    zarr.create_array(target, name="x", data=np.ones(3))
    for arguments, message in (
        ((source, target), "is a file. Name the Zarr store first"),
        ((tmp_path / "gone",), "does not exist"),
        ((target, tmp_path / "gone"), "does not exist"),
        ((target, target), "its own source"),
        ((target,), "not written by chunkflow"),
    ):
        with pytest.raises(ChunkflowError, match=message):
            chunkflow.verify(*arguments)
    assert chunkflow.verify(target, write_hdf5(tmp_path / "same.h5", {"x": np.ones(3)}))


@pytest.mark.slow
def test_chunks_that_cross_stay_inside_the_budget(tmp_path, target):
    values = np.arange(20_000 * 64).reshape(20_000, 64)
    source = write_hdf5(tmp_path / "in.h5", {"x": values}, chunks=(20_000, 1), compression="lzf")
    chunkflow.convert(source, target, chunks=100)
    with h5py.File(source, "a") as file:
        file["x"][12_345, 63] = 0
    with pytest.raises(ChunkflowError, match="too small") as error:
        chunkflow.verify(target, source, memory_budget="400kB")
    assert "first in row 12345." in str(chunkflow.verify(target, source, memory_budget="6MiB"))
    assert not chunkflow.verify(target, source, memory_budget=smallest_budget(error))
    with h5py.File(
        chunkflow.export(target, tmp_path / "back.h5", memory_budget="6MiB").target
    ) as file:
        assert_same(file["x"][()], values)


def test_export_replaces_only_an_hdf5_file_and_only_when_asked(source, tmp_path, store):
    (tmp_path / "notes").write_text("precious")
    before = snapshot(tmp_path)
    for path, overwrite, message in (
        (source, False, "already exists"),
        (tmp_path / "notes", True, "only an HDF5 file"),
        (tmp_path, True, "only an HDF5 file"),
        (store / "x" / "back.h5", True, "inside a Zarr store"),
    ):
        with pytest.raises(ChunkflowError, match=message):
            chunkflow.export(store, path, overwrite=overwrite)
    assert snapshot(tmp_path) == before
    assert chunkflow.verify(store, chunkflow.export(store, source, overwrite=True).target)


def test_a_full_disk_leaves_the_old_file(source, tmp_path, store):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    before = snapshot(tmp_path)
    command = "-B", "-m", "chunkflow", "export", store, source, "--overwrite"
    result = run_python(*command, preexec_fn=limit_file_size)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "free some space" in result.stderr
    assert snapshot(tmp_path) == before


def test_export_of_a_selection_says_what_it_lacks(source, tmp_path, target):
    with h5py.File(source, "a") as file:
        file.attrs["best"] = file["x"].ref
    chunkflow.convert(source, target, exclude=["x", "table/f0"])
    report = chunkflow.export(target, tmp_path / "back.h5")
    assert "/@best has lost its references to what the store lacks, such as /x" in str(report)
    with h5py.File(report.target) as file:
        assert (file["table"].dtype.names, bool(file.attrs["best"])) == (("f1",), False)


def test_another_programs_store_is_exported(tmp_path, target):
    attributes = {"list": [1, 2.5], "names": ["a"], "tree": {"a": None}, "huge": 2**70, "no": None}
    zarr.create_group(target, attributes=attributes)
    zarr.create_array(target, name="x", shape=(10**9,), chunks=(10,), dtype="i2", fill_value=7)[
        5
    ] = 1
    with h5py.File(chunkflow.export(target, tmp_path / "back.h5").target) as file:
        assert (file["x"][4:6].tolist(), file["x"][-1]) == ([7, 1], 7)
        assert (file.attrs["list"].tolist(), file.attrs["names"].tolist()) == ([1, 2.5], ["a"])
        for name in ("tree", "huge", "no"):
            assert json.loads(file.attrs[name]) == attributes[name]
    zarr.create_group(tmp_path / "plain").create_array("x", data=np.ones(2), fill_value=np.nan)
    chunkflow.convert(tmp_path / "plain", target, overwrite=True)
    assert (
        chunkflow.verify(target, chunkflow.export(target, tmp_path / "x.h5").target).problems == []
    )


def test_the_user_block_comes_back_and_lossy_filters_are_not_applied_again(source):
    with h5py.File(source, "a") as file:
        file.create_dataset("lossy", data=np.linspace(0, 1, 99), scaleoffset=2)
    with source.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file")
    shutil.rmtree(there_and_back(source))
    with h5py.File(source.with_name("back.h5")) as file:
        assert (file["lossy"].compression, file["lossy"].scaleoffset) == ("gzip", None)


def test_omissions_outlive_a_new_layout(source, tmp_path, target):
    with h5py.File(source, "a") as file:
        file["far"] = h5py.ExternalLink("gone.h5", "/x")
        unnamed = file.create_dataset(None, data=[1, 2, 3])
        file["x"].attrs["REFERENCE_LIST"] = unnamed.ref
        call("H5Oincr_refcount", unnamed.id)
    first = chunkflow.convert(source, tmp_path / "first.zarr", exclude="g").target
    chunkflow.convert(first, target, exclude="one")
    for other in (None, source, first, chunkflow.export(target, tmp_path / "back.h5").target):
        report = chunkflow.verify(target, other)
        assert report.problems == []
        for words in ("exclude=['g']", "exclude=['one']", "gone.h5", "1 object that no link"):
            assert words in str(report)
