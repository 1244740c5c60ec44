"""Recognising sources, reading other programs' Zarr, and saying what is wrong with a file."""

import shutil
import subprocess
import sys
import zipfile

import h5py
import numcodecs
import numpy as np
import pytest
import xarray
import zarr
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, ShardingCodec, TransposeCodec

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.sources import open_source
from chunkflow.store.read.direct import DirectArray
from tests.helpers import assert_rows, assert_same, joined, write_hdf5


@pytest.mark.parametrize("name", ["a.H5", "a.hdf", "a.he5", "a.mat", "a.npy", "a", "é [1] ~ b.h5"])
def test_a_source_is_known_by_its_content(hdf5, tmp_path, name):
    assert len(chunkflow.open_dataset(shutil.copy(hdf5, tmp_path / name))) == 1003


def test_paths_from_home_and_from_a_folder_since_left(hdf5, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(hdf5.parent))
    monkeypatch.chdir(tmp_path)
    chunkflow.convert("~/data.h5", "here.zarr")
    ds = chunkflow.open_dataset("here.zarr")
    monkeypatch.chdir("/")
    assert ds.take([7])["id"] == [7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"a,b\n1,2\n", "not an HDF5"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x0e\x03\x13\x01\0\0", "HDF4"),
        (b"CDF\x01\0\0", "netCDF-3"),
        (b"MATLAB 5.0 MAT-file", "MATLAB v5"),
        (b"\n<!DOCTYPE HTML>", "web page"),
        (b"\x89HDF\r\n\x1a\n" + bytes(range(200)), "damaged HDF5"),
        (b"\x93NUMPY\x01\x00\x10\x00{'descr': (((  \n", "damaged .npy header"),
        (b"PK\x03\x04 and no more", "damaged or truncated zip"),
    ],
)
def test_a_file_that_is_no_source_says_what_it_is(tmp_path, target, content, message):
    if content is not None:
        (tmp_path / "in.h5").write_bytes(content)
    with pytest.raises(ChunkflowError, match=message) as error:
        chunkflow.convert(tmp_path / "in.h5", target)
    assert "in.h5" in str(error.value)
    assert not target.exists()


def test_truncated_files(hdf5, tmp_path):
    np.save(tmp_path / "in.npy", np.zeros(1000))
    for whole in (hdf5, tmp_path / "in.npy"):
        (tmp_path / "cut").write_bytes(whole.read_bytes()[:-100])
        with pytest.raises(ChunkflowError, match="cut is truncated"):
            chunkflow.open_dataset(tmp_path / "cut")


def test_things_that_are_not_files(tmp_path):
    for source, message in (
        (tmp_path, "no Zarr store"),
        (5, "not a int"),
        ("s4://a/b", "no protocol s4"),
    ):
        with pytest.raises(ChunkflowError, match=message):
            chunkflow.open_dataset(source)


def test_a_file_open_for_writing_here(tmp_path):
    with (
        h5py.File(tmp_path / "in.h5", "w"),
        pytest.raises(ChunkflowError, match="open for writing"),
    ):
        chunkflow.open_dataset(tmp_path / "in.h5")


def test_a_file_open_for_writing_elsewhere(tmp_path):
    hold = "import h5py, sys; f = h5py.File(sys.argv[1], 'w'); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", hold, tmp_path / "in.h5"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(ChunkflowError, match="open for writing in another process"):
            chunkflow.open_dataset(tmp_path / "in.h5")


def test_a_file_is_free_once_its_dataset_is_gone(tmp_path, target):
    source = write_hdf5(tmp_path / "in.h5", {"x": np.arange(9)}, compression="lzf")
    chunkflow.convert(source, target)
    assert len(list(chunkflow.open_dataset(source).batches(2))) == 5
    with h5py.File(source, "a") as file:
        assert file.mode == "r+"


