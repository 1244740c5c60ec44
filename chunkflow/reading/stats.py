"""Counting what a dataset's reads cost."""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """Totals for a dataset and its subsets so far, in this process and on Dask workers."""

    bytes_read: int
    """Bytes of chunks taken from storage; decoded bytes where h5py or zarr-python reads them."""
    hits: int
    """Chunks of single columns that came from the cache."""
    misses: int
    decodes: int
    """Chunks of single columns that were decoded: every miss, and each hit kept compressed."""
    peak_bytes: int
    """The most of the budget in use at once, by all datasets that share it, plus each worker's."""
    wait_seconds: float
    """Time that the caller spent waiting for data."""

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


class ReadCounter:
    """Each thread counts for itself, so there is no lock to wait for or to inherit in a fork."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self.has_travelled = False
        """Whether a Dask graph has taken a view to other processes, which count under its name."""
        self._by_thread: dict[int, Counter[str]] = {}
        self._worker_peaks: dict[str, int] = {}

    def mine(self) -> Counter[str]:
        thread = threading.get_ident()
        return self._by_thread.get(thread) or self._by_thread.setdefault(thread, Counter())

    def add_worker(self, worker: str, counts: Counter[str], peak_bytes: int) -> None:
        """Count what a task on a Dask cluster has done."""
        self.mine().update(counts)
        self._worker_peaks[worker] = max(peak_bytes, self._worker_peaks.get(worker, 0))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter_ns()
        try:
            yield
        finally:
            self.mine()["wait_ns"] += time.perf_counter_ns() - start

    def totals(self) -> Counter[str]:
        return sum((Counter(dict(counts)) for counts in self._by_thread.copy().values()), Counter())

    def stats(self, peak_bytes: int) -> Stats:
        totals = self.totals()
        return Stats(
            bytes_read=totals["bytes_read"],
            hits=totals["hits"],
            misses=totals["misses"],
            decodes=totals["decodes"],
            peak_bytes=peak_bytes + sum(self._worker_peaks.copy().values()),
            wait_seconds=totals["wait_ns"] / 1e9,
        )
