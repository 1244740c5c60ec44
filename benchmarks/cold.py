"""Epochs over a store that is not in the page cache."""

import os
import time
from pathlib import Path

import chunkflow
from benchmarks.contenders import BUDGET
from benchmarks.trial import consume, measure

_READ_NBYTES = 8 * 2**20


def measure_store(store: Path, size: int) -> tuple[float, float, float, float, int]:
    """Return the seconds to the first batch, of a cold and a warm epoch, and of reading the files.

    The first batch, and the memory that comes last, are of an earlier cold epoch. A process's first
    is slower, whatever the page cache has.
    """
    files, firsts = sorted(filter(Path.is_file, store.rglob("*"))), []

    def epoch() -> object:
        started = time.perf_counter()
        loader = chunkflow.open_dataset(store, memory_budget=BUDGET).batches(size, shuffle=True)
        next(batches := iter(loader))
        firsts.append(time.perf_counter() - started)
        consume(batches)
        return loader

    chunkflow.open_dataset(store)  # for its imports
    _drop_from_page_cache(files)
    growth = measure(epoch).growth
    _drop_from_page_cache(files)
    cold = measure(epoch)
    _drop_from_page_cache(files)
    disk = measure(lambda: _read_through(files))
    return firsts[0], cold.seconds, measure(epoch).seconds, disk.seconds, growth


def _drop_from_page_cache(files: list[Path]) -> None:
    os.sync()
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_through(files: list[Path]) -> None:
    buffer = bytearray(_READ_NBYTES)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
