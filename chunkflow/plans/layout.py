"""The chunks and shards of a new store, chosen for training."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from chunkflow.base.errors import UsageError
from chunkflow.base.limits import MOST_WRITTEN_CHUNK_NBYTES
from chunkflow.base.sizes import KiB, MiB, format_size
from chunkflow.plans.chunking import CHUNK_NBYTES
from chunkflow.plans.regions import Shape, ceil_div, clip, grid_shape, grow, round_up
from chunkflow.plans.row_sizes import RowSizes

SHARD_NBYTES = 32 * MiB
_MOST_CHUNKS_PER_SHARD = 4096
# Past this many wide columns, a chunk grows rather than give each column a sliver of it.
_MOST_SHARES = 64
_TOLERATED_SKEW = 8
_LEAST_TILE_NBYTES = 64 * KiB


@dataclass(frozen=True)
class Footprint:
    """What planning needs to know of an array."""

    shape: Shape
    item_nbytes: int
    grain: Shape
    """The box that the source decodes at once."""
    row_sizes: RowSizes | None = None
    is_scattered: bool = False
    """Whether most rows have data in only a small part of them."""

    @property
    def row_nbytes(self) -> int:
        return self.item_nbytes * math.prod(self.shape[1:])

    def allowing_for_skew(self) -> "Footprint":
        """Count items as larger than their mean where long ones lie together in a few chunks."""
        if not self.row_sizes or not self.shape:
            return self
        limit = max(_TOLERATED_SKEW * CHUNK_NBYTES, 2 * self.row_sizes.most(1))
        item_nbytes, row_items = self.item_nbytes, max(1, math.prod(self.shape[1:]))
        while self.row_sizes.most(CHUNK_NBYTES // (item_nbytes * row_items)) > limit:
            item_nbytes *= 2
        return replace(self, item_nbytes=item_nbytes)


class Layout(NamedTuple):
    """The shape of an array's chunks, and of the files that hold them."""

    chunks: Shape
    shards: Shape


class Nbytes(NamedTuple):
    """A wish for a size in bytes, where a plain number would mean rows."""

    value: int


Wish = int | Shape | Nbytes
"""A user's choice of chunk or shard: a number of rows, a shape, or a size."""


def choose_layouts(
    arrays: Mapping[str, Footprint], chunks: Mapping[str, Wish], shards: Mapping[str, Wish]
) -> dict[str, Layout]:
    """Lay out each array. Arrays of one length are read together, so they are cut together."""
    layouts = {path: Layout((), ()) for path, array in arrays.items() if not array.shape}
    families: dict[tuple[int, int], list[str]] = defaultdict(list)
    for path, array in arrays.items():
        if array.shape:
            wish = chunks.get(path)
            nbytes = wish.value if isinstance(wish, Nbytes) else CHUNK_NBYTES
            families[array.shape[0], nbytes].append(path)
    for (_, nbytes), paths in families.items():
        family = [arrays[path].allowing_for_skew() for path in paths]
        for path, chunk in zip(paths, _family_chunks(family, nbytes), strict=True):
            layouts[path] = _layout(path, arrays[path], chunk, chunks.get(path), shards.get(path))
    return layouts


