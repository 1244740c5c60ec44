"""Columns that are added to a store, as zarr, tensorstore, xarray and anndata then read it."""

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr

import chunkflow
from chunkflow import ChunkflowError, SourceError, TargetError, UsageError
from tests.helpers import (
    assert_same,
    contents,
    ids,
    read_with_tensorstore,
    run_command,
    shard_files,
    write_hdf5,
)
from tests.science import make_cells, write_cells, write_month


@pytest.fixture
def own(hdf5, target):
    return chunkflow.convert(hdf5, target, chunks=10, shards=100).target


def test_columns_are_added_for_every_reader(own, hdf5, data):
    ds = chunkflow.open_dataset(own)
    text = [f"row {n}" for n in range(1003)]
    chunkflow.add_columns(
        own, {"f": {"max": ds["x"].max(axis=1)}, "half": data["id"] / 2, "text": text}
    )
    assert_same(read_with_tensorstore(own, "f/max"), data["x"].max(axis=1))
    assert_same(xarray.open_zarr(own)["half"].values, data["id"] / 2)
    assert zarr.open_group(own, mode="r")["text"][:].tolist() == text
    assert chunkflow.open_dataset(own).take([7])["half"] == 3.5
    assert ds.columns == list(data)
    report = chunkflow.verify(own, hdf5)
    assert report
    assert "/f/max, /half, /text of its own" in str(report)


def test_a_shuffled_store_exports_them_in_the_order_of_its_source(hdf5, data, target, tmp_path):
    chunkflow.convert(hdf5, target, shuffle=True)
    chunkflow.add_columns(target, {"twice": chunkflow.open_dataset(target)["id"] * 2})
    assert chunkflow.verify(target, hdf5)
    chunkflow.export(target, tmp_path / "back.h5")
    with h5py.File(tmp_path / "back.h5") as file:
        assert_same(file["twice"][:], data["id"] * 2)


def test_a_netcdf_store_gains_variables(tmp_path, target):
    chunkflow.convert(path := write_month(tmp_path / "a.nc", 1), target)
    grid = xarray.open_dataset(target, engine="chunkflow", chunks={})
    new = {"anomaly": grid["t2m"] - grid["t2m"].mean("time"), "climate": grid["t2m"].mean("time")}
    new["anomaly"].attrs, new["climate"].attrs = {"units": "K"}, {}
    plain = {"mean": grid["t2m"].mean(("lat", "lon")), "twice": grid["t2m"].drop_attrs() * 2}
    chunkflow.add_columns(target, new | {name: own.data for name, own in plain.items()})
    chunkflow.export(target, tmp_path / "b.nc")
    for found in (xarray.open_zarr(target), xarray.load_dataset(tmp_path / "b.nc")):
        for name, expected in (new | plain).items():
            xarray.testing.assert_equal(found[name].compute(), expected.compute())
        assert {n: v for n, v in found["anomaly"].attrs.items() if "chunkflow" not in n} == {
            "units": "K"
        }
    assert chunkflow.verify(target, path)


def test_cells_gain_labels_embeddings_and_layers(tmp_path, target):
    write_cells(tmp_path / "a.h5ad", cells := make_cells())
    chunkflow.convert(tmp_path / "a.h5ad", target, decode=True)
    with pytest.raises(UsageError, match="Name it 'obs/score'"):
        chunkflow.add_columns(target, {"score": np.arange(60)})
    doubled = chunkflow.open_dataset(target, decode=True)["X"] * 2
    new = {"obs/score": np.arange(60), "obs/word": np.full(60, "a"), "obsm/u": np.ones((60, 2))}
    chunkflow.add_columns(target, new | {"layers/double": doubled, "var/n": np.arange(17)})
    found = anndata.read_zarr(target)
    assert list(found.obs) == [*cells.obs, "score", "word"]
    assert found.var["n"].tolist() == list(range(17))
    assert_same(found.layers["double"].toarray(), cells.X.toarray() * 2)
    assert chunkflow.verify(target, tmp_path / "a.h5ad")


