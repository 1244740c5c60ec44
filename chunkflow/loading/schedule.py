"""What a loader gives, and the memory that takes, from any position and in any layout."""

from collections.abc import Callable, Generator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from chunkflow.cluster.connection import Connection
from chunkflow.errors import UsageError, counted
from chunkflow.loading.batching import Batcher, BatchOptions
from chunkflow.loading.casts import casts_nbytes
from chunkflow.loading.fingerprint import fingerprint
from chunkflow.loading.forecast import Forecast, forecast
from chunkflow.loading.pipeline import Pipeline
from chunkflow.loading.table import Table
from chunkflow.plans.chunking import Chunking, Chunks
from chunkflow.plans.epoch import EpochPlan, Position, Stage
from chunkflow.plans.regions import ceil_div, round_up
from chunkflow.plans.rows import Rows, is_ascending, is_run, stored_order
from chunkflow.plans.weighting import Weighting, Weights
from chunkflow.plans.windows import PassPlan
from chunkflow.plans.working_set import WorkingSet, default_window, widen
from chunkflow.workers import core_count

_NUMBER_NBYTES = 8


class Schedule:
    """Nothing in it changes from pass to pass."""

    def __init__(
        self,
        table: Table,
        rows: Rows,
        batch_rows: int,
        options: BatchOptions,
        *,
        shuffles: bool,
        shuffle_window: int | None,
        drop_last: bool,
        weights: Weights | None,
        connection: Connection | None,
    ) -> None:
        self._connection = connection
        self.table, self.batch_rows, self.options = table, batch_rows, options
        self.shuffles, self._shuffle_window, self.drop_last = shuffles, shuffle_window, drop_last
        span = table.span or 1
        self._is_scattered = not shuffles and not is_ascending(rows)
        if self._is_scattered:
            self._chunking = Chunking(rows, max(1, table.chunk_rows // span))
        else:
            # With no chunk shorter than a sequence, a window holds no row more than twice.
            self._chunking = Chunking.along_storage(rows, round_up(span, table.chunk_rows))
        self._weighting = None
        if weights is not None:
            self._weighting = Weighting(self._chunking, weights.reordered(stored_order(rows)))

    @property
    def row_count(self) -> int:
        return self._chunking.row_count

    @cached_property
    def fingerprint(self) -> str:
        weights = self._weighting.weights if self._weighting else None
        return fingerprint(self.table, self._chunking.rows, weights)

    @property
    def _chunks(self) -> Chunking | Weighting:
        return self._weighting or self._chunking

    def laid_out(self, position: Position, ranks: int, workers: int) -> Position:
        """Return the position from which these ranks and workers go on."""
        layout = Stage(ranks, workers, self.batch_rows, 0, self.drop_last)
        # The order depends on the window, so a run keeps the one it had under another budget.
        kept = [
            stage.window_chunks
            for stage in position.stages[-1:]
            if self.shuffles and stage.layout._replace(window_chunks=0) == layout
        ]
        count, mixes = len(self._chunks), self.shuffles or self._is_scattered
        window = self._shuffle_window or next(iter(kept), None)
        window = window or default_window(
            self._least(workers), count, self.table.ledger.limit, mixes=mixes
        )
        return position.going_on_with(layout._replace(window_chunks=max(1, min(window, count))))

    def check(self, position: Position) -> None:
        """Refuse at once what a pass would, without planning one."""
        stage = position.stages[-1]
        stage.steps_of(0, self.row_count)
        self._require(stage, ceil_div(len(self._chunks), stage.ranks))

    def plan(self, position: Position, rank: int, turn: int) -> PassPlan:
        chunks: Chunks = self._chunking
        if self._weighting:
            chunks = self._weighting.draws(position.seed, position.epoch)
        try:
            return EpochPlan(chunks, position).pass_of(rank, turn)
        except UsageError as error:
            if not position.steps:
                raise
            raise UsageError(
                f"Epoch {position.epoch} is nearly done, and its last {error} Or go on with "
                f"set_epoch({position.epoch + 1})."
            ) from None

    def run(
        self, plan: PassPlan, stage: Stage, then: Callable[[Any], Any] | None = None
    ) -> Generator[Any, None, None]:
        """Yield the batches of a pass. `then` is applied to each, though not by the caller."""
        least = self._require(stage, len(plan.lane.chunks))
        batcher, then = Batcher(self.table, self.options), then or (lambda batch: batch)
        with self.table.ledger.reserve(partial(self._widen, least, plan, stage)) as memory:
            if self._connection:
                from chunkflow.loading.cluster_batches import cluster_batches

                yield from cluster_batches(batcher, plan, memory, then, self._connection.client())
            else:
                rows = least.window_chunks * self._stored_rows_per_chunk
                rows = min(rows, plan.lane.chunks.row_count * (self.table.span or 1))
                reads_all = self.shuffles and plan.lane.chunks.row_count >= self.table.length
                yield from Pipeline(batcher, plan, memory, then, rows, reads_all).batches()

    def forecast(self, plan: PassPlan, stage: Stage) -> Forecast:
        least = self._require(stage, len(plan.lane.chunks))
        memory = self._widen(least, plan, stage, self.table.ledger.first_offer)
        on_cluster = self._connection is not None
        return forecast(self.table, plan, memory, caches=self.options.cache, on_cluster=on_cluster)

    def _widen(self, least: WorkingSet, plan: PassPlan, stage: Stage, room: int) -> WorkingSet:
        # What a transform returns has no known size, so as few as possible wait.
        cores, group = max(1, core_count() // stage.workers), self.options.transform is None
        return widen(least, plan.lane.window_count, room, cores, group_batches=group)

    def _require(self, stage: Stage, lane_chunks: int) -> WorkingSet:
        window = max(1, min(stage.window_chunks, lane_chunks))
        least = replace(self._least(stage.workers), window_chunks=window)
        job, remedy = f"batches of {counted(self.batch_rows, 'row')}", ""
        if self.shuffles and window > 1:
            job += f" from a shuffle_window of {counted(window, 'chunk')}"
            remedy = " Or give a smaller shuffle_window."
        self.table.require(least.nbytes, job, remedy)
        return least

    @property
    def _stored_rows_per_chunk(self) -> int:
        rows, span = min(self._chunks.most_rows, self.row_count), self.table.span or 1
        if span == 1 or self._is_scattered:
            return rows * span
        return min(rows * span, self._chunking.stride + span - 1)

    def _least(self, workers: int) -> WorkingSet:
        table, options = self.table, self.options
        row_nbytes = table.reserved_row_nbytes + _NUMBER_NBYTES * bool(options.row_index)
        takes_turns = workers > 1 and not self.shuffles
        are_picked = takes_turns or self._weighting or table.span or not is_run(self._chunking.rows)
        # For each row of a window: its place in the order, and for picked rows the way there.
        numbers = self.shuffles + 3 * bool(are_picked)
        rows = max(self._stored_rows_per_chunk, min(self._chunks.most_rows, self.row_count))
        # Sequences are gathered, and then copied into their batch.
        batch_rows = min(self.batch_rows, self.row_count) * (2 * table.span if table.span else 1)
        return WorkingSet(
            table.costs,
            chunk_nbytes=max(1, rows * (row_nbytes + numbers * _NUMBER_NBYTES)),
            batch_nbytes=batch_rows * (row_nbytes + casts_nbytes(options.casts, table)),
        )
