"""An open HDF5 file that survives pickling."""

import atexit
import math
import os
import re
import shlex
import sys
from collections import deque
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar
from weakref import WeakSet, ref

import h5py
import hdf5plugin  # noqa: F401  (registers the compression filters)
from h5py import h5d, h5o, h5p, h5r

from chunkflow.base.errors import SourceError
from chunkflow.base.sizes import MiB
from chunkflow.formats.hdf5.library import DEFAULT, H5PY_ERRORS, open_with
from chunkflow.io.files import SourceFile
from chunkflow.io.paths import AnyPath
from chunkflow.io.remote.paths import RemotePath
from chunkflow.io.remote_files import RemoteFile
from chunkflow.model.forms import encode

_OPEN_DATASETS = 64
_METADATA_CACHE_NBYTES = MiB // 2
_CHUNK_CACHE_SLOTS = 521
CACHED_CHUNKS = 4
_BY_ADDRESS = "\0"  # no name has it


class Hdf5File(SourceFile):
    """The library has only the latest few open, as it takes over a megabyte for each."""

    _handle: "_Handle | None" = None
    _latest: ClassVar[deque[ref["Hdf5File"]]] = deque()
    _MOST_OPEN = 8

    def close_namesakes(self) -> None:
        """HDF5 has one cache for all who open a file, which is stale if that was rewritten."""
        for opened in list(self._latest):
            if (other := opened()) and other._version.inode == self._version.inode:
                other._handle = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_handle": None}

    @property
    def root(self) -> h5py.File:
        return self._opened().file

    def node(self, path: str) -> Any:
        """Return h5py's identifier for the object at a path that has only hard links."""
        return self._opened().node(path)

    def dataset(self, path: str, cached_item_nbytes: int = 0) -> Any:
        """Return a dataset, ready to be read. With an item's size, it keeps a few chunks."""
        return self._opened().dataset(path, cached_item_nbytes)

    def beside(self, name: str) -> AnyPath | None:
        """Find a file that this one names. HDF5 would also try the working directory."""
        wanted = Path(name)
        names = (wanted, wanted.name) if wanted.is_absolute() else (wanted,)
        folders = (Path(self._name).parent, Path(self._name).resolve().parent)
        return next((f / n for n in names for f in folders if os.path.isfile(f / n)), None)  # noqa: PTH113

    def release(self) -> None:
        super().release()
        self._handle = None

    def _opened(self) -> "_Handle":
        if (handle := self._handle) is None:
            file = self._open_with_library()
            _limit_metadata_cache(file)
            handle = self._handle = _Handle(file, Path(str(self.path)))
            self._latest.append(ref(self))
            if len(self._latest) > self._MOST_OPEN and (oldest := self._latest.popleft()()):
                oldest._handle = None
        return handle

    def _open_with_library(self) -> h5py.File:
        try:
            return _open(Path(self._name))
        finally:
            self.check_in_place()
            self.check_unchanged()  # from now on it is held open


class RemoteHdf5File(Hdf5File, RemoteFile):
    """Opening one again costs requests, so more of them stay open."""

    _latest: ClassVar[deque[ref[Hdf5File]]] = deque()
    _MOST_OPEN = 16

    def beside(self, name: str) -> AnyPath | None:
        wanted = PurePosixPath(name)
        path = self.path.parent / (wanted.name if wanted.is_absolute() else name)
        return path if path.is_file() else None

    def _open_with_library(self) -> h5py.File:
        try:
            file = h5py.File(self.stream(), "r", rdcc_nbytes=0)
        except H5PY_ERRORS as error:
            raise _explain(self.path, error) from error
        _streamed.add(file)
        return file


_streamed: WeakSet[h5py.File] = WeakSet()


@atexit.register
def _close_streamed() -> None:
    # HDF5 would close them after Python has ended, and crash calling into it.
    for file in list(_streamed):
        file.close()


def hdf5_file(path: AnyPath) -> Hdf5File:
    if isinstance(path, RemotePath):
        return RemoteHdf5File(path)
    (file := Hdf5File(path)).close_namesakes()
    return file


class _Handle:
    """An h5py file in this process, with the datasets that were last used in it."""

    def __init__(self, file: h5py.File, path: Path) -> None:
        self.file = file
        # Each open dataset takes tens of kilobytes, and a file may have a million.
        self.dataset = lru_cache(_OPEN_DATASETS)(partial(_open_dataset, file, path))

    def node(self, path: str) -> Any:
        start, rest = _start_and_rest(self.file, path)
        return start if rest == b"." else h5o.open(start, rest)  # HDF5 1.12 crashes on a type's "."


