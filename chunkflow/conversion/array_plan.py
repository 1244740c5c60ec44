"""How one array is copied: into which shards, and directly or through a scratch file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from chunkflow.base.workers import core_count
from chunkflow.model.arrays import Array, allocated_boxes, footprint
from chunkflow.model.raw import SCRATCH_NBYTES
from chunkflow.plans.copying import CopyPlan, plan_copy
from chunkflow.plans.coverage import occupied
from chunkflow.plans.layout import Footprint, Layout
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    ceil_div,
    cell_count,
    flat_index,
    grid_shape,
    shape_of,
)
from chunkflow.store.spec.codecs import Codec
from chunkflow.store.spec.format import has_zarr_fill, shard_key
from chunkflow.store.spec.stamps import CommitHistory, Stamper, WriterOpening
from chunkflow.transforms.reordered import ReorderedArray, SpilledArray
from chunkflow.transforms.scratch import TILE_NBYTES, tile_for

Shards = dict[Index, list[Region]]
"""The parts of an array that go into each of some shards."""

# Strings are held by HDF5, by Python, and twice more as they are encoded.
_COPIES_OF_VARIABLE_ITEMS = 2


@dataclass(frozen=True)
class ArrayPlan:
    """The layout and codec that an array gets in the store, and how it is copied there."""

    path: str
    key: str
    separator: str
    array: Array
    layout: Layout
    codec: Codec
    copy: CopyPlan
    tile: Shape | None
    """Set where the array goes through scratch files, in boxes of this shape."""
    task_nbytes: int
    """The most that one thread holds for this array."""
    first_row: int = 0
    """Where `array` begins in the stored one, at the start of a shard."""
    history: CommitHistory | None = None
    """That of the shards before."""

    @cached_property
    def _sparse_shards(self) -> Shards | None:
        array, (chunks, shards) = self.array, self.layout
        if allocated_boxes(array) is None or not has_zarr_fill(array):
            return None
        return dict(occupied(array.shape, shards, allocated_boxes(array), chunks))

    @property
    def file_count(self) -> int:
        sparse = self._sparse_shards
        return cell_count(self.array.shape, self.layout.shards) if sparse is None else len(sparse)

    @property
    def nbytes(self) -> int:
        """The size of the values to be read."""
        if self._sparse_shards is None:
            return self.array.nbytes
        return sum(map(self.nbytes_of, self._sparse_shards.values()))

    @property
    def scratch_nbytes(self) -> int:
        """What it takes on disk on its way. In a bucket, each row has its number."""
        if not isinstance(self.array, ReorderedArray):
            return self.nbytes if self.tile else 0
        assert self.array.plan
        length = self.array.shape[0]
        # A heap stays until all of it has been dealt out, and each thread works on one.
        twice = min(length, core_count() * max(self.array.plan.heap_rows, default=0))
        return (self.nbytes + 8 * length) * (length + twice) // length

    def nbytes_of(self, regions: list[Region]) -> int:
        return self.array.sizes.item_nbytes * sum(math.prod(shape_of(region)) for region in regions)

    @property
    def written(self) -> list[tuple[int, int]] | None:
        """The runs of shard numbers that get a file, if the array is sparse."""
        if self._sparse_shards is None:
            return None
        grid = grid_shape(self.array.shape, self.layout.shards)
        runs: list[tuple[int, int]] = []
        for number in (flat_index(index, grid) for index in self._sparse_shards):
            runs.append((runs.pop()[0] if runs and runs[-1][1] == number else number, number + 1))
        return runs

    @property
    def grid(self) -> Shape:
        """The chunks of a shard, along each axis."""
        return grid_shape(self.layout.shards, self.layout.chunks)

    def shard_key(self, index: Index) -> str:
        return shard_key(self.key, self.separator, self.array, self.place(index)[0])

    def place(self, shard: Index) -> tuple[Index, int]:
        """Return a shard's position in the stored array, and the row at which its values end."""
        if not shard:
            return (), 0
        rows = self.layout.shards[0]
        end = min(self.array.shape[0], (shard[0] + 1) * rows)
        return (shard[0] + self.first_row // rows, *shard[1:]), self.first_row + end

    def stamper(self, opening: WriterOpening) -> Stamper:
        return opening.stamper(self.key, self.history)

    def shards(self) -> Iterator[tuple[Index, list[Region]]]:
        if self._sparse_shards is None:
            return occupied(self.array.shape, self.layout.shards, None)
        return iter(self._sparse_shards.items())


def plan_array(
    path: str, key: str, separator: str, array: Array, layout: Layout, codec: Codec, room: int
) -> ArrayPlan:
    """Copy directly if that fits and decodes little twice; else go through a scratch file."""
    planned = partial(ArrayPlan, path, key, separator, layout=layout, codec=codec)
    if isinstance(array, ReorderedArray):
        array = _in_buckets(array, layout, room)
        assert array.plan
        # A band is a bucket here, in which the longest items weigh less than in their chunk.
        copy = plan_copy(_densest(array, array.grain), layout, room)
        longest = 4 * array.sizes.box_nbytes(layout.chunks) if array.dtype.hasobject else 0
        nbytes = max(copy.task_nbytes + longest + array.scratch_nbytes, array.spill_nbytes)
        return planned(array, copy=copy, tile=array.plan.tile, task_nbytes=nbytes)
    copy = plan_copy(_densest(array, layout.chunks), layout, room)
    if isinstance(array, SpilledArray):
        nbytes = max(copy.task_nbytes + array.scratch_nbytes, array.spill_nbytes)
        return planned(array, copy=copy, tile=array.shape, task_nbytes=nbytes)
    direct = planned(
        array, copy=copy, tile=None, task_nbytes=copy.task_nbytes + array.scratch_nbytes
    )
    if array.dtype.hasobject or not array.shape or not array.nbytes:
        return direct
    if direct.task_nbytes <= room and not copy.is_wasteful:
        return direct
    unchunked = Footprint(array.shape, array.sizes.item_nbytes, (1,) * len(array.shape))
    copy = plan_copy(unchunked, layout, room)
    tile = tile_for(array, min(TILE_NBYTES, (room - array.scratch_nbytes) // core_count()))
    staging_nbytes = array.sizes.box_nbytes(tile) + array.scratch_nbytes
    nbytes = max(staging_nbytes, copy.task_nbytes + SCRATCH_NBYTES)
    staged = replace(direct, copy=copy, tile=tile, task_nbytes=nbytes)
    return staged if staged.task_nbytes <= max(room, direct.task_nbytes - 1) else direct


def _densest(array: Array, box: Shape) -> Footprint:
    """Count items of variable size as they are in the fullest box."""
    if not array.dtype.hasobject:
        return footprint(array)
    item_nbytes = ceil_div(array.sizes.box_nbytes(box), math.prod(box))
    return replace(footprint(array), item_nbytes=_COPIES_OF_VARIABLE_ITEMS * item_nbytes)


def _in_buckets(array: ReorderedArray, layout: Layout, room: int) -> ReorderedArray:
    """Make a bucket whole shards if it can hold one, and else whole chunks that span a shard."""
    rows = array.planned((layout.chunks[0], *layout.shards[1:]), room).grain[0]
    unit = layout.shards if rows >= layout.shards[0] else (layout.chunks[0], *layout.shards[1:])
    return array.planned(unit, room)
