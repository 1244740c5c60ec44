"""Closing frees the files and the memory, and whatever shared them then says so."""

import os
import pickle
import threading
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

import chunkflow
from chunkflow import SourceError, UsageError
from chunkflow.io.files import open_for_reading
from tests.helpers import needs, write_hdf5

ROWS = 2000


def write(path, first=0):
    numbers = np.arange(first, first + ROWS)
    with h5py.File(
        write_hdf5(path, {"id": numbers}, chunks=(10,), compression="gzip"), "a"
    ) as file:
        file["text"] = list(map(str, numbers))
        file["x"] = np.zeros((ROWS, 8))
    return path


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "a.h5")


def is_writable(path):
    try:
        h5py.File(path, "r+").close()
    except OSError:
        return False
    return True


def open_files_in(folder):
    return [f.path for f in psutil.Process().open_files() if Path(f.path).is_relative_to(folder)]


def closed():
    return pytest.raises(UsageError, match=r"is closed.*Open it again")


def test_h5py_can_write_to_the_file_afterwards(file):
    with chunkflow.open_dataset(file) as ds:
        rows = ds.take([3])
        assert not is_writable(file)
    with h5py.File(file, "r+") as written:
        written["id"][3] = -1
    ds.close()
    assert rows["id"].tolist() == [3]
    assert (len(ds), ds.columns, ds.attrs) == (ROWS, ["id", "text", "x"], {})
    assert ds.stats.bytes_read
    assert "2,000 rows" in repr(ds)
    assert is_writable(file)
    assert chunkflow.open_dataset(file).take([3])["id"].tolist() == [-1]


@pytest.mark.parametrize("kind", ["hdf5", "store", "joined", "npy", "npz"])
def test_the_files_and_the_cache_are_freed(file, tmp_path, kind):
    np.save(tmp_path / "a.npy", np.arange(ROWS))
    np.savez(tmp_path / "a.npz", x=np.arange(ROWS))
    source = {
        "store": lambda: chunkflow.convert(file, tmp_path / "a.zarr").target,
        "joined": lambda: [file, write(tmp_path / "b.h5", ROWS)],
        "hdf5": lambda: file,
    }.get(kind, lambda: tmp_path / f"a.{kind}")()
    budget = chunkflow.MemoryBudget()
    with chunkflow.open_dataset(source, memory_budget=budget) as ds:
        list(ds.batches(500))
        assert budget.cached_bytes
    assert (budget.cached_bytes, budget.reserved_bytes, open_files_in(tmp_path)) == (0, 0, [])
    with closed():
        ds.take([0])


def descriptors_of(folder):
    """psutil lists only regular files."""
    numbers = map(int, os.listdir("/dev/fd"))  # noqa: PTH208
    found = []
    for number in numbers:
        with suppress(OSError):  # the listing's own
            found += [number] * os.path.samestat(os.fstat(number), folder.stat())
    return found


@pytest.fixture
def store(file, tmp_path):
    return chunkflow.convert(file, tmp_path / "a.zarr").target


@pytest.mark.parametrize("copy", [lambda ds: ds, lambda ds: pickle.loads(pickle.dumps(ds))])
def test_the_folder_of_a_store_is_closed(store, copy):
    with chunkflow.open_dataset(store) as original, copy(original) as ds:
        ds.take([0])
        assert descriptors_of(store)
    assert not descriptors_of(store)


def test_a_read_under_way_keeps_the_folder(store, monkeypatch):
    def close_meanwhile(key, folder=None):
        ds.close()
        seen.append(folder in descriptors_of(store))
        return open_for_reading(key, folder)

    ds, seen = chunkflow.open_dataset(store), []
    column = ds["id"]
    monkeypatch.setattr("chunkflow.store.read.folder.open_for_reading", close_meanwhile)
    assert column[5].compute(scheduler="synchronous") == 5
    assert seen[0]
    assert not descriptors_of(store)


