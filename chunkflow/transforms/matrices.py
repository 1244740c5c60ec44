"""A sparse matrix as one array of rows, and as the group of three arrays that files have."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from chunkflow.base.patterns import lineage
from chunkflow.formats import anndata
from chunkflow.model.arrays import Array, DerivedArray
from chunkflow.model.forms import Sparse, Values, form_of
from chunkflow.model.mapped import widened
from chunkflow.model.sparse import SparseArray
from chunkflow.model.stacked import StackedArray, pieces
from chunkflow.model.tree import (
    Group,
    Leaf,
    Node,
    Source,
    Unreadable,
    child,
    name_of,
    parent_of,
    plain_attribute,
)
from chunkflow.plans.regions import Region, Shape
from chunkflow.transforms.pruning import with_replaced
from chunkflow.transforms.regrouped import RegroupedArray
from chunkflow.transforms.reordered import ReorderedArray

_MARKS = ("encoding-type", "encoding-version", "shape", "h5sparse_format", "h5sparse_shape")


def with_matrices(source: Source, groups: Iterable[str]) -> Source:
    """Make an array of each of these groups that is a sparse matrix."""
    found = {}
    for path in filter(None, groups):
        if anndata.encoding_of(source.nodes[path]) in ("csr_matrix", "csc_matrix"):
            found[path] = {path: _matrix(source, path)}
    return with_replaced(source, found)


def _matrix(source: Source, path: str) -> Node:
    group, nodes = (
        source.nodes[path],
        [source.nodes.get(child(path, n)) for n in anndata.MATRIX_PARTS],
    )
    if unreadable := [node for node in nodes if isinstance(node, Unreadable)]:
        return unreadable[0]
    leaves = [node for node in nodes if isinstance(node, Leaf) and len(node.array.shape) == 1]
    shape = plain_attribute(group, "shape") or plain_attribute(group, "h5sparse_shape")
    is_shape = isinstance(shape, list) and [type(n) is int and n >= 0 for n in shape] == [True] * 2
    kinds = [leaf.array.dtype.kind for leaf in leaves]
    if not is_shape or len(kinds) < 3 or kinds[0] not in "biufc" or not {*kinds[1:]} <= {"i", "u"}:
        return Unreadable(reason="it is a sparse matrix that lacks its shape, or one of its arrays")
    data, indices, indptr = (leaf.array for leaf in leaves)
    is_by_column = anndata.encoding_of(group) == "csc_matrix"
    if indptr.shape[0] != shape[is_by_column] + 1:
        return Unreadable(
            reason=f"its shape is {tuple(shape)}, but it has {indptr.shape[0]:,} offsets"
        )
    if data.dtype == np.float16:  # which SciPy lacks
        data = widened(data, np.dtype(np.float32))
    array = SparseArray(
        path=path,
        shape=(shape[0],),
        form=Sparse(element=data.form, width=shape[1]),
        compression=data.compression,
        data=data,
        indices=indices,
        indptr=indptr,
        is_by_column=is_by_column,
    )
    attributes = {name: own for name, own in group.attributes.items() if name not in _MARKS}
    return Leaf(array=array, attributes=attributes, is_shuffled=leaves[2].is_shuffled)


def shuffled_matrices(store: Source) -> list[str]:
    """The offsets of a matrix carry the mark of its rows."""
    offsets = (node for node in store.nodes.items() if name_of(node[0]) == "indptr")
    return [
        parent_of(path) for path, node in offsets if isinstance(node, Leaf) and node.is_shuffled
    ]


def relates_rows(path: str) -> bool:
    """Whether the columns of a matrix are its rows again, and so move with them."""
    return "obsp" in map(name_of, lineage(parent_of(path)))


def with_matrices_as_groups(source: Source, room: int) -> Source:
    """Each is then compressed by rows. `room` is the memory for sorting one that was not."""
    found = {}
    for path, leaf in source.nodes.items():
        if isinstance(leaf, Leaf) and isinstance(form := leaf.array.form, Sparse):
            marks = anndata.matrix_marks("csr_matrix", (*leaf.array.shape, form.width))
            nodes: dict[str, Node] = {path: Group(attributes=leaf.attributes | marks)}
            for name in anndata.MATRIX_PARTS:
                array = _part(path, leaf.array, form, name, room)
                is_shuffled = leaf.is_shuffled and name == "indptr"
                nodes[array.path] = Leaf(array=array, is_shuffled=is_shuffled)
            found[path] = nodes
    return with_replaced(source, found)


def _part(path: str, array: Array, form: Sparse, name: str, room: int) -> Array:
    places = array.places if isinstance(array, ReorderedArray) else None
    stored = pieces(array.source if isinstance(array, ReorderedArray) else array)
    matrices = [matrix for matrix in stored if isinstance(matrix, SparseArray)]
    assert len(matrices) == len(stored)
    *starts, count = accumulate((matrix.count for matrix in matrices), initial=0)
    dtypes = *form.part_dtypes, np.dtype(np.int64 if count >> 31 else np.int32)
    own = form_of(dtypes[anndata.MATRIX_PARTS.index(name)])
    shape = (array.shape[0] + 1 if name == "indptr" else count,)
    if places or any(matrix.is_by_column for matrix in matrices):
        return RegroupedArray(
            path=child(path, name),
            shape=shape,
            form=own,
            matrices=matrices,
            part=name,
            places=places,
            moves_columns=bool(places) and relates_rows(path),
        ).within(room)
    parts: list[Array] = [
        _Part(
            path=child(path, name),
            shape=(m.shape[0] + (m is matrices[-1]) if name == "indptr" else m.count,),
            form=own,
            inner=m,
            part=name,
            start=start,
        )
        for m, start in zip(matrices, starts, strict=True)
    ]
    return StackedArray.of(parts, shape)


@dataclass(eq=False, kw_only=True)
class _Part(DerivedArray):
    """One of the arrays of a matrix, whose entries come after `start` others."""

    inner: SparseArray
    part: str
    start: int

    def read(self, region: Region, out: Values) -> int:
        if self.part == "data":
            return self.inner.data.read(region, out)
        if self.part == "indices":
            return self.inner.read_indices([range(region[0].start, region[0].stop)], out)
        out[...] = self.inner.offsets(region[0].start, region[0].stop - 1) + self.start
        return out.nbytes

    @property
    def grain(self) -> Shape:
        stored: Array = getattr(self.inner, self.part)
        return stored.grain
