"""Ragged rows without a Python object for each: bytes in a heap, and where in it each row lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self, TypeGuard

import numpy as np
from numcodecs import VLenBytes

from chunkflow import kernel
from chunkflow.model.arrays import Buffer
from chunkflow.model.forms import Form, Ragged, Sparse, Values, objects
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Shape

SPAN = HEAP, START, NBYTES = range(3)
"""The last axis of an array of spans."""


def has_spans(form: Form) -> TypeGuard[Ragged]:
    """Whether its items are read as spans: they are ragged, and made of elements of one size."""
    return isinstance(form, Ragged) and not form.element.dtype.hasobject and _step(form) > 0


def _step(form: Ragged) -> int:
    if isinstance(form, Sparse):
        return form.entry_nbytes
    return form.element.dtype.itemsize * math.prod(form.shape)


@dataclass(frozen=True, slots=True)
class Items:
    """A block of ragged rows. A sparse row has two spans: of its values, and of their columns."""

    heap: Buffer
    spans: Integers

    @classmethod
    def parse(cls, serialized: Buffer, form: Ragged, shape: Shape) -> Self:
        """Take a chunk of Zarr's `vlen-bytes`, or raise a ValueError."""
        kernel.find_items(serialized, spans := np.empty((*shape, len(SPAN)), np.int64))
        if np.any(spans[..., NBYTES] % _step(form)):
            raise ValueError(f"an item is no multiple of {_step(form)} bytes")
        return cls(serialized, _in_two(spans, form) if isinstance(form, Sparse) else spans)

    @classmethod
    def of(cls, values: Values, form: Ragged) -> Self:
        return cls.parse(VLenBytes().encode(values.reshape(-1)), form, values.shape)

    @classmethod
    def joined(cls, parts: "Sequence[Items]") -> "Items":
        if len(parts) == 1:
            return parts[0]
        starts = accumulate((len(part.heap) for part in parts), initial=0)
        spans = [part.spans + np.array([0, at, 0]) for part, at in zip(parts, starts, strict=False)]
        return cls(b"".join(part.heap for part in parts), np.concatenate(spans))

    @property
    def nbytes(self) -> int:
        return len(self.heap) + self.spans.nbytes


def _in_two(spans: Integers, form: Sparse) -> Integers:
    first, second = spans.copy(), spans.copy()
    first[..., NBYTES] = spans[..., NBYTES] // form.entry_nbytes * form.element.dtype.itemsize
    second[..., START] += first[..., NBYTES]
    second[..., NBYTES] -= first[..., NBYTES]
    return np.stack([first, second], axis=-2)


def as_bytes_objects(heaps: Sequence[Any], spans: Integers) -> Values:
    flat = spans.reshape(-1, len(SPAN)).tolist()
    return objects((bytes(heaps[n][at : at + size]) for n, at, size in flat), spans.shape[:-1])


def elements_of(joined: Values, form: Ragged) -> Values:
    """View the bytes of some items as their elements."""
    dtype = form.element.dtype
    elements = joined.view(dtype.newbyteorder("<")).astype(dtype, copy=False)
    return form.element.present(elements.reshape(-1, *form.shape))


def lengths_of(sizes: Integers, form: Ragged) -> Integers:
    return sizes // _step(form)


def split(joined: Values, sizes: Integers, form: Ragged) -> Values:
    """Return an array for each item, as a view of the bytes of all."""
    elements, stops = elements_of(joined, form), np.cumsum(lengths_of(sizes, form)).tolist()
    return objects(map(elements.__getitem__, map(slice, [0, *stops], stops)), sizes.shape)
