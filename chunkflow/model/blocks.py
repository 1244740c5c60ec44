"""Blocks in which to go through an array, or through the fields of one dataset together."""

import math
from collections.abc import Sequence

from chunkflow.base.sizes import MiB
from chunkflow.model.arrays import Array, allocated_boxes
from chunkflow.plans.coverage import Boxes
from chunkflow.plans.regions import Shape, clip, grow, round_up

BLOCK_NBYTES = 16 * MiB
BLOCK_COPIES = 4
"""A block is held as read, as converted, and about twice more as it is compared or compressed."""


def records_nbytes(fields: Sequence[Array], block: Shape) -> int:
    """Return the most that a block takes, with all of any further axes that fields have."""
    return sum(field.sizes.box_nbytes((*block, *field.shape[len(block) :])) for field in fields)


def fitting_block(fields: Sequence[Array], grains: Sequence[Shape], most_nbytes: int) -> Shape:
    """Return whole cells of the first grain, as large as any other, and more up to a size."""
    shape = fields[0].shape[: len(grains[0])]
    axes = zip(*(clip(grain, shape) for grain in grains), strict=True)
    least = clip(tuple(round_up(max(steps), steps[0]) for steps in axes), shape)
    items = most_nbytes * math.prod(shape) // max(1, sum(field.nbytes for field in fields))
    block = grow(least, shape, items)
    while block != least and records_nbytes(fields, block) > 2 * most_nbytes:
        items //= 2  # long strings lie together here
        block = grow(least, shape, items)
    return block


def allocated_records(fields: Sequence[Array], rank: int) -> Boxes:
    """Return the parts in which any field has data."""
    found = [allocated_boxes(field) for field in fields]
    return None if None in found else [box[:rank] for boxes in found for box in boxes or ()]
