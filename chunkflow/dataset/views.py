"""Lazy Dask arrays, whose blocks are read through the cache."""

import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from chunkflow.memory.ledger import Ledger
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Form, Sparse
from chunkflow.model.mapped import OneRow
from chunkflow.model.tree import Handle
from chunkflow.plans.regions import Shape, clip, grow
from chunkflow.plans.rows import Rows, as_array, is_run, pick, positions_of
from chunkflow.reading.boxes import block_nbytes, read_box, tile_of
from chunkflow.reading.stats import ReadCounter
from chunkflow.reading.table import Table
from chunkflow.reading.travelling import TravellingTable

if TYPE_CHECKING:
    import dask.array

Pick = int | Rows
"""What is left of an axis. A number leaves none."""


@dataclass(frozen=True, eq=False)
class View:
    """A part of a column, which takes an int, a slice or a list for each axis by itself."""

    column: TravellingTable
    form: Form
    picks: tuple[Pick, ...]
    is_dense: bool = False
    """Whether a sparse matrix is to give NumPy arrays."""
    scan_nbytes: int | None = 0
    """The size of all that Dask reads of it, block by block. None adds nothing to the cache."""
    block_rows: int | None = None
    """Those of its blocks in Dask, where other columns' have to be alike."""

    @classmethod
    def of(cls, table: Table, name: str, rows: Rows, handles: Sequence[Handle]) -> "View":
        column = TravellingTable(table.only(name), handles)
        picks = rows, *map(range, table.shown_shape(name, 1)[1:])
        return cls(column, table.columns[name].array.form, picks)

    @classmethod
    def of_array(
        cls,
        location: str,
        array: Array,
        ledger: Ledger,
        handles: Sequence[Handle],
        counter: ReadCounter | None = None,
    ) -> "View":
        """View all of an array that is no column of a dataset."""
        table = Table.of(location, {array.path: array if array.shape else OneRow.of(array)}, ledger)
        table = replace(table, counter=counter or table.counter)
        view = cls.of(table, array.path, range(table.length), handles)
        return replace(view if array.shape else view.narrowed(0), is_dense=True)

    @property
    def shape(self) -> Shape:
        return tuple(len(own) for own in self.picks if not isinstance(own, int))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.form.shown_dtype

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.form, Sparse) and not self.is_dense

    def narrowed(self, key: Any) -> "View":
        keys = iter(key if isinstance(key, tuple) else (key,))
        picks = (
            p if isinstance(p, int) else _picked(p, next(keys, slice(None))) for p in self.picks
        )
        return replace(self, picks=tuple(picks))

    def __getitem__(self, key: Any) -> Any:
        (rows, *others), table = self.narrowed(key).picks, self.column.table
        first: Any = 0 if isinstance(rows, int) else slice(None)
        rows = range(rows, rows + 1) if isinstance(rows, int) else rows
        # A sequence and a sparse row are read whole.
        start, stop = bool(table.span), len(others) - len(self.form.shown_axes)
        box = tuple(map(_enclosing, others[start:stop]))
        values = read_box(table, rows, box, self.scan_nbytes)
        corner = [*[0] * start, *(axis.start for axis in box), *[0] * (len(others) - stop)]
        if isinstance(self.form, Sparse) and self.is_dense:
            values = values.toarray()
        for axis in range(len(others), 0, -1):
            inside = _inside(others[axis - 1], corner[axis - 1])
            if not isinstance(inside, slice) or inside != slice(0, values.shape[axis]):
                values = values[(*[slice(None)] * axis, inside)]
        if self.is_sparse:
            return values[first] if first == 0 else values
        return values[first, ...]


def _picked(own: Rows, key: Any) -> Pick:
    if isinstance(key, int | np.integer):
        return int(as_array(pick(own, positions_of([int(key)], len(own))))[0])
    return pick(own, positions_of(key, len(own)))


