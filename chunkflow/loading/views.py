"""Lazy Dask and xarray views. Dask's computations are its own, outside the budget and the cache."""

import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from chunkflow.loading.table import Table, gather_sequences
from chunkflow.patterns import free_name
from chunkflow.plans.dimensions import name_dimensions
from chunkflow.plans.regions import Region, Shape, clip, grow, shape_of
from chunkflow.plans.rows import Rows, is_run, moves_by_block, pick
from chunkflow.plans.sequences import cover
from chunkflow.sizes import MiB
from chunkflow.storage import netcdf
from chunkflow.storage.arrays import Array
from chunkflow.storage.attributes import values_of
from chunkflow.storage.forms import Values, decode
from chunkflow.storage.tree import Group, Leaf, Link, Node, Source, child, name_of, parent_of
from chunkflow.storage.zarr.attributes import TEXT_ONLY

if TYPE_CHECKING:
    import dask.array
    import xarray

Attributes = dict[str, Any]

_BLOCK_NBYTES = 64 * MiB


@dataclass(frozen=True, eq=False)
class _Sliceable:
    """Some rows of an array, which Dask indexes with an int, slice or list for each axis."""

    array: Array
    rows: Rows | None
    step_rows: int
    span: Shape = ()
    """The length of a sequence, if each of the rows stands for one."""

    @property
    def shape(self) -> Shape:
        if self.rows is None:
            return self.array.shape
        return (len(self.rows), *self.span, *self.array.shape[1:])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.form.shown_dtype

    def __getitem__(self, key: Any) -> Values:
        keys = key if isinstance(key, tuple) else (key,)
        keys += (slice(None),) * (self.ndim - len(keys))
        pairs = list(map(_enclose, keys, self.shape))
        values = self.array.form.present(self._read(*(box for box, _ in pairs)))
        return np.asarray(values[(*(key for _, key in pairs), ...)])

    def _read(self, *region: slice) -> Values:
        if self.rows is None:
            return self.array.values(region)
        rows = pick(self.rows, range(region[0].start, region[0].stop))
        if not self.span:
            return self._read_rows(rows, region[1:])
        rows, firsts = cover(rows, *self.span)
        return gather_sequences(self._read_rows(rows, region[2:]), firsts, *self.span)[:, region[1]]

    def _read_rows(self, rows: Rows, others: Region) -> Values:
        if is_run(rows):
            return self.array.values((slice(rows.start, rows.start + len(rows)), *others))
        out = np.empty((len(rows), *shape_of(others)), self.array.dtype)
        for block, moves in moves_by_block([rows], self.step_rows).items():
            stop = min((block + 1) * self.step_rows, self.array.shape[0])
            values = self.array.values((slice(block * self.step_rows, stop), *others))
            for source, target in moves:
                out[target] = values[source]
        return out


def _enclose(key: Any, length: int) -> tuple[slice, Any]:
    """Return the run of an axis that holds what a key asks for, and the key within that run."""
    if isinstance(key, slice):
        wanted = range(length)[key]
        ends = [*wanted[:1], *wanted[-1:]]
        return slice(min(ends, default=0), max(ends, default=-1) + 1), slice(
            None, None, wanted.step
        )
    numbers = np.asarray(key, int) % length
    first = int(numbers.min(initial=length - 1))
    return slice(first, int(numbers.max(initial=first)) + 1), (numbers - first).tolist()


