"""Counting what a dataset's reads cost."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """Totals for a dataset and its subsets in this process, at the moment they were asked for."""

    bytes_read: int
    """Bytes of chunks taken from storage; decoded bytes where h5py or zarr-python reads them."""
    hits: int
    """Chunks of single columns that came from the cache."""
    misses: int
    decodes: int
    """Chunks of single columns that were decoded: every miss, and each hit kept compressed."""
    peak_bytes: int
    """The most of the budget in use at once, by every dataset that shares it."""
    wait_seconds: float
    """Time that the caller spent waiting for data."""

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


class Tally:
    """Each thread counts for itself, so there is no lock to wait for or to inherit in a fork."""

    def __init__(self) -> None:
        self._by_thread: dict[int, Counter[str]] = {}

    def mine(self) -> Counter[str]:
        thread = threading.get_ident()
        return self._by_thread.get(thread) or self._by_thread.setdefault(thread, Counter())

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter_ns()
        try:
            yield
        finally:
            self.mine()["wait_ns"] += time.perf_counter_ns() - start

    def stats(self, peak_bytes: int) -> Stats:
        def total(name: str) -> int:
            return sum(counts[name] for counts in self._by_thread.copy().values())

        return Stats(
            bytes_read=total("bytes_read"),
            hits=total("hits"),
            misses=total("misses"),
            decodes=total("decodes"),
            peak_bytes=peak_bytes,
            wait_seconds=total("wait_ns") / 1e9,
        )
