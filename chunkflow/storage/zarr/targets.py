"""Choosing the kind of target for a path."""

from collections.abc import Sequence

from chunkflow.storage.remote.paths import AnyPath, RemotePath
from chunkflow.storage.zarr.local_target import LocalTarget
from chunkflow.storage.zarr.remote_target import RemoteTarget
from chunkflow.storage.zarr.target import Target


def new_target(path: AnyPath, sources: Sequence[AnyPath], *, overwrite: bool) -> Target:
    if isinstance(path, RemotePath):
        return RemoteTarget(path, sources, overwrite=overwrite)
    return LocalTarget(path.resolve(), sources, overwrite=overwrite)
