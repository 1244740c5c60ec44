"""A zarr `Store` as a service, and a service as a `Store` for zarr-python to read."""

import asyncio
import glob
import os
import pickle
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from zarr.abc.store import (
    ByteRequest,
    OffsetByteRequest,
    RangeByteRequest,
    Store,
    SuffixByteRequest,
)
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, MemoryStore

from chunkflow.base.errors import UsageError
from chunkflow.io.remote import loops
from chunkflow.io.remote.service import Answer, Service, ShortReadError, Status

if TYPE_CHECKING:
    from chunkflow.io.remote.paths import RemotePath

T = TypeVar("T")

_TAIL_NBYTES = 64


def innermost(store: Store) -> Store:
    """Look through wrappers."""
    inner = getattr(store, "_store", None)
    return innermost(inner) if isinstance(inner, Store) else store


class StoreService(Service):
    """A user's zarr `Store`, asked as any service is.

    A store tells no versions, so only a chunkflow store's mark can show that it has changed.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(getattr(getattr(innermost(store), "fs", None), "storage_options", None))
        self.can_list = store.supports_listing
        self.can_write = not store.read_only and store.supports_deletes and self.can_list
        # An FsspecStore deletes all that a key matches.
        self._takes_globs = isinstance(inner := innermost(store), FsspecStore)
        self.can_write &= not (self._takes_globs and glob.has_magic(getattr(inner, "path", "")))
        # Icechunk keeps metadata its own way, and has no room for other files.
        self.can_write &= store.supports_consolidated_metadata
        # Others measure a file by reading it.
        self._knows_sizes = type(inner).getsize is not Store.getsize
        self._stores = {os.getpid(): store}
        self._zarr_loop = loops.PerLoop[asyncio.Future[loops.Loop]]()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store,)

    @property
    def _store(self) -> Store:
        """A forked child gets a copy, which shares no connection or open file with its parent."""
        if (process := os.getpid()) not in self._stores:
            store = next(iter(self._stores.values()))
            is_shared = not isinstance(innermost(store), MemoryStore)
            self._stores[process] = pickle.loads(pickle.dumps(store)) if is_shared else store
        return self._stores[process]

    async def _run(self, work: Coroutine[Any, Any, T]) -> T:
        """A store's connections belong to the loop on which zarr-python uses it."""
        find = asyncio.get_running_loop().run_in_executor
        loop = await asyncio.shield(self._zarr_loop.here(lambda: find(None, sync, _running_loop())))
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._opened(work), loop))

    async def _opened(self, work: Coroutine[Any, Any, T]) -> T:
        await self._store._ensure_open()
        return await work

    async def get(self, key: str, start: int, stop: int | None) -> Answer:
        if start < 0 and self._knows_sizes:  # Icechunk may send another part for a suffix
            stop = (await self.status(key)).size
            start = max(0, stop + start)
        part: ByteRequest | None = SuffixByteRequest(-start) if start < 0 else None
        part = part if stop is None else RangeByteRequest(start, stop)
        found = await self._run(self._store.get(key, default_buffer_prototype(), part))
        if found is None:
            raise FileNotFoundError(key)
        content = found.to_bytes()
        if part is None and content and not await self._is_whole(key, content):
            raise ShortReadError("its end is missing")
        return Answer(content)

    async def _is_whole(self, key: str, content: bytes) -> bool:
        """Nothing else would show that a file has come short."""
        if self._knows_sizes:
            return (await self.status(key)).size == len(content)
        tail = content[-_TAIL_NBYTES:]
        return (await self.get(key, -len(tail), None)).content == tail

    async def status(self, key: str) -> Status:
        """For a missing key, Icechunk raises a `KeyError` or gives size 0."""
        if not key:
            raise FileNotFoundError(key)
        with suppress(FileNotFoundError, KeyError):  # a wrapper would read the file to measure it
            if size := await self._run(innermost(self._store).getsize(key)):
                return Status(size, None)
        with suppress(KeyError):
            if await self._run(self._store.exists(key)):
                return Status(await self._run(self._store.getsize(key)), None)
        raise FileNotFoundError(key)

    async def files(self, key: str) -> dict[str, Status]:
        prefix = key and f"{key}/"
        keys = [
            k
            for k in await self._run(_all(self._store.list_prefix(prefix)))
            if k.startswith(prefix)
        ]
        return {key: await self.status(key) for key in keys}

    async def names(self, key: str) -> list[str]:
        return await self._run(_all(self._store.list_dir(key)))

    async def put(self, key: str, content: bytes) -> None:
        await self._run(self._store.set(key, default_buffer_prototype().buffer.from_bytes(content)))

    async def delete(self, key: str) -> None:
        await self._run(self._store.delete(glob.escape(key) if self._takes_globs else key))


async def _running_loop() -> loops.Loop:
    return asyncio.get_running_loop()


async def _all(keys: AsyncIterator[str]) -> list[str]:
    return [key async for key in keys]


class PathStore(Store):
    """Gives zarr-python the retries, and the errors without credentials."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, path: "RemotePath", known: dict[str, bytes]) -> None:
        """`known` has files that need not be fetched, the first time that they are asked for."""
        super().__init__(read_only=True)
        self._path, self._known = path, known

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PathStore) and other._path == self._path

    def __repr__(self) -> str:
        return str(self._path)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if byte_range is None and (content := self._known.pop(key, None)):
            return prototype.buffer.from_bytes(content)
        path = self._path / key
        try:
            match byte_range:
                case RangeByteRequest(start, stop):
                    request = path.get(start, stop)
                case SuffixByteRequest(size):
                    request = path.get(-size)
                case OffsetByteRequest(start):
                    request = path.get(start, (await _wait(path.status())).size)
                case _:
                    request = path.get()
            return prototype.buffer.from_bytes((await _wait(request)).content)
        except FileNotFoundError:
            return None

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await loops.together(self.get(key, prototype, part) for key, part in key_ranges)

    async def exists(self, key: str) -> bool:
        return await _wait((self._path / key).find_status()) is not None

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in await _wait((self._path / prefix).files()):
            yield f"{prefix.rstrip('/')}/{key}".lstrip("/")

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await _wait((self._path / prefix).names()):
            yield name

    async def set(self, key: str, value: Buffer) -> None:
        raise UsageError(f"{self._path} is open for reading only.")

    async def delete(self, key: str) -> None:
        raise UsageError(f"{self._path} is open for reading only.")


async def _wait(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(loops.start(work))
