"""Stores of Dask arrays, datasets and mapped partitions, as zarr, xarray and anndata read them."""

import anndata
import dask.array as da
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray

import chunkflow
from chunkflow import ChunkflowError, UsageError
from tests.helpers import assert_rows, assert_same, read_with_tensorstore, read_with_zarr, snapshot
from tests.science import make_cells, write_cells, write_episodes, write_month, xarrays

GRID = np.random.default_rng(0).random((60, 50, 8), "f4")


def everything(store, **options):
    assert chunkflow.verify(store)
    return chunkflow.open_dataset(store, **options).take(slice(None))


@pytest.mark.parametrize("blocks", [-1, (7, 11, 3), (-1, 1, 2), ((0, 59, 0, 1), -1, -1)])
@pytest.mark.parametrize("budget", ["1GiB", "600KiB"])
def test_dask_arrays_are_stored_whatever_their_blocks(target, blocks, budget):
    lazy = da.from_array(GRID, blocks)
    arrays = {"g": {"x": lazy}, "one": lazy[9, 9, 1], "none": lazy[:0], "n": np.arange(60)}
    chunkflow.convert(arrays, target, chunks=4, shards=16, memory_budget=budget)
    assert_same(read_with_tensorstore(target, "g/x"), GRID)
    assert read_with_zarr(target, "one") == GRID[9, 9, 1]
    assert read_with_zarr(target, "none").shape == (0, 50, 8)
    assert chunkflow.verify(target)
    assert not list(target.glob("*scratch*"))


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"pack": True}])
def test_a_shared_graph_is_computed_once(target, options):
    calls = []

    def features(block):
        calls.append(len(block))
        return block * 2

    shared = da.from_array(GRID, (10, -1, -1)).map_blocks(features, meta=GRID[:0])
    chunkflow.convert({"a": shared + 1, "b": shared[:, 0, 0]}, target, **options)
    assert calls == [10] * 6
    found = everything(target, columns=["a", "b", *["source_row"] * ("shuffle" in options)])
    rows = found.get("source_row", slice(None))
    assert_rows(found, {"a": GRID * 2 + 1, "b": GRID[:, 0, 0] * 2}, rows)


def test_text_sparse_rows_and_unknown_lengths_are_stored(target):
    numbers, matrix = (
        da.arange(30, chunks=7),
        scipy.sparse.random_array((30, 9), density=0.3).tocsr(),
    )
    text = numbers.map_blocks(lambda b: np.array([f"é{n}" for n in b], object), dtype=object)
    arrays = {"odd": numbers[numbers % 2 == 1], "text": text, "list": [[1], [2, 3]], "one": "a"}
    arrays |= {"m": da.from_array(matrix, (8, 4), asarray=False), "whole": matrix.tocsc()}
    chunkflow.convert(arrays, target)
    assert read_with_zarr(target, "odd").tolist() == list(range(1, 30, 2))
    assert read_with_zarr(target, "text").tolist() == [f"é{n}" for n in range(30)]
    assert read_with_zarr(target, "one") == "a"
    assert everything(target, columns="list")["list"][1].tolist() == [2, 3]
    for found in everything(target, columns=["m", "whole"], decode=True).values():
        assert_same(found.toarray(), matrix.toarray())


@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_an_xarray_dataset_comes_back(tmp_path, target, chunks, calendar):
    with xarray.open_dataset(
        write_month(tmp_path / "a.nc", 1, calendar=calendar), chunks=chunks
    ) as given:
        given = given.assign_coords(height=2.0, name=("lat", list("abcdefghi")))
        report = chunkflow.convert(given, target, chunks={"time": 2, "lat": -1})
        xarray.testing.assert_equal(xarray.open_zarr(target).load(), given.load())
        xarray.testing.assert_identical(xarray.load_dataset(target, engine="chunkflow"), given)
    assert report.arrays["t2m"].chunks == (2, 9, 12)


