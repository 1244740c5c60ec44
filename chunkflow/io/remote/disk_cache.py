"""Parts of remote files, kept on a local disk for all the runs on a machine.

An entry is a file with a checksum, which takes its name once whole, so readers need no lock.
Writers take turns, and keep the total size in a file. Like the cache in memory, it keeps what it
has when it is full. Only the sources that nobody has used since a run began give way to that run's.
"""

import hashlib
import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fastcrc import crc32

from chunkflow.base.errors import UsageError
from chunkflow.plans.regions import round_up

_DISK_BLOCK_NBYTES = 4096
_CHECKSUM_NBYTES = 4
_SHARE_FREED_AT_ONCE = 16

_turns: dict[int, threading.Lock] = {}


class DiskCache:
    """A folder of fetched bytes, within a size.

    A source and an entry are each named by a text, which tells its version too.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        # Nothing is ever deleted outside this folder of its own.
        self._folder, self._limit = folder / "chunkflow-cache", limit
        self._began = time.time()
        self._takes_more = True
        try:
            with self._turn():
                pass
        except OSError as error:
            raise UsageError(
                f"Cannot use {folder} as cache_dir: {error.strerror}. Choose another folder."
            ) from error

    def get(self, source: str, names: list[str]) -> list[bytes | None]:
        shelf = self._folder / _hashed(source)
        with suppress(OSError):
            os.utime(shelf)
        return [_read(shelf / _hashed(name)) for name in names]

    def put(self, source: str, entries: Mapping[str, bytes]) -> None:
        if not self._takes_more or not entries:
            return
        shelf = self._folder / _hashed(source)
        try:
            with self._turn() as record:
                noted = record.read()
                self._add(
                    shelf, entries, int(noted) if noted.isdigit() else self._measure(), record
                )
        except OSError as error:
            self._takes_more = False
            logging.getLogger("chunkflow").warning("Cannot add to %s: %s.", self._folder, error)

    def _add(self, shelf: Path, entries: Mapping[str, bytes], used: int, record: IO[bytes]) -> None:
        shelf.mkdir(exist_ok=True)
        for name, content in entries.items():
            path, nbytes = shelf / _hashed(name), _on_disk(len(content) + _CHECKSUM_NBYTES)
            if _read(path) is not None or nbytes > self._limit:
                continue
            if used + nbytes > self._limit:
                used = self._make_room(shelf, nbytes)
                self._takes_more = used + nbytes <= self._limit
            used += nbytes * self._takes_more
            record.truncate(0)  # noted first, so that a kill leaves the total too high, not low
            record.write(str(used).encode())
            if not self._takes_more:
                return
            (draft := shelf / uuid.uuid4().hex).write_bytes(content + _checksum(content))
            draft.replace(path)

    def _make_room(self, own: Path, nbytes: int) -> int:
        """Drop entries of the sources that have lain unused longest, and return the new total."""
        used = self._measure()
        wanted = self._limit - max(nbytes, self._limit // _SHARE_FREED_AT_ONCE)
        shelves = sorted((s.stat().st_mtime, s) for s in self._folder.iterdir() if s.is_dir())
        for last_used, shelf in shelves:
            if shelf == own or last_used >= self._began or used <= wanted:
                continue
            for entry in shelf.iterdir():
                used -= _on_disk(entry.stat().st_size)
                entry.unlink()
                if used <= wanted:
                    os.utime(shelf, (last_used, last_used))
                    break
            else:
                shelf.rmdir()
        return used

    def _measure(self) -> int:
        return sum(_on_disk(entry.stat().st_size) for entry in self._folder.glob("*/*"))

    @contextmanager
    def _turn(self) -> Iterator[IO[bytes]]:
        """Keep other writers out, and yield the file that has the total."""
        self._folder.mkdir(parents=True, exist_ok=True)
        own_turn = _turns.setdefault(os.getpid(), threading.Lock())
        with own_turn, (self._folder / "size").open("a+b", buffering=0) as record:
            record.seek(0)
            if sys.platform == "win32":
                yield record
                return
            import fcntl

            with suppress(OSError):  # without locks, runs may miss what others add to the total
                fcntl.flock(record, fcntl.LOCK_EX)
            try:
                yield record
            finally:  # closing would not free it, if another thread has forked meanwhile
                with suppress(OSError):
                    fcntl.flock(record, fcntl.LOCK_UN)


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[:-_CHECKSUM_NBYTES]
    return content if _checksum(content) == stored[-_CHECKSUM_NBYTES:] else None


def _checksum(content: bytes) -> bytes:
    return crc32.iso_hdlc(content).to_bytes(_CHECKSUM_NBYTES, "little")


def _hashed(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]


def _on_disk(nbytes: int) -> int:
    return round_up(nbytes, _DISK_BLOCK_NBYTES)
