"""Azure Blob Storage."""

from collections.abc import Mapping
from typing import Any

from chunkflow.io.remote.filesystems import FileSystem
from chunkflow.io.remote.service import Answer, Service, Status

# `with_retries` does the retrying. The client's own would take a minute for each attempt.
_ONCE = {"retry_total": 0}


class Azure(FileSystem):
    """Blobs are read with the client inside adlfs, whose answers tell their version."""

    def __init__(self, url: str, kind: Any, options: Mapping[str, Any]) -> None:
        super().__init__(url, kind, options)
        self.can_copy = False

    async def _read(self, key: str, start: int, stop: int | None) -> Answer:
        blob, snapshot = await self._blob(key)
        part = {} if stop is None else {"offset": start, "length": stop - start}
        download = await blob.download_blob(**part, **snapshot, **_ONCE)
        return Answer(await download.readall(), download.properties.etag.strip('"'))

    async def status(self, key: str) -> Status:
        blob, snapshot = await self._blob(key)
        facts = await blob.get_blob_properties(**snapshot, **_ONCE)
        # An account with a hierarchical namespace has a blob for each folder.
        marks = {name.lower(): value for name, value in facts.metadata.items()}
        if "true" in (marks.get("hdi_isfolder"), marks.get("is_directory")):
            raise FileNotFoundError(key)
        return Status(facts.size, facts.etag.strip('"'))

    async def put(self, key: str, content: bytes) -> None:
        await self._call("pipe_file", key, content, **_ONCE)

    async def copy(self, key: str, to: str) -> None:
        """Azure's own copy ends after it has answered, and if it fails leaves an empty blob."""
        await Service.copy(self, key, to)

    async def _blob(self, key: str) -> tuple[Any, dict[str, str | None]]:
        client = await self._client()
        container, name, version = client.split_path(key)
        if not name:
            raise FileNotFoundError(key)
        return client.service_client.get_blob_client(container, name), {"version_id": version}
