"""Shard files: chunks one after another, then an index of where each lies."""

import math
import os
import uuid
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import IO, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from chunkflow.plans.regions import Index, Shape
from chunkflow.storage.arrays import Buffer
from chunkflow.storage.files import read_at, read_bytes
from chunkflow.storage.raw import as_bytes
from chunkflow.storage.zarr.codecs import (
    CHECKSUM,
    CRC32C,
    LITTLE_ENDIAN,
    DamagedChunkError,
    check,
    checksum,
    verified,
)

INDEX_CODECS = [LITTLE_ENDIAN, CRC32C]
ABSENT = 2**64 - 1
"""The offset and size of a chunk that a shard does not hold."""

PARTIAL_SUFFIX = ".partial"

ShardIndex = NDArray[np.uint64]


def index_nbytes(grid: Shape) -> int:
    return 16 * math.prod(grid) + CHECKSUM.size


def read_index(descriptor: int, grid: Shape) -> ShardIndex:
    """Return the offset and size of each chunk, along a last axis."""
    size = index_nbytes(grid)
    start = os.fstat(descriptor).st_size - size
    return parse_index(read_part(descriptor, start, size), grid, start)


def parse_index(stored: Buffer, grid: Shape, start: int = 2**62) -> ShardIndex:
    """`start` is where the index lies in its file, if that is known."""
    if len(stored) != index_nbytes(grid):
        raise DamagedChunkError("it is truncated")
    index = np.frombuffer(verified(stored), "<u8").reshape(-1, 2)
    offsets, sizes = index[(index != ABSENT).any(axis=1)].T
    if np.any((offsets > start) | (sizes > start - offsets) | (sizes == 0)):
        raise DamagedChunkError("its index names bytes that it does not have")
    return index.reshape(*grid, 2)


def chunks_in(file: IO[bytes], grid: Shape) -> Generator[Buffer, None, None]:
    """Yield each chunk of one of our files, having tested its checksum. A scalar has no grid."""
    places = np.array([0, size := file.seek(0, os.SEEK_END)], np.uint64)
    if grid:
        start = file.seek(max(0, size - index_nbytes(grid)))
        places = parse_index(file.read(), grid, start)
    for offset, size in places.reshape(-1, 2).tolist():
        if offset != ABSENT:
            file.seek(offset)
            yield verified(file.read(size))


def read_part(descriptor: int, offset: int, size: int) -> Buffer:
    if offset < 0 or (stored := read_bytes(descriptor, offset, size)) is None:
        raise DamagedChunkError("it is truncated")
    return stored


def read_values(
    descriptor: int, offset: int, size: int, into: memoryview, checksummed: bool
) -> memoryview:
    """Read a chunk that is not compressed straight into place."""
    size -= CHECKSUM.size * checksummed
    if size != len(into):
        raise DamagedChunkError(f"it holds {size:,} bytes instead of {len(into):,}")
    if not read_at(descriptor, offset, into):
        raise DamagedChunkError("it is truncated")
    if checksummed:
        check(into, read_part(descriptor, offset + size, CHECKSUM.size))
    return into


class Writable(Protocol):
    def write(self, data: Buffer, /) -> int: ...


class WholeFile:
    """A file that takes its name only when it is complete.

    With `drafts`, it begins there under a name of its own, so that two machines may write it at
    once and neither can finish once that folder is gone. Only this machine can flush it, and does.
    """

    def __init__(self, path: Path, *, flush: bool = False, drafts: Path | None = None) -> None:
        self._path = path
        self._flush = os.fsync if flush or drafts else _start_writeback
        if drafts:
            self._partial = drafts / (uuid.uuid4().hex + PARTIAL_SUFFIX)
        else:
            self._partial = path.with_name(path.name + PARTIAL_SUFFIX)
        if not drafts or drafts.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        self._stream = self._partial.open("wb")

    def write(self, data: Buffer) -> int:
        return self._stream.write(data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            with suppress(OSError):  # closing writes, and the disk may be full
                self._stream.close()
            self._partial.unlink(missing_ok=True)
            return
        with self._stream:
            self._stream.flush()
            self._flush(self._stream.fileno())
        self._partial.replace(self._path)


def _start_writeback(descriptor: int) -> None:
    """Have the disk work while the next file is encoded, so that the final flush is short."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


class ShardWriter:
    """Passes chunks on as they come, so a shard for a local disk is never in memory."""

    def __init__(self, file: Writable, grid: Shape) -> None:
        self._file = file
        self._index = np.full((*grid, 2), ABSENT, "<u8")
        self.nbytes = 0

    def add(self, index: Index, pieces: list[Buffer]) -> None:
        size = sum(map(self._file.write, pieces))
        self._index[index] = self.nbytes, size
        self.nbytes += size

    def finish(self) -> None:
        table = as_bytes(self._index)
        self.nbytes += self._file.write(table) + self._file.write(checksum(table))
