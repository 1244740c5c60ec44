"""Which rows of which block make up a line of rows, in the terms of `kernel.scatter`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from chunkflow.plans.permutation import Integers
from chunkflow.plans.rows import Rows, as_array, block_bounds, is_ascending, is_run


class Moves(NamedTuple):
    """What some blocks give to a line."""

    blocks: list[int]
    """Ascending."""
    bounds: list[int]
    """Where the runs of each block begin, and where the last ones end."""
    all_runs: Integers
    """For each, its block and origin, and its start and stop in the line."""
    rows: Integers | None
    """The row at each position of the line, unless the line is made of ranges."""

    @classmethod
    def in_order(cls, positions: range) -> Self:
        """Return those of one block, whose rows are the very ones at some positions."""
        run = [0, positions.start, positions.start, positions.stop]
        return cls([0], [0, 1], np.array([run], np.int64), None)

    @classmethod
    def of_whole_blocks(cls, blocks: list[int], block_rows: int, length: int) -> Self:
        """Return those that take blocks to where their own rows are, in a line of all rows."""
        starts = np.array(blocks, np.int64) * block_rows
        runs = np.column_stack([blocks, starts, starts, np.minimum(starts + block_rows, length)])
        return cls(blocks, list(range(len(blocks) + 1)), runs, None)

    @classmethod
    def to_positions(cls, positions: Integers) -> Self:
        """Return those of one block, which has a row for each of some positions."""
        firsts, stops = _runs(positions)
        starts = positions[firsts]
        runs = np.column_stack([0 * firsts, starts - firsts, starts, starts + stops - firsts])
        return cls([0], [0, len(runs)], runs, None)

    @classmethod
    def of_sorted(cls, runs: Integers, rows: Integers | None = None) -> Self:
        """`runs` may also be the pairs of `kernel.paste`, which begin with their block too."""
        firsts = [0, *(np.flatnonzero(runs[1:, 0] != runs[:-1, 0]) + 1).tolist()]
        return cls(runs[firsts, 0].tolist(), [*firsts, len(runs)], runs, rows)

    @property
    def runs(self) -> Integers:
        return self.all_runs[self.bounds[0] : self.bounds[-1]]

    def takes_all(self, block_rows: int) -> bool:
        """Whether each run is a whole block."""
        return self.rows is None and bool((self.runs[:, 3] - self.runs[:, 2] == block_rows).all())

    def part(self, start: int, stop: int) -> "Moves":
        """Return those of some of its blocks."""
        bounds = self.bounds[start : stop + 1]
        return Moves(self.blocks[start:stop], bounds, self.all_runs, self.rows)

    def split(self, count: int) -> Iterator["Moves"]:
        return (self.part(start, start + count) for start in range(0, len(self.blocks), count))


@dataclass(frozen=True)
class Line:
    """Rows that are to be read, piece after piece."""

    ranges: list[range]
    rows: Integers | None = None
    """In place of the ranges."""
    places: Integers | None = None
    """If the rows had to be sorted, the position that each of them had."""

    @classmethod
    def of(cls, pieces: Sequence[Rows]) -> Self:
        ranges = [piece for piece in pieces if is_run(piece)]
        if len(ranges) == len(pieces):
            return cls(list(filter(None, ranges)))
        if len(pieces) > 1:  # each is a chunk's
            return cls([], np.concatenate([as_array(piece) for piece in pieces]))
        rows = np.ascontiguousarray(as_array(pieces[0]), np.int64)
        if is_ascending(rows):
            return cls([], rows)
        places = np.argsort(rows)
        return cls([], rows[places], places)

    @classmethod
    def of_runs(cls, ascending: Integers) -> Self:
        """With ranges, the kernel decodes a whole block straight into its place."""
        firsts, stops = _runs(ascending)
        ends = ascending[stops - 1] + 1
        return cls(list(map(range, ascending[firsts].tolist(), ends.tolist())))

    def __len__(self) -> int:
        return sum(map(len, self.ranges)) if self.rows is None else len(self.rows)

    def as_array(self) -> Integers:
        return np.concatenate(list(map(as_array, self.ranges))) if self.rows is None else self.rows

    def moves(self, block_rows: int) -> Moves:
        if not len(self):
            return Moves([], [0], np.empty((0, 4), np.int64), None)
        if self.rows is None:
            runs = sorted(_runs_of_ranges(self.ranges, block_rows))
            firsts = [n for n, run in enumerate(runs) if not n or run[0] != runs[n - 1][0]]
            blocks = [runs[first][0] for first in firsts]
            return Moves(blocks, [*firsts, len(runs)], np.array(runs, np.int64), None)
        bounds = block_bounds(self.rows, block_rows)
        numbers = self.rows[bounds[:-1]] // block_rows
        table = np.column_stack([numbers, numbers * block_rows, bounds[:-1], bounds[1:]])
        return Moves.of_sorted(table[np.argsort(numbers, kind="stable")], self.rows)


def _runs(numbers: Integers) -> tuple[Integers, Integers]:
    """Return where some numbers begin to count up by one, and where they stop."""
    bounds = np.concatenate([[0], np.flatnonzero(np.diff(numbers) != 1) + 1, [len(numbers)]])
    return bounds[:-1], bounds[1:]


def _runs_of_ranges(ranges: list[range], block_rows: int) -> Iterator[tuple[int, int, int, int]]:
    """A window has few, and each call of NumPy would cost as much as twenty of them."""
    position = 0
    for rows in ranges:
        lead, start = rows.start - position, rows.start  # of a row's number over its position
        while start < rows.stop:
            top = start - start % block_rows
            stop = min(rows.stop, top + block_rows)
            yield start // block_rows, top - lead, start - lead, stop - lead
            start = stop
        position += len(rows)
