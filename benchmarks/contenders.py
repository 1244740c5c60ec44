"""The loaders and converters that are compared, each with the same memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import dask.array
import h5py
import numpy as np
import tensorstore

import chunkflow
from benchmarks.workloads import Columns, column_names

BUDGET = 256 * 2**20
_WINDOW_NBYTES = 64 * 2**20
_PARTS = 8


def open_with_tensorstore(store: Path, names: list[str]) -> dict[str, tensorstore.TensorStore]:
    def spec(name: str) -> dict:
        return {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(store / name)}}

    opening = {name: tensorstore.open(spec(name), recheck_cached=False) for name in names}
    return {name: future.result() for name, future in opening.items()}


def chunkflow_epoch(store: Path, source: Path, names: list[str], size: int) -> Iterator[Columns]:
    yield from chunkflow.open_dataset(store, memory_budget=BUDGET).batches(size, shuffle=True)


def tensorstore_epoch(store: Path, source: Path, names: list[str], size: int) -> Iterator[Columns]:
    yield from tensorstore_windows(open_with_tensorstore(store, names), size)


def tensorstore_windows(arrays: dict[str, tensorstore.TensorStore], size: int) -> Iterator[Columns]:
    """One concatenated read for each window of shuffled chunks, with the next one in flight."""
    names = list(arrays)
    length = arrays[names[0]].shape[0]
    chunk_rows = min(array.chunk_layout.read_chunk.shape[0] for array in arrays.values())
    row_nbytes = sum(a.size // length * a.dtype.numpy_dtype.itemsize for a in arrays.values())
    random = np.random.default_rng(0)
    starts = random.permutation(np.arange(0, length, chunk_rows))
    windows = np.array_split(starts, -(-length * row_nbytes // _WINDOW_NBYTES))

    def begin(window: np.ndarray) -> dict[str, tensorstore.Future]:
        pieces = [slice(start, min(start + chunk_rows, length)) for start in sorted(window)]
        return {
            name: tensorstore.concat([array[piece] for piece in pieces], axis=0).read()
            for name, array in arrays.items()
        }

    reading = begin(windows[0])
    for following in [*windows[1:], None]:
        window = {name: future.result() for name, future in reading.items()}
        reading = {} if following is None else begin(following)
        order = random.permutation(len(window[names[0]]))
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            yield {name: values.take(rows, axis=0) for name, values in window.items()}


def parts_epoch(store: Path, source: Path, names: list[str], size: int) -> Iterator[Columns]:
    """What people write by hand: read the HDF5 file in parts and slice those, with no shuffle."""
    with h5py.File(source) as file:
        length = len(file[names[0]])
        for number in range(_PARTS):
            rows = slice(number * length // _PARTS, (number + 1) * length // _PARTS)
            part = {name: file[name][rows] for name in names}
            for start in range(0, rows.stop - rows.start, size):
                yield {name: values[start : start + size] for name, values in part.items()}


def chunkflow_convert(source: Path, target: Path, **options: bool) -> None:
    chunkflow.convert(source, target, memory_budget=BUDGET, progress=False, **options)


def dask_convert(source: Path, target: Path) -> None:
    with h5py.File(source) as file:
        for name in column_names(source):
            dask.array.from_array(file[name]).to_zarr(str(target), component=name)


LOADERS = {"chunkflow": chunkflow_epoch, "tensorstore": tensorstore_epoch, "parts": parts_epoch}
CONVERTERS = {
    "chunkflow": chunkflow_convert,
    "dask": dask_convert,
    "packed": partial(chunkflow_convert, pack=True),
    "shuffled": partial(chunkflow_convert, shuffle=True),
}