def test_a_column_is_replaced_and_an_open_reader_never_mixes(own, hdf5, data):
    readers, files = [], len(shard_files(own))
    for turn in (1, 2, 3):
        readers.append(ds := chunkflow.open_dataset(own, columns="x"))
        ds.take([0], cache=False)
        chunkflow.add_columns(own, {"x": chunkflow.open_dataset(own)["x"] * 2}, overwrite=True)
        assert_same(read_with_tensorstore(own, "x"), data["x"] * 2**turn)
        for reader in readers:
            with pytest.raises(SourceError):
                reader.take([0, 1002])
    assert len(shard_files(own)) < files
    assert chunkflow.verify(own, hdf5)


def test_a_state_over_other_columns_still_loads(own):
    def loader():
        return chunkflow.open_dataset(own, columns=["id", "x"]).batches(100, shuffle=True)

    first = loader()
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    chunkflow.add_columns(
        own, {"nested/tokens": np.zeros(1003), "w": np.ones(1003)}, overwrite=True
    )
    (second := loader()).load_state_dict(state)
    assert ids(second) == ids(batches)


def test_a_writer_goes_on_with_the_new_column(target):
    with chunkflow.Writer(target) as writer:
        writer.append({"a": [1, 2]})
    chunkflow.add_columns(target, {"b": [3, 4]})
    with chunkflow.Writer(target, mode="append") as writer:
        writer.append({"a": [5], "b": [6]})
    assert chunkflow.open_dataset(target).take(slice(None))["b"].tolist() == [3, 4, 6]


def fail(block):
    return block + 1 // (900 - int(block[0]))


ROWS = da.arange(1003, chunks=100)


@pytest.mark.parametrize(
    ("columns", "kind", "message"),
    [
        ({"ok": ROWS, "w": np.ones(1002)}, UsageError, r"shape \(1002,\), and .* has 1,003 rows"),
        ({"w": ROWS[ROWS > 2]}, UsageError, r"shape \(1000,\)"),
        ({"w": 3.0}, UsageError, r"shape \(\)"),
        ({"ok": ROWS, "x": ROWS}, TargetError, "has 'x' already.*overwrite=True"),
        ({"nested": ROWS}, TargetError, "has 'nested' already"),
        ({"x/y": ROWS}, TargetError, "has 'x' already"),
        ({"w": [None] * 1003}, UsageError, "Cannot write 'w'"),
        ({"ok": ROWS, "w": ROWS.map_blocks(fail, meta=ROWS._meta)}, ChunkflowError, "ZeroDivision"),
        (ROWS, UsageError, "must be a dict"),
    ],
)
def test_a_failure_is_explained_and_changes_nothing(own, columns, kind, message):
    before = contents(own)
    with pytest.raises(kind, match=message):
        chunkflow.add_columns(own, columns)
    assert contents(own) == before


def test_a_replacement_that_fails_keeps_the_old_column(own):
    before = contents(own)
    with pytest.raises(ChunkflowError, match="ZeroDivision"):
        chunkflow.add_columns(own, {"id": ROWS.map_blocks(fail, meta=ROWS._meta)}, overwrite=True)
    assert contents(own) == before


def test_a_remote_store_gains_and_replaces_columns(hdf5, data, bucket, tmp_path):
    store, options = f"{bucket.url}/a.zarr", bucket.access
    chunkflow.convert(hdf5, store, **options)
    for turn in range(3):
        text = ROWS.map_blocks(lambda block: block.astype(str).astype(object), dtype=object)
        chunkflow.add_columns(store, {"w": ROWS + turn, "text": text}, overwrite=True, **options)
        ds = chunkflow.open_dataset(store, cache_dir=tmp_path, **options)
        assert_same(ds["w"].compute(), data["id"] + turn)
    assert ds.take([12])["text"] == "12"
    assert chunkflow.verify(store, hdf5, **options)


def test_the_command_adds_columns(own, tmp_path):
    np.save(tmp_path / "w.npy", np.arange(1003) * 3)
    assert run_command("add-columns", own, tmp_path / "w.npy", "--name", "w").exit_code == 0
    other = write_hdf5(tmp_path / "b.h5", {"w": np.ones(1003), "v": np.zeros(1003)})
    assert "--overwrite" in run_command("add-columns", own, other).output
    assert "--columns" in run_command("add-columns", own, other, "--name", "u").output
    assert chunkflow.open_dataset(own).take([2])["w"] == 6
    assert run_command("add-columns", own, other, "--overwrite").exit_code == 0
    assert chunkflow.open_dataset(own).take([2])["w"] == 1


