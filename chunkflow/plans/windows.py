"""The order in which one reader goes through its chunks: windows, and their cuts into batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from chunkflow.plans.chunking import Chunks
from chunkflow.plans.permutation import Integers, derive_key, permutation, permute, random_keys
from chunkflow.plans.regions import ceil_div
from chunkflow.plans.rows import Rows, as_array, joined, pick
from chunkflow.plans.sequences import cover, enclose
from chunkflow.plans.shares import Share
from chunkflow.plans.steps import Steps

_CHUNKS_PLANNED_AT_ONCE = 2048


@dataclass(frozen=True)
class Window:
    """Rows that are in memory together, laid out piece after piece."""

    pieces: list[Rows]
    shuffle_key: int | None
    places: Integers | None = None
    """Where each sequence begins, if the window gives sequences."""

    def __len__(self) -> int:
        return sum(map(len, self.pieces)) if self.places is None else len(self.places)

    def order(self) -> Integers | None:
        """Return the window's positions in the order of delivery, or None if that is as it lies."""
        if self.shuffle_key is None:
            return self.places
        order = permutation(len(self), self.shuffle_key)
        return order if self.places is None else self.places[order]

    def of_sequences(self, length: int, *, with_gaps: bool = False) -> "Window":
        """Return the window with the rows that follow each of its own, those of a piece once."""
        pieces, places, offset = [], [], 0
        for starts in self.pieces:
            rows, own_places = (enclose if with_gaps else cover)(starts, length)
            pieces.append(rows)
            places.append(own_places + offset)
            offset += len(rows)
        return Window(pieces, self.shuffle_key, np.concatenate(places))

    def row_numbers(self, out: Integers) -> None:
        offset = 0
        for piece in self.pieces:
            out[offset : offset + len(piece)] = as_array(piece)
            offset += len(piece)

    def rows(self) -> Integers:
        """Return the rows' own numbers, in the order of delivery."""
        rows, order = np.empty(sum(map(len, self.pieces)), np.int64), self.order()
        self.row_numbers(rows)
        return rows if order is None else rows.take(order)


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
class Lane:
    """One epoch's order of the chunks that a reader owns in every epoch."""

    chunks: Chunks
    window_chunks: int
    key: int | None
    """None keeps the rows in order."""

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

    def _window(self, number: int, chunks: Integers) -> Window:
        pieces = [piece for piece in self.chunks.pieces(chunks) if len(piece)]
        if self.key is None:
            return Window([joined(pieces)], None)
        return Window(pieces, self._row_key(number))

    def _row_key(self, number: int) -> int:
        return derive_key("rows", self.key, number)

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
                yield self._window(number, chunks), run.start, used

    def rest(self, rows_done: int) -> Share:
        """Return what is left after the first rows of the order."""
        rest = Share.of(self.chunks, np.arange(len(self.chunks)))
        if self.key is None:
            return rest.between(rows_done, rest.row_count)
        for number, chunks, run in self._numbered():
            if run.stop <= rows_done:
                rest.counts[chunks] = 0
                continue
            is_left = np.ones(len(run), bool)
            is_left[permutation(len(run), self._row_key(number))[: rows_done - run.start]] = False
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

    def windows(self) -> Iterator[tuple[Window, Iterator[BatchCut]]]:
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
                yield window, self._cuts(done, used)
                done += len(used)

    def _cuts(self, done: int, used: range) -> Iterator[BatchCut]:
        step = int(self.given.steps_at(np.array(done)))
        start, offset = used.start, done - self.given.rows_before(step)
        while start < used.stop:
            batch_rows = self.given.rows_in(step)
            stop = min(used.stop, start + batch_rows - offset)
            yield BatchCut(start, stop, offset, batch_rows)
            start, offset, step = stop, 0, step + 1
