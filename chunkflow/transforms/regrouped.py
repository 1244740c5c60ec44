"""The arrays of a sparse matrix whose entries have to be sorted into other rows, through files.

That is so where it is compressed by columns, or its rows are shuffled. One pass counts the entries
of each run of rows, which makes buckets of a known size. The next deals each entry to its bucket
in a file, and the last sorts each bucket where it lies.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chunkflow.base.progress import Advance
from chunkflow.base.workers import Workers, core_count
from chunkflow.model.arrays import Array, independent
from chunkflow.model.forms import Values
from chunkflow.model.raw import SCRATCH_NBYTES, as_bytes
from chunkflow.model.sparse import Entries, SparseArray
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Region, ceil_div
from chunkflow.transforms.reordered import SpilledArray
from chunkflow.transforms.scratch import ScratchArray

_ENTRY_NBYTES = 56  # with its row, its bucket, and what sorting by those takes
_LEAST_ENTRIES, _MOST_ENTRIES = 2**13, 2**22
_MOST_BINS = 2**18
# NumPy sorts numbers of 16 bits by radix, many times as fast as longer ones.
_ROW_IN_BUCKET = np.dtype(np.uint16)
_MOST_BUCKET_ROWS = 2**16


class _Tile(NamedTuple):
    """The entries that are dealt at once."""

    matrix: SparseArray
    first_row: int
    entries: Entries


class _Buckets(NamedTuple):
    """Runs of bins, each of which is a run of new rows."""

    bin_rows: int
    of_bins: Values
    first_rows: Integers
    starts: Integers
    """The entries before each, and last those of all."""


@dataclass(eq=False, kw_only=True)
class RegroupedArray(SpilledArray):
    """`data`, `indices` or `indptr`, of matrices that lie one below the other."""

    matrices: list[SparseArray]
    part: str
    moves_columns: bool
    """Whether the columns have the new order of the rows too."""
    tile_entries: int = _LEAST_ENTRIES
    _all_places: Integers | None = None
    _scratch: Array | None = None

    @property
    def inputs(self) -> Sequence[Array]:
        return self.matrices

    @property
    def sample(self) -> Array:
        stored: Array = getattr(self.matrices[0], self.part)
        return stored

    def through_library(self) -> Array:
        matrices: Any = list(map(independent, self.matrices))
        return replace(self, matrices=matrices, places=self.places and independent(self.places))

    def within(self, room: int) -> "RegroupedArray":
        spare = room // (core_count() + 1) - self._fixed_nbytes
        entries = min(spare // _ENTRY_NBYTES, _MOST_ENTRIES, sum(m.count for m in self.matrices))
        return replace(self, tile_entries=max(_LEAST_ENTRIES, entries))

    @property
    def _rows(self) -> int:
        return sum(matrix.shape[0] for matrix in self.matrices)

    @property
    def _looks_up_places(self) -> bool:
        is_scattered = self.moves_columns or any(matrix.is_by_column for matrix in self.matrices)
        return is_scattered and self.places is not None

    @property
    def _fixed_nbytes(self) -> int:
        places = 8 * self._rows * self._looks_up_places
        reading = max(matrix.scratch_nbytes for matrix in self.matrices)
        return places + reading + 3 * 8 * min(self._rows, _MOST_BINS)

    @property
    def spill_nbytes(self) -> int:
        entries = max(self.tile_entries, *(matrix.data.grain[0] for matrix in self.matrices))
        return self._fixed_nbytes + entries * _ENTRY_NBYTES

    @property
    def scratch_nbytes(self) -> int:
        return SCRATCH_NBYTES

    def read(self, region: Region, out: Values) -> int:
        assert self._scratch
        return self._scratch.read(region, out)

    def spill(self, folder: Path, workers: Workers, advance: Advance) -> None:
        if self.places and self._looks_up_places:
            self._all_places = self.places_of(slice(0, self._rows))
        if self.part == "indptr":
            self._write_offsets(folder / "values", workers, advance)
        else:
            self._write_entries(folder / "values", folder / "rows", workers, advance)
        self._all_places = None
        self._scratch = ScratchArray(
            path=self.path,
            shape=self.shape,
            form=self.form,
            tile=(max(1, *self.shape),),
            offsets={(0,): 0},
            boxes=None,
            location=folder / "values",
        )

    def _tiles(self) -> Iterator[_Tile]:
        starts = accumulate((matrix.shape[0] for matrix in self.matrices), initial=0)
        for matrix, start in zip(self.matrices, starts, strict=False):
            yield from (_Tile(matrix, start, own) for own in matrix.entries(self.tile_entries))

    def _new_rows(self, tile: _Tile) -> Integers:
        """Return that of each line, or by columns that of each entry."""
        matrix, start, entries = tile
        if matrix.is_by_column:
            rows = np.empty(len(entries.run), np.int64)
            matrix.read_indices([entries.run], rows)
            rows += start
            return rows if self._all_places is None else self._all_places[rows]
        rows = entries.lines + start
        return self.places_of(slice(int(rows[0]), int(rows[-1]) + 1)) if self.places else rows

    def _counts(self, rows: range, workers: Workers, advance: Advance) -> Integers:
        """Count the entries that each step of a range of new rows gets."""

        def count(_: None, tile: _Tile) -> Integers:
            own = self._new_rows(tile)
            is_wanted = (own >= rows.start) & (own < rows.stop)
            weights = None if tile.matrix.is_by_column else tile.entries.counts[is_wanted]
            bins = (own[is_wanted] - rows.start) // rows.step
            return np.bincount(bins, weights, len(rows)).astype(np.int64)

        total = np.zeros(len(rows), np.int64)
        for counts in workers.map(count, None, self._tiles(), per_thread=1):
            total += counts
            advance(0)  # which is where a conversion notices that it has been stopped
        return total

    def _write_offsets(self, path: Path, workers: Workers, advance: Advance) -> None:
        rows, step, before = range(self._rows), max(_MOST_BINS, self.tile_entries), 0
        with path.open("wb") as file:
            file.write(bytes(self.dtype.itemsize))
            for start in range(0, len(rows), step):
                offsets = before + np.cumsum(self._counts(rows[start:][:step], workers, advance))
                file.write(as_bytes(offsets.astype(self.dtype)))
                before = int(offsets[-1])
        advance(self.nbytes)

    def _buckets(self, workers: Workers, advance: Advance) -> _Buckets:
        bin_rows = min(ceil_div(max(1, self._rows), _MOST_BINS), _MOST_BUCKET_ROWS)
        counts = self._counts(range(0, self._rows, bin_rows), workers, advance)
        before = np.append(0, np.cumsum(counts))
        stretches = np.arange(len(counts)) // (_MOST_BUCKET_ROWS // bin_rows)
        is_first = np.diff(before[:-1] // self.tile_entries + stretches, prepend=-1) > 0
        firsts, numbers = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        numbers = numbers.astype(np.min_scalar_type(len(firsts)))
        return _Buckets(bin_rows, numbers, firsts * bin_rows, before[[*firsts, -1]])

    def _values(self, tile: _Tile) -> Values:
        matrix, _, entries = tile
        if self.part == "data":
            return matrix.data.values((slice(entries.run.start, entries.run.stop),))
        values = np.empty(len(entries.run), self.dtype)
        if matrix.is_by_column:
            places, lines = matrix.column_places, entries.lines
            values[:] = (lines if places is None else places[lines]).repeat(entries.counts)
        else:
            matrix.read_indices([entries.run], values)
        if self.moves_columns and self._all_places is not None:
            values[:] = self._all_places[values]
        return values

    def _deal(self, buckets: _Buckets, tile: _Tile) -> tuple[Integers, Values, Values]:
        """Return how many entries each bucket gets, and their values and rows by bucket."""
        rows = self._new_rows(tile)
        homes = buckets.of_bins[rows // buckets.bin_rows]
        inside = (rows - buckets.first_rows[homes]).astype(_ROW_IN_BUCKET)
        if not tile.matrix.is_by_column:
            homes, inside = homes.repeat(tile.entries.counts), inside.repeat(tile.entries.counts)
        order = np.argsort(homes, kind="stable")
        counts = np.bincount(homes, minlength=len(buckets.first_rows))
        return counts, self._values(tile)[order], inside[order]

    def _write_entries(self, values: Path, rows: Path, workers: Workers, advance: Advance) -> None:
        buckets = self._buckets(workers, advance)
        ends = buckets.starts[:-1].copy()
        with values.open("wb") as first, rows.open("wb") as second:
            # In the order of the tiles, or `data` and `indices` would not agree within a row.
            for counts, *arrays in workers.map(self._deal, buckets, self._tiles(), per_thread=1):
                filled = np.flatnonzero(counts)
                bounds = list(pairwise([0, *np.cumsum(counts[filled]).tolist()]))
                for file, array in zip((first, second), arrays, strict=True):
                    for end, (start, stop) in zip(ends[filled].tolist(), bounds, strict=True):
                        file.seek(end * array.itemsize)
                        file.write(as_bytes(array[start:stop]))
                ends += counts
                advance(arrays[0].nbytes)
        bounds = list(pairwise(buckets.starts.tolist()))
        workers.run(partial(self._sort, values, rows, advance, *own) for own in bounds)
        rows.unlink()

    def _sort(self, values: Path, rows: Path, advance: Advance, start: int, stop: int) -> None:
        own = np.fromfile(
            rows, _ROW_IN_BUCKET, stop - start, offset=start * _ROW_IN_BUCKET.itemsize
        )
        dealt = np.fromfile(values, self.dtype, stop - start, offset=start * self.dtype.itemsize)
        with values.open("r+b") as file:
            file.seek(start * self.dtype.itemsize)
            file.write(as_bytes(dealt[np.argsort(own, kind="stable")]))
        advance(0)