def test_a_file_rewritten_while_open_is_noticed(tmp_path):
    np.save(tmp_path / "in.npy", np.zeros(1000))
    ds = chunkflow.open_dataset(tmp_path / "in.npy")
    np.save(tmp_path / "in.npy", np.ones(2000))
    with pytest.raises(ChunkflowError, match="has changed since it was opened"):
        ds.take([0])


def test_pickles_are_never_loaded(tmp_path, target):
    np.save(tmp_path / "in.npy", np.array([{}], object))
    with pytest.raises(ChunkflowError, match="/data: pickled Python objects"):
        chunkflow.convert(tmp_path / "in.npy", target)


def test_an_archive_cannot_write_outside_the_target(tmp_path, target):
    with zipfile.ZipFile(tmp_path / "in.npz", "w") as archive:
        for name in ("../up.npy", "/root.npy"):
            with archive.open(name, "w") as member:
                np.save(member, [1])
    report = chunkflow.convert(tmp_path / "in.npz", target, skip_unreadable=True)
    assert (list(report.arrays), list(report.skipped)) == (["../up"], ["/%2Froot.npy"])
    assert {path.name for path in tmp_path.iterdir()} == {"in.npz", "out.zarr"}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_archive_is_not_converted(tmp_path, target, save):
    save(tmp_path / "in.npz", x=np.random.default_rng(0).random(100_000))
    content = bytearray((tmp_path / "in.npz").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "in.npz").write_bytes(content)
    with pytest.raises(ChunkflowError, match="damaged"):
        chunkflow.convert(tmp_path / "in.npz", target)
    assert not target.exists()


FOREIGN = {
    "v3": (True, {}),
    "v3 raw": (True, {"compressors": None}),
    "v3 sharded": (True, {"shards": (14, 6), "compressors": BloscCodec(cname="zstd")}),
    "v3 dotted keys": (True, {"chunk_key_encoding": {"name": "v2", "separator": "."}}),
    "v3 gzip": (False, {"compressors": GzipCodec()}),
    "v3 big-endian": (False, {"serializer": BytesCodec(endian="big")}),
    "v3 transposed": (False, {"filters": [TransposeCodec(order=(1, 0))]}),
    "v3 index first": (
        False,
        {
            "serializer": ShardingCodec(chunk_shape=(7, 1), index_location="start"),
            "compressors": None,
        },
    ),
    "v2": (True, {"zarr_format": 2, "compressors": numcodecs.Blosc()}),
    "v2 nested keys": (
        True,
        {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    ),
    "v2 big-endian": (False, {"zarr_format": 2, "dtype": ">i4"}),
    "v2 fortran": (False, {"zarr_format": 2, "order": "F"}),
    "v2 filtered": (False, {"zarr_format": 2, "filters": [numcodecs.Delta("i4")]}),
}


@pytest.mark.parametrize(("is_direct", "options"), FOREIGN.values(), ids=FOREIGN)
def test_other_programs_zarr(target, is_direct, options):
    options = {"dtype": "i4", **options}
    array = zarr.create_array(
        target, name="g/x", shape=(50, 5), chunks=(7, 3), fill_value=-1, **options
    )
    array[:20] = np.arange(100).reshape(20, 5)
    array[45:, :2] = 9
    assert isinstance(open_source(target).arrays["g/x"], DirectArray) == is_direct
    ds = chunkflow.open_dataset(target)
    epoch = joined(ds.batches(8, shuffle=True, shuffle_window=2, row_index="row"))
    assert_rows(epoch, {"g/x": array[...]}, epoch["row"])
    assert_same(ds["g/x"].compute(), array[...])
    assert_same(chunkflow.open_dataset(target / "g" / "x").take(slice(None))["data"], array[...])


@pytest.mark.parametrize("version", [2, 3])
def test_a_store_that_xarray_wrote(target, tmp_path, version):
    variables = {
        "t": (("time", "x"), np.ones((4, 2)), {"unit": "K"}),
        "label": ("time", np.array(list("abcé"), object)),
    }
    original = xarray.Dataset(
        variables, {"time": [3, 4, 5, 6]}, {"title": "weather", "sizes": [1, 2]}
    )
    original.to_zarr(target, zarr_format=version)
    found = chunkflow.open_dataset(target).to_xarray()
    xarray.testing.assert_equal(found, original)
    assert (found.attrs, found["t"].attrs["unit"]) == (original.attrs, "K")
    copy = chunkflow.convert(target, tmp_path / "copy.zarr").target
    xarray.testing.assert_equal(xarray.open_zarr(copy), original)
    assert chunkflow.open_dataset(copy).attrs == original.attrs


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding", [{"_FillValue": -9.0}, {"_FillValue": -1, "scale_factor": 0.5, "dtype": "i2"}]
)
def test_masks_and_bare_nans_of_another_store_survive_conversion(
    target, tmp_path, version, encoding
):
    original = xarray.Dataset({"t": ("time", [1, np.nan], {"range": [0, np.inf]})})
    original.to_zarr(target, encoding={"t": encoding}, zarr_format=version)
    copy = chunkflow.convert(target, tmp_path / "copy.zarr").target
    xarray.testing.assert_equal(xarray.open_zarr(copy), original)
    xarray.testing.assert_identical(
        xarray.decode_cf(chunkflow.open_dataset(copy).to_xarray()), original
    )


