"""Tasks on a Dask cluster, with their results in order.

Each task is pinned to a worker, as Dask would move some away from their cache. Dask never moves
such a task when its worker dies, so that is done here.
"""

import logging
import pickle
import threading
import uuid
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import cloudpickle
from distributed import Client, Future, KilledWorker

from chunkflow.cluster.homes import Dealer, Homes
from chunkflow.cluster.resident import Parcel, call, unseen
from chunkflow.errors import ClusterError, UsageError, counted, listing
from chunkflow.storage.remote.paths import AnyPath
from chunkflow.workers import end_threads, start_thread

R = TypeVar("R")

_WATCH_SECONDS = 0.5
_MOST_DEATHS = 5
# With a task in waiting, a thread need not sit idle while the client hears of the last.
_TASKS_PER_THREAD = 2


@dataclass(eq=False)
class _Task:
    item: bytes
    key: Hashable | None
    worker: str = ""
    future: Any = None
    deaths: int = 0


class Cluster:
    def __init__(self, client: Client) -> None:
        self.client = client

    def share(self, make: Callable[[], object]) -> Future[Any]:
        """Have each worker make an object on first use, and keep it while the future lives."""
        try:
            content = cloudpickle.dumps(make)
        except Exception as error:
            raise UsageError(
                f"A function cannot be sent to the workers: {error}. Open files, locks and the "
                "like inside it."
            ) from error
        key = f"chunkflow-share-{uuid.uuid4().hex}"
        # Unlike scattered data, the result of a task outlives the worker that holds it.
        future: Future[Any] = self.client.submit(Parcel(key, content), key=key)
        return future

    def require_visible(self, paths: Sequence[AnyPath]) -> None:
        self.wait_for_workers()
        found = self.client.run(unseen, paths, on_error="ignore")
        if blind := {worker: missing for worker, missing in found.items() if missing}:
            raise ClusterError(
                f"{counted(len(blind), 'worker')} ({listing(blind, 3)}) cannot see "
                f"{listing(next(iter(blind.values())), 3)}. Use a URL that all machines "
                "can read, or a file system that they have at the same path."
            )

    def wait_for_workers(self) -> dict[str, int]:
        """Return the threads of each worker, once there is one."""
        while not (threads := self.client.nthreads()):
            demand = self.client.submit(int, pure=False)  # so that an adaptive cluster grows
            logging.getLogger("chunkflow").warning("Waiting for the Dask cluster to have a worker.")
            demand.result()
        return dict(threads)

    def stream(
        self,
        function: Callable[..., R],
        parcels: Sequence[Future[Any]],
        items: Iterable[tuple[object, Hashable | None]],
        homes: Homes | None = None,
        *,
        urgent: bool = False,
    ) -> Generator[R, None, None]:
        """Yield `function(*shared objects, item)`. An item with a key goes to that key's home."""
        submit = partial(self.client.submit, call, function, priority=int(urgent))
        run = _Run(
            self,
            lambda item, **options: submit(item, *parcels, **options),
            Dealer({} if homes is None else homes),
        )
        with run.watched():
            for item, key in items:
                while run.is_full:
                    yield run.take()
                run.add(_Task(pickle.dumps(item), key))
            while run.tasks:
                yield run.take()


class _Run:
    def __init__(
        self, cluster: Cluster, submit: Callable[..., Future[Any]], dealer: Dealer
    ) -> None:
        self._cluster, self._submit, self._dealer = cluster, submit, dealer
        self._threads = cluster.wait_for_workers()
        self.tasks: deque[_Task] = deque()

    @property
    def is_full(self) -> bool:
        return len(self.tasks) >= max(1, _TASKS_PER_THREAD * sum(self._threads.values()))

    def add(self, task: _Task) -> None:
        self._start(task)
        self.tasks.append(task)

    def _start(self, task: _Task) -> None:
        threads = self._threads = self._threads or self._cluster.wait_for_workers()
        worker, key = self._dealer.worker_for(task.key, threads), f"chunkflow-{uuid.uuid4().hex}"
        task.worker, task.future = worker, self._submit(task.item, workers=[worker], key=key)

    def take(self) -> Any:
        while True:
            try:
                result = self.tasks[0].future.result()
            except (CancelledError, KilledWorker) as error:
                self._start_orphans(error)
            else:
                self.tasks.popleft().future.release()
                return result

    def _start_orphans(self, error: BaseException) -> None:
        if self._cluster.client.status != "running":
            raise ClusterError("The Dask client was closed, or has lost its scheduler.") from error
        self._threads = dict(self._cluster.client.nthreads())
        if self.tasks[0].worker in self._threads:
            raise ClusterError(f"Dask gave up a task: {error!r}. Run it again.") from error
        for task in [task for task in self.tasks if task.worker not in self._threads]:
            if (deaths := task.deaths + 1) == _MOST_DEATHS:
                raise ClusterError(
                    f"{deaths} workers have died with the same task. If they ran out of memory, "
                    "give them more, or use smaller partitions or a smaller memory_budget."
                ) from error
            task.deaths = deaths
            self._start(task)

    @contextmanager
    def watched(self) -> Generator[None, None, None]:
        """Keep the list of workers fresh, and wake whoever waits for a task of one that is gone."""
        client, is_over = self._cluster.client, threading.Event()

        def watch() -> None:
            while not is_over.wait(_WATCH_SECONDS):
                pinned = [(task.future, task.worker) for task in self.tasks.copy()]
                with suppress(Exception):  # if the scheduler is gone, its futures say so
                    self._threads = dict(client.nthreads())
                    if orphans := [f for f, worker in pinned if worker not in self._threads]:
                        client.cancel(orphans)

        watcher = start_thread(watch)
        try:
            yield
        finally:
            is_over.set()
            for task in self.tasks:
                task.future.release()
            end_threads([watcher])
