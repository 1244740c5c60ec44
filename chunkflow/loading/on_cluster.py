"""A table as a Dask cluster holds it: open on each worker, behind that worker's one cache."""

from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from distributed import get_worker

from chunkflow.cluster.executor import Cluster
from chunkflow.cluster.homes import Homes
from chunkflow.cluster.resident import resident
from chunkflow.loading.stats import Tally
from chunkflow.loading.table import Table
from chunkflow.storage.arrays import Array

T = TypeVar("T")
R = TypeVar("R")
Work = Callable[[Table, T], R]


class PlacedTable:
    """The workers forget it some time after this object is gone."""

    def __init__(self, table: Table, cluster: Cluster) -> None:
        cluster.require_visible(table.files)
        self._tally, self._cluster, self._homes = table.tally, cluster, Homes()
        self._parcel = cluster.share(
            partial(_open, table.location, table.arrays, table.ledger.limit)
        )

    @classmethod
    def of(cls, table: Table, cluster: Cluster) -> "PlacedTable":
        placed: PlacedTable | None = table.placed.get(cluster.client.id)
        if placed is None or placed._parcel.cancelled():  # as after a restart of the cluster
            placed = table.placed[cluster.client.id] = cls(table, cluster)
        return placed

    def prepare(
        self, work: Work[T, R], span: int | None
    ) -> Callable[..., Generator[R, None, None]]:
        """Send a function once, and return what yields its results for items and their keys."""
        return partial(self._stream, self._cluster.share(lambda: (work, span)))

    def _stream(
        self, work: Any, items: Iterable[tuple[object, Hashable | None]], *, urgent: bool = False
    ) -> Generator[Any, None, None]:
        parcels = [self._parcel, work]
        with closing(
            self._cluster.stream(_run, parcels, items, self._homes, urgent=urgent)
        ) as results:
            for result, counts, worker, peak in results:
                self._tally.add_worker(worker, counts, peak)
                yield result


def _open(location: str, arrays: Mapping[str, Array], budget: int) -> Table:
    table = Table.of(location, arrays, resident().ledger)
    resident().allow(table, budget)
    return table


def _run(
    table: Table, work: tuple[Work[T, R], int | None], item: T
) -> tuple[R, Counter[str], str, int]:
    (function, span), tally = work, Tally()
    result = function(replace(table, span=span, tally=tally), item)
    return result, tally.totals(), get_worker().address, table.ledger.peak
