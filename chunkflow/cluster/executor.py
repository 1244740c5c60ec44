"""Tasks on a Dask cluster, with their results in order.

Each task is pinned to a worker, as Dask would move some away from their cache. Dask never moves
such a task when its worker dies or pauses, so that is done here.

A client and a scheduler handle only so many tasks a second. So a task takes as many of its worker's
items as make it last long enough for all the threads that the cluster has.
"""

from __future__ import annotations  # for Dask releases whose Future is not generic

import pickle
import threading
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import cloudpickle
from distributed import Client, Future, KilledWorker

from chunkflow.base.errors import ClusterError, UsageError
from chunkflow.base.workers import end_threads, start_thread
from chunkflow.cluster.roster import POLL_SECONDS, Roster
from chunkflow.cluster.worker_state import (
    EARLIER_RESULTS,
    MOST_RESULT_NBYTES,
    Results,
    SharedObject,
    call,
)
from chunkflow.io.paths import AnyPath
from chunkflow.plans.regions import ceil_div

R = TypeVar("R")

_MOST_DEATHS = 5
# With a task in waiting, a thread need not sit idle while the client hears of the last.
_TASKS_PER_THREAD = 2
_TASKS_A_SECOND, _MOST_ITEMS = 50, 256

Homes = dict[Hashable, str]
"""The worker that last had each key."""


class ReadyResult(NamedTuple):
    """An item that needs no task, and only keeps its place among the results."""

    result: Any


@dataclass(eq=False)
class _Item:
    """A pickled item, with the latest attempt to get its result."""

    content: bytes
    key: Hashable | None
    attempt: _Attempt | None = None
    result: ReadyResult | Exception | None = None


@dataclass(eq=False)
class _Attempt:
    """One submission of some items to one worker."""

    worker: str
    future: Future[Results]
    items: list[_Item]
    is_orphan: bool = False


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

        A worker has no more tasks than it has room for, if each takes `task_nbytes`. Such a task
        has one item.
        """

        def submit(items: list[bytes], worker: str) -> Future[Any]:
            key, content = f"chunkflow-{uuid.uuid4().hex}", pickle.dumps(items)
            return self.client.submit(call, function, content, *shared, workers=[worker], key=key)

        run = _Run(self, submit, WorkerChooser({} if homes is None else homes), task_nbytes)
        with run.watched():
            for item, key in items:
                while run.is_full:
                    yield run.take()
                run.add(item if isinstance(item, ReadyResult) else _Item(pickle.dumps(item), key))
            run.send_the_rest()
            while run.line:
                yield run.take()


class _Run:
    """The tasks of one stream that are under way, which it moves if their workers fail."""

    def __init__(
        self,
        cluster: Cluster,
        submit: Callable[[list[bytes], str], Future[Any]],
        chooser: WorkerChooser,
        task_nbytes: int,
    ) -> None:
        self._client, self._roster = cluster.client, cluster.roster
        self._submit, self._dealer, self._task_nbytes = submit, chooser, task_nbytes
        self._threads = self._roster.wait()
        self._losses, self._items_per_task = 0, 1
        self._attempts: set[_Attempt] = set()
        self._unsent = defaultdict[str, list[_Item]](list)
        self.line: deque[_Item | ReadyResult] = deque()

    @property
    def is_full(self) -> bool:
        if self.line and isinstance(self.line[0], ReadyResult):
            return True
        rooms, nbytes = self._roster.rooms, max(1, self._task_nbytes)
        slots = (
            max(1, min(_TASKS_PER_THREAD * threads, rooms[worker] // nbytes))
            for worker, threads in self._threads.items()
        )
        return len(self.line) >= max(1, sum(slots)) * self._items_per_task

    def add(self, item: _Item | ReadyResult) -> None:
        if isinstance(item, _Item):
            self._deal(item)
        self.line.append(item)

    def _deal(self, item: _Item) -> None:
        threads = self._threads = self._threads or self._roster.wait()
        item.attempt, worker = None, self._dealer.worker_for(item.key, threads)
        self._unsent[worker].append(item)
        if len(self._unsent[worker]) >= self._items_per_task:
            self._send(self._unsent.pop(worker), worker)

    def _send(self, items: list[_Item], worker: str) -> None:
        attempt = _Attempt(worker, self._submit([item.content for item in items], worker), items)
        self._attempts.add(attempt)
        for item in items:
            item.attempt = attempt

    def send_the_rest(self) -> None:
        while self._unsent:
            worker, items = self._unsent.popitem()
            step = ceil_div(len(items), self._threads.get(worker, 1))
            for start in range(0, len(items), step):
                self._send(items[start : start + step], worker)

    def take(self) -> Any:
        first = self.line[0]
        while isinstance(first, _Item) and first.result is None:
            if first.attempt:
                self._collect(first.attempt)
            else:
                self.send_the_rest()
        self.line.popleft()
        ready = first.result if isinstance(first, _Item) else first
        if isinstance(ready, Exception):
            raise ready
        assert ready is not None
        return ready.result

    def _collect(self, attempt: _Attempt) -> None:
        try:
            results, seconds, nbytes = attempt.future.result()
        except (CancelledError, KilledWorker) as error:
            self._start_orphans(attempt, error)
            return
        except Exception as error:
            earlier = map(ReadyResult, vars(error).pop(EARLIER_RESULTS, ()))
            outcomes: list[ReadyResult | Exception] = [*earlier, error]
            for item, outcome in zip(attempt.items, outcomes, strict=False):
                item.result = outcome
            return
        attempt.future.release()
        self._attempts.remove(attempt)
        self._losses, count = 0, len(results)
        for item, result in zip(attempt.items, results, strict=False):
            item.result, item.attempt = ReadyResult(result), None
        if not self._task_nbytes:
            wanted = sum(self._threads.values()) / _TASKS_A_SECOND / max(seconds, 1e-6)
            fitting = MOST_RESULT_NBYTES / 2 / max(1, nbytes)
            self._items_per_task = max(1, int(min(count * wanted, count * fitting, _MOST_ITEMS)))
        if rest := attempt.items[count:]:
            self._send(rest, attempt.worker)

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
        lost = {own for own in self._attempts if own.is_orphan or own is failed}
        self._attempts -= lost
        for item in self.line:
            if isinstance(item, _Item) and item.attempt in lost:
                self._deal(item)
        self.send_the_rest()

    @contextmanager
    def watched(self) -> Generator[None, None, None]:
        """Keep the list of workers fresh, and cancel the tasks of those that are gone or paused."""
        is_over = threading.Event()

        def watch() -> None:
            while not is_over.wait(POLL_SECONDS):
                attempts = self._attempts.copy()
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
            for attempt in self._attempts:
                attempt.future.release()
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
