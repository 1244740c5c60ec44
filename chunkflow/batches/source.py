"""The batches of a dataset from a position on. A loader and the frameworks' adapters front this."""

import logging
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any

from chunkflow.base.arguments import whole_number
from chunkflow.base.errors import counted
from chunkflow.base.progress import progress_bar
from chunkflow.batches.forecast import Forecast
from chunkflow.batches.ranks import Rank, detect_rank
from chunkflow.batches.schedule import Delivery, Schedule
from chunkflow.batches.state import Bookmark, PositionTracker, State, load_state, save_state
from chunkflow.plans.epoch import Position
from chunkflow.plans.windows import PassPlan

_log = logging.getLogger(__name__)

Batches = Generator[Any, None, None]
AS_IT_IS = Delivery()


class BatchSource:
    """Knows where a loader stands, and gives the batches from there or from any other position."""

    def __init__(
        self, schedule: Schedule, seed: int | None, rank: Rank | None, shows_bar: bool | None
    ) -> None:
        self.schedule, self._shows_bar = schedule, shows_bar
        self.given_rank = rank
        """The user's choice. Without one, the rank is detected as each pass begins."""
        self.progress = PositionTracker(Position(seed))
        """An adapter may put one in its place that several processes share."""
        schedule.check(self._upcoming())

    @property
    def rank(self) -> Rank:
        return self.given_rank or detect_rank()

    @property
    def epoch(self) -> int:
        return self.progress.upcoming.epoch

    @property
    def row_count(self) -> int:
        return self.schedule.row_count

    @property
    def pads(self) -> bool:
        return bool(self.schedule.options.paddings)

    @property
    def rows_in_every_batch(self) -> int | None:
        return self.schedule.batch_rows if self.schedule.drop_last else None

    def __len__(self) -> int:
        return self.schedule.step_count(self.rank.world_size)

    def __repr__(self) -> str:
        position, (rank, world_size) = self._upcoming(), self.rank
        stage = position.stages[-1]
        facts = [f"{counted(len(self), 'batch')} of {counted(stage.batch_rows, 'row')}", "in order"]
        if position.seed is not None:
            facts[1] = f"shuffled in windows of {counted(stage.window_chunks, 'chunk')}"
            facts[1] += f" of {position.piece_rows:,} rows" if position.piece_rows else ""
        facts += [f"for rank {rank} of {world_size}"] if world_size > 1 else []
        facts += [f"at epoch {position.epoch}"]
        facts += [f"after {counted(position.steps, 'step')}"] if position.steps else []
        return f"<chunkflow loader: {', '.join(facts)}>"

    def forecast(self) -> Forecast:
        position = self.laid_out(self.progress.upcoming.at_epoch(self.epoch), self.rank.world_size)
        return self.schedule.forecast(self._plan(position), position)

    def set_epoch(self, epoch: int) -> None:
        position = self.progress.upcoming
        if whole_number("epoch", epoch, 0) != position.epoch:
            position = position.at_epoch(int(epoch))
        self.progress.move_to(Bookmark(position))

    def state(self) -> State:
        return save_state(self.progress.reached, self.schedule)

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.progress.move_to(bookmark := load_state(state, self.schedule))
        position = bookmark.position
        _log.info("A loader resumes at epoch %d, step %d.", position.epoch, position.steps)

    def next_pass(self, delivery: Delivery = AS_IT_IS) -> Batches:
        """Yield the rest of the epoch, and keep track of how far the caller has come."""
        return self.follow(
            lambda start: self.schedule.batches(start, self.rank.number, 0, delivery)
        )

    def follow(self, run: Callable[[Position], Batches], workers: int = 1) -> Batches:
        """Do the same for batches that `run` has some workers make, from the position given it."""
        progress, start = self.progress, self.progress.upcoming
        position = self.laid_out(start, self.rank.world_size, workers)
        begun, following = Bookmark(position), position.at_epoch(position.epoch + 1)
        shows_bar, title = self.rank.number == 0 and self._shows_bar, f"Epoch {position.epoch}"
        with (
            closing(run(position)) as batches,
            progress_bar(title, self.steps_left(position), shows_bar, "batches") as advance,
        ):
            for steps, batch in enumerate(batches, 1):
                if steps == 1:
                    progress.count_pass(start, following)
                progress.reach(begun, steps)
                yield batch
                advance(1)
        progress.count_pass(start, following)
        progress.reach(Bookmark(progress.upcoming))

    def hand_out(self, workers: int) -> Position:
        """Count a pass that another will run, and return where it starts."""
        start = self.progress.upcoming
        position = self.laid_out(start, self.rank.world_size, workers)
        self.progress.count_pass(start, position.at_epoch(position.epoch + 1))
        return position

    def steps_left(self, position: Position) -> int:
        """Count those of the epoch, after a position that is laid out."""
        return self.schedule.steps_left(position)

    def rows_in_next_batch(self) -> int:
        """Return 0 if the next pass has no batch."""
        position = self._upcoming()
        return self._plan(position).given.rows_in(0) if self.steps_left(position) else 0

    def peek(self, delivery: Delivery) -> Any:
        """Return the next pass's first batch, which still counts as not received."""
        with closing(self.batches_from(self._upcoming(), self.rank.number, 0, delivery)) as batches:
            return next(batches)

    def laid_out(self, position: Position, ranks: int, workers: int = 1) -> Position:
        """Divide what is left of a position's epoch among ranks, and each rank's workers."""
        return self.schedule.laid_out(position, ranks, workers)

    def batches_from(self, position: Position, rank: int, turn: int, delivery: Delivery) -> Batches:
        """Yield one worker's batches, by its turn after a position that is laid out."""
        return self.schedule.batches(position, rank, turn, delivery)

    def share_budget(self, workers: int) -> None:
        """Take only one worker's part of the budget, in the process of that worker."""
        self.schedule.table.ledger.divide_among(workers)

    def _upcoming(self) -> Position:
        return self.laid_out(self.progress.upcoming, self.rank.world_size)

    def _plan(self, position: Position) -> PassPlan:
        return self.schedule.plan(position, self.rank.number, turn=0)