def name_by_address(address: int) -> str:
    """Return what begins the path of an object that has no name."""
    return f"{_BY_ADDRESS}{address}"


def _start_and_rest(file: h5py.File, path: str, access: Any = DEFAULT) -> tuple[Any, bytes]:
    if not path.startswith(_BY_ADDRESS):
        return file.id, encode(f"/{path}")
    address, _, rest = path[1:].partition("/")
    reference = int(address).to_bytes(8, sys.byteorder)
    access = DEFAULT if rest else access
    return open_with("H5Rdereference2", file.id, access, h5r.OBJECT, reference), encode(rest or ".")


def _open_dataset(file: h5py.File, location: Path, path: str, cached_item_nbytes: int) -> Any:
    dataset = h5d.open(*_start_and_rest(file, path))
    properties, access = dataset.get_create_plist(), h5p.create(h5p.DATASET_ACCESS)
    if properties.get_external_count():
        folder = external_folder(location, properties)
        access.set_efile_prefix(os.fsencode(folder))
    elif cached_item_nbytes and properties.get_layout() == h5d.CHUNKED:
        nbytes = CACHED_CHUNKS * cached_item_nbytes * math.prod(properties.get_chunk())
        access.set_chunk_cache(_CHUNK_CACHE_SLOTS, nbytes, 0)
    else:
        return dataset
    del dataset  # only its first opening takes these settings
    return h5d.open(*_start_and_rest(file, path, access), access)


def external_folder(location: Path, properties: Any) -> Path:
    """Return the folder from which a dataset's external storage is named."""
    first = os.fsdecode(properties.get_external(0)[0])
    return location.parent if (location.parent / first).exists() else location.resolve().parent


def _open(path: Path) -> h5py.File:
    try:
        # Reads follow the file's own chunks, so HDF5's chunk cache would only take memory.
        file = h5py.File(path, "r", rdcc_nbytes=0)
    except H5PY_ERRORS as error:
        if isinstance(error, BlockingIOError) or not re.search(
            "locking|unable to lock", str(error)
        ):
            raise _explain(path, error) from error
        try:  # this process has it open without locks, or the file system has none
            file = h5py.File(path, "r", rdcc_nbytes=0, locking=False)
        except H5PY_ERRORS as cause:
            raise _explain(path, cause) from cause
    if file.mode != "r":
        raise SourceError(f"{path} is open for writing in this process. Close it first.")
    return file


def _limit_metadata_cache(file: h5py.File) -> None:
    # Left alone, this cache grows to 32 MiB of index nodes, and takes several times that.
    cache = file.id.get_mdc_config()
    cache.set_initial_size = True
    cache.initial_size = cache.min_size = cache.max_size = _METADATA_CACHE_NBYTES
    file.id.set_mdc_config(cache)


def _explain(path: AnyPath, error: Exception) -> SourceError:
    if "already open for write" in str(error):
        return SourceError(
            f"{path} is open for writing elsewhere, or its writer crashed. Close it there, or "
            "clear the mark with `h5clear -s`."
        )
    if isinstance(error, BlockingIOError):
        return SourceError(f"{path} is open for writing in another process. Close it there first.")
    if members := _family_of(path, str(error)):
        return SourceError(
            f"{path} is the first of a family of HDF5 files, which is not read. Make one file of "
            f"it with `h5repart -family_to_single {shlex.quote(members)} whole.h5`."
        )
    if "multi driver" in str(error):
        return SourceError(
            f"{path} is part of a split or multi-file HDF5, which is not read. Have its program "
            "write a single file."
        )
    if "truncated" in str(error):
        return SourceError(f"{path} is truncated ({error}). Copy or download it again.")
    return damaged_file(path, error)


def _family_of(path: AnyPath, complaint: str) -> str | None:
    """Return the pattern of a family's names. To HDF5, the first of several seems truncated."""
    if not (name := re.fullmatch(r"(.*?)(0+)(\D*|\.\w+)", path.name)):
        return None
    pattern = f"{name[1].replace('%', '%%')}%0{len(name[2])}d{name[3].replace('%', '%%')}"
    second = path.parent / (pattern % 1)
    is_there = "truncated" in complaint and isinstance(second, Path) and second.is_file()
    is_continued = is_there and not h5py.is_hdf5(second)
    return pattern if is_continued or "family driver" in complaint else None


def damaged_file(path: AnyPath, error: Exception) -> SourceError:
    return SourceError(f"{path} is a damaged HDF5 file ({error}). Restore it from a copy.")
