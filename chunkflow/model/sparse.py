"""Sparse matrices that are stored as SciPy compresses them: values, their places, and offsets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, islice
from typing import NamedTuple

import numpy as np

from chunkflow.base.errors import DamageError
from chunkflow.memory.recycling import Heaps
from chunkflow.model.arrays import (
    Array,
    Composite,
    KnowsRowSizes,
    KnowsStoredSize,
    independent,
    nbytes_on_disk,
)
from chunkflow.model.forms import Sparse, Values
from chunkflow.model.items import NBYTES, SPAN, START, Items, as_bytes_objects
from chunkflow.model.stacked import StackedArray
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import STRIP_ROWS, Region, Shape, round_up
from chunkflow.plans.row_sizes import RowSizes


class Entries(NamedTuple):
    """A run of what a matrix stores, and the lines that those belong to."""

    run: range
    first_line: int
    counts: Integers
    """How many of them each line has."""

    @property
    def lines(self) -> Integers:
        return np.arange(self.first_line, self.first_line + len(self.counts))


@dataclass(eq=False, kw_only=True)
class SparseArray(Composite, KnowsRowSizes, KnowsStoredSize):
    """It has one axis, as each item is a row. A line is what `indptr` counts: a row or a column."""

    form: Sparse
    data: Array
    indices: Array
    indptr: Array
    is_by_column: bool = False
    """Such a matrix has no rows to read. A conversion transposes it."""
    column_places: Integers | None = None
    """Where each stored column goes, if they are to have another order."""

    @property
    def inputs(self) -> Sequence[Array]:
        return [self.data, self.indices, self.indptr]

    def through_library(self) -> Array:
        data, indices, indptr = map(independent, self.inputs)
        return replace(self, data=data, indices=indices, indptr=indptr)

    def measure_stored(self) -> int:
        return sum(map(nbytes_on_disk, self.inputs))

    @cached_property
    def count(self) -> int:
        """The entries that it stores."""
        lines = self.indptr.shape[0] - 1
        return int(self.offsets(lines, lines)[0])

    def offsets(self, start: int, stop: int) -> Integers:
        """Return where some lines begin, and where the last one ends."""
        return self._sound(self.indptr.values((slice(start, stop + 1),)), start)

    def _sound(self, stored: Values, start: int) -> Integers:
        offsets = stored.astype(np.int64, copy=False)
        if (falls := offsets[1:] < offsets[:-1]).any():
            raise self._damaged(
                f"its offsets run backwards at indptr[{start + falls.argmax() + 1}]"
            )
        count = min(self.data.shape[0], self.indices.shape[0])
        if offsets[0] < 0 or (offsets[0] and not start) or offsets[-1] > count:
            raise self._damaged(f"its offsets do not run from 0 to at most its {count:,} values")
        return offsets

    def _bands(self) -> Iterator[tuple[int, Integers]]:
        lines, step = self.indptr.shape[0] - 1, round_up(STRIP_ROWS, self.indptr.grain[0])
        return ((n, self.offsets(n, min(lines, n + step))) for n in range(0, lines, step))

    def entries(self, most: int) -> Iterator[Entries]:
        """Go through all, in runs that end with the chunks of `data`."""
        step = max(1, most // self.data.grain[0]) * self.data.grain[0]
        for line, offsets in self._bands():
            start, end = int(offsets[0]), int(offsets[-1])
            while start < end:
                stop = min(end, start - start % step + step)
                first, last = np.searchsorted(offsets, [start, stop - 1], "right") - 1
                counts = np.diff(offsets[first : last + 2].clip(start, stop))
                yield Entries(range(start, stop), line + int(first), counts)
                start = stop

    def read_indices(self, runs: Sequence[range], out: Values) -> int:
        """Read the rows of some entries if it `is_by_column`, and else their columns."""
        places = None if self.is_by_column else self.column_places
        if places is None and out.dtype == self.indices.dtype:
            return self._read_sound_indices(runs, out)
        # All runs at once would take several times the memory of `out`.
        nbytes, ends = 0, accumulate(map(len, runs))
        for run, end in zip(runs, ends, strict=True):
            stored = np.empty(len(run), self.indices.dtype)
            nbytes += self._read_sound_indices([run], stored)
            out[end - len(run) : end] = stored if places is None else places[stored]
        return nbytes

    def _read_sound_indices(self, runs: Sequence[range], stored: Values) -> int:
        nbytes = self.indices.read_runs(runs, stored)
        limit = self.shape[0] if self.is_by_column else self.form.width
        # Without its sign, a negative number is larger than any other.
        most = min(limit - 1, np.iinfo(stored.dtype).max)
        if len(stored) and int(stored.view(f"u{stored.itemsize}").max()) > most:
            wrong = int(((stored < 0) | (stored > most)).argmax())
            place = next(islice(chain.from_iterable(runs), wrong, None))
            raise self._damaged(f"indices[{place}] is {stored[wrong]}, in an axis of {limit:,}")
        return nbytes

    def items(self, rows: Sequence[range], heaps: Heaps | None = None) -> tuple[Items, int]:
        """Read runs of rows, and count the bytes that this takes from storage."""
        assert not self.is_by_column
        ends = [0, *accumulate(len(own) + 1 for own in rows)]
        stored, dtypes = np.empty(ends[-1], self.indptr.dtype), self.form.part_dtypes
        self.indptr.read_runs([range(own.start, own.stop + 1) for own in rows], stored)
        offsets = list(map(self._sound, np.split(stored, ends[1:-1]), [own.start for own in rows]))
        runs = [range(own[0], own[-1]) for own in offsets]
        count, sizes = sum(map(len, runs)), [dtype.itemsize for dtype in dtypes]
        second = round_up(count * sizes[0], sizes[1])
        total = second + count * sizes[1]
        heap = heaps.empty(total) if heaps else np.empty(total, np.uint8)
        nbytes = self.data.read_runs(runs, heap[: count * sizes[0]].view(dtypes[0]))
        nbytes += self.read_indices(runs, heap[second:].view(dtypes[1]))
        counts = np.concatenate([own[1:] - own[:-1] for own in offsets])[:, None]
        spans = np.zeros((len(counts), len(sizes), len(SPAN)), np.int64)
        spans[..., START] = (counts.cumsum(axis=0) - counts) * sizes + (0, second)
        spans[..., NBYTES] = counts * sizes
        return Items(heap.data, spans), nbytes

    def read(self, region: Region, out: Values) -> int:
        items, nbytes = self.items([range(region[0].start, region[0].stop)])
        parts = as_bytes_objects([items.heap], items.spans)
        out[...] = parts[:, 0] + parts[:, 1]
        return nbytes

    def find_row_sizes(self) -> RowSizes:
        nbytes = self.form.entry_nbytes
        if self.is_by_column:
            return RowSizes.even(self.shape[0], self.count * nbytes)
        sizes = ((start, np.diff(offsets) * nbytes) for start, offsets in self._bands())
        return RowSizes.of_bands(self.shape[0], sizes)

    @cached_property
    def grain(self) -> Shape:
        """Rows do not end with chunks, so a read spans two, and decodes half as much again."""
        chunks = [a.grain[0] for a in (self.data, self.indices) if a.compression != "none"]
        rows = 2 * max(chunks, default=0) * self.shape[0] // max(1, self.data.shape[0])
        return (max(1, min(rows, self.shape[0])),)

    def _damaged(self, fault: str) -> DamageError:
        return DamageError(
            f"The sparse matrix {self.path!r} is damaged: {fault}. Write it again, or restore the "
            "file from a copy."
        )


def sparse_items(array: Array, rows: slice) -> tuple[Items, int]:
    """Read rows of one matrix, or of several that are joined, with no object for each."""
    if isinstance(array, SparseArray):
        return array.items([range(rows.start, rows.stop)])
    if not isinstance(array, StackedArray):
        assert isinstance(array.form, Sparse)
        values = np.empty(rows.stop - rows.start, object)
        nbytes = array.read((rows,), values)
        return Items.of(values, array.form), nbytes
    parts = [sparse_items(part, inside[0]) for part, inside, _ in array.parts_in((rows,))]
    return Items.joined([items for items, _ in parts]), sum(nbytes for _, nbytes in parts)
