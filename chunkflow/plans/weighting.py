"""Drawing rows by weight, chunk by chunk.

Each epoch shares its rows out among the chunks by their weight, and each chunk's among its rows. At
both levels the draws are evenly spaced, so a row comes about as often as is due in every epoch.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chunkflow.plans.chunking import Chunking, Chunks
from chunkflow.plans.permutation import Integers, derive_key, permutation, random_keys
from chunkflow.plans.regions import ceil_div
from chunkflow.plans.rows import Rows, pick

Weights = NDArray[np.float64]

# Whole numbers of these parts of a row add up exactly, on every machine.
_PARTS = 2**20
# A chunk that is due more rows than this many full ones is drawn from in several windows.
_MOST_EXCESS = 2


def balanced(labels: Integers, weights: Weights) -> Weights:
    """Scale weights so that each label, numbered from 0, has the same total."""
    totals = np.bincount(labels, weights)
    return weights / np.where(totals > 0, totals, 1)[labels]


class Weighting:
    """The part that all epochs share, so that each rank keeps its chunks.

    `weights` has one for each of the chunking's rows. An epoch has as many rows as that.
    """

    def __init__(self, chunking: Chunking, weights: Weights) -> None:
        self.chunking, self.weights = chunking, weights / weights.max()
        totals = np.append(0, np.cumsum(self.weights))
        ends = totals[chunking.starts(np.arange(len(chunking) + 1))] / totals[-1]
        dues = np.diff(np.rint(ends * len(weights) * _PARTS).astype(np.int64))
        self.most_rows = min(ceil_div(int(dues.max()), _PARTS), _MOST_EXCESS * chunking.most_rows)
        visits = -(-dues // (self.most_rows * _PARTS))
        self.homes = np.repeat(np.arange(len(dues)), visits)
        """The chunk that each visit draws from."""
        nth = np.arange(len(self.homes)) - (np.cumsum(visits) - visits)[self.homes]
        self._dues = (dues[self.homes] + nth) // visits[self.homes]

    def __len__(self) -> int:
        return len(self.homes)

    def draws(self, seed: int | None, epoch: int) -> "Draws":
        key = derive_key("draws", seed, epoch)
        order = permutation(len(self), derive_key("order", key))
        counts = np.empty(len(self), np.int64)
        counts[order] = np.diff((np.cumsum(self._dues[order]) + key % _PARTS) // _PARTS, prepend=0)
        return Draws(self, counts, (random_keys(key, len(self)) >> np.uint64(11)) / 2**53)


@dataclass(frozen=True, eq=False)
class Draws(Chunks):
    """The rows of one epoch. Each of its chunks is a visit to a stored one."""

    weighting: Weighting
    counts: Integers
    phases: Weights
    """Where each visit's first draw falls, from 0 up to 1."""

    @property
    def row_count(self) -> int:
        return len(self.weighting.weights)

    @property
    def most_rows(self) -> int:
        return self.weighting.most_rows

    def __len__(self) -> int:
        return len(self.counts)

    def sizes(self, chunks: Integers) -> Integers:
        return self.counts[chunks]

    def pieces(self, chunks: Integers) -> list[Rows]:
        chunking, homes = self.weighting.chunking, self.weighting.homes[chunks]
        starts, stops = chunking.starts(homes).tolist(), chunking.starts(homes + 1).tolist()
        return list(map(self._draw, starts, stops, self.counts[chunks], self.phases[chunks]))

    def _draw(self, start: int, stop: int, count: int, phase: float) -> Rows:
        totals = np.cumsum(self.weighting.weights[start:stop])
        points = (np.arange(count) + phase) * (totals[-1] / max(1, count))
        # Rounding must not carry a point past the last row that has a weight.
        found = np.searchsorted(totals, np.minimum(points, np.nextafter(totals[-1], 0)), "right")
        return pick(self.weighting.chunking.rows, start + found)
