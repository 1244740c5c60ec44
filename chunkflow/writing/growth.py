"""The memory that a column takes as it is written, when its rows outgrow the first ones."""

from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np

from chunkflow.model.arrays import Array
from chunkflow.plans.chunking import CHUNK_NBYTES
from chunkflow.plans.layout import SHARD_NBYTES, Layout
from chunkflow.plans.permutation import Integers
from chunkflow.plans.row_sizes import RowSizes

_TOLERATED_BAND_NBYTES = 16 * CHUNK_NBYTES
# Cutting a column again is not worth more chunks than this, unless the budget demands it.
_FEW_CHUNKS = 2**14
_BANDS_PER_BUDGET = 16


class RunSizes(NamedTuple):
    """The bytes of a column's bands, or of its rows of shards."""

    rows: int
    last_nbytes: int
    """What the one that is not yet full has."""
    most_nbytes: int

    @classmethod
    def of(cls, rows: int, array: Array, sample: Array) -> Self:
        length = array.shape[0]
        return cls(
            rows,
            array.sizes.rows_nbytes(length - length % rows, length),
            rows * sample.sizes.row_nbytes,
        )

    def after(self, length: int, sizes: Integers) -> "RunSizes":
        """Add rows of some sizes to a column of a length."""
        totals = np.append(0, self.last_nbytes + np.cumsum(sizes))
        ends = np.arange(self.rows - length % self.rows, len(sizes) + 1, self.rows)
        parts = np.diff([0, *totals[ends], totals[-1]])
        return RunSizes(self.rows, int(parts[-1]), max(self.most_nbytes, int(parts.max())))


class ColumnMemory(NamedTuple):
    """What one column holds."""

    band: RunSizes
    shard: RunSizes

    @classmethod
    def of(cls, layout: Layout, array: Array, sample: Array) -> Self:
        """`array` has the rows so far, and later ones are expected to be like the sample's."""
        return cls(*(RunSizes.of(box[0], array, sample) for box in layout))

    def after(self, length: int, sizes: Integers) -> "ColumnMemory":
        return ColumnMemory(*(run.after(length, sizes) for run in self))


def least_nbytes(loads: Collection[ColumnMemory], *, uploads: bool) -> int:
    """Each column holds a band, and one more is encoded. A remote one holds its last shards too."""
    kinds = [[load.band for load in loads], [load.shard for load in loads]][: 1 + uploads]
    sizes = [[run.most_nbytes for run in runs] for runs in kinds]
    return sum(sum(each) + 2 * max(each) for each in sizes)


def has_swollen(before: ColumnMemory, after: ColumnMemory) -> bool:
    return after.band.most_nbytes > max(before.band.most_nbytes, _TOLERATED_BAND_NBYTES)


def finer_layout(layout: Layout, length: int, latest: Integers, budget: int | None) -> Layout:
    """Return one that suits the sizes of the latest rows, or the same if none is worth it.

    `budget` is given where the present layout does not fit that.
    """
    sizes = RowSizes(np.arange(len(latest) + 1), np.append(0, np.cumsum(latest)))

    def rows_within(nbytes: int) -> int:
        rows, most = layout.chunks[0], max(nbytes, sizes.most(1) * 3 // 2)
        while rows > 1 and sizes.most(rows) > most:
            rows //= 2
        return rows

    rows = rows_within(min(2 * CHUNK_NBYTES, (budget or SHARD_NBYTES) // _BANDS_PER_BUDGET))
    if length > _FEW_CHUNKS * rows:
        rows = rows_within(budget // _BANDS_PER_BUDGET) if budget else layout.chunks[0]
    if rows == layout.chunks[0] and not budget:
        return layout
    chunk_nbytes = sizes.most(rows) * rows // min(rows, len(latest))
    count = max(1, min(SHARD_NBYTES // max(1, chunk_nbytes), layout.shards[0] // rows))
    return Layout((rows, *layout.chunks[1:]), (rows * count, *layout.shards[1:]))
