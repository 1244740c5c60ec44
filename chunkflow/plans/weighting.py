"""Drawing rows by weight, chunk by chunk.

Each epoch shares its rows out among the chunks by their weight, and each chunk's among its rows. At
both levels the draws are evenly spaced, so a row comes about as often as is due in every epoch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkflow.base.errors import UsageError
from chunkflow.plans.chunking import Chunking, Chunks
from chunkflow.plans.permutation import Integers, Labels, derive_key, permutation, random_keys
from chunkflow.plans.regions import ceil_div, strips
from chunkflow.plans.rows import Rows, as_array, count_below, pick

Floats = NDArray[np.float64]

# Whole numbers of these parts of a row add up exactly, on every machine.
_PARTS = 2**20
# A chunk that is due more rows than this many full ones is drawn from in several windows.
_MOST_EXCESS = 2


def label_totals(labels: Labels, weights: Callable[[slice], Floats | float]) -> Floats:
    totals = np.zeros(int(labels.max()) + 1 if len(labels) else 0)
    for strip in strips(len(labels)):
        np.add.at(totals, labels[strip], weights(strip))
    return totals


class Mixture(NamedTuple):
    """Parts that lie end to end, and a share of each epoch or a factor for each."""

    starts: Integers
    shares: Floats

    def parts_of(self, positions: range) -> Integers:
        return np.searchsorted(self.starts, as_array(positions), "right") - 1


@dataclass(frozen=True, eq=False)
class Weights:
    """A weight of at most 1 for each row, worked out from what was given as it is asked for.

    Seeded orders depend on every bit of these, and so on the order of the divisions.
    """

    given: NDArray[Any]
    most_given: float
    labels: Labels | None = None
    totals: Floats | None = None
    """Of each label."""
    most_balanced: float = 1.0
    factors: Mixture | None = None
    """With these, the draws from a chunk are evenly spaced over all its visits too."""

    @classmethod
    def of(cls, given: NDArray[Any], labels: Labels | None = None) -> "Weights":
        """With labels, scale the weights so that each label has the same total."""
        weights = cls(given, float(given.max()))  # so that no sum overflows
        if labels is None:
            return weights
        totals = label_totals(labels, weights.__getitem__)
        weights = replace(weights, labels=labels, totals=np.where(totals > 0, totals, 1))
        return replace(weights, most_balanced=max(weights[s].max() for s in strips(len(given))))

    def __len__(self) -> int:
        return len(self.given)

    def __getitem__(self, rows: slice) -> Floats:
        weights = self.given[rows].astype(np.float64) / self.most_given
        if self.labels is not None and self.totals is not None:
            weights = weights / self.totals[self.labels[rows]] / self.most_balanced
        if self.factors:
            weights *= self.factors.shares[self.factors.parts_of(range(len(self))[rows])]
        return weights

    @classmethod
    def mixed(cls, weights: "Weights | None", ascending: Rows, mixture: Mixture) -> "Weights":
        """Scale the weights of each part so that it has its share."""
        weights = weights or cls.of(np.broadcast_to(True, len(ascending)))
        starts = count_below(ascending, mixture.starts)
        if weights.labels is not None and weights.totals is not None:  # balance each part by itself
            count = len(weights.totals)
            labels = weights.labels.astype(np.min_scalar_type(count * len(starts)))
            for start in starts[1:].tolist():
                labels[start:] += count
            weights = cls.of(weights.given, labels)
        totals = np.diff(weights.totals_before(np.append(starts, len(ascending))))
        if len(empty := np.flatnonzero((totals <= 0) & (mixture.shares > 0))):
            raise UsageError(
                f"Dataset {empty[0]} of concat has a share, but no row here that could be drawn. "
                "Take the subsets first, and give shares only to those with rows."
            )
        factors = mixture.shares / np.where(totals > 0, totals, 1)
        return replace(weights, factors=Mixture(starts, factors / factors.max()))

    def reordered(self, order: slice | Integers) -> "Weights":
        labels = None if self.labels is None else self.labels[order]
        return replace(self, given=self.given[order], labels=labels)

    def totals_before(self, ascending: Integers) -> Floats:
        """Return the sum of the weights before each of some positions."""
        totals, total = np.empty(len(ascending)), 0.0
        for strip in strips(len(self)):
            sums = np.cumsum(np.append(total, self[strip]))
            own = slice(*np.searchsorted(ascending, [strip.start, strip.stop + 1]))
            totals[own], total = sums[ascending[own] - strip.start], sums[-1]
        return totals


class Weighting:
    """The part that all epochs share, so that each rank keeps its chunks.

    `weights` has one for each of the chunking's rows. An epoch has as many rows as that.
    """

    def __init__(self, chunking: Chunking, weights: Weights) -> None:
        self.chunking, self.weights = chunking, weights
        totals = weights.totals_before(chunking.starts(np.arange(len(chunking) + 1)))
        ends = totals / totals[-1]
        dues = np.diff(np.rint(ends * len(weights) * _PARTS).astype(np.int64))
        self.most_rows = min(ceil_div(int(dues.max()), _PARTS), _MOST_EXCESS * chunking.most_rows)
        visits = -(-dues // (self.most_rows * _PARTS))
        self.homes = np.repeat(np.arange(len(dues)), visits)
        """The chunk that each visit draws from."""
        self.visits, self._chunk_dues = visits[self.homes], dues
        self.nth = np.arange(len(self.homes)) - (np.cumsum(visits) - visits)[self.homes]
        self._dues = (dues[self.homes] + self.nth) // self.visits

    def __len__(self) -> int:
        return len(self.homes)

    def draws(self, seed: int | None, epoch: int) -> "Draws":
        key = derive_key("draws", seed, epoch)
        if self.weights.factors:
            return self._even_draws(key)
        order = permutation(len(self), derive_key("order", key))
        counts = np.empty(len(self), np.int64)
        counts[order] = np.diff((np.cumsum(self._dues[order]) + key % _PARTS) // _PARTS, prepend=0)
        return Draws(self, counts, _phases(key, len(self)))

    def _even_draws(self, key: int) -> "Draws":
        """A chunk has one run of evenly spaced draws, which its visits take in turn."""
        totals = np.diff((np.cumsum(self._chunk_dues) + key % _PARTS) // _PARTS, prepend=0)
        totals, phases = totals[self.homes], _phases(key, len(totals))[self.homes]
        counts = (totals + self.visits - 1 - self.nth) // self.visits
        spacings = self.visits / np.maximum(1, totals)
        return Draws(self, counts, (self.nth + phases) / self.visits, spacings)


def _phases(key: int, count: int) -> Floats:
    return (random_keys(key, count) >> np.uint64(11)) / 2**53


@dataclass(frozen=True, eq=False)
class Draws(Chunks):
    """The rows of one epoch. Each of its chunks is a visit to a stored one."""

    weighting: Weighting
    counts: Integers
    phases: Floats
    """Where each visit's first draw falls, from 0 up to 1."""
    spacings: Floats | None = None
    """Of each visit's draws, as a share of its chunk's weight. By default they span just that."""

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
        return list(map(self._draw, starts, stops, chunks))

    def _draw(self, start: int, stop: int, visit: int) -> Rows:
        totals, count = np.cumsum(self.weighting.weights[start:stop]), self.counts[visit]
        if self.spacings is None:
            spacing = totals[-1] / max(1, count)
        else:
            spacing = totals[-1] * self.spacings[visit]
        points = (np.arange(count) + self.phases[visit]) * spacing
        # Rounding must not carry a point past the last row that has a weight.
        found = np.searchsorted(totals, np.minimum(points, np.nextafter(totals[-1], 0)), "right")
        return pick(self.weighting.chunking.rows, start + found)
