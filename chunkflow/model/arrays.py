"""What a file format gives the rest of the package: arrays that read a region into a buffer.

Subclass `Array` and write `read`. The small classes after it are optional: inherit one where the
format knows better than the function beside it, which is how other code asks any array.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from chunkflow.base.workers import core_count
from chunkflow.kernel.arguments import Chunk
from chunkflow.model.forms import Form, Values
from chunkflow.plans.coverage import Boxes, blocks
from chunkflow.plans.layout import Footprint
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import (
    Region,
    Shape,
    clip,
    grow,
    overlaps,
    shape_of,
    whole,
    within,
)
from chunkflow.plans.row_sizes import ArraySizes, RowSizes

Buffer = bytes | bytearray | memoryview

MEASURED_ITEMS = 2**16
# Items of unknown size are read only a few at a time.
_UNMEASURED_ITEMS = 256
# For all threads together. On macOS, a process may have 256.
_MOST_OPEN_FILES = 128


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

    def read_runs(self, runs: Sequence[range], out: Values) -> int:
        """Fill `out` with some runs of whole rows, one after another."""
        across, parts = whole(self.shape[1:]), np.split(out, np.cumsum(list(map(len, runs))))
        return sum(
            self.read((slice(run.start, run.stop), *across), part)
            for run, part in zip(runs, parts, strict=False)
            if run
        )

    def values(self, region: Region) -> Values:
        out = np.empty(shape_of(region), self.dtype)
        self.read(region, out)
        return out

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.form.dtype

    @property
    def fill(self) -> Values:
        """The fill value, as an array without axes."""
        fill = self.form.blank(())
        if self.fill_value is not None:
            fill[()] = self.fill_value
        return fill

    @cached_property
    def nbytes(self) -> int:
        """The memory that all the values take."""
        return self.sizes.nbytes

    @cached_property
    def sizes(self) -> ArraySizes:
        """The memory that parts take. Where items vary, finding it may take a pass over them."""
        by_row = _row_sizes(self) if self.dtype.hasobject else None
        return ArraySizes(self.shape, self.form.fixed_nbytes, by_row)

    # What a read costs. The defaults suit whole chunks on a local disk.

    @property
    def grain(self) -> Shape:
        """The smallest box that is worth reading."""
        return self.chunks or (1,) * len(self.shape)

    @property
    def scratch_nbytes(self) -> int:
        """The most that a read holds beside `out`: a chunk as stored, and decoded."""
        return 2 * self.sizes.box_nbytes(self.grain)

    @property
    def index_nbytes(self) -> int:
        """The most that the array keeps between reads to find its chunks."""
        return 0

    @property
    def is_remote(self) -> bool:
        """Whether a read mostly waits, so that many should be under way at once."""
        return False

    @property
    def has_samples(self) -> bool:
        """Whether any rows are those of a `SampledArray`."""
        return False


class PartlyAllocated(Array):
    """An array that can tell which of its parts were ever written."""

    @abstractmethod
    def find_allocated(self) -> Boxes: ...

    @cached_property
    def allocated(self) -> Boxes:
        return self.find_allocated() if self.shape and all(self.shape) else None


def allocated_boxes(array: Array) -> Boxes:
    """Return the parts that hold data, or None if any may. All the rest has the fill value."""
    return array.allocated if isinstance(array, PartlyAllocated) else None


class Checksummed(Array):
    """An array with a checksum over all of it, which reading it in parts cannot test."""

    @abstractmethod
    def check(self) -> None: ...


def check_whole(array: Array) -> None:
    if isinstance(array, Checksummed):
        array.check()


class Shortcut(Array):
    """An array that is read without its format's own library, which `verify` wants to hear."""

    @abstractmethod
    def through_library(self) -> Array: ...

    @cached_property
    def independent(self) -> Array:
        return self.through_library()

    def _read_by(self, reader: type[Array]) -> Array:
        """Return this array as another class, which has no fields that this one lacks."""
        return reader(**{field.name: getattr(self, field.name) for field in fields(reader)})


