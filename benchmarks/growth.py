"""Jobs whose memory must not grow with the data, nor their time faster than it.

Each makes its data at some size, of which 1 is the usual, and returns the work to be measured.
"""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

import chunkflow
import chunkflow.dataset.opening
import chunkflow.formats.hdf5.source
import chunkflow.formats.numpy_files
import chunkflow.store.read.source
import chunkflow.writing.convert  # imported here, so that no job is timed importing
from benchmarks import fields
from benchmarks.tables import MiB
from benchmarks.trial import Trial, measure
from chunkflow.dataset.dataset import Dataset

Work = Callable[[], object]


class Job(NamedTuple):
    title: str
    usual: int
    unit: str
    budget_mib: int
    write: Callable[[Path, int], None]
    """Makes the data in a folder, given its size in units."""
    prepare: Callable[[Path, int, int], Work]
    """Also gets the budget in bytes."""


def run(number: int, folder: Path, size: int) -> Trial:
    job = JOBS[number]
    return measure(job.prepare(folder, size, job.budget_mib * MiB))


def _require(is_right: object, what: str) -> None:
    if not is_right:
        raise AssertionError(f"Not so: {what}")


def _store(folder: Path, size: int, step: int, rows: Callable[[int], np.ndarray]) -> None:
    with chunkflow.Writer(folder / "a.zarr") as writer:
        for start in range(0, size, step):
            writer.append({"x": rows(min(step, size - start))})


def _write_one_hot(folder: Path, rows: int) -> None:
    _store(folder, rows, 1000, lambda count: np.eye(count, 1000, dtype="float32"))


def _balance(folder: Path, rows: int, budget: int) -> Work:
    ds = chunkflow.open_dataset(folder / "a.zarr", memory_budget=budget)
    return lambda: next(iter(ds.batches(64, shuffle=True, balance="x")))


def _write_blank(folder: Path, rows: int) -> None:
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", (rows,), "uint8", chunks=(min(rows, MiB),))


def _selecting(select: Callable[[Dataset], list[Dataset]]) -> Callable:
    def prepare(folder: Path, rows: int, budget: int) -> Work:
        ds = chunkflow.open_dataset(folder / "a.h5", memory_budget=budget)
        return lambda: _require(sum(map(len, select(ds))) == rows, "the parts have all rows")

    return prepare


def _write_noise(folder: Path, mib: int) -> None:
    random = np.random.default_rng(0)
    _store(folder, 1024 * mib, 4096, lambda count: random.integers(2**63, size=(count, 128)))


def _pass_in_order(folder: Path, mib: int, budget: int) -> Work:
    ds = chunkflow.open_dataset(folder / "a.zarr", memory_budget=budget)
    order = np.random.default_rng(0).permutation(len(ds))[:_SCATTERED_ROWS]

    def work() -> None:
        batches = ds.subset(order).batches(256, row_index="row")
        _require(np.array_equal(np.concatenate([b["row"] for b in batches]), order), "in order")

    return work


def _write_tokens(folder: Path, tokens: int) -> None:
    random = np.random.default_rng(0)
    _store(folder, tokens, 4 * MiB, lambda count: random.integers(50_000, size=count, dtype="u2"))


