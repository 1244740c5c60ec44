"""Selections of rows, and how they fall into blocks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chunkflow.base.errors import RowError, UsageError, counted, listing
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import strips
from chunkflow.plans.selections import (
    ChainedRows,
    RowRuns,
    Selection,
    SplitPart,
    SteppedRows,
    rows_at,
)

Rows = range | Selection | Integers
"""Row numbers in the order wanted. A range ascends."""

# A subset of a subset of a subset, and so on, becomes an array before it gets slow.
_MOST_DEPTH = 8


def as_array(rows: Rows) -> Integers:
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step)
    return np.asarray(rows)


def spelled_out(rows: Rows) -> range | Integers:
    """Return rows that are about to be read in a form that is quick to go through."""
    if not isinstance(rows, Selection):
        return rows
    if len(rows):
        first, last = rows[np.array([0, len(rows) - 1])].tolist()
        if last - first + 1 == len(rows):
            return range(first, last + 1)
    return as_array(rows)


def is_run(rows: Rows) -> TypeGuard[range]:
    """Whether rows are known to follow each other without a gap."""
    return isinstance(rows, range) and rows.step == 1


def joined(pieces: Sequence[Rows]) -> Rows:
    """Return pieces as one selection, which is a range if each goes on from the last."""
    ranges = [piece for piece in pieces if isinstance(piece, range)]
    if len(ranges) == len(pieces) and all(a[-1] + a.step == b[0] for a, b in pairwise(ranges)):
        return range(ranges[0].start, ranges[-1].stop, ranges[0].step)
    return np.concatenate([as_array(piece) for piece in pieces])


def pick(rows: Rows, positions: Rows) -> Rows:
    """Return the rows at some positions, which are picked from `range(len(rows))`."""
    if isinstance(positions, range):
        return rows[positions.start : positions.stop]
    if not isinstance(positions, Selection):
        return rows_at(rows, positions)
    if isinstance(rows, np.ndarray):
        return rows[as_array(positions)]
    if isinstance(rows, Selection) and rows.depth >= _MOST_DEPTH:
        return as_array(replace(positions, among=rows))
    return replace(positions, among=rows)


def parts_of(rows: Rows, numbers: Iterable[NDArray[Any]], count: int) -> list[Rows]:
    """Divide rows into `count` parts, given the part of each row in each of the `strips`."""
    parts = SplitPart.each_of(range(len(rows)), numbers, count)
    return [pick(rows, part) for part in parts]


def runs_of(rows: Rows, firsts: Integers, counts: Integers, step: int = 1) -> Rows:
    """Return the rows at some runs of positions."""
    if not counts.any():
        return np.empty(0, np.int64)
    return pick(rows, RowRuns(range(len(rows)), firsts[counts > 0], counts[counts > 0], step))


def end_to_end(parts: Sequence[Rows], starts: Sequence[int]) -> Rows:
    """Join the rows of several tables, given where each table starts and the last one ends."""
    pairs = [(rows, start) for rows, start in zip(parts, starts, strict=False) if len(rows)]
    if not pairs:
        return range(0)
    if any(isinstance(rows, np.ndarray) or not is_ascending(rows) for rows, _ in pairs):
        return np.concatenate([as_array(rows) + start for rows, start in pairs])
    chain = ChainedRows(range(starts[-1]), *zip(*pairs, strict=True))
    is_whole = chain[-1] - chain[0] + 1 == len(chain)
    return range(chain[0], chain[-1] + 1) if is_whole else chain


def by_part(
    starts: Sequence[int] | Integers, rows: Integers
) -> Iterator[tuple[int, Integers, Integers]]:
    """Yield each part that has any of some rows, where those are among them, and its own rows."""
    parts = np.searchsorted(starts, rows, "right") - 1
    order = np.argsort(parts, kind="stable")
    for places in filter(len, np.split(order, np.flatnonzero(np.diff(parts[order])) + 1)):
        part = int(parts[places[0]])
        yield part, places, rows[places] - starts[part]


def count_below(ascending: Rows, rows: Integers) -> Integers:
    """Count the rows that are smaller than each of some others."""
    if isinstance(ascending, np.ndarray):
        return np.searchsorted(ascending, rows)
    return SteppedRows(ascending, range(len(ascending))).count_below(rows)


def is_ascending(rows: Rows) -> bool:
    if isinstance(rows, np.ndarray):
        return bool(np.all(rows[:-1] <= rows[1:]))
    return isinstance(rows, range) or rows.ascends or len(rows) < 2


def in_stored_order(rows: Rows) -> Rows:
    if is_ascending(rows):
        return rows
    return rows[::-1] if isinstance(rows, Selection) else np.sort(rows)


def stored_order(rows: Rows) -> slice | Integers:
    """Return the index that puts a value for each row `in_stored_order`."""
    if is_ascending(rows):
        return slice(None)
    return slice(None, None, -1) if isinstance(rows, Selection) else np.argsort(rows, kind="stable")


def describe_rows(rows: Integers) -> str:
    are_consecutive = len(rows) > 1 and bool(np.all(np.diff(rows) == 1))
    return f"rows {rows[0]} to {rows[-1]}" if are_consecutive else f"rows {listing(rows, 16)}"


def block_starts(ascending: Rows, block_rows: int) -> Integers:
    """Return the positions at which sorted rows, of which there are some, enter a new block."""
    first, last = (int(ascending[end]) // block_rows for end in (0, -1))
    if not isinstance(ascending, np.ndarray) and last - first < len(ascending):
        return np.unique(count_below(ascending, np.arange(first, last + 1) * block_rows))
    blocks = as_array(ascending) // block_rows
    return np.append(0, np.flatnonzero(blocks[1:] != blocks[:-1]) + 1)


def block_changes(rows: Rows, block_rows: int) -> int:
    """Count the rows that lie in another block than the one before them."""
    if not isinstance(rows, np.ndarray):
        return len(block_starts(in_stored_order(rows), block_rows)) - 1
    blocks = (rows[strip.start : strip.stop + 1] // block_rows for strip in strips(len(rows)))
    return sum(int(np.count_nonzero(np.diff(each))) for each in blocks)


def block_bounds(ascending: Rows, block_rows: int) -> Integers:
    """Return where sorted rows enter a new block, from position 0 to their count.

    Repeats can give a block more rows than it has. Those are cut too, so no run is longer than a
    block.
    """
    if not len(ascending):
        return np.zeros(1, np.int64)
    bounds = np.append(block_starts(ascending, block_rows), len(ascending))
    crowded = np.flatnonzero(np.diff(bounds) > block_rows)
    cuts = [np.arange(bounds[run] + block_rows, bounds[run + 1], block_rows) for run in crowded]
    return np.sort(np.concatenate([bounds, *cuts]))


def positions_of(rows: ArrayLike | slice, length: int) -> Rows:
    """Check the rows that a user asks of a dataset."""
    try:
        rows = range(length)[rows] if isinstance(rows, slice) else rows
        if isinstance(rows, range) and rows.step == 1 and 0 <= rows.start <= rows.stop <= length:
            return rows
        if isinstance(rows, range) and rows[1:] and all(0 <= rows[n] < length for n in (0, -1)):
            return SteppedRows(range(length), rows)
        numbers = np.asarray(rows)
    except (TypeError, ValueError):
        raise _not_rows(rows) from None
    if numbers.dtype == bool:
        if numbers.shape != (length,):
            raise RowError(
                f"A mask needs one value for each of the {length:,} rows, not {numbers.shape}."
            )
        if 64 * np.count_nonzero(numbers) <= length:  # their numbers are smaller than the bits
            return np.flatnonzero(numbers)
        return parts_of(range(length), (numbers[strip] for strip in strips(length)), 2)[1]
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise _not_rows(rows)
    for extreme in (int(numbers.min()), int(numbers.max())) if numbers.size else ():
        if not -length <= extreme < length:
            raise RowError(f"There is no row {extreme} in a dataset of {counted(length, 'row')}.")
    return numbers.astype(np.int64) % max(1, length)


def _not_rows(rows: object) -> UsageError:
    return UsageError(f"Rows are a list of whole numbers, a slice or a mask, not {rows!r:.80}.")
