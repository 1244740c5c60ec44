"""What every kind of remote storage offers, and the retries and errors that they share."""

import asyncio
import errno
import logging
import random
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from chunkflow.base.errors import ChunkflowError, DeniedError, RemoteError
from chunkflow.io.remote.loops import MOST_REQUESTS, PerLoop
from chunkflow.io.remote.redaction import redact

T = TypeVar("T")

PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)
"""The seconds between attempts, before they are spread at random."""

ZARR_NODES = ("zarr.json", ".zarray", ".zgroup")
ZARR_DOCUMENTS = (*ZARR_NODES, ".zattrs", ".zmetadata")
"""Readers of Zarr ask for these without knowing which of them exist."""

_DENIED = (401, 403)
_PASSING_CLIENT_ERRORS = (408, 429)
_LASTING_ERRORS = (ValueError, TypeError, ImportError, NotImplementedError)
_LASTING_CODES = (errno.EINVAL, errno.ENOSPC, errno.EROFS, errno.EDQUOT)
# Not the shared generator, from which the user's seeded program draws.
_jitter = random.SystemRandom()
_log = logging.getLogger(__name__)


class Status(NamedTuple):
    """What a service tells of a file without sending it."""

    size: int
    version: str | None
    """What changes with each write of the file, if the service has such a thing."""


class Answer(NamedTuple):
    """The bytes that a read has brought."""

    content: bytes
    version: str | None = None
    """That of the file as it was read, or shortly before, if the service said."""


class ShortReadError(OSError):
    """Another number of bytes came than were asked for."""


class WebPageError(RemoteError):
    """A server has sent a page for people, where a file was asked for."""


class Service(ABC):
    """Files by key. Any method may raise `FileNotFoundError`, or its client's own errors."""

    can_list = True
    can_write = True
    can_copy = False
    """Whether it copies a file without sending it here."""

    def __init__(self, options: object = None) -> None:
        self.nonce = uuid.uuid4().hex
        self._secrets = options
        self._slots = PerLoop[asyncio.Semaphore]()

    @abstractmethod
    async def get(self, key: str, start: int, stop: int | None) -> Answer:
        """Read from `start` to `stop`; or to the end, from 0 or from before the end if negative."""

    @abstractmethod
    async def status(self, key: str) -> Status: ...

    async def files(self, key: str) -> dict[str, Status]:
        """Return all that lie below a key, by their whole keys."""
        raise NotImplementedError

    async def names(self, key: str) -> list[str]:
        """Return the names of the files and folders just below a key."""
        raise NotImplementedError

    async def put(self, key: str, content: bytes) -> None:
        raise NotImplementedError

    async def delete(self, key: str) -> None:
        raise NotImplementedError

    async def drop_if_empty(self, key: str) -> None:
        """Remove a folder, where there are such things."""
        return

    async def copy(self, key: str, to: str) -> None:
        await self.put(to, (await self.get(key, 0, None)).content)

    async def upload(self, file: Path, key: str) -> None:
        await self.put(key, await asyncio.to_thread(file.read_bytes))

    async def with_retries(
        self, verb: str, shown: object, request: Callable[[], Awaitable[T]]
    ) -> T:
        """Make a request until it succeeds, or fails for a reason that will not pass."""
        pauses = iter(PAUSES)
        while True:
            try:
                async with self._slots.here(lambda: asyncio.Semaphore(MOST_REQUESTS)):
                    return await request()
            except ChunkflowError:
                raise
            except Exception as error:
                pause = None if _is_lasting(error) else next(pauses, None)
                cause = redact(f"{type(error).__name__}: {error}", self._secrets).rstrip(". :")
                failure = _explain(verb, str(shown), cause, error)
            if pause is None:
                raise failure  # outside the handler, as the client's error may show credentials
            _log.info("Trying again to %s %s (%s).", verb, str(shown), cause)
            await asyncio.sleep(pause * _jitter.uniform(0.5, 1.5))


def _explain(verb: str, shown: str, cause: str, error: Exception) -> Exception:
    if _is_missing(error):
        return FileNotFoundError(errno.ENOENT, "it does not exist", shown)
    failure = f"Cannot {verb} {shown} ({cause})."
    if _is_denied(error):
        return DeniedError(
            f"{failure} Check the credentials, in storage_options or the environment, and "
            "what they allow. Without the right to list, a file that does not exist is "
            "denied too."
        )
    if _is_lasting(error):
        return RemoteError(f"{failure} Check the URL and storage_options.")
    return RemoteError(
        f"{failure} It failed {len(PAUSES) + 1} times. Check the address and the network."
    )


def http_status(error: Exception) -> int:
    holders = error, getattr(error, "response", None)
    found = (getattr(h, name, None) for h in holders for name in ("status", "status_code", "code"))
    return next((status for status in found if isinstance(status, int)), 0)


def _is_missing(error: Exception) -> bool:
    kinds = FileNotFoundError | NotADirectoryError | IsADirectoryError
    return isinstance(error, kinds) or http_status(error) == 404


def _is_denied(error: Exception) -> bool:
    lacks_keys = any(word in type(error).__name__ for word in ("Credential", "Authentication"))
    return lacks_keys or isinstance(error, PermissionError) or http_status(error) in _DENIED


def _is_lasting(error: Exception) -> bool:
    status = http_status(error)
    return (
        _is_missing(error)
        or _is_denied(error)
        or isinstance(error, _LASTING_ERRORS)
        or getattr(error, "errno", None) in _LASTING_CODES
        or (400 <= status < 500 and status not in _PASSING_CLIENT_ERRORS)
    )
