"""Batches of a dataset, an epoch at a time."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, NoReturn

from chunkflow.base.arguments import whole_number
from chunkflow.base.errors import counted
from chunkflow.base.progress import progress_bar
from chunkflow.batches.forecast import Forecast
from chunkflow.batches.ranks import Rank, detect_rank
from chunkflow.batches.schedule import Schedule
from chunkflow.batches.state import Bookmark, State, load_state, save_state
from chunkflow.batches.tracking import Progress
from chunkflow.plans.epoch import Position
from chunkflow.plans.steps import rank_steps
from chunkflow.plans.windows import PassPlan

if TYPE_CHECKING:
    from chunkflow.frameworks.pytorch import TorchBatches


class Loader:
    """What `Dataset.batches` returns. Each pass over it is the next epoch.

    It holds no memory and no threads between passes.
    """

    def __init__(
        self, schedule: Schedule, seed: int | None, rank: Rank | None, shows_bar: bool | None
    ) -> None:
        self._schedule, self._given_rank, self._shows_bar = schedule, rank, shows_bar
        self._progress = Progress(Position(seed))
        schedule.check(self._laid_out(self._progress.upcoming))

    @property
    def _rank(self) -> Rank:
        return self._given_rank or detect_rank()

    def _laid_out(self, position: Position) -> Position:
        return self._schedule.laid_out(position, self._rank.world_size, workers=1)

    def __len__(self) -> int:
        """Return the exact number of batches in a whole epoch, which is the same on every rank."""
        schedule = self._schedule
        rows, drop_last = schedule.row_count, schedule.drop_last
        return len(rank_steps(rows, *self._rank, schedule.batch_rows, drop_last=drop_last))

    def __repr__(self) -> str:
        position, (rank, world_size) = self._laid_out(self._progress.upcoming), self._rank
        stage = position.stages[-1]
        facts = [f"{counted(len(self), 'batch')} of {counted(stage.batch_rows, 'row')}", "in order"]
        if position.seed is not None:
            facts[1] = f"shuffled in windows of {counted(stage.window_chunks, 'chunk')}"
            facts[1] += f" of {position.piece_rows:,} rows" if position.piece_rows else ""
        facts += [f"for rank {rank} of {world_size}"] if world_size > 1 else []
        facts += [f"at epoch {position.epoch}"]
        facts += [f"after {counted(position.steps, 'step')}"] if position.steps else []
        return f"<chunkflow loader: {', '.join(facts)}>"

    def explain(self) -> Forecast:
        """Say how the budget will divide and what the cache will spare, without reading a row."""
        position = self._laid_out(self._progress.upcoming.at_epoch(self.epoch))
        plan = self._schedule.plan(position, self._rank.number, turn=0)
        return self._schedule.forecast(plan, position)

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._progress.upcoming.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A state that was loaded for it still holds."""
        position = self._progress.upcoming
        if whole_number("epoch", epoch, 0) != position.epoch:
            position = position.at_epoch(int(epoch))
        self._progress.move_to(Bookmark(position))

    def state_dict(self) -> State:
        """Return, as small JSON, the position after the last batch that was received."""
        return save_state(self._progress.reached, self._schedule)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a state, which may be of any rank and any layout."""
        self._progress.move_to(load_state(state, self._schedule))

    def to_torch(self) -> "TorchBatches":
        """Return an `IterableDataset` of these batches as tensors, which shares this position."""
        from chunkflow.frameworks.pytorch import TorchBatches

        return TorchBatches(self)

    def to_tensorflow(self, signature: Any = None) -> Any:
        """Return a `tf.data.Dataset` of these batches. Each pass over it is the next epoch.

        `signature` is needed only where a transform gives shapes that vary past the first axis.
        """
        from chunkflow.frameworks.tf_data import to_tensorflow

        return to_tensorflow(self, signature)

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError("A loader is for looping over. For a DataLoader, use .to_torch().")

    def _next_pass(self) -> tuple[Position, PassPlan]:
        position = self._laid_out(self._progress.upcoming)
        return position, self._schedule.plan(position, self._rank.number, turn=0)

    def _batches(self, then: Callable[[Any], Any] | None = None) -> Generator[Any, None, None]:
        progress, start = self._progress, self._progress.upcoming
        position, plan = self._next_pass()
        begun, following = Bookmark(position), position.at_epoch(position.epoch + 1)
        shows_bar = self._rank.number == 0 and self._shows_bar
        with (
            closing(self._schedule.run(plan, position, then)) as batches,
            progress_bar(
                f"Epoch {position.epoch}", len(plan.given), shows_bar, "batches"
            ) as advance,
        ):
            for steps, batch in enumerate(batches, 1):
                if steps == 1:
                    progress.count_pass(start, following)
                progress.reach(begun, steps)
                yield batch
                advance(1)
        progress.count_pass(start, following)
        progress.reach(Bookmark(progress.upcoming))