def test_a_frame_and_an_open_hdf5_dataset_are_stored(hdf5, data, target):
    with h5py.File(hdf5) as file:
        chunkflow.convert({"x": file["x"]}, target)
    assert_same(read_with_zarr(target, "x"), data["x"])
    chunkflow.convert(pd.DataFrame({"n": [1, 2], "s": ["a", "b"]}), target, overwrite=True)
    assert {n: v.tolist() for n, v in everything(target).items()} == {"n": [1, 2], "s": ["a", "b"]}


@pytest.mark.parametrize(
    "derive",
    [
        lambda ds: ds,
        lambda ds: ds.subset([900, 3, 3, 41]),
        lambda ds: ds.subset([]),
        lambda ds: ds.split([0.3, 0.7])[0].assign(w=np.arange(301.0)),
        lambda ds: chunkflow.concat([ds.subset(slice(5)), ds], source_index="part"),
        lambda ds: ds.sequences(3, 5),
        lambda ds: ds.sequences(offsets={"id": [-1, 1]}, pad=True),
        lambda ds: ds.patches(16),
    ],
)
def test_a_dataset_is_stored_as_it_reads(ds, target, derive):
    own = derive(ds)
    chunkflow.convert(own, target, memory_budget="8MiB")
    found, expected = everything(target), own.take(slice(None))
    assert found.keys() == expected.keys()
    assert_rows(found, expected, slice(None))


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_a_subset_of_months_keeps_its_coordinates(tmp_path, target, calendar):
    paths = [write_month(tmp_path / f"{m}.nc", m, calendar=calendar) for m in (1, 2)]
    chunkflow.convert(chunkflow.open_dataset(paths, decode=True).subset(slice(3, 9)), target)
    xarray.testing.assert_equal(
        xarray.open_zarr(target).load(), xarrays(paths).isel(time=slice(3, 9))
    )


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
@pytest.mark.parametrize("columns", [None, ["X", "obs/type"]])
def test_a_subset_of_cells_is_an_anndata(tmp_path, target, columns):
    write_cells(tmp_path / "a.h5ad", cells := make_cells())
    ds, rows = chunkflow.open_dataset(tmp_path / "a.h5ad", None, columns, decode=True), [40, 2, 17]
    chunkflow.convert(ds.subset(rows), target)
    found = anndata.read_zarr(target)
    assert_same(found.X.toarray(), cells.X[rows].toarray())
    assert found.obs["type"].tolist() == cells.obs["type"].iloc[rows].tolist()
    assert found.var_names.tolist() == cells.var_names.tolist()
    again, expected = everything(target, decode=True), ds.take(rows)
    for name in (name for name in expected if name.startswith("obs/")):
        np.testing.assert_array_equal(again[name], expected[name])


def test_a_stored_dataset_keeps_its_episodes_apart_and_its_shuffle_known(tmp_path, hdf5, target):
    ds = chunkflow.open_dataset(write_episodes(tmp_path / "a.h5"), "data/demo_*")
    chunkflow.convert(ds, target)
    assert len(chunkflow.open_dataset(target).sequences(4)) == len(ds.sequences(4)) == 6
    chunkflow.convert(hdf5, tmp_path / "mixed.zarr", shuffle=True)
    chunkflow.convert(chunkflow.open_dataset(tmp_path / "mixed.zarr"), target, overwrite=True)
    with pytest.raises(UsageError, match="were shuffled"):
        chunkflow.open_dataset(target).sequences(4)


def thirds(part):
    rows = np.repeat(np.flatnonzero(part["id"] % 3 == 0), 2) if part["id"][0] != 200 else []
    return {"x": part["x"][rows], "name": [f"row {n}" for n in part["id"][rows]]}