def test_a_dask_array_reads_a_closed_store_unless_it_is_replaced(file, store):
    with chunkflow.open_dataset(store) as ds:
        ids, x = ds["id"], ds["x"]
    assert ids[5].compute(scheduler="synchronous") == 5
    chunkflow.convert(file, store, overwrite=True)
    with pytest.raises(SourceError, match="was replaced"):
        x.compute(scheduler="synchronous")


def test_another_dataset_keeps_its_file_and_its_cache(file):
    budget = chunkflow.MemoryBudget()
    first, second = (chunkflow.open_dataset(file, memory_budget=budget) for _ in range(2))
    second.take([1])
    cached, misses = budget.cached_bytes, second.stats.misses
    first.take([1])
    first.close()
    assert second.take([1])["id"].tolist() == [1]
    assert (budget.cached_bytes, second.stats.misses) == (cached, misses)
    assert second.take([-1])["text"].tolist() == [str(ROWS - 1)]


def test_all_that_shares_the_source_is_closed_with_it(file):
    ds = chunkflow.open_dataset(file)
    half, runs, loader = ds.split([0.5, 0.5])[0], ds.sequences(2), ds.batches(10)
    parts, state = ds.partitions(2), loader.state_dict()
    ds.subset([1]).close()
    uses = [ds.__enter__, ds.to_xarray, ds.partitions, parts[0].load, loader.explain]
    uses += [loader.state_dict, lambda: loader.load_state_dict(state), lambda: list(loader)]
    uses += [lambda: ds["id"], lambda: parts[0]["id"], lambda: list(parts), lambda: ds.batches(1)]
    uses += [lambda: half.take([0]), lambda: runs.take([0]), lambda: ds.subset([0])]
    uses += [lambda: ds.split([1]), lambda: ds.sequences(2), lambda: ds.map_partitions(len)]
    for use in uses:
        with closed():
            use()
    assert is_writable(file)


@pytest.mark.parametrize(
    ("loop", "use"),
    [
        (lambda ds: ds.batches(10, shuffle=True, shuffle_window=2), len),
        (lambda ds: ds.partitions(20), chunkflow.Partition.load),
        (lambda ds: ds.map_partitions(dict, count=50), len),
    ],
)
def test_a_running_loop_is_ended(file, loop, use):
    budget = chunkflow.MemoryBudget()
    with chunkflow.open_dataset(file, memory_budget=budget) as ds:
        use(next(running := iter(loop(ds))))
        assert budget.reserved_bytes
    assert (budget.cached_bytes, budget.reserved_bytes) == (0, 0)
    assert "chunkflow" not in [thread.name for thread in threading.enumerate()]
    assert is_writable(file)
    with closed():
        next(running)


def test_a_read_that_is_awaited_ends_and_then_frees_the_file(file):
    def close_meanwhile(batch):
        ds.close()
        return batch

    ds = chunkflow.open_dataset(file)
    running = iter(ds.batches(10, transform=close_meanwhile))
    assert next(running)["id"].tolist() == list(range(10))
    assert is_writable(file)
    with closed():
        next(running)


def test_a_pickled_copy_is_closed_separately(file):
    ds = chunkflow.open_dataset(file)
    copy, loader = pickle.loads(pickle.dumps((ds, ds.batches(10))))
    ds.close()
    assert next(iter(loader))["text"][1] == "1"
    assert not is_writable(file)
    copy.close()
    assert is_writable(file)
    with closed():
        list(loader)
    with closed():
        pickle.loads(pickle.dumps(ds)).take([0])


def test_a_dask_array_opens_the_file_again_unless_it_has_changed(file):
    with chunkflow.open_dataset(file) as ds:
        column = ds["id"]
    assert column[5].compute(scheduler="synchronous") == 5
    ds.close()
    write(file, first=7)
    with pytest.raises(SourceError, match="has changed"):
        column.compute(scheduler="synchronous")


@pytest.mark.extras
def test_the_datasets_for_pytorch_are_closed_too(file):
    needs("torch")
    with chunkflow.open_dataset(file, columns="id") as ds:
        rows, running = ds.to_torch(), iter(ds.batches(10).to_torch())
        assert rows[1]["id"] == next(running)["id"][1] == 1
    assert is_writable(file)
    with closed():
        rows[1]
    with closed():
        next(running)
