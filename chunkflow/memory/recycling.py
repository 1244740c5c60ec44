"""Using the memory of batches again once nothing refers to them."""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkflow.base.sizes import KiB, MiB
from chunkflow.memory.pages import LINE_NBYTES, Arena, Memory, mapped
from chunkflow.plans.regions import Shape, round_up

Allocate = Callable[[int], Memory]

_SMALLEST_NBYTES = 64 * KiB
_SLAB_NBYTES = 64 * MiB


def is_worth_recycling(shape: Shape, dtype: np.dtype[Any]) -> bool:
    return not dtype.hasobject and math.prod(shape) * dtype.itemsize >= _SMALLEST_NBYTES


class _Loan(weakref.ref[NDArray[Any]]):
    """Follows an array, and has its memory."""

    __slots__ = ("memory",)
    memory: Memory


class Recycler:
    """Makes arrays of one shape. Of the `most` that it made last, it takes the memory back."""

    def __init__(
        self, shape: Shape, dtype: np.dtype[Any], most: int, allocate: Allocate | None = None
    ) -> None:
        self.shape, self.dtype, self.most, self.allocate = shape, dtype, most, allocate
        self._nbytes = math.prod(shape) * dtype.itemsize
        room = round_up(max(1, self._nbytes), LINE_NBYTES)
        self._arena = Arena(room * min(most, _SLAB_NBYTES // room))
        self._lock = threading.Lock()
        self._loans: dict[int, _Loan] = {}
        self._returned: list[_Loan] = []

    @property
    def nbytes(self) -> int:
        """The most that it holds, until it makes more."""
        return len(self._loans) * self._nbytes

    def empty(self, rows: int) -> NDArray[Any]:
        if 2 * rows <= self.shape[0]:
            return mapped((rows, *self.shape[1:]), self.dtype)
        with self._lock:
            memory = self._returned.pop().memory if self._returned else self._more()
            # NumPy points every view at the first array that is not itself a view of an array.
            # Behind a memoryview that is `root`, which so outlives all slices and tensors of it.
            root = np.frombuffer(memory.data, self.dtype)
            # The callback is not in Python, where it could swallow the caller's Ctrl-C.
            loan = _Loan(root, self._returned.append)
            loan.memory = memory
            self._loans.pop(id(memory), None)
            self._loans[id(memory)] = loan
        return root.reshape(self.shape)[:rows]

    def _more(self) -> Memory:
        while len(self._loans) >= self.most:  # the caller means to keep the oldest
            del self._loans[next(iter(self._loans))]
        return (self.allocate or self._arena.take)(self._nbytes)
