"""A label or a weight for each row of a dataset, from a column or from the user's own array."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from chunkflow.base.errors import ChunkflowError, UsageError, counted
from chunkflow.base.sizes import MiB
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Sparse, Values
from chunkflow.plans import labels
from chunkflow.plans.chunking import Chunking
from chunkflow.plans.labels import Scan, Strip
from chunkflow.plans.permutation import Integers, Labels
from chunkflow.plans.regions import STRIP_ROWS, round_up, strips
from chunkflow.plans.rows import Rows, as_array, stored_order
from chunkflow.plans.sequences import cover
from chunkflow.plans.weighting import Weights
from chunkflow.reading.reader import read_rows
from chunkflow.reading.table import Table

RowValues = str | ArrayLike
"""A column's name, or a value for each row."""

_READ_NBYTES = 4 * MiB
_STRIP_ITEMS = 2**17


def labels_of(table: Table, rows: Rows, choice: RowValues, argument: str) -> Labels:
    return _numbered(_scan(table, rows, choice, argument), len(rows), argument)


def numbered(values: Values, argument: str) -> Labels:
    """Number the distinct values from 0. A row with several, as in one-hot labels, is one value."""
    return _numbered(partial(_in_strips, values), len(values), argument)


def _numbered(scan: Scan, count: int, argument: str) -> Labels:
    try:
        return labels.numbered(scan, count)
    except ChunkflowError:
        raise
    except (TypeError, ValueError):
        raise UsageError(
            f"The values of {argument} cannot be compared. Give numbers or strings."
        ) from None


def episodes_of(column: Array, rows: Rows) -> Labels:
    """Return a byte for each row, which changes between neighbours where an episode ends."""
    found = np.empty(len(rows), np.uint8)
    begun, last = 0, None
    for places, stored in _along_storage(rows, round_up(STRIP_ROWS, column.grain[0])):
        first = int(stored[0])
        values = column.values((slice(first, int(stored[-1]) + 1),))[as_array(stored) - first]
        counts = begun + np.cumsum(np.append(values[0] != last, values[1:] != values[:-1]))
        found[places], begun, last = counts, counts[-1], values[-1]
    return found


def weights_of(
    table: Table, rows: Rows, weights: RowValues | None, balance: RowValues | None
) -> Weights | None:
    if weights is None and balance is None:
        return None
    given = np.broadcast_to(True, len(rows)) if weights is None else _weights(table, rows, weights)
    if not len(rows):
        return None
    found = None if balance is None else labels_of(table, rows, balance, "balance")
    return Weights.of(given, found)


def _weights(table: Table, rows: Rows, choice: RowValues) -> Values:
    """Return a copy in the type that they have, which is often smaller than a double."""
    weights = np.empty(0)
    for places, values in _scan(table, rows, choice, "weights")():
        if values.dtype.kind not in "biuf" or values.size != len(values):
            shape = (len(rows), *values.shape[1:])
            raise UsageError(
                f"weights needs one number for each row, not {values.dtype} of shape {shape}."
            )
        weights = weights if len(weights) else np.empty(len(rows), values.dtype)
        weights[places] = values.reshape(-1)
    for strip in strips(len(rows)):
        own = weights[strip].astype(np.float64)
        if len(wrong := np.flatnonzero(~np.isfinite(own) | (own < 0))):
            raise UsageError(
                f"Row {strip.start + wrong[0]} has the weight {own[wrong[0]]}. Weights are finite, "
                "and 0 or more."
            )
    if len(rows) and not float(weights.max()):
        raise UsageError("All weights are 0. Give some rows a weight above that.")
    return weights


def _scan(table: Table, rows: Rows, choice: RowValues, argument: str) -> Scan:
    if isinstance(choice, str):
        alone = replace(table, columns={choice: table.column(choice)})
        if isinstance(alone.arrays[choice].form, Sparse):
            raise UsageError(f"{choice!r} is sparse. Give {argument} a dense column, or an array.")
        return partial(_scan_column, alone, rows, argument)
    try:
        values = np.asarray(choice)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{argument} is neither a column's name nor an array: {error}") from None
    if values.shape[:1] != (len(rows),):
        raise UsageError(
            f"{argument} has the shape {values.shape}, for {counted(len(rows), 'row')}. "
            "Give a column's name, or a value for each row."
        )
    return partial(_in_strips, values)


def _in_strips(values: Values) -> Iterator[tuple[slice, Values]]:
    step = max(1, _STRIP_ITEMS // max(1, math.prod(values.shape[1:])))
    for start in range(0, len(values), step):
        yield (strip := slice(start, start + step)), values[strip]


def _along_storage(rows: Rows, block_rows: int) -> Iterator[tuple[Integers, Rows]]:
    """Yield the positions and the rows in each block, so that scattered rows read it once too."""
    if not len(rows):
        return
    chunking, order = Chunking.along_storage(rows, block_rows), stored_order(rows)
    positions = range(len(rows))[order] if isinstance(order, slice) else order
    bounds = chunking.starts(np.arange(len(chunking) + 1))
    for number in range(len(chunking)):
        (stored,) = chunking.pieces(np.array([number]))
        yield as_array(positions[bounds[number] : bounds[number + 1]]), stored


def _scan_column(table: Table, rows: Rows, argument: str) -> Iterator[Strip]:
    """Read a table's one column, a few MiB at a time."""
    ((name, column),) = table.columns.items()
    plain, span = replace(table, span=None), table.span
    # Beside its values, a row that is being read has its position and its number.
    wanted = max(span or 1, _READ_NBYTES // (column.array.sizes.row_nbytes + 16))
    for places, stored in _along_storage(rows, round_up(wanted, column.block_rows)):
        if span:
            stored, firsts = cover(stored, span)
        values = read_rows(plain, stored, None)[name]
        if span:
            runs = np.append(0, np.cumsum(np.diff(numbered(values, argument)) != 0))
            if (runs[firsts] != runs[firsts + span - 1]).any():
                raise UsageError(
                    f"{name!r} changes within a sequence, so it cannot serve as {argument}. Make "
                    f"the sequences with group={name!r}, or give an array with a value for each "
                    "sequence."
                )
            values = values[firsts]
        yield from ((places[strip], own) for strip, own in _in_strips(values))
