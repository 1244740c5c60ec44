"""Writing safely: one writer at a time, flushed to disk, and clear words when that fails."""

import errno
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from chunkflow.base.errors import TargetError
from chunkflow.base.workers import Workers, stop_if_closed
from chunkflow.io.locks import TakenError, flocked, lock_file
from chunkflow.io.paths import AnyPath
from chunkflow.io.remote.loops import run
from chunkflow.io.remote.paths import RemotePath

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


def flush_folders(top: AnyPath, keys: Iterable[str]) -> None:
    """Have the names in them reach the disk. A service has done so before it answers."""
    if isinstance(top, Path):
        for folder in filter(Path.exists, map(top.joinpath, keys)):
            flush(folder)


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


def no_bucket(path: AnyPath) -> TargetError:
    return TargetError(f"Cannot write {path}: its bucket does not exist. Check the URL.")


def whole_file(path: AnyPath) -> AbstractContextManager[Path]:
    """Give a local path at which to write a file that takes its name only when it is whole."""
    return _uploaded(path) if isinstance(path, RemotePath) else _renamed(path)


@contextmanager
def _uploaded(path: RemotePath) -> Iterator[Path]:
    with explaining_errors(path), TemporaryDirectory(prefix="chunkflow-") as folder:
        yield (draft := Path(folder) / "export.h5")
        try:
            run(path.upload(draft))
        except FileNotFoundError:
            raise no_bucket(path) from None


@contextmanager
def _renamed(path: Path) -> Iterator[Path]:
    partial_path = path.with_name(f".{path.name[-200:]}.chunkflow-new")
    with explaining_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path.touch()
        with locked(partial_path, path):
            try:
                shutil.rmtree(scratch_of(partial_path), ignore_errors=True)  # left by a kill
                yield partial_path
                flush(partial_path)
                partial_path.replace(path)
            finally:
                partial_path.unlink(missing_ok=True)
                shutil.rmtree(scratch_of(partial_path), ignore_errors=True)
        flush(path.parent)


def scratch_of(partial_path: Path) -> Path:
    return partial_path.with_suffix(".chunkflow-scratch")