def _sequences(step: int, most_batches: int | None) -> Callable:
    def prepare(folder: Path, tokens: int, budget: int) -> Work:
        ds = chunkflow.open_dataset(folder / "a.zarr", memory_budget=budget)

        def work() -> None:
            batches = ds.sequences(128, step).batches(64, shuffle=True, row_index="row")
            spreads = [len(set(b["row"] * 64 // tokens)) for b in islice(batches, most_batches)]
            _require(np.mean(spreads) >= 8, "a batch comes from 8 of 64 stretches")

        return work

    return prepare


def _write_counting(folder: Path, mib: int) -> None:
    with h5py.File(folder / "a.h5", "w") as file:
        rows = file.create_dataset("x", (1024 * mib, 128), "int64")
        for start in range(0, len(rows), 1024):
            rows[start : start + 1024] = np.arange(start, start + 1024)[:, None]


def _shuffle(folder: Path, mib: int, budget: int) -> Work:
    options = {"shuffle": True, "memory_budget": budget, "progress": False}
    return lambda: chunkflow.convert(folder / "a.h5", folder / "a.zarr", **options)


def _write_growing(folder: Path, mib: int, budget: int) -> Work:
    def work() -> None:
        with chunkflow.Writer(folder / "a.zarr", memory_budget=budget) as writer:
            writer.append({"text": ["a"] * 100})
            for _ in range(0, mib, 4):
                writer.append({"text": [os.urandom(MiB // 4).hex() for _ in range(8)]})

    return work


def _write_files(folder: Path, count: int) -> None:
    for number in range(count):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            for name in "abcd":
                file.create_dataset(name, data=np.arange(4000), chunks=(100,), compression="lzf")


def _joined_epoch(folder: Path, count: int, budget: int) -> Work:
    def work() -> None:
        ds = chunkflow.open_dataset(str(folder / "*.h5"), memory_budget=budget)
        rows = sum(len(batch["a"]) for batch in ds.batches(4096, shuffle=True))
        _require(rows == 4000 * count, "every row came")

    return work


def _write_volume(folder: Path, mib: int) -> None:
    noise = np.random.default_rng(0).integers(24, size=(32, 1024, 1024), dtype="u1")
    with h5py.File(folder / "a.h5", "w") as file:
        volume = file.create_dataset("x", (mib, 1024, 1024), "u1", chunks=(32, 32, 32))
        for start in range(0, mib, len(noise)):
            volume[start : start + len(noise)] = noise[: mib - start]


def _write_volumes(folder: Path, count: int) -> None:
    for number in range(count):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            values = np.full((64 + number % 7, 96, 64 + number % 5), number % 256, "u1")
            file.create_dataset("x", data=values, compression="gzip")


def _epoch_of(ds: Dataset, batch_size: int) -> None:
    rows = sum(len(b["at"]) for b in ds.batches(batch_size, shuffle=True, row_index="at"))
    _require(rows == len(ds), "every sample came")


def _jittered(folder: Path, size: int, budget: int) -> Work:
    def work() -> None:
        shared = chunkflow.MemoryBudget(budget)
        volumes = (chunkflow.open_dataset(p, memory_budget=shared) for p in folder.glob("*.h5"))
        _epoch_of(chunkflow.concat([ds.patches((64,) * 3, jitter=True) for ds in volumes]), 8)

    return work


def _write_cells(folder: Path, count: int) -> None:
    fields.module("cells").write_source(folder / "a.h5ad", count)


def _write_cells_by_gene(folder: Path, count: int) -> None:
    import anndata

    _write_cells(folder, count)
    cells = anndata.read_h5ad(folder / "a.h5ad")
    cells.X = cells.X.tocsc()
    cells.write_h5ad(folder / "a.h5ad")


def _cells_epoch(folder: Path, count: int, budget: int) -> Work:
    import_module("scipy.sparse")
    options = {"memory_budget": budget, "decode": True}
    return lambda: _epoch_of(chunkflow.open_dataset(folder / "a.h5ad", **options), 256)


def _convert_cells(folder: Path, count: int, budget: int, *, shuffle: bool = False) -> Work:
    options = {"memory_budget": budget, "decode": True, "shuffle": shuffle, "progress": False}
    return lambda: chunkflow.convert(folder / "a.h5ad", folder / "a.zarr", **options)


def _write_months(folder: Path, count: int) -> None:
    for month in range(count):
        fields.module("weather").write_month(folder / f"{month}.nc", month, (124, 128, 256))


def _weather_epoch(folder: Path, count: int, budget: int) -> Work:
    weather = fields.module("weather")

    def work() -> None:
        options = {"columns": weather.NAMES, "memory_budget": budget, "decode": True}
        _epoch_of(chunkflow.open_dataset(folder / "*.nc", **options).patches(weather.PATCH), 8)

    return work


_SHUFFLE_CELLS = partial(_convert_cells, shuffle=True)
_SCATTERED_ROWS = 2**17
_BY_ROW = _selecting(lambda ds: ds.split([0.9, 0.1]))
_BY_CHUNK = _selecting(lambda ds: ds.split([0.9, 0.1], by="chunk"))
_BY_STEP = _selecting(lambda ds: [ds.subset(slice(first, None, 2)) for first in (0, 1)])

JOBS = [
    Job("`balance` by 1,000 one-hot classes", 100_000, "rows", 32, _write_one_hot, _balance),
    Job("`split` by row", 10**8, "rows", 32, _write_blank, _BY_ROW),
    Job("`split` by chunk", 10**8, "rows", 32, _write_blank, _BY_CHUNK),
    Job("Slices with a step", 10**8, "rows", 32, _write_blank, _BY_STEP),
    Job("128 MiB of random rows, in order", 128, "MiB", 32, _write_noise, _pass_in_order),
    Job("Sequences, 10,000 batches", 2**25, "tokens", 64, _write_tokens, _sequences(1, 10_000)),
    Job(
        "Sequences end to end, an epoch", 2**25, "tokens", 64, _write_tokens, _sequences(128, None)
    ),
    Job("`convert(shuffle=True)`", 200, "MiB", 8, _write_counting, _shuffle),
    Job("A `Writer` whose rows grow", 100, "MiB", 64, lambda *_: None, _write_growing),
    Job("An epoch of joined HDF5 files", 60, "files", 32, _write_files, _joined_epoch),
    Job("Jittered patches of one volume", 256, "MiB", 64, _write_volume, _jittered),
    Job("Jittered patches of many volumes", 100, "files", 64, _write_volumes, _jittered),
    Job("An epoch of sparse cells", 20_000, "cells", 64, _write_cells, _cells_epoch),
    Job("Shuffling cells into a store", 20_000, "cells", 64, _write_cells, _SHUFFLE_CELLS),
    Job(
        "Transposing cells into a store", 20_000, "cells", 64, _write_cells_by_gene, _convert_cells
    ),
    Job("Decoded patches of months", 2, "files", 64, _write_months, _weather_epoch),
]
