"""The place of a remote file or folder."""

import posixpath
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Self, TypeVar

from chunkflow.storage.remote.disk_cache import DiskCache
from chunkflow.storage.remote.loops import run
from chunkflow.storage.remote.service import Answer, Service, ShortReadError, Status

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class RemotePath:
    """It prints without credentials, and has those of `Path`'s methods that make sense for it.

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
        if status := run(self.find_status()):
            files = {"": status}
        else:
            files = run(self.files()) if self.service.can_list else {}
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

        return await self._request("read", request)

    async def status(self) -> Status:
        return await self._request("read", lambda: self.service.status(self.key))

    async def find_status(self) -> Status | None:
        with suppress(FileNotFoundError):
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
        """Take this path for a glob."""
        with suppress(FileNotFoundError):
            keys = await self._request("list", lambda: self.service.glob(self.key))
            return [replace(self, key=key) for key in keys]
        return []

    async def put(self, content: bytes) -> None:
        await self._request("write", lambda: self.service.put(self.key, content))

    async def upload(self, file: Path) -> None:
        await self._request("write", lambda: self.service.upload(file, self.key))

    async def copy_from(self, other: "RemotePath") -> None:
        await self._request("write", lambda: self.service.copy(other.key, self.key))

    async def delete(self) -> None:
        with suppress(FileNotFoundError):
            await self._request("delete", lambda: self.service.delete(self.key))

    async def _request(self, verb: str, request: Callable[[], Awaitable[T]]) -> T:
        return await self.service.persist(verb, self, request)


AnyPath = Path | RemotePath


def lies_in(path: AnyPath, other: AnyPath) -> bool:
    if isinstance(path, RemotePath):
        return path.is_relative_to(other)
    return isinstance(other, Path) and path.is_relative_to(other)
