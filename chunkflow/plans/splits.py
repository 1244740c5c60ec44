"""Dividing a dataset at random into disjoint parts."""

from collections.abc import Iterator, Sequence

import numpy as np

from chunkflow.plans.permutation import Labels, derive_key, permutation, shares_of_permutation
from chunkflow.plans.regions import strips
from chunkflow.plans.rows import Rows, block_starts, in_stored_order, parts_of, runs_of
from chunkflow.plans.weighting import label_totals


def split_by_row(rows: Rows, fractions: Sequence[float], seed: int) -> list[Rows]:
    return parts_of(rows, _deal(len(rows), fractions, seed), len(fractions))


def split_by_chunk(
    rows: Rows, chunk_rows: int, fractions: Sequence[float], seed: int
) -> list[Rows]:
    if not len(rows):
        return [rows] * len(fractions)
    ascending = in_stored_order(rows)
    starts = block_starts(ascending, chunk_rows)
    parts = np.concatenate(list(_deal(len(starts), fractions, seed)))
    if isinstance(rows, np.ndarray):
        firsts = np.asarray(ascending)[starts]
        own = (parts[np.searchsorted(firsts, rows[s], "right") - 1] for s in strips(len(rows)))
        return parts_of(rows, own, len(fractions))
    counts = np.diff(starts, append=len(rows))
    if ascending is not rows:
        starts, counts, parts = (len(rows) - starts - counts)[::-1], counts[::-1], parts[::-1]
    return [runs_of(rows, starts[parts == n], counts[parts == n]) for n in range(len(fractions))]


def split_by_group(rows: Rows, groups: Labels, fractions: Sequence[float], seed: int) -> list[Rows]:
    """Keep groups, numbered from 0, whole, and bring each part's rows nearest to its due."""
    sizes = label_totals(groups, lambda strip: 1.0)
    order = permutation(len(sizes), derive_key("groups", seed))
    middles = np.cumsum(sizes[order]) - sizes[order] / 2
    ends = np.searchsorted(middles, np.cumsum(fractions) / sum(fractions) * len(rows))
    parts, start = np.empty(len(sizes), np.min_scalar_type(len(fractions))), 0
    for part, end in enumerate(ends.tolist()):
        # A large group must not leave another part with none.
        left_for_others = len(sizes) - sum(map(bool, fractions[part + 1 :]))
        stop = max(start, min(max(end, start + 1), left_for_others)) if fractions[part] else start
        parts[order[start:stop]], start = part, stop
    return parts_of(rows, (parts[groups[strip]] for strip in strips(len(rows))), len(fractions))


def _deal(count: int, fractions: Sequence[float], seed: int) -> Iterator[Labels]:
    """Yield the part of each of `count` items, in strips. Each part is within one of its due."""
    ends = np.rint(np.cumsum(fractions) / sum(fractions) * count).astype(np.int64)
    return shares_of_permutation(count, derive_key("split", seed), ends)
