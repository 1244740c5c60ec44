"""Arrays whose samples lie along a later axis, with that axis first; and putting it back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from chunkflow.base.errors import UsageError
from chunkflow.base.patterns import select, unknown_name
from chunkflow.base.sizes import KiB, MiB
from chunkflow.formats.meaning.axes import Axes
from chunkflow.model.arrays import Array, KnowsRowSizes, measure_rows
from chunkflow.model.forms import Sparse, Values
from chunkflow.model.mapped import MappedArray
from chunkflow.model.tree import Compound, Leaf, Node, Source, Unreadable, parent_of
from chunkflow.plans.regions import Region, Shape
from chunkflow.plans.row_sizes import RowSizes

T = TypeVar("T")
RowAxis = int | str | Mapping[str, int | str]

_BY_AXIS = ("chunks", "maxshape", "shape")
# The rows of a contiguous array are then read in strips, each of which costs a call.
_STRIP_NBYTES, _MOST_GRAIN_NBYTES = 2 * KiB, 16 * MiB


def with_rows_first(source: Source, row_axis: RowAxis) -> Source:
    """Move that axis to the front, as `numpy.moveaxis` does. An array of one axis stays."""
    names, ranks = Axes(source).dimensions, _ranks(source)
    dimensions = {path: names[_arrays(source, path)[0]][:rank] for path, rank in ranks.items()}
    if isinstance(row_axis, Mapping):
        wishes = {
            path: axis
            for pattern, axis in row_axis.items()
            for path in _owners(source, ranks, select(source.arrays, pattern, "array"))
        }
    else:
        wishes = _for_all(source, dimensions, row_axis)
    nodes, rows = dict(source.nodes), set()
    for path, wish in wishes.items():
        if isinstance(wish, str) and wish not in dimensions[path]:
            raise unknown_name(wish, list(filter(None, dimensions[path])), f"dimension of {path!r}")
        axis = dimensions[path].index(wish) if isinstance(wish, str) else wish
        is_sparse = isinstance(source.arrays[_arrays(source, path)[0]].form, Sparse)
        if is_sparse and axis not in (0, -2):
            nodes[path] = Unreadable(reason="it is sparse, and row_axis cannot move its axes")
        elif -ranks[path] <= axis < ranks[path]:
            rows.add(dimensions[path][axis])
            order = [axis % ranks[path], *np.delete(range(ranks[path]), axis).tolist()]
            nodes |= _transposed(source, path, order)
        elif ranks[path] > 1:
            nodes = {own: node for own, node in nodes.items() if not own.startswith(f"{path}/")}
            nodes[path] = Unreadable(reason=f"it has no axis {axis}; give row_axis a dict, or -1")
    named = sorted(filter(None, rows))
    return replace(source, nodes=nodes, record=source.record | ({"rows": named} if named else {}))


def _for_all(
    source: Source, dimensions: Mapping[str, tuple[str | None, ...]], row_axis: int | str
) -> dict[str, int | str]:
    """Where axes have names, a number stands for that dimension of the largest array."""
    name = row_axis if isinstance(row_axis, str) else None
    if isinstance(row_axis, int):
        fitting = [p for p, own in dimensions.items() if -len(own) <= row_axis < len(own)]
        if not fitting:
            raise UsageError(f"No array of {source.location} has an axis {row_axis}. Give another.")
        sizes = {p: math.prod(source.arrays[_arrays(source, p)[0]].shape) for p in fitting}
        name = dimensions[max(fitting, key=sizes.__getitem__)][row_axis]
    elif name not in (known := {n for own in dimensions.values() for n in own if n}):
        raise unknown_name(name, sorted(known), "dimension")
    wishes: dict[str, int | str] = {
        p: name for p, own in dimensions.items() if name and name in own
    }
    if isinstance(row_axis, int):
        wishes = {p: row_axis for p, own in dimensions.items() if not (name and all(own))} | wishes
    return wishes


def with_axes_as_they_were(store: Source) -> Source:
    nodes = dict(store.nodes)
    for path in _ranks(store):
        if order := store.nodes[path].hdf5.get("axes"):
            nodes |= _transposed(store, path, np.argsort(order).tolist())
    return replace(
        store, nodes=nodes, record={k: v for k, v in store.record.items() if k != "rows"}
    )


def _ranks(source: Source) -> dict[str, int]:
    """Return those of the datasets that have axes. The fields of a compound may have more."""
    ranks, fields = {}, set()
    for path, node in source.nodes.items():
        if path and parent_of(path) in fields:
            fields.add(path)
        elif isinstance(node, Compound) and _arrays(source, path):
            ranks[path] = len(node.hdf5.get("shape", ()))
            fields.add(path)
        elif isinstance(node, Leaf):
            ranks[path] = len(node.array.shape)
    return {path: rank for path, rank in ranks.items() if rank}


def _arrays(source: Source, path: str) -> list[str]:
    return [own for own in source.below(path) if own in source.arrays]


def _owners(source: Source, ranks: Mapping[str, int], paths: list[str]) -> list[str]:
    chosen = set(paths)
    return [path for path in ranks if chosen.intersection(_arrays(source, path))]


def _transposed(source: Source, path: str, order: list[int]) -> dict[str, Node]:
    if order == sorted(order):
        return {}
    nodes = {own: source.nodes[own] for own in [path, *_arrays(source, path)]}
    nodes = {
        own: replace(node, array=_moved(node.array, order)) if isinstance(node, Leaf) else node
        for own, node in nodes.items()
    }
    record = nodes[path].hdf5 | {"axes": nodes[path].hdf5.get("axes", sorted(order))}
    record |= {
        key: list(_permuted(record[key], order)) for key in ("axes", *_BY_AXIS) if key in record
    }
    if record["axes"] == sorted(order):
        del record["axes"]
    return nodes | {path: replace(nodes[path], hdf5=record)}


def _permuted(items: Any, order: list[int]) -> tuple[Any, ...]:
    return (*(items[axis] for axis in order), *items[len(order) :])


def _moved(array: Array, order: list[int]) -> Array:
    names = array.dimension_names and (*array.dimension_names, *[None] * len(order))
    return _MovedArray(
        path=array.path,
        shape=_permuted(array.shape, order),
        form=array.form,
        chunks=array.chunks and _permuted(array.chunks, order),
        compression=array.compression,
        dimension_names=names and _permuted(names, order)[: len(array.shape)],
        fill_value=array.fill_value,
        fortran_order=order[0] == len(order) - 1 and not array.fortran_order,
        is_stream=array.is_stream,
        inner=array,
        order=[*order, *range(len(order), len(array.shape))],
    )


@dataclass(eq=False, kw_only=True)
class _MovedArray(MappedArray, KnowsRowSizes):
    """Its axis n is axis `order[n]` of `inner`."""

    order: list[int]

    def inner_region(self, region: Region) -> Region:
        return tuple(region[self.order.index(axis)] for axis in range(len(region)))

    def convert(self, region: Region, stored: Values, out: Values) -> None:
        out[...] = stored.transpose(self.order)

    def find_row_sizes(self) -> RowSizes:
        sizes = self.inner.sizes.by_row
        return RowSizes.even(self.shape[0], sizes.total) if sizes else measure_rows(self)

    @property
    def grain(self) -> Shape:
        rows, *others = _permuted(self.inner.grain, self.order)
        if not self.chunks:
            run = self.sizes.item_nbytes * math.prod(self.inner.shape[self.order[0] + 1 :])
            most = _MOST_GRAIN_NBYTES // max(1, self.sizes.row_nbytes)
            rows = max(rows, min(_STRIP_NBYTES // max(1, run), most, self.shape[0]))
        return (rows, *others)
