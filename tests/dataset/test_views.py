"""Dask arrays, frames and xarray's backend, against NumPy and xarray, and what they read."""

import pickle
import subprocess
import sys

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray

import chunkflow
from tests.helpers import add_unknown_filter, assert_same, write_hdf5
from tests.science import make_cells, write_cells, write_month, xarrays

VOLUME = np.random.default_rng(0).integers(0, 9, (40, 70, 90)).astype("f4")


@pytest.fixture(params=["store", "gzip", "plain chunks", "contiguous", "fortran", "joined"])
def volume(request, tmp_path):
    if request.param == "fortran":
        np.save(tmp_path / "v.npy", np.asfortranarray(VOLUME))
        return tmp_path / "v.npy"
    options = {} if request.param == "contiguous" else {"chunks": (8, 16, 16)}
    options |= {"compression": "gzip"} if request.param in ("gzip", "joined") else {}
    if request.param == "joined":
        parts = enumerate(np.split(VOLUME, [13]))
        return [write_hdf5(tmp_path / f"{n}.h5", {"data": own}, **options) for n, own in parts]
    path = write_hdf5(tmp_path / "v.h5", {"data": VOLUME}, **options)
    if request.param == "store":
        return chunkflow.convert(path, tmp_path / "v.zarr", chunks=(8, 16, 16)).target
    return path


def random_key(random, shape):
    def one(length):
        if random.random() < 0.2:
            return int(random.integers(-length, length))
        start, stop = random.integers(-length - 2, length + 2, 2).tolist()
        step = int(random.choice([1, 1, 1, 3, -1, -4]))
        return slice(start, stop, step) if start > -length else slice(None, None, step)

    return tuple(map(one, shape[: random.integers(1, len(shape) + 1)]))


def test_any_slice_is_numpys(volume):
    random, ds = np.random.default_rng(1), chunkflow.open_dataset(volume, memory_budget="2MiB")
    rows = random.integers(40, size=25)
    sequences = np.stack([VOLUME[n : n + 3] for n in range(0, 38, 2)])
    pairs = [(ds, VOLUME), (ds.subset(rows), VOLUME[rows]), (ds.sequences(3, 2), sequences)]
    for own, expected in pairs:
        (lazy,) = map(own.__getitem__, own.columns)
        assert_same(lazy.compute(), expected)
        assert_same(lazy[[7, 1, 7], 2:].compute(), expected[[7, 1, 7], 2:])
        assert_same(lazy[3:][::2, ..., 5].compute(), expected[3:][::2, ..., 5])
        assert_same(lazy[None, 2, :, [4, 1]].compute(), expected[2][:, [4, 1]][None])
        for key in (random_key(random, expected.shape) for _ in range(25)):
            assert_same(lazy[key].compute(), expected[key])


def test_a_second_computation_reads_nothing(volume):
    ds = chunkflow.open_dataset(volume)
    (name,) = ds.columns
    assert ds[name].sum().compute() == VOLUME.sum()
    first = ds.stats
    assert first.bytes_read > 0 < first.misses
    assert ds.to_xarray()[name].max().compute() == ds.partitions(2)[1][name].max().compute() == 8
    assert (ds.stats.bytes_read, ds.stats.misses) == (first.bytes_read, first.misses)
    assert ds.stats.hits > first.hits


def test_views_and_loaders_share_a_cache(ds, data):
    assert sum(len(batch["x"]) for batch in ds.batches(100)) == 1003
    before = ds.stats.bytes_read
    assert_same(ds["x"].compute(), data["x"])
    assert ds.stats.bytes_read == before


def test_a_slice_reads_only_its_chunks(ds, data, tmp_path):
    assert_same(ds["x"][1000:1010].compute(), data["x"][1000:])
    assert_same(ds["x"][::500].compute(), data["x"][::500])
    assert ds.stats.misses == 3
    chunkflow.convert({"data": VOLUME}, tmp_path / "v.zarr", chunks=(8, 16, 16))
    ds = chunkflow.open_dataset(tmp_path / "v.zarr")
    assert_same(ds["data"][4:12, 16:32, 30:40].compute(), VOLUME[4:12, 16:32, 30:40])
    assert ds.stats.misses == 4
    assert_same(ds.to_xarray()["data"][20, 3, 3:9].values, VOLUME[20, 3, 3:9])
    assert ds.stats.misses == 5


def test_a_view_that_was_changed_is_sliced_as_it_is_now(ds):
    lazy = ds["id"]
    lazy[3] = -1
    assert lazy[2:5].compute().tolist() == [2, -1, 4]
    assert isinstance(lazy, da.Array)


def test_blocks_suit_the_budget_and_never_wait_for_it(store, data):
    budget = chunkflow.MemoryBudget("400KiB")
    ds = chunkflow.open_dataset(store, memory_budget=budget)
    assert 1 < ds["nested/tokens"].blocks[0].nbytes <= budget.nbytes // 16
    assert ds["nested/tokens"].sum().compute() == data["nested/tokens"].sum()
    assert 0 < ds.stats.peak_bytes <= budget.nbytes
    assert budget.reserved_bytes == 0
    tiny = chunkflow.open_dataset(store, memory_budget=100)
    assert_same(tiny["x"].compute(), data["x"])


