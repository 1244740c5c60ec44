"""Several sources with the same columns, as one whose rows are theirs in turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import NamedTuple

from chunkflow.base.errors import SourceError, counted, listing
from chunkflow.formats.anndata import has_cells
from chunkflow.formats.meaning.axes import Axes
from chunkflow.formats.meaning.context import relations_of
from chunkflow.formats.meaning.conventions import add_conventions, add_dimensions
from chunkflow.formats.meaning.relations import Relations, are_equal
from chunkflow.formats.pandas import CATEGORIES, SEARCH_INDEXES, is_pandas_table
from chunkflow.model.arrays import Array
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Json, Reference
from chunkflow.model.stacked import StackedArray
from chunkflow.model.tree import (
    Bare,
    Compound,
    Group,
    Leaf,
    Node,
    Source,
    Unreadable,
    name_of,
    parent_of,
)
from chunkflow.transforms.episodes import group_names_of, numbered_through
from chunkflow.transforms.joining.checks import JoinChecks, MismatchError
from chunkflow.transforms.joining.dimensions import SharedAxes
from chunkflow.transforms.joining.scalars import for_each_row, with_one_origin
from chunkflow.transforms.joining.stacking import as_one_row, without_scales

_STACK = "to make each source one row, give stack=True"


@dataclass(eq=False, kw_only=True)
class Unjoined(Unreadable):
    """What does not match. It stops only a job that needs it."""

    is_scalar: bool
    is_optional: bool = False
    """Whether a job that did not name it goes on without it, and says so."""


class JoinPlan(NamedTuple):
    """Sources that are ready to be joined, and how."""

    sources: Sequence[Source]
    rows: set[str]
    """The named dimensions along which they are joined. Arrays along others are kept once."""
    relations: Relations
    remedy: str = ""
    """For an array that would be kept once, and differs."""
    repeated: Sequence[str] = ()
    """The scalar coordinates that now have a value for each row."""
    is_decoded: bool = False


def end_to_end(sources: Sequence[Source]) -> JoinPlan:
    axes = SharedAxes(sources)
    return _along(sources, axes, axes.rows, f"; {_STACK}")


def as_episodes(groups: Sequence[Source]) -> JoinPlan:
    """The user has said that they go on along their first axis, whatever they have in common."""
    axes = SharedAxes(groups)
    return _along(groups, axes, axes.rows or axes.first.rows, "; gather the groups as rows")


def _along(sources: Sequence[Source], axes: SharedAxes, rows: set[str], remedy: str) -> JoinPlan:
    relations = relations_of(sources, rows)
    repeated = [p for p in axes.scalar_coordinates if p in axes.first.coordinates if len(rows) == 1]
    if repeated:
        sources = [
            for_each_row(each, repeated, *rows) for each in with_one_origin(sources, repeated)
        ]
    return JoinPlan(sources, rows, relations, remedy, repeated)


def as_rows(sources: Sequence[Source], *, shares_coordinates: bool) -> JoinPlan:
    """Each row then has its own offsets and tables. Codes must still mean the same in all."""
    axes, found = SharedAxes(sources), Relations()
    for source in sources:
        add_conventions(found, source)
    relations, dimension = Relations(needs=found.needs), None
    if shares_coordinates:
        first = axes.first
        dated = {
            n for n in first.along if first.is_time(n) if any(map(axes.differs, first.along[n]))
        }
        shared = {
            p for p in first.coordinates if first.dimensions[p] and first.first(p) not in dated
        }
        times = {p for p in first.coordinates if first.first(p) in dated and not axes.differs(p)}
        relations.tables = shared | times
        add_dimensions(relations, first, dated, is_stacked=True)
        relations.ties.clear()
        scalars = (path for path in axes.scalar_coordinates if not parent_of(path))
        dimension = next(scalars, None)
        singles = (p for p, array in sources[0].arrays.items() if array.shape in ((), (1,)))
        sources = with_one_origin(sources, filter(axes.is_time, singles))
    rows = [as_one_row(source, relations.tables, dimension) for source in sources]
    rows = list(map(without_scales, rows)) if shares_coordinates else rows
    return JoinPlan(rows, {dimension} if dimension else set(), relations)


def join(plan: JoinPlan) -> Source:
    sources, first = plan.sources, plan.sources[0]
    joiner, optional = _Joiner(plan), {path for source in sources for path in _optional(source)}
    unlinked = {path for source in sources for path in source.unlinked_groups}
    is_as_stored = has_cells(first) and not plan.is_decoded
    advice = "; decode=True joins cells" * is_as_stored
    nodes: dict[str, Node] = {}
    for path in dict.fromkeys(path for source in sources for path in source.nodes):
        parent = parent_of(path)
        if path in nodes or (path and not isinstance(nodes.get(parent), Group)):
            continue
        if path in optional and not all(path in source.nodes for source in sources):
            continue
        if name_of(path) in (CATEGORIES, SEARCH_INDEXES) and is_pandas_table(first, parent):
            # All have the first's categories, and an index knows the rows of one source only.
            if name_of(path) == CATEGORIES and path in first.nodes:
                nodes |= {below: first.nodes[below] for below in first.below(path)}
            continue
        if path in unlinked:
            reason = "it holds what only references lead to, which belongs to one file"
            nodes[path] = Unjoined(reason=reason, is_scalar=False, hdf5={"unlinked": True})
            continue
        try:
            nodes[path] = joiner.node(path)
        except MismatchError as error:
            if not path:
                raise SourceError(f"Cannot join {first.location}: {error}.") from None
            is_scalar = not any(s.arrays[path].shape for s in sources if path in s.arrays)
            reason = str(error) + advice
            nodes[path] = Unjoined(reason=reason, is_scalar=is_scalar and path in first.arrays)
    others = f" and {counted(len(sources) - 1, 'other source')}" * (len(sources) > 1)
    return Source(
        location=first.location + others,
        kind=f"{len(sources)} joined sources",
        nodes=nodes,
        files=[file for source in sources for file in source.files],
        joined=sources,
        outer_episodes=_outer_episodes(sources),
        handles=[handle for source in sources for handle in source.handles],
        record=_record(plan, nodes),
    )


def _optional(source: Source) -> list[str]:
    """Return what holds none of the user's values, so that other sources may lack it."""
    bare = [p for p, n in source.nodes.items() if isinstance(n, Bare) and n.kind == "dimension"]
    return [*bare, *source.source_rows]


