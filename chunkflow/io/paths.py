"""What may be asked of any path, whether it lies on a disk or with a service.

Both kinds have `/`, `name`, `parent`, `parents`, `resolve`, `is_file` and `read_bytes`. `Path` is
not ours to add to, so the rest are functions.
"""

import asyncio
import glob
import os
import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from chunkflow.base.errors import DeniedError, SourceError
from chunkflow.base.patterns import lineage
from chunkflow.io.remote.loops import run, run_in_groups
from chunkflow.io.remote.paths import RemotePath
from chunkflow.io.remote.service import ZARR_NODES, Answer, Status

AnyPath = Path | RemotePath

_FOLDER_PAGE_NBYTES = 2**20


def is_remote(path: AnyPath) -> bool:
    """Whether each read or write is a request, which is slow to answer and holds its bytes."""
    return isinstance(path, RemotePath)


def can_write(path: AnyPath) -> bool:
    """A disk says no only when it is tried."""
    return isinstance(path, Path) or path.service.can_write


def is_store_object(path: AnyPath) -> bool:
    """Whether it is the whole of a zarr `Store`, whose name may be no more than an address."""
    return isinstance(path, RemotePath) and not path.key


def is_taken(path: AnyPath) -> bool:
    """Whether a file or folder is there."""
    if isinstance(path, Path):
        return path.exists()
    return path.is_file() or not path.key or bool(run(path.names()))


def is_zarr_node(folder: AnyPath) -> bool:
    return any((folder / name).is_file() for name in ZARR_NODES)


def fetch_ahead(folder: AnyPath, name: str) -> Answer | None:
    """Ask a service for a JSON document in what may be a folder, while finding out if it is one."""
    return run(_document_below(folder, name)) if isinstance(folder, RemotePath) else None


async def _document_below(path: RemotePath, name: str) -> Answer | None:
    reading = asyncio.ensure_future((path / name).get())
    try:
        with suppress(DeniedError):
            if _is_surely_a_file(await path.find_status()):
                return None  # some servers would send it for any path below it
        with suppress(DeniedError, FileNotFoundError):
            return answer if (answer := await reading).content.startswith(b"{") else None
        return None
    finally:
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)


def _is_surely_a_file(status: Status | None) -> bool:
    """A server may answer for a folder with an empty marker, or with a list of what is in it."""
    return status is not None and status.size > _FOLDER_PAGE_NBYTES


def is_folder(path: AnyPath) -> bool:
    """Remote storage may have no folders, or no way to list them, so there a store is meant."""
    if isinstance(path, Path):
        return path.is_dir()
    with suppress(DeniedError):  # as a missing file is, to those who may not list
        if _is_surely_a_file(run(path.find_status())):
            return False
    with suppress(DeniedError):
        return is_zarr_node(path)
    return False


def exists(path: AnyPath) -> bool:
    return os.path.lexists(path) if isinstance(path, Path) else is_folder(path) or path.is_file()


def is_readable(path: AnyPath) -> bool:
    return os.access(path, os.R_OK) if isinstance(path, Path) else exists(path)


def is_stream(path: AnyPath) -> bool:
    """Whether it is a pipe or a device."""
    return isinstance(path, Path) and path.exists() and not (path.is_file() or path.is_dir())


def lies_in(path: AnyPath, other: AnyPath) -> bool:
    if isinstance(path, RemotePath):
        return path.is_relative_to(other)
    return isinstance(other, Path) and path.is_relative_to(other)


def canonical_name(path: AnyPath) -> str:
    """Return what is the same for each spelling of a path."""
    return path.identity if isinstance(path, RemotePath) else str(path.resolve())


def fingerprint(path: AnyPath) -> object:
    """Return what any write to a file or folder changes, even one that puts its date back."""
    if isinstance(path, RemotePath):
        return path.fingerprint()
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    try:
        return [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]
    except OSError as error:
        raise SourceError(f"Cannot read {error.filename}: {error.strerror}.") from error


def looks_like_glob(path: AnyPath, typed: object) -> bool:
    """The working directory may have brackets in its name, and a URL a query."""
    return glob.has_magic(path.key if isinstance(path, RemotePath) else str(typed))


def glob_matches(path: AnyPath) -> Sequence[AnyPath]:
    if isinstance(path, RemotePath):
        return run(path.matches())
    # Only the parts that name nothing are patterns: a folder may have brackets in its name.
    folder = next(parent for parent in path.parents if parent.exists())
    found = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    return [folder / name for name in found]


def folders_in(folder: AnyPath) -> list[str]:
    """Return the names of those just below a folder. A service names its files too."""
    if isinstance(folder, RemotePath):
        return run(folder.names())
    return [entry.name for entry in folder.iterdir() if entry.is_dir()]


def files_below(top: AnyPath) -> Iterable[str]:
    """Give their paths from a folder, which need not be there."""
    if isinstance(top, RemotePath):
        return run(top.files())
    walk = ((Path(folder).relative_to(top), names) for folder, _, names in os.walk(top))
    return ((folder / name).as_posix() for folder, names in walk for name in names)


def folder_nbytes(folder: AnyPath) -> int:
    if isinstance(folder, RemotePath):
        return sum(status.size for status in run(folder.files()).values())
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def end_of(path: AnyPath, nbytes: int) -> bytes:
    """Return the last bytes of a file, or all of a shorter one."""
    if isinstance(path, RemotePath):
        return run(path.get(-nbytes)).content
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - nbytes))
        return file.read()


def delete_files(top: AnyPath, keys: Collection[str]) -> None:
    """Delete files below a folder, and the folders between that are then empty."""
    between = sorted({above for key in keys for above in lineage(key)[1:-1]}, reverse=True)
    if isinstance(top, RemotePath):
        run_in_groups((top / key).delete for key in keys)
        run_in_groups((partial(top.service.drop_if_empty, (top / key).key) for key in between), 1)
        return
    for key in keys:
        (top / key).unlink(missing_ok=True)
    for key in between:
        with suppress(OSError):  # it is not empty
            (top / key).rmdir()


def remove_folder(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
