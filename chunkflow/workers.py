"""The threads that run every plan."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from queue import SimpleQueue
from typing import Any, Self, TypeVar
from weakref import WeakSet

T = TypeVar("T")

# How long closing waits for running tasks. Ours end sooner; a user's transform may not.
_GRACE_SECONDS = 1.0


def core_count() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Workers:
    """Threads that start tasks in the order of submission, so a task may wait for an earlier one.

    Unlike `ThreadPoolExecutor`, neither closing nor Ctrl-C waits long for a task that is stuck,
    unless the workers are `patient`: for tasks that write, and look at `closed` as they go.
    """

    def __init__(self, count: int, *, patient: bool = False) -> None:
        self.count, self._patient = count, patient
        self.closed = False
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        _open_workers.add(self)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, task))
        if len(self._threads) < self.count:
            thread = threading.Thread(target=self._serve, name="chunkflow", daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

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
            self._tasks.put(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in threads:
            # The garbage collector may close an abandoned iterator from one of its own threads.
            if thread is not threading.current_thread():
                thread.join(None if self._patient else max(0.0, deadline - time.monotonic()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self) -> None:
        while item := self._tasks.get():
            self._settle(*item)
            del item  # an idle thread must not keep its last result alive

    def _settle(self, future: Future[T], task: Callable[[], T]) -> None:
        if self.closed:
            future.cancel()
            return
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)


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
