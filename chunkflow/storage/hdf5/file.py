"""An open HDF5 file that survives pickling."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (registers the compression filters)

from chunkflow.errors import SourceError
from chunkflow.sizes import MiB
from chunkflow.storage.files import SourceFile

H5PY_ERRORS = (OSError, RuntimeError, ValueError, TypeError, KeyError)
"""What h5py raises for a file that it cannot read."""

_OPEN_DATASETS = 64
_METADATA_CACHE_NBYTES = MiB // 2


class Hdf5File(SourceFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._handle: _Handle | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_handle": None}

    @property
    def root(self) -> h5py.File:
        return self._opened().file

    def node(self, path: str) -> Any:
        return self._opened().node(path or "/")

    def _opened(self) -> "_Handle":
        if self._handle is None:
            file = _open(self.path)
            self.check_unchanged()
            self._handle = _Handle(file)
        return self._handle


class _Handle:
    def __init__(self, file: h5py.File) -> None:
        self.file = file
        # Each open dataset takes tens of kilobytes, and a file may have a million.
        self.node = lru_cache(_OPEN_DATASETS)(file.__getitem__)


def _open(path: Path) -> h5py.File:
    try:
        # Reads follow the file's own chunks, so HDF5's chunk cache would only take memory.
        file = h5py.File(path, "r", rdcc_nbytes=0)
    except H5PY_ERRORS as error:
        if "locking" not in str(error):
            raise _explain(path, error) from error
        try:  # this process has it open without locks, or the file system has none
            file = h5py.File(path, "r", rdcc_nbytes=0, locking=False)
        except H5PY_ERRORS:
            raise _explain(path, error) from error
    if file.mode != "r":
        raise SourceError(f"{path} is open for writing in this process. Close it first.")
    # Left alone, this cache grows to 32 MiB of index nodes, and takes several times that.
    cache = file.id.get_mdc_config()
    cache.set_initial_size = True
    cache.initial_size = cache.min_size = cache.max_size = _METADATA_CACHE_NBYTES
    file.id.set_mdc_config(cache)
    return file


def _explain(path: Path, error: Exception) -> SourceError:
    if "already open for write" in str(error):
        return SourceError(
            f"{path} is open for writing elsewhere, or its writer crashed. Close it there, or "
            "clear the mark with `h5clear -s`."
        )
    if isinstance(error, BlockingIOError) or "unable to lock" in str(error):
        return SourceError(f"{path} is open for writing in another process. Close it there first.")
    if "truncated" in str(error):
        return SourceError(f"{path} is truncated ({error}). Copy or download it again.")
    return SourceError(f"{path} is a damaged HDF5 file ({error}). Restore it from a copy.")
