"""Choosing the kind of target for a path."""

from collections.abc import Sequence

from chunkflow.io.remote.paths import AnyPath, RemotePath
from chunkflow.store.write.local_target import LocalTarget
from chunkflow.store.write.remote_target import RemoteTarget
from chunkflow.store.write.target import Target


def new_target(path: AnyPath, sources: Sequence[AnyPath], *, overwrite: bool) -> Target:
    if isinstance(path, RemotePath):
        return RemoteTarget(path, sources, overwrite=overwrite)
    return LocalTarget(path.resolve(), sources, overwrite=overwrite)
