"""Files that are appended to a store, against a join of all by xarray, anndata or NumPy."""

import shutil

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray

import chunkflow
from chunkflow import ChunkflowWarning, SourceError, TargetError, UsageError
from tests.helpers import assert_same, contents, read_with_tensorstore, read_with_zarr, run_command
from tests.science import make_cells, write_cells, write_month, xarrays


def write_rows(path, start, stop, **further):
    with h5py.File(path, "w") as file:
        file["id"] = np.arange(start, stop)
        file["x"] = np.arange(start, stop)[:, None] * np.ones(3, "f4")
        file["text"] = np.array([f"row {n}" for n in range(start, stop)], h5py.string_dtype())
        file.attrs["label"] = start
        file.update(further)
    return path


@pytest.fixture
def files(tmp_path):
    ends = [0, 23, 24, 24, 60, 100]
    return [write_rows(tmp_path / f"{n}.h5", *ends[n : n + 2]) for n in range(5)]


def test_files_are_appended_as_a_join_has_them(files, target):
    for some in (files[0], files[1], files[2:4], files):
        report = chunkflow.convert(some, target, append=True, chunks=4, shards=8, source_index="n")
    assert (report.appended, len(report.passed_over)) == (["4.h5"], 4)
    assert report.arrays["x"].shape == (40, 3)
    assert read_with_tensorstore(target, "id").tolist() == list(range(100))
    assert read_with_zarr(target, "text").tolist() == [f"row {n}" for n in range(100)]
    ds = chunkflow.open_dataset(target, columns=["n", "@label"])
    assert [(own.name, own.rows.stop) for own in ds.sources][-2:] == [("3.h5", 60), ("4.h5", 100)]
    assert {name: own.tolist() for name, own in ds.take([22, 23, 24, 99]).items()} == {
        "n": [0, 1, 3, 4],
        "@label": [0, 23, 24, 60],
    }
    assert chunkflow.verify(target, files)


def test_only_the_last_shard_is_written_again_and_readers_keep_their_view(files, target):
    chunkflow.convert(files[0], target, chunks=4, shards=8)
    ds, before = chunkflow.open_dataset(target), (target / "id/c/1").stat()
    ds.take([22], cache=False)
    chunkflow.convert(files[1:], target, append=True)
    assert (target / "id/c/1").stat().st_mtime_ns == before.st_mtime_ns
    assert ds.take(slice(None))["id"].tolist() == list(range(23))


def test_a_file_is_known_by_its_name_and_values(files, target, tmp_path):
    chunkflow.convert(files[0], target)
    (tmp_path / "moved").mkdir()
    before = contents(target)
    report = chunkflow.convert(shutil.copy(files[0], tmp_path / "moved"), target, append=True)
    assert str(report) == f"{target} has 0.h5 already."
    assert contents(target) == before
    chunkflow.convert(write_rows(files[0], 23, 46), target, append=True)
    chunkflow.convert(files[0], target, append=True)
    assert read_with_zarr(target, "id").tolist() == list(range(46))


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_decoded_months_are_appended(tmp_path, target, calendar):
    paths = [write_month(tmp_path / f"{m}.nc", m, calendar=calendar) for m in (1, 2, 3)]
    for path in (*paths, paths[1]):
        chunkflow.convert(path, target, append=True, decode=True, chunks={"time": 4, "lat": 5})
    xarray.testing.assert_equal(xarray.open_zarr(target).load(), xarrays(paths))
    assert chunkflow.verify(target, paths)


def test_plain_months_are_appended_and_exported(tmp_path, target):
    grid = xarray.Dataset(
        {"t": (("time", "lat"), np.random.rand(9, 2))}, {"time": range(9), "lat": [1, 2]}
    )
    paths = [tmp_path / f"{n}.nc" for n in range(3)]
    for n, path in enumerate(paths):
        grid.isel(time=slice(3 * n, 3 * n + 3)).to_netcdf(path)
        assert run_command("convert", path, target, "--append").exit_code == 0
    chunkflow.export(target, tmp_path / "all.nc")
    xarray.testing.assert_equal(xarray.load_dataset(tmp_path / "all.nc"), grid)
    assert chunkflow.verify(target, paths)
    grid.isel(time=[0]).to_netcdf(tmp_path / "early.nc")
    with pytest.warns(ChunkflowWarning, match="runs backwards"):
        chunkflow.convert(tmp_path / "early.nc", target, append=True)


def test_cells_are_appended_with_new_types_and_their_genes_in_order(tmp_path, target):
    kinds = [("B", "T"), ("A", "T"), ("A", "B", "T", "Z")]
    parts = [make_cells(seed=n, types=own) for n, own in enumerate(kinds)]
    paths = [tmp_path / f"{n}.h5ad" for n in range(3)]
    for n, (cells, path) in enumerate(zip(parts, paths, strict=True)):
        write_cells(path, cells[:, ::-1].copy() if n == 1 else cells)
        chunkflow.convert(path, target, append=True, decode=True, exclude="obsp")
    assert chunkflow.convert(paths[1], target, append=True).passed_over == ["1.h5ad"]
    found, expected = anndata.read_zarr(target), anndata.concat(parts)
    assert_same(found.X.toarray(), expected.X.toarray())
    pd.testing.assert_series_equal(found.obs["type"], expected.obs["type"], check_index=False)
    assert chunkflow.verify(target, paths)