def independent(array: Array) -> Array:
    """Return the same array, read by its format's own library and by no shortcut of ours."""
    return array.independent if isinstance(array, Shortcut) else array


class KnowsStoredSize(Array):
    """An array that may take other room on disk than in memory."""

    @abstractmethod
    def measure_stored(self) -> int: ...


def nbytes_on_disk(array: Array) -> int:
    return array.measure_stored() if isinstance(array, KnowsStoredSize) else array.nbytes


class AddressedArray(Array):
    """An array that can leave it to the kernel to read blocks of its rows."""

    @abstractmethod
    def chunks_at(
        self, blocks: list[int], block_rows: int
    ) -> AbstractContextManager[dict[int, Chunk]]:
        """Hold open the files of some blocks. Leave out any that `read` has to see to."""

    @property
    def file_count(self) -> int:
        return 1

    @property
    def most_blocks_held(self) -> int:
        """How many a thread may ask `chunks_at` for, as each may lie in a file of its own."""
        files = max(2, _MOST_OPEN_FILES // core_count())
        return files if self.file_count > files else sys.maxsize


class KnowsItemSizes(Array):
    """An array of strings or ragged items that can tell their lengths without reading them."""

    @abstractmethod
    def measure(self, region: Region) -> Integers | None:
        """Return None where they have to be read after all."""


def item_sizes(array: Array, region: Region) -> Integers:
    """Return the length in bytes of each item in a region."""
    if isinstance(array, KnowsItemSizes) and (known := array.measure(region)) is not None:
        return known
    sizes = np.empty(shape_of(region), np.int64)
    box = grow(clip(array.grain, array.shape), array.shape, _UNMEASURED_ITEMS)
    for _, _, part in overlaps(region, box):
        values = array.values(within(region, part))
        view(sizes, part)[...] = np.reshape(list(map(len, values.flat)), values.shape)
    return sizes


class KnowsRowSizes(Array):
    """An array of strings or ragged items that can size its rows without a pass of its own."""

    @abstractmethod
    def find_row_sizes(self) -> RowSizes: ...


def _row_sizes(array: Array) -> RowSizes:
    return array.find_row_sizes() if isinstance(array, KnowsRowSizes) else measure_rows(array)


def measure_rows(array: Array) -> RowSizes:
    """Size the rows in a pass over the items. `Array.sizes` keeps the result."""
    shape = array.shape
    if not shape:
        return RowSizes.of_bands(1, [(0, item_sizes(array, ()).reshape(1))])
    block = grow(clip(array.grain, shape), shape, MEASURED_ITEMS)
    across = tuple(range(1, len(block)))
    bands = groupby(blocks(shape, block, allocated_boxes(array)), lambda region: region[0].start)
    return RowSizes.of_bands(
        shape[0],
        (
            (start, np.asarray(sum(item_sizes(array, region).sum(across) for region in regions)))
            for start, regions in bands
        ),
    )


class Composite(Checksummed, Shortcut):
    """An array that reads others, at their costs."""

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Array]: ...

    def check(self) -> None:
        for array in self.inputs:
            check_whole(array)

    @property
    def scratch_nbytes(self) -> int:
        return max(array.scratch_nbytes for array in self.inputs)

    @property
    def index_nbytes(self) -> int:
        return sum(array.index_nbytes for array in self.inputs)

    @property
    def is_remote(self) -> bool:
        return any(array.is_remote for array in self.inputs)


@dataclass(eq=False, kw_only=True)
class DerivedArray(Composite):
    """An array that is made from one other."""

    inner: Array

    @property
    def inputs(self) -> Sequence[Array]:
        return [self.inner]

    def through_library(self) -> Array:
        return replace(self, inner=independent(self.inner))


def footprint(array: Array) -> Footprint:
    return Footprint(array.shape, array.sizes.item_nbytes, array.grain, array.sizes.by_row)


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
