"""Reading regions of arrays that lie uncompressed in a file."""

import math
from typing import Any

import numpy as np

from chunkflow.base.sizes import KiB
from chunkflow.io.files import ByteRange, ByteSource, SourceFile
from chunkflow.model.forms import Values
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Region, Shape, ceil_div, flat_index

SCRATCH_NBYTES = 256 * KiB
# Reading through a gap of this size costs about as much as another call.
_CHEAP_GAP_NBYTES = 16 * KiB
# Their spans, and what goes into making those, fit the scratch memory.
SPANS_AT_ONCE = 2**10


def as_bytes(values: Values) -> memoryview:
    """View a contiguous array of any fixed-size type as its bytes."""
    return values.reshape(-1).view(np.uint8).data


def raw_grain(block: Shape, itemsize: int) -> Shape:
    """Return the part of an uncompressed block that is worth a call: some of its rows."""
    row_nbytes = itemsize * math.prod(block[1:])
    return (min(block[0], ceil_div(_CHEAP_GAP_NBYTES, row_nbytes)), *block[1:])


def extent(offset: int, shape: Shape, dtype: np.dtype[Any], region: Region) -> ByteRange:
    """Return the part of a file in which `read_raw` would read."""
    first = flat_index(tuple(axis.start for axis in region), shape)
    last = flat_index(tuple(axis.stop - 1 for axis in region), shape)
    return offset + first * dtype.itemsize, (last + 1 - first) * dtype.itemsize


def read_raw(
    file: ByteSource, offset: int, shape: Shape, dtype: np.dtype[Any], region: Region, out: Values
) -> int:
    """Read a region of the C-order array at `offset`, and return the bytes read."""
    if not out.size:
        return 0
    strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    start = offset + sum(axis.start * stride for axis, stride in zip(region, strides, strict=True))
    return _read_strided(file, start, strides, dtype, out)


def read_spans(file: SourceFile, spans: Integers, dtype: np.dtype[Any], out: Values) -> None:
    """Fill a contiguous array from a local file, which may have the other byte order."""
    file.read_spans(spans, as_bytes(out))
    if is_swapped(dtype, out):
        out.byteswap(inplace=True)


def is_swapped(stored: np.dtype[Any], out: Values) -> bool:
    """Whether stored bytes that are copied into an array have the other byte order."""
    if stored != out.dtype and stored.newbyteorder() != out.dtype:
        raise TypeError(f"items of {stored} cannot be read into an array of {out.dtype}")
    return stored != out.dtype


def _read_strided(
    file: ByteSource, start: int, strides: Shape, dtype: np.dtype[Any], out: Values
) -> int:
    span = dtype.itemsize + sum((n - 1) * step for n, step in zip(out.shape, strides, strict=True))
    if span == out.nbytes and out.flags.c_contiguous and out.dtype == dtype:
        file.read_into(start, as_bytes(out))
        return span
    axis = next((axis for axis, length in enumerate(out.shape) if length > 1), None)
    if axis is None or span <= min(
        SCRATCH_NBYTES, out.nbytes + out.shape[axis] * _CHEAP_GAP_NBYTES
    ):
        buffer = np.empty(span, np.uint8)
        file.read_into(start, buffer.data)
        out[...] = np.ndarray(out.shape, dtype, buffer, strides=strides)
        return span
    half = out.shape[axis] // 2
    before = (slice(None),) * axis
    first = _read_strided(file, start, strides, dtype, out[(*before, slice(half))])
    start += half * strides[axis]
    return first + _read_strided(file, start, strides, dtype, out[(*before, slice(half, None))])
