"""How many rows each batch has, so that all ranks take the same number of steps."""

from dataclasses import dataclass

import numpy as np

from chunkflow.base.errors import UsageError, counted
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import ceil_div


@dataclass(frozen=True)
class Steps:
    """Some full batches, and then up to two short ones."""

    batch_rows: int
    full: int
    short: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.full + len(self.short)

    @property
    def row_count(self) -> int:
        return self.rows_before(len(self))

    def rows_before(self, step: int) -> int:
        return min(step, self.full) * self.batch_rows + sum(self.short[: max(0, step - self.full)])

    def rows_in(self, step: int) -> int:
        return self.batch_rows if step < self.full else self.short[step - self.full]

    def steps_at(self, positions: Integers) -> Integers:
        """Return the step that gives each of the rows at some positions."""
        last = len(self) - 1
        return np.where(positions < self.rows_before(last), positions // self.batch_rows, last)

    def every(self, stride: int, first: int) -> "Steps":
        """Return the steps `first`, `first + stride` and so on."""
        own = range(first, len(self), stride)
        short = (rows for step, rows in enumerate(self.short, self.full) if step in own)
        return Steps(self.batch_rows, len(range(first, self.full, stride)), tuple(short))


def rank_rows(rows: int, rank: int, ranks: int) -> range:
    """Return a rank's run of a line of rows. Any two differ in length by at most one."""
    return range(rank * rows // ranks, (rank + 1) * rows // ranks)


def rank_steps(rows: int, rank: int, ranks: int, batch_rows: int, *, drop_last: bool) -> Steps:
    own, fewest = len(rank_rows(rows, rank, ranks)), rows // ranks
    if drop_last:
        return Steps(batch_rows, fewest // batch_rows)
    count = ceil_div(ceil_div(rows, ranks), batch_rows)
    if fewest < count:
        raise UsageError(
            f"{counted(rows, 'row')} in batches of {batch_rows:,} cannot give each of {ranks:,} "
            "ranks the same number of steps. Use drop_last=True, which leaves out the rest."
        )
    if ceil_div(fewest, batch_rows) == count:
        full, rest = divmod(own, batch_rows)
        return Steps(batch_rows, full, (rest,) if rest else ())
    # Some ranks have one row too many for a step less. All halve their last rows, so that no
    # gradient comes from a single one.
    rest = own - (count - 2) * batch_rows
    return Steps(batch_rows, count - 2, (ceil_div(rest, 2), rest // 2))
