"""Several sources with the same columns, as one whose rows are theirs in turn."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from chunkflow.errors import DamageError, SourceError, counted, listing
from chunkflow.plans.dimensions import is_given_name
from chunkflow.plans.regions import cells, clip, grow, whole
from chunkflow.sizes import MiB
from chunkflow.storage.arrays import Array, same_values
from chunkflow.storage.attributes import Attribute
from chunkflow.storage.episodes import EPISODE_NAMES, is_episode_column, numbered_through
from chunkflow.storage.forms import Json, Reference
from chunkflow.storage.packs import is_saved_root
from chunkflow.storage.pandas import CATEGORIES, SEARCH_INDEXES, is_of_pandas, is_pandas_table
from chunkflow.storage.stacked import StackedArray
from chunkflow.storage.tree import (
    Compound,
    Group,
    Leaf,
    Node,
    Source,
    Unreadable,
    name_of,
    parent_of,
)

# With another value of one of these, the same number means something else. The last holds the
# names of the columns in a pandas table.
_MEANINGS = re.compile(
    r"units?|calendar|scale_factor|add_offset|_FillValue|missing_value|_Unsigned|values_block_\d+_kind"
)
_SHOWN_CHARACTERS = 200
_APPEND_IN_PANDAS = "; load each source by itself, and join them with pandas.concat"
_COMPARED_NBYTES = 8 * MiB


class _MismatchError(Exception):
    pass


def join(opened: Iterable[Source]) -> Source:
    """What does not match becomes unreadable, so that it stops only a job that needs it."""
    sources = list(opened)
    first = sources[0]
    joiner = _Joiner(sources)
    nodes: dict[str, Node] = {}
    for path in dict.fromkeys(path for source in sources for path in source.nodes):
        parent = parent_of(path)
        if path in nodes or (path and not isinstance(nodes.get(parent), Group)):
            continue
        if name_of(path) in (CATEGORIES, SEARCH_INDEXES) and is_pandas_table(first, parent):
            # All have the first's categories, and an index knows the rows of one source only.
            if name_of(path) == CATEGORIES and path in first.nodes:
                nodes |= {below: first.nodes[below] for below in first.below(path)}
            continue
        try:
            nodes[path] = joiner.node(path)
        except _MismatchError as error:
            if not path:
                raise SourceError(f"Cannot join {first.location}: {error}.") from None
            nodes[path] = Unreadable(reason=str(error))
    skipped = {key: why for s in sources for key, why in s.record.get("skipped", {}).items()}
    return Source(
        location=f"{first.location} and {counted(len(sources) - 1, 'other source')}",
        kind=f"{len(sources)} joined sources",
        nodes=nodes,
        files=[file for source in sources for file in source.files],
        outer_episodes=_outer_episodes(sources),
        handles=[handle for source in sources for handle in source.handles],
        # The old rows of shuffled stores are those of several sources, so they are plain columns.
        record={key: value for key, value in first.record.items() if key != "shuffled"}
        | {"sources": joiner.records()}
        | ({"skipped": skipped} if skipped else {}),
    )


def _outer_episodes(sources: Sequence[Source]) -> list[Leaf]:
    leaves = [leaf for source in sources for leaf in source.outer_episodes[:1]]
    if len(leaves) < len(sources):
        return []
    arrays, _ = numbered_through(leaves)
    return [Leaf(array=StackedArray.of(arrays, (sum(array.shape[0] for array in arrays),)))]


class _Joiner:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        named = [
            (node, names)
            for node in sources[0].nodes.values()
            if isinstance(node, Leaf) and (names := node.array.dimension_names)
        ]
        self._growing = {
            name
            for node, names in named
            for name, limit in zip(names[:1], node.hdf5.get("maxshape", ()), strict=False)
            if limit is None and is_given_name(name)
        }
        self._later_dimensions = {name for _, names in named for name in names[1:]}
        self._row_dimensions = {names[0] for _, names in named if not self._is_static(names[0])}

    def records(self) -> list[Json]:
        return [{"name": Path(source.location).name, **source.record} for source in self._sources]

    def node(self, path: str) -> Node:
        nodes = [self._own(source, path) for source in self._sources]
        first = nodes[0]
        self._require_same("is", map(_with_row_shape, nodes))
        if saved := [source.location for source in self._sources if is_saved_root(source, path)]:
            raise _MismatchError(
                f"`save` wrote it in {saved[0]}, and saved objects have no rows to join; load "
                "each source by itself"
            )
        if any(map(is_of_pandas, nodes)):
            self._require_same_tables(path)
        self._require_same("has the enum", (node.hdf5.get("enum") for node in nodes))
        if isinstance(first, Compound) or (isinstance(first, Leaf) and first.array.shape):
            names = dict.fromkeys(name for node in nodes for name in node.attributes)
            for name in filter(_MEANINGS.fullmatch, names):
                values = (node.attributes.get(name, Attribute(None)).plain for node in nodes)
                self._require_same(f"has the {name}", map(repr, values))
        lost = {name: why for node in nodes for name, why in node.lost_attributes.items()}
        joined = replace(first, lost_attributes=lost, hdf5=self._hdf5_record(path, nodes), parts={})
        for number, node in enumerate(nodes):
            if differing := _differing(first, node):
                joined.parts[str(number)] = {"attributes": differing}
        if isinstance(joined, Leaf):
            leaves = [node for node in nodes if isinstance(node, Leaf)]
            joined.is_shuffled = any(leaf.is_shuffled for leaf in leaves)
            arrays = [leaf.array for leaf in leaves]
            if is_episode_column(first):
                arrays, episodes = numbered_through(leaves)
                joined.attributes = joined.attributes | {EPISODE_NAMES: episodes}
            self._join_arrays(joined, arrays)
        elif joined.hdf5.get("shape") and (
            isinstance(joined, Compound) or name_of(path) in self._row_dimensions
        ):
            rows = sum(node.hdf5["shape"][0] for node in nodes)
            joined.hdf5["shape"] = [rows, *joined.hdf5["shape"][1:]]
            _allow_rows(joined, rows)
        return joined

    def _hdf5_record(self, path: str, nodes: list[Node]) -> Json:
        """Take the type of the source with the widest strings, which holds the others' too."""
        if not isinstance(nodes[0], Leaf | Compound):
            return dict(nodes[0].hdf5)
        widths = [
            sum(source.arrays[p].dtype.itemsize for p in source.below(path) if p in source.arrays)
            for source in self._sources
        ]
        record = dict(nodes[widths.index(max(widths))].hdf5)
        if record.get("fill") != nodes[0].hdf5.get("fill"):
            record.pop("fill", None)  # `export` then takes the array's
        return record

    def _own(self, source: Source, path: str) -> Node:
        if (node := source.nodes.get(path)) is None:
            other = next(other for other in self._sources if path in other.nodes)
            raise _MismatchError(f"it is in {other.location}, but not in {source.location}")
        if isinstance(node, Unreadable):
            raise _MismatchError(f"in {source.location}, {node.reason}")
        return node

    def _require_same_tables(self, path: str) -> None:
        tables = [_table_facts(source, path) for source in self._sources]
        for name in tables[0]:
            facts = (table.get(name) for table in tables)
            self._require_same(f"has, as the {name},", facts, _APPEND_IN_PANDAS)

    def _require_same(self, verb: str, facts: Iterable[object], remedy: str = "") -> None:
        expected, *others = facts
        for source, found in zip(self._sources[1:], others, strict=True):
            if found != expected:
                raise _MismatchError(
                    f"it {verb} {_short(found)} in {source.location}, but {_short(expected)} in "
                    f"{self._sources[0].location}{remedy}"
                )

    def _join_arrays(self, joined: Leaf, arrays: list[Array]) -> None:
        first = arrays[0]
        if not first.shape:
            for number, array in enumerate(arrays):
                if not _are_equal(first, array):
                    value = Attribute.of(array.form, array.values(()))
                    joined.parts.setdefault(str(number), {})["value"] = value.to_json()
        elif growing := self._growing.intersection((first.dimension_names or ())[1:]):
            raise _MismatchError(f"the dimension {listing(growing)} grows, and is not its first")
        elif self._is_static((first.dimension_names or [None])[0]):
            for source, array in zip(self._sources, arrays, strict=True):
                if array is not first and not _are_equal(first, array):
                    raise _MismatchError(
                        f"it does not run along the rows, yet differs in {source.location}"
                    )
        elif isinstance(first.form, Reference):
            raise _MismatchError("it holds references, which point into one file only")
        else:
            shape = (sum(array.shape[0] for array in arrays), *first.shape[1:])
            joined.array = stacked = StackedArray.of(arrays, shape)
            stacked.origins = [source.location for source in self._sources]
            if (names := stacked.dimension_names) and not is_given_name(names[0]):
                stacked.dimension_names = (None, *names[1:])
            joined.hdf5.pop("shape", None)  # padding stays, as rows follow it
            _allow_rows(joined, shape[0])

    def _is_static(self, dimension: str | None) -> bool:
        """Whether a dimension describes all the sources, as latitude does, and is not the rows."""
        if not is_given_name(dimension) or dimension in self._growing:
            return False
        return bool(self._growing) or dimension in self._later_dimensions


