"""How one array is copied: into which shards, and directly or through a scratch file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from chunkflow.plans.copying import CopyPlan, plan_copy, staging_tile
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
from chunkflow.storage.arrays import Array
from chunkflow.storage.raw import SCRATCH_NBYTES
from chunkflow.storage.zarr.codecs import Codec
from chunkflow.storage.zarr.format import has_zarr_fill, shard_key
from chunkflow.workers import core_count

Shards = dict[Index, list[Region]]
"""The parts of an array that go into each of some shards."""

# Strings are held by HDF5, by Python, and twice more as they are encoded.
_COPIES_OF_VARIABLE_ITEMS = 2


@dataclass(frozen=True)
class ArrayPlan:
    path: str
    key: str
    separator: str
    array: Array
    layout: Layout
    codec: Codec
    copy: CopyPlan
    tile: Shape | None
    """Set where the array goes through a scratch file, in boxes of this shape."""
    task_nbytes: int
    """The most that one thread holds for this array."""

    @cached_property
    def _sparse_shards(self) -> Shards | None:
        array, (chunks, shards) = self.array, self.layout
        if array.allocated is None or not has_zarr_fill(array):
            return None
        return dict(occupied(array.shape, shards, array.allocated, chunks))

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

    def nbytes_of(self, regions: list[Region]) -> int:
        return self.array.item_nbytes * sum(math.prod(shape_of(region)) for region in regions)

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

    def shard_key(self, index: Index) -> str:
        return shard_key(self.key, self.separator, self.array, index)

    def shards(self) -> Iterator[tuple[Index, list[Region]]]:
        if self._sparse_shards is None:
            return occupied(self.array.shape, self.layout.shards, None)
        return iter(self._sparse_shards.items())


def plan_array(
    path: str, key: str, separator: str, array: Array, layout: Layout, codec: Codec, room: int
) -> ArrayPlan:
    """Copy directly if that fits and decodes little twice; else go through a scratch file."""
    footprint = array.footprint
    if array.dtype.hasobject:
        densest = ceil_div(array.box_nbytes(layout.chunks), math.prod(layout.chunks))
        footprint = replace(footprint, item_nbytes=_COPIES_OF_VARIABLE_ITEMS * densest)
    copy = plan_copy(footprint, layout, room)
    direct = ArrayPlan(
        path,
        key,
        separator,
        array,
        layout,
        codec,
        copy,
        None,
        copy.task_nbytes + array.scratch_nbytes,
    )
    if array.dtype.hasobject or not array.shape or not array.nbytes:
        return direct
    if direct.task_nbytes <= room and not copy.is_wasteful:
        return direct
    unchunked = Footprint(array.shape, array.item_nbytes, (1,) * len(array.shape))
    copy = plan_copy(unchunked, layout, room)
    tile = tile_for(array, (room - array.scratch_nbytes) // core_count())
    staging_nbytes = array.box_nbytes(tile) + array.scratch_nbytes
    nbytes = max(staging_nbytes, copy.task_nbytes + SCRATCH_NBYTES)
    staged = replace(direct, copy=copy, tile=tile, task_nbytes=nbytes)
    return staged if staged.task_nbytes <= max(room, direct.task_nbytes - 1) else direct


def tile_for(array: Array, most_nbytes: int) -> Shape:
    """Return the box in which an array is decoded into a scratch file."""
    footprint = array.footprint
    if array.is_stream:
        footprint = replace(footprint, grain=(1,) * len(array.shape))
    return staging_tile(footprint, most_nbytes, fortran_order=array.fortran_order)
