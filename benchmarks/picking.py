"""Reading a few random rows from data that is open, and in no cache but the system's."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

import chunkflow
from benchmarks import trial
from benchmarks.contenders import BUDGET, DIRECT
from benchmarks.digests import Digest, digest
from benchmarks.workloads import Columns, opened

ROWS = 256


def takers(source: Path) -> list[str]:
    return ["chunkflow", DIRECT, "zarr-python", "memory map" if source.suffix == ".npy" else "h5py"]


def time_take(name: str, store: Path, source: Path) -> tuple[trial.Trial, Digest]:
    with opened(source) as columns:
        length, random = len(next(iter(columns.values()))), np.random.default_rng(0)
        take = _taker(name, source if name == DIRECT else store, columns)
        count = min(ROWS, length)
        warming, rows = (np.sort(random.choice(length, count, replace=False)) for _ in range(2))
        take(warming)
        found: list[Columns] = []
        return trial.measure(lambda: found.append(take(rows))), digest(found)


def _taker(name: str, place: Path, columns: dict) -> Callable[[np.ndarray], Columns]:
    if name in ("chunkflow", DIRECT):
        dataset = chunkflow.open_dataset(place, memory_budget=BUDGET)
        return lambda rows: dataset.take(rows, cache=False)
    if name == "zarr-python":
        import zarr

        columns = {path: zarr.open_array(place, path=path, mode="r").oindex for path in columns}
    return lambda rows: {path: column[rows] for path, column in columns.items()}
