"""A table as a Dask cluster holds it: open on each worker, behind that worker's one cache."""

from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TypeVar

from distributed import Client, get_worker

from chunkflow.cluster.executor import Cluster, Done
from chunkflow.cluster.homes import Homes
from chunkflow.cluster.resident import resident
from chunkflow.model.arrays import Array
from chunkflow.reading.stats import Tally
from chunkflow.reading.table import Table

T = TypeVar("T")
R = TypeVar("R")
Work = Callable[[Table, T], R]


class PlacedTable:
    """The workers forget it some time after this object is gone."""

    def __init__(self, table: Table, client: Client) -> None:
        self._tally, self._cluster, self._homes = table.tally, Cluster(client, table.files), Homes()
        opening = partial(_open, table.location, table.arrays, table.ledger.limit)
        self._parcel = self._cluster.share(opening)

    @classmethod
    def of(cls, table: Table, client: Client) -> "PlacedTable":
        placed: PlacedTable | None = table.placed.get(client.id)
        if placed is None or placed._parcel.cancelled():  # as after a restart of the cluster
            placed = table.placed[client.id] = cls(table, client)
        return placed

    def stream(
        self,
        work: Work[T, R],
        span: int | None,
        items: Iterable[tuple[T | Done, Hashable | None]],
        task_nbytes: int,
    ) -> Generator[R, None, None]:
        """Yield what a function gives for the table and each item, as `Cluster.stream` does."""
        parcels = [self._parcel, self._cluster.share(lambda: (work, span))]
        tasks = ((Done((i.result, None)) if isinstance(i, Done) else i, key) for i, key in items)
        results = self._cluster.stream(_run, parcels, tasks, self._homes, task_nbytes=task_nbytes)
        with closing(results):
            for result, report in results:
                if report:
                    self._tally.add_worker(*report)
                yield result


def _open(location: str, arrays: Mapping[str, Array], budget: int) -> Table:
    table = Table.of(location, arrays, resident().ledger)
    resident().allow(table, budget)
    return table


def _run(
    table: Table, work: tuple[Work[T, R], int | None], item: T
) -> tuple[R, tuple[str, Counter[str], int] | None]:
    (function, span), tally = work, Tally()
    result = function(replace(table, span=span, tally=tally), item)
    return result, (get_worker().address, tally.totals(), table.ledger.peak)
