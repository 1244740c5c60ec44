"""Dask both ways: reductions over views, boxes, and writing what Dask has computed."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask.array
import h5py
import numpy as np
import xarray
import zarr

import chunkflow
import chunkflow.dataset.opening  # imported here, so that no trial is timed importing
import chunkflow.dataset.xarray_files
import chunkflow.store.read.source
import chunkflow.writing.adding
import chunkflow.writing.convert
from benchmarks.contenders import BUDGET
from benchmarks.trial import Trial, measure

BOXES, SIDE = 100, 64
_ROOMY = "3GiB"


def widest(store: Path) -> str:
    ds = chunkflow.open_dataset(store)
    return max(ds.columns, key=lambda name: ds[name].nbytes)


def _by_shard(store: Path, name: str) -> dask.array.Array:
    array = zarr.open_array(store, path=name, mode="r")
    return dask.array.from_zarr(array, chunks=array.shards)


VIEWS: dict[str, Callable[[Path, str], dask.array.Array]] = {
    "chunkflow": lambda store, name: chunkflow.open_dataset(store, None, name, BUDGET)[name],
    "`from_zarr`": lambda store, name: dask.array.from_zarr(store, name),
    "`from_zarr`, a block for each shard": _by_shard,
}


def time_reduction(contender: str, store: Path, name: str, expected: object) -> Trial:
    def work() -> None:
        np.testing.assert_equal(VIEWS[contender](store, name).max().compute(), expected)

    VIEWS[contender](store, name)[:1].compute()
    return measure(work)


def second_reduction(store: Path, name: str) -> tuple[float, float, int]:
    """Return the seconds of two runs over data that fits, and the bytes that the second reads."""
    ds = chunkflow.open_dataset(store, columns=name, memory_budget=_ROOMY)
    first, before = measure(ds[name].max().compute), ds.stats.bytes_read
    return first.seconds, measure(ds[name].max().compute).seconds, ds.stats.bytes_read - before


WRITERS: dict[str, Callable[[Any, Path], object]] = {
    "chunkflow": lambda lazy, target: chunkflow.convert({"new": lazy}, target, progress=False),
    "`add_columns`": lambda lazy, target: chunkflow.add_columns(target, {"new": lazy}),
    "`to_zarr`": lambda lazy, target: lazy.to_zarr(target, component="new"),
    "`to_zarr`, and then the disk": lambda lazy, target: (
        lazy.to_zarr(target, component="new"),
        os.sync(),
    ),
}


def time_write(contender: str, store: Path, name: str, target: Path) -> Trial:
    """The values are in memory, so that only writing is timed."""
    view = chunkflow.open_dataset(store, columns=name)[name]
    values = view.compute()
    lazy = dask.array.from_array(values, view.chunks, name=False)
    shutil.rmtree(target, ignore_errors=True)
    if contender == "`add_columns`":
        chunkflow.convert({"id": np.arange(len(values))}, target)
    os.sync()
    trial = measure(lambda: WRITERS[contender](lazy, target))
    rows = slice(len(values) // 2, len(values) // 2 + 100)
    np.testing.assert_array_equal(zarr.open_array(target, path="new")[rows], values[rows])
    shutil.rmtree(target)
    return trial


def _by_xarray(**options: Any) -> Callable[[Path], Callable[[Any], Any]]:
    def opened(folder: Path) -> Callable[[Any], Any]:
        raw = xarray.open_dataset(folder / "0.zarr", **options)["raw"]
        return lambda box: raw[box].values

    return opened


def _by_dask(folder: Path) -> Callable[[Any], Any]:
    raw = chunkflow.open_dataset(folder / "0.zarr", memory_budget=BUDGET)["raw"]
    return lambda box: raw[box].compute()


BOX_READERS = {
    "chunkflow": _by_xarray(engine="chunkflow", memory_budget=BUDGET),
    "`ds[name][box].compute()`": _by_dask,
    "`open_zarr`": _by_xarray(engine="zarr", chunks={}),
    "`open_zarr(chunks=None)`": _by_xarray(engine="zarr"),
    "h5py, from the source": lambda folder: h5py.File(folder / "0.h5")["raw"].__getitem__,
}


def time_boxes(contender: str, folder: Path) -> Trial:
    with h5py.File(folder / "0.h5") as file:
        corners = np.random.default_rng(0).integers(
            np.subtract(file["raw"].shape, SIDE), size=(BOXES + 1, 3)
        )
        first, *boxes = (tuple(slice(n, n + SIDE) for n in own) for own in corners.tolist())
        read = BOX_READERS[contender](folder)
        np.testing.assert_array_equal(read(first), file["raw"][first])
    return measure(lambda: [read(box).shape for box in boxes])


def time_slices(contender: str, store: Path, source: Path, name: str) -> Trial:
    """Read ten rows at each of some places."""
    ds = chunkflow.open_dataset(store, columns=name, memory_budget=BUDGET)
    lazy, stored = ds[name], h5py.File(source)[name]
    read = {
        "chunkflow": lambda rows: lazy[rows].compute(),
        "`take`": lambda rows: ds.take(rows)[name],
        "h5py, from the source": stored.__getitem__,
    }[contender]
    np.testing.assert_array_equal(read(slice(1000, 1010)), stored[1000:1010])
    starts = np.random.default_rng(0).integers(len(ds) - 10, size=BOXES).tolist()
    return measure(lambda: [read(slice(start, start + 10)).shape for start in starts])


def time_appends(folder: Path, shards: int) -> Trial:
    """Append a file of 8 MiB to a store that has so many shards."""
    target, rows = folder / "growing.zarr", np.random.default_rng(0).random((1024, 1024))
    chunkflow.convert(
        {"x": dask.array.zeros((shards * 64, 1024))},
        target,
        overwrite=True,
        chunks=16,
        shards=64,
        progress=False,
    )
    for name in ("first", "second"):
        with h5py.File(source := folder / f"{name}.h5", "w") as file:
            file["x"] = rows
        trial = measure(lambda source=source: chunkflow.convert(source, target, append=True))
        source.unlink()
    shutil.rmtree(target)
    return trial
