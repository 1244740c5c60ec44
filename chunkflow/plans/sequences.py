"""Overlapping runs of rows. A sequence is known by its first row, and none is ever stored."""

import numpy as np
from numpy.typing import NDArray

from chunkflow.plans.permutation import Integers
from chunkflow.plans.rows import Rows, as_array, is_run, pick


def sequence_starts(
    rows: Rows, length: int, step: int, changes: NDArray[np.bool_] | None = None
) -> Rows:
    """Return the first rows of sequences, none of which spans a gap or a change between rows."""
    if is_run(rows) and changes is None:
        return rows[: max(0, len(rows) - length + 1) : step]
    numbers = as_array(rows)
    is_break = np.diff(numbers) != 1
    bounds = np.flatnonzero(is_break if changes is None else is_break | changes) + 1
    firsts = np.append(0, bounds)
    counts = np.maximum(0, (np.append(bounds, len(numbers)) - firsts - length) // step + 1)
    return pick(numbers, np.repeat(firsts, counts) + _numbered_runs(counts) * step)


def cover(starts: Rows, length: int) -> tuple[Rows, Integers]:
    """Return the rows of some sequences, each once and ascending, and where each begins there."""
    numbers = as_array(starts)
    if not len(numbers):
        return numbers, numbers
    firsts = numbers if isinstance(starts, range) else np.unique(numbers)
    counts = np.append(np.minimum(np.diff(firsts), length), length)
    span = range(int(firsts[0]), int(firsts[-1]) + length)
    if counts.sum() == len(span):
        return span, numbers - span.start
    rows = np.repeat(firsts, counts) + _numbered_runs(counts)
    return rows, np.searchsorted(rows, numbers)


def _numbered_runs(counts: Integers) -> Integers:
    """Turn [2, 3] into [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
