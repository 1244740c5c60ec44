"""Bringing rows of a table into buffers, through the cache. Every read goes this way."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from chunkflow.errors import ChunkflowError, SourceError
from chunkflow.loading.table import ENTRY_OVERHEAD_NBYTES, Batch, Column, Table
from chunkflow.memory.cache import Worth
from chunkflow.plans.rows import Move, Rows, moves_by_block
from chunkflow.plans.working_set import fit_reads
from chunkflow.sizes import KiB, MiB
from chunkflow.storage.arrays import ChunkedArray, StoredRegion, Values, true_nbytes
from chunkflow.workers import Workers, core_count, finish

Job = Callable[[], None]

_JOB_NBYTES = 4 * MiB
_CALL_NBYTES = 32 * KiB  # what a block costs in Python, however small it is
_LOCK_COUNT = 251


class Reader:
    """One pass over a table. Make it once its memory is reserved.

    `worth` is what the blocks it reads are worth to the cache; None adds nothing to the cache.
    """

    def __init__(self, table: Table, worth: Worth | None) -> None:
        self._table, self._ledger, self._worth = table, table.ledger, worth
        self._keeps_decoded = table.ledger.has_room_for_decoded
        self._locks: dict[int, threading.Lock] = {}

    def jobs(self, pieces: Sequence[Rows], out: Batch) -> Iterator[Job]:
        """Yield the jobs that fill `out` with the pieces, one after another."""
        plans: dict[int, list[tuple[int, list[Move]]]] = {}
        for name, column in self._table.columns.items():
            if column.block_rows not in plans:
                plans[column.block_rows] = list(moves_by_block(pieces, column.block_rows).items())
            blocks = plans[column.block_rows]
            step = max(1, _JOB_NBYTES // (column.block_nbytes + _CALL_NBYTES))
            for start in range(0, len(blocks), step):
                yield partial(self._copy_blocks, column, blocks[start : start + step], out[name])

    def start(self, rows: Rows, workers: Workers) -> Callable[[], Batch]:
        """Start reading rows into new arrays, and return the function that waits for them."""
        out = self._table.empty(len(rows))
        futures: list[Future[None]] = [workers.submit(job) for job in self.jobs([rows], out)]

        def result() -> Batch:
            with self._table.tally.waiting():
                finish(futures)
            return out

        return result

    def _copy_blocks(
        self, column: Column, blocks: list[tuple[int, list[Move]]], out: Values
    ) -> None:
        for block, moves in blocks:
            try:
                with self._exclusive(column, block):
                    self._copy_block(column, block, moves, out)
            except Exception as error:
                rows = column.region(block)[0]
                cause = error if isinstance(error, ChunkflowError) else repr(error)
                raise SourceError(
                    f"Cannot read rows {rows.start} to {rows.stop - 1} of column "
                    f"{column.name!r}: {cause}"
                ) from error

    def _exclusive(self, column: Column, block: int) -> AbstractContextManager[object]:
        """Have two windows that need one block take turns, so the second finds it cached."""
        if self._table.chunk_rows % column.block_rows == 0:
            return nullcontext()
        return self._locks.setdefault(hash((column.name, block)) % _LOCK_COUNT, threading.Lock())

    def _copy_block(self, column: Column, block: int, moves: list[Move], out: Values) -> None:
        held = self._ledger.get((column.cache_owner, block), self._worth_of(column) or Worth.RECENT)
        self._table.tally.mine()["misses" if held is None else "hits"] += 1
        if held is None:
            held = self._fetch_for_cache(column, block)
        if not isinstance(held, np.ndarray):
            rows = column.rows_in(block)
            (source, target), *others = moves
            if not others and isinstance(source, slice) and source == slice(0, rows):
                self._decode(column, block, held, out[target])
                return
            held = self._decode(column, block, held, column.empty(rows))
        for source, target in moves:
            out[target] = held[source]

    def _worth_of(self, column: Column) -> Worth | None:
        is_shared = column.block_rows >= 2 * self._table.chunk_rows
        return (
            Worth.MANY_TIMES_A_PASS if is_shared and self._worth is Worth.EACH_PASS else self._worth
        )

    def _fetch_for_cache(self, column: Column, block: int) -> StoredRegion | Values | None:
        """Read a block in the form that the cache keeps, or return None if it would not be kept."""
        array, worth = column.array, self._worth_of(column)
        if worth is None:
            return None
        held: StoredRegion | Values
        keeps_decoded = self._keeps_decoded or worth is Worth.MANY_TIMES_A_PASS
        if isinstance(array, ChunkedArray) and not keeps_decoded:
            held = array.fetch(column.region(block))
            self._table.tally.mine()["bytes_read"] += held.nbytes
            nbytes = held.nbytes + ENTRY_OVERHEAD_NBYTES * len(held.parts)
        elif self._ledger.would_admit(column.rows_in(block) * array.row_nbytes, worth):
            held = self._decode(column, block, None, column.empty(column.rows_in(block)))
            nbytes = true_nbytes(held) + ENTRY_OVERHEAD_NBYTES
        else:
            return None
        self._ledger.put((column.cache_owner, block), held, nbytes, worth)
        return held

    def _decode(self, column: Column, block: int, stored: object, out: Values) -> Values:
        counts = self._table.tally.mine()
        counts["decodes"] += 1
        if isinstance(stored, StoredRegion):
            stored.decode(out)
        else:
            counts["bytes_read"] += column.array.read(column.region(block), out)
        return out


def read_rows(table: Table, rows: Rows, worth: Worth | None) -> Batch:
    """Read rows into new arrays that belong to the caller."""
    table.require(table.costs.total(1), f"reading {table.location}")
    with (
        table.ledger.reserve(partial(fit_reads, table.costs, cores=core_count())) as reads,
        Workers(reads.threads) as workers,
    ):
        return Reader(table, worth).start(rows, workers)()