def test_a_graph_is_small_at_a_million_chunks(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**8, 2500), "f4", chunks=(100, 2500), compression="gzip")
    lazy = chunkflow.open_dataset(tmp_path / "a.h5")["x"]
    assert len(pickle.dumps(lazy)) < 200_000
    assert len(lazy[10**7 : 10**7 + 10].dask) == 2
    assert not lazy[10**7 : 10**7 + 10].compute().any()


def test_a_pickled_view_works_in_another_process(ds, data):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[5:9].sum().compute())"
    found = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(ds["id"]), stdout=-1)
    assert int(found.stdout) == data["id"][5:9].sum()


def test_a_frame_has_known_divisions_and_reads_only_what_a_query_uses(store, data):
    ds = chunkflow.open_dataset(store, memory_budget="2MiB").subset(slice(3, None))
    frame = ds.to_dask_dataframe()
    assert frame.known_divisions
    assert frame.npartitions > 2
    assert frame.divisions[-1] == 999
    assert frame[frame["id"] > 1000]["id"].compute().to_dict() == {998: 1001, 999: 1002}
    assert ds.stats.misses == 101
    assert_same(np.stack(frame.loc[10:500, "x"].compute()), data["x"][13:504])
    assert ds.subset([]).to_dask_dataframe().compute().shape == (0, 3)


def test_a_frame_has_pandas_types(tmp_path):
    write_cells(tmp_path / "a.h5ad", cells := make_cells())
    ds = chunkflow.open_dataset(tmp_path / "a.h5ad", decode=True)
    frame = ds.to_dask_dataframe().compute()
    assert frame["obs/type"].dtype == "category"
    assert frame["obs/type"].tolist() == cells.obs["type"].tolist()
    assert frame["obs/_index"].str.upper().tolist() == cells.obs_names.str.upper().tolist()
    assert_same(frame["X"][7].toarray().ravel(), cells.X[7].toarray().ravel())
    odd = {
        "code": np.array([b"a", b"\xe9"]),
        "text": np.array([b"a", b"\xe9"], h5py.string_dtype("ascii")),
    }
    frame = chunkflow.open_dataset(write_hdf5(tmp_path / "b.h5", odd)).to_dask_dataframe().compute()
    assert frame.to_dict("list") == {"code": [b"a", b"\xe9"], "text": ["a", "\udce9"]}


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"decode_cf": False}, {"mask_and_scale": False}, {"chunks": {}}]
)
def test_the_backend_gives_what_xarrays_own_does(tmp_path, target, is_converted, options):
    path = write_month(tmp_path / "a.nc", 1)
    source = chunkflow.convert(path, target).target if is_converted else path
    with (
        xarray.open_dataset(source, engine="chunkflow", **options) as found,
        xarray.open_dataset(path, **options) as expected,
    ):
        for where in ({"time": 2}, {"lat": [5, 1], "lon": [0, 7, 7]}, {"lon": slice(9, 1, -2)}, {}):
            xarray.testing.assert_identical(found.isel(where), expected.isel(where))
        xarray.testing.assert_identical(pickle.loads(pickle.dumps(found)), expected)


def test_the_backend_joins_months_and_frees_their_files(tmp_path):
    paths = [write_month(tmp_path / f"{month}.nc", month) for month in (1, 2, 3)]
    options = {"data_vars": "minimal", "coords": "minimal", "compat": "equals"}
    with xarray.open_mfdataset(paths, engine="chunkflow", **options) as months:
        xarray.testing.assert_equal(months.compute(), xarrays(paths))
    h5py.File(paths[0], "r+").close()


def test_the_backend_opens_any_hdf5_lazily(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"n": 3, "g/x": VOLUME, "g/h/text": ["a", "bc"]})
    with xarray.open_datatree(path, engine="chunkflow") as tree:
        assert not tree["g/x"].variable._in_memory
        assert_same(tree["g/x"][3:5, 1].values, VOLUME[3:5, 1])
        assert (tree["n"].item(), tree["g/h/text"].values.tolist()) == (3, ["a", "bc"])
    assert list(xarray.open_groups(path, engine="chunkflow", group="g")) == ["/", "/h"]
    assert list(xarray.open_dataset(path, engine="chunkflow", group="/g/h")) == ["text"]


def test_the_backend_names_what_it_cannot_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [1, 2]
        add_unknown_filter(file, "odd")
    with pytest.raises(chunkflow.SourceError, match=r"'odd'.*drop_variables"):
        xarray.open_dataset(tmp_path / "a.h5", engine="chunkflow")
    found = xarray.open_dataset(tmp_path / "a.h5", engine="chunkflow", drop_variables="odd")
    assert found["x"].values.tolist() == [1, 2]


def test_a_scan_that_is_larger_than_the_cache_keeps_a_part_and_a_smaller_one_gets_its_turn(target):
    chunkflow.convert({"x": np.random.default_rng(0).random((2000, 100))}, target, chunks=10)
    ds = chunkflow.open_dataset(target, memory_budget="1MiB")

    def cost(lazy):
        before = ds.stats.bytes_read
        lazy.sum().compute(scheduler="synchronous")
        return ds.stats.bytes_read - before

    assert cost(ds["x"]) > 1.2 * cost(ds["x"])
    parts = ds.partitions(8)
    assert sum(cost(part["x"]) for part in parts)
    assert cost(parts[-1]["x"]) == 0
