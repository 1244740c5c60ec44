"""The patches of an array, as the rows of another."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from chunkflow.model.arrays import Array
from chunkflow.model.forms import Values
from chunkflow.model.sampled import SampledArray, Supplier, tiles_at_once
from chunkflow.model.stacked import pieces
from chunkflow.plans.moves import Moves
from chunkflow.plans.patches import PatchGrid, Patching
from chunkflow.plans.permutation import Integers, Keys
from chunkflow.plans.regions import Shape, cell_count
from chunkflow.plans.tiling import Cut, overlapping_tiles

_LOOKUP_NBYTES = 512  # what Python holds of a tile that is being found
_PLANNING_COPIES = 4
_NEGLIGIBLE_SHARE = 32


@dataclass(eq=False, kw_only=True)
class PatchArray(SampledArray):
    """`inner` is the `Tiles` of the array that is cut."""

    grid: PatchGrid
    cut: Cut

    def _moves(self, numbers: Integers, draws: Keys | None) -> Moves:
        on_grid, cut = self.grid.corners(numbers, draws), self.cut
        corners = np.zeros((len(numbers), len(cut.shape)), np.int64)
        for axis, own in enumerate(cut.along):
            if own is not None:
                corners[:, axis] = on_grid[:, own]
        return overlapping_tiles(corners, cut.box, self.tile, cut.shape)

    @property
    def tile(self) -> Shape:
        return self.inner.shape[1:]

    def rows_for(self, numbers: Integers, draws: Keys | None) -> Integers:
        return np.array(self._moves(numbers, draws).blocks)

    def assemble(
        self, numbers: Integers, draws: Keys | None, supplier: Supplier, out: Values
    ) -> None:
        patches = out.reshape(len(out), *self.cut.box)
        supplier.paste(self.inner, self._moves(numbers, draws), patches)

    def assembling_nbytes(self, count: int) -> int:
        reach = tuple(side + step - 1 for side, step in zip(self.cut.box, self.tile, strict=True))
        pairs = count * min(cell_count(reach, self.tile), self.inner.shape[0])
        planning = _PLANNING_COPIES * pairs * 8 * len(self.inner.shape)
        planning += min(pairs, self.inner.shape[0]) * _LOOKUP_NBYTES
        return planning + 2 * tiles_at_once(self.inner) * self.inner.sizes.row_nbytes

    @property
    def grain(self) -> Shape:
        return (math.prod(self.grid.block), *self.shape[1:])

    @property
    def recipe(self) -> object:
        return self.grid.block, [(axis.step, axis.reach) for axis in self.grid.axes]


def patching_of(array: Array) -> Patching | None:
    grids = [piece.grid for piece in pieces(array) if isinstance(piece, PatchArray)]
    return Patching(grids) if sum(map(len, grids)) == array.shape[0] > 0 else None


def better_chunks(arrays: Iterable[Array]) -> dict[str, Shape]:
    """Return the `chunks` to convert with, for each large column whose own suit it badly."""
    cut = [piece for array in arrays for piece in pieces(array) if isinstance(piece, PatchArray)]
    least = max((piece.cut.nbytes for piece in cut), default=0) // _NEGLIGIBLE_SHARE
    found: dict[str, Shape] = {}
    for piece in cut:
        is_open = piece.path not in found and piece.cut.nbytes > least
        if is_open and (chunks := piece.cut.better_chunks(piece.tile)):
            found[piece.path] = chunks
    return found
