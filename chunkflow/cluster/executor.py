"""Tasks on a Dask cluster, with their results in order.

Each task is pinned to a worker, as Dask would move some away from their cache. Dask never moves
such a task when its worker dies or pauses, so that is done here.
"""

from __future__ import annotations  # for Dask releases whose Future is not generic

import pickle
import threading
import uuid
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import cloudpickle
from distributed import Client, Future, KilledWorker

from chunkflow.base.errors import ClusterError, UsageError
from chunkflow.base.workers import end_threads, start_thread
from chunkflow.cluster.roster import POLL_SECONDS, Roster
from chunkflow.cluster.worker_state import SharedObject, call
from chunkflow.io.paths import AnyPath

R = TypeVar("R")

_MOST_DEATHS = 5
# With a task in waiting, a thread need not sit idle while the client hears of the last.
_TASKS_PER_THREAD = 2

Homes = dict[Hashable, str]
"""The worker that last had each key."""


class ReadyResult(NamedTuple):
    """An item that needs no task, and only keeps its place among the results."""

    result: Any


@dataclass(eq=False)
class _Attempt:
    """One submission of a task to one worker."""

    worker: str
    future: Future[Any]
    is_orphan: bool = False


@dataclass(eq=False)
class _Task:
    """A pickled item, with the latest attempt to get its result."""

    item: bytes
    key: Hashable | None
    attempt: _Attempt = field(init=False)


class Cluster:
    """A client, for a job that reads and writes some paths."""

    def __init__(self, client: Client, paths: Sequence[AnyPath]) -> None:
        self.client, self.roster = client, Roster(client, paths)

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
        future: Future[Any] = self.client.submit(SharedObject(key, content), key=key)
        return future

    def stream(
        self,
        function: Callable[..., R],
        shared: Sequence[Future[Any]],
        items: Iterable[tuple[object, Hashable | None]],
        homes: Homes | None = None,
        *,
        task_nbytes: int = 0,
    ) -> Generator[R, None, None]:
        """Yield `function(*shared objects, item)`. An item with a key goes to that key's home.

        A worker has no more tasks than it has room for, if each takes `task_nbytes`.
        """

        def submit(item: bytes, worker: str) -> Future[Any]:
            key = f"chunkflow-{uuid.uuid4().hex}"
            return self.client.submit(call, function, item, *shared, workers=[worker], key=key)

        run = _Run(self, submit, WorkerChooser({} if homes is None else homes), task_nbytes)
        with run.watched():
            for item, key in items:
                while run.is_full:
                    yield run.take()
                run.add(item if isinstance(item, ReadyResult) else _Task(pickle.dumps(item), key))
            while run.line:
                yield run.take()


class _Run:
    """The tasks of one stream that are under way, which it moves if their workers fail."""

    def __init__(
        self,
        cluster: Cluster,
        submit: Callable[[bytes, str], Future[Any]],
        chooser: WorkerChooser,
        task_nbytes: int,
    ) -> None:
        self._client, self._roster = cluster.client, cluster.roster
        self._submit, self._dealer, self._task_nbytes = submit, chooser, max(1, task_nbytes)
        self._threads = self._roster.wait()
        self._losses = 0
        self.line: deque[_Task | ReadyResult] = deque()

    @property
    def _tasks(self) -> list[_Task]:
        return [task for task in self.line.copy() if isinstance(task, _Task)]

    @property
    def is_full(self) -> bool:
        if self.line and isinstance(self.line[0], ReadyResult):
            return True
        slots = (
            max(1, min(_TASKS_PER_THREAD * threads, self._roster.rooms[w] // self._task_nbytes))
            for w, threads in self._threads.items()
        )
        return len(self.line) >= max(1, sum(slots))

    def add(self, task: _Task | ReadyResult) -> None:
        if isinstance(task, _Task):
            self._start(task)
        self.line.append(task)

    def _start(self, task: _Task) -> None:
        threads = self._threads = self._threads or self._roster.wait()
        worker = self._dealer.worker_for(task.key, threads)
        task.attempt = _Attempt(worker, self._submit(task.item, worker))

    def take(self) -> Any:
        if isinstance(first := self.line[0], ReadyResult):
            self.line.popleft()
            return first.result
        while True:
            try:
                result = first.attempt.future.result()
            except (CancelledError, KilledWorker) as error:
                self._start_orphans(first.attempt, error)
            else:
                first.attempt.future.release()
                self.line.popleft()
                self._losses = 0
                return result

    def _start_orphans(self, failed: _Attempt, error: BaseException) -> None:
        if self._client.status != "running":
            raise ClusterError("The Dask client was closed, or has lost its scheduler.") from error
        if not failed.is_orphan and not isinstance(error, KilledWorker):
            raise ClusterError(
                "Dask has cancelled the tasks, as it does in a restart. Run it again."
            ) from error
        self._losses += failed.worker not in self._client.nthreads()
        if self._losses == _MOST_DEATHS:
            raise ClusterError(
                f"{_MOST_DEATHS} workers in a row have died with the same task. If they ran out of "
                "memory, give them more, or use smaller partitions or a smaller memory_budget."
            ) from error
        self._threads = self._roster.threads()
        for task in self._tasks:
            if task.attempt.is_orphan or task.attempt is failed:
                self._start(task)

    @contextmanager
    def watched(self) -> Generator[None, None, None]:
        """Keep the list of workers fresh, and cancel the tasks of those that are gone or paused."""
        is_over = threading.Event()

        def watch() -> None:
            while not is_over.wait(POLL_SECONDS):
                attempts = [task.attempt for task in self._tasks]
                with suppress(Exception):  # if the scheduler is gone, its futures say so
                    threads = self._threads = self._roster.threads()
                    for attempt in attempts:
                        if attempt.worker not in threads and not attempt.future.done():
                            attempt.is_orphan = True
                            attempt.future.cancel()

        watchers = []
        try:
            watchers.append(start_thread(watch))
            yield
        finally:
            is_over.set()
            for task in self._tasks:
                task.attempt.future.release()
            end_threads(watchers)


class WorkerChooser:
    """Deals out tasks by workers' threads, and a key to the cache that has it if that is fair."""

    def __init__(self, homes: Homes) -> None:
        self._homes = homes
        self._dealt: Counter[str] = Counter()

    def worker_for(self, key: Hashable | None, threads: Mapping[str, int]) -> str:
        # One that joins takes its turn from now on, and has no backlog to make up.
        rounds = min((self._dealt[w] // threads[w] for w in threads if w in self._dealt), default=0)
        for worker in threads.keys() - self._dealt.keys():
            self._dealt[worker] = rounds * threads[worker]

        def load(worker: str) -> float:
            return (self._dealt[worker] + 1) / threads[worker]

        chosen, home = min(threads, key=load), self._homes.get(key, "")
        if home in threads and load(home) <= load(chosen) + 1:
            chosen = home
        self._dealt[chosen] += 1
        if key is not None:
            self._homes[key] = chosen
        return chosen
