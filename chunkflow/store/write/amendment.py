"""Adding to a finished store, which stays whole and readable at every moment.

The root's document says what a store holds, so replacing it commits a change. Until then, new files
are unseen, and a last shard that has grown still begins with the rows that it had.
"""

import json
import os
import pickle
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from chunkflow.base.errors import TargetError
from chunkflow.base.patterns import lineage
from chunkflow.io.durability import flush_folders, locked
from chunkflow.io.paths import AnyPath, files_below, is_zarr_node
from chunkflow.io.remote.loops import run
from chunkflow.io.remote.paths import RemotePath
from chunkflow.model.attributes import natural_json
from chunkflow.model.forms import Json
from chunkflow.store.spec import format
from chunkflow.store.spec.attributes import RECORD_NAMES
from chunkflow.store.spec.shards import PARTIAL_SUFFIX
from chunkflow.store.spec.stamps import WriterOpening
from chunkflow.store.write import guards
from chunkflow.store.write.destinations import Destination, LocalDestination, RemoteDestination

SETTLING = "settling"
"""In a root's record: the other documents may lag behind its copies of them."""

_SHARD_KEY = re.compile(rf"c[./](\d+)(?:[./]\d+)*({re.escape(PARTIAL_SUFFIX)})?")
_DOTTED_SHARD_KEY = re.compile(rf"c(\.\d+)+({re.escape(PARTIAL_SUFFIX)})?")


def shards_of(key: str, separator: str) -> str:
    """Name an array's shards. One that replaces it has the other separator, so both fit."""
    return f"{key}/c{separator}".rstrip("/")


