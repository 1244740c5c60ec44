"""Where a new store is written, and how a stopped conversion finds its work there again."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from chunkflow.errors import TargetError
from chunkflow.storage.durability import explaining_errors, flush, flush_tree, locked
from chunkflow.storage.forms import Json
from chunkflow.storage.zarr import format, guards
from chunkflow.storage.zarr.names import quoted
from chunkflow.storage.zarr.shards import WholeFile


class Job(NamedTuple):
    """Digests of all that decides what is in the shards."""

    sources: str
    contents: str
    options: str


class Target:
    """The path of a store to come.

    A new store is built in place. One that replaces another is built beside it, and the two change
    places at the end.
    """

    def __init__(self, path: Path, sources: Sequence[Path], *, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self._incoming = path.parent / f".{path.name}.chunkflow-new"
        self._outgoing = path.parent / f".{path.name}.chunkflow-old"
        self._mark: Json = {"id": uuid.uuid4().hex}
        self.is_resumed = False
        self.started_over = False
        """Whether the work of an earlier run was there, and of no use."""
        guards.check_apart(path, sources, (self._incoming, self._outgoing))
        with explaining_errors(path):
            self.folder = self._choose_folder()

    def empty_scratch_folder(self) -> Path:
        _remove(folder := self.folder / guards.SCRATCH_NAME)
        folder.mkdir()
        return folder

    @contextmanager
    def building(self, job: Job) -> Iterator[None]:
        """Make an unfinished store in `folder`. If the job stops, its whole shards stay there."""
        with explaining_errors(self.path), ExitStack() as locks:
            self._undo_broken_swap()
            is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            locks.enter_context(locked(self.path, self.path))
            self.folder = self._choose_folder()
            for leftover in {self._outgoing, self._incoming} - {self.folder}:
                _remove(leftover)
            self.folder.mkdir(exist_ok=True)
            if self.folder != self.path:
                locks.enter_context(locked(self.folder, self.path))
            self._take_over(job)
            try:
                self._write_root({"": format.group_document({})}, {"finished": False})
                yield
            except BaseException:
                _remove(self.folder / guards.SCRATCH_NAME)
                if not self._has_shards():
                    _empty(self.folder)
                    if is_new or self.folder != self.path:
                        self.folder.rmdir()
                raise
            if self.folder != self.path:
                self._swap()

    def _take_over(self, job: Job) -> None:
        """Keep what an earlier run of this very job has written, and nothing else."""
        self._mark["job"] = job._asdict()
        earlier = (guards.mark_of(self.folder) or {}).get("job", {})
        self.is_resumed = earlier == self._mark["job"]
        if self.is_resumed:
            return
        self.started_over = self._has_shards()
        has_same_sources = earlier.get("sources") == job.sources
        is_stale = has_same_sources and earlier.get("contents") != job.contents
        if self.started_over and not is_stale and not self._overwrite:
            difference = "with other options" if has_same_sources else "from another source"
            raise TargetError(
                f"{self.path} is an unfinished conversion {difference}. Run that one again to "
                "finish it, or start over with overwrite=True or --overwrite."
            )
        _empty(self.folder)

    def _has_shards(self) -> bool:
        names = (name for _, _, names in os.walk(self.folder) for name in names)
        return any(map(guards.CHUNK_NAME.fullmatch, names))

    def discard(self, key: str) -> None:
        """Remove an array that could not be read to its end."""
        _remove(self.folder / key)

    def finish(self, documents: Mapping[str, Json], record: Json) -> int:
        """Write the metadata, flush it all to disk, mark the store finished and return its size."""
        _remove(self.folder / guards.SCRATCH_NAME)
        for key in filter(None, documents):
            (folder := self.folder / key).mkdir(exist_ok=True)
            (folder / format.METADATA).write_bytes(format.serialize(documents[key]))
        root = self.folder / format.METADATA
        nbytes = flush_tree(self.folder) - root.stat().st_size
        self._write_root(documents, {"finished": True, **quoted(record)})
        flush(self.folder.parent)
        return nbytes + root.stat().st_size

    def _write_root(self, documents: Mapping[str, Json], mark: Json) -> None:
        document = format.root_document(documents, self._mark | mark)
        with WholeFile(self.folder / format.METADATA, flush=True) as file:
            file.write(format.serialize(document))
        flush(self.folder)

    def _choose_folder(self) -> Path:
        is_taken = guards.holds_whole_store(self.path, overwrite=self._overwrite)
        return self._incoming if is_taken else self.path

    def _swap(self) -> None:
        self.path.rename(self._outgoing)
        self._incoming.rename(self.path)
        flush(self.path.parent)
        _remove(self._outgoing)

    def _undo_broken_swap(self) -> None:
        if self._outgoing.exists() and self._incoming.exists() and not self.path.exists():
            self._outgoing.rename(self.path)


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