def _record(plan: JoinPlan, nodes: dict[str, Node]) -> Json:
    sources = plan.sources
    arrays = (node.array for node in nodes.values() if isinstance(node, Leaf))
    starts = {tuple(a.starts): None for a in arrays if isinstance(a, StackedArray) and a.origins}
    names = names_apart([source.location for source in sources])
    skipped = {key: why for s in sources for key, why in s.record.get("skipped", {}).items()}
    own = {
        "sources": [{"name": name, **s.record} for name, s in zip(names, sources, strict=True)],
        "join": {"dimensions": sorted(plan.rows), "starts": list(map(list, starts))}
        | ({"repeated": list(plan.repeated)} if plan.repeated else {}),
    }
    # The old rows of shuffled stores are those of several sources, so they are plain columns.
    inherited = {key: value for key, value in sources[0].record.items() if key != "shuffled"}
    return inherited | own | ({"skipped": skipped} if skipped else {})


def names_apart(locations: list[str]) -> list[str]:
    """Return the paths of sources from the folder that they share."""
    paths = [PurePath(location) for location in locations]
    folder = next((p for p in paths[0].parents if all(p in own.parents for own in paths)), None)
    return [path.relative_to(folder).as_posix() if folder else str(path) for path in paths]


def _outer_episodes(sources: Sequence[Source]) -> list[Leaf]:
    leaves = [leaf for source in sources for leaf in source.outer_episodes[:1]]
    if len(leaves) < len(sources):
        return []
    arrays, _ = numbered_through(leaves)
    return [Leaf(array=StackedArray.of(arrays, (sum(array.shape[0] for array in arrays),)))]


