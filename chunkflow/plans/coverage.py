"""Which parts of a sparse array hold data, found without a look at the parts that hold none."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import floordiv

import numpy as np

from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    cells,
    overlaps,
    round_up,
    shape_of,
    within,
)

Boxes = Sequence[Region] | None
"""The parts of an array that hold data. None stands for all of it."""


def boxes_of_cells(indices: Integers, cell: Shape, shape: Shape) -> list[Region]:
    """Join cells, given as the rows of `indices`, into runs along the first axis."""
    if not len(indices):
        return []
    indices = indices[np.lexsort((indices[:, 0], *indices.T[1:]))]
    steps = np.diff(indices, axis=0)
    breaks = np.flatnonzero((steps[:, 0] != 1) | steps[:, 1:].any(axis=1))
    starts = indices[np.append(0, breaks + 1)] * cell
    stops = np.minimum((indices[np.append(breaks, -1)] + 1) * cell, shape)
    corners = zip(starts.tolist(), stops.tolist(), strict=True)
    return [tuple(map(slice, start, stop)) for start, stop in corners]


def occupied(
    shape: Shape, cell: Shape, boxes: Boxes, step: Shape | None = None
) -> Iterator[tuple[Index, list[Region]]]:
    """Yield each cell that holds data, in C order, with regions in it that cover that data.

    The regions are made of whole steps, which divide a cell. By default a step is the cell.
    """
    if boxes is None:
        for region in cells(shape, cell):
            yield tuple(map(floordiv, (axis.start for axis in region), cell)), [region]
        return
    parts: dict[Index, list[Region]] = defaultdict(list)
    for box in boxes:
        rounded = tuple(
            slice(axis.start - axis.start % size, min(round_up(axis.stop, size), length))
            for axis, size, length in zip(box, step or cell, shape, strict=True)
        )
        for index, _, part in overlaps(rounded, cell):
            parts[index].append(within(rounded, part))
    for index in sorted(parts):
        yield index, _merged(parts[index])


def blocks(shape: Shape, block: Shape, boxes: Boxes) -> Iterator[Region]:
    """Yield the blocks of an array that hold data."""
    return (region for _, (region,) in occupied(shape, block, boxes))


def is_scattered(boxes: Boxes, shape: Shape) -> bool:
    """Whether the rows that hold any data hold it in less than half of their width."""
    runs = join_rows(sorted((box[:1] for box in boxes or ()), key=lambda run: run[0].start))
    rows = sum(shape_of(run)[0] for run in runs)
    return 2 * sum(math.prod(shape_of(box)) for box in boxes or ()) < rows * math.prod(shape[1:])


def _merged(regions: list[Region]) -> list[Region]:
    """Cover regions with disjoint runs of rows, all as wide as the regions are together."""
    if len(regions) == 1:
        return regions
    _, *others = zip(*regions, strict=True)
    across = [slice(min(a.start for a in axis), max(a.stop for a in axis)) for axis in others]
    ascending = sorted(regions, key=lambda region: region[0].start)
    return join_rows([(region[0], *across) for region in ascending])


def join_rows(regions: Sequence[Region]) -> list[Region]:
    """Join each region to the one before it, where their rows touch and their other axes agree."""
    joined = list(regions[:1])
    for region in regions[1:]:
        rows, *across = joined[-1]
        if list(region[1:]) == across and rows.start <= region[0].start <= rows.stop:
            joined[-1] = (slice(rows.start, max(rows.stop, region[0].stop)), *across)
        else:
            joined.append(region)
    return joined
