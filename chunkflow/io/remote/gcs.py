"""Google Cloud Storage."""

import inspect
from collections.abc import Mapping
from types import MethodType
from typing import Any

from chunkflow.io.remote.filesystems import FileSystem, status_of
from chunkflow.io.remote.http import session_options
from chunkflow.io.remote.loops import Loop
from chunkflow.io.remote.service import Status


class GoogleCloud(FileSystem):
    """gcsfs, with the environment's proxy, and with denials that say what they are."""

    def __init__(self, url: str, kind: Any, options: Mapping[str, Any]) -> None:
        session = session_options(options.get("session_kwargs"))
        super().__init__(url, kind, {**options, "session_kwargs": session})

    def _connect(self, loop: Loop) -> Any:
        client = super()._connect(loop)
        # `with_retries` does the retrying. That of gcsfs has no setting, and takes half a minute.
        client._request = MethodType(inspect.unwrap(type(client)._request), client)
        return client

    async def _call(self, method: str, *arguments: object, **options: object) -> Any:
        try:
            return await super()._call(method, *arguments, **options)
        except OSError as error:
            if str(error).startswith("Forbidden"):  # all that gcsfs keeps of a 403
                raise PermissionError(" ".join(str(error).split())) from None
            raise

    async def status(self, key: str) -> Status:
        """`info` would also look for a folder."""
        return status_of(await self._call("get_object", key))