@pytest.mark.parametrize("is_remote", [False, True])
def test_results_of_any_length_become_a_store_in_order(request, ds, data, target, is_remote):
    where, options = target, {}
    if is_remote:
        bucket = request.getfixturevalue("bucket")
        where, options = f"{bucket.url}/a.zarr", bucket.access
    report = ds.map_partitions(thirds, rows=100, target=where, **options)
    rows = np.repeat([n for n in range(0, 1003, 3) if n // 100 != 2], 2)
    found = chunkflow.open_dataset(where, **options).take(slice(None))
    assert_same(found["x"], data["x"][rows])
    assert found["name"].tolist() == [f"row {n}" for n in rows]
    assert report.arrays["x"].shape == (len(rows), 4, 8)


def fail_late(part):
    return {"id": 1 // (500 - int(part["id"][0])) + part["id"]}


def fail_in_a_block(block):
    return block + 1 // (40 - int(block[0]))


LAZY = da.arange(60, chunks=10)
FAILURES = {
    "raised ZeroDivisionError": lambda ds, **to: ds.map_partitions(fail_late, rows=100, **to),
    "needs columns of one length": lambda ds, **to: ds.map_partitions(
        lambda part: {"a": part["id"], "b": [1]}, **to
    ),
    "must be a dict": lambda ds, **to: ds.map_partitions(len, **to),
    "returned nothing": lambda ds, **to: ds.map_partitions(lambda _: None, **to),
    "and a later one": lambda ds, **to: ds.map_partitions(lambda p: {f"c{p['id'][0]}": [1]}, **to),
    "float64 in rows of shape .* in another": lambda ds, **to: ds.map_partitions(
        lambda part: {"a": [1.5 if part["id"][0] else 1]}, **to
    ),
    "Computing the arrays raised ZeroDiv": lambda _, **to: chunkflow.convert(
        {"x": LAZY.map_blocks(fail_in_a_block, meta=LAZY._meta)}, chunks=5, shards=5, **to
    ),
    "right dtype=": lambda _, **to: chunkflow.convert(
        {"x": LAZY.map_blocks(lambda block: block / 2, dtype=int)}, **to
    ),
    "right chunks=": lambda _, **to: chunkflow.convert({"x": LAZY.map_blocks(np.diff)}, **to),
    "mask would be lost": lambda _, **to: chunkflow.convert(
        {"x": da.ma.masked_less(LAZY, 3)}, **to
    ),
    "needs a name": lambda _, **to: chunkflow.convert(LAZY, **to),
    "decode cannot go with": lambda ds, **to: chunkflow.convert(ds, decode=True, **to),
}


@pytest.mark.parametrize("message", FAILURES)
def test_a_failure_is_explained_and_changes_nothing(ds, tmp_path, target, message):
    with pytest.raises(ChunkflowError, match=message):
        FAILURES[message](ds, target=target)
    assert not list(tmp_path.iterdir())
    chunkflow.convert({"old": [1]}, target)
    before = snapshot(tmp_path)
    with pytest.raises(ChunkflowError, match=message):
        FAILURES[message](ds, target=target, overwrite=True)
    assert snapshot(tmp_path) == before


def test_the_remedies_for_blocks_that_are_not_as_declared_work(target):
    halves = LAZY.map_blocks(lambda block: block / 2, dtype=float)
    chunkflow.convert({"a": halves, "b": LAZY.map_blocks(np.diff, chunks=(9,))}, target)
    assert_same(read_with_zarr(target, "a"), np.arange(60) / 2)
    assert read_with_zarr(target, "b").tolist() == [1] * 54


def test_a_dry_run_computes_nothing(target):
    lazy = LAZY.map_blocks(fail_in_a_block, meta=LAZY._meta)
    assert chunkflow.convert({"x": lazy}, target, dry_run=True).arrays["x"].shape == (60,)
    assert not target.exists()


def test_episodes_of_one_number_and_gaps_in_one_stay_apart(tmp_path, target):
    ds = chunkflow.open_dataset(write_episodes(tmp_path / "a.h5"), "data/demo_*")
    both = chunkflow.concat([ds.subset(slice(5)), ds.subset([0, 1, 2, 4])])
    chunkflow.convert(both, target)
    found = chunkflow.open_dataset(target).sequences(3).take(slice(None))
    assert_same(found["step"], both.sequences(3).take(slice(None))["step"])


def test_a_variable_that_netcdf_decodes_as_it_is_sliced_is_refused(tmp_path, target):
    with netCDF4.Dataset(write_month(tmp_path / "a.nc", 1)) as file:
        with pytest.raises(UsageError, match="Convert its file instead"):
            chunkflow.convert({"t": file["t2m"]}, target)
        chunkflow.convert({"lat": file["lat"]}, target)
        assert_same(read_with_zarr(target, "lat"), file["lat"][:])
