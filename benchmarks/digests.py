"""Hashes of all rows, which see their values and their alignment, but not their order."""

import zlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.contenders import WINDOW_NBYTES, open_with_tensorstore, parts_epoch
from benchmarks.workloads import Columns, column_names

Digest = tuple[int, int]
"""The number of rows, and their hash."""


def digest(batches: Iterable[Columns]) -> Digest:
    count = total = 0
    for batch in batches:
        hashes = np.zeros(len(next(iter(batch.values()))), np.uint64)
        for name, values in batch.items():
            words = _words(values)
            hashes += words @ _weights(name, words.shape[1])
        count, total = count + len(hashes), total + int((hashes * (hashes >> np.uint64(7))).sum())
    return count, total % 2**64


def _words(values: np.ndarray) -> np.ndarray:
    if values.dtype.hasobject:  # ragged rows
        return np.fromiter(map(zlib.crc32, values), np.uint64, len(values))[:, None]
    rows = np.ascontiguousarray(values).reshape(len(values), -1)
    width = values.itemsize if rows[0].nbytes % 8 else 8
    return rows.view(f"u{width}").astype(np.uint64, copy=False)


@cache
def _weights(name: str, count: int) -> np.ndarray:
    return np.random.PCG64(zlib.crc32(name.encode())).random_raw(count) | np.uint64(1)


def of_source(source: Path, size: int) -> Digest:
    return digest(parts_epoch(source, source, column_names(source), size))


def of_store(store: Path, source: Path) -> Digest:
    """Read a store without chunkflow."""
    arrays = open_with_tensorstore(store, column_names(source))
    length = next(iter(arrays.values())).shape[0]
    nbytes = sum(array.size * array.dtype.numpy_dtype.itemsize for array in arrays.values())
    # Whole chunks of the widest column, or each would be decoded many times.
    grain = max(arrays.values(), key=lambda array: array.size).chunk_layout.read_chunk.shape[0]
    step = grain * max(1, length * WINDOW_NBYTES // nbytes // grain)
    parts = (slice(start, min(start + step, length)) for start in range(0, length, step))
    return digest({n: array[rows].read().result() for n, array in arrays.items()} for rows in parts)
