"""Arrays that are made of others."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate, chain

import numpy as np

from chunkflow.model.arrays import (
    Array,
    Composite,
    KnowsRowSizes,
    KnowsStoredSize,
    PartlyAllocated,
    allocated_boxes,
    independent,
    nbytes_on_disk,
)
from chunkflow.model.chunked import Fetchable, Stored, has_compressed_chunks
from chunkflow.model.forms import Values
from chunkflow.plans.coverage import Boxes
from chunkflow.plans.regions import Region, Shape, intersection, seen_from, shape_of, whole
from chunkflow.plans.row_sizes import RowSizes


@dataclass(eq=False, kw_only=True)
class StackedArray(Composite, PartlyAllocated, KnowsStoredSize, KnowsRowSizes, Fetchable):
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
        parts = list(self.parts_in(region))
        targets = self.targets([(part, place) for part, _, place in parts], out)
        pairs = zip(parts, targets, strict=True)
        return sum(part.read(inside, values) for (part, inside, _), values in pairs)

    def targets(self, places: Sequence[tuple[Array, Region]], out: Values) -> Iterator[Values]:
        """Yield an array for each part to fill, which ends up at its place in `out`."""
        if sum(math.prod(shape_of(place)) for _, place in places) < out.size:
            out[...] = self.fill
        for part, place in places:
            if part.dtype == self.dtype:
                yield out[place]
            else:  # strings may be wider in another part
                yield (values := np.empty(shape_of(place), part.dtype))
                out[place] = values

    @cached_property
    def has_compressed_chunks(self) -> bool:
        return any(map(has_compressed_chunks, self.parts))

    @cached_property
    def has_samples(self) -> bool:
        return any(part.has_samples for part in self.parts)

    def fetch(self, regions: Sequence[Region]) -> "list[StoredParts]":
        """Return regions as they are stored, asking each part once for all that it has of them."""
        layouts = [list(self.parts_in(region)) for region in regions]
        wanted: dict[Array, list[Region]] = {}
        for part, inside, _ in chain.from_iterable(layouts):
            wanted.setdefault(part, []).append(inside)
        fetched = {part: iter(_fetch(part, insides)) for part, insides in wanted.items()}
        return [
            StoredParts(self, [(part, place, next(fetched[part])) for part, _, place in layout])
            for layout in layouts
        ]

    def parts_in(self, region: Region) -> Iterator[tuple[Array, Region, Region]]:
        """Yield each part that meets a region, with the overlap seen from it and the region."""
        first = bisect_right(self.starts, region[0].start) - 1
        for number in range(first, min(len(self.parts), bisect_left(self.starts, region[0].stop))):
            part, rows = self.parts[number], slice(*self.starts[number : number + 2])
            extent = (rows, *whole(part.shape[1:]))
            if common := intersection(region, extent):
                yield part, seen_from(extent, common), seen_from(region, common)

    @property
    def inputs(self) -> Sequence[Array]:
        return self.parts

    def through_library(self) -> Array:
        return replace(self, parts=list(map(independent, self.parts)))

    @cached_property
    def grain(self) -> Shape:
        return tuple(map(max, zip(*(part.grain for part in self.parts), strict=True)))

    def measure_stored(self) -> int:
        return sum(map(nbytes_on_disk, self.parts))

    def find_allocated(self) -> Boxes:
        boxes: list[Region] = []
        is_sparse = False
        for part, start in zip(self.parts, self.starts, strict=False):
            own = allocated_boxes(part) if _same_fill(part, self) else None
            is_sparse |= own is not None
            for rows, *across in [whole(part.shape)] if own is None else own:
                boxes.append((slice(start + rows.start, start + rows.stop), *across))
        return [box for box in boxes if all(shape_of(box))] if is_sparse else None

    def find_row_sizes(self) -> RowSizes:
        sizes = (part.sizes.by_row for part in self.parts if part.sizes.by_row)
        return reduce(RowSizes.followed_by, sizes).lengthened(self.shape[0])


@dataclass(slots=True)
class StoredParts(Stored):
    """A region of a stack: what each part has of it, still compressed, and where that goes."""

    array: StackedArray
    parts: "list[tuple[Array, Region, Stored]]"

    def __len__(self) -> int:
        return sum(len(stored) for _, _, stored in self.parts)

    def decode(self, out: Values) -> None:
        targets = self.array.targets([(part, place) for part, place, _ in self.parts], out)
        for (_, _, stored), values in zip(self.parts, targets, strict=True):
            stored.decode(values)


@dataclass(slots=True)
class _Decoded(Stored):
    """Stands for the chunks of a part that only its library can read."""

    values: Values
    nbytes: int

    def __len__(self) -> int:
        return self.nbytes

    def decode(self, out: Values) -> None:
        out[...] = self.values


def pieces(array: Array) -> list[Array]:
    """Return the arrays that one is stacked from, or else itself."""
    if isinstance(array, StackedArray):
        return [piece for part in array.parts for piece in pieces(part)]
    return [array]


def with_pieces(array: Array, change: Callable[[Array], Array]) -> Array:
    if isinstance(array, StackedArray):
        return replace(array, parts=[with_pieces(part, change) for part in array.parts])
    return change(array)


def _fetch(array: Array, regions: Sequence[Region]) -> Sequence[Stored]:
    if has_compressed_chunks(array):
        return array.fetch(regions)
    return [
        _Decoded(values, array.form.true_nbytes(values)) for values in map(array.values, regions)
    ]


def _same_fill(part: Array, array: Array) -> bool:
    if array.dtype.hasobject:
        return bool(part.fill == array.fill)
    return part.fill.astype(array.dtype).tobytes() == array.fill.tobytes()
