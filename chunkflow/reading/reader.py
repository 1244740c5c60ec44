"""Bringing rows of a table into buffers, through the cache. Every read goes this way."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, cached_property, partial

from chunkflow.base.workers import Workers, core_count, finish
from chunkflow.memory.cache import CachePriority
from chunkflow.plans.moves import Line, Moves
from chunkflow.plans.regions import ceil_div
from chunkflow.plans.rows import Rows
from chunkflow.plans.working_set import ReadCosts, fit_reads
from chunkflow.reading.cached_table import CachedTable
from chunkflow.reading.column_reader import ColumnReader, ReadTask
from chunkflow.reading.kinds import kind_of
from chunkflow.reading.sample_reader import SampleReader
from chunkflow.reading.table import Batch, Table
from chunkflow.reading.trays import Tray


class Reader:
    """One pass over a table. Make it once its memory is reserved.

    `priority` is that of the blocks it reads in the cache; None adds nothing to the cache.
    `reads_all` says that it will get to every row, so that any block is worth having early.
    `key` is that of an epoch, in which patches have their own jitter.
    """

    def __init__(
        self,
        table: Table,
        priority: CachePriority | None,
        reads: ReadCosts,
        *,
        reads_all: bool = False,
        key: int | None = None,
    ) -> None:
        self._table = table
        if priority is CachePriority.EACH_PASS:  # and not for each row that is read at random
            table.log_caching()
        decoding = threading.Semaphore(reads.decoders) if reads.decoders else nullcontext()
        self._reader_of = partial(
            ColumnReader, table, reads=reads, decoding=decoding, reads_all=reads_all
        )
        columns, of_source = table.columns.values(), partial(self._reader_of, priority=priority)
        self._columns = [of_source(column) for column in columns if not column.sources]
        of_source = partial(of_source, reads_all=False)
        self._sampled = [
            SampleReader(table, c, of_source, reads, key) for c in columns if c.sources
        ]

    @cached_property
    def _fillers(self) -> list[ColumnReader]:
        """Those that fill a cached table keep no blocks beside it."""
        return [self._reader_of(column, None) for column in self._table.columns.values()]

    def tasks(self, line: Line, trays: Mapping[str, Tray]) -> Iterator[ReadTask]:
        """Yield the tasks that bring a line's rows into trays, which are open when they run."""
        for sampled in self._sampled:
            yield from sampled.tasks(line, trays[sampled.column.name])
        cached = CachedTable.find(self._table)
        for reader, moves in _plan(self._fillers if cached else self._columns, line):
            tray = trays[reader.column.name]
            if cached:
                yield from (partial(cached.copy, reader, own, tray) for own in reader.divide(moves))
            else:
                yield from reader.tasks(line, moves, tray)

    def filling_tasks(self, pieces: Sequence[Rows], cached: CachedTable) -> Iterator[ReadTask]:
        """Yield the tasks after which a cached table has the pieces."""
        if cached.is_full:  # planning its moves would be a sixth of a short pass
            rows = sum(map(len, pieces))
            for reader in self._fillers:
                reader.count("hits", ceil_div(rows, reader.column.block_rows))
            return
        for reader, moves in _plan(self._fillers, Line.of(pieces)):
            if cached.has(reader, moves):
                reader.count("hits", len(moves.blocks))
            else:
                yield from (partial(cached.fill, reader, own) for own in reader.divide(moves))

    def start(self, rows: Rows, workers: Workers) -> Callable[[], Batch]:
        """Start reading rows into new arrays, and return the function that waits for them."""
        tasks, arrays = self._prepare(rows)
        futures = list(map(workers.submit, tasks))

        def result() -> Batch:
            with self._table.counter.waiting():
                finish(futures)
            return arrays()

        return result

    def read(self, rows: Rows) -> Batch:
        """Read rows into new arrays, on this thread."""
        tasks, arrays = self._prepare(rows)
        for task in tasks:
            task()
        return arrays()

    def _prepare(self, rows: Rows) -> tuple[Iterator[ReadTask], Callable[[], Batch]]:
        samples = self._table.samples
        pieces, starts = samples.rows_of([rows])
        kinds = [kind_of(name, array, samples.shape) for name, array in self._table.arrays.items()]
        line = Line.of(pieces)
        trays = {kind.name: kind.tray(len(line), is_for_the_caller=True) for kind in kinds}
        for tray in trays.values():
            tray.open(line.places)

        def arrays() -> Batch:
            batch: Batch = {}
            for kind in kinds:
                batch |= kind.finish_tray(trays.pop(kind.name), starts)
            return batch

        return self.tasks(line, trays), arrays


def _plan(readers: list[ColumnReader], line: Line) -> Iterator[tuple[ColumnReader, Moves]]:
    moves = cache(line.moves)
    return ((reader, moves(reader.column.block_rows)) for reader in readers)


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
