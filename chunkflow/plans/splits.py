"""Dividing a dataset at random into disjoint parts."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from chunkflow.plans.permutation import Integers, derive_key, permutation
from chunkflow.plans.rows import Rows, as_array, pick


def split_by_row(rows: Rows, fractions: Sequence[float], seed: int) -> list[Rows]:
    return [pick(rows, positions) for positions in _deal(len(rows), fractions, seed)]


def split_by_chunk(
    rows: Rows, chunk_rows: int, fractions: Sequence[float], seed: int
) -> list[Rows]:
    numbers = as_array(rows)
    chunks = numbers // chunk_rows
    present = np.unique(chunks)
    return [
        numbers[np.isin(chunks, present[part])] for part in _deal(len(present), fractions, seed)
    ]


def split_by_group(
    rows: Rows, groups: Integers, fractions: Sequence[float], seed: int
) -> list[Rows]:
    """Keep groups, numbered from 0, whole, and bring each part's rows nearest to its due."""
    sizes = np.bincount(groups)
    order = permutation(len(sizes), derive_key("groups", seed))
    middles = np.cumsum(sizes[order]) - sizes[order] / 2
    ends = np.searchsorted(middles, np.cumsum(fractions) / sum(fractions) * len(rows))
    parts, start = np.empty(len(sizes), np.int64), 0
    for part, end in enumerate(ends.tolist()):
        # A large group must not leave another part with none.
        left_for_others = len(sizes) - sum(map(bool, fractions[part + 1 :]))
        stop = max(start, min(max(end, start + 1), left_for_others)) if fractions[part] else start
        parts[order[start:stop]], start = part, stop
    return [pick(rows, np.flatnonzero(parts[groups] == part)) for part in range(len(fractions))]


def _deal(count: int, fractions: Sequence[float], seed: int) -> list[Integers]:
    """Share out the numbers below `count`. Each part is sorted, and within one of its due."""
    order = permutation(count, derive_key("split", seed))
    ends = np.rint(np.cumsum(fractions) / sum(fractions) * count).astype(int)
    return [np.sort(order[start:stop]) for start, stop in pairwise([0, *ends])]
