"""Rows that follow from a rule, so that a billion of them need no array of their numbers.

Each stands in for that array, and has to give the same chunks, orders and fingerprints.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import ceil_div, strips

_LINE_ROWS = 1024
_LINE_NBYTES = _LINE_ROWS // 8
_LINES_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class Selection(ABC):
    """Some positions of `among`, each once. Its rows either ascend or descend."""

    among: "range | Selection"

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _positions(self, places: Integers) -> Integers:
        """Return the position in `among` of each of some of its own rows."""

    @abstractmethod
    def _count_before(self, positions: Integers) -> Integers:
        """Count its rows that lie before each of some positions in `among`."""

    @property
    def ascends(self) -> bool:
        return isinstance(self.among, range) or self.among.ascends

    @property
    def depth(self) -> int:
        """How many selections a row is looked up through."""
        return 1 if isinstance(self.among, range) else 1 + self.among.depth

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return 0 if isinstance(self.among, range) else self.among.nbytes

    @overload
    def __getitem__(self, key: int) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> "Selection": ...
    @overload
    def __getitem__(self, key: Integers) -> Integers: ...
    def __getitem__(self, key: int | slice | Integers) -> "int | Selection | Integers":
        if isinstance(key, slice):
            return self._sliced(key)
        if isinstance(key, np.ndarray):
            return rows_at(self.among, self._positions(key))
        return int(self[np.array([range(len(self))[key]])][0])

    def _sliced(self, key: slice) -> "Selection":
        return SteppedRows(self, range(len(self))[key])

    def __array__(self, dtype: object = None, copy: object = None) -> Integers:
        numbers = np.empty(len(self), np.int64)
        for strip in strips(len(self)):
            numbers[strip] = self[np.arange(strip.start, strip.stop)]
        return numbers

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A few rows of a large split travel as their numbers, without the whole split."""
        if 8 * len(self) < self.nbytes:
            return np.asarray, (np.asarray(self),)
        return super().__reduce_ex__(protocol)

    def count_below(self, rows: Integers) -> Integers:
        """Count its rows that are smaller than each of some rows."""
        if isinstance(self.among, range):
            return self._count_before(_count_below(self.among, rows))
        below = self.among.count_below(rows)
        if self.among.ascends:
            return self._count_before(below)
        return len(self) - self._count_before(len(self.among) - below)


def rows_at(rows: range | Selection | Integers, positions: Integers) -> Integers:
    return positions * rows.step + rows.start if isinstance(rows, range) else rows[positions]


