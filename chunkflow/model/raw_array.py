"""Arrays whose rows lie uncompressed in a source file, where each can be read by its offset."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from chunkflow.kernel.arguments import Chunk
from chunkflow.model.arrays import AddressedArray
from chunkflow.model.forms import Values
from chunkflow.model.raw import SPANS_AT_ONCE, read_spans
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import whole


class RawArray(AddressedArray):
    """All that follows is only for one that `has_whole_rows`."""

    file: Any
    """A `SourceFile`."""
    stored_dtype: Any

    @property
    @abstractmethod
    def has_whole_rows(self) -> bool:
        """Whether each row is one run of a local file."""

    @abstractmethod
    def offsets_of(self, rows: Integers) -> Integers:
        """A row that only `read` can find has a negative one."""

    @property
    def is_addressed(self) -> bool:
        return self.has_whole_rows and self.stored_dtype == self.dtype and self.nbytes > 0

    def pick_rows(self, rows: Integers, out: Values) -> int:
        """Fill a contiguous `out` with whole rows, in any order, and return the bytes read."""
        if out.shape != (len(rows), *self.shape[1:]) or not out.flags.c_contiguous:
            raise ValueError(f"{len(rows)} rows need a contiguous array of their shape")
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.shape[0]:
            raise IndexError(f"the rows are not all among {self.shape[0]}")
        nbytes, across = 0, whole(self.shape[1:])
        for start in range(0, len(rows) if out.size else 0, SPANS_AT_ONCE):
            own, part = rows[start:][:SPANS_AT_ONCE], out[start:][:SPANS_AT_ONCE]
            spans = np.empty((len(own), 2), np.int64)
            spans[:, 0], spans[:, 1] = self.offsets_of(own), self.sizes.row_nbytes
            read_spans(self.file, spans, self.stored_dtype, part)
            nbytes += int(spans[spans[:, 0] >= 0, 1].sum())
            for number in np.flatnonzero(spans[:, 0] < 0).tolist():
                row = int(own[number])
                nbytes += self.read((slice(row, row + 1), *across), part[number : number + 1])
        self.file.check_unchanged()
        return nbytes

    @contextmanager
    def chunks_at(self, blocks: list[int], block_rows: int) -> Iterator[dict[int, Chunk]]:
        row_nbytes, descriptor = self.sizes.row_nbytes, self.file.descriptor()
        firsts = np.array(blocks)[:, None] * block_rows
        lengths = np.minimum(block_rows, self.shape[0] - firsts)
        # A row of each of the file's chunks shows whether those of a block follow each other.
        step = self.chunks[0] if self.chunks else block_rows
        inside = np.minimum(np.arange(0, block_rows + step, step), lengths - 1)
        offsets = self.offsets_of((firsts + inside).reshape(-1)).reshape(inside.shape)
        is_run = ((offsets >= 0) & (offsets - offsets[:, :1] == inside * row_nbytes)).all(axis=1)
        places = np.column_stack([blocks, offsets[:, 0], lengths * row_nbytes])[is_run]
        yield {n: Chunk(None, 0, descriptor.number, at, size) for n, at, size in places.tolist()}
        self.file.check_unchanged()
