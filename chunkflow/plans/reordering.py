"""Putting the rows of an array in another order, in two passes through files.

The first pass reads the array tile by tile, and appends each row to the bucket that it belongs in.
The second reads the buckets.
"""

import math
from typing import NamedTuple

from chunkflow.plans.regions import Shape
from chunkflow.sizes import KiB, MiB

SORTING_NBYTES = 40
"""For each row that is being sorted: its place, its bucket, and what finding them takes."""

_PIECE_NBYTES = 256 * KiB
_LEAST_BOX_NBYTES, _USUAL_BOX_NBYTES = MiB // 2, 8 * MiB
_BOXES_IN_BUDGET = 8


class ReorderPlan(NamedTuple):
    tile: Shape
    strip_rows: int
    """How many rows of a tile are sorted at once."""
    bucket: Shape


def box_nbytes(array_nbytes: int, room: int) -> int:
    """Return the size of tiles and buckets at which what one has for another is worth a write."""
    wanted = max(_USUAL_BOX_NBYTES, math.isqrt(array_nbytes * _PIECE_NBYTES))
    return max(_LEAST_BOX_NBYTES, min(wanted, room // _BOXES_IN_BUDGET))
