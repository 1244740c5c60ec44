"""Source files, read by position from any thread."""

import os
import threading
import weakref
from pathlib import Path
from typing import Any, Protocol

from chunkflow.errors import SourceError


class ByteSource(Protocol):
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer, or raise."""


def local_path(location: object) -> Path:
    """Return the absolute path that a user means."""
    if not isinstance(location, str | os.PathLike):
        raise SourceError(f"Expected the path of a file or store, not a {type(location).__name__}.")
    if isinstance(location, str) and "://" in location:
        raise SourceError("chunkflow reads and writes local paths, not URLs. Copy the data here.")
    if not str(location) or "\0" in str(location):
        raise SourceError(f"{location!r} is not a path. Name a file or store.")
    path = Path(location)
    return (path if os.path.lexists(path) else Path(os.path.expanduser(path))).resolve()  # noqa: PTH111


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
    """A file that must stay as it was when opened. A pickled copy opens it again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._identity = identity(path.stat())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_descriptor": None}

    @property
    def size(self) -> int:
        return self._identity[0]

    def check_unchanged(self) -> None:
        if identity(os.fstat(self._open())) != self._identity:
            raise SourceError(f"{self.path} has changed since it was opened. Open it again.")

    def read(self, offset: int, size: int) -> bytes | bytearray | memoryview:
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return buffer

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not read_at(self._open(), offset, buffer):
            raise SourceError(
                f"{self.path} is truncated: it ends before byte {offset + len(buffer):,}. "
                "Copy or download it again."
            )

    def _open(self) -> int:
        if self._descriptor is None:
            try:
                descriptor = open_for_reading(self.path)
            except OSError as error:
                raise SourceError(f"Cannot open {self.path}: {error.strerror}.") from error
            weakref.finalize(self, os.close, descriptor)
            self._descriptor = descriptor
        return self._descriptor


def identity(status: os.stat_result) -> tuple[int, int]:
    """Return what changes when a file is written."""
    return status.st_size, status.st_mtime_ns
