"""Arrays that are worked out from a region of another as it is read."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from chunkflow.model.arrays import Array, DerivedArray, KnowsStoredSize, nbytes_on_disk, view
from chunkflow.model.chunked import Fetchable, Stored, has_compressed_chunks
from chunkflow.model.forms import Form, Values, form_of
from chunkflow.plans.regions import Region, Shape, clip, grow, overlaps, shape_of, within

# What is worked on at once. Its temporary arrays stay in the CPU's cache.
_STRIP_ITEMS = 2**16
_MOST_STORED_NBYTES = 2**21


@dataclass(eq=False, kw_only=True)
class MappedArray(DerivedArray, Fetchable, KnowsStoredSize):
    """The cache keeps the chunks of `inner` as they are stored, and the mapping comes after it."""

    def inner_region(self, region: Region) -> Region:
        return region

    @abstractmethod
    def convert(self, region: Region, stored: Values, out: Values) -> None:
        """Fill `out` with a region, given the values of its `inner_region`."""

    def read(self, region: Region, out: Values) -> int:
        nbytes = 0
        for _, _, part in overlaps(region, self._box) if out.size else ():
            inner = self.inner_region(own := within(region, part))
            stored = np.empty(shape_of(inner), self.inner.dtype)
            nbytes += self.inner.read(inner, stored)
            self.convert(own, stored, view(out, part))
        return nbytes

    @property
    def _box(self) -> Shape:
        items = _MOST_STORED_NBYTES // self.inner.sizes.item_nbytes
        return grow(clip(self.grain, self.shape), self.shape, items)

    @property
    def has_compressed_chunks(self) -> bool:
        return has_compressed_chunks(self.inner)

    def fetch(self, regions: Sequence[Region]) -> Sequence[Stored]:
        assert has_compressed_chunks(self.inner)
        fetched = self.inner.fetch(list(map(self.inner_region, regions)))
        return [_StoredInner(self, *pair) for pair in zip(regions, fetched, strict=True)]

    @property
    def grain(self) -> Shape:
        return self.inner.grain

    @property
    def scratch_nbytes(self) -> int:
        box = self.inner_region(tuple(map(slice, (0,) * len(self.shape), self._box)))
        held = min(self.inner.nbytes, self.inner.sizes.box_nbytes(shape_of(box)))
        return self.inner.scratch_nbytes + held

    def measure_stored(self) -> int:
        return nbytes_on_disk(self.inner)


@dataclass(slots=True)
class _StoredInner(Stored):
    """The chunks that a region is made from."""

    array: MappedArray
    region: Region
    stored: Stored

    def __len__(self) -> int:
        return len(self.stored)

    def decode(self, out: Values) -> None:
        shape = shape_of(self.array.inner_region(self.region))
        self.stored.decode(values := np.empty(shape, self.array.inner.dtype))
        self.array.convert(self.region, values, out)


@dataclass(eq=False, kw_only=True)
class ItemwiseArray(MappedArray):
    """Each item follows from the one at its place. `function` has to be fit for pickling."""

    function: Callable[[Values], Values]

    @classmethod
    def of(cls, inner: Array, form: Form, function: Callable[[Values], Values]) -> Self:
        return cls(
            path=inner.path,
            shape=inner.shape,
            form=form,
            chunks=inner.chunks,
            compression=inner.compression,
            dimension_names=inner.dimension_names,
            fortran_order=inner.fortran_order,
            is_stream=inner.is_stream,
            inner=inner,
            function=function,
        )

    def convert(self, region: Region, stored: Values, out: Values) -> None:
        flat = out.reshape(-1) if out.flags.c_contiguous else np.empty(out.size, out.dtype)
        stored = stored.reshape(-1)
        for start in range(0, len(flat), _STRIP_ITEMS):
            flat[start : start + _STRIP_ITEMS] = self.function(stored[start : start + _STRIP_ITEMS])
        if not out.flags.c_contiguous:
            out[...] = flat.reshape(out.shape)


def widened(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return numbers as a type that NumPy has promoted theirs to."""
    return array if array.dtype == dtype else ItemwiseArray.of(array, form_of(dtype), np.asarray)


@dataclass(eq=False, kw_only=True)
class OneRow(DerivedArray):
    """A scalar, as an array of one item."""

    @classmethod
    def of(cls, scalar: Array) -> Self:
        return cls(path=scalar.path, shape=(1,), form=scalar.form, inner=scalar)

    def read(self, region: Region, out: Values) -> int:
        return self.inner.read((), out[0, ...]) if len(out) else 0


@dataclass(eq=False, kw_only=True)
class RunOfRows(DerivedArray):
    """Some rows of another array, which follow each other."""

    start: int

    @classmethod
    def of(cls, array: Array, rows: range) -> Self:
        shape = (len(rows), *array.shape[1:])
        return cls(
            path=array.path,
            shape=shape,
            form=array.form,
            fill_value=array.fill_value,
            inner=array,
            start=rows.start,
        )

    def read(self, region: Region, out: Values) -> int:
        rows = slice(self.start + region[0].start, self.start + region[0].stop)
        return self.inner.read((rows, *region[1:]), out)

    @property
    def grain(self) -> Shape:
        return self.inner.grain
