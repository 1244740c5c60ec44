"""Dividing chunks among ranks or workers, to the row.

The chunks are dealt into one hand for each taker, and the hands laid end to end make a line of
rows. A share is a run of that line: nearly one hand, and a little of its neighbour.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from chunkflow.plans.chunking import Chunking, Chunks
from chunkflow.plans.permutation import Integers, random_keys
from chunkflow.plans.regions import ceil_div
from chunkflow.plans.rows import Rows


@dataclass(frozen=True, eq=False)
class Share(Chunks):
    """Some of the chunks of `whole`, a few of them only in part."""

    whole: Chunks
    numbers: Integers
    counts: Integers
    parts: NDArray[np.object_]
    """The rows of each chunk that is here in part, and None for the others."""

    @classmethod
    def of(cls, chunks: Chunks, picks: Integers) -> "Share":
        if isinstance(chunks, Share):
            numbers, parts = chunks.numbers[picks], chunks.parts[picks]
            return cls(chunks.whole, numbers, chunks.counts[picks], parts)
        return cls(chunks, picks, chunks.sizes(picks), np.empty(len(picks), object))

    @classmethod
    def joining(cls, shares: Sequence["Share"]) -> "Share":
        columns = zip(*((each.numbers, each.counts, each.parts) for each in shares), strict=True)
        return cls(shares[0].whole, *map(np.concatenate, columns))

    @property
    def row_count(self) -> int:
        return int(self.counts.sum())

    @property
    def most_rows(self) -> int:
        return self.whole.most_rows

    def __len__(self) -> int:
        return len(self.numbers)

    def sizes(self, chunks: Integers) -> Integers:
        return self.counts[chunks]

    def pieces(self, chunks: Integers) -> list[Rows]:
        pairs = zip(self.whole.pieces(self.numbers[chunks]), self.parts[chunks], strict=True)
        return [rows if part is None else part for rows, part in pairs]

    def narrow(self, chunk: int, kept: slice | NDArray[np.bool_]) -> None:
        """Keep only some rows of a chunk. This is for a share that is still being made."""
        (rows,) = self.pieces(np.array([chunk]))
        self.parts[chunk] = rows[kept] if isinstance(kept, slice) else np.asarray(rows)[kept]
        self.counts[chunk] = len(self.parts[chunk])

    def between(self, start: int, stop: int) -> "Share":
        """Return a run of the rows, as the chunks lie."""
        ends = np.cumsum(self.counts)
        starts = ends - self.counts
        picks = np.flatnonzero(np.maximum(starts, start) < np.minimum(ends, stop))
        run = Share.of(self, picks)
        for edge in np.flatnonzero((starts[picks] < start) | (ends[picks] > stop)).tolist():
            first = int(starts[picks[edge]])
            run.narrow(edge, slice(max(0, start - first), stop - first))
        return run

    def in_stored_order(self) -> "Share":
        return Share.of(self, np.argsort(self.numbers, kind="stable"))


class ChunkLine:
    """Hands of chunks, end to end. Only those that a share reaches into are ever made."""

    def __init__(self, hand_rows: Sequence[int], hand: Callable[[int], Share]) -> None:
        self._starts = np.cumsum([0, *hand_rows])
        self._hand = cache(hand)

    @property
    def row_count(self) -> int:
        return int(self._starts[-1])

    def share(self, start: int, stop: int) -> Share:
        first = int(np.searchsorted(self._starts[1:-1], start, "right"))
        hands = range(first, max(first + 1, int(np.searchsorted(self._starts, stop))))
        offset = int(self._starts[first])
        joined = Share.joining([self._hand(number) for number in hands])
        return joined.between(start - offset, stop - offset).in_stored_order()


def deal(chunks: Chunks, hands: int, key: int) -> ChunkLine:
    """Give each hand one chunk in every `hands`, so that all are spread evenly over the data."""
    rounds = ceil_div(len(chunks), hands)
    turns = (random_keys(key, rounds) % np.uint64(hands)).view(np.int64)

    def hand(number: int) -> Share:
        picks = np.arange(rounds) * hands + (number + turns) % hands
        return Share.of(chunks, picks[picks < len(chunks)])

    # Each hand has a full chunk of each round, less what the few others lack.
    short = chunks.maybe_short()
    lacking = np.append(short, np.arange(len(chunks), rounds * hands))
    lacks = np.full(len(lacking), chunks.most_rows)
    lacks[: len(short)] -= chunks.sizes(short)
    hand_rows = np.full(hands, rounds * chunks.most_rows)
    np.subtract.at(hand_rows, (lacking - turns[lacking // hands]) % hands, lacks)
    return ChunkLine(hand_rows.tolist(), hand)


def line_up(chunks: Chunking, hands: int) -> ChunkLine:
    """Give each hand a run of chunks, so that the line has the rows in their order."""
    bounds = np.arange(hands + 1) * len(chunks) // hands

    def hand(number: int) -> Share:
        return Share.of(chunks, np.arange(bounds[number], bounds[number + 1]))

    return ChunkLine(np.diff(chunks.starts(bounds)).tolist(), hand)