def test_labels_in_another_order_are_refused(tmp_path, own):
    chunkflow.convert(write_month(tmp_path / "a.nc", 1), grid := tmp_path / "grid.zarr")
    field = xarray.load_dataset(tmp_path / "a.nc")["t2m"].drop_encoding()
    for wrong in (field.sortby("lat", False), field.isel(lat=slice(2))):
        with pytest.raises(UsageError, match=r"another lat .* reindex_like"):
            chunkflow.add_columns(grid, {"w": wrong})
    chunkflow.add_columns(grid, {"w": field.sortby("lat", False).reindex_like(field)})
    xarray.testing.assert_equal(xarray.open_zarr(grid)["w"].compute(), field)
    scores = pd.Series(-np.arange(1003)).sort_values()
    with pytest.raises(UsageError, match="sort_index"):
        chunkflow.add_columns(own, {"w": scores})
    chunkflow.add_columns(own, {"w": scores.sort_index()})
    assert chunkflow.open_dataset(own).take([2])["w"] == -2


def test_a_replacement_has_the_old_rows_and_if_alike_the_old_attributes(tmp_path, target):
    chunkflow.convert(path := write_month(tmp_path / "a.nc", 1), target)
    with pytest.raises(UsageError, match="has 6 rows"):
        chunkflow.add_columns(target, {"t2m": np.ones((9, 12))}, overwrite=True)
    ds, expected = chunkflow.open_dataset(target), xarray.load_dataset(path)
    chunkflow.add_columns(target, {"time": ds["time"], "t2m": expected["t2m"].data}, overwrite=True)
    xarray.testing.assert_equal(xarray.open_zarr(target).compute(), expected)


def test_the_command_carries_attributes_and_passes_over_coordinates(tmp_path, target):
    chunkflow.convert(path := write_month(tmp_path / "a.nc", 1), target)
    grid = xarray.load_dataset(path)[["t2m"]].rename(t2m="w")
    grid.to_netcdf(tmp_path / "w.nc")
    assert run_command("add-columns", target, tmp_path / "w.nc").exit_code == 0
    xarray.testing.assert_allclose(xarray.open_zarr(target)[["w"]].compute(), grid)


@pytest.mark.parametrize("group", ["", "a/"])
def test_an_anndata_stays_one(tmp_path, target, group):
    (tmp_path / "in").mkdir()
    write_cells(tmp_path / "in/a.h5ad", cells := make_cells())
    chunkflow.convert(tmp_path / ("in" if group else "in/a.h5ad"), target, decode=True)
    labels = pd.Series(pd.Categorical([None, "x", "y"] * 20), cells.obs_names)
    wrong = {"obs/n": np.ones((60, 1)), "layers/n": np.ones((60, 3)), "obsm/n": np.ones(60)}
    for name, values in [*wrong.items(), ("obs/n", labels[::-1])]:
        with pytest.raises(UsageError, match=r"AnnData needs|not in the order"):
            chunkflow.add_columns(target, {group + name: values})
    with pytest.raises(TargetError, match="one of its kind"):
        chunkflow.add_columns(target, {group + "obs/type": np.ones(60)}, overwrite=True)
    new = {"obs/new": labels, "obs/type": labels, "X": cells.X * 3}
    chunkflow.add_columns(target, {group + name: own for name, own in new.items()}, overwrite=True)
    found = anndata.io.read_elem(zarr.open_group(target, path=group, mode="r"))
    for name in ("new", "type"):
        pd.testing.assert_series_equal(
            found.obs[name], labels, check_names=False, check_index=False
        )
    assert_same(found.X.toarray(), cells.X.toarray() * 3)
    assert chunkflow.verify(target, tmp_path / ("in" if group else "in/a.h5ad"))


@pytest.mark.filterwarnings("ignore:Dask currently has limited support")
def test_a_series_of_a_dask_frame_is_added(own):
    ids = chunkflow.open_dataset(own).to_dask_dataframe()["id"]
    chunkflow.add_columns(own, {"twice": ids * 2, "late": ids.astype("Int64") > 3})
    found = chunkflow.open_dataset(own).take([3, 4])
    assert (found["twice"].tolist(), found["late"].tolist()) == ([6, 8], [False, True])
