"""The memory budget, as users give it."""

import os
import re

from chunkflow.errors import UsageError
from chunkflow.memory.ledger import Ledger
from chunkflow.sizes import format_size, parse_size

DEFAULT_BUDGET = "1GiB"
_PERCENTAGE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")


class MemoryBudget:
    """A limit on memory that several datasets can share, as their `memory_budget`.

    Parameters
    ----------
    size
        A number of bytes, a size such as "8GiB", or a percentage such as "25%" of the memory of
        the machine or container, which the local ranks of a distributed run divide.
    """

    def __init__(self, size: int | str = DEFAULT_BUDGET) -> None:
        self._ledger = Ledger(_parse_budget(size))

    def __repr__(self) -> str:
        return f"MemoryBudget({format_size(self.nbytes)!r})"

    @property
    def nbytes(self) -> int:
        """The limit; in a worker of a DataLoader, its share."""
        return self._ledger.limit

    @property
    def reserved_bytes(self) -> int:
        """What running reads hold: windows, prefetch, queued batches and indexes."""
        return self._ledger.reserved

    @property
    def cached_bytes(self) -> int:
        return self._ledger.cached


def ledger_of(budget: MemoryBudget | int | str) -> Ledger:
    """Return the accounts behind a `memory_budget` argument."""
    return (budget if isinstance(budget, MemoryBudget) else MemoryBudget(budget))._ledger


def _parse_budget(size: object) -> int:
    if not isinstance(size, str) or not (match := _PERCENTAGE.fullmatch(size)):
        return parse_size(size, "memory_budget")
    if not 0 < float(match[1]) <= 100:
        raise UsageError(f"memory_budget is {size!r}. Give a percentage above 0 and up to 100.")
    from distributed.system import memory_limit  # knows the limits of containers

    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(memory_limit() * float(match[1]) / 100) // max(
        1, int(ranks) if ranks.isdigit() else 1
    )
