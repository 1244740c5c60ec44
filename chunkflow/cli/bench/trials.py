"""Timing epochs."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil

from chunkflow.base.sizes import MiB
from chunkflow.dataset.dataset import Dataset
from chunkflow.dataset.loader import Loader
from chunkflow.dataset.opening import open_dataset
from chunkflow.memory.budget import MemoryBudget

_SAMPLE_NBYTES = 512 * MiB
_SECONDS_BETWEEN_LOOKS = 0.02


class Epoch(NamedTuple):
    """The measurements of one timed pass over a loader."""

    rows: int
    seconds: float
    wait_seconds: float
    hit_rate: float
    bytes_read: int
    decodes: int
    growth: int
    """How far resident memory has risen since before the first epoch."""

    @property
    def rate(self) -> float:
        return self.rows / self.seconds


@dataclass(frozen=True)
class Setup:
    """What the user has asked for."""

    opening: dict[str, Any]
    batching: dict[str, Any]
    step_seconds: float

    def open(self, budget: int | str | MemoryBudget, **changes: Any) -> Dataset:
        return open_dataset(**self.opening | changes, memory_budget=budget)

    def loader(self, dataset: Dataset, **changes: Any) -> Loader:
        return dataset.batches(**self.batching | changes, rank=0, world_size=1)

    def epochs(self, dataset: Dataset) -> Iterator[Epoch]:
        loader, process = self.loader(dataset), psutil.Process()
        baseline = peak = process.memory_info().rss
        while True:
            before, started, looked = dataset.stats, time.perf_counter(), 0.0
            for _ in loader:
                self._step()
                if (now := time.perf_counter()) > looked + _SECONDS_BETWEEN_LOOKS:
                    peak, looked = max(peak, process.memory_info().rss), now
            seconds, after = time.perf_counter() - started, dataset.stats
            spent = replace(
                after, hits=after.hits - before.hits, misses=after.misses - before.misses
            )
            yield Epoch(
                len(dataset),
                seconds,
                after.wait_seconds - before.wait_seconds,
                spent.hit_rate,
                after.bytes_read - before.bytes_read,
                after.decodes - before.decodes,
                peak - baseline,
            )

    def rate_without_storage(self, budget: int) -> float:
        """Time a sample's second reading, when the system or a local folder holds it."""
        with TemporaryDirectory(prefix="chunkflow-") as folder:
            dataset = self.open(budget, cache_dir=folder)
            rows = max(1, len(dataset) * _SAMPLE_NBYTES // max(1, dataset.nbytes))
            sample = dataset.subset(slice(rows))
            loader = self.loader(sample, cache=False, progress=False)
            deque(loader, maxlen=0)
            started = time.perf_counter()
            for _ in loader:
                self._step()
            return len(sample) / (time.perf_counter() - started)

    def _step(self) -> None:
        if self.step_seconds:
            time.sleep(self.step_seconds)
