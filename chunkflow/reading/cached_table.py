"""A table that fits the cache is kept as whole arrays, so that batches need no window."""

from contextlib import suppress
from threading import Lock

import numpy as np

from chunkflow.memory.cache import CachePriority
from chunkflow.model.items import has_spans
from chunkflow.plans.moves import Moves
from chunkflow.plans.regions import ceil_div
from chunkflow.reading.column_reader import ColumnReader
from chunkflow.reading.table import Table
from chunkflow.reading.trays import Tray

_NUMBER = -1  # under which it lies among the blocks of the first column
# The numbers of a window's rows take the memory that is reserved for the rows themselves.
_LEAST_ROW_NBYTES = 16


class CachedTable:
    """The arrays fill as their blocks are needed. The cache counts all of them from the start."""

    def __init__(self, table: Table) -> None:
        self.trays = {name: Tray(c.empty(table.length)) for name, c in table.columns.items()}
        self._is_filled = {
            name: np.zeros(ceil_div(table.length, column.block_rows), bool)
            for name, column in table.columns.items()
        }
        self._claims: dict[str, dict[int, Lock]] = {name: {} for name in table.columns}
        """For a block, a lock that is held while a thread fills it."""
        self._claiming = Lock()

    @classmethod
    def admit(cls, table: Table) -> None:
        """Put one into the cache, if there is room."""
        ledger, nbytes = table.ledger, sum(array.nbytes for array in table.arrays.values())
        # Remote blocks are better kept one by one, as that lets them come with their neighbours.
        is_suited = table.row_nbytes >= _LEAST_ROW_NBYTES and not table.costs.is_remote
        is_suited &= not any(has_spans(array.form) for array in table.arrays.values())
        is_suited &= not table.has_samples
        has_room = ledger.has_room_for_decoded and ledger.would_admit(
            nbytes, CachePriority.EACH_PASS
        )
        # The next pass may take more than this one, and would push out all of a larger table.
        is_safe = ledger.decoded_nbytes <= ledger.limit - ledger.first_offer
        if is_suited and has_room and is_safe and not cls.find(table):
            with suppress(MemoryError):  # the budget may be more than the system will give
                ledger.put(
                    table.cache_owner, [(_NUMBER, cls(table), nbytes)], CachePriority.EACH_PASS
                )

    @staticmethod
    def find(table: Table) -> "CachedTable | None":
        """Look again for each read, as the cache may have had to let it go."""
        (found,) = table.ledger.get(table.cache_owner, [_NUMBER], CachePriority.RECENT)
        return found if isinstance(found, CachedTable) else None

    @property
    def is_full(self) -> bool:
        return all(is_filled.all() for is_filled in self._is_filled.values())

    def has(self, reader: ColumnReader, moves: Moves) -> bool:
        return bool(self._is_filled[reader.column.name][moves.blocks].all())

    def fill(self, reader: ColumnReader, moves: Moves) -> None:
        """Fill the blocks that no other thread is filling, and wait for the rest."""
        column, hits = reader.column, len(moves.blocks)
        is_filled, claims = self._is_filled[column.name], self._claims[column.name]
        while missing := [block for block in moves.blocks if not is_filled[block]]:
            with (claim := Lock()):
                with self._claiming:
                    others = {held for held in map(claims.get, missing) if held and held.locked()}
                    own = [n for n in missing if claims.get(n) not in others and not is_filled[n]]
                    claims.update(dict.fromkeys(own, claim))
                if own:
                    whole = Moves.of_whole_blocks(own, column.block_rows, column.array.shape[0])
                    reader.copy(whole, self.trays[column.name])
                    is_filled[own], hits = True, hits - len(own)
            for held in others:
                with held:
                    pass
        reader.count("hits", hits)

    def copy(self, reader: ColumnReader, moves: Moves, tray: Tray) -> None:
        self.fill(reader, moves)
        values, region = self.trays[reader.column.name].values, reader.column.region
        tray.put([values[region(block)[0]] for block in moves.blocks], moves)
