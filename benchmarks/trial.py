"""Single measurements, each for a process of its own."""

import os
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

import chunkflow
from benchmarks import contenders, converters
from benchmarks.contenders import BUDGET
from benchmarks.digests import Digest, digest
from benchmarks.workloads import Columns, opened

T = TypeVar("T")

_LATER_EPOCHS = 10
_ENOUGH_SECONDS = 1.5


class Trial(NamedTuple):
    seconds: float
    growth: int
    """How far resident memory rose above where it started, in bytes."""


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


def time_epoch(
    contender: str, store: Path, source: Path, size: int, is_checked: bool
) -> tuple[Trial, Digest | None]:
    epoch = contenders.prepared(contender, store, source, size)
    return time_twice(epoch), digest(epoch()) if is_checked else None


def time_twice(epoch: Callable[[], Iterable[object]]) -> Trial:
    """Open the data and read it once; then do both again for the time, with the process warm."""
    first, second = (measure(lambda: consume(epoch())) for _ in range(2))
    return Trial(second.seconds, first.growth)


def time_conversion(contender: str, source: Path, target: Path, model: Path | None) -> Trial:
    shutil.rmtree(target, ignore_errors=True)
    os.sync()  # what an earlier trial left unwritten is not this one's to wait for
    return measure(partial(converters.prepared(contender), source, target, model))


def later_epochs(
    name: str, store: Path, source: Path, size: int, budget: int
) -> tuple[Trial, Digest]:
    """Return the mean of some epochs after the first two, and the digest of one more."""
    if name == "chunkflow":
        epoch = chunkflow.open_dataset(store, memory_budget=budget).batches(size, True).__iter__
    else:
        with opened(source) as columns:
            arrays = {name: np.array(column) for name, column in columns.items()}
        epoch = partial(_fancy_indexing, arrays, np.random.default_rng(0), size)

    for _ in range(2):
        consume(epoch())
    count, started = 0, time.perf_counter()
    while count < _LATER_EPOCHS and time.perf_counter() - started < _ENOUGH_SECONDS:
        consume(epoch())
        count += 1
    return Trial((time.perf_counter() - started) / count, 0), digest(epoch())


def _fancy_indexing(arrays: Columns, random: np.random.Generator, size: int) -> Iterable[Columns]:
    order = random.permutation(len(next(iter(arrays.values()))))
    for start in range(0, len(order), size):
        yield {name: values[order[start : start + size]] for name, values in arrays.items()}


def many_epochs(store: Path, size: int) -> tuple[Trial, int]:
    """Return the trial, and the most that an epoch after the first read from the store."""
    totals = []
    chunkflow.open_dataset(store)  # for its imports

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
    chunkflow.open_dataset(store)  # for its imports

    def run() -> None:
        dataset = chunkflow.open_dataset(store, memory_budget=BUDGET)
        for _ in range(2):
            consume(part.load() for part in dataset.partitions())

    return measure(run)


def digest_epoch(contender: str, store: Path, source: Path, size: int) -> Digest:
    return digest(contenders.prepared(contender, store, source, size)())