def test_bytes_and_records_of_another_store(target, tmp_path):
    blobs, records = np.array([b"\xff", b""], object), np.array([(1, 2.5), (3, 4)], "i4,f4")
    zarr.create_array(target, name="blobs", shape=(2,), dtype=zarr.dtype.VariableLengthBytes())[
        ...
    ] = blobs
    zarr.create_array(target, name="records", shape=(2,), dtype=records.dtype)[...] = records
    copy = chunkflow.convert(target, tmp_path / "copy.zarr").target
    expected = {"blobs": blobs, "records/f0": records["f0"], "records/f1": records["f1"]}
    for store in (target, copy):
        assert_rows(chunkflow.open_dataset(store).take([1, 0]), expected, [1, 0])
    assert chunkflow.verify(copy, target)


def test_another_store_with_a_stale_list_and_awkward_attributes(target, tmp_path):
    group = zarr.create_group(target, attributes={"chunkflow": "hi"})
    group.create_array("x", data=np.ones(2), attributes={"missing_value": [1, [2]]})
    zarr.consolidate_metadata(target)
    zarr.create_array(target, name="late", data=np.ones(2))
    ds = chunkflow.open_dataset(chunkflow.convert(target, tmp_path / "copy.zarr").target)
    assert (ds.columns, ds.attrs) == (["late", "x"], {"chunkflow": "hi"})
    assert ds.to_xarray()["x"].attrs == {"missing_value": [1, [2]]}


@pytest.mark.slow
def test_a_billion_chunks_open_with_a_small_graph(target):
    zarr.create_array(target, shape=(10**9,), chunks=(1,), dtype="f8")[123_456_789] = 5
    ds = chunkflow.open_dataset(target)
    assert ds["data"].npartitions < 200
    assert ds["data"][123_456_788:123_456_790].compute().tolist() == [0, 5]
    assert ds.take([123_456_789])["data"] == [5]
    assert len(ds.batches(1000, shuffle=True)) == 10**6


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("names", [["温度", "é\\", "🌡"], ["é"]])
def test_field_names_in_every_version_of_npy(tmp_path, names):
    records = np.ones(2, [(name, "f4") for name in names])
    np.save(tmp_path / "a.npy", records)
    np.savez_compressed(tmp_path / "a.npz", data=records)
    for name in ("a.npy", "a.npz"):
        found = chunkflow.load(tmp_path / name, "data")
        assert (found.dtype, found.tolist()) == (records.dtype, records.tolist())
