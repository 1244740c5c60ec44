"""Memory in huge pages, which goes back to the system with the last array that uses it.

Faulting in small pages costs more than filling them. And the allocator would keep what is freed
for the thread that took it, where each pass has new threads.
"""

import ctypes
import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, groupby, starmap
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkflow.base.sizes import KiB, MiB
from chunkflow.plans.regions import Shape, round_up

Memory = NDArray[np.uint8]

LINE_NBYTES = 64
_SMALLEST_MAPPED, _SMALLEST_SHARED = MiB, 64 * KiB


def mapped(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.hasobject or (nbytes := math.prod(shape) * dtype.itemsize) < _SMALLEST_MAPPED:
        return np.empty(shape, dtype)
    return np.frombuffer(_mapping(nbytes), dtype).reshape(shape)


def own_pages(nbytes: int) -> Memory:
    """Return memory that shares no page with any other."""
    return np.frombuffer(_mapping(nbytes), np.uint8)


def _mapping(nbytes: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    if _has_huge_pages():
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


@cache
def _has_huge_pages() -> bool:
    with suppress(AttributeError, OSError):  # only Linux has them, and not each one
        mmap.mmap(-1, mmap.PAGESIZE, access=mmap.ACCESS_COPY).madvise(mmap.MADV_HUGEPAGE)
        return True
    return False


class Arena:
    """Cuts up large mappings, so that small arrays have huge pages too. Not safe for threads."""

    def __init__(self, slab_nbytes: int) -> None:
        self._slab_nbytes = slab_nbytes
        self._slab: mmap.mmap | None = None
        self._used = 0

    def take(self, nbytes: int) -> Memory:
        """Return memory that is freed by itself, however long its neighbours are kept."""
        room = round_up(nbytes, LINE_NBYTES)
        if self._slab is None or len(self._slab) - self._used < room:
            self._slab, self._used = _mapping(max(room, self._slab_nbytes)), 0
        start, self._used = self._used, self._used + room
        return np.asarray(_Pages(self._slab, start, start + nbytes))

    def take_many(self, sizes: list[int]) -> list[memoryview]:
        """Return memory of which neighbours, up to a MiB or so, are freed together."""
        rooms = [round_up(size, LINE_NBYTES) for size in sizes]
        if sum(rooms) < _SMALLEST_SHARED:
            return [np.empty(size, np.uint8).data for size in sizes]
        found, starts = [], [0, *accumulate(rooms)]
        for _, neighbours in groupby(range(len(sizes)), lambda n: starts[n] // MiB):
            numbers = list(neighbours)
            first, end = starts[numbers[0]], starts[numbers[-1] + 1]
            shared = self.take(end - first).data
            found += [shared[starts[n] - first :][: sizes[n]] for n in numbers]
        return found


class _Pages:
    """A part of a mapping, as the base of an array."""

    def __init__(self, mapping: mmap.mmap, start: int, stop: int) -> None:
        self.mapping, self.start, self.stop = mapping, start, stop
        # A page at either end may be a neighbour's as well.
        first, end = round_up(start, mmap.PAGESIZE), stop - stop % mmap.PAGESIZE
        self._free: Callable[[], object] = tuple
        if first < end and hasattr(mmap, "MADV_DONTNEED"):
            # The system would fill the gaps again, to make huge pages of what is left.
            advice = [(mmap.MADV_NOHUGEPAGE,)] if _has_huge_pages() else []
            calls = starmap(mapping.madvise, [*advice, (mmap.MADV_DONTNEED, first, end - first)])
            self._free = partial(tuple, calls)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        part = np.frombuffer(self.mapping, np.uint8, self.stop - self.start, self.start)
        return part.__array_interface__

    # No Python runs in it, which could swallow the caller's Ctrl-C.
    __del__ = property(attrgetter("_free"))


def trim_heap() -> None:
    """Give the system what the allocator has kept, where that is glibc's."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
