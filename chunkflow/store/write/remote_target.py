"""A new store where there are no locks and no renaming: in object storage, or a zarr `Store`."""

import pickle
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from chunkflow.base.errors import ChunkflowError
from chunkflow.base.patterns import lineage
from chunkflow.io.durability import explaining_errors
from chunkflow.io.remote.loops import run, together
from chunkflow.io.remote.paths import AnyPath, RemotePath
from chunkflow.model.forms import Json
from chunkflow.store.spec import format
from chunkflow.store.spec.names import quoted
from chunkflow.store.write import guards, remote_guards
from chunkflow.store.write.destinations import RemoteDestination
from chunkflow.store.write.target import ConversionIdentity, Target

_REQUESTS_AT_ONCE = 1024
_PROBE = f"{guards.SCRATCH_NAME}.probe"


class RemoteTarget(Target):
    """One that replaces another is built inside it, and copied into place at the end."""

    path: RemotePath
    folder: RemotePath
    shares_scratch = False

    def __init__(self, path: RemotePath, sources: Sequence[AnyPath], *, overwrite: bool) -> None:
        super().__init__(path, overwrite)
        guards.check_apart(path, sources, ())
        remote_guards.require_writable(path)
        is_taken = remote_guards.holds_whole_store(path, overwrite=overwrite)
        self.folder = path / guards.SCRATCH_NAME if is_taken else path
        self._scratch = ExitStack()

    def destination(self, *, on_cluster: bool) -> RemoteDestination:
        return RemoteDestination(
            self.folder, self.is_resumed, {"editor": self._run, "finished": False}
        )

    def probe(self) -> RemotePath:
        """The path is copied before the file is made, as a store in memory would take it along."""
        path = self.folder / _PROBE
        copy: RemotePath = pickle.loads(pickle.dumps(path))
        run(path.put(b"?"))
        return copy

    def empty_scratch_folder(self) -> Path:
        self._scratch.close()
        return Path(self._scratch.enter_context(TemporaryDirectory(prefix="chunkflow-")))

    @contextmanager
    def building(self, job: ConversionIdentity) -> Iterator[None]:
        with explaining_errors(self.path), self._scratch:
            self._take_over(job)
            self._write_root(self.folder, self._mark)
            try:
                yield
            except BaseException:
                with suppress(ChunkflowError):  # the first error says more
                    self._require_ownership()
                    run((self.folder / _PROBE).delete())
                    if not self._has_shards():
                        self._empty()
                raise

    def _has_shards(self) -> bool:
        return any(guards.CHUNK_NAME.fullmatch(k.rpartition("/")[2]) for k in self._keys())

    def _empty(self) -> None:
        delete_keys(self.folder, set(self._keys()) - {format.METADATA})
        delete_keys(self.folder, [format.METADATA])

    def _keys(self) -> Iterable[str]:
        """Return those of a store's files, and none that was put among them meanwhile."""
        names = {key: key.rpartition("/")[2] for key in run(self.folder.files())}
        own = {*format.METADATA_NAMES, *guards.LITTER, _PROBE}
        return [
            key for key, name in names.items() if name in own or guards.CHUNK_NAME.fullmatch(name)
        ]

    def discard(self, key: str) -> None:
        delete_keys(self.folder / key, run((self.folder / key).files()))

    def finish(self, documents: Mapping[str, Json], record: Json) -> int:
        self._require_ownership()
        if self.folder != self.path:
            self._move_into_place()
        documents = format.as_stored(documents)
        files = {f"{k}/{format.METADATA}": format.serialize(documents[k]) for k in documents if k}
        _in_groups(partial((self.path / key).put, content) for key, content in files.items())
        sizes = {key: status.size for key, status in run(self.path.files()).items()}
        delete_keys(
            self.path, scratch := {key for key in sizes if key.startswith(guards.SCRATCH_NAME)}
        )
        self._require_ownership()
        root = format.root_document(documents, self._mark | {"finished": True, **quoted(record)})
        run((self.path / format.METADATA).put(content := format.serialize(root)))
        return len(content) + sum(sizes[key] for key in sizes.keys() - scratch - {format.METADATA})

    def _move_into_place(self) -> None:
        """The root says which shards are there, so that the same call can go on after a kill."""
        staged, self.folder = self.folder, self.path
        self._write_root(self.path, {"id": self._mark["id"]})
        old = {key for key in self._keys() if not key.startswith(f"{guards.SCRATCH_NAME}/")}
        delete_keys(self.path, old - {format.METADATA})
        self._write_root(self.path, self._mark)
        shards = run(staged.files()).keys() - {format.METADATA, _PROBE}
        copies = (partial((self.path / key).copy_from, staged / key) for key in shards)
        # A service that cannot copy has each shard pass through memory.
        _in_groups(copies, _REQUESTS_AT_ONCE if self.path.service.can_copy else 1)

    def _require_ownership(self) -> None:
        self.destination(on_cluster=False).require_ownership()

    def _write_root(self, folder: RemotePath, mark: Json) -> None:
        claim = self.destination(on_cluster=False).claim
        root = format.root_document({"": format.group_document({})}, mark | claim)
        try:
            run((folder / format.METADATA).put(format.serialize(root)))
        except FileNotFoundError:
            raise remote_guards.no_bucket(self.path) from None


def delete_keys(folder: RemotePath, keys: Collection[str]) -> None:
    _in_groups((folder / key).delete for key in keys)
    emptied = sorted({above for key in keys for above in lineage(key)[1:-1]}, reverse=True)
    _in_groups((partial(folder.service.drop_if_empty, (folder / key).key) for key in emptied), 1)


def _in_groups(
    requests: Iterable[Callable[[], Coroutine[Any, Any, None]]], size: int = _REQUESTS_AT_ONCE
) -> None:
    remaining = iter(requests)
    while group := list(islice(remaining, size)):
        run(together(request() for request in group))
