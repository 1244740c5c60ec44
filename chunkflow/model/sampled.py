"""Arrays with a row for each sample, which is put together from rows of another array.

A reader keeps those rows in the cache, and never the samples, which may overlap or move.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from chunkflow import kernel
from chunkflow.base.sizes import MiB
from chunkflow.model.arrays import Array, DerivedArray, KnowsRowSizes
from chunkflow.model.forms import Values
from chunkflow.model.stacked import StackedArray, pieces
from chunkflow.plans.moves import Moves
from chunkflow.plans.permutation import Integers, Keys
from chunkflow.plans.regions import Region, whole
from chunkflow.plans.row_sizes import RowSizes
from chunkflow.plans.rows import by_part

_REMOTE_TILES_NBYTES = 4 * MiB


class Supplier:
    """Gives samples their material. This one reads it, and a reader's own goes by the cache."""

    nbytes = 0
    """What it has taken from storage."""

    def take(self, array: Array, rows: Integers) -> Values:
        """Return some rows, which ascend and differ."""
        values = np.empty((len(rows), *array.shape[1:]), array.dtype)
        ends = np.flatnonzero(np.diff(rows) > array.grain[0]) + 1
        for start, stop in pairwise([0, *ends.tolist(), len(rows)]):
            run = slice(int(rows[start]), int(rows[stop - 1]) + 1)
            own = np.empty((run.stop - run.start, *array.shape[1:]), array.dtype)
            self.nbytes += array.read((run, *whole(array.shape[1:])), own)
            values[start:stop] = own[rows[start:stop] - run.start]
        return values

    def paste(self, tiles: Array, moves: Moves, patches: Values) -> None:
        """Copy what some tiles have of patches."""
        for group in moves.split(tiles_at_once(tiles)):
            values = self.take(tiles, np.array(group.blocks))
            kernel.paste(patches, tiles.shape[1:], tuple(values[:, None]), group.runs)


def tiles_at_once(tiles: Array) -> int:
    """Remote tiles are requested together."""
    nbytes = _REMOTE_TILES_NBYTES * tiles.is_remote
    return max(1, min(nbytes // max(1, tiles.sizes.row_nbytes), tiles.shape[0]))


@dataclass(eq=False, kw_only=True)
class SampledArray(DerivedArray, KnowsRowSizes):
    """`draws` are random bits for each sample, or None to leave each in its place."""

    @abstractmethod
    def rows_for(self, numbers: Integers, draws: Keys | None) -> Integers:
        """Return the rows of `inner` that some samples take."""

    @abstractmethod
    def assemble(
        self, numbers: Integers, draws: Keys | None, supplier: Supplier, out: Values
    ) -> None:
        """Fill a contiguous array with some samples."""

    @abstractmethod
    def assembling_nbytes(self, count: int) -> int:
        """Return the most that this holds beside `out`."""

    @property
    @abstractmethod
    def recipe(self) -> object:
        """What tells these samples from others of the same shape, for a loader's state."""

    @property
    def has_samples(self) -> bool:
        return True

    def read(self, region: Region, out: Values) -> int:
        numbers, supplier = np.arange(region[0].start, region[0].stop), Supplier()
        is_direct = out.shape[1:] == self.shape[1:] and out.flags.c_contiguous
        samples = out if is_direct else np.empty((len(out), *self.shape[1:]), self.dtype)
        if out.size:
            self.assemble(numbers, None, supplier, samples)
        if not is_direct:
            out[...] = samples[(slice(None), *region[1:])]
        return supplier.nbytes

    def find_row_sizes(self) -> RowSizes:
        content = self.inner.sizes.item_nbytes - self.form.fixed_nbytes
        return RowSizes.even(self.shape[0], content * math.prod(self.shape))


def sampled_pieces(array: Array) -> list[SampledArray]:
    return [piece for piece in pieces(array) if isinstance(piece, SampledArray)]


def pieces_with(array: Array, numbers: Integers) -> Iterator[tuple[Array, Integers, Integers]]:
    """Yield each piece that has any of some rows, where those are among them, and its own rows."""
    if not isinstance(array, StackedArray) or not array.has_samples:
        yield array, np.arange(len(numbers)), numbers
        return
    for part, places, rows in by_part(array.starts, numbers):
        for piece, inner, own in pieces_with(array.parts[part], rows):
            yield piece, places[inner], own
