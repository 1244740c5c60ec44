"""Where a new store is written, and how a stopped conversion finds its work there again."""

import errno
import logging
import os
import pickle
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from posixpath import basename
from tempfile import TemporaryDirectory
from typing import NamedTuple

from chunkflow.base.errors import ChunkflowError, TargetError
from chunkflow.io.durability import explaining_errors, flush, flush_tree, locked, no_bucket
from chunkflow.io.paths import AnyPath, delete_files, files_below, remove_folder
from chunkflow.io.remote.loops import run, run_in_groups
from chunkflow.io.remote.paths import RemotePath
from chunkflow.model.forms import Json
from chunkflow.store.spec import format
from chunkflow.store.spec.names import quoted
from chunkflow.store.spec.shards import WholeFile
from chunkflow.store.spec.stamps import WriterOpening
from chunkflow.store.write import guards
from chunkflow.store.write.destinations import Destination, LocalDestination, RemoteDestination

_PROBE = f"{guards.SCRATCH_NAME}.probe"
_COMPUTED = "computed"
_log = logging.getLogger(__name__)


class ConversionIdentity(NamedTuple):
    """Digests of all that decides what is in the shards."""

    sources: str
    contents: str
    options: str

    @classmethod
    def once(cls) -> "ConversionIdentity":
        """Return that of values which are computed, and need not come out the same again."""
        return cls(_COMPUTED, uuid.uuid4().hex, "")


