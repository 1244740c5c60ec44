"""The protocol that every source follows: read this region into that buffer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from chunkflow.model.forms import Form, Values
from chunkflow.plans.coverage import Boxes, blocks
from chunkflow.plans.layout import Footprint
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import (
    Region,
    Shape,
    ceil_div,
    clip,
    grow,
    overlaps,
    shape_of,
    within,
)
from chunkflow.plans.row_sizes import RowSizes

Buffer = bytes | bytearray | memoryview

MEASURED_ITEMS = 2**16
# Items of unknown size are read only a few at a time.
_UNMEASURED_ITEMS = 256


def view(values: Values, region: Region) -> Values:
    """Return a part of an array that shares its memory, even if it has no axes."""
    return values[region] if region else values


def view_of_last_axes(values: Values, region: Region) -> Values:
    key: Any = (..., *region)
    return np.asarray(values[key])


def same_values(first: Values, second: Values) -> Values:
    """Say of each item whether it has the very same bits in both, NaN or not."""
    if first.dtype.hasobject:
        return np.asarray(first == second)
    size = first.itemsize
    word = np.dtype(f"u{math.gcd(size, 8)}")
    words = [np.ascontiguousarray(values).reshape(-1).view(word) for values in (first, second)]
    same: Values = (words[0] == words[1]).reshape(*first.shape, size // word.itemsize)
    return same[..., 0] if size == word.itemsize else np.asarray(same.all(axis=-1))


@dataclass(eq=False, kw_only=True)
class Array(ABC):
    """An array in a file. Any thread may read it, and it works after pickling or a fork."""

    path: str
    shape: Shape
    form: Form
    chunks: Shape | None = None
    shards: Shape | None = None
    compression: str = "none"
    dimension_names: tuple[str | None, ...] | None = None
    fill_value: Any = None
    """What is read where nothing is allocated. None stands for zero or an empty item."""
    fortran_order: bool = False
    is_stream: bool = False
    """Whether the array can only be decoded from its start onwards."""

    @abstractmethod
    def read(self, region: Region, out: Values) -> int:
        """Fill `out`, which has the region's shape, and return the bytes taken from storage."""

    def values(self, region: Region) -> Values:
        out = np.empty(shape_of(region), self.dtype)
        self.read(region, out)
        return out

    @property
    def is_remote(self) -> bool:
        """Whether a read mostly waits, so that many should be under way at once."""
        return any(piece is not self and piece.is_remote for piece in self.pieces())

    def check(self) -> None:
        """Test a checksum that covers the whole array, which reading it in parts cannot."""
        return

    @cached_property
    def independent(self) -> "Array":
        """The same array, read by its format's own library and by no shortcut of ours."""
        return self.with_pieces(lambda piece: piece.through_library())

    def through_library(self) -> "Array":
        return self

    def _read_by(self, reader: "type[Array]") -> "Array":
        """Return this array as another class, which has no fields that this one lacks."""
        return reader(**{field.name: getattr(self, field.name) for field in fields(reader)})

    def pieces(self) -> Sequence["Array"]:
        """Return the arrays that this one is made of."""
        return [self]

    def with_pieces(self, change: Callable[["Array"], "Array"]) -> "Array":
        return change(self)

    @cached_property
    def allocated(self) -> Boxes:
        """The parts that hold data. All the rest has the fill value."""
        return self.find_allocated() if self.shape and all(self.shape) else None

    def find_allocated(self) -> Boxes:
        return None

    def survey(self) -> tuple[Boxes, RowSizes | None]:
        """Read all that planning needs to know of the array, which may show it to be damaged."""
        return self.allocated, self.row_sizes

    @property
    def fill(self) -> Values:
        """The fill value, as an array without axes."""
        fill = self.form.blank(())
        if self.fill_value is not None:
            fill[()] = self.fill_value
        return fill

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.form.dtype

    @property
    def grain(self) -> Shape:
        """The smallest box that is worth reading."""
        return self.chunks or (1,) * len(self.shape)

    @property
    def scratch_nbytes(self) -> int:
        """The most that a read holds beside `out`: a chunk as stored, and decoded."""
        return 2 * self.box_nbytes(self.grain)

    @property
    def index_nbytes(self) -> int:
        """The most that the array keeps between reads to find its chunks."""
        return 0

    def measure_stored(self) -> int:
        """Return the bytes that the array takes on disk."""
        return self.nbytes

    @cached_property
    def nbytes(self) -> int:
        """The memory that all the values take."""
        content = self.row_sizes.total if self.row_sizes else 0
        return self._fixed_nbytes * math.prod(self.shape) + content

    @cached_property
    def item_nbytes(self) -> int:
        """The memory that one item takes, on average."""
        return max(self._fixed_nbytes, ceil_div(self.nbytes, max(1, math.prod(self.shape))))

    @property
    def row_nbytes(self) -> int:
        return self.item_nbytes * math.prod(self.shape[1:])

    def rows_nbytes(self, start: int, stop: int) -> int:
        content = self.row_sizes.between(start, stop) if self.row_sizes else 0
        return self._fixed_nbytes * (stop - start) * math.prod(self.shape[1:]) + content

    def box_nbytes(self, box: Shape) -> int:
        """Return the most that a box of this shape takes, wherever it lies."""
        content = self.row_sizes.most(box[0] if box else 1) if self.row_sizes else 0
        share = min(1, math.prod(box[1:]) / max(1, math.prod(self.shape[1:])))
        return self._fixed_nbytes * math.prod(box) + math.ceil(content * share)

    def chunks_nbytes(self, rows: int) -> tuple[int, int]:
        """Bound the size of any n chunks of some rows by n times one number, plus another."""
        typical, excess = self.row_sizes.typical_and_excess(rows) if self.row_sizes else (0, 0)
        return self._fixed_nbytes * rows * math.prod(self.shape[1:]) + typical, excess

    def true_nbytes(self, values: Values) -> int:
        content = sum(map(len, values.flat)) if values.dtype.hasobject else 0
        return self._fixed_nbytes * values.size + content

    @property
    def _fixed_nbytes(self) -> int:
        return self.form.overhead_nbytes or max(1, self.dtype.itemsize)

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.shape, self.item_nbytes, self.grain, self.row_sizes)

    @cached_property
    def row_sizes(self) -> RowSizes | None:
        """The size of the items, if that varies. Finding it may take a pass over the array."""
        return self.find_row_sizes() if self.dtype.hasobject else None

    def find_row_sizes(self) -> RowSizes:
        if not self.shape:
            return RowSizes.of_bands(1, [(0, self.measure(()).reshape(1))])
        block = grow(clip(self.grain, self.shape), self.shape, MEASURED_ITEMS)
        across = tuple(range(1, len(block)))
        bands = groupby(blocks(self.shape, block, self.allocated), lambda region: region[0].start)
        return RowSizes.of_bands(
            self.shape[0],
            (
                (start, np.asarray(sum(self.measure(region).sum(across) for region in regions)))
                for start, regions in bands
            ),
        )

    def measure(self, region: Region) -> Integers:
        """Return the length in bytes of each item in a region."""
        sizes = np.empty(shape_of(region), np.int64)
        box = grow(clip(self.grain, self.shape), self.shape, _UNMEASURED_ITEMS)
        for _, _, part in overlaps(region, box):
            values = self.values(within(region, part))
            view(sizes, part)[...] = np.reshape(list(map(len, values.flat)), values.shape)
        return sizes

    def samples(self, items: int, places: int) -> Iterator[Values]:
        """Read about `items` items at evenly spread places, decoding little else."""
        grain = clip(self.grain, self.shape)
        span = grow(grain, self.shape, items)
        box = grow((1,) * len(span), clip(span, self.shape), items)
        corners = {
            tuple(
                (n - 1) * place // max(1, places - 1) // step * step
                for n, step in zip(self.shape, span, strict=True)
            )
            for place in range(places)
        }
        for corner in sorted(corners):
            yield self.values(tuple(map(_bounded, corner, box, self.shape)))


def _bounded(start: int, count: int, length: int) -> slice:
    return slice(start, min(start + count, length))


@dataclass(eq=False, kw_only=True)
class DerivedArray(Array):
    """An array that reads another, at that one's costs."""

    inner: Array

    def through_library(self) -> Array:
        return replace(self, inner=self.inner.independent)

    def check(self) -> None:
        self.inner.check()

    @property
    def is_remote(self) -> bool:
        return self.inner.is_remote

    @property
    def scratch_nbytes(self) -> int:
        return self.inner.scratch_nbytes

    @property
    def index_nbytes(self) -> int:
        return self.inner.index_nbytes
