"""The order of an epoch: which rows form each window, and which part of a window each batch.

Everything follows from the numbers given here, and is computed one window at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from chunkflow.plans.chunking import Chunking
from chunkflow.plans.permutation import Integers, derive_key, permutation, permute, random_keys
from chunkflow.plans.regions import ceil_div
from chunkflow.plans.rows import Rows, as_array


@dataclass(frozen=True)
class Window:
    """Rows that are in memory together, laid out piece after piece."""

    pieces: list[Rows]
    shuffle_key: int | None

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def order(self) -> Integers | None:
        """Return the window's positions in the order of delivery, or None if that is as it lies."""
        return None if self.shuffle_key is None else permutation(len(self), self.shuffle_key)

    def row_numbers(self, out: Integers) -> None:
        offset = 0
        for piece in self.pieces:
            out[offset : offset + len(piece)] = as_array(piece)
            offset += len(piece)

    def rows_of(self, cut: "Cut") -> Integers:
        rows = np.concatenate([as_array(piece) for piece in self.pieces])
        order = self.order()
        return (rows if order is None else rows[order])[cut.start : cut.stop]


class Cut(NamedTuple):
    """The run of a window's order from `start` to `stop`, which goes to a batch at `offset`."""

    start: int
    stop: int
    offset: int
    batch_rows: int

    @property
    def ends_batch(self) -> bool:
        return self.offset + self.stop - self.start == self.batch_rows


@dataclass(frozen=True)
class EpochPlan:
    """One pass over a lane: the chunks that one reader owns in every epoch."""

    chunking: Chunking
    window_chunks: int
    batch_rows: int
    drop_last: bool = False
    seed: int | None = None
    """None keeps the rows in order."""
    epoch: int = 0

    @property
    def row_count(self) -> int:
        rows = len(self.chunking.rows)
        return rows - rows % self.batch_rows if self.drop_last else rows

    @property
    def batch_count(self) -> int:
        return ceil_div(self.row_count, self.batch_rows)

    @property
    def most_window_rows(self) -> int:
        return min(self.window_chunks * self.chunking.chunk_rows, len(self.chunking.rows))

    @cached_property
    def window_count(self) -> int:
        return ceil_div(len(self.chunking), self.window_chunks)

    def window(self, number: int) -> Window:
        if self.seed is None:
            first = np.array([number * self.window_chunks])
            stop = np.minimum(first + self.window_chunks, len(self.chunking))
            return Window(self.chunking.pieces(first, stop), None)
        chunks = self._stratified_chunks(number, self.seed)
        key = derive_key("rows", self.seed, self.epoch, number)
        return Window(self.chunking.pieces(chunks, chunks + 1), key)

    def _stratified_chunks(self, number: int, seed: int) -> Integers:
        """Draw one chunk from each stretch of the data, so that sorted data mixes well too.

        A stretch has one chunk for each window, and deals them out in an order of its own.
        """
        firsts = np.arange(0, len(self.chunking), self.window_count)
        keys = random_keys(derive_key("chunks", seed, self.epoch), len(firsts))
        chunks = firsts + permute(np.full(len(firsts), number), self.window_count, keys)
        return chunks[chunks < len(self.chunking)]

    def windows(self) -> Iterator[tuple[Window, Iterator[Cut]]]:
        """Yield each window with its cuts. A batch that a window leaves short, the next fills."""
        done = 0
        for number in range(self.window_count):
            if done == self.row_count:
                return
            window = self.window(number)
            used = min(len(window), self.row_count - done)
            yield window, self._cuts(done, used)
            done += used

    def _cuts(self, done: int, count: int) -> Iterator[Cut]:
        start = 0
        while start < count:
            offset = (done + start) % self.batch_rows
            batch_rows = min(self.batch_rows, self.row_count - (done + start - offset))
            stop = min(count, start + batch_rows - offset)
            yield Cut(start, stop, offset, batch_rows)
            start = stop
