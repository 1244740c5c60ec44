"""What a loader gives, and the memory that takes, from any position and in any layout."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from chunkflow.base.errors import UsageError, counted
from chunkflow.base.workers import core_count
from chunkflow.batches.batching import Batcher, lengths_for
from chunkflow.batches.cutting import ChunkCutter
from chunkflow.batches.fingerprint import fingerprint
from chunkflow.batches.forecast import Forecast, forecast
from chunkflow.batches.options import BatchOptions
from chunkflow.batches.pipeline import Pipeline
from chunkflow.batches.spares import Spares
from chunkflow.cluster.connection import Connection
from chunkflow.memory.recycling import Allocate
from chunkflow.plans.epoch import EpochPlan, Position, Stage
from chunkflow.plans.regions import ceil_div
from chunkflow.plans.rows import Rows, as_array, in_stored_order, stored_order
from chunkflow.plans.steps import rank_steps
from chunkflow.plans.weighting import Mixture, Weighting, Weights
from chunkflow.plans.windows import PassPlan
from chunkflow.plans.working_set import WorkingSet, deepen, lengthen, widen
from chunkflow.reading.table import Table


class Delivery(NamedTuple):
    """What a framework has done to each batch, on the threads that read."""

    finish: Callable[[Any], Any] | None = None
    """The last step, such as making tensors."""
    allocate: Allocate | None = None
    """Gives the memory into which wide columns are written."""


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
        mixture: Mixture | None,
        connection: Connection | None,
    ) -> None:
        self._connection = connection
        self.table, self.batch_rows, self.options = table, batch_rows, options
        self.shuffles, self._shuffle_window, self.drop_last = shuffles, shuffle_window, drop_last
        self._rows, bounds = in_stored_order(rows) if shuffles else rows, None
        if shuffles:
            weights = None if weights is None else weights.reordered(stored_order(rows))
            rows = self._rows
            if table.patching and len(rows):
                rows, order, bounds = table.patching.in_blocks(rows)
                weights = None if weights is None else weights.reordered(as_array(order))
            weights = Weights.mixed(weights, rows, mixture) if mixture and len(rows) else weights
        self._whole = ChunkCutter(table, rows, weights, batch_rows, options, shuffles, 0, bounds)
        self._cuttings = {0: self._whole}
        self._piece_rows_by_budget: dict[tuple[int, int], int] = {}

    @property
    def row_count(self) -> int:
        return len(self._whole.rows)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.table, self._rows, self._whole.weights, self._settings)

    @property
    def _settings(self) -> dict[str, object]:
        """Those that change the order, and that a position does not record."""
        return {"bucket": self.options.bucket} if self.options.bucket else {}

    def step_count(self, ranks: int) -> int:
        return len(rank_steps(self.row_count, 0, ranks, self.batch_rows, drop_last=self.drop_last))

    def is_possible(self, position: Position) -> bool:
        """Whether no stage has taken more steps than it had."""
        rows = self.row_count
        for stage in position.stages:
            if stage.steps > len(stage.steps_of(0, rows)):
                return False
            rows = sum(stage.rows_left(rank, rows) for rank in range(stage.ranks))
        return position.anchor is None

    @property
    def piece_lengths(self) -> range:
        """Those to which its chunks could be cut."""
        if not self._whole.can_take_pieces:
            return range(0)
        return range(self.table.span or 1, self._whole.whole_chunk_rows + 1)

    def _cutting(self, position: Position) -> ChunkCutter:
        piece_rows = position.piece_rows or 0
        return self._cuttings.setdefault(piece_rows, replace(self._whole, piece_rows=piece_rows))

    def _choose_piece_rows(self, workers: int) -> int:
        """Choose once, as each length that is tried may take a pass over the weights."""
        if (key := (self.table.ledger.limit, workers)) not in self._piece_rows_by_budget:
            chosen = self._whole if self._shuffle_window else self._whole.that_mixes(workers)
            self._cuttings.setdefault(chosen.piece_rows, chosen)
            self._piece_rows_by_budget[key] = chosen.piece_rows
        return self._piece_rows_by_budget[key]

    def laid_out(self, position: Position, ranks: int, workers: int) -> Position:
        """Return the position from which these ranks and workers go on."""
        if position.piece_rows is None:
            position = replace(position, piece_rows=self._choose_piece_rows(workers))
        layout = Stage(ranks, workers, self.batch_rows, 0, self.drop_last)
        # The order depends on the window, so a run keeps the one it had under another budget.
        kept = [
            stage.window_chunks
            for stage in position.stages[-1:]
            if self.shuffles and stage.layout._replace(window_chunks=0) == layout
        ]
        cutting = self._cutting(position)
        window = self._shuffle_window or next(iter(kept), None) or cutting.default_window(workers)
        window = max(1, min(window, len(cutting.chunks)))
        return position.going_on_with(layout._replace(window_chunks=window))

    def check(self, position: Position) -> None:
        """Refuse at once what a pass would, without planning one."""
        stage = position.stages[-1]
        stage.steps_of(0, self.row_count)
        self._require(position, ceil_div(len(self._cutting(position).chunks), stage.ranks))

    def plan(self, position: Position, rank: int, turn: int) -> PassPlan:
        cut = self._cutting(position).chunks
        chunks = cut.draws(position.seed, position.epoch) if isinstance(cut, Weighting) else cut
        with _naming_the_rest(position):
            lengths_of = lengths_for(self.table, self.options)
            return EpochPlan(chunks, position, lengths_of).pass_of(rank, turn)

    def steps_left(self, position: Position) -> int:
        rows, (*earlier, last) = self.row_count, position.stages
        for stage in earlier:
            rows = sum(stage.rows_left(rank, rows) for rank in range(stage.ranks))
        with _naming_the_rest(position):
            return len(last.steps_of(0, rows)) - last.steps

    def batches(
        self, position: Position, rank: int, turn: int, delivery: Delivery
    ) -> Generator[Any, None, None]:
        """Yield one worker's batches, by its turn after a position that is laid out."""
        return self.run(self.plan(position, rank, turn), position, delivery)

    def run(
        self, plan: PassPlan, position: Position, delivery: Delivery
    ) -> Generator[Any, None, None]:
        least, cutting = self._require(position, len(plan.lane.chunks)), self._cutting(position)
        seed = self.options.seed if position.seed is None else position.seed
        options = replace(
            self.options, seed=seed, epoch=position.epoch, reads_gaps=bool(cutting.piece_rows)
        )
        table, then = self.table, delivery.finish or (lambda batch: batch)
        with (
            Spares(table, delivery.allocate, are_kept=options.cache) as spares,
            table.ledger.reserve(partial(self._widen, least, plan, position)) as memory,
        ):
            if self._connection:
                from chunkflow.batches.cluster_batches import cluster_batches

                batcher, client = Batcher(table, options), self._connection.client()
                yield from cluster_batches(batcher, plan, memory, then, client)
                return
            plan, lane_rows = self._in_windows_of(memory, plan), plan.lane.chunks.row_count
            rows = memory.window_chunks * cutting.stored_rows_per_chunk
            if not options.reads_gaps:
                rows = min(rows, lane_rows * (self.table.span or 1))
            reads_all = self.shuffles and lane_rows >= self.table.length
            yield from Pipeline(
                table, options, plan, memory, spares, then, rows, reads_all
            ).batches()

    def forecast(self, plan: PassPlan, position: Position) -> Forecast:
        least = self._require(position, len(plan.lane.chunks))
        memory = self._widen(least, plan, position, self.table.ledger.first_offer)
        return forecast(
            self.table,
            self._in_windows_of(memory, plan),
            memory,
            key=self.options.jitter_key,
            caches=self.options.cache,
            on_cluster=self._connection is not None,
            is_scattered=self._whole.returns_to_chunks,
        )

    def _widen(
        self, least: WorkingSet, plan: PassPlan, position: Position, room: int
    ) -> WorkingSet:
        table, cores = self.table, max(1, core_count() // position.stages[-1].workers)
        ledger = table.ledger
        is_cached = self.options.cache and ledger.decoded_nbytes <= ledger.limit - room
        if self._whole.returns_to_chunks and not is_cached and not self._connection:
            lengths = {column.block_rows for column in table.columns.values()}
            blocks = sum(ceil_div(table.length, rows) for rows in lengths)
            # Workers that take turns plan the rows of all, and keep their own.
            rows = self._whole.stored_rows_per_chunk * plan.stride
            deep = deepen(least, len(plan.lane.chunks), rows, blocks, room, cores)
            if deep is not least:
                return deep
        # What a transform returns has no known size, so as few as possible wait.
        group = not self.options.calls_the_user
        memory = widen(least, plan.lane.window_count, room, cores, group_batches=group)
        # The room is worth more to other passes, and to a cache that could have most of the data.
        is_spare = room >= ledger.first_offer and ledger.decoded_nbytes > 2 * ledger.limit
        if is_spare and not self.shuffles and plan.stride == 1 and not self._connection:
            return lengthen(memory, len(plan.lane.chunks), room)
        return memory

    def _in_windows_of(self, memory: WorkingSet, plan: PassPlan) -> PassPlan:
        """Rows in order come out the same from windows of any length."""
        if memory.window_chunks <= plan.lane.window_chunks:
            return plan
        # A worker keeps one in `stride` of a window's rows, give or take two batches.
        slack = ceil_div(2 * self.batch_rows, self._whole.chunking.stride)
        chunks = max(memory.window_chunks, (memory.window_chunks - slack) * plan.stride)
        return replace(plan, lane=replace(plan.lane, window_chunks=chunks))

    def _require(self, position: Position, lane_chunks: int) -> WorkingSet:
        stage = position.stages[-1]
        window = max(1, min(stage.window_chunks, lane_chunks))
        least = replace(self._cutting(position).least(stage.workers), window_chunks=window)
        job, remedy = f"batches of {counted(self.batch_rows, 'row')}", ""
        if self.shuffles and window > 1:
            job += f" from a shuffle_window of {counted(window, 'chunk')}"
            remedy = " Or give a smaller shuffle_window."
        self.table.require(least.nbytes, job, remedy)
        return least


@contextmanager
def _naming_the_rest(position: Position) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if not position.steps:
            raise
        raise UsageError(
            f"Epoch {position.epoch} is nearly done, and its last {error} Or go on with "
            f"set_epoch({position.epoch + 1})."
        ) from None
