"""Arrays that are made of others."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate

import numpy as np

from chunkflow.plans.coverage import Boxes
from chunkflow.plans.regions import Region, Shape, intersection, seen_from, shape_of, whole
from chunkflow.plans.row_sizes import RowSizes
from chunkflow.storage.arrays import Array
from chunkflow.storage.forms import Values


@dataclass(eq=False, kw_only=True)
class StackedArray(Array):
    """Parts, one after another along the rows.

    Where the whole is larger than they are, as netCDF has it, the rest is the fill value.
    """

    parts: list[Array]
    origins: Sequence[str] = ()
    """The source of each part, if they come from several."""

    @classmethod
    def of(cls, parts: list[Array], shape: Shape) -> "StackedArray":
        first = parts[0]
        return cls(
            path=first.path,
            shape=shape,
            form=max((part.form for part in parts), key=lambda form: form.dtype.itemsize),
            chunks=first.chunks,
            compression=first.compression,
            dimension_names=first.dimension_names,
            fill_value=first.fill_value,
            fortran_order=first.fortran_order,
            is_stream=any(part.is_stream for part in parts),
            parts=parts,
        )

    @cached_property
    def starts(self) -> list[int]:
        return [0, *accumulate(part.shape[0] for part in self.parts)]

    def read(self, region: Region, out: Values) -> int:
        parts = list(self._parts_in(region))
        if sum(math.prod(shape_of(place)) for _, _, place in parts) < out.size:
            out[...] = self.fill
        nbytes = 0
        for part, inside, place in parts:
            is_direct = part.dtype == self.dtype  # strings may be wider in another part
            values = out[place] if is_direct else np.empty(shape_of(place), part.dtype)
            nbytes += part.read(inside, values)
            if not is_direct:
                out[place] = values
        return nbytes

    def _parts_in(self, region: Region) -> Iterator[tuple[Array, Region, Region]]:
        """Yield each part that meets a region, with the overlap seen from it and the region."""
        first = bisect_right(self.starts, region[0].start) - 1
        for number in range(first, min(len(self.parts), bisect_left(self.starts, region[0].stop))):
            part, rows = self.parts[number], slice(*self.starts[number : number + 2])
            extent = (rows, *whole(part.shape[1:]))
            if common := intersection(region, extent):
                yield part, seen_from(extent, common), seen_from(region, common)

    def pieces(self) -> Sequence[Array]:
        return [piece for part in self.parts for piece in part.pieces()]

    def with_pieces(self, change: Callable[[Array], Array]) -> Array:
        return replace(self, parts=[part.with_pieces(change) for part in self.parts])

    def check(self) -> None:
        for part in self.parts:
            part.check()

    @cached_property
    def grain(self) -> Shape:
        return tuple(map(max, zip(*(part.grain for part in self.parts), strict=True)))

    @property
    def scratch_nbytes(self) -> int:
        return max(part.scratch_nbytes for part in self.parts)

    @property
    def index_nbytes(self) -> int:
        return sum(part.index_nbytes for part in self.parts)

    def measure_stored(self) -> int:
        return sum(part.measure_stored() for part in self.parts)

    def find_allocated(self) -> Boxes:
        boxes: list[Region] = []
        is_sparse = False
        for part, start in zip(self.parts, self.starts, strict=False):
            own = part.allocated if _same_fill(part, self) else None
            is_sparse |= own is not None
            for rows, *across in [whole(part.shape)] if own is None else own:
                boxes.append((slice(start + rows.start, start + rows.stop), *across))
        return [box for box in boxes if all(shape_of(box))] if is_sparse else None

    def find_row_sizes(self) -> RowSizes:
        sizes = (part.row_sizes for part in self.parts if part.row_sizes)
        return reduce(RowSizes.followed_by, sizes).lengthened(self.shape[0])


def _same_fill(part: Array, array: Array) -> bool:
    if array.dtype.hasobject:
        return bool(part.fill == array.fill)
    return part.fill.astype(array.dtype).tobytes() == array.fill.tobytes()
