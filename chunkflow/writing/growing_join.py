"""What a store records of its sources, as further ones are appended."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import NamedTuple, Self

from chunkflow.base.errors import SourceError
from chunkflow.base.patterns import lineage
from chunkflow.formats.meaning.relations import are_equal
from chunkflow.io.paths import AnyPath
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Json
from chunkflow.model.mapped import RunOfRows
from chunkflow.model.stacked import StackedArray
from chunkflow.model.tree import Group, Leaf, Source
from chunkflow.plans.layout import Layout
from chunkflow.plans.regions import cell_count
from chunkflow.store.read.direct import DirectArray
from chunkflow.store.spec.attributes import RECORD
from chunkflow.store.spec.codecs import Codec
from chunkflow.store.spec.documents import ArrayStorage, documents
from chunkflow.store.spec.format import read_root_mark
from chunkflow.store.spec.names import unquoted
from chunkflow.writing.editor import Editor

_OF_A_GROUP = ("attributes", "hdf5", "parts", "members", "order")


class Sources(NamedTuple):
    """Those of a store so far. Rows that did not come from a file have no name."""

    records: list[Json]
    starts: list[list[int]]
    """As in a store's record. It is empty if there is one source, which has all rows."""
    is_first_unknown: bool
    """Whether the store is older than the record of its one source's name."""

    @classmethod
    def of(cls, stored: Source, path: AnyPath) -> Self:
        mark = read_root_mark(path) or {}
        if not (records := stored.record.get("sources")):
            is_converted = mark.get("job", {}).get("options") and "origin" not in mark
            return cls([{"name": unquoted(mark.get("origin", ""))}], [], bool(is_converted))
        starts = stored.record.get("join", {}).get("starts", [])
        lengths = {array.shape[0] for array in stored.arrays.values() if array.shape}
        if all(own[-1] in lengths for own in starts):
            return cls(records, starts, False)
        grown = ([*own, min(n for n in lengths if n >= own[-1])] for own in starts)  # by a Writer
        return cls([*records, {"name": ""}], list(grown), False)

    def _starts_of(self, length: int) -> list[int]:
        fitting = (own for own in self.starts if own[-1] == length)
        return next(fitting, [*[0] * len(self.records), length])

    def has(self, name: str, join: Callable[[], Source]) -> bool:
        """Whether a file has the name and the very values of one of them. `join` adds it."""
        numbers = [n for n, own in enumerate(self.records) if PurePath(own["name"]).name == name]
        if not name or not (numbers := numbers or [0] * self.is_first_unknown):
            return False
        arrays = _joined_arrays(joined := join())
        added = set(joined.record.get("added", ()))  # these are no longer as the file had them
        sure = [own.parts for path, own in arrays.items() if added.isdisjoint(lineage(path))]
        sure.sort(key=lambda parts: parts[1].nbytes)
        has_grown = False
        for number in numbers if arrays else ():
            rows_in = partial(self._rows_of, number)
            if all(_begins_with(new, RunOfRows.of(old, rows_in(old))) for old, new in sure):
                lengths = [(len(rows_in(a.parts[0])), a.parts[1].shape[0]) for a in arrays.values()]
                if all(old == new for old, new in lengths):
                    return True
                has_grown, known = bool(sure) and lengths[0][0] > 0, lengths[0][0]
        if has_grown:
            raise SourceError(
                f"{name} has grown since it was added, so its first {known:,} rows would come "
                f"twice. Append open_dataset(...).subset(slice({known}, None)) instead."
            )
        return False

    def _rows_of(self, number: int, stored: Array) -> range:
        return range(*self._starts_of(stored.shape[0])[number : number + 2])

    def with_more(self, joined: Source, whole: Source, new: Mapping[Source, str]) -> Json:
        """Return what changes in the root's record, given the store's join with some sources."""
        arrays = _joined_arrays(joined).values()
        starts = {(*self._starts_of(own.starts[1]), *own.starts[2:]): None for own in arrays}
        old = joined.joined[0].record.get("join", {})
        return {key: whole.record[key] for key in ("skipped", "added") if whole.record.get(key)} | {
            "sources": [*self.records, *({**own.record, "name": n} for own, n in new.items())],
            "join": joined.record["join"]
            | old
            | {"sort": False, "starts": list(map(list, starts))},
        }


def _joined_arrays(joined: Source) -> dict[str, StackedArray]:
    return {p: a for p, a in joined.arrays.items() if isinstance(a, StackedArray) and a.origins}


def _begins_with(array: Array, start: Array) -> bool:
    rows = start.shape[0]
    return rows <= array.shape[0] and are_equal(RunOfRows.of(array, range(rows)), start)


def redescribe(
    editor: Editor,
    stored: Source,
    whole: Source,
    written: Mapping[str, ArrayStorage],
    rewritten: Collection[str],
    earlier: int,
) -> None:
    """Give the editor the documents of a join of its store, which has had `earlier` sources."""
    nodes = dict(whole.nodes)
    for path, node in whole.nodes.items():
        later = {str(int(n) + earlier - 1): part for n, part in node.parts.items() if int(n)}
        if node is not (old := stored.nodes[path]):
            nodes[path] = replace(node, parts=old.parts | later)
    for path in stored.groups:
        if path not in nodes and path in editor.keys:
            editor.remove(path)
    storage = {
        path: ArrayStorage("/", Layout((), ()), Codec(), None, False, {}) for path in whole.arrays
    }
    for path, own in written.items():
        is_utf8 = editor.documents[editor.keys[path]]["data_type"] == "string"
        grown = _grown(own, stored, whole, path, is_utf8)
        storage[path] = own if path in rewritten else grown
    made = documents(replace(whole, nodes=nodes), editor.keys, storage)
    for path, node in nodes.items():
        if not isinstance(node, Group | Leaf):
            continue
        document, old_record = made[key := editor.keys[path]], editor.record(path)
        record = document["attributes"].get(RECORD, {})
        if isinstance(node, Leaf) and path not in written:
            old_record |= {"parts": record["parts"]} if "parts" in record else {}
            continue
        if isinstance(node, Leaf):
            document["dimension_names"] = editor.documents[key]["dimension_names"]
        elif not path:
            mark = {name: own for name, own in old_record.items() if name not in _OF_A_GROUP}
            document["attributes"][RECORD] = mark | record
        editor.documents[key] = document


def _grown(
    tail: ArrayStorage, stored: Source, whole: Source, path: str, was_utf8: bool
) -> ArrayStorage:
    old, shards = stored.arrays[path], tail.layout.shards
    assert isinstance(old, DirectArray)
    runs = None
    if old.written is not None:
        first = old.shape[0] // shards[0] * cell_count(old.shape[1:], shards[1:])
        runs = [(start, min(stop, first)) for start, stop in old.written if start < first]
        runs.append((first, cell_count(whole.arrays[path].shape, shards)))
    return replace(tail, written=runs, is_utf8=tail.is_utf8 and was_utf8)
