"""Files on a web server.

fsspec makes the session and the requests are made here, as its own take a failing server for a
missing file, and do not notice one that ignores ranges.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from chunkflow.io.remote.filesystems import FileSystem
from chunkflow.io.remote.loops import Loop
from chunkflow.io.remote.service import (
    ZARR_DOCUMENTS,
    Answer,
    ShortReadError,
    Status,
    WebPageError,
    http_status,
)

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")
_SIGNING = re.compile(r"(x-amz-|x-goog-|(signature|expires|token|sig|se|st)=)", re.IGNORECASE)
_PAGE_START = re.compile(rb"(\xef\xbb\xbf)?\s*<[!?a-z][ -~\s]{4}", re.IGNORECASE)
_REFUSALS_OF_A_RANGE = (400, 500, 501)
_URL_SIGNS = "%/:@!$&'()*+,;=?[]"
_DEFAULTS = {
    "timeout": aiohttp.ClientTimeout(sock_connect=10, sock_read=30),
    "read_bufsize": 2**24,  # an answer is read whole, so there is no use in pausing it
}


class WebServer(FileSystem):
    """A read-only service over HTTP.

    A key is the host and path of a URL. Each request repeats the query and password.
    """

    can_list = can_write = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        session = session_options(options.get("client_kwargs"))
        super().__init__("http://", HTTPFileSystem, {**options, "client_kwargs": session})
        self._counts_from_end = True
        self._parts = urlsplit(url)
        self._secrets = [options, self._parts.password, self._parts.query]
        self.key = self._parts.netloc.rpartition("@")[2] + unquote(self._parts.path).rstrip("/")
        # A new signature is for the same file, and the rest of a query may choose another.
        self.unsigned_query = [p for p in self._parts.query.split("&") if not _SIGNING.match(p)]

    def _connect(self, loop: Loop) -> Any:
        return HTTPFileSystem(**self._options, loop=loop, skip_instance_cache=True)

    async def get(self, key: str, start: int, stop: int | None) -> Answer:
        if start < 0 and self._counts_from_end:
            try:
                if (answer := await self._read(key, start, stop)).content:
                    return answer
            except (NotImplementedError, aiohttp.ClientResponseError) as error:
                if http_status(error) not in (0, *_REFUSALS_OF_A_RANGE):
                    raise
            self._counts_from_end = False  # as Azure does not
        return await super().get(key, start, stop)

    async def _read(self, key: str, start: int, stop: int | None) -> Answer:
        content, status = await self._request(key, start, stop)
        return Answer(content, status.version)

    async def status(self, key: str) -> Status:
        # A URL that is signed for GET refuses HEAD.
        return (await self._request(key, 0, 1))[1]

    async def _request(self, key: str, start: int, stop: int | None) -> tuple[bytes, Status]:
        # A signature covers the path as it was typed.
        path = self._parts.path if key == self.key else quote("/" + key.partition("/")[2])
        url = URL(quote(self._parts._replace(path=path).geturl(), _URL_SIGNS + "#"), encoded=True)
        client = await self._client()
        try:
            return await request(await client.set_session(), url, start, stop, **client.kwargs)
        except WebPageError:
            raise WebPageError(
                f"The server sent a web page in place of {self._parts.scheme}://{key}. Check the "
                "URL, and whether the site or a proxy wants you to sign in."
            ) from None


def session_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """aiohttp heeds `http_proxy` only if told to, and then takes longer for each request."""
    return {"trust_env": has_proxy(), **(given or {})}


def has_proxy() -> bool:
    return bool(getproxies().keys() & {"http", "https", "all"})


async def request(
    session: aiohttp.ClientSession, url: URL, start: int, stop: int | None, **options: Any
) -> tuple[bytes, Status]:
    headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
    if is_ranged := bool(start or stop):
        headers["Range"] = f"bytes={start}" if stop is None else f"bytes={start}-{stop - 1}"
    async with session.get(url, headers=headers, **_DEFAULTS | options) as response:
        if response.status == 404:
            raise FileNotFoundError
        said = response.headers
        version = (said.get("ETag") or said.get("Last-Modified") or "").strip('"') or None
        part = _CONTENT_RANGE.fullmatch(said.get("Content-Range", ""))
        if response.status == 416:  # the range lies past the end
            return b"", Status(int(part[2]) if part else 0, version)
        response.raise_for_status()
        if part and response.status == 206:
            if int(part[1] or 0) != (start if start >= 0 else max(0, int(part[2]) + start)):
                raise ShortReadError("the server sent another range")
            return await response.read(), Status(int(part[2]), version)
        size = response.content_length
        is_all_wanted = size is not None and start <= 0 and size <= (stop or -start)
        is_html = response.content_type == "text/html"
        if is_ranged and not is_all_wanted:
            if is_html:  # the page of a folder, or of an error
                raise WebPageError
            raise NotImplementedError("the server does not send ranges of bytes")
        content = await response.read()
        # Some servers call any file HTML. A page in place of a document fails as JSON.
        if is_html and _PAGE_START.match(content) and url.name not in ZARR_DOCUMENTS:
            raise WebPageError
        return content, Status(len(content), version)
