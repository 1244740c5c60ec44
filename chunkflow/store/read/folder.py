"""Reading the files of a store."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from zarr.abc.store import Store
from zarr.storage import LocalStore

from chunkflow.base.errors import SourceError
from chunkflow.io.files import Descriptor, identity, open_for_reading
from chunkflow.io.paths import AnyPath, end_of, folder_nbytes, folders_in
from chunkflow.store.spec.format import METADATA, read_root_mark

# A dataset may join more stores than a process can have open. The others are looked at more often.
_MOST_HELD_OPEN = 32
_held_open: "weakref.WeakSet[LocalFolder]" = weakref.WeakSet()


class Folder(ABC):
    """The files of a store that is being read, which notices if another takes its place."""

    def __init__(self, path: AnyPath, store_id: str | None) -> None:
        self.path = path
        self.store_id = store_id
        """What tells this chunkflow store from a later one at the same path; None for others."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.store_id)

    @property
    def can_list(self) -> bool:
        return True

    @abstractmethod
    def for_zarr(self) -> Store: ...

    def folders_in(self, key: str) -> list[str]:
        return folders_in(self.path / key)

    def version_of(self, key: str) -> object:
        """Return what changes when a file is written, if that is known without a request."""
        return None

    @abstractmethod
    def keys_below(self, key: str) -> Iterable[str]:
        """Return the files below a folder of the store, by their paths from that."""

    def end_of(self, key: str, nbytes: int) -> bytes:
        return end_of(self.path / key, nbytes)

    def nbytes_below(self, key: str) -> int:
        return folder_nbytes(self.path / key)

    @abstractmethod
    def check_still_there(self) -> None: ...

    def pin(self) -> None:
        """Do what can be done so that no read lands in a store that has replaced this one."""
        return

    def release(self) -> None:
        """Close what `pin` holds open, once the reads that are under way have ended."""
        return

    def _replaced(self) -> SourceError:
        return SourceError(
            f"{self.path} was replaced or removed after it was opened. Open it again."
        )


class LocalFolder(Folder):
    """A store on a disk. Files are opened for each read, so any number of shards will do."""

    path: Path

    def __init__(self, path: Path, store_id: str | None) -> None:
        super().__init__(path, store_id)
        self._descriptor: Descriptor | None = None
        self._is_pinned = False
        self._status: os.stat_result | None = None
        self._root_status: object = None

    def for_zarr(self) -> Store:
        return LocalStore(self.path, read_only=True)  # a string would be cut at a "#"

    def version_of(self, key: str) -> object:
        with suppress(OSError):
            return identity(os.stat(f"{self.path}/{key}"))  # noqa: PTH116 (a Path is slow to make)
        return None

    def keys_below(self, key: str) -> Iterator[str]:
        for folder, _, names in os.walk(top := self.path / key, followlinks=True, onerror=_fail):
            yield from ((Path(folder) / name).relative_to(top).as_posix() for name in names)

    def open(self, key: str) -> int | None:
        """Return a descriptor for the caller to close, or None if there is no such file."""
        self.pin()
        if held := self._descriptor:  # this reference keeps it open through a `release`
            with suppress(FileNotFoundError):
                return open_for_reading(key, held.number)
            self.check_still_there()
            return None
        with ExitStack() as on_failure:
            descriptor = None
            with suppress(FileNotFoundError):
                on_failure.callback(os.close, descriptor := open_for_reading(self.path / key))
            self.check_still_there()  # after opening, so that the file was this store's
            on_failure.pop_all()
        return descriptor

    def pin(self) -> None:
        if self._is_pinned:
            return
        with suppress(FileNotFoundError, NotADirectoryError):
            held = None
            if os.open in os.supports_dir_fd and len(_held_open) < _MOST_HELD_OPEN:
                held = self._descriptor = Descriptor(open_for_reading(self.path))
                _held_open.add(self)
            self._status = os.fstat(held.number) if held else self.path.stat()
        self.check_still_there()
        self._is_pinned = True

    def release(self) -> None:
        self._descriptor = None
        _held_open.discard(self)

    def check_still_there(self) -> None:
        is_there = self.path.is_dir()
        if is_there and self._status is not None:
            is_there = os.path.samestat(self._status, self.path.stat())
        if is_there and self.store_id:
            is_there = self._has_our_mark()
        if not is_there:
            raise self._replaced()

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


def _fail(error: OSError) -> None:
    raise SourceError(f"Cannot read {error.filename}: {error.strerror}.") from error
