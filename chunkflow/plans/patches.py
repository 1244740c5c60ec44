"""Where patches lie, and which of them are read together.

Patches are numbered in C order, whatever the storage. A shuffled pass takes them in blocks of
neighbours, which share their chunks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import repeat

import numpy as np

from chunkflow.plans.permutation import Integers, Keys, keys_of
from chunkflow.plans.regions import Shape, grid_shape
from chunkflow.plans.rows import Rows, as_array, block_bounds, by_part, is_run
from chunkflow.plans.selections import Selection

_MOST_SPELLED_OUT = 2**18


@dataclass(frozen=True, eq=False)
class PatchAxis:
    """The patches along one axis. That may have several stretches, of which none spans two."""

    size: int
    step: int
    firsts: Integers
    lengths: Integers
    reach: int = 0
    """How far jitter moves a patch, either way."""

    @cached_property
    def _totals(self) -> Integers:
        return np.append(0, np.cumsum(1 - (self.size - self.lengths) // self.step))

    @property
    def count(self) -> int:
        return int(self._totals[-1])

    def starts(self, positions: Integers, moves: Integers | None = None) -> Integers:
        """A patch that is moved stays within its stretch."""
        stretches = self._totals[1:].searchsorted(positions, "right")
        last = self.lengths[stretches] - self.size
        starts = np.minimum((positions - self._totals[stretches]) * self.step, last)
        if moves is not None and self.reach:
            starts = np.minimum(np.maximum(starts + moves, 0), last)
        return np.asarray(self.firsts[stretches] + starts)


@dataclass(frozen=True, eq=False)
class PatchGrid:
    """The patches of one volume."""

    axes: Sequence[PatchAxis]
    shown: Sequence[int]
    """The axes that the user has named, in that order."""
    block: Shape
    """How many neighbours along each axis are read together."""

    @cached_property
    def counts(self) -> Shape:
        return tuple(axis.count for axis in self.axes)

    def __len__(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def jitters(self) -> bool:
        return any(axis.reach for axis in self.axes)

    def corners(self, numbers: Integers, draws: Keys | None) -> Integers:
        """Return a row for each patch, and a column for each axis."""
        positions = np.unravel_index(numbers, self.counts)
        moves = self._moves(draws) if draws is not None and self.jitters else repeat(None)
        return np.array(list(map(PatchAxis.starts, self.axes, positions, moves))).T

    def _moves(self, draws: Keys) -> Integers:
        """Return a row for each axis. With a few patches, each call of NumPy counts."""
        reaches = np.array([[axis.reach] for axis in self.axes])
        bits = keys_of(draws, np.arange(len(reaches), dtype=np.uint64)[:, None])
        return np.asarray((bits % (2 * reaches + 1).astype(np.uint64)).view(np.int64) - reaches)

    def blocks_of(self, numbers: Integers) -> Integers:
        positions = np.unravel_index(numbers, self.counts)
        cell = [own // step for own, step in zip(positions, self.block, strict=True)]
        return np.asarray(np.ravel_multi_index(cell, self._block_grid))

    @cached_property
    def _block_grid(self) -> Shape:
        return grid_shape(self.counts, self.block)

    @cached_property
    def block_starts(self) -> Integers:
        """The patches before each block, and last those of all."""
        pairs = zip(self.counts, self.block, strict=True)
        extents = [np.diff(np.arange(0, count, step), append=count) for count, step in pairs]
        return np.append(0, np.cumsum(reduce(np.multiply.outer, extents)))

    def numbers_at(self, places: Integers) -> Integers:
        """Return the patches at some places of a line that has them block after block."""
        blocks = np.searchsorted(self.block_starts, places, "right") - 1
        rest, positions = places - self.block_starts[blocks], []
        cell = np.unravel_index(blocks, self._block_grid)
        for own, step, count in zip(cell[::-1], self.block[::-1], self.counts[::-1], strict=True):
            rest, inside = np.divmod(rest, np.minimum(step, count - own * step))
            positions.append(own * step + inside)
        return np.asarray(np.ravel_multi_index(positions[::-1], self.counts))


@dataclass(frozen=True, eq=False)
class Patching:
    """The patches of one volume after another."""

    grids: Sequence[PatchGrid]

    @cached_property
    def starts(self) -> Integers:
        return np.cumsum([0, *map(len, self.grids)])

    @cached_property
    def block_patches(self) -> int:
        """No block has more."""
        return max(math.prod(grid.block) for grid in self.grids)

    @cached_property
    def jitters(self) -> bool:
        return any(grid.jitters for grid in self.grids)

    def parts(self, numbers: Integers) -> Iterator[tuple[PatchGrid, int, Integers, Integers]]:
        """Yield each grid with its start, where its patches are among some, and their numbers."""
        for part, places, own in by_part(self.starts, numbers):
            yield self.grids[part], int(self.starts[part]), places, own

    def corners(self, numbers: Integers, key: int | None) -> Integers:
        corners = np.empty((len(numbers), len(self.grids[0].shown)), np.int64)
        draws = draws_for(numbers, key if self.jitters else None)
        for grid, _, places, own in self.parts(numbers):
            own_draws = None if draws is None else draws[places]
            corners[places] = grid.corners(own, own_draws)[:, grid.shown]
        return corners

    def blocks_of(self, numbers: Integers) -> Integers:
        """Return numbers that are the same within a block, and rise from grid to grid."""
        blocks = np.empty(len(numbers), np.int64)
        for grid, start, places, own in self.parts(numbers):
            blocks[places] = start + grid.blocks_of(own)
        return blocks

    def in_blocks(self, ascending: Rows) -> tuple[Rows, Rows, Integers]:
        """Return patches block after block, the position that each had, and the blocks' bounds."""
        if is_run(ascending) and len(ascending) == self.starts[-1]:
            pairs = zip(self.grids, self.starts, strict=False)
            bounds = np.concatenate(
                [[0], *(grid.block_starts[1:] + start for grid, start in pairs)]
            )
            lazy = _InBlocks(ascending, self)
            rows = lazy if len(lazy) > _MOST_SPELLED_OUT else as_array(lazy)
            return rows, rows, bounds
        numbers = as_array(ascending)
        order = np.argsort(blocks := self.blocks_of(numbers), kind="stable")
        most = self.block_patches
        return numbers[order], order, block_bounds(blocks[order] * most, most)


def draws_for(numbers: Integers, key: int | None) -> Keys | None:
    """Return the random bits of some samples in one epoch. Without a key, nothing is moved."""
    return None if key is None else keys_of(numbers.astype(np.uint64), key)


@dataclass(frozen=True, eq=False)
class _InBlocks(Selection):
    """All patches. They ascend within a block and from grid to grid, which is all a plan needs."""

    patching: Patching

    def __len__(self) -> int:
        return len(self.among)

    def _positions(self, places: Integers) -> Integers:
        numbers = np.empty_like(places)
        for grid, start, picks, own in self.patching.parts(places):
            numbers[picks] = start + grid.numbers_at(own)
        return numbers

    def _count_before(self, positions: Integers) -> Integers:
        assert np.isin(positions, self.patching.starts).all()
        return positions
