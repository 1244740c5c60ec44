"""Where a new store is written. Nothing is ever deleted here but a Zarr store."""

import errno
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from chunkflow.errors import SourceError, TargetError, listing
from chunkflow.storage.files import folder_nbytes
from chunkflow.storage.zarr import format
from chunkflow.storage.zarr.codecs import Json
from chunkflow.storage.zarr.shards import PARTIAL_SUFFIX, WholeFile
from chunkflow.workers import Workers

_SCRATCH_NAME = "zarr.json.scratch"
_CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")
_LITTER = (".DS_Store", "Thumbs.db", _SCRATCH_NAME)
_FLUSHING_THREADS = 16


class Target:
    """The path of a store to come.

    A new store is built in place. One that replaces another is built beside it, and the two change
    places at the end.
    """

    def __init__(self, path: Path, source: Path, *, overwrite: bool) -> None:
        self.path = path
        self._source, self._overwrite = source, overwrite
        self._incoming = path.parent / f".{path.name}.chunkflow-new"
        self._outgoing = path.parent / f".{path.name}.chunkflow-old"
        self._id = uuid.uuid4().hex
        with self._explaining_errors():
            self.folder = self._incoming if self._check() else path

    @property
    def scratch_file(self) -> Path:
        return self.folder / _SCRATCH_NAME

    @contextmanager
    def building(self) -> Iterator[None]:
        """Make an unfinished store in `folder`, and remove it again if anything goes wrong."""
        with self._explaining_errors(), ExitStack() as locks:
            self._undo_broken_swap()
            is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            locks.enter_context(self._locked(self.path))
            self.folder = self._incoming if self._check() else self.path
            for leftover in (self._outgoing, self._incoming):
                _remove(leftover)
            self.folder.mkdir(exist_ok=True)
            if self.folder != self.path:
                locks.enter_context(self._locked(self.folder))
            _empty(self.folder)
            try:
                self._write_root({}, {"finished": False})
                yield
            except BaseException:
                _empty(self.folder)
                if is_new or self.folder != self.path:
                    self.folder.rmdir()
                raise
            if self.folder != self.path:
                self._swap()

    def finish(self, attributes: Json, record: Json, nodes: Mapping[str, Json]) -> int:
        """Write the metadata, flush it all to disk, mark the store finished and return its size."""
        self.scratch_file.unlink(missing_ok=True)
        for path, document in nodes.items():
            (self.folder / path).mkdir(parents=True, exist_ok=True)
            (self.folder / path / format.METADATA).write_bytes(format.serialize(document))
        # A file system commits flushes that wait together in one go.
        with Workers(_FLUSHING_THREADS) as workers:
            workers.run(partial(_flush, path) for path in self.folder.rglob("*"))
        _flush(self.folder)
        self._write_root(attributes, {"finished": True, **record}, nodes)
        _flush(self.folder.parent)
        return folder_nbytes(self.folder)

    def _write_root(
        self, attributes: Json, mark: Json, nodes: Mapping[str, Json] | None = None
    ) -> None:
        document = format.root_document(attributes, {"id": self._id, **mark}, nodes)
        with WholeFile(self.folder / format.METADATA, flush=True) as file:
            file.write(format.serialize(document))
        _flush(self.folder)

    def _check(self) -> bool:
        """Refuse a path that must not be written, and say whether a whole store is there."""
        path, source = self.path, self._source
        if source.is_relative_to(path) or path.is_relative_to(source):
            relation = (
                "is" if path == source else "lies in" if source in path.parents else "contains"
            )
            raise TargetError(f"The target {path} {relation} the source. Choose another target.")
        if any(map(source.is_relative_to, (self._incoming, self._outgoing))):
            raise TargetError(f"{source} is left from replacing {path}. Rename it first.")
        if _is_in_a_store(path):
            raise TargetError(f"{path} lies inside a Zarr store. Choose a target outside it.")
        if not path.exists():
            return False
        if not path.is_dir():
            raise TargetError(
                f"{path} is a file, and only a Zarr store is ever replaced. Choose another target."
            )
        if all(
            entry.name in (*_LITTER, format.METADATA + PARTIAL_SUFFIX) for entry in path.iterdir()
        ):
            return False
        if not format.is_zarr_node(path):
            raise TargetError(
                f"{path} is a folder that holds other things, and only a Zarr store is ever "
                f"replaced. Choose a new path, such as {path / source.stem}.zarr."
            )
        is_unfinished = (_mark(path) or {}).get("finished") is False
        if not is_unfinished and not self._overwrite:
            raise TargetError(
                f"{path} already exists. Replace it with overwrite=True or --overwrite."
            )
        if strangers := list(_strangers(path, in_array=is_unfinished)):
            raise TargetError(
                f"{path} holds files that are no part of the store: "
                f"{listing(stranger.relative_to(path) for stranger in strangers)}. "
                "Move them out, or choose another target."
            )
        return not is_unfinished

    def _swap(self) -> None:
        self.path.rename(self._outgoing)
        self._incoming.rename(self.path)
        _flush(self.path.parent)
        _remove(self._outgoing)

    def _undo_broken_swap(self) -> None:
        if self._outgoing.exists() and self._incoming.exists() and not self.path.exists():
            self._outgoing.rename(self.path)

    @contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        """Keep other writers out. The lock dies with its process, so none is ever left behind."""
        if sys.platform == "win32":
            yield
            return
        import fcntl

        descriptor = os.open(folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TargetError(
                    f"Another conversion is writing to {self.path}. Wait for it, or stop it."
                ) from None
            except OSError:
                pass  # some network file systems have no locks on folders
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Free some space, or choose" if is_full else "Choose"
            raise TargetError(
                f"Cannot write {self.path}: {error.strerror or error}. {remedy} another target."
            ) from error


def _is_in_a_store(path: Path) -> bool:
    """A store's root lists all that it holds, so nothing can be added to it or replaced in it."""
    return format.is_zarr_node(next(parent for parent in path.parents if parent.exists()))


def _mark(folder: Path) -> Json | None:
    try:
        return format.read_root_mark(folder)
    except SourceError:  # a damaged store, which only `overwrite` replaces
        return None


def _strangers(folder: Path, *, in_array: bool) -> Iterator[Path]:
    """Yield the files that are neither metadata nor chunks of an array."""
    in_array = in_array or _is_array(folder)
    for entry in folder.iterdir():
        name = entry.name.removesuffix(PARTIAL_SUFFIX)
        if entry.is_dir() and not entry.is_symlink():
            if _is_another_store(entry, in_array=in_array):
                yield entry
            else:
                yield from _strangers(entry, in_array=in_array)
        elif name not in (*format.METADATA_NAMES, *_LITTER) and not (
            in_array and _CHUNK_NAME.fullmatch(name)
        ):
            yield entry


def _is_another_store(folder: Path, *, in_array: bool) -> bool:
    if not format.is_zarr_node(folder):
        return False
    is_member = in_array or format.is_zarr_node(folder.parent)
    return not is_member or _mark(folder) is not None


def _is_array(folder: Path) -> bool:
    try:
        document = format.read_document(folder) or {}
    except SourceError:
        return True
    return document.get("node_type") == "array" or (folder / ".zarray").exists()


def _empty(folder: Path) -> None:
    """Delete the root's document last, so that a kill leaves what is still known for a store."""
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == format.METADATA):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def _flush(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # how a file system says that it has no such thing
            raise
    finally:
        os.close(descriptor)
