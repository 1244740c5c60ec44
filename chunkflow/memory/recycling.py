"""Using the memory of arrays again once nothing refers to them.

Faulting in new memory costs as much as filling it.
"""

import ctypes
import math
import mmap
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkflow.base.sizes import MiB
from chunkflow.plans.regions import Shape

_SMALLEST_RECYCLED = MiB


def mapped(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Make an array whose memory goes back to the system with it.

    The allocator would keep it for the thread that asked, and each pass has new threads.
    """
    if dtype.hasobject or (nbytes := math.prod(shape) * dtype.itemsize) < _SMALLEST_RECYCLED:
        return np.empty(shape, dtype)
    memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has it, and not each one
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


class Recycler:
    """Makes arrays of one shape, and keeps the memory of up to `spare` dead ones."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any], spare: int) -> None:
        self._shape, self._dtype = shape, dtype
        self._nbytes = math.prod(shape) * dtype.itemsize
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=spare)

    def empty(self, rows: int) -> NDArray[Any]:
        if self._dtype.hasobject or self._nbytes < _SMALLEST_RECYCLED or rows != self._shape[0]:
            return mapped((rows, *self._shape[1:]), self._dtype)
        memory = self._free.pop() if self._free else mapped((self._nbytes,), np.dtype(np.uint8))
        # NumPy points every view at the first array that is not itself a view of an array. Behind
        # a memoryview that is `root`, which so outlives all slices and tensors made from it.
        root = np.frombuffer(memory.data, self._dtype)
        weakref.finalize(root, _give_back, weakref.ref(self._free), memory).atexit = False
        return root.reshape(self._shape)


def _give_back(free: "weakref.ref[deque[NDArray[np.uint8]]]", memory: NDArray[np.uint8]) -> None:
    if (spare := free()) is not None:
        spare.append(memory)


def trim_heap() -> None:
    """Give the system what the allocator has kept, where that is glibc's."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
