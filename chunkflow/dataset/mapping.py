"""Calling a function on each partition, on threads or on a Dask cluster."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from chunkflow.base.errors import ChunkflowError
from chunkflow.base.progress import progress_bar
from chunkflow.base.workers import Workers, core_count, until_forked
from chunkflow.cluster.connection import Connection
from chunkflow.dataset.partitions import Partitions
from chunkflow.memory.cache import CachePriority
from chunkflow.plans.rows import Rows
from chunkflow.plans.working_set import ReadSet, fit_reads
from chunkflow.reading.reader import Reader, read_rows
from chunkflow.reading.table import Batch, Table

R = TypeVar("R")
Part = tuple[range, Rows]
"""A partition's rows in its dataset, and in storage."""


def map_partitions(
    function: Callable[[Batch], R],
    partitions: Partitions,
    connection: Connection | None,
    progress: bool | None,
    then: Callable[[R, range], Any] | None = None,
) -> Generator[Any, None, None]:
    """`then` takes each result and its rows, where that was made."""
    work = partial(_apply, function, then)
    table, priority = partitions._table, partitions._priority
    parts = ((part.rows, part._stored_rows) for part in partitions)
    if connection:
        from chunkflow.reading.on_cluster import ClusterTable

        tasks = ((part, (int(part[1][0]), len(part[1]))) for part in parts)
        placed = ClusterTable.of(table, connection.client())
        results = placed.stream(partial(_on_worker, work, priority), table.span, tasks, 0)
    else:
        results = _on_threads(work, partitions, parts, writes=bool(then))
    with (
        closing(results),
        progress_bar("Mapping", table.nbytes_of(partitions._rows), progress) as advance,
    ):
        remedy = "Call map_partitions again in this process."
        for position, result in enumerate(until_forked(results, remedy)):
            advance(partitions[position].nbytes)
            yield result


def _on_threads(
    work: Callable[[Batch, range], R],
    partitions: Partitions,
    parts: Iterable[Part],
    *,
    writes: bool,
) -> Generator[R, None, None]:
    table = partitions._table

    def fit(room: int) -> ReadSet:
        # Each thread holds a partition too. A single one is the caller's, as in a loop.
        costs = fit_reads(table.costs, room, 1).costs if table.costs.is_remote else table.costs
        each = costs._replace(thread=costs.thread + partitions._most_nbytes, decoders=None)
        threads = each.threads_within(room, core_count())
        return ReadSet(costs, threads, False, (each if threads > 1 else costs).total(threads))

    with table.ledger.reserve(fit) as reads, Workers(reads.threads, patient=writes) as workers:
        reader = Reader(table, partitions._priority, reads.costs)
        yield from workers.map(
            lambda _, part: work(reader.read(part[1]), part[0]),
            None,
            parts,
            per_thread=2,
        )


def _on_worker(
    work: Callable[[Batch, range], R], priority: CachePriority | None, table: Table, part: Part
) -> R:
    return work(read_rows(table, part[1], priority, cores=1), part[0])


def _apply(
    function: Callable[[Batch], R],
    then: Callable[[R, range], Any] | None,
    arrays: Batch,
    rows: range,
) -> Any:
    try:
        result = function(arrays)
    except Exception as error:
        raise ChunkflowError(
            f"The function raised {error!r} on rows {rows.start} to {rows.stop - 1}."
        ) from error
    return then(result, rows) if then else result
