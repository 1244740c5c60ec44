"""Reading the files of a remote store, and making sure that they are all of one store."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

from zarr.abc.store import Store

from chunkflow.base.errors import DeniedError, SourceError
from chunkflow.io.paths import files_below
from chunkflow.io.remote.loops import PerLoop, run, start
from chunkflow.io.remote.paths import RemotePath
from chunkflow.io.remote.service import Answer
from chunkflow.io.remote.spans import Snapshot, confirm_each
from chunkflow.io.remote.stores import PathStore
from chunkflow.model.forms import Json
from chunkflow.store.read.folder import Folder
from chunkflow.store.spec.format import METADATA, NODE_NAMES, parse_document, root_mark


class RemoteFolder(Folder):
    """A store with a service.

    Nothing can be held open, so the store is looked at again after reads.
    """

    path: RemotePath

    def __init__(self, path: RemotePath, store_id: str | None, root: Answer | None = None) -> None:
        """`root` is the store's document, if that has just been read."""
        super().__init__(path, store_id)
        self._turns = PerLoop[asyncio.Lock]()
        self._confirmed_at = 0
        self._root_version = root.version if root else None
        self._known = {METADATA: root.content} if root else {}

    @cached_property
    def can_list(self) -> bool:
        """A store has its document at least, so a server that lists nothing is not believed."""
        with suppress(DeniedError):
            return self.path.service.can_list and bool(run(self.path.names()))
        return False

    def for_zarr(self) -> Store:
        return PathStore(self.path, self._known)

    def keys_below(self, key: str) -> Iterable[str]:
        return files_below(self.path / key) if self.can_list else ()

    def check_still_there(self) -> None:
        run(self.confirm_store())

    async def confirm(self, files: Sequence[Snapshot]) -> None:
        """Make sure that what has been read until now was of the store that was opened."""
        await (self.confirm_store() if self.store_id else confirm_each(files))

    async def confirm_store(self) -> None:
        """Another program's has no mark, so it only has to be there."""
        await self._confirm(time.perf_counter_ns())

    @contextmanager
    def confirming(self, moment: int) -> Iterator[None]:
        """Do that for what was read until a moment of `perf_counter_ns`, beside the block."""
        is_needed = self.store_id and self._confirmed_at <= moment
        answer = start(self._confirm(moment)) if is_needed else None
        try:
            yield
        finally:
            if answer:
                answer.result()

    async def _confirm(self, moment: int) -> None:
        """A conversion changes the root before any shard, so one look serves all who wait."""
        async with self._turns.here(asyncio.Lock):
            if self._confirmed_at <= moment:
                began_at = time.perf_counter_ns()
                if not await (self._has_our_mark() if self.store_id else self._has_metadata()):
                    raise self._replaced()
                self._confirmed_at = began_at

    async def root(self) -> Json:
        return parse_document((await (self.path / METADATA).get()).content, self.path)

    async def _has_metadata(self) -> bool:
        for name in sorted(NODE_NAMES, reverse=True):
            if await (self.path / name).find_status():
                return True
        return False

    async def _has_our_mark(self) -> bool:
        """The root's document may be megabytes long, so it is read only if it has changed."""
        root = self.path / METADATA
        with suppress(FileNotFoundError, SourceError):
            version = (await root.status()).version if self._root_version != "" else None
            if version and version == self._root_version:
                return True
            mark = root_mark(await self.root()) or {}
            if mark.get("id") == self.store_id:
                self._root_version = version or ""
                return True
        return False
