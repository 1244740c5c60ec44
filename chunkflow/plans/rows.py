"""Selections of rows, and how they fall into blocks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from chunkflow.errors import RowError, UsageError, counted, listing
from chunkflow.plans.permutation import Integers

Rows = range | Integers
"""Row numbers in the order wanted. A range ascends."""

Move = tuple[slice | Integers, slice | Integers]
"""Rows of a block, and the places in the result where they go."""


def as_array(rows: Rows) -> Integers:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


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
    """Return the rows at the given positions of a selection."""
    if isinstance(positions, range):
        return rows[positions.start : positions.stop]
    return positions * rows.step + rows.start if isinstance(rows, range) else rows[positions]


def is_ascending(rows: Rows) -> bool:
    return isinstance(rows, range) or bool(np.all(rows[:-1] <= rows[1:]))


def describe_rows(rows: Integers) -> str:
    are_consecutive = len(rows) > 1 and bool(np.all(np.diff(rows) == 1))
    return f"rows {rows[0]} to {rows[-1]}" if are_consecutive else f"rows {listing(rows, 16)}"


def moves_by_block(pieces: Iterable[Rows], block_rows: int) -> dict[int, list[Move]]:
    """Say what each block gives to a result that holds the pieces one after another."""
    moves: dict[int, list[Move]] = defaultdict(list)
    offset = 0
    for piece in pieces:
        if not is_run(piece):
            for block, move in _array_moves(as_array(piece), block_rows, offset):
                moves[block].append(move)
            offset += len(piece)
            continue
        (block, first), left = divmod(piece.start, block_rows), len(piece)
        while left:
            count = min(left, block_rows - first)
            moves[block].append((slice(first, first + count), slice(offset, offset + count)))
            block, first, left, offset = block + 1, 0, left - count, offset + count
    return moves


def _array_moves(rows: Integers, block_rows: int, offset: int) -> Iterator[tuple[int, Move]]:
    order = None if is_ascending(rows) else np.argsort(rows)
    ascending = rows if order is None else rows[order]
    for start, stop in pairwise(block_bounds(ascending, block_rows).tolist()):
        block = int(ascending[start]) // block_rows
        places = (
            slice(offset + start, offset + stop) if order is None else order[start:stop] + offset
        )
        yield block, (ascending[start:stop] - block * block_rows, places)


def block_bounds(ascending: Integers, block_rows: int) -> Integers:
    """Return where sorted rows enter a new block, from position 0 to their count.

    Repeats can give a block more rows than it has. Those are cut too, so no run is longer than a
    block.
    """
    if not len(ascending):
        return np.zeros(1, np.int64)
    blocks = ascending // block_rows
    starts = np.flatnonzero(blocks[1:] != blocks[:-1]) + 1
    bounds = np.concatenate([[0], starts, [len(ascending)]])
    crowded = np.flatnonzero(np.diff(bounds) > block_rows)
    cuts = [np.arange(bounds[run] + block_rows, bounds[run + 1], block_rows) for run in crowded]
    return np.sort(np.concatenate([bounds, *cuts]))


def positions_of(rows: ArrayLike | slice, length: int) -> Rows:
    """Check the rows that a user asks of a dataset."""
    try:
        rows = range(length)[rows] if isinstance(rows, slice) else rows
        if isinstance(rows, range) and rows.step == 1 and 0 <= rows.start <= rows.stop <= length:
            return rows
        numbers = np.asarray(rows)
    except (TypeError, ValueError):
        raise _not_rows(rows) from None
    if numbers.dtype == bool:
        if numbers.shape != (length,):
            raise RowError(
                f"A mask needs one value for each of the {length:,} rows, not {numbers.shape}."
            )
        return np.flatnonzero(numbers)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise _not_rows(rows)
    for extreme in (int(numbers.min()), int(numbers.max())) if numbers.size else ():
        if not -length <= extreme < length:
            raise RowError(f"There is no row {extreme} in a dataset of {counted(length, 'row')}.")
    return numbers.astype(np.int64) % max(1, length)


def _not_rows(rows: object) -> UsageError:
    return UsageError(f"Rows are a list of whole numbers, a slice or a mask, not {rows!r:.80}.")
