"""A table as a Dask cluster holds it: open on each worker, behind that worker's one cache."""

from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TypeVar

from distributed import Client, get_worker

from chunkflow.cluster.executor import Cluster, Homes, ReadyResult
from chunkflow.cluster.worker_state import worker_state
from chunkflow.model.arrays import Array
from chunkflow.reading.stats import ReadCounter
from chunkflow.reading.table import Table

T = TypeVar("T")
R = TypeVar("R")
Work = Callable[[Table, T], R]


class ClusterTable:
    """The workers forget it some time after this object is gone."""

    def __init__(self, table: Table, client: Client) -> None:
        self._counter, self._cluster, self._homes = (
            table.counter,
            Cluster(client, table.files),
            Homes(),
        )
        opening = partial(_open, table.location, table.arrays, table.ledger.limit)
        self._shared_table = self._cluster.share(opening)

    @classmethod
    def of(cls, table: Table, client: Client) -> "ClusterTable":
        placed: ClusterTable | None = table.placed.get(client.id)
        if placed is None or placed._shared_table.cancelled():  # as after a restart of the cluster
            placed = table.placed[client.id] = cls(table, client)
        return placed

    def stream(
        self,
        work: Work[T, R],
        span: int | None,
        items: Iterable[tuple[T | ReadyResult, Hashable | None]],
        task_nbytes: int,
    ) -> Generator[R, None, None]:
        """Yield what a function gives for the table and each item, as `Cluster.stream` does."""
        shared = [self._shared_table, self._cluster.share(lambda: (work, span))]
        tasks = (
            (ReadyResult((i.result, None)) if isinstance(i, ReadyResult) else i, key)
            for i, key in items
        )
        results = self._cluster.stream(_run, shared, tasks, self._homes, task_nbytes=task_nbytes)
        with closing(results):
            for result, report in results:
                if report:
                    self._counter.add_worker(*report)
                yield result


def _open(location: str, arrays: Mapping[str, Array], budget: int) -> Table:
    table = Table.of(location, arrays, worker_state().ledger)
    worker_state().allow(table, budget)
    return table


def _run(
    table: Table, work: tuple[Work[T, R], int | None], item: T
) -> tuple[R, tuple[str, Counter[str], int] | None]:
    (function, span), counter = work, ReadCounter()
    result = function(replace(table, span=span, counter=counter), item)
    return result, (get_worker().address, counter.totals(), table.ledger.peak)
