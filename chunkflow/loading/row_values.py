"""A label or a weight for each row of a dataset, from a column or from the user's own array."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from chunkflow.errors import UsageError, counted
from chunkflow.loading.reader import read_rows
from chunkflow.loading.table import Table
from chunkflow.plans.permutation import Integers
from chunkflow.plans.rows import Rows
from chunkflow.plans.sequences import cover
from chunkflow.plans.weighting import Weights, balanced
from chunkflow.storage.forms import Values

RowValues = str | ArrayLike
"""A column's name, or a value for each row."""


def labels_of(table: Table, rows: Rows, choice: RowValues, argument: str) -> Integers:
    return numbered(_values(table, rows, choice, argument), argument)


def weights_of(
    table: Table, rows: Rows, weights: RowValues | None, balance: RowValues | None
) -> Weights | None:
    if weights is None and balance is None:
        return None
    found = np.ones(len(rows)) if weights is None else _weights(table, rows, weights)
    if not len(rows):
        return None
    found = found / found.max()  # so that no sum overflows
    return found if balance is None else balanced(labels_of(table, rows, balance, "balance"), found)


def _weights(table: Table, rows: Rows, choice: RowValues) -> Weights:
    values = _values(table, rows, choice, "weights")
    if values.dtype.kind not in "biuf" or values.size != len(rows):
        raise UsageError(
            f"weights needs one number for each row, not {values.dtype} of shape {values.shape}."
        )
    weights = values.reshape(-1).astype(np.float64)
    if len(wrong := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise UsageError(
            f"Row {wrong[0]} has the weight {weights[wrong[0]]}. Weights are finite, and 0 or more."
        )
    if len(rows) and not weights.any():
        raise UsageError("All weights are 0. Give some rows a weight above that.")
    return weights


def _values(table: Table, rows: Rows, choice: RowValues, argument: str) -> Values:
    if isinstance(choice, str):
        return _column_values(table, rows, choice, argument)
    try:
        values = np.asarray(choice)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{argument} is neither a column's name nor an array: {error}") from None
    if values.shape[:1] != (len(rows),):
        raise UsageError(
            f"{argument} has the shape {values.shape}, for {counted(len(rows), 'row')}. "
            "Give a column's name, or a value for each row."
        )
    return values


def _column_values(table: Table, rows: Rows, name: str, argument: str) -> Values:
    alone = replace(table, columns={name: table.column(name)}, span=None)
    if not table.span:
        return read_rows(alone, rows, None)[name]
    stored_rows, firsts = cover(rows, table.span)
    values = read_rows(alone, stored_rows, None)[name]
    runs = np.append(0, np.cumsum(np.diff(numbered(values, argument)) != 0))
    if (runs[firsts] != runs[firsts + table.span - 1]).any():
        raise UsageError(
            f"{name!r} changes within a sequence, so it cannot serve as {argument}. Make the "
            f"sequences with group={name!r}, or give an array with a value for each sequence."
        )
    return values[firsts]


def _ranks(values: Values) -> Integers:
    # `return_inverse` would take three times the memory.
    return np.searchsorted(np.unique(values), values)


def numbered(values: Values, argument: str) -> Integers:
    """Number the distinct values from 0. A row with several, as in one-hot labels, is one value."""
    labels = np.zeros(len(values), np.int64)
    try:
        for number, field in enumerate(values.reshape(len(values), -1).T if values.size else ()):
            own = _ranks(field)
            labels = _ranks(labels * (own.max() + 1) + own) if number else own
    except (TypeError, ValueError):
        raise UsageError(
            f"The values of {argument} cannot be compared. Give numbers or strings."
        ) from None
    return labels
