"""Remote Zarr arrays with common codecs. All the chunks of a call are asked for at once."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from chunkflow.base.errors import DeniedError, SourceError
from chunkflow.io.remote.loops import run, together
from chunkflow.io.remote.paths import RemotePath
from chunkflow.io.remote.spans import Snapshot, Span, read_spans
from chunkflow.model.arrays import Buffer
from chunkflow.model.forms import Values
from chunkflow.plans.regions import Index
from chunkflow.store.read.direct import DirectArray
from chunkflow.store.read.remote_folder import RemoteFolder
from chunkflow.store.spec import shards
from chunkflow.store.spec.codecs import DamagedChunkError, verified


class _Shard(NamedTuple):
    """The index of a remote file, and the version that it was read from."""

    file: Snapshot
    places: shards.Places
    read_at: int
    """Whether it belongs to the store that was opened shows only after this moment."""


@dataclass(eq=False, kw_only=True)
class RemoteArray(DirectArray):
    """Chunks fetched from a service many at a time, with neighbours in one request."""

    folder: RemoteFolder
    _shards: dict[Index, asyncio.Future[_Shard | None]] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_shards": {}}

    def fetch_chunks(self, indices: Sequence[Index]) -> list[Buffer | None]:
        places = list(map(self._locate, indices))
        self._check_not_rewritten()
        try:
            return self._fetch(places)
        except SourceError:
            changed = {
                file
                for file, _ in places
                if self.history or (self.folder.store_id and self._may_change(file))
            }
            if not changed:
                raise
        for file in changed:  # a writer may have appended since their indexes were read
            self._shards.pop(file, None)
        return self._fetch(places, uses_cache=False)

    def _fetch(
        self, places: list[tuple[Index, Index]], *, uses_cache: bool = True
    ) -> list[Buffer | None]:
        files = [file for file, _ in places]
        # A file that is one chunk takes one request, unless the disk cache has to know its version.
        if self.shards or self.folder.path.cache:
            parts, listed = self._from_shards(places, uses_cache)
        else:
            parts, listed = run(self._whole_files(files)), [self.checksum or 0] * len(files)
        return list(map(self._checked, files, parts, listed))

    def stored_sizes(self, indices: Sequence[Index]) -> list[int] | None:
        if not self.shards:
            return None
        places = list(map(self._locate, indices))
        found = self._shards_of({file for file, _ in places})
        spans = (self._span(file, found[file], inner) for file, inner in places)
        return [span.size if span else 0 for span in spans]

    def measure_stored(self) -> int:
        if self.folder.can_list:
            return super().measure_stored()
        found = run(together(self._path(file).find_status() for file in self.files()))
        return sum(status.size for status in found if status)

    def _held(self, file: Index) -> Values:
        if (shard := run(self._shard(file))) is None:
            raise self._missing(self._file_key(file))
        return np.asarray(shard.places["offset"] != shards.ABSENT)

    def _from_shards(
        self, places: list[tuple[Index, Index]], uses_cache: bool
    ) -> tuple[list[bytes | None], list[int]]:
        """Return the chunks, and the checksums that are listed for them."""
        found, folder = self._shards_of({file for file, _ in places}), self.folder
        with folder.confirming(max((s.read_at for s in found.values() if s), default=-1)):
            spans = [self._span(file, found[file], inner) for file, inner in places]
            wanted = list(filter(None, spans))
            has_versions = all(span.file.version for span in wanted)
            source = folder.store_id or (folder.path.identity if has_versions else None)
            if source and not has_versions:  # only this tells of rows that were appended
                source += f" {self.history.last if self.history else self.shape[:1]}"
            listed = [s.places.item(inner)[2] if (s := found[f]) else 0 for f, inner in places]
            is_sound = partial(self._is_sound, set(listed))
            source = source if uses_cache else None
            parts = iter(read_spans(wanted, source, folder.confirm, is_sound))
        return [span and next(parts) for span in spans], listed

    def _shards_of(self, files: set[Index]) -> dict[Index, _Shard | None]:
        tasks = {file: self._shards.get(file) for file in files}
        found = {
            file: task.result() for file, task in tasks.items() if task and _has_succeeded(task)
        }
        if missing := list(files - found.keys()):
            found.update(zip(missing, run(together(map(self._shard, missing))), strict=True))
        return found

    def _span(self, file: Index, shard: _Shard | None, inner: Index) -> Span | None:
        offset, size, _ = shard.places.item(inner) if shard else (shards.ABSENT, 0, 0)
        if shard and offset != shards.ABSENT:
            return Span(shard.file, offset, size)
        if shard:
            self._require_sparse(file)
        return None

    async def _shard(self, file: Index) -> _Shard | None:
        """Return a shard's index, which all who want it at the same time fetch together."""
        task = self._shards.get(file)
        if task and _has_succeeded(task):
            return task.result()
        if task is None or task.done() or task.get_loop() is not asyncio.get_running_loop():
            if len(self._shards) >= self._most_indexes:
                self._shards.clear()
            task = self._shards[file] = asyncio.ensure_future(self._open_shard(file))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)

    async def _open_shard(self, file: Index) -> _Shard | None:
        path, shard = self._path(file), None
        try:
            if self.shards:
                grid, is_stamped = self._shard_grid, bool(self.history)
                content, version = await path.get(-shards.tail_nbytes(grid, is_stamped))
                index, stamp = shards.parse_tail(content, grid, is_stamped)
                root = await self.folder.root() if self._is_unforeseen(file, stamp) else None
                self._require_stamp(file, stamp, root)
            else:
                size, version = await path.status()
                index = shards.one_chunk(size, self.checksum)
            shard = _Shard(Snapshot(path, version), index, time.perf_counter_ns())
        except FileNotFoundError:
            pass
        except DeniedError:  # as a shard that was never written is, to those who may not list
            if self.written is None or self._must_exist(file):
                raise
        except DamagedChunkError as error:
            await self.folder.confirm_store()
            raise self._damaged(path, error) from None
        if shard is None or self.written is not None:
            await self.folder.confirm_store()
        self._check_presence(file, is_there=shard is not None)
        return shard

    async def _whole_files(self, files: list[Index]) -> list[bytes | None]:
        async def content_of(file: Index) -> bytes | None:
            with suppress(FileNotFoundError):
                return (await self._path(file).get()).content
            return None

        parts = await together(map(content_of, files))
        if self.folder.store_id or None in parts:
            await self.folder.confirm_store()
        for file, part in zip(files, parts, strict=True):
            self._check_presence(file, is_there=part is not None)
        return parts

    def _checked(self, file: Index, part: bytes | None, listed: int) -> Buffer | None:
        try:
            return None if part is None else self._verified(part, listed)
        except DamagedChunkError as error:
            self.folder.check_still_there()
            raise self._damaged(self._path(file), error) from None

    def _is_sound(self, listed: set[int], part: bytes) -> bool:
        if self._lists_checksums and shards.checksum_in(part) not in listed:
            return False
        with suppress(DamagedChunkError):
            return bool(verified(part) if self.codec.checksummed else part)
        return False

    def _path(self, file: Index) -> RemotePath:
        return self.folder.path / self._file_key(file)


def _has_succeeded(task: asyncio.Future[Any]) -> bool:
    return task.done() and not task.cancelled() and not task.exception()
