"""Seeded files shaped like users' data, at any scale."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

Columns = dict[str, np.ndarray]


def reviews(random: np.random.Generator, rows: int) -> Columns:
    def texts() -> np.ndarray:
        words = np.minimum(random.zipf(1.3, (rows, 1000)), 50_000)
        return words * (np.arange(1000) < random.integers(100, 1001, (rows, 1)))

    def ids(*shape: int) -> np.ndarray:
        return random.integers(0, 50_000, (rows, *shape))

    columns = {"a": texts(), "b": ids(10), "c": ids(10), "d": texts(), "e": texts()}
    return columns | {"f": ids(), "g": ids(), "h": random.integers(1, 6, rows).astype(float)}


def boxes(random: np.random.Generator, rows: int) -> Columns:
    counts = random.integers(1, 10, rows)
    used = (np.arange(9) < counts[:, None])[..., None]
    return {
        "box_feature/data": random.standard_normal((rows, 9, 2048), np.float32).clip(0) * used,
        "box_count/data": counts,
        "box_position/data": random.random((rows, 9, 5), np.float32) * used,
        "label/data": random.integers(0, 100, (rows, 5)).astype(np.float32),
        "others/data": random.integers(0, 2**31, (rows, 5), np.int32),
    }


def table(random: np.random.Generator, rows: int) -> Columns:
    x = random.standard_normal((rows, 28), np.float32)
    return {"x": x, "y": random.integers(0, 2, rows, np.int8)}


def pianoroll(random: np.random.Generator, rows: int) -> Columns:
    notes = random.random((rows, 4, 6, 84, 5), np.float32) < 0.02
    return {"data": notes.repeat(8, axis=2)}


def tokens(random: np.random.Generator, rows: int) -> Columns:
    lengths = random.lognormal(np.log(100), 0.5, rows).clip(1, 2048).astype(int)
    words = np.minimum(random.zipf(1.3, lengths.sum()), 50_000).astype(np.int32)
    ragged = np.fromiter(np.split(words, lengths.cumsum()[:-1]), object, rows)
    return {"tokens": ragged.view(h5py.vlen_dtype(np.int32))}


@dataclass(frozen=True)
class Workload:
    make: Callable[[np.random.Generator, int], Columns]
    rows: int
    batch_size: int
    storage: Callable[[tuple[int, ...]], dict[str, Any]] = field(default=lambda row: {})
    """h5py's options for a column with rows of this shape."""
    suffix: str = ".h5"

    def write(self, path: Path, scale: float) -> None:
        rows, random = int(self.rows * scale), np.random.default_rng(0)
        step = self.rows // 8
        partial = path.with_suffix(".partial")
        parts = ((n, self.make(random, min(step, rows - n))) for n in range(0, rows, step))
        if self.suffix == ".npy":
            _write_npy(partial, rows, parts)
        else:
            self._write_hdf5(partial, rows, parts)
        partial.rename(path)

    def _write_hdf5(self, path: Path, rows: int, parts: Iterator[tuple[int, Columns]]) -> None:
        with h5py.File(path, "w") as file:
            for start, columns in parts:
                for name, values in columns.items():
                    row = values.shape[1:]
                    if name not in file:
                        file.create_dataset(name, (rows, *row), values.dtype, **self.storage(row))
                    file[name][start : start + len(values)] = values


def _write_npy(path: Path, rows: int, parts: Iterator[tuple[int, Columns]]) -> None:
    for start, columns in parts:
        values = columns["data"]
        shape, mode = (rows, *values.shape[1:]), "r+" if start else "w+"
        np.lib.format.open_memmap(path, mode, values.dtype, shape)[start:][: len(values)] = values


WORKLOADS = {
    "reviews": Workload(reviews, 40_000, 256, lambda row: {"compression": "gzip"}),
    "boxes": Workload(
        boxes, 12_000, 256, lambda row: {"chunks": (1, *row), "maxshape": (None, *row)}
    ),
    "table": Workload(table, 8_000_000, 4096),
    "pianoroll": Workload(pianoroll, 12_000, 64, suffix=".npy"),
}
RAGGED = {"tokens": Workload(tokens, 2_000_000, 256)}


def write_small_datasets(path: Path, count: int) -> Path:
    """Tables of 14 x 20 numbers with two attributes each, 100 to a group."""
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(count):
            dataset = file.create_dataset(f"{number // 100}/{number}", data=random.random((14, 20)))
            dataset.attrs.update(name=f"table {number}", step=number)
    return path


def records(count: int) -> dict[str, dict[str, dict[str, Any]]]:
    """For each record, 25 Series of one number and 200 DataFrames of 14 x 20, in nested dicts."""
    import pandas as pd

    random, labels = np.random.default_rng(0), pd.Index([f"column_{n}" for n in range(20)])
    return {
        f"run{run}": {
            "scores": {f"s{n}": pd.Series([random.random()]) for n in range(25)},
            "tables": {
                f"t{n}": pd.DataFrame(random.random((14, 20)), columns=labels) for n in range(200)
            },
        }
        for run in range(count)
    }


@contextmanager
def opened(source: Path) -> Iterator[dict[str, Any]]:
    """Yield the columns of a source, as h5py's datasets or as a memory map."""
    if source.suffix == ".npy":
        yield {"data": np.load(source, mmap_mode="r")}
        return
    paths: list[str] = []
    with h5py.File(source) as file:
        file.visit(paths.append)
        yield {path: file[path] for path in paths if isinstance(file[path], h5py.Dataset)}


def column_names(source: Path) -> list[str]:
    with opened(source) as columns:
        return list(columns)
