"""The threads that run every plan."""

import atexit
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from queue import PriorityQueue
from typing import Any, NamedTuple, Protocol, Self, TypeVar
from weakref import WeakSet

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

# How long closing waits for running tasks. Ours end sooner; a user's transform may not.
_GRACE_SECONDS = 1.0
_URGENT, _NORMAL, _STOP = range(3)


def core_count() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def start_thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, name="chunkflow", daemon=True)
    thread.start()
    return thread


def end_threads(threads: Iterable[threading.Thread], *, patient: bool = False) -> None:
    """Wait for threads that have been told to end."""
    deadline = time.monotonic() + _GRACE_SECONDS
    for thread in threads:
        # The garbage collector may close an abandoned iterator from one of its own threads.
        if thread is not threading.current_thread():
            thread.join(None if patient else max(0.0, deadline - time.monotonic()))


class Executor(Protocol):
    """Threads, or a Dask cluster, where the function and all that it gets and gives are pickled."""

    def map(
        self, function: Callable[[S, T], R], shared: S, items: Iterable[T]
    ) -> Generator[R, None, None]:
        """Yield `function(shared, item)` for each item in order, working a few items ahead."""


class _Task(NamedTuple):
    function: Callable[[], Any]
    after: list[Future[Any]]
    future: Future[Any]

    def run(self) -> None:
        try:
            finish(self.after)
            self.future.set_result(self.function())
        except BaseException as error:
            self.future.set_exception(error)


class Workers:
    """Threads that run each task once the tasks it comes after are done.

    Unlike with `ThreadPoolExecutor`, neither closing nor Ctrl-C waits long for a task that is
    stuck, unless the workers are `patient`: for tasks that write, and look at `closed` as they go.
    """

    def __init__(self, count: int, *, patient: bool = False) -> None:
        self.count, self._patient = count, patient
        self.closed = False
        self._ready: PriorityQueue[tuple[int, int, _Task | None]] = PriorityQueue()
        self._numbers = itertools.count()
        self._threads: list[threading.Thread] = []
        _open_workers.add(self)

    def submit(
        self, function: Callable[[], T], *, after: Sequence[Future[Any]] = (), urgent: bool = False
    ) -> Future[T]:
        """Queue a task. If one that it comes after fails, it fails with that error."""
        task = _Task(function, list(after), Future())
        entry = [(_URGENT if urgent else _NORMAL, next(self._numbers), task)]
        arrivals, last = itertools.count(), len(after)

        def arrive(_: object = None) -> None:
            if next(arrivals) == last:
                # A future keeps its callbacks for good, so they must let go of the task.
                self._enqueue(entry.pop())

        for future in after:
            future.add_done_callback(arrive)
        arrive()
        if len(self._threads) < self.count and not self.closed:
            self._threads.append(start_thread(self._serve))
        return task.future

    def _enqueue(self, entry: tuple[int, int, _Task]) -> None:
        if self.closed:
            entry[2].future.cancel()
        else:
            self._ready.put(entry)

    def map(
        self, function: Callable[[S, T], R], shared: S, items: Iterable[T], per_thread: int = 4
    ) -> Generator[R, None, None]:
        pending: deque[Future[R]] = deque()
        for item in items:
            if len(pending) >= per_thread * self.count:
                yield pending.popleft().result()
            pending.append(self.submit(partial(function, shared, item)))
        while pending:
            yield pending.popleft().result()

    def run(self, tasks: Iterable[Callable[[], object]]) -> None:
        """Run all tasks, taking few from `tasks` at a time, and raise the first error."""
        pending: set[Future[object]] = set()
        for task in tasks:
            if len(pending) >= 4 * self.count:
                pending = _finish_one(pending)
            pending.add(self.submit(task))
        while pending:
            pending = _finish_one(pending)

    def close(self) -> None:
        """Cancel the tasks that have not started, and end the threads."""
        self.closed = True
        threads, self._threads = self._threads, []
        for _ in threads:
            self._ready.put((_STOP, next(self._numbers), None))
        end_threads(threads, patient=self._patient)

    def abandon(self) -> None:
        """Close in a forked child, which has no threads to end and must not touch their locks."""
        self.closed, self._threads = True, []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self) -> None:
        while task := self._ready.get()[2]:
            if self.closed:
                task.future.cancel()
            else:
                task.run()
            del task  # an idle thread must not keep its last result alive


def _finish_one(futures: set[Future[object]]) -> set[Future[object]]:
    done, pending = wait(futures, return_when=FIRST_COMPLETED)
    finish(done)
    return pending


def finish(futures: Iterable[Future[Any]]) -> None:
    """Wait for every future, and raise the first error among them."""
    for future in futures:
        future.result()


_open_workers: WeakSet[Workers] = WeakSet()


@atexit.register
def _close_all() -> None:
    # A daemon thread frozen while it holds h5py's lock would hang the interpreter's exit.
    for workers in list(_open_workers):
        workers.close()


def _abandon_all() -> None:
    for workers in list(_open_workers):
        workers.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
