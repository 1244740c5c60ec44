"""A file that stands for the right to write, on whichever machine the writer runs.

Network file systems share locks only on files that are open for writing, and some have none at
all. There the holder shows that it lives by changing the file, which needs no common clock.
"""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

BEAT_SECONDS = 0.5
_BEATS_UNTIL_DEAD = 20


class TakenError(Exception):
    """Another run holds the lock."""


@contextmanager
def flocked(descriptor: int) -> Iterator[bool]:
    """Lock an open file or folder, and say whether its file system has such locks."""
    import fcntl

    process, has_locks = os.getpid(), True
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise TakenError from None
    except OSError:
        has_locks = False
    try:
        yield has_locks
    finally:
        if process == os.getpid():  # closing would leave the lock to any child forked meanwhile
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold a file that is there only meanwhile, or after a kill. Go on if none may be made."""
    with ExitStack() as held:
        while not _take(path, held):
            held.close()
        yield


def _take(path: Path, held: ExitStack) -> bool:
    """Return False if the last holder has just removed the file."""
    try:
        descriptor, is_new = _open(path)
    except OSError:
        return True
    held.callback(os.close, descriptor)
    has_locks = held.enter_context(flocked(descriptor))
    if not has_locks and not is_new:
        _outwait(path, descriptor)
    if not _is_at(path, descriptor):
        return False
    held.callback(_remove, path, descriptor, os.getpid())
    if not has_locks:
        held.enter_context(_beating(descriptor))
    return True


def _open(path: Path) -> tuple[int, bool]:
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    try:
        return os.open(path, flags | os.O_EXCL, 0o666), True
    except FileExistsError:
        return os.open(path, flags, 0o666), False


def _is_at(path: Path, descriptor: int) -> bool:
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False


def _remove(path: Path, descriptor: int, process: int) -> None:
    if process == os.getpid() and _is_at(path, descriptor):
        with suppress(OSError):
            path.unlink()


def _outwait(path: Path, descriptor: int) -> None:
    """Return once the holder is gone. Of several runs that wait, the last to leave a mark wins."""
    with suppress(FileNotFoundError):
        _require_still(path, path.read_bytes(), _BEATS_UNTIL_DEAD)
        _require_still(path, _beat(descriptor), 2)


def _require_still(path: Path, mark: bytes, beats: int) -> None:
    for _ in range(beats):
        time.sleep(BEAT_SECONDS)
        if path.read_bytes() != mark:  # only a new opening shows what other machines have written
            raise TakenError


def _beat(descriptor: int) -> bytes:
    os.pwrite(descriptor, mark := uuid.uuid4().hex.encode(), 0)
    os.fsync(descriptor)
    return mark


@contextmanager
def _beating(descriptor: int) -> Iterator[None]:
    is_over, process = threading.Event(), os.getpid()

    def go_on() -> None:
        while not is_over.wait(BEAT_SECONDS):
            with suppress(OSError):
                _beat(descriptor)

    (thread := threading.Thread(target=go_on, name="chunkflow-lock", daemon=True)).start()
    try:
        yield
    finally:
        if process == os.getpid():
            is_over.set()
            thread.join()
