"""The least time for an epoch: every chunk read and decoded, and every row gathered, once."""

import os
import time
from pathlib import Path

import numpy as np
import zarr
from fastcrc import crc32
from numcodecs import blosc

from benchmarks.contenders import WINDOW_NBYTES
from benchmarks.trial import Trial
from benchmarks.workloads import column_names
from chunkflow.base.workers import core_count
from chunkflow.store.spec import shards


def time_limit(store: Path, source: Path, size: int) -> Trial:
    """Time bare loops over reused buffers on one core, and divide by the cores."""
    arrays = {name: zarr.open_array(store, path=name, mode="r") for name in column_names(source)}
    length = next(iter(arrays.values())).shape[0]
    window_rows = length * WINDOW_NBYTES // sum(array.nbytes for array in arrays.values())
    seconds = sum(
        _decoding(store / name, array) + _gathering(array, window_rows, size)
        for name, array in arrays.items()
    )
    return Trial(seconds / core_count(), 0)


def _decoding(folder: Path, array: zarr.Array) -> float:
    out = np.ones(array.chunks, array.dtype)
    stored, seconds = memoryview(bytearray(2 * out.nbytes + 64)), 0.0
    is_compressed = any(isinstance(codec, zarr.codecs.BloscCodec) for codec in array.compressors)
    for path in folder.rglob("*"):
        if path.is_file() and path.name != "zarr.json":
            with path.open("rb") as file:
                grid = (array.shards[0] // array.chunks[0],)
                index = shards.read_tail(file.fileno(), grid, is_stamped=True).places
                places = index[index["offset"] != shards.ABSENT].tolist()
                started = time.perf_counter()
                for offset, size, _ in places:
                    os.preadv(file.fileno(), [chunk := stored[:size]], offset)
                    crc32.iscsi(chunk)
                    if is_compressed:
                        blosc.decompress(chunk[:-4], out)
                seconds += time.perf_counter() - started
    return seconds


def _gathering(array: zarr.Array, window_rows: int, size: int) -> float:
    window, out = (np.ones((rows, *array.shape[1:]), array.dtype) for rows in (window_rows, size))
    order = np.resize(np.random.default_rng(0).permutation(window_rows), array.shape[0])
    started = time.perf_counter()
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        window.take(rows, 0, out[: len(rows)], "clip")
    return time.perf_counter() - started