def _family_chunks(family: Sequence[Footprint], nbytes: int) -> list[Shape]:
    widest = max(family, key=lambda array: array.row_nbytes)
    row_nbytes = min(sum(array.row_nbytes for array in family), _MOST_SHARES * widest.row_nbytes)
    rows = _friendly_rows(max(1, nbytes // max(1, row_nbytes)), widest)
    # Every chunk costs a call, so a narrow column takes several times the rows, for a size that
    # is still small beside the rest.
    narrow_nbytes = nbytes // max(_MOST_SHARES, 8 * len(family))
    chunks = []
    for array in family:
        if array.is_scattered and array.row_nbytes > _LEAST_TILE_NBYTES:
            # Whole rows would be mostly fill values, so the source's own tiles are kept.
            tile = grow(
                clip(array.grain, array.shape), array.shape, _LEAST_TILE_NBYTES // array.item_nbytes
            )
            box = grow((1,) * len(tile), tile, nbytes // array.item_nbytes)
            chunks.append(clip(box, array.shape))
        elif array.row_nbytes > nbytes:
            chunks.append(_split_row(array, nbytes))
        else:
            multiple = max(1, narrow_nbytes // max(1, rows * array.row_nbytes))
            chunks.append(clip((rows * multiple, *array.shape[1:]), array.shape))
    return chunks


def _friendly_rows(most: int, array: Footprint) -> int:
    """Return a little less than `most`, so that chunks come out even or line up with the source."""
    length = max(1, array.shape[0])
    if length <= 16 * most:
        return _even_part(length, most)
    candidates = np.arange(most, most * 3 // 4, -1)
    return int(candidates[np.argmax(np.gcd(candidates, array.grain[0]))])


def _even_part(length: int, most: int) -> int:
    return ceil_div(length, ceil_div(length, most))


def _split_row(array: Footprint, nbytes: int) -> Shape:
    row = array.shape[1:]
    box = grow((1,) * len(row), row, nbytes // array.item_nbytes)
    return (1, *map(_even_part, row, box))


def _layout(
    path: str, array: Footprint, chunk: Shape, chunk_wish: Wish | None, shard_wish: Wish | None
) -> Layout:
    wished_chunk = _wished_shape(path, array, chunk_wish, "chunks")
    wished_shard = _wished_shape(path, array, shard_wish, "shards")
    if wished_chunk:
        chunk = clip(wished_chunk, array.shape)
    if chunk_wish and (size := math.prod(chunk) * array.item_nbytes) > MOST_WRITTEN_CHUNK_NBYTES:
        raise UsageError(
            f"Those chunks of {path!r} would take {format_size(size)} each, and the limit is "
            f"{format_size(MOST_WRITTEN_CHUNK_NBYTES)}. Choose smaller ones."
        )
    if not wished_shard:
        nbytes = shard_wish.value if isinstance(shard_wish, Nbytes) else None
        return Layout(chunk, _shard(array, chunk, nbytes))
    shard = clip(wished_shard, array.shape)
    if not wished_chunk:
        chunk = tuple(map(_near_divisor, shard, chunk))
    elif any(s % c and s < length for s, c, length in zip(shard, chunk, array.shape, strict=True)):
        raise UsageError(
            f"A shard holds whole chunks, but for {path!r} shards of {shard} are no multiple of "
            f"chunks of {chunk}. Try shards of {tuple(map(round_up, shard, chunk))}."
        )
    return Layout(chunk, tuple(map(round_up, shard, chunk)))


def _wished_shape(path: str, array: Footprint, wish: Wish | None, argument: str) -> Shape | None:
    if wish is None or isinstance(wish, Nbytes):
        return None
    if isinstance(wish, int):
        return (wish, *array.shape[1:])
    if len(wish) != len(array.shape):
        raise UsageError(
            f"{argument} of {wish} do not fit {path!r}, whose shape is {array.shape}. Give one "
            "number for each axis, or only a number of rows, or name the arrays that you mean."
        )
    return wish


def _near_divisor(length: int, most: int) -> int:
    """Return the largest divisor of `length` between half of `most` and `most`, or else `most`."""
    if length <= most:
        return length
    return next((size for size in range(most, most // 2, -1) if length % size == 0), most)


def _shard(array: Footprint, chunk: Shape, nbytes: int | None) -> Shape:
    items = (nbytes or SHARD_NBYTES) // array.item_nbytes
    if nbytes:
        return grow(chunk, array.shape, items)
    shard = grow(chunk, array.shape, min(items, _MOST_CHUNKS_PER_SHARD * math.prod(chunk)))
    # Where shards end with the source's chunks, no source chunk is decoded for two of them.
    aligned = math.lcm(chunk[0], array.grain[0])
    if grid_shape(array.shape, shard)[0] > 1 and aligned <= 2 * shard[0]:
        rows = max(aligned, shard[0] - shard[0] % aligned)
        return (min(rows, round_up(array.shape[0], chunk[0])), *shard[1:])
    return shard
