"""Single measurements. Each runs in a process of its own, so that none warms the next."""

import multiprocessing
import os
import re
import shutil
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import zarr

import chunkflow
import chunkflow.conversion.convert  # imported here, so that no contender is timed importing
import chunkflow.dataset.opening
import chunkflow.formats.hdf5.source
import chunkflow.formats.numpy_files
import chunkflow.store.read.source
from benchmarks.contenders import BUDGET, LOADERS, parts_epoch
from benchmarks.converters import CONVERTERS
from benchmarks.workloads import Columns, column_names, opened

T = TypeVar("T")

_LATER_EPOCHS = 10


class Trial(NamedTuple):
    seconds: float
    growth: int
    """How far resident memory rose above where it started, in bytes."""


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def measure(work: Callable[[], object]) -> Trial:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak of resident memory
    resident, started = _status("VmRSS"), time.perf_counter()
    kept = work()  # freeing it is no part of the work
    result = Trial(time.perf_counter() - started, _status("VmHWM") - resident)
    del kept
    return result


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def consume(batches: Iterable[T]) -> Iterable[T]:
    deque(batches, maxlen=1)  # holds each until the next has come, as a for loop does
    return batches


def time_epoch(contender: str, store: Path, source: Path, size: int) -> Trial:
    names = column_names(source)
    return time_twice(lambda: LOADERS[contender](store, source, names, size))


def time_twice(epoch: Callable[[], Iterable[object]]) -> Trial:
    """Open the data and read it once; then do both again for the time, with the process warm."""
    first, second = (measure(lambda: consume(epoch())) for _ in range(2))
    return Trial(second.seconds, first.growth)


def time_conversion(contender: str, source: Path, target: Path, model: Path | None) -> Trial:
    shutil.rmtree(target, ignore_errors=True)
    os.sync()  # what an earlier trial left unwritten is not this one's to wait for
    return measure(lambda: CONVERTERS[contender](source, target, model))


def later_epochs(
    name: str, store: Path, source: Path, size: int, budget: int
) -> tuple[Trial, tuple[int, int]]:
    """Return the mean of some epochs after the first two, and the digest of one more."""
    if name == "chunkflow":
        epoch = chunkflow.open_dataset(store, memory_budget=budget).batches(size, True).__iter__
    else:
        with opened(source) as columns:
            arrays = {name: np.array(column) for name, column in columns.items()}
        epoch = partial(_fancy_indexing, arrays, np.random.default_rng(0), size)

    def run(count: int) -> None:
        for _ in range(count):
            consume(epoch())

    run(2)
    return Trial(measure(lambda: run(_LATER_EPOCHS)).seconds / _LATER_EPOCHS, 0), digest(epoch())


def _fancy_indexing(arrays: Columns, random: np.random.Generator, size: int) -> Iterable[Columns]:
    order = random.permutation(len(next(iter(arrays.values()))))
    for start in range(0, len(order), size):
        yield {name: values[order[start : start + size]] for name, values in arrays.items()}


def many_epochs(store: Path, size: int) -> tuple[Trial, int]:
    """Return the trial, and the most that an epoch after the first read from the store."""
    totals = []

    def run() -> None:
        dataset = chunkflow.open_dataset(store, memory_budget=BUDGET)
        loader = dataset.batches(size, shuffle=True)
        for _ in range(_LATER_EPOCHS):
            consume(loader)
            totals.append(dataset.stats.bytes_read)

    return measure(run), int(np.diff(totals).max())


def slow_consumer(store: Path, size: int) -> tuple[float, float, float, float]:
    """Sleep after each batch, as a step on a GPU does, for twice the time that the loader needs.

    Return a step and the wait for the first batch, in seconds, and the share of the time that went
    on waiting after that batch and in all.
    """

    def loader() -> Any:
        return chunkflow.open_dataset(store, memory_budget=BUDGET).batches(size, shuffle=True)

    seconds = [measure(partial(consume, loader())).seconds for _ in range(2)][-1]
    batches, waits = loader(), []
    step = 2 * seconds / len(batches)
    started = asked = time.perf_counter()
    for _ in batches:
        waits.append(time.perf_counter() - asked)
        time.sleep(step)
        asked = time.perf_counter()
    waits.append(time.perf_counter() - asked)
    total = time.perf_counter() - started
    return step, waits[0], sum(waits[1:]) / (total - waits[0]), sum(waits) / total


def two_passes_of_partitions(store: Path) -> Trial:
    def run() -> None:
        dataset = chunkflow.open_dataset(store, memory_budget=BUDGET)
        for _ in range(2):
            consume(part.load() for part in dataset.partitions())

    return measure(run)


def digest(batches: Iterable[Columns]) -> tuple[int, int]:
    """Count the rows and hash them in a way that sees values and alignment, but not order."""
    count = total = 0
    for batch in batches:
        hashes = np.zeros(len(next(iter(batch.values()))), np.uint64)
        for name in sorted(batch):
            values = np.ascontiguousarray(batch[name]).reshape(len(hashes), -1)
            words = values.view(f"u{values.itemsize}").astype(np.uint64)
            weights = np.random.PCG64(zlib.crc32(name.encode())).random_raw(words.shape[1])
            hashes += words @ (weights | np.uint64(1))
        count, total = count + len(hashes), total + int((hashes * (hashes >> np.uint64(7))).sum())
    return count, total % 2**64


def digest_epoch(contender: str, store: Path, source: Path, size: int) -> tuple[int, int]:
    return digest(LOADERS[contender](store, source, column_names(source), size))


def digest_source(source: Path, size: int) -> tuple[int, int]:
    return digest(parts_epoch(source, source, column_names(source), size))


def digest_store(store: Path, source: Path) -> tuple[int, int]:
    """Read a store with plain zarr."""
    arrays = {name: zarr.open_array(store, path=name, mode="r") for name in column_names(source)}
    length = next(iter(arrays.values())).shape[0]
    step = max(1, length * BUDGET // sum(array.nbytes for array in arrays.values()))
    parts = (slice(start, start + step) for start in range(0, length, step))
    return digest({name: array[rows] for name, array in arrays.items()} for rows in parts)
