"""The memory of a table's batches, which one pass leaves to the next while the budget has room."""

import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from chunkflow.memory.recycling import Allocate, Recycler, is_worth_recycling
from chunkflow.reading.table import Table


class Spares:
    """Enter it before the pass's reservation, which would otherwise push out what was left."""

    def __init__(self, table: Table, allocate: Allocate | None, *, are_kept: bool) -> None:
        self._table, self._allocate, self._are_kept = table, allocate, are_kept
        self._recyclers: dict[str, Recycler] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        left = self._table.ledger.take_spare(self._table.cache_owner)
        self._recyclers = left if isinstance(left, dict) else {}
        return self

    def recyclers(
        self, batch_rows: int, most: int, dense: Mapping[str, np.dtype[Any]]
    ) -> dict[str, Recycler]:
        """Return one for each column that is large in a batch."""
        left, self._recyclers = self._recyclers, {}
        for name, array in self._table.arrays.items():
            dtype = dense.get(name, array.dtype)
            wanted = self._table.shown_shape(name, batch_rows), dtype, most, self._allocate
            if (old := left.get(name)) and (old.shape, old.dtype, old.most, old.allocate) == wanted:
                self._recyclers[name] = old
            elif is_worth_recycling(*wanted[:2]):
                self._recyclers[name] = Recycler(*wanted)
        return self._recyclers

    def __exit__(self, *_: object) -> None:
        # After a fork, a thread that the child lacks may hold their locks.
        if self._are_kept and self._recyclers and self._process == os.getpid():
            nbytes = sum(recycler.nbytes for recycler in self._recyclers.values())
            self._table.ledger.keep_spare(self._table.cache_owner, self._recyclers, nbytes)
