"""An array with its rows in another order, which is read from buckets on disk."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chunkflow.base.errors import DamageError
from chunkflow.base.progress import Advance
from chunkflow.base.workers import Workers
from chunkflow.model.arrays import (
    MEASURED_ITEMS,
    Array,
    Composite,
    KnowsRowSizes,
    allocated_boxes,
    footprint,
    independent,
    item_sizes,
)
from chunkflow.model.forms import Values
from chunkflow.plans.coverage import blocks
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    ceil_div,
    cell_region,
    clip,
    grid_shape,
    grow,
    intersection,
    overlaps,
    seen_from,
    within,
)
from chunkflow.plans.reordering import SORTING_NBYTES, ReorderPlan, box_nbytes, heap_rows
from chunkflow.plans.row_sizes import RowSizes
from chunkflow.transforms.buckets import Buckets, Heaps, Piece
from chunkflow.transforms.scratch import read_tiles, temporary_copy, tile_for

_MOST_SIZE_BINS = 2**18


@dataclass(eq=False, kw_only=True)
class SpilledArray(Composite):
    """An array that has to `spill` into files before it can be read."""

    places: Array | None
    """For each row of the source, its number here. None keeps their order."""

    @property
    @abstractmethod
    def sample(self) -> Array:
        """One with values like its own, which can be read before."""

    @property
    @abstractmethod
    def spill_nbytes(self) -> int:
        """The most that a thread holds meanwhile."""

    @abstractmethod
    def spill(self, folder: Path, workers: Workers, advance: Advance) -> None:
        """Make all passes but the last, into an empty folder."""

    def places_of(self, rows: slice) -> Integers:
        assert self.places
        places = self.places.values((rows,))
        if places.min() < 0 or places.max() >= self.places.shape[0]:
            raise self._not_an_order()
        return places

    def _not_an_order(self) -> DamageError:
        assert self.places
        return DamageError(
            f"/{self.places.path} does not name each row of /{self.path} once. Restore it, or "
            "convert the source again."
        )


@dataclass(eq=False, kw_only=True)
class ReorderedArray(SpilledArray, KnowsRowSizes):
    """It has to be `planned` first."""

    source: Array
    places: Array
    plan: ReorderPlan | None = None
    buckets: Buckets | None = None

    @classmethod
    def of(cls, source: Array, places: Array) -> "ReorderedArray":
        return cls(
            path=source.path,
            shape=source.shape,
            form=source.form,
            dimension_names=source.dimension_names,
            fill_value=source.fill_value,
            source=source,
            places=places,
        )

    def planned(self, unit: Shape, room: int, share: float = 1) -> "ReorderedArray":
        """Choose buckets of whole units. `share` is its part of all that is read side by side."""
        nbytes = box_nbytes(self.nbytes, room - self._reading_nbytes)
        tile = tile_for(self.source, nbytes)
        # A bucket has a flag for each row.
        items = int(nbytes * share) // (footprint(self).allowing_for_skew().item_nbytes + 1)
        bucket = grow(clip(unit, self.shape), self.shape, items)
        strip_rows = max(1, min(tile[0], nbytes // SORTING_NBYTES))
        heaps = heap_rows(self.shape[0], bucket[0], strip_rows, nbytes)
        plan = ReorderPlan(tile, strip_rows, bucket, heaps)
        return self._changed(plan=plan, chunks=bucket)

    @property
    def inputs(self) -> Sequence[Array]:
        return [self.source]

    @property
    def sample(self) -> Array:
        return self.source

    def through_library(self) -> Array:
        return self._changed(source=independent(self.source), places=independent(self.places))

    def _changed(self, **changes: Any) -> "ReorderedArray":
        copy = replace(self, **changes)
        copy.sizes = self.sizes  # they took a pass to find
        return copy

    @property
    def _reading_nbytes(self) -> int:
        return self.source.scratch_nbytes + self.places.scratch_nbytes

    @property
    def spill_nbytes(self) -> int:
        """A tile, and a piece of it."""
        assert self.plan
        sorting = self.plan.strip_rows * SORTING_NBYTES
        return self._reading_nbytes + 2 * self.source.sizes.box_nbytes(self.plan.tile) + sorting

    @property
    def scratch_nbytes(self) -> int:
        """A piece, as it is stored and as it is picked from, and the flags of a bucket."""
        if not self.plan:
            return self._reading_nbytes
        rows, *across = self.plan.bucket
        piece_rows = min(rows, self.plan.strip_rows)
        return 2 * self.sizes.box_nbytes((piece_rows, *across)) + piece_rows * SORTING_NBYTES + rows

    def find_row_sizes(self) -> RowSizes:
        length, source = self.shape[0], self.source
        bin_rows = ceil_div(length, _MOST_SIZE_BINS)
        bins = np.zeros(ceil_div(length, bin_rows), np.int64)
        block = grow(clip(source.grain, self.shape), self.shape, MEASURED_ITEMS)
        for region in blocks(self.shape, block, allocated_boxes(source)):
            sizes = item_sizes(source, region).sum(tuple(range(1, len(block))))
            np.add.at(bins, self.places_of(region[0]) // bin_rows, sizes)
        rows = np.append(np.arange(0, length, bin_rows), length)
        return RowSizes.of_bands(0, []).followed_by(RowSizes(rows, np.append(0, np.cumsum(bins))))

    def spill(self, folder: Path, workers: Workers, advance: Advance) -> None:
        assert self.plan
        self.buckets = Buckets(self, folder, self.plan.bucket[0])
        all_heaps = [Heaps(self, folder, rows) for rows in self.plan.heap_rows]
        first, *later = [*all_heaps, self.buckets]
        tiles = list(np.ndindex(grid_shape(self.shape, self.plan.tile)))
        spill_tile = partial(self._spill_tile, first, advance)
        read_tiles(self.source, self.plan.tile, tiles, spill_tile, workers)
        for heaps, target in zip(all_heaps, later, strict=True):
            workers.run(partial(self._deal_heap, heaps, i, target, advance) for i in heaps.filled())

    def _spill_tile(self, target: Buckets, advance: Advance, index: Index, values: Values) -> None:
        assert self.plan
        tile = cell_region(index, self.plan.tile, self.shape)
        for _, _, (strip,) in overlaps(tile[:1], (self.plan.strip_rows,)):
            places = self.places_of(*within(tile[:1], (strip,)))
            self._deal(Piece(places, tile[1:], values[strip]), target)
        advance(values.size * self.sizes.item_nbytes)

    def _deal_heap(self, heaps: Heaps, index: Index, target: Buckets, advance: Advance) -> None:
        assert self.plan
        nbytes = self.source.sizes.box_nbytes(self.plan.tile)
        for strip in heaps.strips(index, self.plan.strip_rows, nbytes):
            self._deal(strip, target)
            del strip  # before the next is put together
            advance(0)  # which is where a conversion notices that it has been stopped
        heaps.remove(index)

    def _deal(self, strip: Piece, target: Buckets) -> None:
        assert self.plan
        places, across, values = strip
        homes = places // target.rows
        homes = homes.astype(np.min_scalar_type(homes.max()))  # small numbers sort by radix
        order = np.argsort(homes, kind="stable")
        for picks in np.split(order, np.flatnonzero(np.diff(homes[order])) + 1):
            for index, _, part in overlaps(across, self.plan.bucket[1:]):
                picked = np.ascontiguousarray(values[(slice(None), *part)][picks])
                piece = Piece(places[picks], within(across, part), picked)
                target.add((int(homes[picks[0]]), *index), piece)

    def read(self, region: Region, out: Values) -> int:
        assert self.plan
        assert self.buckets
        for index, _, _ in overlaps(region, self.plan.bucket):
            rows, *across = cell_region(index, self.plan.bucket, self.shape)
            is_there, count = np.zeros(rows.stop - rows.start, bool), 0
            for piece in self.buckets.pieces(index):
                _place(piece, region, out)
                if all(a.start == b.start for a, b in zip(piece.across, across, strict=True)):
                    is_there[piece.rows - rows.start] = True
                    count += len(piece.rows)
            if count != len(is_there) or not is_there.all():
                raise self._not_an_order()
        return out.nbytes


def _spilled_among(arrays: Iterable[Array]) -> Iterator[SpilledArray]:
    for array in arrays:
        if isinstance(array, SpilledArray):
            yield array
        elif isinstance(array, Composite):
            yield from _spilled_among(array.inputs)


def spill_nbytes(arrays: Iterable[Array]) -> int:
    return max((array.spill_nbytes for array in _spilled_among(arrays)), default=0)


@contextmanager
def readable(
    arrays: Iterable[Array], workers: Workers, parent: Path | None = None
) -> Iterator[None]:
    """Spill those that are reordered into temporary folders, for as long as the block lasts."""
    with ExitStack() as folders:
        for array in _spilled_among(arrays):
            spill = partial(array.spill, workers=workers, advance=lambda _: None)
            folders.enter_context(temporary_copy(array.path, spill, parent))
        yield


def _place(piece: Piece, region: Region, out: Values) -> None:
    rows, across = region[0], region[1:]
    if (common := intersection(piece.across, across)) is None:
        return
    is_wanted = (piece.rows >= rows.start) & (piece.rows < rows.stop)
    picks: Any = slice(None) if is_wanted.all() else is_wanted
    target: Any = (piece.rows[picks] - rows.start, *seen_from(across, common))
    out[target] = piece.values[(picks, *seen_from(piece.across, common))]
