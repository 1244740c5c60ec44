"""Using the memory of batches again once nothing refers to them."""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkflow.base.sizes import KiB, MiB
from chunkflow.memory.pages import LINE_NBYTES, Arena, Memory, mapped, own_pages
from chunkflow.plans.regions import Shape, round_up

Allocate = Callable[[int], Memory]

_SMALLEST_NBYTES = 64 * KiB
_SLAB_NBYTES = 64 * MiB
_MOST_SLACK = 1 / 8
# The allocator reuses small heaps of odd sizes well, but keeps large ones after they are freed.
_MOST_ALLOCATED_NBYTES = 8 * MiB


def is_worth_recycling(shape: Shape, dtype: np.dtype[Any]) -> bool:
    return not dtype.hasobject and math.prod(shape) * dtype.itemsize >= _SMALLEST_NBYTES


class _Loan(weakref.ref[NDArray[Any]]):
    """Follows an array, and has its memory."""

    __slots__ = ("memory",)
    memory: Memory


def _lent(
    memory: Memory, nbytes: int, dtype: DTypeLike, loans: dict[int, _Loan], returned: list[_Loan]
) -> NDArray[Any]:
    # NumPy points every view at the first array that is not itself a view of an array.
    # Behind a memoryview that is `root`, which so outlives all slices and tensors of it.
    root: NDArray[Any] = np.frombuffer(memory.data[:nbytes], dtype)
    # The callback is not in Python, where it could swallow the caller's Ctrl-C.
    loan = _Loan(root, returned.append)
    loan.memory = memory
    loans.pop(id(memory), None)
    loans[id(memory)] = loan
    return root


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
            root = _lent(memory, len(memory), self.dtype, self._loans, self._returned)
        return root.reshape(self.shape)[:rows]

    def _more(self) -> Memory:
        while len(self._loans) >= self.most:  # the caller means to keep the oldest
            del self._loans[next(iter(self._loans))]
        return (self.allocate or self._arena.take)(self._nbytes)


class Heaps:
    """Makes bytes of any length. It never holds more than was once in use at the same time."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._loans: dict[int, _Loan] = {}
        self._returned: list[_Loan] = []

    def empty(self, nbytes: int) -> Memory:
        if nbytes < _SMALLEST_NBYTES:
            return np.empty(nbytes, np.uint8)
        with self._lock:
            for number, loan in enumerate(self._returned):
                if 0 <= len(loan.memory) - nbytes <= nbytes * _MOST_SLACK:
                    memory = self._returned.pop(number).memory
                    break
            else:
                memory = self._more(nbytes)
            return _lent(memory, nbytes, np.uint8, self._loans, self._returned)

    def _more(self, nbytes: int) -> Memory:
        freed = 0
        while self._returned and freed < nbytes:
            freed += len(unfit := self._returned.pop(0).memory)
            self._loans.pop(id(unfit), None)
        while len(self._loans) >= self._most:  # the caller means to keep the oldest
            del self._loans[next(iter(self._loans))]
        room = nbytes + int(nbytes * _MOST_SLACK / 4)
        return own_pages(room) if room > _MOST_ALLOCATED_NBYTES else np.empty(room, np.uint8)
