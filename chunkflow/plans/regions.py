"""Boxes of an array, and how they meet a grid of chunks."""

import math
from collections.abc import Iterator
from functools import lru_cache

Shape = tuple[int, ...]
Index = tuple[int, ...]
Region = tuple[slice, ...]
"""One slice for each axis, with a start, a stop and no step."""
Overlap = tuple[Index, Region, Region]
"""A cell, and what it shares with a region: seen from the cell, and from the region."""

STRIP_ROWS = 2**16


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def whole(shape: Shape) -> Region:
    return tuple(slice(0, length) for length in shape)


def shape_of(region: Region) -> Shape:
    return tuple(axis.stop - axis.start for axis in region)


def within(region: Region, part: Region) -> Region:
    """Return where a part of a region lies in the array."""
    pairs = zip(region, part, strict=True)
    return tuple(
        slice(outer.start + inner.start, outer.start + inner.stop) for outer, inner in pairs
    )


def seen_from(region: Region, part: Region) -> Region:
    """Undo `within`."""
    pairs = zip(region, part, strict=True)
    return tuple(
        slice(inner.start - outer.start, inner.stop - outer.start) for outer, inner in pairs
    )


def intersection(first: Region, second: Region) -> Region | None:
    pairs = zip(first, second, strict=True)
    common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return common if all(axis.start < axis.stop for axis in common) else None


def clip(cell: Shape, shape: Shape) -> Shape:
    """Cut a cell down to the array, leaving no axis empty."""
    return tuple(max(1, min(pair)) for pair in zip(cell, shape, strict=True))


def grid_shape(shape: Shape, cell: Shape) -> Shape:
    return tuple(map(ceil_div, shape, cell))


def cell_count(shape: Shape, cell: Shape) -> int:
    return math.prod(grid_shape(shape, cell))


def flat_index(index: Index, grid: Shape) -> int:
    """Number the cells of a grid in C order."""
    number = 0
    for position, length in zip(index, grid, strict=True):
        number = number * length + position
    return number


def grid_index(number: int, grid: Shape) -> Index:
    """Undo `flat_index`."""
    index = []
    for length in reversed(grid):
        number, position = divmod(number, length)
        index.append(position)
    return tuple(reversed(index))


def cell_region(index: Index, cell: Shape, shape: Shape) -> Region:
    """Return the part of the array in one cell."""
    axes = zip(index, cell, shape, strict=True)
    return tuple(slice(i * step, min((i + 1) * step, length)) for i, step, length in axes)


def cells(shape: Shape, cell: Shape) -> Iterator[Region]:
    """Yield the part of the array in each cell of the grid, in C order."""
    if not shape:
        yield ()
        return
    for start in range(0, shape[0], cell[0]):
        for rest in cells(shape[1:], cell[1:]):
            yield (slice(start, min(start + cell[0], shape[0])), *rest)


def overlaps(region: Region, cell: Shape) -> Iterator[Overlap]:
    """Yield each cell that meets the region.

    Rows 3 to 6 meet cells of 4 rows in cell 0 (its row 3, the region's row 0) and in cell 1 (its
    rows 0 to 2, the region's rows 1 to 3).
    """
    if not region:
        yield (), (), ()
        return
    # Reads differ mostly in their rows, so the work on the other axes is remembered.
    across = _overlaps_across(tuple([(axis.start, axis.stop) for axis in region[1:]]), cell[1:])
    for number, in_cell, in_region in _axis_overlaps(region[0], cell[0]):
        for index, rest_in_cell, rest_in_region in across:
            yield (number, *index), (in_cell, *rest_in_cell), (in_region, *rest_in_region)


@lru_cache(8)
def _overlaps_across(bounds: tuple[tuple[int, int], ...], cell: Shape) -> list[Overlap]:
    return list(overlaps(tuple(slice(*axis) for axis in bounds), cell))


def _axis_overlaps(axis: slice, length: int) -> Iterator[tuple[int, slice, slice]]:
    start = axis.start
    while start < axis.stop:
        number, offset = divmod(start, length)
        stop = min(axis.stop, start - offset + length)
        in_region = slice(start - axis.start, stop - axis.start)
        yield number, slice(offset, offset + stop - start), in_region
        start = stop


def grow(cell: Shape, shape: Shape, most_items: int) -> Shape:
    """Return the largest box of whole cells within `most_items`, filling the last axes first."""
    box = list(cell)
    for axis in reversed(range(len(shape))):
        across = max(1, ceil_div(shape[axis], cell[axis]))
        box[axis] *= max(1, min(across, most_items // math.prod(box)))
    return tuple(box)


def strips(count: int) -> Iterator[slice]:
    """Cut up work on very many rows, so that its temporary arrays stay small."""
    return (slice(start, min(count, start + STRIP_ROWS)) for start in range(0, count, STRIP_ROWS))
