"""The memory that arrays take, and how strings or ragged items spread it over their rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from chunkflow.base.sizes import KiB
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Shape, ceil_div

_LEAST_STEP_NBYTES = 64 * KiB
_MOST_STEPS = 512
_OUTLIERS = 8
_MOST_RUNS = 2**16


@dataclass(frozen=True, eq=False)
class RowSizes:
    """The bytes before each of a few rows. The rows between two marks count as equal."""

    rows: Integers
    """From 0 to the array's length."""
    totals: Integers

    @classmethod
    def of_bands(cls, length: int, bands: Iterable[tuple[int, Integers]]) -> Self:
        """Summarise ascending runs of rows, each given as its first row and its rows' sizes."""
        sizes = cls(np.zeros(1, np.int64), np.zeros(1, np.int64))
        for start, band in bands:
            marks = cls(np.arange(len(band) + 1), np.append(0, np.cumsum(band)))
            sizes = sizes.lengthened(start).followed_by(marks)
        return sizes.lengthened(length)

    @classmethod
    def even(cls, length: int, total: int) -> Self:
        return cls(np.array([0, length]), np.array([0, total]))

    @property
    def total(self) -> int:
        return int(self.totals[-1])

    def lengthened(self, length: int) -> Self:
        """Add empty rows up to a length."""
        if length == self.rows[-1]:
            return self
        return type(self)(np.append(self.rows, length), np.append(self.totals, self.total))

    def followed_by(self, other: "RowSizes") -> Self:
        rows = np.append(self.rows, other.rows[1:] + self.rows[-1])
        totals = np.append(self.totals, other.totals[1:] + self.total)
        # A power of two, so that the marks kept so far include those that a larger step needs.
        step = max(_LEAST_STEP_NBYTES, 1 << (int(totals[-1]) // _MOST_STEPS).bit_length())
        is_kept = np.diff(totals // step) > 0
        single_rows = np.diff(totals) * (np.diff(rows) == 1)
        largest = np.argsort(single_rows, kind="stable")[-_OUTLIERS:]
        is_kept[largest] |= single_rows[largest] >= _LEAST_STEP_NBYTES
        marks = np.append(is_kept, True) | np.append(True, is_kept)
        return type(self)(rows[marks], totals[marks])

    def between(self, start: int, stop: int) -> int:
        return round(float(self._before(stop) - self._before(start)))

    def most(self, count: int) -> int:
        """Return the largest size of any run of `count` rows."""
        starts = np.append(self.rows, self.rows - count)
        return int(np.ceil((self._before(starts + count) - self._before(starts)).max()))

    def typical_and_excess(self, count: int) -> tuple[int, int]:
        """Bound any n chunks of `count` rows by n times the first number, plus the second.

        One huge string then costs its size once, and not once for each chunk of a window.
        """
        length = int(self.rows[-1])
        chunks_per_run = max(1, ceil_div(length, count * _MOST_RUNS))
        run = count * chunks_per_run
        sizes = np.sort(np.diff(self._before(np.arange(0, length + run + 1, run))))
        typical = sizes[max(0, len(sizes) - _OUTLIERS - 1)]
        return int(np.ceil(typical / chunks_per_run)), int((sizes - typical).clip(0).sum())

    def _before(self, rows: int | Integers) -> NDArray[Any]:
        return np.asarray(np.interp(rows, self.rows, self.totals))


@dataclass(frozen=True, eq=False)
class ArraySizes:
    """The memory that an array's values take, in all and in parts."""

    shape: Shape
    fixed_nbytes: int
    """What each item takes beside its content."""
    by_row: RowSizes | None
    """The size of the content, if items vary."""

    @cached_property
    def nbytes(self) -> int:
        content = self.by_row.total if self.by_row else 0
        return self.fixed_nbytes * math.prod(self.shape) + content

    @cached_property
    def item_nbytes(self) -> int:
        """The memory that one item takes, on average."""
        return max(self.fixed_nbytes, ceil_div(self.nbytes, max(1, math.prod(self.shape))))

    @property
    def row_nbytes(self) -> int:
        return self.item_nbytes * math.prod(self.shape[1:])

    def rows_nbytes(self, start: int, stop: int) -> int:
        content = self.by_row.between(start, stop) if self.by_row else 0
        return self.fixed_nbytes * (stop - start) * math.prod(self.shape[1:]) + content

    def box_nbytes(self, box: Shape) -> int:
        """Return the most that a box of this shape takes, wherever it lies."""
        content = self.by_row.most(box[0] if box else 1) if self.by_row else 0
        share = min(1, math.prod(box[1:]) / max(1, math.prod(self.shape[1:])))
        return self.fixed_nbytes * math.prod(box) + math.ceil(content * share)

    def chunks_nbytes(self, rows: int) -> tuple[int, int]:
        """Bound the size of any n chunks of some rows by n times one number, plus another."""
        typical, excess = self.by_row.typical_and_excess(rows) if self.by_row else (0, 0)
        return self.fixed_nbytes * rows * math.prod(self.shape[1:]) + typical, excess
