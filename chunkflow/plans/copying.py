"""How an array gets from the source's chunks into the store's shards, and the memory that takes."""

import math
from dataclasses import dataclass

from chunkflow.base.sizes import MiB
from chunkflow.plans.layout import Footprint, Layout
from chunkflow.plans.regions import Shape, cell_count, clip, round_up

_BAND_NBYTES = 2 * MiB
# Where shards cannot end with source chunks, a task spans enough of those to make its ends cheap.
_GRAINS_PER_TASK = 8
_TOLERATED_DECODES = 3


@dataclass(frozen=True)
class CopyPlan:
    """Each task writes a run of whole shards, reading its rows from the source band by band."""

    task: Shape
    band_rows: int
    buffer_rows: int
    """A band, and the rows before it that did not fill a chunk."""
    task_nbytes: int
    """The most that one task holds, apart from what the source needs to decode."""
    decodes: float
    """How many times the average source chunk is decoded."""

    @property
    def is_wasteful(self) -> bool:
        return self.decodes > _TOLERATED_DECODES


def plan_copy(array: Footprint, layout: Layout, room: int, band_rows: int = 0) -> CopyPlan:
    if not array.shape:
        return CopyPlan((), 1, 1, 4 * array.item_nbytes, 1.0)
    grain = clip(array.grain, array.shape)
    shard_rows, chunk_rows = layout.shards[0], layout.chunks[0]
    task_rows = min(
        math.lcm(shard_rows, grain[0]), round_up(_GRAINS_PER_TASK * grain[0], shard_rows)
    )
    task = (task_rows, *layout.shards[1:])
    extent = clip(task, array.shape)
    row_nbytes = array.item_nbytes * math.prod(extent[1:])
    # Bands of whole chunks leave no rows to carry over, if the source's grain allows them.
    step = chunk_rows if chunk_rows % grain[0] == 0 else grain[0]
    band_rows = band_rows or step * max(
        1, min(_BAND_NBYTES, room // 8) // max(1, row_nbytes * step)
    )
    buffer_rows = min(band_rows + (chunk_rows if band_rows % chunk_rows else 0), extent[0])
    chunk_nbytes = array.item_nbytes * math.prod(layout.chunks)
    index_nbytes = 16 * cell_count(layout.shards, layout.chunks)
    # Beside the band: a chunk padded to its full size, and its encoded form.
    nbytes = buffer_rows * row_nbytes + 2 * chunk_nbytes + index_nbytes
    decodes = math.prod(map(_decodes_along, array.shape, task, grain))
    return CopyPlan(task, band_rows, buffer_rows, nbytes, decodes)


def _decodes_along(length: int, task: int, grain: int) -> float:
    if task >= length:
        return 1.0
    return min(length, task + grain - math.gcd(task, grain)) / task
