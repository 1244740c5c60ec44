"""Epochs of a fixed number of steps, which go on through the data.

A position counts those epochs. The data has passes of its own, each an ordinary epoch, and where
they stand follows from the steps that were taken since the layout last changed.
"""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from chunkflow.base.errors import UsageError, counted, warn
from chunkflow.batches.schedule import Delivery, Schedule
from chunkflow.plans.epoch import Anchor, Position
from chunkflow.plans.windows import PassPlan


class FixedEpochs(Schedule):
    """What `steps=` makes of a schedule."""

    def __init__(self, *arguments: Any, steps: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._steps = steps

    @property
    def _settings(self) -> dict[str, object]:
        return {**super()._settings, "steps": self._steps}

    def step_count(self, ranks: int) -> int:
        return self._steps

    def steps_left(self, position: Position) -> int:
        return self._steps - position.steps

    def is_possible(self, position: Position) -> bool:
        anchor, reached = position.anchor, (position.epoch, position.steps)
        if anchor and not (anchor[:2] <= reached and super().is_possible(anchor.in_data)):
            return False
        return position.steps <= self._steps

    def check(self, position: Position) -> None:
        super().check(position)
        self._steps_in_a_pass(position)

    def laid_out(self, position: Position, ranks: int, workers: int) -> Position:
        following = super().laid_out(position, ranks, workers)
        if not position.stages or position.stages[-1].layout == following.stages[-1].layout:
            return following
        anchor = Anchor(position.epoch, position.steps, self._in_data(position))
        return replace(following, anchor=anchor)

    def plan(self, position: Position, rank: int, turn: int) -> PassPlan:
        return super().plan(self._in_data(position), rank, turn)

    def batches(
        self, position: Position, rank: int, turn: int, delivery: Delivery
    ) -> Generator[Any, None, None]:
        left, workers = self.steps_left(position), position.stages[-1].workers
        in_data = self._in_data(position)
        while turn < left:
            steps = min(left, super().steps_left(in_data))
            if count := len(range(turn, steps, workers)):
                plan = super().plan(in_data, rank, turn)
                with closing(self.run(plan, in_data, delivery)) as batches:
                    yield from islice(batches, count)
            left, turn = left - steps, (turn - steps) % workers
            in_data = in_data.at_epoch(in_data.epoch + 1)

    def _in_data(self, position: Position) -> Position:
        """Return the next step of the data's own passes."""
        start = Position(position.seed, piece_rows=position.piece_rows)
        epoch, steps, in_data = position.anchor or (0, 0, start)
        taken = (position.epoch - epoch) * self._steps + position.steps - steps
        in_data = in_data.going_on_with(position.stages[-1].layout)
        if taken < (left := self._steps_left_in_pass(in_data)):
            return in_data.after(taken)
        passes, taken = divmod(taken - left, self._steps_in_a_pass(position))
        return in_data.at_epoch(in_data.epoch + 1 + passes).after(taken)

    def _steps_left_in_pass(self, in_data: Position) -> int:
        try:
            return super().steps_left(in_data)
        except UsageError:
            if not in_data.steps:
                raise
        warn(f"The last rows of pass {in_data.epoch} cannot be divided evenly, and are left out.")
        return 0

    def _steps_in_a_pass(self, position: Position) -> int:
        if count := len(position.stages[-1].steps_of(0, self.row_count)):
            return count
        raise UsageError(
            f"steps cannot go on through {counted(self.row_count, 'row')}, which make no batch. "
            "Give more rows, or a smaller batch_size."
        )
