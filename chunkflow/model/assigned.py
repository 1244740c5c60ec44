"""Arrays that are no part of any file: computed by Dask, constant, or for only some rows."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np

from chunkflow.base.workers import core_count
from chunkflow.model.arrays import Array, DerivedArray
from chunkflow.model.forms import Values, form_of
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Region, Shape
from chunkflow.plans.rows import Rows, as_array, count_below


class _Lock:
    """One that is pickled as a new one."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lock, ()


@dataclass(eq=False, kw_only=True)
class ComputedArray(Array):
    """A Dask array. One that `is_kept` is computed once, as its first rows are read."""

    lazy: Any
    is_kept: bool
    _values: Values | None = None
    _turn: _Lock = field(default_factory=_Lock)

    def read(self, region: Region, out: Values) -> int:
        if self.is_kept and self._values is None:
            with self._turn.lock:
                self._values = _computed(self.lazy) if self._values is None else self._values
        out[...] = _computed(self.lazy[region]) if self._values is None else self._values[region]
        return out.nbytes

    @cached_property
    def edges(self) -> list[list[int]]:
        return [[0, *accumulate(lengths)] for lengths in self.lazy.chunks]


def _computed(lazy: Any) -> Any:
    # Dask's own pool has no threads in a forked child.
    with ThreadPoolExecutor(core_count()) as pool:
        return lazy.compute(pool=pool)


@dataclass(eq=False, kw_only=True)
class ConstantArray(Array):
    """Nothing but its fill value."""

    def read(self, region: Region, out: Values) -> int:
        out[...] = self.fill
        return 0


@dataclass(eq=False, kw_only=True)
class PartNumbers(Array):
    """For each row, the number of the part that it lies in."""

    starts: Integers

    @classmethod
    def of(cls, path: str, starts: Sequence[int]) -> Self:
        """The last start is where the last part ends."""
        form = form_of(np.dtype(np.int64))
        return cls(path=path, shape=(starts[-1],), form=form, starts=np.array(starts))

    def at(self, rows: Integers) -> Integers:
        return np.searchsorted(self.starts, rows, "right") - 1

    def read(self, region: Region, out: Values) -> int:
        out[:] = self.at(np.arange(region[0].start, region[0].stop))
        return out.nbytes


@dataclass(eq=False, kw_only=True)
class SpreadArray(DerivedArray):
    """A value for each of some ascending rows. The rows between those are blank."""

    rows: Rows

    def read(self, region: Region, out: Values) -> int:
        start, stop = count_below(self.rows, np.array([region[0].start, region[0].stop])).tolist()
        out[...] = self.fill
        if start == stop:
            return 0
        values = self.inner.values((slice(start, stop), *region[1:]))
        out[as_array(self.rows[start:stop]) - region[0].start] = values
        return values.nbytes

    @property
    def grain(self) -> Shape:
        return self.inner.grain
