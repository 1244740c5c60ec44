"""Any file system of fsspec as a service."""

import asyncio
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.utils import tokenize

from chunkflow.io.remote.loops import Loop
from chunkflow.io.remote.service import Answer, Service, Status, http_status

# By the names that the file systems give them, the surest first.
_VERSIONS = ("ETag", "generation", "etag", "mtime", "LastModified", "last_modified", "created")

# Clients last as long as their process, so that jobs share connections.
_clients: dict[tuple[Loop, str], asyncio.Future[Any]] = {}


class FileSystem(Service):
    """A service through fsspec. A key is a path as the file system spells it."""

    def __init__(self, url: str, kind: Any, options: Mapping[str, Any]) -> None:
        in_url = kind._get_kwargs_from_urls(url.split("::")[0])
        super().__init__([options, in_url, url.partition("?")[2] if "::" in url else ""])
        self._url, self._options = url, dict(options)
        is_chained = "::" in url
        self._is_async = self.can_copy = kind.async_impl and not is_chained
        # The client of a chained URL, such as that of a zip file, keeps what it has read.
        self._token = self.nonce if is_chained else tokenize(kind, in_url, options)

    async def _client(self) -> Any:
        key = (loop := asyncio.get_running_loop()), self._token
        if key not in _clients or (_clients[key].done() and _clients[key].exception()):
            _clients[key] = loop.run_in_executor(None, self._connect, loop)
        return await asyncio.shield(_clients[key])

    def _connect(self, loop: Loop) -> Any:
        own = {"loop": loop, "use_listings_cache": False} if self._is_async else {}
        client = fsspec.url_to_fs(self._url, **self._options | own, skip_instance_cache=True)[0]
        # At its exit, a forked child would wait for its parent's loop to close the client.
        for reference in weakref.getweakrefs(client) if hasattr(os, "fork") else ():
            if isinstance(closing := reference.__callback__, weakref.finalize):
                os.register_at_fork(after_in_child=closing.detach)
        return client

    async def _call(self, method: str, *arguments: object, **options: object) -> Any:
        client = await self._client()
        if self._is_async:
            return await getattr(client, f"_{method}")(*arguments, **options)
        client.invalidate_cache()
        return await asyncio.to_thread(getattr(client, method), *arguments, **options)

    async def get(self, key: str, start: int, stop: int | None) -> Answer:
        version = None
        if start < 0:  # not every file system counts from the end
            stop, version = await self.status(key)
            start = max(0, stop + start)
        try:
            answer = Answer(b"") if start == stop else await self._read(key, start, stop)
        except Exception as error:
            if http_status(error) != 416:
                raise
            answer = Answer(b"")  # the range lies past the end
        return Answer(answer.content, version or answer.version)

    async def _read(self, key: str, start: int, stop: int | None) -> Answer:
        bounds = {} if stop is None else {"start": start, "end": stop}
        return Answer(await self._call("cat_file", key, **bounds))

    async def status(self, key: str) -> Status:
        if (facts := await self._call("info", key))["type"] == "directory":
            raise FileNotFoundError(key)
        return status_of(facts)

    async def files(self, key: str) -> dict[str, Status]:
        found = await self._call("find", key, detail=True)
        return {
            name: status_of(found[name])
            for name in found  # for a file, adlfs gives a list
            if name.startswith(f"{key}/" if key else "") and not name.endswith("/")
        }

    async def names(self, key: str) -> list[str]:
        found = (name.rstrip("/") for name in await self._call("ls", key, detail=False))
        return [name.rpartition("/")[2] for name in found if name != key]

    async def put(self, key: str, content: bytes) -> None:
        await self._make_folder_for(key)
        await self._call("pipe_file", key, content)

    async def delete(self, key: str) -> None:
        await self._call("rm_file", key)

    async def drop_if_empty(self, key: str) -> None:
        if not self._is_async:
            with suppress(OSError):
                await self._call("rmdir", key)

    async def copy(self, key: str, to: str) -> None:
        await self._make_folder_for(to)
        try:
            await self._call("cp_file", key, to)
        except NotImplementedError:
            await super().copy(key, to)

    async def upload(self, file: Path, key: str) -> None:
        await self._make_folder_for(key)
        await self._call("put_file", str(file), key)

    async def _make_folder_for(self, key: str) -> None:
        """Object stores have no folders, and would make a bucket of a misspelled name."""
        if not self._is_async:
            await self._call("makedirs", key.rpartition("/")[0], exist_ok=True)


def status_of(facts: Mapping[str, Any]) -> Status:
    version = next((str(facts[name]).strip('"') for name in _VERSIONS if facts.get(name)), None)
    return Status(facts["size"], version)
