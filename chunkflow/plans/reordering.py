"""Putting the rows of an array in another order, in passes through files.

The first pass reads the array tile by tile, and appends each row to the bucket that it belongs in.
The last reads the buckets. Where there are so many that a tile would have only crumbs for each, the
rows go to heaps of neighbouring buckets first, and a further pass deals out each heap.
"""

import itertools
import math
from typing import NamedTuple

from chunkflow.base.sizes import KiB, MiB
from chunkflow.plans.regions import Shape, ceil_div

SORTING_NBYTES = 40
"""For each row that is being sorted: its place, its bucket, and what finding them takes."""

_PIECE_NBYTES = 256 * KiB
# Writing and reading a smaller piece costs more than another pass over its bytes.
_LEAST_PIECE_NBYTES = 64 * KiB
_LEAST_FAN = 16
_LEAST_BOX_NBYTES, _USUAL_BOX_NBYTES = MiB // 2, 8 * MiB
_BOXES_IN_BUDGET = 8


class ReorderPlan(NamedTuple):
    """The boxes in which an array is read, dealt to files, and read back in its new order."""

    tile: Shape
    strip_rows: int
    """How many rows of a tile are sorted at once."""
    bucket: Shape
    heap_rows: tuple[int, ...]
    """The length of the heaps of each pass that does not yet deal to buckets."""


def box_nbytes(array_nbytes: int, room: int) -> int:
    """Return the size of tiles and buckets at which what one has for another is worth a write."""
    wanted = max(_USUAL_BOX_NBYTES, math.isqrt(array_nbytes * _PIECE_NBYTES))
    return max(_LEAST_BOX_NBYTES, min(wanted, room // _BOXES_IN_BUDGET))


def heap_rows(length: int, bucket_rows: int, strip_rows: int, box_nbytes: int) -> tuple[int, ...]:
    """Choose the fewest passes in which no strip is dealt to too many files."""
    buckets, most = (
        ceil_div(length, bucket_rows),
        max(_LEAST_FAN, box_nbytes // _LEAST_PIECE_NBYTES),
    )
    if min(buckets, strip_rows) <= most:
        return ()
    passes = next(count for count in itertools.count(2) if most**count >= buckets)
    fan = math.ceil(buckets ** (1 / passes))
    return tuple(bucket_rows * fan**later for later in range(passes - 1, 0, -1))
