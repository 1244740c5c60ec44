"""A remote file as a source, read by position."""

import io
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import IO, Any

from chunkflow.base.sizes import KiB
from chunkflow.io.files import ByteRange, ByteSource, SourceFile
from chunkflow.io.paths import AnyPath
from chunkflow.io.remote.loops import LockHolder, run
from chunkflow.io.remote.paths import RemotePath
from chunkflow.io.remote.spans import Snapshot, Span, fetch_spans, read_spans

# Libraries read metadata a few bytes at a time.
_BLOCK_NBYTES, _BLOCKS_KEPT = 256 * KiB, 32

_lock_holder = LockHolder()


class RemoteFile(SourceFile):
    """A source with a service. Each read makes sure that it has the version that was opened."""

    path: RemotePath

    def __init__(self, path: RemotePath) -> None:
        self.path, self._descriptor = path, None
        self._size, version = run(path.status())
        self._snapshot = Snapshot(path, version)

    @property
    def size(self) -> int:
        return self._size

    def check_unchanged(self) -> None:
        """Each read makes sure of that."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read_many([(offset, len(buffer))])[0]

    def read_many(self, places: Sequence[ByteRange]) -> list[bytes]:
        source = self._snapshot.identity if self._snapshot.version else None
        return read_spans([self._span(*place) for place in places], source)

    def prefetched(self, places: Iterable[ByteRange]) -> ByteSource:
        ordered = sorted(places)
        return _Parts([offset for offset, _ in ordered], self.read_many(ordered))

    def stream(self) -> IO[bytes]:
        return io.BufferedReader(_Stream(self))

    def read_for_library(self, offset: int, size: int) -> bytes:
        spans = [self._span(offset, size)]
        return _lock_holder.run(lambda: fetch_spans(spans))[0]

    def _span(self, offset: int, size: int) -> Span:
        if offset + size > self.size:
            raise self._truncated(offset + size)
        return Span(self._snapshot, offset, size)


class _Parts:
    """Ranges of a file that have been fetched, by their offsets in it."""

    def __init__(self, offsets: list[int], parts: list[bytes]) -> None:
        self._offsets, self._parts = offsets, parts

    def read_into(self, offset: int, buffer: memoryview) -> None:
        number = bisect_right(self._offsets, offset) - 1
        start = offset - self._offsets[number]
        buffer[:] = memoryview(self._parts[number])[start : start + len(buffer)]


@lru_cache(_BLOCKS_KEPT)
def _block(file: RemoteFile, start: int) -> bytes:
    return file.read_for_library(start, min(_BLOCK_NBYTES, file.size - start))


class _Stream(io.RawIOBase):
    """A file object for a library, whose small reads are served from cached blocks."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._file.size - self._position)
        if wanted <= 0:
            return 0
        if wanted >= _BLOCK_NBYTES:
            part = self._file.read_for_library(self._position, wanted)
        else:
            offset = self._position % _BLOCK_NBYTES
            part = _block(self._file, self._position - offset)[offset : offset + wanted]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


def open_file(path: AnyPath) -> SourceFile:
    return RemoteFile(path) if isinstance(path, RemotePath) else SourceFile(path)
