"""Workloads of the sciences. Each module has `write`, `check` and its `CONTENDERS`."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.trial import Trial, measure

Batch = dict[str, Any]

_MOST_SECONDS = 6
_CHECKED_BATCHES = 12


def module(field: str) -> ModuleType:
    return import_module(f"benchmarks.fields.{field}")


def write(field: str, folder: Path, scale: float) -> None:
    module(field).write(folder, scale)


def time_samples(field: str, contender: str, folder: Path, count: int) -> Trial:
    """Return the time for `count` samples, at the rate of an epoch or of its first seconds."""
    epoch, sizes = module(field).CONTENDERS[contender], []
    next(iter(epoch(folder)))  # for its imports

    def run(seconds: float) -> None:
        sizes.clear()
        deadline = time.perf_counter() + seconds
        for batch in epoch(folder):
            sizes.append(len(batch["at"]))
            if time.perf_counter() > deadline and not contender.startswith("chunkflow"):
                break

    # The system may have dropped its files from the page cache while the others had their turns.
    first = measure(partial(run, 2 * _MOST_SECONDS))
    second = measure(partial(run, _MOST_SECONDS))
    return Trial(second.seconds * count / sum(sizes), first.growth)


def check(field: str, contender: str, folder: Path) -> str:
    """Compare the first batches with the source. A field may have something to say of them."""
    batches = islice(module(field).CONTENDERS[contender](folder), _CHECKED_BATCHES)
    return module(field).check(folder, batches)


def in_batches(samples: Iterable[Any], size: int) -> Iterator[list[Any]]:
    samples = iter(samples)
    return iter(lambda: list(islice(samples, size)), [])
