"""S3 and the services that speak its protocol.

botocore takes several times as long to build a request as aiohttp takes to make it. So it signs a
URL for each file, and ranges are read from that. s3fs does all else, and all that fails this way.
"""

import asyncio
import atexit
import math
import os
import time
from collections.abc import Mapping
from concurrent.futures import wait
from typing import Any

import aiohttp
from yarl import URL

from chunkflow.io.remote.filesystems import FileSystem, status_of
from chunkflow.io.remote.http import has_proxy, request
from chunkflow.io.remote.loops import MOST_REQUESTS, Loop, PerLoop
from chunkflow.io.remote.service import Answer, Status

_SIGNED_SECONDS, _REST_SECONDS = 900, 60
# The buckets and access points of S3 Express.
_DIRECTORY_SUFFIXES = ("--x-s3", "--xa-s3")
_MOST_URLS = 1024
_PASSING_STATUSES = (429, 500, 502, 503, 504)
# Others may change how a request is to be made.
_PLAIN_OPTIONS = {"key", "secret", "token", "profile", "anon", "endpoint_url", "region_name"}

_sessions = PerLoop[aiohttp.ClientSession | None]()


class S3(FileSystem):
    """A service that reads from signed URLs. A key begins with its bucket."""

    def __init__(self, url: str, kind: Any, options: Mapping[str, Any]) -> None:
        # `with_retries` does the retrying.
        config = {"max_pool_connections": MOST_REQUESTS, "retries": {"total_max_attempts": 1}}
        self._is_express = kind._strip_protocol(url).partition("/")[0].endswith(_DIRECTORY_SUFFIXES)
        # S3 Express has a signature of its own, whose keys botocore renews in their last minute.
        config |= {} if self._is_express else {"signature_version": "s3v4"}
        self._reused_seconds = 30 if self._is_express else 300
        config |= dict(options.get("config_kwargs") or {})
        super().__init__(url, kind, {"max_concurrency": 1, **options, "config_kwargs": config})
        self._secrets = options
        given = {*options, *(options.get("client_kwargs") or ())} - {"client_kwargs"}
        self._signs_after = 0.0 if given <= _PLAIN_OPTIONS else math.inf
        self._urls: dict[str, tuple[float, URL]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_urls": {}}

    def _connect(self, loop: Loop) -> Any:
        client = super()._connect(loop)
        client.retries = 1
        return client

    async def get(self, key: str, start: int, stop: int | None) -> Answer:
        if time.time() < self._signs_after or (session := _sessions.here(_new_session)) is None:
            return await super().get(key, start, stop)
        try:
            content, status = await request(session, await self._signed(key), start, stop)
        except FileNotFoundError:
            raise
        except Exception as error:
            if _is_passing(error):
                raise
            answer = await super().get(key, start, stop)
            # The credentials have been renewed, or this bucket needs what only s3fs knows.
            self._urls.clear()
            self._signs_after = time.time() + _REST_SECONDS
            return answer
        return Answer(content, status.version)

    async def status(self, key: str) -> Status:
        """`info` would go on to look for a folder."""
        bucket, name, version = (await self._client()).split_path(key)
        if not name or version:
            return await super().status(key)
        try:
            facts = await self._call("call_s3", "head_object", Bucket=bucket, Key=name)
        except PermissionError:
            await self._read(key, 0, 1)  # only that answer gives a reason
            raise
        return Status(facts["ContentLength"], facts.get("ETag", "").strip('"') or None)

    async def _read(self, key: str, start: int, stop: int | None) -> Answer:
        try:
            return await super()._read(key, start, stop)
        except PermissionError as error:
            if "perform: s3:ListBucket" in str(error):  # which only a missing key would need
                raise FileNotFoundError(key) from None
            raise

    async def files(self, key: str) -> dict[str, Status]:
        """s3fs lists with an empty delimiter, and S3 Express takes none but a slash."""
        if not self._is_express:
            return await super().files(key)
        bucket, _, prefix = f"{key}/".partition("/")
        query, found = {"Bucket": bucket, "Prefix": prefix}, {}
        while True:
            page = await self._call("call_s3", "list_objects_v2", **query)
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):
                    found[f"{bucket}/{entry['Key']}"] = status_of(entry | {"size": entry["Size"]})
            if not page.get("IsTruncated"):
                return found
            query["ContinuationToken"] = page["NextContinuationToken"]

    async def _signed(self, key: str) -> URL:
        if (found := self._urls.get(key)) is None or time.time() > found[0]:
            if len(self._urls) >= _MOST_URLS:
                self._urls.clear()
            url = URL(await self._call("url", key, expires=_SIGNED_SECONDS), encoded=True)
            found = self._urls[key] = time.time() + self._reused_seconds, url
        return found[1]


def _new_session() -> aiohttp.ClientSession | None:
    """Return None where requests go through a proxy, which is left to s3fs."""
    if has_proxy():
        return None
    # An object that was stored with a Content-Encoding is still wanted as it is stored.
    connector = aiohttp.TCPConnector(limit=MOST_REQUESTS)
    session = aiohttp.ClientSession(
        connector=connector, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
    )
    atexit.register(_close, session, asyncio.get_running_loop(), os.getpid())
    return session


def _close(session: aiohttp.ClientSession, loop: Loop, process: int) -> None:
    if process == os.getpid():
        wait([asyncio.run_coroutine_threadsafe(session.close(), loop)], timeout=1)


def _is_passing(error: Exception) -> bool:
    """Whether the server was reached, and failed as it may for any client."""
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status in _PASSING_STATUSES
    is_cut = isinstance(error, aiohttp.ClientPayloadError | aiohttp.ClientConnectionError)
    return is_cut and not isinstance(error, aiohttp.ClientConnectorError | TimeoutError)
