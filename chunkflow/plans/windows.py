"""The order in which one reader goes through its chunks: windows, and their cuts into batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from chunkflow import kernel
from chunkflow.plans.bucketing import Bucketing, Lengths
from chunkflow.plans.chunking import Chunks
from chunkflow.plans.permutation import Integers, derive_key, permutation, permute, random_keys
from chunkflow.plans.regions import ceil_div
from chunkflow.plans.rows import Rows, as_array, joined, pick
from chunkflow.plans.samples import Samples
from chunkflow.plans.shares import Share
from chunkflow.plans.steps import Steps

_CHUNKS_PLANNED_AT_ONCE = 2048


class Arrangement(NamedTuple):
    """How a window's rows become samples in the order of delivery."""

    places: Integers | None
    """Where each row goes as it is read. None keeps them as they come."""
    starts: Integers | None
    """Where each sample then begins. None says that the rows are the samples, in order."""


@dataclass(frozen=True)
class Window:
    """Rows that are in memory together, laid out piece after piece."""

    pieces: Sequence[Rows]
    shuffle_key: int | None
    starts: Integers | None = None
    """Where each sample begins, if those are not the rows."""
    bucketing: Bucketing | None = None

    def __len__(self) -> int:
        return sum(map(len, self.pieces)) if self.starts is None else len(self.starts)

    def as_read(self, samples: Samples) -> "Window":
        """Return the window of all the rows that the samples of this one take."""
        pieces, starts = samples.rows_of(self.pieces)
        return replace(self, pieces=pieces, starts=starts)

    def measured_by(self, lengths_of: Lengths | None) -> "Window":
        bucketing = self.bucketing and self.bucketing._replace(lengths_of=lengths_of)
        return replace(self, bucketing=bucketing)

    def order(self) -> Integers | None:
        """Return the window's positions in the order of delivery, or None if that is as it lies."""
        if self.shuffle_key is None:
            return self.starts
        order = permutation(len(self), self.shuffle_key)
        if self.bucketing:
            return self.bucketing.regroup(order, self.pieces, self.shuffle_key)
        return order if self.starts is None else self.starts[order]

    def arrange(self) -> Arrangement:
        # NumPy holds the GIL while it scatters a few rows, but not while it gathers a batch.
        if self.starts is not None or self.shuffle_key is None or not kernel.is_compiled:
            return Arrangement(None, self.order())
        if not self.bucketing:
            return Arrangement(kernel.shuffle(len(self), self.shuffle_key, inverts=True), None)
        places = np.empty(len(self), np.int64)
        places[self.order()] = np.arange(len(self))
        return Arrangement(places, None)

    def rows(self, arrangement: Arrangement | None = None) -> Integers:
        """Return the samples' own numbers, in the order of delivery."""
        places, starts = arrangement or (None, self.order())
        rows, start = np.empty(sum(map(len, self.pieces)), np.int64), 0
        for piece in self.pieces:
            own, start = slice(start, start + len(piece)), start + len(piece)
            rows[own if places is None else places[own]] = as_array(piece)
        return rows if starts is None else rows.take(starts)


class BatchCut(NamedTuple):
    """The run of a window's order from `start` to `stop`, which goes to a batch at `offset`."""

    start: int
    stop: int
    offset: int
    batch_rows: int

    @property
    def ends_batch(self) -> bool:
        return self.offset + self.stop - self.start == self.batch_rows


@dataclass(frozen=True)
class BatchCuts:
    """The cuts of one window, which follow each other."""

    steps: Steps
    done: int
    """The rows that the pass has given before."""
    used: range
    """The part of the window's order that it gives. Only its first window may skip some."""

    def __iter__(self) -> Iterator[BatchCut]:
        step = int(self.steps.steps_at(np.array(self.done)))
        start, offset = self.used.start, self.done - self.steps.rows_before(step)
        while start < self.used.stop:
            batch_rows = self.steps.rows_in(step)
            stop = min(self.used.stop, start + batch_rows - offset)
            yield BatchCut(start, stop, offset, batch_rows)
            start, offset, step = stop, 0, step + 1


