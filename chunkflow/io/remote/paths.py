"""The place of a remote file or folder."""

import errno
import glob
import posixpath
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Self, TypeVar

from chunkflow.base.errors import DeniedError
from chunkflow.base.patterns import lineage
from chunkflow.io.remote.disk_cache import DiskCache
from chunkflow.io.remote.loops import run, together
from chunkflow.io.remote.service import (
    ZARR_DOCUMENTS,
    ZARR_NODES,
    Answer,
    Service,
    ShortReadError,
    Status,
    WebPageError,
)

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class RemotePath:
    """A file or folder with a service.

    It prints without credentials, and has those of `Path`'s methods that make sense for it.

    The others are requests, for `loops.run`.
    """

    service: Service = field(compare=False)
    before: str = field(compare=False)
    key: str
    site: str
    """What tells this server, account or store from others, however its URL is spelled."""
    after: str = field(default="", compare=False)
    """With `before`, what makes a URL of the key."""
    cache: DiskCache | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        is_store = not self.before.endswith("://")
        return self.before + (f"/{self.key}" if is_store and self.key else self.key) + self.after

    def __truediv__(self, name: str | Path) -> Self:
        key = posixpath.normpath(posixpath.join(self.key, PurePosixPath(name)))
        return replace(self, key="" if key == "." else key)

    @property
    def name(self) -> str:
        return posixpath.basename(self.key or self.before)

    @property
    def parent(self) -> Self:
        return replace(self, key=posixpath.dirname(self.key))

    @property
    def parents(self) -> Iterator[Self]:
        """Up to the bucket or host."""
        path = self
        while (path := path.parent).key.strip("/"):
            yield path

    @property
    def identity(self) -> str:
        return f"{self.site} {self.key}"

    def resolve(self) -> Self:
        return self

    def is_relative_to(self, other: object) -> bool:
        if not isinstance(other, RemotePath) or other != replace(self, key=other.key):
            return False
        return f"{self.key}/".startswith(other.key and f"{other.key}/")

    def is_file(self) -> bool:
        return run(self.find_status()) is not None

    def read_bytes(self) -> bytes:
        return run(self.get()).content

    def fingerprint(self) -> object:
        """Return what any write to this file or folder changes."""
        files = {}
        with suppress(DeniedError):  # as a folder is, to those who may not list
            if status := run(self.find_status()):
                files = {"": status}
            elif self.service.can_list:
                files = run(self.files())
        # Without versions, only the run that has this service can take the files for the same.
        is_known = files and all(version for _, version in files.values())
        return sorted(files.items()), "" if is_known else self.service.nonce

    async def get(self, start: int = 0, stop: int | None = None) -> Answer:
        """Read the whole file, or exactly a range of it; or its end, if `start` is negative."""

        async def request() -> Answer:
            answer = await self.service.get(self.key, start, stop)
            wanted, came = -start if stop is None else stop - start, len(answer.content)
            if wanted and came != wanted:
                size, _ = await self.service.status(self.key)
                if came > wanted or size >= (stop or wanted):  # else the file is that short
                    raise ShortReadError(f"{came:,} bytes came instead of {wanted:,}")
            return answer

        return await self._read(request)

    async def status(self) -> Status:
        return await self._read(lambda: self.service.status(self.key))

    async def find_status(self) -> Status | None:
        """Look for a file that need not be there. A web server has pages for folders."""
        with suppress(FileNotFoundError, WebPageError):
            return await self.status()
        return None

    async def files(self) -> dict[str, Status]:
        """Return all that lie below this folder, by their paths from it."""
        with suppress(FileNotFoundError):
            found = await self._request("list", lambda: self.service.files(self.key))
            return {key[len(self.key) :].lstrip("/"): status for key, status in found.items()}
        return {}

    async def names(self) -> list[str]:
        with suppress(FileNotFoundError):
            return await self._request("list", lambda: self.service.names(self.key))
        return []

    async def matches(self) -> list[Self]:
        """Take this path for a glob.

        fsspec's own skips a folder whose listing fails, and asks in a way that S3 Express refuses.
        """
        if not self.service.can_list:
            return []
        parts = self.key.split("/")
        fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
        return await replace(self, key="/".join(parts[:fixed]))._matches_below(parts[fixed:])

    async def _matches_below(self, parts: list[str]) -> list[Self]:
        from fsspec.utils import glob_translate

        if not parts:
            return [self]
        if parts[0] == "**":
            names = {name for file in await self.files() for name in lineage(file) if name}
            pattern, rest = glob_translate("/".join(parts)), []
        else:
            names, pattern, rest = set(await self.names()), glob_translate(parts[0]), parts[1:]
        chosen = sorted(name for name in names if re.match(pattern, name))
        found = await together((self / name)._matches_below(rest) for name in chosen)
        return [path for paths in found for path in paths]

    async def put(self, content: bytes) -> None:
        await self._request("write", lambda: self.service.put(self.key, content))

    async def upload(self, file: Path) -> None:
        await self._request("write", lambda: self.service.upload(file, self.key))

    async def copy_from(self, other: "RemotePath") -> None:
        await self._request("write", lambda: self.service.copy(other.key, self.key))

    async def delete(self) -> None:
        with suppress(FileNotFoundError):
            await self._request("delete", lambda: self.service.delete(self.key))

    async def _read(self, request: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._request("read", request)
        except DeniedError:
            if self.name in ZARR_DOCUMENTS and await self._is_denied_for_absence():
                raise FileNotFoundError(errno.ENOENT, "it does not exist", str(self)) from None
            raise

    async def _is_denied_for_absence(self) -> bool:
        """Those who may not list are denied a missing file.

        That is taken to be the cause if another document of the same Zarr node can be read. It is
        never assumed of a chunk, which would turn a denial into fill values.
        """
        with suppress(DeniedError):
            if self.service.can_list and await self.parent.names():
                return False
        for other in (self.parent / name for name in ZARR_NODES if name != self.name):
            with suppress(DeniedError, FileNotFoundError):
                await other._request("read", partial(self.service.status, other.key))
                return True
        return False

    async def _request(self, verb: str, request: Callable[[], Awaitable[T]]) -> T:
        return await self.service.with_retries(verb, self, request)
