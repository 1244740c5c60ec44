"""Memory in huge pages, which goes back to the system with the last array that uses it.

Faulting in small pages costs more than filling them. And the allocator would keep what is freed
for the thread that took it, where each pass has new threads.
"""

import ctypes
import math
import mmap
from contextlib import suppress
from itertools import accumulate, groupby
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


def _mapping(nbytes: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has it, and not each one
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


class Arena:
    """Cuts up large mappings, so that small arrays have huge pages too. Not safe for threads."""

    def __init__(self, slab_nbytes: int) -> None:
        self._slab_nbytes = slab_nbytes
        self._rest: _Pages | None = None

    def take(self, nbytes: int) -> Memory:
        """Return memory that is freed by itself, however long its neighbours are kept."""
        room = round_up(nbytes, LINE_NBYTES)
        if not self._rest or self._rest.stop - self._rest.start < room:
            size = max(room, self._slab_nbytes)
            self._rest = _Pages(_mapping(size), 0, size)
        start, self._rest.start = self._rest.start, self._rest.start + room
        return np.asarray(_Pages(self._rest.mapping, start, start + nbytes))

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

    @property
    def __array_interface__(self) -> dict[str, Any]:
        part = np.frombuffer(self.mapping, np.uint8, self.stop - self.start, self.start)
        return part.__array_interface__

    def __del__(self) -> None:
        # A page at either end may be a neighbour's as well. At exit, the modules may be gone.
        try:
            start, stop = -(-self.start // mmap.PAGESIZE), self.stop // mmap.PAGESIZE
            if start < stop:
                pages = start * mmap.PAGESIZE, (stop - start) * mmap.PAGESIZE
                self.mapping.madvise(mmap.MADV_DONTNEED, *pages)
        except (AttributeError, OSError):
            pass


def trim_heap() -> None:
    """Give the system what the allocator has kept, where that is glibc's."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
