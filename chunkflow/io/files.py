"""Source files, read by position from any thread."""

import os
import platform
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from chunkflow import kernel
from chunkflow.base.errors import DamageError, SourceError
from chunkflow.base.sizes import KiB
from chunkflow.io.paths import AnyPath
from chunkflow.plans.permutation import Integers
from chunkflow.plans.requests import merge_spans

# A dataset may join more files than a process can have open.
_MOST_OPEN_FILES = 64
_SAMPLES, _SAMPLE_NBYTES = 8, 8 * KiB


ByteRange = tuple[int, int]
"""The offset and size of a part of a file."""


class ByteSource(Protocol):
    """Bytes that can be read by position: a file, or parts of one that were fetched early."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer, or raise."""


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


class Version(NamedTuple):
    """What tells a file from another that takes its place, and from itself once rewritten."""

    size: int
    modified: int
    touched: int
    """When it was last written, whatever its date says; or renamed, or given other rights."""
    inode: int
    machine: str
    sample: int
    """A checksum of some parts of it."""

    @classmethod
    def of(cls, descriptor: int) -> "Version":
        status, sample = os.fstat(descriptor), 0
        size = min(_SAMPLE_NBYTES, status.st_size)
        offsets = {(status.st_size - size) * n // (_SAMPLES - 1) for n in range(_SAMPLES)}
        for offset in sorted(offsets):
            sample = zlib.crc32(read_bytes(descriptor, offset, size) or b"", sample)
        return cls(*identity(status), status.st_ctime_ns, status.st_ino, platform.node(), sample)

    def is_untouched(self, status: os.stat_result) -> bool:
        found = (*identity(status), status.st_ctime_ns, status.st_ino)
        return found == (self.size, self.modified, self.touched, self.inode)

    def has_the_content_of(self, other: "Version") -> bool:
        """Another machine may well have a copy of its own."""
        is_replaced = (
            self.machine == other.machine
            and self.inode != other.inode
            and self.touched != other.touched  # some mounts number a file anew
        )
        facts = attrgetter("size", "modified", "sample")
        return not is_replaced and facts(self) == facts(other)


class SourceFile:
    """A file that must stay as it was when first opened. It is opened again as needed."""

    def __init__(self, path: Path) -> None:
        self.path: AnyPath = path
        self._name = str(path)
        self._descriptor: Descriptor | None = None
        descriptor = Descriptor(open_for_reading(path))
        self._version = self._last_seen = Version.of(descriptor.number)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_descriptor": None}

    @property
    def size(self) -> int:
        return self._version.size

    def check_unchanged(self) -> None:
        """Call this after a read. A file that is held open may be replaced, but not written."""
        descriptor = self.descriptor()
        self._require_version(descriptor.number)

    def check_in_place(self) -> None:
        """Call this after a library has opened the file by its name."""
        self._open_by_name()

    def _require_version(self, descriptor: int) -> None:
        if self._last_seen.is_untouched(os.fstat(descriptor)):
            return
        if not (found := Version.of(descriptor)).has_the_content_of(self._version):
            self.release()
            raise SourceError(f"{self.path} has changed since it was opened. Open it again.")
        self._last_seen = found
        if found.machine != self._version.machine:
            self._version = found

    def read(self, offset: int, size: int) -> bytes | bytearray | memoryview:
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return buffer

    def read_into(self, offset: int, buffer: memoryview) -> None:
        descriptor = self.descriptor()
        try:
            if read_at(descriptor.number, offset, buffer):
                return
        except OSError as error:
            raise SourceError(f"Cannot read {self.path}: {error.strerror}.") from error
        self.check_unchanged()
        raise self._truncated(offset + len(buffer))

    def read_spans(self, spans: Integers, buffer: memoryview) -> None:
        """Fill the buffer with one range after another. A negative offset skips its part."""
        descriptor = self.descriptor()
        done = kernel.read_spans(descriptor.number, spans, buffer)
        if done < len(spans):  # these go on after a short read, or say what is wrong
            start = int(spans[:done, 1].sum())
            for offset, size in spans[done:].tolist():
                if offset >= 0:
                    self.read_into(offset, buffer[start : start + size])
                start += size

    def read_many(self, places: Sequence[ByteRange]) -> Sequence[bytes | bytearray | memoryview]:
        parts: list[bytes | bytearray | memoryview] = [b""] * len(places)
        for start, stop, numbers in merge_spans(places):
            content = self.read(start, stop - start)
            for number in numbers:  # each is a copy, so that keeping one does not keep all
                offset, size = places[number]
                parts[number] = (
                    content[offset - start : offset - start + size] if numbers[1:] else content
                )
        return parts

    def prefetched(self, places: Iterable[ByteRange]) -> ByteSource:
        """Return what has these parts ready, for a file that is slow to answer."""
        return self

    def stream(self) -> IO[bytes]:
        """Open the file for another library."""
        with ExitStack() as on_failure:
            stream = on_failure.enter_context(Path(self._name).open("rb"))
            self._require_version(stream.fileno())
            on_failure.pop_all()
        return stream

    def _truncated(self, needed: int) -> DamageError:
        return DamageError(
            f"{self.path} is truncated: it ends before byte {needed:,}. Copy or download it again."
        )

    def release(self) -> None:
        """Close the file, once the reads that are under way have ended."""
        self._descriptor = None

    def descriptor(self) -> "Descriptor":
        """Its number is good for as long as the result is held."""
        if (descriptor := self._descriptor) is None:
            descriptor = self._descriptor = self._open_by_name()
            _open_files.append(weakref.ref(self))
            if len(_open_files) > _MOST_OPEN_FILES and (oldest := _open_files.popleft()()):
                oldest.release()
        return descriptor

    def _open_by_name(self) -> "Descriptor":
        try:
            descriptor = Descriptor(open_for_reading(self._name))
        except OSError as error:
            raise SourceError(f"Cannot open {self.path}: {error.strerror}.") from error
        self._require_version(descriptor.number)
        return descriptor


class Descriptor:
    """An open file or folder, which is closed when the last reader lets go of it."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number)


_open_files: deque[weakref.ref[SourceFile]] = deque()


def identity(status: os.stat_result) -> tuple[int, int]:
    """Return what changes when a file is written."""
    return status.st_size, status.st_mtime_ns