@dataclass(frozen=True)
class Lane:
    """One epoch's order of the chunks that a reader owns in every epoch."""

    chunks: Chunks
    window_chunks: int
    key: int | None
    """None keeps the rows in order."""
    bucketing: Bucketing | None = None

    @cached_property
    def window_count(self) -> int:
        return ceil_div(len(self.chunks), self.window_chunks)

    def _chunks_in(self, numbers: Integers) -> Integers:
        """Return a row of chunks for each of some windows, which may name some past the last.

        A window draws one from each stretch of the data, so that sorted data mixes well too. A
        stretch has one chunk for each window, and deals them out in an order of its own.
        """
        if self.key is None:
            return numbers[:, None] * self.window_chunks + np.arange(self.window_chunks)
        firsts = np.arange(0, len(self.chunks), self.window_count)
        keys = np.tile(random_keys(derive_key("chunks", self.key), len(firsts)), len(numbers))
        dealt = permute(numbers.repeat(len(firsts)), self.window_count, keys)
        return firsts + dealt.reshape(len(numbers), -1)

    def _window(self, number: int, chunks: Integers, start: int) -> Window:
        pieces = [piece for piece in self.chunks.pieces(chunks) if len(piece)]
        if self.key is None:
            return Window([joined(pieces)], None)
        sorting = self.bucketing and self.bucketing._replace(
            head=-start % self.bucketing.batch_rows,
            drops_tail=self.bucketing.drops_tail and number == self.window_count - 1,
        )
        return Window(pieces, derive_key("rows", self.key, number), bucketing=sorting)

    def _numbered(self) -> Iterator[tuple[int, Integers, range]]:
        """Yield each window's number, its chunks, and its run of the lane's order."""
        start, step = 0, ceil_div(_CHUNKS_PLANNED_AT_ONCE, self.window_chunks)
        for first in range(0, self.window_count, step):
            numbers = np.arange(first, min(first + step, self.window_count))
            for number, drawn in enumerate(self._chunks_in(numbers), first):
                chunks = drawn[drawn < len(self.chunks)]
                stop = start + int(self.chunks.sizes(chunks).sum())
                yield number, chunks, range(start, stop)
                start = stop

    def windows(self, start: int, stop: int) -> Iterator[tuple[Window, int, range]]:
        """Yield the windows of a run of the order, with where each starts and its part in it."""
        for number, chunks, run in self._numbered():
            if run.start >= stop:
                return
            if used := range(len(run))[max(0, start - run.start) : stop - run.start]:
                yield self._window(number, chunks, run.start), run.start, used

    def rest(self, rows_done: int) -> Share:
        """Return what is left after the first rows of the order."""
        rest = Share.of(self.chunks, np.arange(len(self.chunks)))
        if self.key is None:
            return rest.between(rows_done, rest.row_count)
        for number, chunks, run in self._numbered():
            if run.stop <= rows_done:
                rest.counts[chunks] = 0
                continue
            is_left, order = (
                np.ones(len(run), bool),
                self._window(number, chunks, run.start).order(),
            )
            assert order is not None
            is_left[order[: rows_done - run.start]] = False
            ends = np.cumsum(rest.counts[chunks])
            for chunk, kept in zip(chunks.tolist(), np.split(is_left, ends[:-1]), strict=True):
                if not kept.all():
                    rest.narrow(chunk, kept)
            break
        return Share.of(rest, np.flatnonzero(rest.counts))


@dataclass(frozen=True)
class PassPlan:
    """The batches that one process gives: of a lane's steps, every `stride`-th from `first` on."""

    lane: Lane
    steps: Steps
    first: int = 0
    stride: int = 1

    @cached_property
    def given(self) -> Steps:
        return self.steps.every(self.stride, self.first)

    def windows(self) -> Iterator[tuple[Window, BatchCuts]]:
        """Yield each window with its cuts. A batch that a window leaves short, the next fills."""
        steps, done = self.steps, 0
        for window, start, used in self.lane.windows(
            steps.rows_before(self.first), steps.row_count
        ):
            if self.stride > 1:
                places = as_array(used)
                places = places[(steps.steps_at(start + places) - self.first) % self.stride == 0]
                window, used = Window([pick(window.pieces[0], places)], None), range(len(places))
            if used:
                yield window, BatchCuts(self.given, done, used)
                done += len(used)