class Target(ABC):
    """The path of a store to come."""

    folder: AnyPath
    """Where it is built: at that path, unless a whole store is there."""
    shares_scratch: bool
    """Whether the workers of a cluster can read the scratch folder."""

    def __init__(self, path: AnyPath, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self._mark: Json = {"id": uuid.uuid4().hex}
        self._run = uuid.uuid4().hex
        """What tells this run from those that it resumes, whose id it keeps."""
        self.is_resumed = False
        self.started_over = False
        """Whether the work of an earlier run was there, and of no use."""

    @property
    def opening(self) -> WriterOpening:
        return WriterOpening(self._mark["id"], self._mark["id"])

    @abstractmethod
    def building(self, job: ConversionIdentity) -> AbstractContextManager[None]:
        """Make an unfinished store in `folder`. If the job stops, its whole shards stay there."""

    @abstractmethod
    def destination(self, *, on_cluster: bool) -> Destination: ...

    @abstractmethod
    def probe(self) -> AnyPath:
        """Make something new in `folder`, which the workers of a cluster have to see."""

    def begin_scratch(self) -> None:
        """An unfinished store needs no note of its scratch folder."""
        return

    @abstractmethod
    def empty_scratch_folder(self) -> Path: ...

    def discard(self, key: str) -> None:
        """Remove an array that could not be read to its end."""
        self.destination(on_cluster=False).discard(key)

    @abstractmethod
    def finish(self, documents: Mapping[str, Json], record: Json) -> int:
        """Write the metadata, make it all durable, mark the store finished and return its size."""

    def _is_worth_resuming(self) -> bool:
        return self._mark["job"]["sources"] != _COMPUTED and self._has_shards()

    def _has_shards(self) -> bool:
        return any(format.CHUNK_NAME.fullmatch(basename(key)) for key in files_below(self.folder))

    @abstractmethod
    def _empty(self) -> None:
        """Delete the root's document last, so that what a kill leaves is known for a store."""

    def _take_over(self, job: ConversionIdentity) -> None:
        """Keep what an earlier run of this very job has written, and nothing else."""
        self._mark["job"] = job._asdict()
        mark = guards.mark_of(self.folder) or {}
        earlier = mark.get("job", {})
        self.is_resumed = earlier == self._mark["job"]
        if self.is_resumed:
            self._mark["id"] = str(mark.get("id"))  # the shards are stamped with it
            _log.info("Resuming the unfinished conversion into %s.", self.path)
            return
        self.started_over = self._has_shards()
        has_same_sources = earlier.get("sources") == job.sources
        is_stale = has_same_sources and earlier.get("contents") != job.contents
        is_stale |= earlier.get("sources") == _COMPUTED
        if self.started_over and not is_stale and not self._overwrite:
            difference = "with other options" if has_same_sources else "from another source"
            raise TargetError(
                f"{self.path} is an unfinished conversion {difference}. Run that one again to "
                "finish it, or start over with overwrite=True or --overwrite."
            )
        if self.started_over:
            _log.info("Starting %s over: its unfinished work is of another job.", self.path)
        self._empty()


def new_target(path: AnyPath, sources: Sequence[AnyPath], *, overwrite: bool) -> Target:
    if isinstance(path, RemotePath):
        return RemoteTarget(path, sources, overwrite=overwrite)
    return LocalTarget(path.resolve(), sources, overwrite=overwrite)


class LocalTarget(Target):
    """A new store on a disk.

    One that replaces another is built beside it, and the two change places at the end.
    """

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
        remove_folder(folder := self.folder / guards.SCRATCH_NAME / "array")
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
        remove_folder(scratch)

    @contextmanager
    def building(self, job: ConversionIdentity) -> Iterator[None]:
        with explaining_errors(self.path), ExitStack() as locks:
            undo_broken_swap(self.path)
            is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            locks.enter_context(locked(self.path, self.path))
            self.folder = self._choose_folder()
            for leftover in {self._outgoing, self._incoming} - {self.folder}:
                remove_folder(leftover)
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
                if not is_finished and not self._is_worth_resuming():
                    self._empty()
                    if (is_new or not is_in_place) and not any(self.folder.iterdir()):
                        self.folder.rmdir()
                raise
            if self.folder != self.path:
                self._swap()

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
        remove_folder(self._outgoing)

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


def undo_broken_swap(path: AnyPath) -> None:
    """Put back the old store, if its replacement was killed between the two renames."""
    if isinstance(path, Path):
        incoming, outgoing = format.stand_ins(path)
        if outgoing.exists() and incoming.exists() and not path.exists():
            outgoing.rename(path)


class RemoteTarget(Target):
    """A new store where there are no locks and no renaming: with a service, or in a zarr `Store`.

    One that replaces another is built inside it, and copied into place at the end.
    """

    path: RemotePath
    folder: RemotePath
    shares_scratch = False

    def __init__(self, path: RemotePath, sources: Sequence[AnyPath], *, overwrite: bool) -> None:
        super().__init__(path, overwrite)
        guards.check_apart(path, sources, ())
        is_taken = guards.holds_whole_store(path, overwrite=overwrite)
        self.folder = path / guards.SCRATCH_NAME if is_taken else path
        self._scratch = ExitStack()

    def destination(self, *, on_cluster: bool) -> RemoteDestination:
        return RemoteDestination(
            self.folder, self.is_resumed, {"editor": self._run, "finished": False}
        )

    def probe(self) -> RemotePath:
        """The path is copied before the file is made, as a store in memory would take it along."""
        path = self.folder / _PROBE
        copy: RemotePath = pickle.loads(pickle.dumps(path))
        run(path.put(b"?"))
        return copy

    def empty_scratch_folder(self) -> Path:
        self._scratch.close()
        return Path(self._scratch.enter_context(TemporaryDirectory(prefix="chunkflow-")))

    @contextmanager
    def building(self, job: ConversionIdentity) -> Iterator[None]:
        with explaining_errors(self.path), self._scratch:
            self._take_over(job)
            self._write_root(self.folder, self._mark)
            try:
                yield
            except BaseException:
                with suppress(ChunkflowError):  # the first error says more
                    self._require_ownership()
                    run((self.folder / _PROBE).delete())
                    if not self._is_worth_resuming():
                        self._empty()
                raise

    def _empty(self) -> None:
        delete_files(self.folder, set(self._keys()) - {format.METADATA})
        delete_files(self.folder, [format.METADATA])

    def _keys(self) -> Iterable[str]:
        """Return those of a store's files, and none that was put among them meanwhile."""
        names = {key: basename(key) for key in files_below(self.folder)}
        own = {*format.METADATA_NAMES, *format.LITTER, _PROBE}
        return [
            key for key, name in names.items() if name in own or format.CHUNK_NAME.fullmatch(name)
        ]

    def finish(self, documents: Mapping[str, Json], record: Json) -> int:
        self._require_ownership()
        if self.folder != self.path:
            self._move_into_place()
        documents = format.as_stored(documents)
        files = {f"{k}/{format.METADATA}": format.serialize(documents[k]) for k in documents if k}
        run_in_groups(partial((self.path / key).put, content) for key, content in files.items())
        sizes = {key: status.size for key, status in run(self.path.files()).items()}
        delete_files(
            self.path, scratch := {key for key in sizes if key.startswith(guards.SCRATCH_NAME)}
        )
        self._require_ownership()
        root = format.root_document(documents, self._mark | {"finished": True, **quoted(record)})
        run((self.path / format.METADATA).put(content := format.serialize(root)))
        return len(content) + sum(sizes[key] for key in sizes.keys() - scratch - {format.METADATA})

    def _move_into_place(self) -> None:
        """The root says which shards are there, so that the same call can go on after a kill."""
        staged, self.folder = self.folder, self.path
        self._write_root(self.path, {"id": self._mark["id"]})
        old = {key for key in self._keys() if not key.startswith(f"{guards.SCRATCH_NAME}/")}
        delete_files(self.path, old - {format.METADATA})
        self._write_root(self.path, self._mark)
        shards = run(staged.files()).keys() - {format.METADATA, _PROBE}
        copies = (partial((self.path / key).copy_from, staged / key) for key in shards)
        # A service that cannot copy has each shard pass through memory.
        run_in_groups(copies, None if self.path.service.can_copy else 1)

    def _require_ownership(self) -> None:
        self.destination(on_cluster=False).require_ownership()

    def _write_root(self, folder: RemotePath, mark: Json) -> None:
        claim = self.destination(on_cluster=False).claim
        root = format.root_document({"": format.group_document({})}, mark | claim)
        try:
            run((folder / format.METADATA).put(format.serialize(root)))
        except FileNotFoundError:
            raise no_bucket(self.path) from None
