"""A new store on a local disk."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from chunkflow.io.durability import explaining_errors, flush, flush_tree, locked
from chunkflow.io.remote.paths import AnyPath
from chunkflow.model.forms import Json
from chunkflow.store.spec import format
from chunkflow.store.spec.names import quoted
from chunkflow.store.spec.shards import WholeFile
from chunkflow.store.write import guards
from chunkflow.store.write.destinations import LocalDestination
from chunkflow.store.write.target import ConversionIdentity, Target


class LocalTarget(Target):
    """One that replaces another is built beside it, and the two change places at the end."""

    path: Path
    folder: Path
    shares_scratch = True

    def __init__(self, path: Path, sources: Sequence[AnyPath], *, overwrite: bool) -> None:
        super().__init__(path, overwrite)
        self._incoming, self._outgoing = format.stand_ins(path)
        guards.check_apart(path, sources, (self._incoming, self._outgoing))
        with explaining_errors(path):
            self.folder = self._choose_folder()

    def empty_scratch_folder(self) -> Path:
        _remove(folder := self.folder / guards.SCRATCH_NAME / "array")
        folder.mkdir(parents=True)
        return folder

    def destination(self, *, on_cluster: bool) -> LocalDestination:
        return LocalDestination(self.folder, self.is_resumed, self.probe() if on_cluster else None)

    def probe(self) -> Path:
        """Return the folder through which a cluster writes for this run, and for no later one."""
        folder: Path = self.folder / guards.SCRATCH_NAME / self._run
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _remove_scratch(self) -> None:
        scratch = self.folder / guards.SCRATCH_NAME
        if scratch.is_symlink():  # in a stranger's store, it may lead to anything
            scratch.unlink()
        for folder in list(scratch.glob("*/")):  # shuts out the tasks that still run on a cluster
            folder.rename(scratch / uuid.uuid4().hex)
        _remove(scratch)

    @contextmanager
    def building(self, job: ConversionIdentity) -> Iterator[None]:
        with explaining_errors(self.path), ExitStack() as locks:
            undo_broken_swap(self.path)
            is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            locks.enter_context(locked(self.path, self.path))
            self.folder = self._choose_folder()
            for leftover in {self._outgoing, self._incoming} - {self.folder}:
                _remove(leftover)
            self.folder.mkdir(exist_ok=True)
            if self.folder != self.path:
                locks.enter_context(locked(self.folder, self.path))
            self._remove_scratch()
            self._take_over(job)
            try:
                self._write_root({"": format.group_document({})}, {"finished": False})
                yield
            except BaseException:
                self._remove_scratch()
                is_in_place = self.folder == self.path
                is_finished = is_in_place and (guards.mark_of(self.path) or {}).get("finished")
                if not is_finished and not self._has_shards():
                    self._empty()
                    if (is_new or not is_in_place) and not any(self.folder.iterdir()):
                        self.folder.rmdir()
                raise
            if self.folder != self.path:
                self._swap()

    def _has_shards(self) -> bool:
        names = (name for _, _, names in os.walk(self.folder) for name in names)
        return any(map(guards.CHUNK_NAME.fullmatch, names))

    def discard(self, key: str) -> None:
        _remove(self.folder / key)

    def finish(self, documents: Mapping[str, Json], record: Json) -> int:
        self._remove_scratch()
        documents = format.as_stored(documents)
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
        # The swap needs no right to the old store, but deleting it afterwards does.
        folders = (folder for folder, _, _ in os.walk(self.path))
        if is_taken and not all(os.access(folder, os.W_OK) for folder in folders):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return self._incoming if is_taken else self.path

    def _swap(self) -> None:
        for stranger in list(guards.strangers_in(self.path, in_array=False)):  # put there meanwhile
            (moved := self._incoming / stranger.relative_to(self.path)).parent.mkdir(
                parents=True, exist_ok=True
            )
            stranger.rename(moved)
        self.path.rename(self._outgoing)
        self._incoming.rename(self.path)
        flush(self.path.parent)
        _remove(self._outgoing)

    def _empty(self) -> None:
        strangers = guards.strangers_in(self.folder, in_array=True)
        kept = {self.folder / stranger.relative_to(self.folder).parts[0] for stranger in strangers}
        for entry in sorted(
            set(self.folder.iterdir()) - kept, key=lambda entry: entry.name == format.METADATA
        ):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()


def undo_broken_swap(path: Path) -> None:
    """Put back the old store, if its replacement was killed between the two renames."""
    incoming, outgoing = format.stand_ins(path)
    if outgoing.exists() and incoming.exists() and not path.exists():
        outgoing.rename(path)


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
