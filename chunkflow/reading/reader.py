"""Bringing rows of a table into buffers, through the cache. Every read goes this way."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

from chunkflow.base.workers import Workers, core_count, finish
from chunkflow.memory.cache import CachePriority
from chunkflow.plans.rows import Rows, moves_by_block
from chunkflow.plans.sequences import cover
from chunkflow.plans.working_set import ReadCosts, fit_reads
from chunkflow.reading.cached_table import CachedTable
from chunkflow.reading.column_reader import BlockMoves, ColumnReader
from chunkflow.reading.table import Batch, Table, gather_sequences

ReadTask = Callable[[], None]


class Reader:
    """One pass over a table. Make it once its memory is reserved.

    `priority` is that of the blocks it reads in the cache; None adds nothing to the cache.
    `reads_all` says that it will get to every row, so that any block is worth having early.
    """

    def __init__(
        self,
        table: Table,
        priority: CachePriority | None,
        reads: ReadCosts,
        *,
        reads_all: bool = False,
    ) -> None:
        self._table = table
        if priority is CachePriority.EACH_PASS:  # and not for each row that is read at random
            table.log_caching()
        decoding = threading.Semaphore(reads.decoders) if reads.decoders else nullcontext()
        # Those that fill a cached table keep no blocks beside it.
        self._columns, self._fillers = (
            [
                ColumnReader(table, column, kept, reads, decoding, reads_all)
                for column in table.columns.values()
            ]
            for kept in (priority, None)
        )

    def jobs(self, pieces: Sequence[Rows], out: Batch) -> Iterator[ReadTask]:
        """Yield the jobs that fill `out` with the pieces, one after another."""
        cached = CachedTable.find(self._table)
        copy = cached.copy if cached else ColumnReader.copy
        for reader, planned in _plan(self._fillers if cached else self._columns, pieces):
            if not cached and len(planned) > 1 and not self._table.is_shared(reader.column):
                yield partial(reader.prefetch, planned)
            for blocks in reader.divide(planned):
                yield partial(copy, reader, blocks, out[reader.column.name])

    def filling_tasks(self, pieces: Sequence[Rows], cached: CachedTable) -> Iterator[ReadTask]:
        """Yield the jobs after which a cached table has the pieces."""
        for reader, planned in _plan(self._fillers, pieces):
            missing = cached.missing(reader.column.name, planned)
            reader.count_hits(len(planned) - len(missing))
            for blocks in reader.divide(missing):
                yield partial(cached.fill, reader, blocks)

    def start(self, rows: Rows, workers: Workers) -> Callable[[], Batch]:
        """Start reading rows into new arrays, and return the function that waits for them."""
        jobs, arrays = self._prepare(rows)
        futures = list(map(workers.submit, jobs))

        def result() -> Batch:
            with self._table.counter.waiting():
                finish(futures)
            return arrays()

        return result

    def read(self, rows: Rows) -> Batch:
        """Read rows into new arrays, on this thread."""
        jobs, arrays = self._prepare(rows)
        for job in jobs:
            job()
        return arrays()

    def _prepare(self, rows: Rows) -> tuple[Iterator[ReadTask], Callable[[], Batch]]:
        if span := self._table.span:
            rows, firsts = cover(rows, span)
        out = self._table.empty(len(rows))

        def arrays() -> Batch:
            if span:
                out.update({name: gather_sequences(out[name], firsts, span) for name in out})
            return self._table.present(out)

        return self.jobs([rows], out), arrays


def _plan(
    readers: list[ColumnReader], pieces: Sequence[Rows]
) -> Iterator[tuple[ColumnReader, list[BlockMoves]]]:
    plans: dict[int, list[BlockMoves]] = {}
    for reader in readers:
        if (rows := reader.column.block_rows) not in plans:
            plans[rows] = list(moves_by_block(pieces, rows).items())
        yield reader, plans[rows]


def read_rows(
    table: Table, rows: Rows, priority: CachePriority | None, cores: int | None = None
) -> Batch:
    """Read rows into new arrays that belong to the caller."""
    table.require(table.costs.total(1), f"reading {table.location}")
    with (
        table.ledger.reserve(partial(fit_reads, table.costs, cores=cores or core_count())) as reads,
        Workers(reads.threads) as workers,
    ):
        return Reader(table, priority, reads.costs).start(rows, workers)()