def _short(fact: object) -> str:
    text = str(fact)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _table_facts(source: Source, path: str) -> dict[str, object]:
    from chunkflow.storage.pandas.formats import Table, refusing_damage
    from chunkflow.storage.pandas.pickles import RefusedError

    if not is_pandas_table(source, path):
        raise _MismatchError(
            f"in {source.location} it is not in pandas' table format, the only one that can be "
            f"joined{_APPEND_IN_PANDAS}, or write them with format='table'"
        )
    try:
        with refusing_damage():
            return Table(source, path, lambda a: a.form.present(a.values(whole(a.shape)))).facts()
    except (RefusedError, DamageError) as error:
        raise _MismatchError(f"in {source.location}, {error}") from None


def _allow_rows(node: Node, rows: int) -> None:
    if (limits := node.hdf5.get("maxshape")) and limits[0] is not None:
        node.hdf5["maxshape"] = [max(rows, limits[0]), *limits[1:]]


def _with_row_shape(node: Node) -> str:
    """Say all that must be the same for two nodes to be joined."""
    if is_episode_column(node):
        return "a column of gathered episodes"
    if isinstance(node, Leaf):
        array = node.array
        # Strings of a fixed width are as wide as each file's longest.
        name = {"S": "bytes of fixed size", "U": "Unicode"}.get(array.dtype.kind, array.form.name)
        name += str(getattr(array.form, "shape", "") or "")
        return f"{name} in rows of shape {array.shape[1:]}" if array.shape else f"a scalar {name}"
    return node.description


def _differing(first: Node, other: Node) -> Json:
    names = dict.fromkeys([*first.attributes, *other.attributes])
    if is_episode_column(first):
        names.pop(EPISODE_NAMES, None)  # the join has those of all
    return {
        name: other.attributes[name].to_json() if name in other.attributes else None
        for name in names
        if first.attributes.get(name) != other.attributes.get(name)
    }


def _are_equal(first: Array, second: Array) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    block = grow(clip(first.grain, first.shape), first.shape, _COMPARED_NBYTES // first.item_nbytes)
    regions = cells(first.shape, block)
    return all(same_values(first.values(r), second.values(r)).all() for r in regions)
