"""Making decoded sources alike before they are joined, and what their join can do without."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from chunkflow.formats import anndata
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Dates, Form, Sparse, Values
from chunkflow.model.mapped import MappedArray, widened
from chunkflow.model.sparse import SparseArray
from chunkflow.model.tree import Group, Leaf, Node, Source, Unreadable, child
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Region, Shape, whole
from chunkflow.transforms.decoding.cells import frames_of
from chunkflow.transforms.decoding.cf import MOST_TABLES, TabledArray, as_dates, retyped
from chunkflow.transforms.decoding.frames import column_at, united
from chunkflow.transforms.joining.join import Unjoined
from chunkflow.transforms.pruning import with_replaced

Changes = dict[str, Mapping[str, Node]]


def made_alike(sources: Sequence[Source]) -> Sequence[Source]:
    for root in anndata.roots(sources[0]):
        for frame in frames_of(sources[0], root):
            if all(isinstance(source.nodes.get(frame), Group) for source in sources):
                sources = _with_one_frame(sources, frame)
        for genes in anndata.MATRICES:
            if (wanted := _genes(sources[0], child(root, genes))) is not None:
                sources = [_in_order_of(wanted, source, root, genes) for source in sources]
    tabled = [a for s in sources for a in s.arrays.values() if isinstance(a, TabledArray)]
    for array in tabled:
        array.share = min(1, MOST_TABLES / len(tabled))
    return _with_one_type(sources)


def _with_one_frame(sources: Sequence[Source], frame: str) -> list[Source]:
    first = sources[0].nodes[frame]
    index, changes = anndata.index_of(first), [Changes() for _ in sources]
    for name in (index, *anndata.columns_of(sources[0], frame)):
        names = (anndata.index_of(s.nodes[frame]) if name == index else name for s in sources)
        paths, home = [child(frame, own) for own in names], child(frame, name)
        found = [
            path in s.nodes and column_at(s, path) for s, path in zip(sources, paths, strict=True)
        ]
        if len(columns := [column for column in found if column]) == len(sources):
            for own, path, column in zip(changes, paths, united(columns, home), strict=True):
                own[path] = column.nodes(home)
    changed = map(with_replaced, sources, changes)
    return [replace(source, nodes=source.nodes | {frame: first}) for source in changed]


def _genes(source: Source, frame: str) -> list[bytes] | None:
    if frame not in source.nodes:
        return None
    path = child(frame, anndata.index_of(source.nodes[frame]))
    column = column_at(source, path) if path in source.nodes else None
    return column and column.values.values(whole(column.values.shape)).tolist()


def _in_order_of(wanted: list[bytes], source: Source, root: str, frame: str) -> Source:
    """Genes that differ, or whose names repeat, are left for the join to refuse."""
    own = _genes(source, child(root, frame)) or []
    places = {gene: place for place, gene in enumerate(own)}
    if own == wanted or not len(places) == len(own) == len(wanted) or places.keys() != {*wanted}:
        return source
    order, nodes = np.array([places[gene] for gene in wanted]), dict(source.nodes)
    axes = dict.fromkeys(anndata.MATRICES[frame], 1) | {frame: 0, f"{frame}m": 0}
    for top, axis in axes.items():
        for path, leaf in _leaves(source, child(root, top)):
            if isinstance(array := leaf.array, SparseArray):
                nodes[path] = replace(leaf, array=replace(array, column_places=np.argsort(order)))
            elif array.shape[axis : axis + 1] == order.shape and not path.endswith("/categories"):
                nodes[path] = replace(leaf, array=_Picked.of(array, axis, order))
    return replace(source, nodes=nodes)


def _leaves(source: Source, top: str) -> Iterator[tuple[str, Leaf]]:
    paths = source.below(top) if top in source.nodes else ()
    return ((path, node) for path in paths if isinstance(node := source.nodes[path], Leaf))


@dataclass(eq=False, kw_only=True)
class _Picked(MappedArray):
    """An array with one axis in another order."""

    axis: int
    order: Integers

    @classmethod
    def of(cls, array: Array, axis: int, order: Integers) -> Array:
        return cls(
            path=array.path, shape=array.shape, form=array.form, inner=array, axis=axis, order=order
        )

    def inner_region(self, region: Region) -> Region:
        return (*region[: self.axis], slice(0, len(self.order)), *region[self.axis + 1 :])

    def convert(self, region: Region, stored: Values, out: Values) -> None:
        out[...] = stored.take(self.order[region[self.axis]], self.axis)

    @property
    def grain(self) -> Shape:
        return (*self.inner.grain[: self.axis], len(self.order), *self.inner.grain[self.axis + 1 :])


def _with_one_type(sources: Sequence[Source]) -> list[Source]:
    """Promote numbers as NumPy does. Beside dates of cftime, NumPy's become those too."""
    changes = [dict(source.nodes) for source in sources]
    for path in sources[0].arrays:
        leaves = [node for s in sources if isinstance(node := s.nodes.get(path), Leaf)]
        forms = {leaf.array.form for leaf in leaves}
        if len(leaves) == len(sources) and len(forms) > 1:
            for nodes, leaf in zip(changes, leaves, strict=True):
                nodes[path] = _promoted(leaf, forms)
    return [replace(source, nodes=nodes) for source, nodes in zip(sources, changes, strict=True)]


def _promoted(leaf: Leaf, forms: set[Form]) -> Leaf:
    array, kinds = leaf.array, {form.shown_dtype.kind for form in forms}
    if all(type(form) is Form for form in forms) and (kinds <= set("biuf") or len(kinds) == 1):
        if kinds <= set("biufcmM"):
            return retyped(leaf, widened(array, np.result_type(*(form.dtype for form in forms))))
    elif isinstance(array, SparseArray) and all(isinstance(form, Sparse) for form in forms):
        data = widened(array.data, np.result_type(*(form.shown_dtype for form in forms)))
        form = replace(array.form, element=data.form)
        return replace(leaf, array=replace(array, data=data, form=form))
    dates = next((form for form in forms if isinstance(form, Dates)), None)
    if dates and array.dtype.kind == "M" and dates.calendar in ("standard", "proleptic_gregorian"):
        return as_dates(leaf, dates, _microseconds)
    return leaf


def _microseconds(times: Values) -> Values:
    return times.astype("M8[us]").view(np.int64)


def without_needless_refusals(joined: Source) -> Source:
    """Let a join of cells go on without what belongs to one file, as `anndata.concat` does."""
    changes = Changes()
    for root in anndata.roots(joined):
        frames = (child(root, name) for name in ("obs", "var"))
        needed = {child(root, "X"), *(_index_path(joined, frame) for frame in frames)}
        for top in joined.members[root]:
            is_one = top in needed or top == child(root, "raw") or not joined.members[top]
            for path in [top] if is_one else joined.members[top]:
                below = (joined.nodes[own] for own in joined.below(path))
                if reason := next((n.reason for n in below if isinstance(n, Unjoined)), None):
                    node = Unjoined(reason=reason, is_scalar=False, is_optional=path not in needed)
                    changes[path] = {path: node}
    return with_replaced(joined, changes)


def _index_path(source: Source, frame: str) -> str:
    node = source.nodes.get(frame, Unreadable(reason=""))
    return child(frame, anndata.index_of(node))