def _count_below(ascending: range, numbers: Integers) -> Integers:
    return np.clip(-((ascending.start - numbers) // ascending.step), 0, len(ascending))


@dataclass(frozen=True, eq=False)
class SteppedRows(Selection):
    """A slice, with any step."""

    positions: range

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def ascends(self) -> bool:
        return super().ascends == (self.positions.step > 0)

    def _sliced(self, key: slice) -> Selection:
        return SteppedRows(self.among, self.positions[key])

    def _positions(self, places: Integers) -> Integers:
        return rows_at(self.positions, places)

    def _count_before(self, positions: Integers) -> Integers:
        return _count_below(self.positions[:: 1 if self.positions.step > 0 else -1], positions)


@dataclass(frozen=True, eq=False)
class RowRuns(Selection):
    """Runs of positions `step` apart. Each has some, and ends before the next begins."""

    firsts: Integers
    counts: Integers
    step: int = 1

    @cached_property
    def _totals(self) -> Integers:
        """The rows before each run, and last those of all."""
        return np.append(0, np.cumsum(self.counts))

    def __len__(self) -> int:
        return int(self._totals[-1])

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.firsts.nbytes + self.counts.nbytes

    def _positions(self, places: Integers) -> Integers:
        runs = np.searchsorted(self._totals, places, "right") - 1
        return self.firsts[runs] + (places - self._totals[runs]) * self.step

    def _count_before(self, positions: Integers) -> Integers:
        runs = np.maximum(np.searchsorted(self.firsts, positions, "right") - 1, 0)
        reached = -((self.firsts[runs] - positions) // self.step)
        in_run: Integers = np.clip(reached, 0, self.counts[runs])
        return self._totals[runs] + in_run


@dataclass(frozen=True, eq=False)
class ChainedRows(Selection):
    """Ascending rows of several tables, which lie end to end in `among`."""

    parts: Sequence[range | Selection]
    starts: Sequence[int]
    """Those of their tables."""

    @cached_property
    def _totals(self) -> Integers:
        return np.cumsum([0, *map(len, self.parts)])

    def __len__(self) -> int:
        return int(self._totals[-1])

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(getattr(part, "nbytes", 0) for part in self.parts)

    def _positions(self, places: Integers) -> Integers:
        found, numbers = np.empty_like(places), np.searchsorted(self._totals, places, "right") - 1
        for number in np.unique(numbers).tolist():
            own = places[is_own := numbers == number] - self._totals[number]
            found[is_own] = rows_at(self.parts[number], own) + self.starts[number]
        return found

    def _count_before(self, positions: Integers) -> Integers:
        numbers = np.maximum(np.searchsorted(self.starts, positions, "right") - 1, 0)
        counts: Integers = self._totals[numbers]
        for number in np.unique(numbers).tolist():
            own, part = positions[is_own := numbers == number], self.parts[number]
            whole = SteppedRows(part, range(len(part)))
            counts[is_own] += whole.count_below(own - self.starts[number])
        return counts


@dataclass(frozen=True, eq=False)
class SplitPart(Selection):
    """The positions that have one number. All parts share the bits of those numbers."""

    bits: NDArray[np.uint8]
    """For each binary digit, that of every position: packed, in lines of 1,024."""
    number: int

    @classmethod
    def each_of(
        cls, among: range | Selection, numbers: Iterable[NDArray[Any]], count: int
    ) -> list["SplitPart"]:
        """Return `count` parts, given the numbers of the positions in each of the `strips`."""
        digits, lines = max(1, (count - 1).bit_length()), ceil_div(len(among), _LINE_ROWS)
        bits = np.zeros((digits, lines * _LINE_NBYTES), np.uint8)
        for strip, own in zip(strips(len(among)), numbers, strict=True):
            for digit in range(digits):
                packed = np.packbits((own >> digit & 1).astype(bool))
                bits[digit, strip.start // 8 :][: len(packed)] = packed
        shared = bits.reshape(digits, lines, _LINE_NBYTES)
        return [cls(among, shared, number) for number in range(count)]

    def _marks(self, lines: slice | Integers) -> NDArray[np.uint8]:
        """Return some lines, with a set bit for each position that is this part's."""
        digits = (bits[lines] for bits in self.bits)
        agreeing = [bits if self.number >> n & 1 else ~bits for n, bits in enumerate(digits)]
        return np.asarray(np.bitwise_and.reduce(agreeing))

    @cached_property
    def _totals(self) -> Integers:
        """The rows before each line, and last those of all."""
        totals = np.zeros(self.bits.shape[1] + 1, np.int64)
        for first in range(0, self.bits.shape[1], _LINES_AT_ONCE):
            lines = slice(first, first + _LINES_AT_ONCE)
            totals[1:][lines] = np.bitwise_count(self._marks(lines).view(np.uint64)).sum(axis=1)
        if self.number == 0:  # which the last line is padded with
            totals[-1] -= -len(self.among) % _LINE_ROWS
        return np.cumsum(totals, out=totals)

    def __len__(self) -> int:
        return int(self._totals[-1])

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.bits.nbytes

    def _positions(self, places: Integers) -> Integers:
        if len(places) and np.all(np.diff(places) == 1):  # as a loader asks, so keep it quick
            first, last = np.searchsorted(self._totals, places[[0, -1]], "right") - 1
            if last - first < _LINES_AT_ONCE:
                found = self._found_in(slice(first, last + 1))[places[0] - self._totals[first] :]
                return found[: len(places)] + int(first) * _LINE_ROWS
        positions, order = np.empty_like(places), np.argsort(places, kind="stable")
        positions[order] = self._ascending_positions(places[order])
        return positions

    def _found_in(self, lines: slice | Integers) -> Integers:
        """Return its positions in some lines, as if those were all."""
        return np.flatnonzero(np.unpackbits(self._marks(lines)).view(bool))

    def _ascending_positions(self, places: Integers) -> Integers:
        positions, done, totals = np.empty_like(places), 0, self._totals
        lines = np.searchsorted(totals, places, "right") - 1
        firsts = np.flatnonzero(np.diff(lines, prepend=-1))
        counts = np.diff(firsts, append=len(places))
        for start in range(0, len(firsts), _LINES_AT_ONCE):
            group = slice(start, start + _LINES_AT_ONCE)
            own, asked = lines[firsts[group]], counts[group]
            found = self._found_in(own)
            # Line `own[n]` is the nth of those unpacked, and its rows end at `ends[n]` in `found`.
            ends, wanted = np.cumsum(totals[own + 1] - totals[own]), slice(done, done + asked.sum())
            positions[wanted] = found[places[wanted] + (ends - totals[own + 1]).repeat(asked)]
            positions[wanted] += ((own - np.arange(len(own))) * _LINE_ROWS).repeat(asked)
            done = wanted.stop
        return positions

    def _count_before(self, positions: Integers) -> Integers:
        lines = np.minimum(positions // _LINE_ROWS, self.bits.shape[1] - 1)
        counts: Integers = self._totals[lines]
        rests = positions - lines * _LINE_ROWS
        for start in range(0, len(lines), _LINES_AT_ONCE):
            group = slice(start, start + _LINES_AT_ONCE)
            before = np.packbits(np.arange(_LINE_ROWS) < rests[group, None], axis=1)
            counts[group] += np.bitwise_count(self._marks(lines[group]) & before).sum(1, np.int64)
        return counts
