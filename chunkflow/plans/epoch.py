"""The one plan of an epoch, which serves ranks, workers and resuming.

The rows are cut into a share for each rank, and that into a lane for each of its workers. Step s
of a rank is the work of its worker s mod K. If a run goes on with other numbers of ranks or workers
or another batch size, what the lanes have left is joined and cut again.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from chunkflow.plans.bucketing import Bucketing, Lengths
from chunkflow.plans.chunking import Chunking, Chunks
from chunkflow.plans.permutation import derive_key, permutation
from chunkflow.plans.shares import ChunkLine, Share, deal, line_up
from chunkflow.plans.steps import Steps, rank_rows, rank_steps
from chunkflow.plans.windows import Lane, PassPlan


class Stage(NamedTuple):
    """A part of an epoch that has one layout."""

    ranks: int
    workers: int
    batch_rows: int
    window_chunks: int
    drop_last: bool
    steps: int = 0
    """How many each rank has taken."""

    @property
    def layout(self) -> "Stage":
        return self._replace(steps=0)

    def steps_of(self, rank: int, rows: int) -> Steps:
        return rank_steps(rows, rank, self.ranks, self.batch_rows, drop_last=self.drop_last)

    def rows_left(self, rank: int, rows: int) -> int:
        """Return what a rank has not given of its share of `rows`."""
        given = self.steps_of(rank, rows).rows_before(self.steps)
        return len(rank_rows(rows, rank, self.ranks)) - given


class Anchor(NamedTuple):
    """Where the data's own passes stood at a step of an epoch of a fixed length."""

    epoch: int
    steps: int
    in_data: "Position"


@dataclass(frozen=True)
class Position:
    """How far a run has come. It is the same on every rank."""

    seed: int | None
    """None keeps the rows in order."""
    epoch: int = 0
    stages: tuple[Stage, ...] = ()
    piece_rows: int | None = None
    """The length to which chunks are cut so that sequences mix, or 0 where they stay whole.

    It is None until a run's first pass is laid out, and then holds for the run.
    """
    anchor: Anchor | None = None
    """With epochs of a fixed length, the step at which the layout last changed."""

    @property
    def steps(self) -> int:
        """The steps taken in this epoch, in all its stages."""
        return sum(stage.steps for stage in self.stages)

    @property
    def at_start_of_stage(self) -> "Position":
        return self.after(-self.stages[-1].steps) if self.stages else self

    def at_epoch(self, epoch: int) -> "Position":
        """Return the start of an epoch, with the latest layout so that its window is kept."""
        stages = tuple(stage.layout for stage in self.stages[-1:])
        anchor = self.anchor if self.anchor and self.anchor[:2] <= (epoch, 0) else None
        return replace(self, epoch=epoch, stages=stages, anchor=anchor)

    def going_on_with(self, layout: Stage) -> "Position":
        if self.stages and self.stages[-1].layout == layout:
            return self
        return replace(self, stages=(*(stage for stage in self.stages if stage.steps), layout))

    def after(self, steps: int) -> "Position":
        *earlier, last = self.stages
        return replace(self, stages=(*earlier, last._replace(steps=last.steps + steps)))


@dataclass(frozen=True)
class EpochPlan:
    """The last stage of a position, for all ranks. Only the lanes asked for are worked out."""

    chunks: Chunks
    position: Position
    lengths_of: Lengths | None = None
    """If given, rows of like length share a batch."""

    @property
    def _stage(self) -> Stage:
        return self.position.stages[-1]

    def pass_of(self, rank: int, turn: int) -> PassPlan:
        """Plan the steps of the worker whose first is `turn` steps after the position."""
        step, workers = self._stage.steps + turn, self._stage.workers
        steps = self._stage.steps_of(rank, self._row_count)
        if self.position.seed is None:  # workers take turns in one lane, which keeps the order
            return PassPlan(self._lanes(rank, [0])[0], steps, step, workers)
        (lane,) = self._lanes(rank, [step % workers])
        return PassPlan(lane, steps.every(workers, step % workers), step // workers)

    @property
    def _row_count(self) -> int:
        return self._line.row_count if self._line else self.chunks.row_count

    @property
    def _lanes_per_rank(self) -> int:
        return 1 if self.position.seed is None else self._stage.workers

    @cached_property
    def _line(self) -> ChunkLine | None:
        """The rows that the ranks divide. None where one has all, and needs no list of them."""
        seed, ranks = self.position.seed, self._stage.ranks
        if earlier := self.position.stages[:-1]:
            plan = replace(self, position=replace(self.position, stages=earlier))
            left = [plan._stage.rows_left(r, plan._row_count) for r in range(plan._stage.ranks)]
            return ChunkLine(left, plan._rest_of)
        if ranks == 1:
            return None
        if seed is not None:
            return deal(self.chunks, ranks, derive_key("ranks", seed))
        assert isinstance(self.chunks, Chunking)
        return line_up(self.chunks, ranks)

    def _lanes(self, rank: int, numbers: list[int]) -> list[Lane]:
        seed, stage, count = self.position.seed, self._stage, self._lanes_per_rank
        rows = rank_rows(self._row_count, rank, stage.ranks)
        share = self._line.share(rows.start, rows.stop) if self._line else self.chunks
        shares: list[Chunks] = [share]
        if count > 1:
            steps = stage.steps_of(rank, self._row_count)
            given = accumulate((steps.every(count, n).row_count for n in range(count)), initial=0)
            # The rows that drop_last leaves out are spread over the lanes.
            bounds = [before * len(rows) // max(1, steps.row_count) for before in given]
            bounds[-1] = len(rows)
            line = deal(share, count, derive_key("workers", seed, rank))
            shares = [line.share(bounds[number], bounds[number + 1]) for number in numbers]
        bucketing = self.lengths_of and Bucketing(
            self.lengths_of, stage.batch_rows, stage.drop_last
        )
        return [
            Lane(share, stage.window_chunks, self._key(rank, number), bucketing)
            for number, share in zip(numbers, shares, strict=True)
        ]

    def _key(self, *parts: int | str) -> int | None:
        seed, epoch, stages = self.position.seed, self.position.epoch, self.position.stages
        return None if seed is None else derive_key(seed, epoch, len(stages), *parts)

    def _rest_of(self, rank: int) -> Share:
        """Return what a rank has not given, in an order of which any run is spread as widely."""
        count, steps = self._lanes_per_rank, self._stage.steps_of(rank, self._row_count)
        rests = [
            lane.rest(steps.every(count, n).rows_before(len(range(n, self._stage.steps, count))))
            for n, lane in enumerate(self._lanes(rank, list(range(count))))
        ]
        rest, key = Share.joining(rests), self._key("rest", rank)
        return Share.of(rest, np.arange(len(rest)) if key is None else permutation(len(rest), key))
