"""A store that is being written, new or not, and the documents that its next commit will have."""

import json
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from chunkflow.base.errors import ChunkflowError, SourceError, TargetError, listing
from chunkflow.base.patterns import lineage
from chunkflow.conversion.convert import Settings, copied
from chunkflow.conversion.plan import ConversionPlan, Settled, plan_conversion
from chunkflow.io.durability import explaining_errors
from chunkflow.io.paths import AnyPath, is_remote
from chunkflow.memory.ledger import Ledger
from chunkflow.model.forms import Json
from chunkflow.model.tree import Group, Leaf, Node, Source, child, name_of, parent_of
from chunkflow.plans.dimensions import ROW_DIMENSION, is_given_name, name_dimensions
from chunkflow.plans.layout import Wish
from chunkflow.plans.regions import Shape
from chunkflow.store.spec.attributes import RECORD, encode_attributes
from chunkflow.store.spec.documents import OF_NETCDF, ArrayStorage, documents
from chunkflow.store.spec.format import (
    METADATA,
    documents_in,
    group_document,
    read_document,
    root_mark,
)
from chunkflow.store.spec.names import escape, folded, free_key, quoted, unquoted
from chunkflow.store.spec.stamps import CommitHistory, Stamper
from chunkflow.store.write.amendment import Amendment, require_our_store, shards_of
from chunkflow.store.write.destinations import Destination
from chunkflow.store.write.guards import SCRATCH_NAME
from chunkflow.store.write.target import ConversionIdentity, Target, new_target, undo_broken_swap
from chunkflow.writing.batches import checked_path

_IS_IN = "But the commit has happened: its rows are in the store, so do not write them again."
_MAY_BE_IN = (
    "The commit may have happened. Before you write its rows again, open a writer with "
    "mode='append' and see how many the store has."
)


