"""Several sources with the same columns, as one whose rows are theirs in turn."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from chunkflow.errors import counted
from chunkflow.plans.dimensions import is_given_name
from chunkflow.plans.regions import cells, clip, grow
from chunkflow.sizes import MiB
from chunkflow.storage.arrays import Array, same_values
from chunkflow.storage.attributes import Attribute
from chunkflow.storage.forms import Json, Reference
from chunkflow.storage.stacked import StackedArray
from chunkflow.storage.tree import (
    Compound,
    Group,
    Leaf,
    Node,
    Source,
    Unreadable,
    parent_of,
)

# With another value of one of these, the same number means something else.
_MEANINGS = ("units", "calendar", "scale_factor", "add_offset", "_FillValue", "missing_value")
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
        if not path or isinstance(nodes.get(parent_of(path)), Group):
            try:
                nodes[path] = joiner.node(path)
            except _MismatchError as error:
                nodes[path] = Unreadable(reason=str(error))
    skipped = {key: why for s in sources for key, why in s.record.get("skipped", {}).items()}
    return Source(
        location=f"{first.location} and {counted(len(sources) - 1, 'other source')}",
        kind=f"{len(sources)} joined sources",
        nodes=nodes,
        files=[file for source in sources for file in source.files],
        handles=[handle for source in sources for handle in source.handles],
        record=first.record
        | {"sources": joiner.records()}
        | ({"skipped": skipped} if skipped else {}),
    )


class _Joiner:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        # netCDF says which dimension grows, and the variables without it describe all the files.
        self._growing = {
            names[0]
            for node in sources[0].nodes.values()
            if isinstance(node, Leaf) and (names := node.array.dimension_names)
            if node.hdf5.get("maxshape", [0])[0] is None and is_given_name(names[0])
        }

    def records(self) -> list[Json]:
        return [{"name": Path(source.location).name, **source.record} for source in self._sources]

    def node(self, path: str) -> Node:
        nodes = [self._own(source, path) for source in self._sources]
        first = nodes[0]
        self._require_same("is", map(_described, nodes))
        if isinstance(first, Leaf):
            self._require_same("has the enum", (node.hdf5.get("enum") for node in nodes))
            for name in _MEANINGS if first.array.shape else ():
                values = (node.attributes.get(name, Attribute(None)).plain for node in nodes)
                self._require_same(f"has the {name}", values)
        lost = {name: why for node in nodes for name, why in node.lost_attributes.items()}
        joined = replace(first, lost_attributes=lost, hdf5=dict(first.hdf5), parts={})
        for number, node in enumerate(nodes):
            if differing := _differing(first, node):
                joined.parts[str(number)] = {"attributes": differing}
        if isinstance(joined, Leaf):
            self._join_arrays(joined, [node.array for node in nodes if isinstance(node, Leaf)])
        if isinstance(joined, Compound):
            self._join_compounds(joined, nodes)
        if any(node.hdf5.get("type") != first.hdf5.get("type") for node in nodes) or (
            isinstance(first, Leaf)
            and isinstance(joined, Leaf)
            and first.array.form != joined.array.form
        ):
            # Such as strings of other widths: `export` goes by the arrays then.
            joined.hdf5 = {key: joined.hdf5[key] for key in joined.hdf5.keys() & {"shape", "enum"}}
        return joined

    def _own(self, source: Source, path: str) -> Node:
        if (node := source.nodes.get(path)) is None:
            other = next(other for other in self._sources if path in other.nodes)
            raise _MismatchError(f"it is in {other.location}, but not in {source.location}")
        if isinstance(node, Unreadable):
            raise _MismatchError(f"in {source.location}, {node.reason}")
        return node

    def _require_same(self, verb: str, facts: Iterable[object]) -> None:
        expected, *others = facts
        for source, found in zip(self._sources[1:], others, strict=True):
            if found != expected:
                raise _MismatchError(
                    f"it {verb} {found} in {source.location}, but {expected} in "
                    f"{self._sources[0].location}"
                )

    def _join_arrays(self, joined: Leaf, arrays: list[Array]) -> None:
        first = arrays[0]
        if not first.shape:
            for number, array in enumerate(arrays):
                if not _are_equal(first, array):
                    value = Attribute.of(array.form, array.values(()))
                    joined.parts.setdefault(str(number), {})["value"] = value.to_json()
        elif self._is_static(first):
            for source, array in zip(self._sources, arrays, strict=True):
                if array is not first and not _are_equal(first, array):
                    raise _MismatchError(
                        f"it lacks the unlimited dimension, yet differs in {source.location}"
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

    def _join_compounds(self, joined: Compound, nodes: list[Node]) -> None:
        if shape := joined.hdf5["shape"]:
            joined.hdf5["shape"] = [sum(node.hdf5["shape"][0] for node in nodes), *shape[1:]]
            _allow_rows(joined, joined.hdf5["shape"][0])

    def _is_static(self, array: Array) -> bool:
        name = (array.dimension_names or [None])[0]
        return bool(self._growing) and is_given_name(name) and name not in self._growing


def misaligned(arrays: Mapping[str, Array]) -> dict[str, str]:
    """Find the joined arrays that match another in length, or in most sources, but not in each."""
    reasons = {}
    firsts: dict[tuple[int, int], str] = {}
    lengths: dict[str, list[int]] = {}
    for path, array in arrays.items():
        if not isinstance(array, StackedArray) or not array.origins:
            continue
        own = lengths[path] = [part.shape[0] for part in array.parts]
        keys = [key for key in enumerate(own) if key[1]]
        votes = Counter(firsts[key] for key in keys if key in firsts)
        models = [model for model, count in votes.most_common() if 2 * count >= len(keys)]
        models += [firsts[-1, sum(own)]] if (-1, sum(own)) in firsts else []
        if models and all(lengths[model] != own for model in models):
            usual = lengths[models[0]]
            number = next(n for n, length in enumerate(own) if length != usual[n])
            reasons[path] = (
                f"it has {counted(own[number], 'row')} in {array.origins[number]}, where "
                f"{models[0]!r} has {usual[number]:,}, so their rows would not line up"
            )
        for key in [*keys, (-1, sum(own))]:
            firsts.setdefault(key, path)
    return reasons


def _allow_rows(node: Node, rows: int) -> None:
    if (limits := node.hdf5.get("maxshape")) and limits[0] is not None:
        node.hdf5["maxshape"] = [max(rows, limits[0]), *limits[1:]]


def _described(node: Node) -> str:
    """Say all that must be the same for two nodes to be joined."""
    if isinstance(node, Leaf):
        array = node.array
        # Strings of a fixed width are as wide as each file's longest.
        name = {"S": "bytes of fixed size", "U": "Unicode"}.get(array.dtype.kind, array.form.name)
        name += str(getattr(array.form, "shape", "") or "")
        return f"{name} in rows of shape {array.shape[1:]}" if array.shape else f"a scalar {name}"
    return f"a {node}"


def _differing(first: Node, other: Node) -> Json:
    names = dict.fromkeys([*first.attributes, *other.attributes])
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
