"""The chunks of a dataset: the runs of rows that are scheduled and shuffled as one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chunkflow.base.sizes import MiB
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import ceil_div
from chunkflow.plans.rows import Rows, block_bounds, in_stored_order, spelled_out

CHUNK_NBYTES = MiB
"""The size of a chunk over all columns: large enough to read fast, small enough to mix well."""

WINDOW_CHUNKS = 256
"""The default shuffle window. On sorted data it gives 99% of a full shuffle's label entropy."""

_TOLERATED_REREADING = 1.25
_MANY_CHUNKS = 1024


class ColumnGrain(NamedTuple):
    """What choosing the length of a dataset's chunks needs to know of a column."""

    row_nbytes: int
    rows: int | None
    """The rows that are decoded together, or None where any rows can be read alone."""


def choose_chunk_rows(length: int, columns: Sequence[ColumnGrain]) -> int:
    """Choose one chunk length for columns that may each be stored with their own."""
    row_nbytes = max(1, sum(column.row_nbytes for column in columns))
    ideal = max(1, CHUNK_NBYTES // row_nbytes)

    def bytes_decoded(rows: int) -> int:
        return sum(c.row_nbytes * max(rows, min(c.rows or 1, length)) for c in columns)

    # A column that can be cut anywhere is cut so that one window holds all of a small dataset.
    free_choice = min(ideal, ceil_div(length, WINDOW_CHUNKS))
    candidates = {max(1, min(column.rows or free_choice, length)) for column in columns}
    rows = min(c for c in candidates if bytes_decoded(c) <= _TOLERATED_REREADING * c * row_nbytes)
    # Very many small chunks are scheduled in runs.
    return rows * max(1, min(ideal, length // _MANY_CHUNKS) // rows)


class Chunks(ABC):
    """Rows in numbered chunks. A chunk's rows are worked out only when they are asked for."""

    @property
    @abstractmethod
    def row_count(self) -> int: ...

    @property
    @abstractmethod
    def most_rows(self) -> int:
        """No chunk has more."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sizes(self, chunks: Integers) -> Integers: ...

    @abstractmethod
    def pieces(self, chunks: Integers) -> list[Rows]:
        """Return the rows of each of some chunks."""

    def maybe_short(self) -> Integers:
        """Return chunks, among which are all that have fewer than `most_rows` rows."""
        return np.arange(len(self))


@dataclass(frozen=True, eq=False)
class Chunking(Chunks):
    """A selection of rows, cut into chunks."""

    rows: Rows
    stride: int
    """The length of a chunk, with the rows that the step of a range leaves out."""
    _bounds: Integers | None = None
    _skipped: int = 0
    """The rows of the first stored chunk that lie before the selection."""

    @classmethod
    def along_storage(cls, rows: Rows, chunk_rows: int) -> "Chunking":
        """Sort the rows and cut them where stored chunks end, so that each is read once."""
        if not isinstance(rows, range):
            ascending = in_stored_order(rows)
            return cls(ascending, chunk_rows, block_bounds(ascending, chunk_rows))
        if rows.step > chunk_rows or not rows:
            return cls(rows, rows.step)
        return cls(rows, chunk_rows, None, rows.start % chunk_rows)

    @property
    def row_count(self) -> int:
        return len(self.rows)

    @property
    def most_rows(self) -> int:
        return ceil_div(self.stride, self._step)

    @property
    def longest(self) -> int:
        """The rows of the fullest chunk. `most_rows`, on which orders depend, may be far more."""
        return self.most_rows if self._bounds is None else int(np.diff(self._bounds).max())

    @property
    def _step(self) -> int:
        return self.rows.step if isinstance(self.rows, range) else 1

    def __len__(self) -> int:
        if self._bounds is not None:
            return len(self._bounds) - 1
        return (self._skipped + (len(self.rows) - 1) * self._step) // self.stride + 1

    def starts(self, chunks: Integers) -> Integers:
        """Return the position in `rows` at which each chunk starts; past the last, their count."""
        if self._bounds is not None:
            return self._bounds[chunks]
        starts = -((self._skipped - chunks * self.stride) // self._step)
        return np.minimum(np.maximum(starts, 0), len(self.rows))

    def sizes(self, chunks: Integers) -> Integers:
        return self.starts(chunks + 1) - self.starts(chunks)

    def pieces(self, chunks: Integers) -> list[Rows]:
        bounds = zip(self.starts(chunks).tolist(), self.starts(chunks + 1).tolist(), strict=True)
        return [spelled_out(self.rows[start:stop]) for start, stop in bounds]

    def maybe_short(self) -> Integers:
        is_even = self._bounds is None and self.stride % self._step == 0
        return np.unique([0, len(self) - 1]) if is_even and len(self) else super().maybe_short()
