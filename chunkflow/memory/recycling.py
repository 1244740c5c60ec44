"""Using the memory of arrays again once nothing refers to them.

The allocator hands large freed blocks back to the system, and faulting them in again costs as
much as filling them.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkflow.plans.regions import Shape
from chunkflow.sizes import MiB

_SMALLEST_RECYCLED = MiB


class Recycler:
    """Makes arrays of one shape, and keeps the memory of up to `spare` dead ones."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any], spare: int) -> None:
        self._shape, self._dtype = shape, dtype
        self._nbytes = math.prod(shape) * dtype.itemsize
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=spare)

    def empty(self) -> NDArray[Any]:
        if self._dtype.hasobject or self._nbytes < _SMALLEST_RECYCLED:
            return np.empty(self._shape, self._dtype)
        memory = self._free.pop() if self._free else np.empty(self._nbytes, np.uint8)
        # NumPy points every view at the first array that is not itself a view of an array. Behind
        # a memoryview that is `root`, which so outlives all slices and tensors made from it.
        root = np.frombuffer(memory.data, self._dtype)
        weakref.finalize(root, _give_back, weakref.ref(self._free), memory).atexit = False
        return root.reshape(self._shape)


def _give_back(free: "weakref.ref[deque[NDArray[np.uint8]]]", memory: NDArray[np.uint8]) -> None:
    if (spare := free()) is not None:
        spare.append(memory)
