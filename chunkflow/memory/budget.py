"""The memory budget, as users give it."""

import re
from typing import Any
from weakref import WeakValueDictionary

from chunkflow.base.errors import UsageError
from chunkflow.base.sizes import format_size, parse_size
from chunkflow.memory.ledger import Ledger
from chunkflow.memory.neighbours import local_ranks

DEFAULT_BUDGET = "1GiB"
_PERCENTAGE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")


class MemoryBudget:
    """A limit on memory that several datasets can share, as their `memory_budget`.

    Parameters
    ----------
    size
        A number of bytes, a size such as "8GiB", or a percentage such as "25%" of the memory of
        the machine or container, which the local ranks of a distributed run divide.

    Raises
    ------
    UsageError
        The size is none of those.

    Examples
    --------
    >>> budget = chunkflow.MemoryBudget("64MiB")
    >>> ds = chunkflow.open_dataset("data.h5", memory_budget=budget)
    >>> budget.nbytes, budget.reserved_bytes
    (67108864, 0)
    """

    def __init__(self, size: int | str = DEFAULT_BUDGET) -> None:
        self._ledger = _ledger_for(size)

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
        """What the cache holds. It gives way to reads."""
        return self._ledger.cached


def ledger_of(budget: MemoryBudget | int | str) -> Ledger:
    """Return the accounts behind a `memory_budget` argument."""
    return (budget if isinstance(budget, MemoryBudget) else MemoryBudget(budget))._ledger


class _MachineLedger(Ledger):
    """A rank's part of a limit for the machine. A launcher may start ranks after this is made."""

    def __init__(self, shared: int, ranks: int = 1, name: str | None = None) -> None:
        self._shared, self._ranks = shared, max(ranks, local_ranks())
        super().__init__(shared // self._ranks, name)
        _machine_ledgers[self._name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        self._count_ranks()  # a spawned worker cannot ask torch.distributed
        return _unpickle, (self._shared, self._ranks, self._name)

    @property
    def limit(self) -> int:
        self._count_ranks()
        return super().limit

    def _count_ranks(self) -> None:
        if self._ranks == 1 and (ranks := local_ranks()) > 1:
            self._ranks = ranks
            self.resize(self._shared // ranks)


_machine_ledgers: WeakValueDictionary[str, Ledger] = WeakValueDictionary()


def _unpickle(shared: int, ranks: int, name: str) -> Ledger:
    return _machine_ledgers.get(name) or _MachineLedger(shared, ranks, name)


def _ledger_for(size: object) -> Ledger:
    if not isinstance(size, str) or not (match := _PERCENTAGE.fullmatch(size)):
        return Ledger(parse_size(size, "memory_budget"))
    if not 0 < float(match[1]) <= 100:
        raise UsageError(f"memory_budget is {size!r}. Give a percentage above 0 and up to 100.")
    from distributed.system import memory_limit  # knows the limits of containers

    return _MachineLedger(int(memory_limit() * float(match[1]) / 100))