class Amendment:
    """The right to change a store, for as long as `held` is open."""

    shares_scratch = False

    def __init__(self, path: AnyPath, held: ExitStack) -> None:
        self.path, self._held = path, held
        self._scratch = held.enter_context(ExitStack())
        self._claim: Json = {}
        self._created: set[str] = set()
        self._run = uuid.uuid4().hex
        if isinstance(path, RemotePath):
            guards.require_writable(path)
            self._claim = {"editor": uuid.uuid4().hex}
            self._files: Destination = RemoteDestination(path, False, self._claim)
        else:
            held.enter_context(locked(path, path))
            # A shard may replace one that has committed rows, so it reaches the disk first.
            self._files = LocalDestination(path, False, None, self._created)
        root = format.read_document(path) or {}
        if (mark := format.sound_mark(path, root)) is None:
            raise TargetError(f"{path} was replaced or removed just now. Try again.")
        self._is_settling: bool = mark.pop(SETTLING, False)
        self._begun: list[str] = mark.pop(format.BEGUN, [])
        mark.pop("editor", None)
        # A store keeps its format, so that whoever could read it still can.
        self.opening = WriterOpening(mark["id"], uuid.uuid4().hex) if mark["version"] > 1 else None
        self._record_name = format.record_name(root)
        self.documents = format.documents_in(root)
        self._published = self._serialized(self.documents)
        self._lagging: list[str] = []
        if isinstance(path, RemotePath):
            run((path / format.METADATA).put(self._root()))
        else:
            _refuse_symbolic_links(path, self.documents)

    def destination(self, *, on_cluster: bool) -> Destination:
        if on_cluster and isinstance(self._files, LocalDestination):
            return self._files._replace(drafts=Path(str(self.probe())))
        return self._files

    def probe(self) -> AnyPath:
        """Make something new in the store, which the workers of a cluster have to see."""
        self.begin_scratch()
        if isinstance(path := self.path / guards.SCRATCH_NAME / self._run, RemotePath):
            copy: RemotePath = pickle.loads(pickle.dumps(path))  # as `RemoteTarget` does
            run(path.put(b"?"))
            return copy
        path.mkdir(parents=True, exist_ok=True)
        return path

    def begin_scratch(self) -> None:
        """Note the store's scratch folder, which goes with the next commit or sweep."""
        if guards.SCRATCH_NAME not in self._begun:
            self._begun.append(guards.SCRATCH_NAME)
            self._write("", self._root())

    def empty_scratch_folder(self) -> Path:
        self._scratch.close()
        return Path(self._scratch.enter_context(TemporaryDirectory(prefix="chunkflow-")))

    def begin(self, key: str) -> None:
        """Take a key that no other program has used, and note it for `sweep` after a crash."""
        if (self.path / key).is_file() or any(files_below(self.path / key)):
            raise TargetError(
                f"{self.path / key} exists, and is no part of the store. Move it, or choose "
                "another name."
            )
        self._begun.append(key)
        self._write("", self._root())

    def publish(self, documents: Mapping[str, Json], obsolete: Sequence[str]) -> None:
        """Commit. `settle` has to follow."""
        contents = self._serialized(documents)
        changed = [
            key
            for key in contents
            if key and (self._is_settling or contents[key] != self._published.get(key))
        ]
        for key in [] if self._is_settling else self._published.keys() & changed:
            self._adopt_attributes(key, documents[key]["attributes"])
        self._flush_names(changed, [key for key in changed if "shape" in documents[key]])
        self._published = self._serialized(documents)
        scratch = [key for key in self._begun if key == guards.SCRATCH_NAME]
        self._begun, self._is_settling = [*obsolete, *scratch], True
        self._lagging = changed
        self._write("", self._root())

    def settle(self) -> None:
        """For other readers of Zarr, have the documents of the arrays follow the root's."""
        for key in self._lagging:
            self._write(key, self._published[key])
        for key in self._begun:
            self.discard(key)
        self._begun, self._is_settling = [], False
        self._write("", self._root())

    def _adopt_attributes(self, key: str, attributes: Json) -> None:
        """Keep those that another program has set in a document that is about to be replaced."""
        old = json.loads(self._published[key])["attributes"]
        found = (format.read_document(self.path / key) or {}).get("attributes", {})
        for name in found.keys() - set(RECORD_NAMES):
            if found[name] != old.get(name) == attributes.get(name):
                attributes[name] = natural_json(found[name])

    def _serialized(self, documents: Mapping[str, Json]) -> dict[str, bytes]:
        stored = format.as_stored(documents, self._record_name)
        return {key: format.serialize(document) for key, document in stored.items()}

    def _root(self) -> bytes:
        documents = {key: json.loads(content) for key, content in self._published.items()}
        mark = {
            "finished": True,
            SETTLING: self._is_settling,
            format.BEGUN: self._begun,
            **self._claim,
        }
        return format.serialize(
            format.root_document(documents, {k: v for k, v in mark.items() if v})
        )

    def _write(self, key: str, content: bytes) -> None:
        with self._files.create(f"{key}/{format.METADATA}".lstrip("/")) as file:
            file.write(content)
        flush_folders(self.path, [key])

    def _flush_names(self, keys: Iterable[str], arrays: Iterable[str]) -> None:
        """The files are on disk, and their names have to be too."""
        folders = {above for key in keys for above in lineage(key)}
        folders |= {above for key in self._created for above in lineage(key)[:-1]}
        self._created.clear()
        for key in arrays if guards.SCRATCH_NAME in self._begun else ():  # workers have written too
            if isinstance(top := self.path / key, Path):
                folders |= {f"{key}/{above}" for above in _folders_below(top)}
        flush_folders(self.path, folders)

    def discard(self, key: str) -> None:
        """Delete a folder; or given `shards_of` an array, those."""
        self._files.discard(key)
        top, _, name = key.rpartition("/")
        if name == "c.":
            names = filter(_DOTTED_SHARD_KEY.fullmatch, files_below(self.path / top))
            self._files.delete([f"{top}/{name}" for name in names])

    def sweep(self) -> None:
        """Delete what a writer has left without committing it."""
        if self._is_settling:  # for other readers, which must not be led to deleted files
            self._lagging = list(filter(None, self._published))
            self.settle()
        for key in self._begun:
            self.discard(key)
        if self._begun:
            self._begun = []
            self._write("", self._root())

    def trim(self, key: str) -> None:
        """Delete the shards that were begun past an array's committed rows."""
        document = json.loads(self._published[key])
        rows = document["chunk_grid"]["configuration"]["chunk_shape"][0]

        def is_left_over(name: str) -> bool:
            match = _SHARD_KEY.fullmatch(name)
            return bool(match and (match[2] or int(match[1]) * rows >= document["shape"][0]))

        names = filter(is_left_over, files_below(self.path / key))
        self._files.delete([f"{key}/{name}" for name in names])


def require_our_store(path: AnyPath) -> bool:
    """Say whether a finished chunkflow store is there, and refuse any other store."""
    mark = format.read_root_mark(path)
    if mark:
        format.require_our_format(path, mark)
    elif is_zarr_node(path):
        raise TargetError(
            f"{path} is not the root of a store that chunkflow wrote, so nothing can be added to "
            "it. Convert it first."
        )
    return bool(mark and mark.get("finished"))


def _folders_below(top: Path) -> list[str]:
    return [Path(folder).relative_to(top).as_posix() for folder, _, _ in os.walk(top)]


def _refuse_symbolic_links(top: Path, documents: Mapping[str, Json]) -> None:
    """Those among an array's shards are looked for as each is written, since there are so many."""
    shards = {top / key / "c" for key, document in documents.items() if "shape" in document}
    for folder, folders, files in os.walk(top):
        names = [*folders, *(name for name in files if not _SHARD_KEY.fullmatch(name))]
        guards.refuse_symbolic_links(Path(folder, name) for name in names)
        folders[:] = [name for name in folders if Path(folder, name) not in shards]
