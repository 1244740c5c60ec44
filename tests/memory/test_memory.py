"""The budget and the cache at work, by their counters."""

import weakref
from collections import deque

import h5py
import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowError, MemoryBudget
from chunkflow.base.sizes import MiB, parse_size
from chunkflow.io.paths import folder_nbytes
from chunkflow.reading.cached_table import CachedTable
from tests.helpers import (
    assert_rows,
    assert_same,
    joined,
    read_with_zarr,
    smallest_budget,
    write_hdf5,
)

ROWS = 8000


def make_store(folder, values):
    source = write_hdf5(folder / "in.h5", {"x": values, "label": np.arange(ROWS)})
    return chunkflow.convert(source, folder / "out.zarr", chunks="64KiB").target


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """32 MB that do not compress."""
    values = np.random.default_rng(0).integers(0, 256, (ROWS, 4000), np.uint8)
    return make_store(tmp_path_factory.mktemp("noise"), values)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """32 MB that compress tenfold."""
    values = np.random.default_rng(0).integers(0, 200, (ROWS, 500)) * (np.arange(500) < 300)
    return make_store(tmp_path_factory.mktemp("tokens"), values)


def costs_of_epochs(ds, passes, field="bytes_read"):
    totals = [getattr(ds.stats, field)]
    for _ in range(3):
        assert sum(len(batch["label"]) for batch in passes()) == len(ds)
        totals.append(getattr(ds.stats, field))
    return np.diff(totals).tolist()


def test_data_that_fits_is_read_and_decoded_once(tokens):
    ds = chunkflow.open_dataset(tokens)
    first, *later = costs_of_epochs(ds, lambda: ds.batches(64, shuffle=True), "decodes")
    assert (first, later) == (ds.stats.misses, [0, 0])
    assert 0.95 * folder_nbytes(tokens) < ds.stats.bytes_read < folder_nbytes(tokens)
    assert ds.stats.hit_rate > 0.6
    assert ds.stats.wait_seconds > 0


def test_data_that_fits_compressed_is_read_once(tokens):
    ds = chunkflow.open_dataset(tokens, memory_budget="10MiB")
    loader = ds.batches(64, shuffle=True)
    assert costs_of_epochs(ds, lambda: loader)[1:] == [0, 0]
    assert ds.stats.peak_bytes <= 10 * MiB


@pytest.mark.parametrize("way", ["shuffled", "ordered", "partitions"])
def test_a_full_cache_keeps_saving_its_share_of_every_epoch(noise, way):
    ds = chunkflow.open_dataset(noise, memory_budget="16MiB")
    loader = ds.batches(64, shuffle=way == "shuffled")
    passes = (
        (lambda: (part.load() for part in ds.partitions()))
        if way == "partitions"
        else lambda: loader
    )
    for nbytes in costs_of_epochs(ds, passes)[1:]:
        assert nbytes <= folder_nbytes(noise) - 0.45 * 16 * MiB
    assert 15 * MiB < ds.stats.peak_bytes <= 16 * MiB


def test_a_one_off_pass_leaves_the_cache_as_it_is(tokens):
    budget = MemoryBudget()
    ds = chunkflow.open_dataset(tokens, memory_budget=budget)
    ds.take(range(4000))
    cached, misses = budget.cached_bytes, ds.stats.misses
    ds.take(range(4000), cache=False)
    assert ds.stats.misses == misses
    list(ds.batches(64, cache=False))
    ds.partitions(2, cache=False)[1].load()
    assert budget.cached_bytes == cached > 0


@pytest.mark.parametrize(("budget", "window"), [("1GiB", 256), ("16MiB", 32)])
def test_the_default_window_takes_at_most_half_the_budget(noise, budget, window):
    shared = MemoryBudget(budget)
    loader = chunkflow.open_dataset(noise, memory_budget=shared).batches(64, shuffle=True)
    assert f"windows of {window} chunks" in repr(loader)
    assert all(0 < shared.reserved_bytes <= shared.nbytes / 2 for _ in loader)


def test_three_loaders_share_one_budget_at_once(noise, tokens):
    budget = MemoryBudget("64MiB")
    datasets = [
        chunkflow.open_dataset(path, memory_budget=budget) for path in (noise, tokens, noise)
    ]
    for _ in zip(*(ds.batches(64, shuffle=True) for ds in datasets), strict=True):
        assert budget.reserved_bytes + budget.cached_bytes <= budget.nbytes
    assert datasets[0].stats.peak_bytes <= budget.nbytes
    assert budget.cached_bytes > 0
    del datasets
    assert (budget.reserved_bytes, budget.cached_bytes) == (0, 0)