def _to_dask(view: _Sliceable, block_rows: int | None = None) -> "dask.array.Array":
    import dask.array

    array = view.array
    block = grow(clip(array.grain, array.shape), array.shape, _BLOCK_NBYTES // array.item_nbytes)
    chunks: list[int | Shape] = list(block)
    if view.rows is not None:
        most_rows = max(1, (block_rows or block[0]) // math.prod(view.span))
        chunks[:1] = [_row_blocks(view.rows, most_rows), *view.span]
    lazy: dask.array.Array = dask.array.from_array(
        view,
        chunks=tuple(chunks),
        # Named by its path, a rewritten store would show the values that Dask kept of the old one.
        name=f"chunkflow-{uuid.uuid4().hex}",
        meta=np.empty((0,) * view.ndim, view.dtype),
    )
    return lazy


def _row_blocks(rows: Rows, block_rows: int) -> Shape:
    """Return block lengths that end where stored chunks do."""
    first = min(len(rows), -rows.start % block_rows) if is_run(rows) else 0
    count, last = divmod(len(rows) - first, block_rows)
    return tuple(filter(None, (first, *[block_rows] * count, last))) or (0,)


def column_array(
    table: Table, name: str, rows: Rows, block_rows: int | None = None
) -> "dask.array.Array":
    column, span = table.column(name), (table.span,) if table.span else ()
    return _to_dask(_Sliceable(column.array, rows, column.block_rows, span), block_rows)


def variable_attributes(node: Node) -> Attributes:
    """Return an array's attributes, with text for the bytes that `xarray.decode_cf` must read."""
    hidden = netcdf.bookkeeping(node)
    attributes = {
        name: value for name, value in values_of(node.attributes).items() if name not in hidden
    }
    texts = {name: attributes.get(name) for name in TEXT_ONLY}
    return attributes | {name: decode(t) for name, t in texts.items() if isinstance(t, bytes)}


def to_xarray(
    table: Table, rows: Rows, attributes: Attributes, column_attributes: Mapping[str, Attributes]
) -> "xarray.Dataset":
    import xarray

    arrays = table.arrays
    # Many of xarray's methods need all variables in the same blocks of rows.
    chunks = max(1, _BLOCK_NBYTES // max(1, table.chunk_rows * table.row_nbytes))
    lazy = {name: column_array(table, name, rows, chunks * table.chunk_rows) for name in arrays}
    names = _shared_dimensions(arrays, {n: (len(rows), *a.shape[1:]) for n, a in arrays.items()})
    if table.span:  # the rows of a sequence take the place of the table's
        first = free_name("sequence", {*arrays, *chain.from_iterable(names.values())})
        names = {name: (first, *own) for name, own in names.items()}
    variables = {name: (names[name], lazy[name], column_attributes[name]) for name in arrays}
    return xarray.Dataset(variables, attrs=attributes)


def _shared_dimensions(
    arrays: Mapping[str, Array], shapes: Mapping[str, Shape]
) -> dict[str, tuple[str, ...]]:
    """Name the axes of columns from any groups as those of one group, with one first axis."""
    given = {
        name: array.dimension_names or (None,) * len(array.shape) for name, array in arrays.items()
    }
    firsts = {names[0] for names in given.values()}
    first = firsts.pop() if len(firsts) == 1 else None
    flat = {name: name.replace("/", "\N{DIVISION SLASH}") for name in arrays}
    declared = {
        flat[name]: [
            first,
            *(given[name][axis] or f"{name}_{axis}" for axis in range(1, len(shapes[name]))),
        ]
        for name in arrays
    }
    named = name_dimensions({flat[name]: shapes[name] for name in arrays}, declared)
    return {name: named[flat[name]] for name in arrays}


def to_datatree(source: Source) -> "xarray.DataTree":
    import xarray

    reached = {path: source.resolve(path) for path in source.nodes}
    paths = {_variable_path(source, p): own for p, own in reached.items() if own in source.arrays}
    arrays = {path: source.arrays[own] for path, own in paths.items()}
    shapes = {path: array.shape for path, array in arrays.items()}
    declared = {path: array.dimension_names for path, array in arrays.items()}
    names = name_dimensions(shapes, declared, source.groups, as_tree=True)
    variables: dict[str, dict[str, Any]] = {group: {} for group in source.groups}
    for path, array in arrays.items():
        lazy = _to_dask(_Sliceable(array, None, 1))
        attributes = variable_attributes(source.nodes[paths[path]])
        variables[parent_of(path)][name_of(path)] = (names[path], lazy, attributes)
    trees: dict[str, xarray.DataTree] = {}
    for group in reversed(source.groups):
        members = (path for path in source.members[group] if path in trees)
        children = {_child_name(name_of(path)): trees.pop(path) for path in members}
        attributes = values_of(source.nodes[group].attributes)
        trees[group] = xarray.DataTree(xarray.Dataset(variables[group], attrs=attributes), children)
    return trees[""]


def _variable_path(source: Source, path: str) -> str:
    plain = child(parent_of(path), name_of(path).removeprefix(netcdf.NON_COORDINATE_PREFIX))
    return path if isinstance(source.nodes.get(plain), Group | Leaf | Link) else plain


def _child_name(name: str) -> str:
    """xarray would take these for steps of a path."""
    return name.replace(".", "%2E") if name in (".", "..") else name
