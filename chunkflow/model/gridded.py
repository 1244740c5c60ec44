"""Arrays in blocks of any lengths, as Dask has them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from chunkflow.model.arrays import Array, view
from chunkflow.model.forms import Values
from chunkflow.plans.regions import Index, Region, intersection, seen_from

Edges = Sequence[Sequence[int]]
"""For each axis, where its blocks begin, and where the last one ends."""


def blocks_in(region: Region, edges: Edges) -> Iterator[tuple[Index, Region]]:
    """Yield each block that has any of a region, with all that it has."""
    numbers = (
        [
            number
            for number in range(bisect_right(own, axis.start) - 1, bisect_left(own, axis.stop))
            if own[number] < own[number + 1]
        ]
        for axis, own in zip(region, edges, strict=True)
    )
    for index in product(*numbers):
        yield index, tuple(slice(own[n], own[n + 1]) for n, own in zip(index, edges, strict=True))


@dataclass(eq=False, kw_only=True)
class GridArray(Array):
    """Items of a fixed size. It can read only where it has blocks, which need not be everywhere."""

    edges: Edges
    blocks: Mapping[Index, Array]

    def read(self, region: Region, out: Values) -> int:
        nbytes = 0
        for index, extent in blocks_in(region, self.edges):
            common = intersection(region, extent) or ()
            part = view(out, seen_from(region, common))
            nbytes += self.blocks[index].read(seen_from(extent, common), part)
        return nbytes

    @property
    def scratch_nbytes(self) -> int:
        return max((block.scratch_nbytes for block in self.blocks.values()), default=0)

    @property
    def is_remote(self) -> bool:
        return any(block.is_remote for block in self.blocks.values())
