"""Cutting a dataset into consecutive parts."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from chunkflow.plans.permutation import derive_key, permute
from chunkflow.plans.regions import ceil_div


@dataclass(frozen=True)
class PartitionPlan:
    """Which rows each partition has, and the order in which they come."""

    length: int
    count: int
    rows: int | None = None
    """The length of all parts but the last. None makes parts that differ by at most a row."""
    seed: int | None = None
    """None keeps the parts in order."""

    @classmethod
    def of_rows(cls, length: int, rows: int, seed: int | None) -> Self:
        return cls(length, ceil_div(length, rows), rows, seed)

    @property
    def most_rows(self) -> int:
        return min(self.length, self.rows or ceil_div(self.length, max(1, self.count)))

    def part(self, position: int) -> range:
        """Return the rows of the part that comes at `position`."""
        number = position
        if self.seed is not None:
            key = np.array([derive_key("partitions", self.seed)], np.uint64)
            number = int(permute(np.array([position]), self.count, key)[0])
        if self.rows:
            return range(number * self.rows, min(self.length, (number + 1) * self.rows))
        return range(number * self.length // self.count, (number + 1) * self.length // self.count)