class Editor:
    """Closing it drops whatever has not been committed."""

    is_netcdf = False
    """Whether new arrays are to hide netCDF's own attributes, as the store's others do."""

    def __init__(self, path: AnyPath, *, extends: bool, overwrite: bool = False) -> None:
        self.path, self._held = path.resolve(), ExitStack()
        self._uncommitted: list[str] = []
        self._obsolete: list[str] = []
        self._replaces: set[str] = set()
        self._site: Target | Amendment
        with explaining_errors(path), ExitStack() as self._held:
            if extends:
                undo_broken_swap(self.path)
            self.is_new = not (extends and require_our_store(self.path))
            if self.is_new:
                self._begin(overwrite)
            else:
                self._site = Amendment(self.path, self._held)
                self._site.sweep()
                self.documents = self._site.documents
            self._read_names()
            self._found = _shapes(self.documents)
            self._held = self._held.pop_all()

    def _begin(self, overwrite: bool) -> None:
        self._site = new_target(self.path, (), overwrite=overwrite)
        # What another writer has left uncommitted counts as stale, and is cleared away.
        self._held.enter_context(
            self._site.building(ConversionIdentity("writer", uuid.uuid4().hex, ""))
        )
        self.documents = {"": group_document({})}

    def _read_names(self) -> None:
        self.keys, paths = {"": ""}, {"": ""}
        self.names: dict[str, set[str]] = defaultdict(set)
        """The members of each group."""
        self._taken: dict[str, set[str]] = defaultdict(set)
        for key in sorted(self.documents):
            record = unquoted(self.documents[key].get("attributes", {}).get(RECORD, {}))
            if key:
                name, parent = record.get("name", name_of(key)), paths[parent_of(key)]
                paths[key] = child(parent, name)
                self._note(paths[key], key)
            self.names[paths[key]].update(record.get("members", ()))

    def _note(self, path: str, key: str) -> None:
        self.keys[path] = key
        self.names[parent_of(path)].add(name_of(path))
        self._taken[parent_of(key)].add(folded(name_of(key)))

    def record(self, path: str = "") -> Json:
        """Return a node's record as it is stored, to be changed in place."""
        found: Json = self.documents[self.keys[path]]["attributes"].setdefault(RECORD, {})
        return found

    @property
    def destination(self) -> Destination:
        return self._site.destination(on_cluster=False)

    def stamper(self, path: str, base: CommitHistory | None = None) -> Stamper | None:
        opening = self._site.opening
        return opening.stamper(self.keys[path], base) if opening else None

    def require_free(self, paths: Iterable[str]) -> None:
        if "pack" in self.record():
            raise TargetError(f"{self.path} is packed, so it takes nothing more. Write another.")
        for path in paths:
            for step in lineage(path)[1:]:
                document = self.documents.get(self.keys.get(step, "/"), {})
                is_group = document.get("node_type") == "group" and step != path
                is_taken = name_of(step) in self.names[parent_of(step)]
                if is_taken and (
                    not is_group or document["attributes"].get(RECORD, {}).get("compound")
                ):
                    raise TargetError(f"{self.path} has {step!r} already. Choose another name.")

    def claim(self, path: str, tag: str = "") -> str:
        """Give a new node its key, which may end in a tag, and make the groups above it."""
        if (parent := parent_of(checked_path(path))) not in self.keys:
            self.claim(parent)
            self._describe({parent: Group()}, {})
        top = self.keys[parent]
        key = child(top, free_key(escape(name_of(path) + tag, is_netcdf=False), self._taken[top]))
        if isinstance(self._site, Amendment) and top not in self._uncommitted:
            with explaining_errors(self.path):
                self._site.begin(key)
        self._note(path, key)
        self._uncommitted.append(key)
        return key

    def describe(self, path: str, node: Node, storage: ArrayStorage | None = None) -> Json:
        """Make the document of a node that has been claimed."""
        self._describe({path: node}, {path: storage} if storage else {})
        return self.documents[self.keys[path]]

    def _describe(self, nodes: Mapping[str, Node], storage: Mapping[str, ArrayStorage]) -> None:
        made = documents(self._as_source(nodes), self.keys, storage)
        self.documents |= {self.keys[path]: made[self.keys[path]] for path in nodes}

    def _as_source(self, nodes: Mapping[str, Node]) -> Source:
        groups: dict[str, Node] = {above: Group() for p in nodes for above in lineage(p)[:-1]}
        kind = OF_NETCDF if self.is_netcdf else ""
        return Source(
            location=str(self.path), kind=kind, nodes={"": Group(), **groups, **nodes}, files=[]
        )

    def add(self, nodes: Mapping[str, Node], compression: str, ledger: Ledger) -> None:
        """Write whole arrays, as a conversion would. A group comes before its members."""
        self.write(nodes, Settings(ledger, compression=compression), {}, ())

    def write(
        self,
        nodes: Mapping[str, Node],
        settings: Settings,
        chunks: Mapping[str, Wish],
        replaced: Collection[str],
    ) -> None:
        before = len(self._uncommitted)
        try:
            settled = {
                path: self.replace(path) for path in replaced if isinstance(nodes[path], Leaf)
            }
            for path in (path for path in nodes if path not in replaced):
                self.claim(path)
            _, storage = self.copy(self._as_source(nodes), settings, chunks, settled)
            self._describe(nodes, storage)
        except BaseException:
            self._drop(self._uncommitted[before:])
            self._uncommitted[before:] = [SCRATCH_NAME]  # so that closing sweeps up
            raise

    def replace(self, path: str) -> Settled:
        """Make room for other shards of an array, at its own key. The old go after the commit."""
        assert isinstance(self._site, Amendment)
        if not self._site.opening:  # without stamps, an open reader could mix old and new
            raise TargetError(
                f"{self.path} is of format 1, in which {path!r} cannot be replaced. Convert it to "
                "a new store first."
            )
        key = self.keys[path]
        old = self.documents[key]["chunk_key_encoding"]["configuration"]["separator"]
        new = "." if old == "/" else "/"
        with explaining_errors(self.path):
            self._site.begin(shards_of(key, new))
        self._uncommitted.append(shards_of(key, new))
        self._obsolete.append(shards_of(key, old))
        return Settled(new)

    @property
    def site_with_scratch(self) -> Target | Amendment:
        """Its scratch folder goes with the commit, or else as the editor is closed."""
        self._uncommitted.append(SCRATCH_NAME)
        return self._site

    def copy(
        self,
        source: Source,
        settings: Settings,
        chunks: Mapping[str, Wish],
        settled: Mapping[str, Settled],
    ) -> tuple[ConversionPlan, dict[str, ArrayStorage]]:
        """Write the shards of arrays that have their keys."""
        ledger, site = (
            settings.ledger,
            self.site_with_scratch if settings.connection else self._site,
        )
        free = Ledger(ledger.limit - ledger.reserved) if ledger.reserved else ledger
        place: Any = {"uploads": is_remote(self.path), "keys": self.keys, "settled": settled}
        plan = plan_conversion(source, chunks, {}, settings.compression, free, **place)
        with explaining_errors(self.path), ledger.reserve(lambda _: plan):
            copier = copied(plan, site, settings)
        if copier.damaged:
            raise SourceError(next(iter(copier.damaged.values())))
        return plan, {each.path: copier.storage(each) for each in plan.arrays}

    def set_attributes(self, path: str, node: Node, names: Iterable[str]) -> None:
        """Make some attributes those of `node`, and delete those that it lacks."""
        attributes, record = self.documents[self.keys[path]]["attributes"], self.record(path)
        shown, notes = encode_attributes(node, is_netcdf=False)
        noted = unquoted(record.pop("attributes", {}))
        for name in names:
            noted.pop(name, None)
            if name != RECORD:
                attributes.pop(name, None)
            attributes |= {name: shown[name]} if name in shown else {}
            noted |= {name: notes[name]} if name in notes else {}
        record |= {"attributes": quoted(noted)} if noted else {}

    def holds_only(self, path: str) -> bool:
        """Whether a local store has one member, and nothing that another program put beside it."""
        if is_remote(self.path) or self.names[""] != {path}:
            return False
        return self._entries() <= {METADATA, self.keys[path]}

    def _entries(self) -> set[str]:
        with explaining_errors(self.path):
            return {entry.name for entry in Path(str(self.path)).iterdir()}

    def replaced(self) -> "Editor":
        """Close, and return the editor of a store that takes this one's place and attributes."""
        self.close()
        editor = Editor(self.path, extends=False, overwrite=True)
        editor._replaces = {METADATA, *self.documents}
        attributes, record = self.documents[""]["attributes"], self.record()
        editor.documents[""]["attributes"] = attributes | {
            RECORD: {"attributes": record["attributes"]} if "attributes" in record else {}
        }
        return editor

    def remove(self, path: str) -> None:
        """Take a node out of the store. Its files go after the next commit."""
        self._obsolete.append(key := self.keys[path])
        self._forget([key])
        self._taken[parent_of(key)].add(folded(name_of(key)))

    def _forget(self, tops: list[str]) -> None:
        gone = set(tops)
        for key in [key for key in self.documents if gone.intersection(lineage(key))]:
            del self.documents[key]
        for path, key in list(self.keys.items()):
            if gone.intersection(lineage(key)):
                del self.keys[path]
                self.names[parent_of(path)].discard(name_of(path))
                self.names.pop(path, None)
                self._taken[parent_of(key)].discard(folded(name_of(key)))

    def _drop(self, keys: list[str]) -> None:
        self._forget(keys)
        with suppress(OSError, ChunkflowError):  # the next writer sweeps up what stays
            for key in (gone := set(keys)):
                if parent_of(key) not in gone:
                    self._site.discard(key)

    def trim(self, path: str) -> None:
        """Clear away what a writer has left past an array's committed rows."""
        if isinstance(self._site, Amendment):
            with explaining_errors(self.path):
                self._site.trim(self.keys[path])

    def clear(self, path: str) -> None:
        """Delete the shards of an array that has no committed rows."""
        if self.keys[path] in self.documents:
            self.trim(path)
        else:
            self._site.discard(self.keys[path])

    def commit(self) -> None:
        """If this fails once the commit has happened, the error says so."""
        _name_axes(self.documents, self._found)
        is_in: bool | None = False
        try:
            with explaining_errors(self.path):
                self._publish()
                is_in = True
                self._settle()
        except BaseException as error:
            if (is_in := is_in or self._shows_commit()) is False:
                raise
            self._uncommitted = []
            note = _IS_IN if is_in else _MAY_BE_IN
            if isinstance(error, ChunkflowError):
                raise type(error)(f"{error} {note}") from error
            error.add_note(note)
            raise

    def _publish(self) -> None:
        if isinstance(self._site, Amendment):
            self._uncommitted = []  # even a commit that fails may have happened
            obsolete, self._obsolete = self._obsolete, []
            self._site.publish(self.documents, obsolete)
            return
        if self._replaces and (added := self._entries() - self._replaces):
            raise TargetError(
                f"{listing(sorted(added))} came into {self.path} meanwhile, so nothing was "
                "replaced. Save again."
            )
        self._site.finish(self.documents, {})
        self._uncommitted = []
        self._held.close()

    def _settle(self) -> None:
        if isinstance(self._site, Amendment):
            self._site.settle()
        else:
            self._site = Amendment(self.path, self._held)
            self.documents = self._site.documents

    def _shows_commit(self) -> bool | None:
        """Whether the store's root has these documents, or None if that cannot be found out."""
        try:
            root = read_document(self.path) or {}
        except SourceError:  # a damaged store, which was to be replaced
            return False
        except (OSError, ChunkflowError):
            return None
        if not (root_mark(root) or {}).get("finished") or not root.get("consolidated_metadata"):
            return False
        return _content(documents_in(root)) == _content(self.documents)

    def close(self) -> None:
        with suppress(CancelledError), self._held:
            self._drop(self._uncommitted)
            if isinstance(self._site, Target):
                raise CancelledError  # so that a store that was never committed is removed
            if self._uncommitted:
                self._uncommitted = []
                with suppress(OSError, ChunkflowError):
                    self._site.sweep()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _content(documents: Mapping[str, Json]) -> str:
    """Leave out the root's record, which has the state of the commit too."""
    root = {"attributes": documents[""]["attributes"] | {RECORD: None}}
    return json.dumps({**documents, "": root}, sort_keys=True)


def _shapes(documents: Mapping[str, Json]) -> dict[str, Shape]:
    return {key: tuple(each["shape"]) for key, each in documents.items() if "shape" in each}


def _name_axes(documents: Mapping[str, Json], found: Mapping[str, Shape]) -> None:
    """Name the first axes that are new or longer than `found`, by the lengths of all arrays."""
    shapes = _shapes(documents)
    declared = {key: list(documents[key]["dimension_names"]) for key in shapes}
    # Any of these may be the data's own, even "row". They come first, so they win a clash.
    kept = {key: shape for key, shape in shapes.items() if shape == found.get(key) or not shape}
    in_use = {name for key in kept for name in declared[key]}
    usual = {
        shape[0]: declared[key][0]
        for key, shape in kept.items()
        if shape and not is_given_name(declared[key][0])
    }
    for key in shapes.keys() - kept.keys():
        first = declared[key][0]
        grew_together = key in found and first == ROW_DIMENSION and first not in in_use
        if not (is_given_name(first) or grew_together):
            declared[key][0] = usual.get(shapes[key][0])
    groups = documents.keys() - shapes.keys()
    for key, names in name_dimensions(kept | shapes, declared, groups).items():
        documents[key]["dimension_names"] = list(names)
