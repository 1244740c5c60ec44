"""Writing safely: one writer at a time, flushed to disk, and clear words when that fails."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from chunkflow.base.errors import TargetError
from chunkflow.base.workers import Workers, stop_if_closed
from chunkflow.io.locks import TakenError, flocked, lock_file

# A file system commits flushes that wait together in one go.
_FLUSHING_THREADS = 16


def flush_tree(top: Path) -> int:
    """Flush a folder and all in it, and return the size of its files."""
    folders, files = [], []
    for folder, _, names in os.walk(top):
        folders.append(folder)
        files += [f"{folder}/{name}" for name in names]

    def flush_all(paths: list[str]) -> None:
        for path in paths:
            stop_if_closed()
            flush(path)

    paths = files + folders
    with Workers(_FLUSHING_THREADS, patient=True) as workers:
        workers.run(partial(flush_all, paths[n :: workers.count]) for n in range(workers.count))
    return sum(map(os.path.getsize, files))


def flush(path: str | Path) -> None:
    if sys.platform == "win32" and Path(path).is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # how a file system says that it has no such thing
            raise
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, target: Path) -> Iterator[None]:
    """Keep other writers out. The lock dies with its process, so a kill blocks no later run."""
    if sys.platform == "win32":
        yield
        return
    with ExitStack() as held:
        try:
            # This one holds on this machine, even where no file may be made beside the target.
            held.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            held.enter_context(flocked(descriptor))
            real = path.resolve()
            held.enter_context(lock_file(real.parent / f".{real.name[-200:]}.chunkflow-lock"))
        except TakenError:
            raise TargetError(
                f"Another run is writing to {target}. Wait for it, or stop it."
            ) from None
        yield


@contextmanager
def explaining_errors(target: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or choose" if is_full else "Choose"
        raise TargetError(
            f"Cannot write {target}: {error.strerror or error}. {remedy} another target."
        ) from error
