"""Overlapping runs of rows. A sequence is known by its first row, and none is ever stored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chunkflow.plans.permutation import Integers, Labels
from chunkflow.plans.regions import strips
from chunkflow.plans.rows import Rows, as_array, is_run, runs_of


def sequence_starts(rows: Rows, length: int, step: int, groups: Sequence[Labels] = ()) -> Rows:
    """Return the first rows of sequences, none of which spans a gap or a change of any group."""
    if is_run(rows) and not groups:
        return rows[: max(0, len(rows) - length + 1) : step]
    firsts, lengths = stretches(rows, groups, length)
    return runs_of(rows, firsts, (lengths - length) // step + 1, step)


def stretches(rows: Rows, groups: Sequence[Labels], least: int = 1) -> tuple[Integers, Integers]:
    """Return the positions and lengths of the runs that have no gap, and no change of any group."""
    if is_run(rows) and not groups and len(rows) >= least:
        return np.zeros(1, np.int64), np.array([len(rows)])
    runs, begun = [], 0
    for strip in strips(len(rows)):
        reach = slice(strip.start, strip.stop + 1)
        is_last = np.diff(as_array(rows[reach])) != 1
        for labels in groups:
            is_last |= np.diff(labels[reach]) != 0
        is_last = np.append(is_last, True)[: strip.stop - strip.start]
        bounds = np.append(begun, strip.start + 1 + np.flatnonzero(is_last))
        lengths, begun = np.diff(bounds), int(bounds[-1])
        runs.append(np.stack([bounds[:-1], lengths])[:, lengths >= least])
    firsts, lengths = np.concatenate([np.empty((2, 0), np.int64), *runs], axis=1)
    return firsts, lengths


class Neighbourhood(NamedTuple):
    """The rows at some offsets from each. One past the end of its stretch is the last of that."""

    offsets: Integers
    firsts: Integers
    """Of the stretches, ascending."""
    stops: Integers

    def rows(self, numbers: Integers) -> Integers:
        own = np.maximum(np.searchsorted(self.firsts, numbers, "right") - 1, 0)[:, None]
        wanted = numbers[:, None] + self.offsets
        return np.asarray(wanted.clip(self.firsts[own], self.stops[own] - 1))


def cover(starts: Rows, length: int) -> tuple[Rows, Integers]:
    """Return the rows of some sequences, each once and ascending, and where each begins there."""
    numbers = as_array(starts)
    if not len(numbers):
        return numbers, numbers
    firsts = numbers if isinstance(starts, range) else np.unique(numbers)
    counts = np.append(np.minimum(np.diff(firsts), length), length)
    span = range(int(firsts[0]), int(firsts[-1]) + length)
    if counts.sum() == len(span):
        return span, numbers - span.start
    rows = np.repeat(firsts, counts) + _numbered_runs(counts)
    return rows, np.searchsorted(rows, numbers)


def enclose(starts: Rows, length: int) -> tuple[Rows, Integers]:
    """As `cover`, for some ascending sequences, but with the rows in the gaps between them."""
    numbers = as_array(starts)
    return range(int(numbers[0]), int(numbers[-1]) + length), numbers - numbers[0]


def _numbered_runs(counts: Integers) -> Integers:
    """Turn [2, 3] into [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