class _Joiner:
    """Makes one node of those that the sources have at a path."""

    def __init__(self, plan: JoinPlan) -> None:
        self._plan, self._sources = plan, plan.sources
        self._checks, self._axes = JoinChecks(plan.sources, plan.relations), Axes(plan.sources[0])
        self._has_rows = any(map(self._runs_along, self._axes.dimensions))

    def _runs_along(self, path: str) -> bool:
        is_along_rows = self._axes.first(path) in {None, *self._plan.rows}
        has_axes = bool(self._axes.dimensions[path])
        return has_axes and is_along_rows and path not in self._plan.relations.tables

    def node(self, path: str) -> Node:
        nodes = self._checks.nodes_at(path)
        first = nodes[0]
        if isinstance(first, Compound) and not all(isinstance(node, Compound) for node in nodes):
            first = Group(attributes=first.attributes)  # as another source has its fields
        lost = {name: why for node in nodes for name, why in node.lost_attributes.items()}
        joined = replace(
            first, lost_attributes=lost, hdf5=self._hdf5_record(path, [first, *nodes[1:]]), parts={}
        )
        names = group_names_of(first)
        for number, node in enumerate(nodes):
            if differing := _differing(first, node, but=names):
                joined.parts[str(number)] = {"attributes": differing}
        if isinstance(joined, Leaf):
            leaves = [node for node in nodes if isinstance(node, Leaf)]
            joined.is_shuffled = any(leaf.is_shuffled for leaf in leaves)
            arrays = [leaf.array for leaf in leaves]
            if names:
                arrays, joined_names = numbered_through(leaves, names)
                joined.attributes = joined.attributes | {names: joined_names}
            self._join_arrays(path, joined, arrays)
        elif joined.hdf5.get("shape") and self._grows(path, joined):
            rows = sum(node.hdf5["shape"][0] for node in nodes)
            joined.hdf5["shape"] = [rows, *joined.hdf5["shape"][1:]]
            _allow_rows(joined, rows)
        return joined

    def _grows(self, path: str, node: Node) -> bool:
        if not isinstance(node, Leaf | Compound):
            return name_of(path) in self._plan.rows
        arrays = (own for own in self._sources[0].below(path) if own in self._axes.dimensions)
        return any(map(self._runs_along, arrays))

    def _hdf5_record(self, path: str, nodes: list[Node]) -> Json:
        """Take the type of the source with the widest strings, which holds the others' too."""
        if not isinstance(nodes[0], Leaf | Compound) or not self._grows(path, nodes[0]):
            return dict(nodes[0].hdf5)
        widths = [
            sum(source.arrays[p].dtype.itemsize for p in source.below(path) if p in source.arrays)
            for source in self._sources
        ]
        record = dict(nodes[widths.index(max(widths))].hdf5)
        if record.get("fill") != nodes[0].hdf5.get("fill"):
            record.pop("fill", None)  # `export` then takes the array's
        return record

    def _join_arrays(self, path: str, joined: Leaf, arrays: list[Array]) -> None:
        first = arrays[0]
        if not first.shape:
            self._keep_scalar(path, joined, arrays)
        elif growing := self._plan.rows.intersection(self._axes.dimensions[path][1:]):
            raise MismatchError(f"the dimension {listing(growing)} grows, and is not its first")
        elif not self._runs_along(path):
            self._keep_once(path, arrays)
        elif tie := self._plan.relations.ties.get(path) or joined.context.get("tie"):
            raise MismatchError(
                f"it is {tie}, which a join would break; open each source by itself"
            )
        elif isinstance(first.form, Reference):
            raise MismatchError("it holds references, which point into one file only")
        else:
            shape = (sum(array.shape[0] for array in arrays), *first.shape[1:])
            joined.array = stacked = StackedArray.of(arrays, shape)
            stacked.origins = [source.location for source in self._sources]
            if (names := stacked.dimension_names) and not self._axes.first(path):
                stacked.dimension_names = (None, *names[1:])
            joined.hdf5.pop("shape", None)  # padding stays, as rows follow it
            _allow_rows(joined, shape[0])

    def _keep_scalar(self, path: str, joined: Leaf, arrays: list[Array]) -> None:
        for number, array in enumerate(arrays):
            if not are_equal(arrays[0], array):
                value = Attribute.of(array.form, array.values(()))
                joined.parts.setdefault(str(number), {})["value"] = value.to_json()
        for key, part in joined.parts.items() if path in self._axes.coordinates else ():
            if "value" in part or "units" in part["attributes"]:
                raise MismatchError(
                    "it is a coordinate with one value for a whole source, and has another in "
                    f"{self._sources[int(key)].location}{self._plan.remedy}"
                )

    def _keep_once(self, path: str, arrays: list[Array]) -> None:
        if not self._has_rows:
            raise MismatchError(
                f"the sources share the dimension {self._axes.first(path)}, so one does not go on "
                f"where another ends{self._plan.remedy}"
            )
        remedy = "" if path in self._plan.relations.tables else self._plan.remedy
        for source, array in zip(self._sources[1:], arrays[1:], strict=True):
            if not are_equal(arrays[0], array):
                raise MismatchError(
                    f"it does not run along the rows, yet differs in {source.location}{remedy}"
                )


def _allow_rows(node: Node, rows: int) -> None:
    if (limits := node.hdf5.get("maxshape")) and limits[0] is not None:
        node.hdf5["maxshape"] = [max(rows, limits[0]), *limits[1:]]


def _differing(first: Node, other: Node, but: str | None) -> Json:
    return {
        name: other.attributes[name].to_json() if name in other.attributes else None
        for name in {**first.attributes, **other.attributes}
        if name != but and first.attributes.get(name) != other.attributes.get(name)
    }
