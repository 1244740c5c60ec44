"""The user's own values as further columns of a table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from chunkflow.base.errors import UsageError, counted
from chunkflow.model.arrays import Array
from chunkflow.model.assigned import ComputedArray, SpreadArray
from chunkflow.model.forms import form_of
from chunkflow.model.in_memory import MemoryArray
from chunkflow.plans.regions import strips
from chunkflow.plans.rows import Rows, as_array, in_stored_order, is_run, stored_order
from chunkflow.reading.table import Table
from chunkflow.writing.batches import stored_column

_KEPT_SHARE = 4  # a Dask array of up to a quarter of the budget is computed only once


def with_columns(table: Table, rows: Rows, columns: Mapping[str, Any]) -> Table:
    if table.span:
        raise UsageError(
            "assign takes a value for each row, and these are sequences. Assign to the dataset of "
            "rows, and then make the sequences."
        )
    ascending, order = in_stored_order(rows), stored_order(rows)
    if isinstance(ascending, np.ndarray) and _has_repeats(ascending):
        raise UsageError(
            "This dataset has a row more than once, which could get two values. Assign first, and "
            "take the subset of that."
        )
    arrays = table.arrays
    for name, given in columns.items():
        own = _array(name, given, len(rows), order, table.ledger.limit // _KEPT_SHARE)
        if not (is_run(rows) and len(rows) == table.length):
            shape = (table.length, *own.shape[1:])
            own = SpreadArray(path=name, shape=shape, form=own.form, inner=own, rows=ascending)
        arrays[name] = own
    assigned = Table.of(table.location, arrays, table.ledger, files=table.files)
    return replace(assigned, counter=table.counter)


def _has_repeats(ascending: Rows) -> bool:
    reaches = (ascending[strip.start : strip.stop + 1] for strip in strips(len(ascending)))
    return any(not np.diff(as_array(reach)).all() for reach in reaches)


def _array(name: str, given: Any, count: int, order: Any, most_kept_nbytes: int) -> Array:
    """Return the values `in_stored_order`."""
    given = given.data if hasattr(given, "dims") else given  # of xarray
    if not hasattr(given, "__dask_graph__"):
        try:
            values, form = stored_column(given)
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                f"Cannot assign {name!r}: {error}. Give an array with a value for each row."
            ) from None
        _require_length(name, values.shape, count)
        # A copy, or the cache and the array would differ once the caller has changed it.
        return MemoryArray.of(name, np.array(values[order]), form)
    if not hasattr(given, "chunksize") or given.dtype.kind in "OVT":
        raise UsageError(f"{name!r} is no Dask array of a fixed type. Give its .compute().")
    if np.isnan(given.shape).any():
        raise UsageError(f"{name!r} has an unknown shape. Give its .compute_chunk_sizes().")
    _require_length(name, given.shape, count)
    lazy, is_kept = given[order], given.nbytes <= most_kept_nbytes
    chunks, form = None if is_kept else lazy.chunksize, form_of(lazy.dtype)
    return ComputedArray(
        path=name, shape=lazy.shape, form=form, chunks=chunks, lazy=lazy, is_kept=is_kept
    )


def _require_length(name: str, shape: tuple[int, ...], count: int) -> None:
    if shape[:1] != (count,):
        raise UsageError(
            f"{name!r} has the shape {shape}, for {counted(count, 'row')}. Give a value for each."
        )
