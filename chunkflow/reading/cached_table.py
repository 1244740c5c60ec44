"""A table that fits the cache is kept as whole arrays, so that batches need no window."""

import threading
from collections.abc import Iterable
from contextlib import nullcontext, suppress

import numpy as np

from chunkflow.memory.cache import CachePriority
from chunkflow.model.forms import Values
from chunkflow.plans.regions import ceil_div
from chunkflow.reading.column_reader import BlockMoves, ColumnReader
from chunkflow.reading.table import Table

_NUMBER = -1  # under which it lies among the blocks of the first column
# The numbers of a window's rows take the memory that is reserved for the rows themselves.
_LEAST_ROW_NBYTES = 16


class CachedTable:
    """The arrays fill as their blocks are needed. The cache counts all of them from the start."""

    def __init__(self, table: Table) -> None:
        self.arrays = table.empty(table.length)
        self._is_filled = {
            name: np.zeros(ceil_div(table.length, column.block_rows), bool)
            for name, column in table.columns.items()
        }
        self._turns = {
            name: threading.Lock() if table.is_shared(column) else nullcontext()
            for name, column in table.columns.items()
        }

    @classmethod
    def admit(cls, table: Table) -> None:
        """Put one into the cache, if there is room."""
        ledger, nbytes = table.ledger, sum(array.nbytes for array in table.arrays.values())
        # Remote blocks are better kept one by one, as that lets them come with their neighbours.
        is_suited = table.row_nbytes >= _LEAST_ROW_NBYTES and not table.costs.is_remote
        has_room = ledger.has_room_for_decoded and ledger.would_admit(
            nbytes, CachePriority.EACH_PASS
        )
        # The next pass may take more than this one, and would push out all of a larger table.
        is_safe = ledger.decoded_nbytes <= ledger.limit - ledger.first_offer
        if is_suited and has_room and is_safe and not cls.find(table):
            with suppress(MemoryError):  # the budget may be more than the system will give
                ledger.put(_owner(table), [(_NUMBER, cls(table), nbytes)], CachePriority.EACH_PASS)

    @staticmethod
    def find(table: Table) -> "CachedTable | None":
        """Look again for each read, as the cache may have had to let it go."""
        (found,) = table.ledger.get(_owner(table), [_NUMBER], CachePriority.RECENT)
        return found if isinstance(found, CachedTable) else None

    def missing(self, name: str, blocks: Iterable[BlockMoves]) -> list[BlockMoves]:
        is_filled = self._is_filled[name]
        return [block for block in blocks if not is_filled[block[0]]]

    def fill(self, reader: ColumnReader, blocks: list[BlockMoves]) -> None:
        column = reader.column
        with self._turns[column.name]:
            numbers = [number for number, _ in self.missing(column.name, blocks)]
            reader.count_hits(len(blocks) - len(numbers))
            # Each is decoded aside: another pass may have got there first, and be using the rows.
            whole: list[BlockMoves] = [(n, [(slice(None), column.region(n)[0])]) for n in numbers]
            reader.copy(whole, self.arrays[column.name])
            self._is_filled[column.name][numbers] = True

    def copy(self, reader: ColumnReader, blocks: list[BlockMoves], out: Values) -> None:
        self.fill(reader, blocks)
        values, block_rows = self.arrays[reader.column.name], reader.column.block_rows
        for number, moves in blocks:
            for source, target in moves:
                out[target] = values[number * block_rows :][source]


def _owner(table: Table) -> object:
    return next(iter(table.columns.values())).cache_owner
