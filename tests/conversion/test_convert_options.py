import numpy as np
import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import (
    assert_same,
    read_with_tensorstore,
    read_with_zarr,
    smallest_budget,
    snapshot,
    write_hdf5,
)
from tests.oracle import there_and_back


@pytest.mark.parametrize(
    ("options", "chunks", "shards"),
    [
        ({}, (1003, 4, 8), (1003, 4, 8)),
        ({"chunks": 64, "shards": 256}, (64, 4, 8), (256, 4, 8)),
        ({"chunks": {"x": (10, 2, 8)}, "shards": {"x": "20,4,8"}}, (10, 2, 8), (20, 4, 8)),
        ({"chunks": {"*": 5, "x": 7}}, (7, 4, 8), (1008, 4, 8)),
        ({"shards": 100}, (100, 4, 8), (100, 4, 8)),
        ({"chunks": "6000B", "shards": "12800B"}, (9, 4, 8), (99, 4, 8)),
    ],
)
def test_layout_can_be_chosen(hdf5, target, data, options, chunks, shards):
    report = chunkflow.convert(hdf5, target, **options)
    array = zarr.open_array(target, path="x", mode="r")
    assert (array.chunks, array.shards) == (chunks, shards)
    assert (report.arrays["x"].chunks, report.arrays["x"].shards) == (chunks, shards)
    assert_same(array[...], data["x"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunks": 0}, "chunks must be a whole number of at least 1"),
        ({"chunks": "1,000"}, "not thousands"),
        ({"chunks": (4, 4)}, r"do not fit 'id', whose shape is \(1003,\)"),
        ({"chunks": 30, "shards": 100}, r"Try shards of \(120,\)"),
        ({"chunks": {"y": 3}}, "No array matches 'y'"),
        ({"compression": "gzip"}, "one of auto, lz4, zstd, none"),
        ({"include": "nested/token"}, "Did you mean 'nested/tokens'"),
        ({"include": "x", "exclude": "x"}, "nothing to convert"),
    ],
)
def test_a_wrong_option_writes_nothing(hdf5, target, options, message):
    with pytest.raises(ChunkflowError, match=message):
        chunkflow.convert(hdf5, target, **options)
    assert not target.exists()


def test_compression_is_skipped_where_it_gains_nothing_and_checksums_never_are(hdf5, target):
    chunkflow.convert(hdf5, target)

    def codecs(path):
        array = zarr.open_array(target, path=path, mode="r")
        return [codec.to_dict()["name"] for codec in array.compressors]

    assert codecs("nested/tokens") == ["blosc", "crc32c"]
    assert codecs("x") == ["crc32c"]


@pytest.mark.parametrize(
    ("options", "paths"),
    [
        ({"include": "nested"}, {"nested/tokens"}),
        ({"include": ["/x", "*/tok*"]}, {"x", "nested/tokens"}),
        ({"exclude": "nested"}, {"id", "x"}),
        ({"include": "*", "exclude": ["x", "id"]}, {"nested/tokens"}),
    ],
)
def test_include_and_exclude(hdf5, target, options, paths):
    chunkflow.convert(hdf5, target, **options)
    assert set(chunkflow.open_dataset(target).columns) == paths


def test_a_name_that_exists_is_no_glob(tmp_path, target):
    source = write_hdf5(tmp_path / "in.h5", {"x[0]": [1], "x0": [2]})
    assert list(chunkflow.convert(source, target, include="x[0]").arrays) == ["x[0]"]


def test_a_dry_run_writes_nothing_and_foretells_the_run(hdf5, tmp_path, target):
    plan = chunkflow.convert(hdf5, target, chunks=10, shards=100, dry_run=True)
    assert snapshot(tmp_path) == {}
    report = chunkflow.convert(hdf5, target, chunks=10, shards=100)
    files = [path for path in target.rglob("*") if path.is_file()]
    assert (plan.arrays, plan.files) == (report.arrays, len(files))
    assert report.stored_bytes == sum(file.stat().st_size for file in files)


def test_one_row_chunks_become_few_files(tmp_path, target):
    values = np.arange(15_000).reshape(3000, 5)
    source = write_hdf5(tmp_path / "in.h5", {"x": values}, chunks=(1, 5))
    assert chunkflow.convert(source, target).files == 3
    assert_same(read_with_zarr(target, "x"), values)


def test_a_budget_too_small_names_the_smallest_that_works(tmp_path, target):
    values = np.zeros((2500, 1000))
    source = write_hdf5(tmp_path / "in.h5", {"x": values}, chunks=(1250, 1000), compression="gzip")
    with pytest.raises(ChunkflowError, match="too small for converting 'x'") as error:
        chunkflow.convert(source, target, memory_budget="1MB")
    assert not target.exists()
    chunkflow.convert(source, target, memory_budget=smallest_budget(error))
    assert_same(read_with_zarr(target, "x"), values)


@pytest.mark.slow
def test_many_small_arrays_get_no_folders_for_their_axes(tmp_path):
    arrays = {str(number): np.full((2, 2), number) for number in range(260)}
    arrays |= {"raw": np.zeros(2, "V3"), "one": np.void(b"ab"), "text": "a", "number": 1}
    store = there_and_back(write_hdf5(tmp_path / "in.h5", arrays))
    assert sum(path.is_dir() for path in store.rglob("*")) == len(arrays)
    assert_same(read_with_tensorstore(store, "259"), arrays["259"])
