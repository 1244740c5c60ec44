"""A cluster as the executor of a job whose tasks need no cache, such as a conversion."""

from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from chunkflow.cluster.executor import Cluster
from chunkflow.cluster.worker_state import forget, worker_state

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class ClusterExecutor:
    """Maps a function over items on a cluster, as `Workers` does on threads."""

    cluster: Cluster
    budget: int
    task_nbytes: int

    @property
    def client(self) -> Any:
        return self.cluster.client

    def map(
        self, function: Callable[[S, T], R], shared: S, items: Iterable[T]
    ) -> Generator[R, None, None]:
        job = _Job(partial(function, shared), self.budget, self.task_nbytes)
        shared_object = self.cluster.share(job.settle)
        try:
            yield from self.cluster.stream(
                _Job.run, [shared_object], ((item, None) for item in items)
            )
        finally:
            with suppress(Exception):  # frees the source for writers now, and not in some seconds
                self.cluster.client.run(forget, shared_object.key, on_error="ignore")


@dataclass(frozen=True, eq=False)
class _Job:
    """A function as a worker holds it, with the memory to reserve for each call."""

    function: Callable[[Any], Any]
    budget: int
    nbytes: int

    def settle(self) -> "_Job":
        worker_state().allow(self, self.budget)
        return self

    def run(self, item: object) -> Any:
        ledger = worker_state().ledger
        ledger.require(self.nbytes, "a task", " Or lower memory_budget, which makes tasks smaller.")
        with ledger.reserve(lambda _: self):
            return self.function(item)
