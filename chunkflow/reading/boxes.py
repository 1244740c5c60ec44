"""Reading any part of one column through the cache, on a thread that is Dask's or the user's."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from chunkflow import kernel
from chunkflow.base.sizes import MiB
from chunkflow.base.workers import core_count
from chunkflow.memory.cache import CachePriority
from chunkflow.model.arrays import Array
from chunkflow.model.chunked import REMOTE_FETCH_NBYTES
from chunkflow.model.forms import Values
from chunkflow.plans.regions import Region, Shape, shape_of
from chunkflow.plans.rows import Rows, as_array, is_run
from chunkflow.plans.sequences import cover
from chunkflow.plans.tiling import overlapping_tiles, tile_for_boxes
from chunkflow.plans.working_set import ReadCosts
from chunkflow.reading.column_reader import ColumnReader
from chunkflow.reading.reader import Reader
from chunkflow.reading.table import Table
from chunkflow.reading.trays import PatchTray

_MOST_BLOCK_NBYTES = 64 * MiB
# A block on each thread takes a quarter of the budget. Small machines have the same blocks.
_SHARE, _FEWEST_THREADS = 4, 4


def block_nbytes(budget: int) -> int:
    """Return the size of a block of a Dask array."""
    return min(_MOST_BLOCK_NBYTES, budget // (_SHARE * max(_FEWEST_THREADS, core_count())))


def block_rows_for_all(table: Table, further_row_nbytes: int = 0) -> int:
    """Return the rows of a block that has all columns: whole chunks, and at least one."""
    chunk_nbytes = max(1, table.chunk_rows * (table.row_nbytes + further_row_nbytes))
    return table.chunk_rows * max(1, block_nbytes(table.ledger.limit) // chunk_nbytes)


def tile_of(array: Array) -> Shape:
    is_plain = array.compression == "none" and not (array.is_stream or array.fortran_order)
    is_contiguous = is_plain and not array.chunks and not array.dtype.hasobject
    is_contiguous &= array.grain[0] == 1 and not array.has_samples
    return tile_for_boxes(
        array.shape, array.sizes.item_nbytes, array.grain, is_contiguous=is_contiguous
    )


def read_box(table: Table, rows: Rows, box: Region, scan_nbytes: int | None) -> Any:
    """Read some rows of a table's one column. `box` is of the axes that its array has in them.

    They are a part of a scan of so many bytes. None adds nothing to the cache.
    """
    ((name, column),) = table.columns.items()
    array, tile = column.array, tile_of(column.array)
    if not (len(rows) and all(shape_of(box)) and _spares_tiles(array, box, tile)):
        with _reading(table, table.nbytes_of(rows), scan_nbytes) as priority:
            values = Reader(table, priority, _costs(table)).read(rows)[name]
        if shape_of(box) == array.shape[1:]:
            return values
        return values[(*[slice(None)] * (1 + bool(table.span)), *box)].copy()
    nbytes = len(rows) * (table.span or 1) * array.sizes.box_nbytes((1, *shape_of(box)))
    tiles = table.in_tiles(name, tile)
    with _reading(tiles, nbytes, scan_nbytes) as priority:
        if not table.span:
            return array.form.present(_pasted(tiles, array.shape, rows, box, priority))
        rows, firsts = cover(rows, table.span)
        values = _pasted(tiles, array.shape, rows, box, priority)
        out = np.empty((len(firsts), table.span, *values.shape[1:]), values.dtype)
        kernel.gather(values, firsts, out)
        return array.form.present(out)


def _spares_tiles(array: Array, box: Region, tile: Shape) -> bool:
    """Whether whole rows would take any tile that a box does not touch."""
    return not array.has_samples and any(
        axis.start >= step or (axis.stop - 1) // step < (length - 1) // step
        for axis, step, length in zip(box, tile[1:], array.shape[1:], strict=True)
    )


def _costs(table: Table) -> ReadCosts:
    ahead = min(REMOTE_FETCH_NBYTES, block_nbytes(table.ledger.limit))
    return table.costs._replace(fetch_ahead=ahead * table.costs.is_remote)


@contextmanager
def _reading(table: Table, nbytes: int, scan_nbytes: int | None) -> Iterator[CachePriority | None]:
    """Hold the memory of one read, and yield the priority of its blocks in the cache."""
    (column,), ledger = table.columns.values(), table.ledger
    own, block = _costs(table).total(1), block_nbytes(ledger.limit)
    with ledger.borrow(own + nbytes, core_count() * (own + block) if 4 * nbytes > block else 0):
        # Dask's order is its own, so the latest blocks are kept. A scan that is too long for that
        # would drop each before its next use, and keeps its first.
        is_long = (scan_nbytes or 0) > ledger.limit - ledger.reserved
        is_futile = is_long and ledger.would_displace_itself(column.cache_owner, nbytes)
        yield None if scan_nbytes is None or is_futile else CachePriority.RECENT


def _pasted(
    tiles: Table, shape: Shape, rows: Rows, box: Region, priority: CachePriority | None
) -> Values:
    (column,), sides = tiles.columns.values(), shape_of(box)
    firsts, length = (np.array([rows.start]), len(rows)) if is_run(rows) else (as_array(rows), 1)
    corners = np.empty((len(firsts), len(shape)), np.int64)
    corners[:, 0], corners[:, 1:] = firsts, [axis.start for axis in box]
    out, tile = np.empty((len(firsts), length, *sides), column.array.dtype), column.array.shape[1:]
    reader = ColumnReader(tiles, column, priority, _costs(tiles), nullcontext(), reads_all=False)
    reader.copy_all(overlapping_tiles(corners, (length, *sides), tile, shape), PatchTray(out, tile))
    return out.reshape(len(rows), *sides)
