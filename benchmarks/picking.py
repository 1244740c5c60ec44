"""Reading a few random rows from data that is open, and in no cache but the system's."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import zarr

import chunkflow
from benchmarks import trial
from benchmarks.contenders import BUDGET
from benchmarks.workloads import Columns, opened

ROWS = 256


def takers(source: Path) -> list[str]:
    return ["chunkflow", "zarr-python", "memory map" if source.suffix == ".npy" else "h5py"]


def time_take(name: str, store: Path, source: Path) -> tuple[trial.Trial, tuple[int, int]]:
    with opened(source) as columns:
        length, random = len(next(iter(columns.values()))), np.random.default_rng(0)
        take = _taker(name, store, columns)
        warming, rows = (np.sort(random.choice(length, ROWS, replace=False)) for _ in range(2))
        take(warming)
        found: list[Columns] = []
        return trial.measure(lambda: found.append(take(rows))), trial.digest(found)


def _taker(name: str, store: Path, columns: dict) -> Callable[[np.ndarray], Columns]:
    if name == "chunkflow":
        dataset = chunkflow.open_dataset(store, memory_budget=BUDGET)
        return lambda rows: dataset.take(rows, cache=False)
    if name == "zarr-python":
        columns = {path: zarr.open_array(store, path=path, mode="r").oindex for path in columns}
    return lambda rows: {path: column[rows] for path, column in columns.items()}
