"""Lazy Dask arrays. Dask's computations are its own, outside the budget and the cache."""

import math
import uuid
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from chunkflow import kernel
from chunkflow.base.sizes import MiB
from chunkflow.kernel.arguments import Target
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Sparse, Values
from chunkflow.plans.moves import Line
from chunkflow.plans.regions import Region, Shape, clip, grow, shape_of
from chunkflow.plans.rows import Rows, is_run, pick
from chunkflow.plans.sequences import cover
from chunkflow.reading.table import Table

if TYPE_CHECKING:
    import dask.array

BLOCK_NBYTES = 64 * MiB


@dataclass(frozen=True, eq=False)
class DaskSource:
    """Some rows of an array, which Dask indexes with an int, slice or list for each axis."""

    array: Array
    rows: Rows | None
    step_rows: int
    span: Shape = ()
    """The length of a sequence, if each of the rows stands for one."""
    is_dense: bool = False
    """Whether a sparse matrix is to give NumPy arrays."""

    @property
    def shape(self) -> Shape:
        if self.rows is None:
            return (*self.array.shape, *self.array.form.shown_axes)
        return (len(self.rows), *self.span, *self.array.shape[1:], *self.array.form.shown_axes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.form.shown_dtype

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        keys += (slice(None),) * (self.ndim - len(keys))
        pairs = list(map(_enclose, keys, self.shape))
        if isinstance(self.array.form, Sparse):
            (rows, among_rows), (columns, among_columns) = pairs
            matrix = self.array.form.present(self._read(rows))
            matrix = matrix if keys[1] == slice(None) else matrix[:, columns]
            is_picked = among_rows != slice(None, None, 1) or among_columns != slice(None, None, 1)
            if self.is_dense:
                return np.asarray(matrix.toarray()[among_rows, among_columns])
            return matrix[among_rows, among_columns] if is_picked else matrix
        values = self.array.form.present(self._read(*(box for box, _ in pairs)))
        return np.asarray(values[(*(key for _, key in pairs), ...)])

    def _read(self, *region: slice) -> Values:
        if self.rows is None:
            return self.array.values(region)
        rows = pick(self.rows, range(region[0].start, region[0].stop))
        if not self.span:
            return self._read_rows(rows, region[1:])
        rows, firsts = cover(rows, *self.span)
        values = self._read_rows(rows, region[2:])
        out = np.empty((len(firsts), *self.span, *values.shape[1:]), values.dtype)
        kernel.gather(values, firsts, out)
        return out[:, region[1]]

    def _read_rows(self, rows: Rows, others: Region) -> Values:
        if is_run(rows):
            return self.array.values((slice(rows.start, rows.start + len(rows)), *others))
        out = np.empty((len(rows), *shape_of(others)), self.array.dtype)
        for moves in (line := Line.of([rows])).moves(self.step_rows).split(1):
            (block,) = moves.blocks
            stop = min((block + 1) * self.step_rows, self.array.shape[0])
            values = self.array.values((slice(block * self.step_rows, stop), *others))
            kernel.scatter(Target.of(out), (values,), moves.runs, moves.rows, line.places)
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


def to_dask(view: DaskSource, block_rows: int | None = None) -> "dask.array.Array":
    import dask.array

    array = view.array
    block = grow(
        clip(array.grain, array.shape), array.shape, BLOCK_NBYTES // array.sizes.item_nbytes
    )
    chunks: list[int | Shape] = [*block, *array.form.shown_axes]
    meta: Any = np.empty((0,) * view.ndim, view.dtype)
    if isinstance(form := array.form, Sparse) and not view.is_dense:
        meta = form.present(np.empty(0, object))[:, :0]
    if view.rows is not None:
        most_rows = max(1, (block_rows or block[0]) // math.prod(view.span))
        # xarray saves blocks only if all but the last are alike.
        chunks[:1] = [most_rows if block_rows else _row_blocks(view.rows, most_rows), *view.span]
    lazy: dask.array.Array = dask.array.from_array(
        view,
        chunks=tuple(chunks),
        # Named by its path, a rewritten store would show the values that Dask kept of the old one.
        name=f"chunkflow-{uuid.uuid4().hex}",
        meta=meta,
        asarray=False,
    )
    return lazy


def _row_blocks(rows: Rows, block_rows: int) -> Shape:
    """Return block lengths that end where stored chunks do."""
    first = min(len(rows), -rows.start % block_rows) if is_run(rows) else 0
    count, last = divmod(len(rows) - first, block_rows)
    return tuple(filter(None, (first, *[block_rows] * count, last))) or (0,)


def column_array(table: Table, name: str, rows: Rows) -> "dask.array.Array":
    column, span = table.column(name), (table.span,) if table.span else ()
    return to_dask(DaskSource(column.array, rows, column.block_rows, span))
