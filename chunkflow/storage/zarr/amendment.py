"""Adding to a finished store, which stays whole and readable at every moment.

The root's document says what a store holds, so replacing it commits a change. Until then, new files
are unseen, and a last shard that has grown still begins with the rows that it had.
"""

import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from chunkflow.errors import TargetError
from chunkflow.patterns import lineage
from chunkflow.storage.durability import flush, locked
from chunkflow.storage.forms import Json
from chunkflow.storage.remote.loops import run
from chunkflow.storage.remote.paths import AnyPath, RemotePath
from chunkflow.storage.zarr import format, guards, remote_guards
from chunkflow.storage.zarr.destinations import Destination, LocalDestination, RemoteDestination
from chunkflow.storage.zarr.remote_target import delete_keys
from chunkflow.storage.zarr.shards import PARTIAL_SUFFIX

SETTLING = "settling"
"""In a root's record: the other documents may lag behind its copies of them."""


class Amendment:
    """The right to change a store, for as long as `held` is open."""

    shares_scratch = False

    def __init__(self, path: AnyPath, held: ExitStack) -> None:
        self.path, self._held = path, held
        self._scratch = held.enter_context(ExitStack())
        self._claim: Json = {}
        if isinstance(path, RemotePath):
            remote_guards.require_writable(path)
            self._claim = {"editor": uuid.uuid4().hex}
        else:
            held.enter_context(locked(path, path))
        root = format.read_document(path) or {}
        format.check_mark(path, mark := format.root_mark(root) or {})
        format.require_sound_metadata([path])
        was_settling = mark.pop(SETTLING, False)
        mark.pop("editor", None)
        self.documents: dict[str, Json] = {
            "": root,
            **root.pop("consolidated_metadata")["metadata"],
        }
        self._published = {} if was_settling else _serialized(self.documents)
        if isinstance(path, RemotePath):
            run((path / format.METADATA).put(self._root(self.documents, was_settling)))

    def destination(self, *, on_cluster: bool) -> Destination:
        if isinstance(self.path, RemotePath):
            return RemoteDestination(self.path, False, self._claim)
        # A shard may replace one that has committed rows, so it reaches the disk first.
        return LocalDestination(self.path, False, None, flushes=True)

    def empty_scratch_folder(self) -> Path:
        self._scratch.close()
        return Path(self._scratch.enter_context(TemporaryDirectory(prefix="chunkflow-")))

    def publish(self, documents: Mapping[str, Json]) -> None:
        """Commit. For other readers of Zarr, the documents of the arrays follow the root's."""
        contents = _serialized(documents)
        changed = [key for key in contents if key and contents[key] != self._published.get(key)]
        if isinstance(self.path, Path):
            self._flush_folders(self.path, changed)
        self._write("", self._root(documents, is_settling=bool(changed)))
        for key in changed:
            self._write(key, contents[key])
        if changed:
            self._write("", self._root(documents, is_settling=False))
        self._published = contents

    def _root(self, documents: Mapping[str, Json], is_settling: bool) -> bytes:
        mark = {"finished": True} | self._claim | ({SETTLING: True} if is_settling else {})
        return format.serialize(format.root_document(documents, mark))

    def _write(self, key: str, content: bytes) -> None:
        with self.destination(on_cluster=False).create(
            f"{key}/{format.METADATA}".lstrip("/")
        ) as file:
            file.write(content)
        if isinstance(self.path, Path):
            flush(self.path / key)

    def _flush_folders(self, top: Path, keys: Iterable[str]) -> None:
        """The files are on disk, and their names have to be too."""
        folders = {top / above for key in keys for above in lineage(key)}
        folders |= {Path(below) for key in keys for below, _, _ in os.walk(top / key)}
        for folder in filter(Path.exists, folders):
            flush(folder)

    def discard(self, key: str) -> None:
        if isinstance(self.path, RemotePath):
            self.delete([f"{key}/{name}" for name in self.keys_below(key)])
        elif (self.path / key).exists():
            shutil.rmtree(self.path / key)

    def keys_below(self, key: str) -> list[str]:
        if isinstance(top := self.path / key, RemotePath):
            return list(run(top.files()))
        return [file.relative_to(top).as_posix() for file in top.rglob("*") if file.is_file()]

    def delete(self, keys: Collection[str]) -> None:
        if isinstance(self.path, RemotePath):
            RemoteDestination(self.path, False, self._claim).require_ownership()
            delete_keys(self.path, keys)
            return
        for key in keys:
            (self.path / key).unlink(missing_ok=True)
        for folder in sorted({above for key in keys for above in lineage(key)[1:-1]}, reverse=True):
            with suppress(OSError):  # it is not empty
                (self.path / folder).rmdir()

    def sweep(self) -> None:
        """Delete what a writer has left without committing it, and nothing of another program's."""
        keys = self.keys_below("")
        nodes = {key.rpartition("/")[0] for key in keys if key.endswith(format.METADATA)}
        nodes |= self.documents.keys()

        def is_left_over(key: str) -> bool:
            owner = next(above for above in reversed(lineage(key)) if above in nodes)
            name = key.removeprefix(owner).strip("/")
            if (document := self.documents.get(owner)) is None:
                return False
            if name.endswith(PARTIAL_SUFFIX):
                name = name.removesuffix(PARTIAL_SUFFIX)
                return name == format.METADATA or bool(guards.SHARD_KEY.search(name))
            if not (match := guards.SHARD_KEY.search(name)):
                return False
            if document["node_type"] == "group":
                return match.start() > 0
            rows = document["chunk_grid"]["configuration"]["chunk_shape"][:1]
            return bool(rows) and int(match[1]) * rows[0] >= document["shape"][0]

        self.delete(list(filter(is_left_over, keys)))


def require_our_store(path: AnyPath) -> bool:
    """Say whether a finished chunkflow store is there, and refuse any other store."""
    mark = format.read_root_mark(path)
    if mark is None and format.is_zarr_node(path):
        raise TargetError(
            f"{path} is not the root of a store that chunkflow wrote, so nothing can be added to "
            "it. Convert it first."
        )
    return bool(mark and mark.get("finished"))


def _serialized(documents: Mapping[str, Json]) -> dict[str, bytes]:
    return {key: format.serialize(document) for key, document in documents.items()}
