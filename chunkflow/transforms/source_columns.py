"""Columns that say which source each row is from, or an attribute of its source or episode."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from chunkflow.base.errors import SourceError, UsageError
from chunkflow.base.patterns import lineage, unknown_name
from chunkflow.formats import anndata, netcdf
from chunkflow.formats.meaning.axes import Axes
from chunkflow.formats.meaning.conventions import add_conventions
from chunkflow.formats.meaning.relations import Relations
from chunkflow.model.arrays import Array, DerivedArray, KnowsRowSizes
from chunkflow.model.assigned import PartNumbers
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Form, Text, Values, encode, form_of, objects
from chunkflow.model.mapped import ItemwiseArray
from chunkflow.model.stacked import StackedArray
from chunkflow.model.tree import Leaf, Node, Source, child, parent_of
from chunkflow.plans.regions import Region, Shape
from chunkflow.plans.row_sizes import RowSizes
from chunkflow.transforms.episodes import group_names_of


def source_starts(source: Source, column: Array) -> list[int] | None:
    """Return where each source began before any shuffle, unless rows have been added since."""
    if source.joined and isinstance(column, StackedArray) and column.origins:
        return column.starts
    recorded = source.record.get("join", {}).get("starts", [])
    fitting = [starts for starts in recorded if starts[-1] == column.shape[0]]
    return list(fitting[0]) if len(fitting) == 1 else None


def source_numbers(source: Source, column: Array, name: str) -> Array:
    """Return the number of the source of each row of a column."""
    starts = source_starts(source, column)
    if starts is None and len(source.record.get("sources", ())) > 1:
        raise SourceError(
            f"{source.location} was joined and then changed, so it does not know the source of "
            f"each row, which {name!r} needs. Open the sources as a list."
        )
    numbers = PartNumbers.of(name, starts or [0, column.shape[0]])
    numbers.dimension_names = column.dimension_names and column.dimension_names[:1]
    for path in source.source_rows:
        if source.arrays[path].shape == numbers.shape and starts:
            found = ItemwiseArray.of(source.arrays[path], numbers.form, numbers.at)
            return replace(found, path=name, dimension_names=numbers.dimension_names)
    return numbers


def require_free_name(name: object, taken: Sequence[str] | dict[str, Any]) -> str:
    if not isinstance(name, str) or not name or name in taken:
        raise UsageError(f"source_index must be a name that no column has, not {name!r}.")
    return name


def with_source_index(source: Source, name: str) -> Source:
    """Add the column beside the arrays with rows. AnnData has a place for it in `obs`."""
    add_conventions(relations := Relations(), source)
    axes, is_of_cells = Axes(source), "" in anndata.roots(source)
    paths = [p for p in source.arrays if axes.has_rows(p) and p not in relations.tables]
    path = child("obs", name) if is_of_cells and not name.startswith("obs/") else name.strip("/")
    require_free_name(path, source.nodes)
    if not paths or parent_of(path) not in source.groups:
        raise UsageError(f"{source.location} has no rows, or no group for {name!r}. Leave it out.")
    ((length, _),) = Counter(source.arrays[own].shape[0] for own in paths).most_common(1)
    model = next(source.nodes[own] for own in paths if source.arrays[own].shape[0] == length)
    assert isinstance(model, Leaf)
    leaf = Leaf(array=source_numbers(source, model.array, path), is_shuffled=model.is_shuffled)
    return replace(
        source, nodes=source.nodes | {path: anndata.marked(leaf) if is_of_cells else leaf}
    )


def attribute_column(source: Source, path: str, name: str, column: Array, label: str) -> Array:
    """Return an attribute of a node for each row of a column: that of its episode, or source."""
    numbers, found = _attribute(source, path, name, column, label)
    is_netcdf = netcdf.has_dimensions(source.nodes)
    values = [np.asarray(netcdf.shown({name: own.value}, is_netcdf)[name]) for own in found]
    are_texts = [_is_text(own) for own in values]
    are_numbers = all(own.dtype.kind in "biufc" for own in values)
    if len({own.shape for own in values}) > 1 or not (all(are_texts) or are_numbers):
        kinds = dict.fromkeys(f"{own.dtype} of shape {own.shape}" for own in values)
        raise SourceError(
            f"{label!r} makes no column, as it is {' and '.join(list(kinds)[:3])} in "
            f"{source.location}. Find it in ds.sources, and use ds.assign."
        )
    form: Form = Text()
    if are_numbers:
        form = form_of((table := np.stack(values)).dtype)
    else:
        items = (encode(item) if isinstance(item, str) else item for v in values for item in v.flat)
        table = objects(map(bytes, items), (len(values), *values[0].shape))
    return _Lookup(
        path=label,
        shape=(*numbers.shape, *table.shape[1:]),
        form=form,
        dimension_names=column.dimension_names and column.dimension_names[:1],
        inner=numbers,
        table=table,
    )


def _is_text(values: Values) -> bool:
    return all(isinstance(item, str | bytes) for item in values.flat)


def _attribute(
    source: Source, path: str, name: str, column: Array, label: str
) -> tuple[Array, list[Attribute]]:
    """Return some values, and for each row the number of its own."""
    if source.joined and (starts := source_starts(source, column)):
        parts = [
            _attribute(own, path, name, PartNumbers.of(label, [0, stop - start]), label)
            for own, (start, stop) in zip(source.joined, pairwise(starts), strict=True)
        ]
        before = accumulate((len(values) for _, values in parts), initial=0)
        raised: list[Array] = [
            ItemwiseArray.of(numbers, numbers.form, partial(np.add, count))
            for (numbers, _), count in zip(parts, before, strict=False)
        ]
        return StackedArray.of(raised, column.shape[:1]), [v for _, own in parts for v in own]
    own = source.resolve(path)
    if own is None:
        raise unknown_name(path, source.nodes, "array or group")
    node, episodes = source.nodes[own], _episodes_around(source, own, column)
    # The gathered groups' own attributes are with the column that numbers them.
    is_theirs = episodes and parent_of(episodes.array.path) == own
    if episodes and (_has(episodes, name) if is_theirs else True):
        if "sources" in source.record:
            raise SourceError(
                f"{source.location} is a join of stores, which keeps no attributes of their "
                f"episodes, as {label!r} needs. Open those stores as a list."
            )
        titles = episodes.attributes[group_names_of(episodes) or ""].plain
        return episodes.array, _values(episodes if is_theirs else node, name, titles, label)
    records = source.record.get("sources", ())
    if any(len(record.get("sources", ())) > 1 for record in records):
        raise SourceError(
            f"{source.location} is a join of joins, which keeps no attributes of their files, as "
            f"{label!r} needs. Open those stores as a list."
        )
    titles = [record["name"] for record in records] or [source.location]
    return source_numbers(source, column, label), _values(node, name, titles, label)


def _episodes_around(source: Source, path: str, column: Array) -> Leaf | None:
    for group in reversed(lineage(path)):
        for node in map(source.nodes.__getitem__, source.members[group]):
            is_as_long = isinstance(node, Leaf) and node.array.shape == column.shape[:1]
            if isinstance(node, Leaf) and is_as_long and group_names_of(node) in node.attributes:
                return node
    return None


def _has(node: Node, name: str) -> bool:
    return name in node.attributes or any(
        name in p.get("attributes", ()) for p in node.parts.values()
    )


def _values(node: Node, name: str, titles: Sequence[str], label: str) -> list[Attribute]:
    if not _has(node, name):
        raise unknown_name(name, node.attributes, f"attribute in {titles[0]}")
    values = []
    for number, title in enumerate(titles):
        changed = node.parts.get(str(number), {}).get("attributes", {})
        own = changed[name] and Attribute.from_json(changed[name]) if name in changed else None
        if not (own := own or (None if name in changed else node.attributes.get(name))):
            raise SourceError(f"{title} lacks the attribute of {label!r}. Add it, or leave it out.")
        values.append(own)
    return values


@dataclass(eq=False, kw_only=True)
class _Lookup(DerivedArray, KnowsRowSizes):
    """For each number of `inner`, that row of a table."""

    table: Values

    def read(self, region: Region, out: Values) -> int:
        numbers = self.inner.values(region[:1])
        if len(wrong := numbers[(numbers < 0) | (numbers >= len(self.table))]):
            raise SourceError(
                f"Episode {wrong[0]} was added later, and has no {self.path!r}. Use ds.assign."
            )
        out[...] = self.table[(slice(None), *region[1:])][numbers]
        return 0

    def find_row_sizes(self) -> RowSizes:
        mean = sum(map(len, self.table.flat)) // len(self.table)
        return RowSizes.even(self.shape[0], mean * self.shape[0])

    @property
    def grain(self) -> Shape:
        return (self.inner.grain[0], *self.shape[1:])
