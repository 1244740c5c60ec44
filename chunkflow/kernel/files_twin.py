"""files.c in Python. It gives what that gives, and so says what that has to do."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import deflate
import numpy as np
from numpy.typing import NDArray

from chunkflow.kernel.arguments import Integers, Memory

# A loop over the bytes of an item beats NumPy's transposition up to about this size.
_NARROW_ITEM_NBYTES = 16


def read_spans(descriptor: int, spans: Integers, out: memoryview) -> int:
    """Fill `out` with spans of a file, one after another, each given by its offset and size.

    One with a negative offset leaves its part as it is. Neighbours are read in one call. Stop at a
    call that fails or falls short, and return the number of spans before it.
    """
    offsets, sizes = spans.reshape(-1, 2).T
    if np.any((sizes < 0) | (sizes > len(out))) or sizes.sum() != len(out):
        raise ValueError("the spans have another size")
    if not len(sizes) or not hasattr(os, "preadv"):
        return 0
    is_first = np.ones(len(sizes), bool)
    is_first[1:] = (offsets[:-1] < 0) | (offsets[1:] < 0) | (np.diff(offsets) != sizes[:-1])
    firsts = np.flatnonzero(is_first)
    starts = (np.cumsum(sizes) - sizes)[firsts].tolist()
    runs = zip(offsets[firsts].tolist(), starts, [*starts[1:], len(out)], strict=True)
    for first, (offset, start, stop) in zip(firsts.tolist(), runs, strict=True):
        try:
            if offset >= 0 < stop - start != os.preadv(descriptor, [out[start:stop]], offset):
                return int(first)
        except OSError:
            return int(first)
    return len(sizes)


def inflate(
    stored: tuple[Memory, ...] | Integers,
    descriptor: int,
    corners: Integers,
    shape: Integers,
    is_shuffled: bool,
    out: NDArray[Any],
    is_sound: NDArray[np.bool_],
) -> None:
    """Decode zlib chunks of one shape, and copy the part of each that lies in `out`.

    `stored` has the chunks, or their spans in the file. A corner is the place in `out` of a chunk's
    first item. `is_sound` is set to whether each could be read, and held just that many bytes.
    """
    lengths = shape.tolist()
    if not out.ndim or len(lengths) != out.ndim or corners.shape != (len(stored), out.ndim):
        raise ValueError("the chunks do not go with their corners")
    if min(lengths) <= 0 or (nbytes := math.prod(lengths) * out.itemsize) >> 60:
        raise ValueError("a chunk cannot have that shape")
    chunks = stored if isinstance(stored, tuple) else _fetched(descriptor, stored, nbytes)
    is_sound[:], boxes = False, common_boxes(corners, lengths, out.shape)
    for number, (chunk, (in_out, in_chunk)) in enumerate(zip(chunks, boxes, strict=True)):
        with suppress(deflate.DeflateError):
            if len(values := deflate.zlib_decompress(chunk, nbytes)) == nbytes:
                values = _unshuffled(values, out.itemsize) if is_shuffled else values
                out[in_out] = np.ndarray(lengths, out.dtype, values)[in_chunk]
                is_sound[number] = True


def common_boxes(
    corners: Integers, chunk: Sequence[int], shape: Sequence[int]
) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Yield what each chunk has of an array: seen from that, and from the chunk."""
    starts, stops = (np.clip(ends, 0, shape) for ends in (corners, corners + chunk))
    boxes = np.stack([starts, stops, starts - corners, stops - corners], 1).tolist()
    for start, stop, first, last in boxes:
        yield tuple(map(slice, start, stop)), tuple(map(slice, first, last))


def _fetched(descriptor: int, spans: Integers, nbytes: int) -> Iterator[bytes]:
    """No sound writer makes a chunk much larger than its values, and a damaged size may be huge."""
    for offset, size in spans.tolist():
        chunk = b""
        with suppress(OSError):
            if 0 < size <= nbytes + nbytes // 8 + 64:
                chunk = os.pread(descriptor, size, offset)
        yield chunk if len(chunk) == size else b""


def _unshuffled(values: bytes, size: int) -> NDArray[np.uint8]:
    planes = np.frombuffer(values, np.uint8).reshape(size, -1)
    if size > _NARROW_ITEM_NBYTES:
        return np.ascontiguousarray(planes.T)
    items = np.empty(planes.shape[::-1], np.uint8)
    for byte, plane in enumerate(planes):
        items[:, byte] = plane
    return items
