"""Reading the files of a store on a local disk."""

import os
import weakref
from pathlib import Path
from typing import Any

from chunkflow.errors import SourceError
from chunkflow.storage.files import identity, open_for_reading
from chunkflow.storage.zarr.format import METADATA, read_root_mark


class StoreFolder:
    """A store's folder. Files are opened for each read, so any number of shards will do."""

    def __init__(self, path: Path, store_id: str | None) -> None:
        self.path = path
        self.store_id = store_id
        """What tells this chunkflow store from a later one at the same path; None for others."""
        self._descriptor: int | None = None
        self._is_pinned = False
        self._root_status: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.store_id)

    def open(self, key: str) -> int | None:
        """Return a descriptor for the caller to close, or None if there is no such file."""
        self.pin()
        try:
            return open_for_reading(
                self.path / key if self._descriptor is None else key, self._descriptor
            )
        except FileNotFoundError:
            self.check_still_there()
            return None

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
            is_there = self._has_our_mark()
        if not is_there:
            raise SourceError(
                f"{self.path} was replaced or removed after it was opened. Open it again."
            )

    def _has_our_mark(self) -> bool:
        """The root's document may be megabytes long, so it is read only if it has changed."""
        try:
            status = (self.path / METADATA).stat()
        except OSError:
            return False
        if (seen := (status.st_ino, *identity(status))) != self._root_status:
            if (read_root_mark(self.path) or {}).get("id") != self.store_id:
                return False
            self._root_status = seen
        return True