def _enclosing(own: Pick) -> slice:
    ends = np.ravel([*own[:1], *own[-1:]] if isinstance(own, range) else np.asarray(own))
    return slice(int(ends.min()), int(ends.max()) + 1) if len(ends) else slice(0, 0)


def _inside(own: Pick, start: int) -> Any:
    if isinstance(own, int):
        return own - start
    if is_run(own) and len(own):
        return slice(own.start - start, own.stop - start)
    return as_array(own) - start


def to_dask(view: View, most_nbytes: int | None = None) -> "dask.array.Array":
    """Cut a view into blocks of whole chunks, which by default suit its budget."""
    table, block_rows = view.column.table, view.block_rows
    (column,), rows = table.columns.values(), view.picks[0]
    array, span = column.array, [table.span] if table.span else []
    if isinstance(rows, int):
        return _lazy(view, ())
    items = (most_nbytes or block_nbytes(table.ledger.limit)) // array.sizes.item_nbytes
    first, *across = grow(clip(tile_of(array), array.shape), array.shape, items)
    if first > column.block_rows:
        first -= first % column.block_rows
    most_rows = max(1, (block_rows or first) // (table.span or 1))
    # xarray saves blocks only if all but the last are alike.
    along = most_rows if block_rows else _row_blocks(rows, most_rows)
    return _lazy(view, (along, *span, *across, *array.form.shown_axes))


def _row_blocks(rows: Rows, block_rows: int) -> Shape:
    """Return block lengths that end where stored chunks do."""
    first = min(len(rows), -rows.start % block_rows) if is_run(rows) else 0
    count, last = divmod(len(rows) - first, block_rows)
    return tuple(filter(None, (first, *[block_rows] * count, last))) or (0,)


def _lazy(view: View, chunks: Sequence[Any]) -> "dask.array.Array":
    import dask.array

    if view.scan_nbytes is not None:
        (array,) = view.column.table.arrays.values()
        items = math.prod(view.shape) // max(1, math.prod(view.form.shown_axes))
        view = replace(view, scan_nbytes=items * array.sizes.item_nbytes)
    meta: Any = np.empty((0,) * view.ndim, view.dtype)
    if view.is_sparse:
        meta = view.form.present(np.empty(0, object))[:, :0]
    # Named by its path, a rewritten store would show the values that Dask kept of the old one.
    name = f"chunkflow-{uuid.uuid4().hex}"
    plain = dask.array.from_array(view, chunks=chunks, name=name, meta=meta, asarray=False)
    lazy: dask.array.Array = _sliceable()(plain.dask, name, plain.chunks, meta=meta)
    vars(lazy)["origin"] = name, view
    return lazy


@cache
def _sliceable() -> "type[dask.array.Array]":
    """The class is made on first use, as loaders do without Dask's import."""
    from dask.array import Array as DaskArray
    from dask.array.slicing import normalize_index

    class CountsAsDasks(type):
        """xarray 2026.9 refuses to compute arrays together unless their types are equal."""

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is DaskArray

        def __hash__(cls) -> int:
            return hash(DaskArray)

    class Array(DaskArray, metaclass=CountsAsDasks):
        """Dask would read whole blocks to slice them. This passes the slice on to the view."""

        def __getitem__(self, index: Any) -> Any:
            plain = super().__getitem__(index)  # type: ignore[no-untyped-call]
            name, view = vars(self).get("origin", ("", None))
            keys = index if isinstance(index, tuple) else (index,)
            is_basic = all(isinstance(k, int | np.integer | slice) or k is ... for k in keys)
            has_rows = (
                bool(keys) and isinstance(keys[0], list | np.ndarray) and np.ndim(keys[0]) == 1
            )
            is_plain = is_basic or (has_rows and all(type(k) is slice for k in keys[1:]))
            if plain is self or name != self.name or not is_plain:
                return plain
            if view.is_sparse and plain.ndim < self.ndim:
                return plain
            return _lazy(view.narrowed(normalize_index(index, self.shape)), plain.chunks)

    return Array
