"""From a window of rows to the batches that the caller gets, on whichever thread or machine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from chunkflow.base.errors import ChunkflowError, listing
from chunkflow.batches.casts import Casts, apply_casts
from chunkflow.memory.cache import CachePriority
from chunkflow.memory.recycling import mapped
from chunkflow.plans.permutation import Integers
from chunkflow.plans.rows import describe_rows
from chunkflow.plans.windows import BatchCut, Window
from chunkflow.reading.reader import Reader, ReadTask
from chunkflow.reading.table import Batch, Table, gather_sequences


@dataclass(frozen=True)
class BatchOptions:
    """What the user has asked to be done to each batch, and whether its blocks are cached."""

    casts: Casts
    transform: Callable[[Batch], Any] | None
    row_index: str | None
    cache: bool
    reads_gaps: bool = False
    """Whether a window has the rows between its sequences too, which spares their numbers."""

    @property
    def priority(self) -> CachePriority | None:
        return CachePriority.EACH_PASS if self.cache else None


@dataclass
class RawBatch:
    """A batch being filled, and where its rows come from."""

    arrays: Batch
    origins: list[tuple[Window, BatchCut]] = field(default_factory=list)

    def describe_rows(self) -> str:
        parts = [window.rows()[cut.start : cut.stop] for window, cut in self.origins]
        return describe_rows(np.concatenate(parts))


@dataclass(frozen=True)
class Batcher:
    """Fills windows with a table's rows, and makes batches of them."""

    table: Table
    options: BatchOptions

    def empty_window(self, rows: int) -> Batch:
        arrays = self.table.arrays.items()
        return self._with_row_index(
            {n: mapped((rows, *a.shape[1:]), a.dtype) for n, a in arrays}, rows
        )

    def empty_batch(self, rows: int) -> Batch:
        shape, arrays = self.table.shown_shape, self.table.arrays
        return self._with_row_index(
            {n: np.empty(shape(n, rows), arrays[n].dtype) for n in arrays}, rows
        )

    def _with_row_index(self, arrays: Batch, rows: int) -> Batch:
        if self.options.row_index:
            arrays[self.options.row_index] = np.empty(rows, np.int64)
        return arrays

    def as_read(self, window: Window) -> Window:
        span, with_gaps = self.table.span, self.options.reads_gaps
        return window.of_sequences(span, with_gaps=with_gaps) if span else window

    def jobs(self, reader: Reader, window: Window, buffer: Batch) -> Iterator[ReadTask]:
        """Yield the jobs that fill a buffer with a window `as_read`."""
        yield from reader.jobs(window.pieces, buffer)
        if self.options.row_index:
            yield partial(window.row_numbers, buffer[self.options.row_index])

    def gather(self, buffer: Batch, order: Integers | None, cut: BatchCut, batch: Batch) -> None:
        """Copy from a window; or from whole columns, for which `order` has the rows' numbers."""
        span, places = self.table.span, slice(cut.offset, cut.offset + cut.stop - cut.start)
        picked = None if order is None else order[cut.start : cut.stop]
        for name, out in batch.items():
            if name not in buffer:
                out[places] = picked
            elif picked is None:
                out[places] = buffer[name][cut.start : cut.stop]
            elif span and name in self.table.columns:
                out[places] = gather_sequences(buffer[name], picked, span)
            else:  # the default mode would gather into a temporary array first
                buffer[name].take(picked, 0, out[places], "clip")

    def complete(self, raw: RawBatch) -> Any:
        batch, transform = self.table.present(raw.arrays), self.options.transform
        batch = apply_casts(batch, self.options.casts, raw.describe_rows)
        try:
            return transform(batch) if transform else batch
        except Exception as error:
            raise ChunkflowError(
                f"The transform raised {error!r} on {raw.describe_rows()} of columns "
                f"{listing(map(repr, self.table.columns))}."
            ) from error
