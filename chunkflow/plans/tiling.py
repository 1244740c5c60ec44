"""How patches meet the tiles in which an array is read: what that costs, and what would be best."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from chunkflow.base.sizes import KiB, MiB
from chunkflow.plans.chunking import CHUNK_NBYTES, WINDOW_CHUNKS
from chunkflow.plans.moves import Moves
from chunkflow.plans.patches import PatchAxis
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Shape, ceil_div, clip, grid_shape, grow

MOST_PATCHES_AT_ONCE = 2**14

# A tile costs as much in Python as decoding this does.
_LEAST_TILE_NBYTES = 16 * KiB
_LEAST_RUN_NBYTES = 512
_SAMPLED_PATCHES = 1024
# Larger blocks decode less twice, and a window then mixes fewer places.
_GOOD_DECODES, _USUAL_BLOCK_NBYTES = 1.5, 4 * MiB
_TOLERATED_DECODES, _LARGEST_BLOCK_NBYTES = 2, 16 * MiB


class Cut(NamedTuple):
    """How one array is cut into patches."""

    shape: Shape
    item_nbytes: int
    along: Sequence[int | None]
    """For each of its axes, that of the grid. None leaves it whole."""
    axes: Sequence[PatchAxis]
    """Those of the grid."""

    @property
    def box(self) -> Shape:
        pairs = zip(self.along, self.shape, strict=True)
        return tuple(length if own is None else self.axes[own].size for own, length in pairs)

    @property
    def nbytes(self) -> int:
        """Of one patch."""
        return self.item_nbytes * math.prod(self.box)

    def tile(self, chunks: Shape | None) -> Shape:
        """Return whole chunks, or where there are none a box that is cheap to read from a file."""
        if chunks and math.prod(chunks) * self.item_nbytes >= _LEAST_TILE_NBYTES:
            return chunks
        *outer, last = chunks or self.best_chunks()
        last = last if chunks else max(last, _LEAST_RUN_NBYTES // self.item_nbytes)
        least = clip((*outer, last), self.shape)
        return clip(grow(least, self.shape, 2 * _LEAST_TILE_NBYTES // self.item_nbytes), self.shape)

    def best_chunks(self) -> Shape:
        """A patch that keeps to a grid is best one chunk, and any other two along each axis."""
        box = list(clip(self.box, self.shape))
        for axis, own in enumerate(self.along):
            is_free = own is not None and (self.axes[own].reach or self.axes[own].step % box[axis])
            if is_free and math.prod(box) * self.item_nbytes >= 2 * _LEAST_TILE_NBYTES:
                box[axis] = ceil_div(box[axis], 2)
        while math.prod(box) * self.item_nbytes > CHUNK_NBYTES and max(box) > 1:
            box[box.index(max(box))] = ceil_div(max(box), 2)
        while math.prod(box) * self.item_nbytes < _LEAST_TILE_NBYTES and (
            short := [axis for axis, length in enumerate(self.shape) if box[axis] < length]
        ):
            box[min(short[::-1], key=box.__getitem__)] *= 2
        return clip(tuple(box), self.shape)

    def decodes(self, tile: Shape, block: Shape) -> float:
        """Say how often an epoch decodes a tile, if it reads each block of patches by itself."""
        pairs = zip(self.along, tile, strict=True)
        return math.prod(
            _decodes_along(self.axes[own], block[own], step)
            for own, step in pairs
            if own is not None
        )

    def better_chunks(self, tile: Shape) -> Shape | None:
        alone, best = (1,) * len(self.axes), self.best_chunks()
        is_bad = self.decodes(tile, alone) > _TOLERATED_DECODES * self.decodes(best, alone)
        return best if is_bad else None


@lru_cache(256)
def _decodes_along(axis: PatchAxis, block: int, tile: int) -> float:
    starts = axis.starts(np.arange(min(axis.count, max(_SAMPLED_PATCHES, 4 * block))))
    lasts = starts[np.minimum(np.arange(block, len(starts) + block, block), len(starts)) - 1]
    lows = np.maximum(starts[::block] - axis.reach // 2, starts[0]) // tile
    highs = (np.minimum(lasts + axis.reach // 2, starts[-1]) + axis.size - 1) // tile + 1
    new = highs - np.maximum(lows, np.append(0, highs[:-1]))
    return float((highs - lows).sum() / max(1, new.clip(0).sum()))


def choose_block(cuts: Sequence[Cut], tiles: Sequence[Shape]) -> Shape:
    """Double a block along the axis where that saves most. An order must not depend on a budget."""
    axes, nbytes = cuts[0].axes, max(1, sum(cut.nbytes for cut in cuts))
    counts = tuple(axis.count for axis in axes)
    total = math.prod(counts) * nbytes
    least = min(CHUNK_NBYTES, total // WINDOW_CHUNKS)
    # What is decoded again for overlapping or jittered patches is no fault of the tiles.
    overlap = math.prod(max(1, (axis.size + 2 * axis.reach) / axis.step) for axis in axes)

    def decodes(block: Shape) -> float:
        pairs = zip(cuts, tiles, strict=True)
        return sum(cut.nbytes * cut.decodes(tile, block) for cut, tile in pairs) / nbytes

    block: Shape = (1,) * len(axes)
    while larger := [
        clip((*block[:axis], 2 * block[axis], *block[axis + 1 :]), counts)
        for axis in reversed(range(len(axes)))
        if block[axis] < counts[axis]
    ]:
        best, now = min(larger, key=decodes), decodes(block)
        most = _USUAL_BLOCK_NBYTES if now > _GOOD_DECODES else least
        most = _LARGEST_BLOCK_NBYTES if now > _TOLERATED_DECODES * overlap else most
        most = most if total > CHUNK_NBYTES else least  # which any cache holds
        if math.prod(best) > min(most // nbytes, MOST_PATCHES_AT_ONCE):
            break
        block = best
    return block


def tile_for_boxes(shape: Shape, item_nbytes: int, grain: Shape, *, is_contiguous: bool) -> Shape:
    """Return the part in which boxes of any shape are read: a chunk, unless that is tiny."""
    if is_contiguous:
        return clip(grow((1,) * len(shape), shape, 4 * _LEAST_TILE_NBYTES // item_nbytes), shape)
    if 4 * math.prod(grain) * item_nbytes < _LEAST_TILE_NBYTES:
        return clip(grow(clip(grain, shape), shape, _LEAST_TILE_NBYTES // item_nbytes), shape)
    return grain


def overlapping_tiles(corners: Integers, box: Shape, tile: Shape, shape: Shape) -> Moves:
    """Return the tiles of some patches, numbered in C order, with the pairs of `kernel.paste`."""
    firsts, lasts = corners // tile, (corners + box - 1) // tile
    steps = np.indices(tuple((lasts - firsts).max(axis=0) + 1)).reshape(len(tile), -1).T
    cells = firsts[:, None] + steps
    patches, picks = np.nonzero((cells <= lasts[:, None]).all(axis=-1))
    cells = cells[patches, picks]
    tiles = np.ravel_multi_index(tuple(cells.T), grid_shape(shape, tile))
    pairs = np.column_stack([tiles, patches, cells * tile - corners[patches]])
    return Moves.of_sorted(pairs[np.argsort(tiles, kind="stable")])