@pytest.mark.parametrize(
    "read",
    [
        lambda ds: len(next(iter(ds.batches(8, shuffle=True)))["x"]),
        lambda ds: len(next(iter(ds.batches(8, shuffle=True, shuffle_window=2)))["x"]),
        lambda ds: len(ds.take(range(8))["x"]),
        lambda ds: len(ds.partitions(rows=8)[0].load()["x"]),
    ],
)
def test_a_budget_too_small_names_the_smallest_that_works(tmp_path, read):
    values = {"x": np.zeros((2500, 1000))}
    source = write_hdf5(tmp_path / "in.h5", values, chunks=(1250, 1000), compression="gzip")
    ds = chunkflow.open_dataset(source, memory_budget="1MB")
    with pytest.raises(ChunkflowError, match="convert the data") as error:
        read(ds)
    assert ds.stats.bytes_read == 0
    smallest = parse_size(smallest_budget(error), "budget")
    assert read(chunkflow.open_dataset(source, memory_budget=smallest)) == 8
    with pytest.raises(ChunkflowError, match="too small"):
        read(chunkflow.open_dataset(source, memory_budget=smallest - MiB // 9))


def test_a_table_that_fits_gives_the_batches_of_one_that_does_not(tokens):
    """It is kept as whole arrays, which a pass may leave half filled, and the cache may drop."""

    def two_epochs(ds, **options):
        loader = ds.batches(64, shuffle=True, shuffle_window=16, row_index="row", **options)
        return joined([next(iter(loader)), *loader, *loader])

    budget = MemoryBudget("64MiB")
    ds = chunkflow.open_dataset(tokens, memory_budget=budget)
    expected = two_epochs(ds, cache=False)
    found = two_epochs(ds)
    assert ds.nbytes <= budget.cached_bytes < 1.01 * ds.nbytes
    assert_rows(found, expected, slice(None))

    ds.take([3])["x"][:] = -1
    rows = expected["row"][:99]
    assert_same(ds.take(rows)["x"], expected["x"][:99])

    batches = iter(ds.batches(64, shuffle=True, shuffle_window=16))
    first = next(batches)
    whole = weakref.ref(CachedTable.find(ds._table).trays["x"].values)
    deque(ds.batches(64, shuffle=True, shuffle_window=500, cache=False), maxlen=0)
    assert budget.cached_bytes < ds.nbytes
    assert whole() is None
    epoch = joined([first, *batches])
    assert_same(epoch["x"], read_with_zarr(tokens, "x")[epoch["label"]])
    assert sorted(epoch["label"]) == list(range(ROWS))


@pytest.mark.parametrize("budget", ["40MiB", "48MiB", "56MiB", "64MiB"])
def test_validating_between_epochs_leaves_the_cache_as_it_is(tokens, budget):
    ds = chunkflow.open_dataset(tokens, memory_budget=budget)
    train, validation = ds.split([0.9, 0.1])
    loaders = train.batches(64, shuffle=True), validation.batches(64)
    assert costs_of_epochs(ds, lambda: (b for loader in loaders for b in loader))[1:] == [0, 0]


def test_a_budget_larger_than_the_machine_is_not_taken(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", (2**28, 2**17), "f8", chunks=(2**3, 2**10), fillvalue=7)
    ds = chunkflow.open_dataset(tmp_path / "in.h5", memory_budget=2**50)
    assert (joined(ds.subset(slice(8)).batches(8))["x"] == 7).all()


@pytest.mark.parametrize("odd_one", ["gzip", "lzf", None])
def test_joined_files_that_fit_compressed_are_read_once(tmp_path, odd_one):
    """Their lengths are no multiples of their chunks, and their strings differ in width."""
    parts = np.array_split(np.arange(ROWS), 41)
    for number, rows in enumerate(parts):
        arrays = {"x": np.repeat(rows[:, None], 500, 1), "label": rows.astype(f"S{4 + number % 2}")}
        compression = odd_one if number == 7 else "gzip"
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            for name, values in arrays.items():
                chunks = (16, 500) if name == "x" else True
                file.create_dataset(name, data=values, chunks=chunks, compression=compression)
    ds = chunkflow.open_dataset(tmp_path / "*.h5", memory_budget="12MiB")
    loader = ds.batches(64, shuffle=True)
    assert costs_of_epochs(ds, lambda: loader)[1:] == [0, 0]
    assert ds.stats.peak_bytes <= 12 * MiB < ds.nbytes / 2
    epoch = joined(loader)
    assert (epoch["x"] == epoch["label"].astype(int)[:, None]).all()
    assert sorted(epoch["x"][:, 0]) == list(range(ROWS))


def test_the_library_has_few_of_many_joined_files_open(tmp_path):
    def open_files():
        return h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)

    for number in range(40):
        write_hdf5(tmp_path / f"{number}.h5", {"x": np.full(9, number)}, compression="lzf")
    before, ds = open_files(), chunkflow.open_dataset(tmp_path / "*.h5")
    assert_same(ds.take(slice(None))["x"], np.repeat(np.arange(40), 9))
    assert open_files() - before <= 8


@pytest.mark.parametrize(("rows", "window"), [(ROWS, 16 * MiB), (20 * ROWS, 48 * MiB)])
def test_only_data_far_beyond_the_budget_is_read_in_long_windows(tmp_path, rows, window):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", (rows, 4000), np.uint8)
        file["label"] = np.arange(rows)
    ds = chunkflow.open_dataset(tmp_path / "in.h5", memory_budget="256MiB")
    loader = ds.batches(500)
    assert window < loader.explain().window_bytes <= 2 * window
    assert_same(np.concatenate([batch["label"] for batch in loader]), np.arange(rows))
