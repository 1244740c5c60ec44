"""Shard files: chunks one after another, a stamp, then an index of where each chunk lies."""

import math
import os
import uuid
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from chunkflow.io.files import read_at, read_bytes
from chunkflow.model.arrays import Buffer
from chunkflow.plans.regions import Index, Shape
from chunkflow.store.spec.attributes import RECORD
from chunkflow.store.spec.codecs import (
    CHECKSUM,
    CRC32C,
    LITTLE_ENDIAN,
    DamagedChunkError,
    check,
    checksum,
    verified,
)
from chunkflow.store.spec.stamps import STAMP_NBYTES, Stamp, StampCheck

INDEX_CODECS = [LITTLE_ENDIAN, CRC32C]
ABSENT = 2**64 - 1
"""The offset and size of a chunk that a shard does not hold."""

PARTIAL_SUFFIX = ".partial"

Places = NDArray[np.void]
"""The `offset`, `size` and, if a stamp tells it, `checksum` of each chunk of a file."""


class ShardTail(NamedTuple):
    """What follows the chunks of a shard."""

    places: Places
    stamp: Stamp | None


def index_nbytes(grid: Shape) -> int:
    return 16 * math.prod(grid) + CHECKSUM.size


def tail_nbytes(grid: Shape, is_stamped: bool) -> int:
    return index_nbytes(grid) + is_stamped * (STAMP_NBYTES + CHECKSUM.size * (math.prod(grid) + 1))


def read_tail(descriptor: int, grid: Shape, is_stamped: bool) -> ShardTail:
    size = tail_nbytes(grid, is_stamped)
    start = os.fstat(descriptor).st_size - size
    return parse_tail(read_part(descriptor, start, size), grid, is_stamped, start)


def parse_tail(stored: Buffer, grid: Shape, is_stamped: bool, start: int = 2**62) -> ShardTail:
    """`start` is where the tail lies in its file, if that is known."""
    if len(stored) != tail_nbytes(grid, is_stamped):
        raise DamagedChunkError("it is truncated")
    stored, index_start = memoryview(stored), len(stored) - index_nbytes(grid)
    offsets, sizes = np.frombuffer(verified(stored[index_start:]), "<u8").reshape(-1, 2).T
    stamp, checksums = _parse_stamp(stored[:index_start]) if is_stamped else (None, 0)
    is_held = (offsets != ABSENT) | (sizes != ABSENT)
    if np.any(is_held & ((offsets > start) | (sizes > start - offsets) | (sizes == 0))):
        raise DamagedChunkError("its index names bytes that it does not have")
    places = _no_places(len(sizes), int((sizes := sizes * is_held).max()))
    places["offset"], places["size"], places["checksum"] = offsets, sizes, checksums
    return ShardTail(places.reshape(grid), stamp)


def _parse_stamp(stored: memoryview) -> tuple[Stamp, NDArray[np.uint32]]:
    try:
        content = verified(stored)
    except DamagedChunkError:
        raise DamagedChunkError(
            "it has lost its stamp, or another program wrote it (to read it all the same, delete "
            f"{RECORD} from the store's own attributes)"
        ) from None
    return Stamp.unpack(content[:STAMP_NBYTES]), np.frombuffer(content[STAMP_NBYTES:], "<u4")


def one_chunk(size: int, expected: int | None) -> Places:
    """A file that is one chunk is as a shard with only that in it."""
    places = _no_places(1, size).reshape(())
    places["size"], places["checksum"] = size, expected or 0
    return places


def _no_places(count: int, largest: int) -> Places:
    """They take no more memory than the index does in the file."""
    size = "u4" if largest < 2**32 else "u8"
    return np.zeros(count, [("offset", "u8"), ("size", size), ("checksum", "u4")])


def checksum_in(stored: Buffer) -> int:
    """Return the checksum that ends a chunk."""
    return int.from_bytes(stored[-CHECKSUM.size :], "little")


def require_listed(stored: Buffer, expected: int | None) -> None:
    """Refuse a chunk, sound as it may be, that is not the one that its stamp or record lists."""
    if expected is not None and checksum_in(stored) != expected:
        raise DamagedChunkError("it holds another chunk than was written there")


def chunks_in(
    file: IO[bytes], grid: Shape, check: StampCheck | None
) -> Generator[Buffer, None, None]:
    """Yield each chunk of one of our files, having tested it. A scalar has no grid."""
    places = one_chunk(size := file.seek(0, os.SEEK_END), None)
    if grid:
        start = file.seek(max(0, size - tail_nbytes(grid, bool(check))))
        places = checked_tail(file.read(), grid, check, start)
    for offset, size, expected in places.reshape(-1).tolist():
        if offset != ABSENT:
            file.seek(offset)
            chunk = verified(stored := file.read(size))
            require_listed(stored, expected if check else None)
            yield chunk


def checked_tail(
    stored: Buffer, grid: Shape, check: StampCheck | None, start: int = 2**62
) -> Places:
    places, stamp = parse_tail(stored, grid, bool(check), start)
    if check and stamp:
        check(stamp)
    return places


def read_part(descriptor: int, offset: int, size: int) -> Buffer:
    if offset < 0 or (stored := read_bytes(descriptor, offset, size)) is None:
        raise DamagedChunkError("it is truncated")
    return stored


def read_values(
    descriptor: int,
    offset: int,
    size: int,
    into: memoryview,
    checksummed: bool,
    expected: int | None,
) -> memoryview:
    """Read a chunk that is not compressed straight into place."""
    size -= CHECKSUM.size * checksummed
    if size != len(into):
        raise DamagedChunkError(f"it holds {size:,} bytes instead of {len(into):,}")
    if not read_at(descriptor, offset, into):
        raise DamagedChunkError("it is truncated")
    if checksummed:
        check(into, ending := read_part(descriptor, offset + size, CHECKSUM.size))
        require_listed(ending, expected)
    return into


class Writable(Protocol):
    """Where a shard's bytes go, such as a file or an upload."""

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
        self._checksums = np.zeros(grid, "<u4")
        self.nbytes = 0

    def add(self, index: Index, pieces: list[Buffer]) -> None:
        size = sum(map(self._file.write, pieces))
        self._index[index] = self.nbytes, size
        self._checksums[index] = checksum_in(pieces[-1])
        self.nbytes += size

    def finish(self, stamp: Stamp | None) -> None:
        stamped = [stamp.pack() + self._checksums.tobytes()] if stamp else []
        for part in (*stamped, self._index.tobytes()):
            self.nbytes += self._file.write(part) + self._file.write(checksum(part))
