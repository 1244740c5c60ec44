"""Ordering a window so that rows of like length share a batch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from chunkflow.plans.permutation import Integers, derive_key, permutation
from chunkflow.plans.rows import Rows

Lengths = Callable[[Sequence[Rows]], Integers]
"""Gives the length of each row of some pieces."""


class Bucketing(NamedTuple):
    """How one window falls into batches."""

    lengths_of: Lengths | None
    """None on its way to a Dask worker, which has its own."""
    batch_rows: int
    drops_tail: bool
    """Whether the rows after the last whole batch are left out, so that any should be."""
    head: int = 0
    """The rows that finish the batch of the window before."""

    def regroup(self, shuffled: Integers, pieces: Sequence[Rows], key: int) -> Integers:
        """Sort a shuffled order by length, and shuffle the batches that it is then cut into."""
        assert self.lengths_of
        head = min(self.head, len(shuffled))
        count, tail = divmod(len(shuffled) - head, self.batch_rows)
        kept, dropped = np.split(shuffled, [len(shuffled) - tail * self.drops_tail])
        by_length = kept[np.argsort(self.lengths_of(pieces)[kept], kind="stable")]
        # The batch that two windows share has rows of middling length from both.
        lengths = [count // 2 * self.batch_rows, head, tail - len(dropped)]
        short, first, last, long = np.split(by_length, np.cumsum(lengths))
        batches = np.concatenate([short, long]).reshape(count, self.batch_rows)
        mixed = batches[permutation(count, derive_key("buckets", key))]
        return np.concatenate([first, mixed.reshape(-1), last, dropped])
