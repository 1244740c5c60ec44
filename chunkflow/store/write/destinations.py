"""Where the tasks of a conversion put their shards. Each pickles, for the workers of a cluster."""

import io
from collections import deque
from collections.abc import Collection, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from chunkflow.base.errors import TargetError
from chunkflow.base.patterns import lineage
from chunkflow.io.durability import flush
from chunkflow.io.paths import AnyPath, delete_files, end_of, files_below, remove_folder
from chunkflow.io.remote.loops import run
from chunkflow.io.remote.paths import RemotePath
from chunkflow.model.arrays import Buffer
from chunkflow.model.forms import Json
from chunkflow.plans.regions import Shape
from chunkflow.store.spec.codecs import DamagedChunkError
from chunkflow.store.spec.format import read_root_mark
from chunkflow.store.spec.shards import (
    PARTIAL_SUFFIX,
    WholeFile,
    Writable,
    checked_tail,
    chunks_in,
    tail_nbytes,
)
from chunkflow.store.spec.stamps import StampCheck
from chunkflow.store.write.guards import refuse_symbolic_links


class Destination(Protocol):
    """The files of a store, for the run that has the right to write them."""

    @property
    def folder(self) -> AnyPath: ...

    def create(self, key: str) -> AbstractContextManager[Writable]:
        """Begin a file, which takes its name only when it is whole."""

    def has(self, key: str, grid: Shape, check: StampCheck | None) -> bool:
        """Whether an earlier run has written this shard."""

    def chunks(
        self, key: str, grid: Shape, check: StampCheck | None
    ) -> Generator[Buffer, None, None]: ...

    def flush(self, key: str) -> None:
        """Wait for a file to reach the disk, if this machine has yet to see to that."""

    def delete(self, keys: Collection[str]) -> None: ...

    def discard(self, key: str) -> None:
        """Delete a folder and all in it."""


class LocalDestination(NamedTuple):
    """A folder on a disk, which a lock keeps for this run."""

    folder: Path
    is_resumed: bool
    drafts: Path | None
    """Where the workers of a cluster write a file before it takes its name."""
    created: set[str] | None = None
    """If given, each file is flushed as it is written, and its key is put here."""

    def create(self, key: str) -> WholeFile:
        if self.created is not None:
            refuse_symbolic_links(
                self.folder / own for own in (*lineage(key)[1:], key + PARTIAL_SUFFIX)
            )
            self.created.add(key)
        return WholeFile(self.folder / key, flush=self.created is not None, drafts=self.drafts)

    def has(self, key: str, grid: Shape, check: StampCheck | None) -> bool:
        """A power cut may have kept a whole shard off the disk."""
        if not self.is_resumed:
            return False
        try:
            deque(self.chunks(key, grid, check), maxlen=0)
        except (FileNotFoundError, DamagedChunkError):
            return False
        return True

    def chunks(
        self, key: str, grid: Shape, check: StampCheck | None
    ) -> Generator[Buffer, None, None]:
        with (self.folder / key).open("rb") as stream:
            yield from chunks_in(stream, grid, check)

    def flush(self, key: str) -> None:
        if self.created is None and not self.drafts:
            flush(self.folder / key)

    def delete(self, keys: Collection[str]) -> None:
        delete_files(self.folder, keys)

    def discard(self, key: str) -> None:
        remove_folder(self.folder / key)


class RemoteDestination(NamedTuple):
    """A folder with a service, which this run may lose to a later one."""

    folder: RemotePath
    is_resumed: bool
    claim: Json
    """What the root's record has for as long as this run may write."""

    @contextmanager
    def create(self, key: str) -> Iterator[Writable]:
        with io.BytesIO() as content:
            yield content
            self.require_ownership()
            run((self.folder / key).put(content.getvalue()))

    def has(self, key: str, grid: Shape, check: StampCheck | None) -> bool:
        if not self.is_resumed:
            return False
        try:
            checked_tail(end_of(self.folder / key, tail_nbytes(grid, bool(check))), grid, check)
        except (FileNotFoundError, DamagedChunkError):
            return False
        return True

    def chunks(
        self, key: str, grid: Shape, check: StampCheck | None
    ) -> Generator[Buffer, None, None]:
        return chunks_in(io.BytesIO((self.folder / key).read_bytes()), grid, check)

    def flush(self, key: str) -> None:
        return

    def delete(self, keys: Collection[str]) -> None:
        self.require_ownership()
        delete_files(self.folder, keys)

    def discard(self, key: str) -> None:
        self.delete([f"{key}/{name}" for name in files_below(self.folder / key)])

    def require_ownership(self) -> None:
        """Object stores have no locks, so a later run takes over, and this one stops."""
        mark = read_root_mark(self.folder) or {}
        if any(mark.get(key) != value for key, value in self.claim.items()):
            raise TargetError(
                f"Another run has taken over {self.folder}, or it was removed. Let one run write "
                "at a time."
            )