def test_wider_strings_unwritten_chunks_and_records_are_appended(tmp_path, target):
    paths = [tmp_path / "a.h5", tmp_path / "b.h5"]
    for path, word in zip(paths, (b"a", b"longer"), strict=True):
        with h5py.File(path, "w") as file:
            file["word"], file["pair"] = np.full(9, word), np.ones(9, "i2,f4")
            file.create_dataset("few", (9, 4), "i1", chunks=(2, 2), fillvalue=7)[2] = len(word)
        chunkflow.convert(path, target, append=True, chunks={"few": (2, 2)}, shards={"few": (2, 2)})
    assert read_with_zarr(target, "word")[[0, -1]].tolist() == [b"a", b"longer"]
    assert read_with_tensorstore(target, "few")[[0, 2, 8, 11], 0].tolist() == [7, 1, 7, 6]
    assert chunkflow.verify(target, paths)


def test_stacked_files_and_arrays_are_appended(files, target, tmp_path):
    for n in range(3):
        chunkflow.convert(write_rows(files[n], n, n + 2), target, append=True, stack=True)
    assert read_with_zarr(target, "id").tolist() == [[0, 1], [1, 2], [2, 3]]
    assert chunkflow.verify(target, files[:3])
    ds, other = chunkflow.open_dataset(files[4]), tmp_path / "other.zarr"
    for rows in (slice(30), slice(30, None)):
        chunkflow.convert(ds.subset(rows), other, append=True)
    chunkflow.convert({"id": [100], "x": np.ones((1, 3)), "text": ["a"]}, other, append=True)
    assert read_with_zarr(other, "id").tolist() == list(range(60, 101))


def test_a_remote_store_is_appended_to(files, bucket):
    store, options = f"{bucket.url}/a.zarr", bucket.access
    for path in (*files, files[3]):
        chunkflow.convert(path, store, append=True, **options)
    assert chunkflow.verify(store, files, **options)


def test_what_a_join_refuses_is_not_appended(files, target, tmp_path):
    chunkflow.convert(files[0], target)
    before, extra = contents(target), write_rows(tmp_path / "extra.h5", 23, 30, more=np.ones(7))
    with pytest.raises(SourceError, match=r"Nothing was appended(.|\n)*/more"):
        chunkflow.convert(extra, target, append=True)
    with h5py.File(files[3], "a") as file:
        file["x"].attrs["units"] = "km"
    with pytest.raises(SourceError, match="/x: it has the units"):
        chunkflow.convert(files[3], target, append=True)
    with pytest.raises(UsageError, match="another decode"):
        chunkflow.convert(files[1], target, append=True, decode=True)
    with pytest.raises(UsageError, match="shuffle cannot go with append"):
        chunkflow.convert(files[1], target, append=True, shuffle=True)
    assert chunkflow.convert(files[4], target, append=True, dry_run=True).appended == ["4.h5"]
    assert contents(target) == before
    report = chunkflow.convert(extra, target, append=True, skip_unreadable=True)
    assert list(report.skipped) == ["/more"]


def test_a_shuffled_store_is_joined_as_a_list_instead(files, target, tmp_path):
    chunkflow.convert(files[0], target, shuffle=True)
    with pytest.raises(TargetError, match="open the two as a list"):
        chunkflow.convert(files[1], target, append=True)
    chunkflow.convert(files[1], tmp_path / "second.zarr")
    assert len(chunkflow.open_dataset([target, tmp_path / "second.zarr"])) == 24


def test_added_columns_hide_no_earlier_file_and_are_asked_of_the_next(files, target):
    chunkflow.convert(files[:2], target)
    chunkflow.add_columns(target, {"x": np.zeros((24, 3)), "w": np.ones(24)}, overwrite=True)
    assert chunkflow.convert(files[1], target, append=True).passed_over == ["1.h5"]
    with pytest.raises(SourceError, match=r"/w: (.|\n)*assign"):
        chunkflow.convert(files[3], target, append=True)
    chunkflow.convert(chunkflow.open_dataset(files[3]).assign(w=np.zeros(36)), target, append=True)
    assert read_with_zarr(target, "w").tolist() == [1] * 24 + [0] * 36


def test_a_file_that_has_grown_is_not_added_whole(files, target):
    chunkflow.convert(files[0], target)
    with pytest.raises(SourceError, match=r"subset\(slice\(23, None"):
        chunkflow.convert(write_rows(files[0], 0, 30), target, append=True)
    chunkflow.convert(chunkflow.open_dataset(files[0]).subset(slice(23, None)), target, append=True)
    assert read_with_zarr(target, "id").tolist() == list(range(30))


def test_the_files_of_a_folder_are_appended_by_a_glob(files, tmp_path_factory):
    chunkflow.convert(files[0], store := tmp_path_factory.mktemp("own") / "a.zarr")
    with pytest.raises(UsageError, match=r"give '.*/\*'"):
        chunkflow.convert(files[0].parent, store, append=True)
    assert len(chunkflow.convert(f"{files[0].parent}/*", store, append=True).appended) == 4
