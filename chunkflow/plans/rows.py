"""Selections of rows, and how they fall into blocks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from chunkflow.plans.permutation import Integers

Rows = range | Integers
"""Row numbers in the order wanted. A range has a step of 1."""

Move = tuple[slice | Integers, slice | Integers]
"""Rows of a block, and the places in the result where they go."""


def as_array(rows: Rows) -> Integers:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def pick(rows: Rows, positions: Rows) -> Rows:
    """Return the rows at the given positions of a selection."""
    if isinstance(positions, range):
        return rows[positions.start : positions.stop]
    return positions + rows.start if isinstance(rows, range) else rows[positions]


def is_ascending(rows: Rows) -> bool:
    return isinstance(rows, range) or bool(np.all(rows[:-1] <= rows[1:]))


def moves_by_block(pieces: Iterable[Rows], block_rows: int) -> dict[int, list[Move]]:
    """Say what each block gives to a result that holds the pieces one after another."""
    moves: dict[int, list[Move]] = defaultdict(list)
    offset = 0
    for piece in pieces:
        found = (
            _range_moves(piece, block_rows, offset)
            if isinstance(piece, range)
            else _array_moves(piece, block_rows, offset)
        )
        for block, move in found:
            moves[block].append(move)
        offset += len(piece)
    return moves


def _range_moves(rows: range, block_rows: int, offset: int) -> Iterator[tuple[int, Move]]:
    start = rows.start
    while start < rows.stop:
        block, first = divmod(start, block_rows)
        count = min(rows.stop - start, block_rows - first)
        yield block, (slice(first, first + count), slice(offset, offset + count))
        start += count
        offset += count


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
