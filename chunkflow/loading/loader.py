"""Batches of a dataset, an epoch at a time."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from chunkflow.arguments import whole_number
from chunkflow.errors import counted
from chunkflow.loading.pipeline import BatchOptions, Pipeline
from chunkflow.loading.table import Table
from chunkflow.plans.chunking import Chunking
from chunkflow.plans.epoch import EpochPlan
from chunkflow.plans.rows import Rows, is_ascending
from chunkflow.plans.working_set import WorkingSet, default_window, widen
from chunkflow.workers import core_count

_NUMBER_NBYTES = 8


class Loader:
    """What `Dataset.batches` returns. Each pass over it is the next epoch.

    It holds no memory and no threads between passes.
    """

    def __init__(
        self,
        table: Table,
        rows: Rows,
        batch_size: int,
        options: BatchOptions,
        *,
        seed: int | None,
        shuffle_window: int | None,
        drop_last: bool,
    ) -> None:
        self._table, self._options = table, options
        is_scattered = not is_ascending(rows)
        if is_scattered and seed is None:
            chunking = Chunking(rows, table.chunk_rows)
        else:
            chunking = Chunking.along_storage(rows, table.chunk_rows)
        least = self._least_memory(rows, batch_size, shuffles=seed is not None)
        job = f"batches of {counted(batch_size, 'row')}"
        if shuffle_window and seed is not None:
            window = max(1, min(shuffle_window, len(chunking)))
            job += f" from a shuffle_window of {counted(window, 'chunk')}"
        else:
            mixes = seed is not None or is_scattered
            window = default_window(least, len(chunking), table.ledger.limit, mixes=mixes)
        self._least = replace(least, window_chunks=window)
        table.require(self._least.nbytes, job)
        self._plan = EpochPlan(chunking, window, batch_size, drop_last, seed)

    def _least_memory(self, rows: Rows, batch_size: int, *, shuffles: bool) -> WorkingSet:
        table, options = self._table, self._options
        row_nbytes = table.reserved_row_nbytes + _NUMBER_NBYTES * bool(options.row_index)
        # For each row of a window: its place in the order, and for picked rows the way there.
        numbers = shuffles + 3 * (not isinstance(rows, range))
        arrays = {name: table.columns[name].array for name in options.casts}
        cast_nbytes = sum(
            array.row_nbytes // array.item_nbytes * options.casts[name].itemsize
            for name, array in arrays.items()
        )
        chunk_rows = min(table.chunk_rows, len(rows))
        return WorkingSet(
            table.costs,
            chunk_nbytes=max(1, chunk_rows * (row_nbytes + numbers * _NUMBER_NBYTES)),
            batch_nbytes=min(batch_size, len(rows)) * (row_nbytes + cast_nbytes),
        )

    def __len__(self) -> int:
        """Return the exact number of batches in an epoch."""
        return self._plan.batch_count

    def __repr__(self) -> str:
        plan = self._plan
        order = "in order"
        if plan.seed is not None:
            order = f"shuffled in windows of {counted(plan.window_chunks, 'chunk')}"
        batches = f"{counted(len(self), 'batch')} of {counted(plan.batch_rows, 'row')}"
        return f"<chunkflow loader: {batches}, {order}, at epoch {plan.epoch}>"

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. Passes count from 0 by themselves."""
        self._plan = replace(self._plan, epoch=whole_number("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Any]:
        plan = self._plan

        def fit(room: int) -> WorkingSet:
            # What a transform returns has no known size, so as few as possible wait.
            group = self._options.transform is None
            return widen(self._least, plan.window_count, room, core_count(), group_batches=group)

        with (
            self._table.ledger.reserve(fit) as memory,
            closing(Pipeline(self._table, plan, self._options, memory).batches()) as batches,
        ):
            for batch in batches:
                if self._plan is plan:
                    self.set_epoch(plan.epoch + 1)
                yield batch
