"""Repositories on the Hugging Face Hub.

Its file system lists a folder before each read, and the Hub limits such calls. So files are read
from their download URLs, whose answers tell their version.
"""

import asyncio
import posixpath
from typing import Any

from huggingface_hub import HfApi, constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from chunkflow.io.remote.filesystems import FileSystem
from chunkflow.io.remote.service import Answer, Status


class Hub(FileSystem):
    """The Hub as a service.

    A key names the repository, maybe with a revision, and then a path in it.
    """

    async def get(self, key: str, start: int, stop: int | None) -> Answer:
        content, status = await asyncio.to_thread(_fetch, await self._client(), key, start, stop)
        return Answer(content, status.version)

    async def status(self, key: str) -> Status:
        return (await asyncio.to_thread(_fetch, await self._client(), key, 0, 1))[1]

    async def files(self, key: str) -> dict[str, Status]:
        found = await asyncio.to_thread(_list, await self._client(), key, recursive=True)
        return {
            f"{key}/{name}": Status(entry.size, entry.blob_id)
            for name, entry in found.items()
            if hasattr(entry, "blob_id")
        }

    async def names(self, key: str) -> list[str]:
        return list(await asyncio.to_thread(_list, await self._client(), key, recursive=False))


def _resolve(client: Any, key: str) -> tuple[str, str, dict[str, str]]:
    """Return the repository, the path in it, and the options of a call. The Hub is asked once."""
    try:
        place = client.resolve_path(key)
    except (ValueError, FileNotFoundError):  # the first for a key above any repository
        client.invalidate_cache()  # it may be made later
        raise FileNotFoundError(key) from None
    options = {"repo_type": place.repo_type, "revision": place.revision}
    return place.repo_id, place.path_in_repo, options


def _fetch(client: Any, key: str, start: int, stop: int | None) -> tuple[bytes, Status]:
    repository, path, options = _resolve(client, key)
    if not path:
        raise FileNotFoundError(key)
    headers = build_hf_headers(token=client.token) | {"Accept-Encoding": "identity"}
    if start or stop:
        headers["Range"] = f"bytes={start}" if stop is None else f"bytes={start}-{stop - 1}"
    url = hf_hub_url(repository, path, endpoint=client.endpoint, **options)
    response = get_session().get(url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    version = response.headers.get("ETag", "").removeprefix("W/").strip('"') or None
    size = response.headers.get("Content-Range", "").rpartition("/")[2]
    if response.status_code == 416:  # the range lies past the end
        return b"", Status(int(size or 0), version)
    hf_raise_for_status(response)
    if response.status_code == 206:
        return response.content, Status(int(size), version)
    return response.content[start:stop], Status(len(response.content), version)


def _list(client: Any, key: str, *, recursive: bool) -> dict[str, Any]:
    repository, path, options = _resolve(client, key)
    entries = HfApi(client.endpoint, client.token).list_repo_tree(
        repository, path, recursive=recursive, **options
    )
    return {posixpath.relpath(f"/{entry.path}", f"/{path}"): entry for entry in entries}
