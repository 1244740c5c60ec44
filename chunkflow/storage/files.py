"""Source files, read by position from any thread."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

from chunkflow.errors import DamageError, SourceError
from chunkflow.plans.requests import merge_spans
from chunkflow.storage.remote.paths import AnyPath, RemotePath

# A dataset may join more files than a process can have open.
_MOST_OPEN_FILES = 64


Place = tuple[int, int]
"""The offset and size of a part of a file."""


class ByteSource(Protocol):
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer, or raise."""


def folder_nbytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


_seek_lock = threading.Lock()


def read_at(descriptor: int, offset: int, buffer: memoryview) -> bool:
    """Fill the buffer from a position of an open file. Return False if the file ends first."""
    while buffer:
        if hasattr(os, "preadv"):
            count = os.preadv(descriptor, [buffer], offset)
        else:
            with _seek_lock, open(descriptor, "rb", buffering=0, closefd=False) as stream:
                stream.seek(offset)
                count = stream.readinto(buffer)
        if not count:
            return False
        buffer, offset = buffer[count:], offset + count
    return True


def read_bytes(descriptor: int, offset: int, size: int) -> bytes | bytearray | None:
    """Return part of an open file, or None if the file ends first."""
    if hasattr(os, "pread") and len(data := os.pread(descriptor, size, offset)) == size:
        return data
    buffer = bytearray(size)
    return buffer if read_at(descriptor, offset, memoryview(buffer)) else None


def open_for_reading(path: str | Path, folder: int | None = None) -> int:
    return os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0), dir_fd=folder)


class SourceFile:
    """A file that must stay as it was when first opened. It is opened again as needed."""

    def __init__(self, path: Path) -> None:
        self.path: AnyPath = path
        self._name = str(path)
        self._descriptor: _Descriptor | None = None
        self._identity = identity(path.stat())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_descriptor": None}

    @property
    def size(self) -> int:
        return self._identity[0]

    def check_unchanged(self) -> None:
        descriptor = self._open()
        if identity(os.fstat(descriptor.number)) != self._identity:
            raise SourceError(f"{self.path} has changed since it was opened. Open it again.")

    def read(self, offset: int, size: int) -> bytes | bytearray | memoryview:
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return buffer

    def read_into(self, offset: int, buffer: memoryview) -> None:
        descriptor = self._open()
        try:
            if read_at(descriptor.number, offset, buffer):
                return
        except OSError as error:
            raise SourceError(f"Cannot read {self.path}: {error.strerror}.") from error
        self.check_unchanged()
        raise self._truncated(offset + len(buffer))

    def read_many(self, places: Sequence[Place]) -> Sequence[bytes | bytearray | memoryview]:
        parts: list[bytes | bytearray | memoryview] = [b""] * len(places)
        for start, stop, numbers in merge_spans(places):
            content = self.read(start, stop - start)
            for number in numbers:  # each is a copy, so that keeping one does not keep all
                offset, size = places[number]
                parts[number] = (
                    content[offset - start : offset - start + size] if numbers[1:] else content
                )
        return parts

    def prefetched(self, places: Iterable[Place]) -> ByteSource:
        """Return what has these parts ready, for a file that is slow to answer."""
        return self

    def stream(self) -> IO[bytes]:
        """Open the file for another library."""
        return Path(self._name).open("rb")

    def _truncated(self, needed: int) -> DamageError:
        return DamageError(
            f"{self.path} is truncated: it ends before byte {needed:,}. Copy or download it again."
        )

    def release(self) -> None:
        """Close the file, once the reads that are under way have ended."""
        self._descriptor = None

    def _open(self) -> "_Descriptor":
        if (descriptor := self._descriptor) is None:
            try:
                descriptor = self._descriptor = _Descriptor(open_for_reading(self._name))
            except OSError as error:
                raise SourceError(f"Cannot open {self.path}: {error.strerror}.") from error
            _open_files.append(weakref.ref(self))
            if len(_open_files) > _MOST_OPEN_FILES and (oldest := _open_files.popleft()()):
                oldest.release()
        return descriptor


class _Descriptor:
    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number)


_open_files: deque[weakref.ref[SourceFile]] = deque()


def identity(status: os.stat_result) -> tuple[int, int]:
    """Return what changes when a file is written."""
    return status.st_size, status.st_mtime_ns


def fingerprint(path: AnyPath) -> object:
    """Return what any write to a file or folder changes, even one that puts its date back."""
    if isinstance(path, RemotePath):
        return path.fingerprint()
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    try:
        return [(*identity(status), status.st_ctime_ns) for status in map(Path.stat, files)]
    except OSError as error:
        raise SourceError(f"Cannot read {error.filename}: {error.strerror}.") from error
