"""Reading the files of a store on a local disk."""

import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from chunkflow.errors import SourceError
from chunkflow.storage.files import open_for_reading, read_at
from chunkflow.storage.zarr.codecs import DamagedChunkError
from chunkflow.storage.zarr.format import read_root_mark


class StoreFolder:
    """A store's folder. Files are opened for each read, so any number of shards will do."""

    def __init__(self, path: Path, store_id: str | None) -> None:
        self.path = path
        self.store_id = store_id
        """What tells this chunkflow store from a later one at the same path; None for others."""
        self._descriptor: int | None = None
        self._is_pinned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.store_id)

    def read(self, key: str, offset: int = 0, size: int | None = None) -> memoryview | None:
        """Return part of a file, or None if there is no file. A negative offset is from the end."""
        self.pin()
        try:
            name = self.path / key if self._descriptor is None else key
            descriptor = open_for_reading(name, self._descriptor)
            try:
                return _read(descriptor, offset, size)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            self.check_still_there()
            return None
        except OSError as error:
            raise SourceError(f"Cannot read {self.path / key}: {error.strerror}.") from error

    def pin(self) -> None:
        """Hold on to the folder itself, so that no read can land in a store that replaced it."""
        if self._is_pinned:
            return
        if os.open in os.supports_dir_fd and self.path.is_dir():
            self._descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        self.check_still_there()
        self._is_pinned = True

    def check_still_there(self) -> None:
        is_there = self.path.is_dir()
        if is_there and self._descriptor is not None:
            is_there = os.path.samestat(os.fstat(self._descriptor), self.path.stat())
        if is_there and self.store_id:
            is_there = (read_root_mark(self.path) or {}).get("id") == self.store_id
        if not is_there:
            raise SourceError(
                f"{self.path} was replaced or removed after it was opened. Open it again."
            )


def _read(descriptor: int, offset: int, size: int | None) -> memoryview:
    if offset < 0 or size is None:
        length = os.fstat(descriptor).st_size
        offset, size = (length + offset, -offset) if offset < 0 else (offset, length - offset)
    buffer = np.empty(size, np.uint8).data
    if offset < 0 or not read_at(descriptor, offset, buffer):
        raise DamagedChunkError("it is truncated")
    return buffer
