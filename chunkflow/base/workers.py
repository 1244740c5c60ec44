"""The threads that run every plan.

Ctrl-C may land between any two lines of Python, even those in `threading` and `queue` that hold a
lock. So the locks and queues that the caller shares with these threads are worked from C.
"""

import atexit
import ctypes
import heapq
import itertools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol, Self, TypeVar
from weakref import WeakSet

from chunkflow.base.errors import ChunkflowError

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

# How long closing waits for running tasks. Ours end sooner; a user's transform may not.
_GRACE_SECONDS = 1.0
_URGENT, _NORMAL = range(2)
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def core_count() -> int:
    """Return the number of cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_cpu_quotas()])


@cache
def _cpu_quotas() -> list[int]:
    """Return the cores that each cgroup around this process allows, as a container's does."""
    # Dask's count misses a parent's quota and some mounts, and a loader would wait for its import.
    quotas = []
    for folder, names in _quota_files():
        with suppress(OSError, ValueError):  # version 2 says "max" for none, and version 1 says -1
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            quotas += [math.ceil(quota / period)] if quota > 0 else []
    return quotas


def _quota_files() -> Iterator[tuple[Path, list[str]]]:
    with suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            # A container may have its own group mounted as the root.
            for group in (inner := Path(own.lstrip("/")), *inner.parents):
                if not controllers:
                    yield _CGROUPS / group, ["cpu.max"]
                elif "cpu" in controllers.split(","):
                    for mount in {controllers, "cpu"}:
                        yield _CGROUPS / mount / group, ["cpu.cfs_quota_us", "cpu.cfs_period_us"]


def until_forked(items: Iterable[T], remedy: str) -> Generator[T, None, None]:
    """Yield what threads make. A forked child has none of them, and would wait for ever."""
    process = os.getpid()
    for item in items:
        yield item
        if os.getpid() != process:
            raise ChunkflowError(
                f"This pass began before a fork, and its threads stayed in the parent. {remedy}"
            )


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

    @property
    def client(self) -> Any:
        """That of the cluster, or None."""

    def map(
        self, function: Callable[[S, T], R], shared: S, items: Iterable[T]
    ) -> Generator[R, None, None]:
        """Yield `function(shared, item)` for each item in order, working a few items ahead."""


class _Condition(threading.Condition):
    """One whose `with` block cannot be left with the lock held."""

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))


class _Future(Future[T]):
    """One that its thread can still finish after Ctrl-C has hit the caller."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()

    def result(self, timeout: float | None = None) -> T:
        if timeout is None and not self.done():
            finished: SimpleQueue[object] = SimpleQueue()
            self.add_done_callback(lambda _: finished.put(None))
            finished.get()
        return super().result(timeout)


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

    client = None

    def __init__(self, count: int, *, patient: bool = False) -> None:
        self.count, self._patient = count, patient
        self.closed = False
        self._ready: list[tuple[int, int, _Task]] = []
        """A heap."""
        self._calls: SimpleQueue[bool] = SimpleQueue()
        """True wakes a thread to look for tasks, and False ends it."""
        self._numbers = itertools.count()
        self._threads: set[threading.Thread] = set()
        _open_workers.add(self)

    def submit(
        self, function: Callable[[], T], *, after: Sequence[Future[Any]] = (), urgent: bool = False
    ) -> Future[T]:
        """Queue a task. If one that it comes after fails, it fails with that error."""
        task = _Task(function, list(after), _Future())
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
            self._threads.add(start_thread(self._serve))
        return task.future

    def _enqueue(self, entry: tuple[int, int, _Task]) -> None:
        if self.closed:
            entry[2].future.cancel()
        else:
            heapq.heappush(self._ready, entry)
            self._calls.put(True)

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
        finished: SimpleQueue[Future[object]] = SimpleQueue()
        pending = 0
        for task in tasks:
            if pending >= 4 * self.count:
                finished.get().result()
                pending -= 1
            self.submit(task).add_done_callback(finished.put)
            pending += 1
        finish(finished.get() for _ in range(pending))

    def close(self) -> None:
        """Cancel the tasks that have not started, and end the threads."""
        self.closed = True
        self._calls.put(False)
        threads, self._threads = self._threads.copy(), set()
        end_threads(threads, patient=self._patient)

    def abandon(self) -> None:
        """Close in a forked child, which has no threads to end and must not touch their locks."""
        self.closed, self._threads = True, set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self) -> None:
        # Ctrl-C may have kept `submit` from noting this thread.
        self._threads.add(threading.current_thread())
        _serving.workers = self
        while self._calls.get():
            while self._run_next():
                pass
        self._calls.put(False)  # for the next thread

    def _run_next(self) -> bool:
        try:
            *_, task = heapq.heappop(self._ready)
        except IndexError:
            return False
        if self.closed:
            task.future.cancel()
        else:
            task.run()
        return True


def finish(futures: Iterable[Future[Any]]) -> None:
    """Wait for every future, and raise the first error among them."""
    for future in futures:
        future.result()


def stop_if_closed() -> None:
    """End a long task that nobody waits for any more, as after Ctrl-C."""
    if (workers := getattr(_serving, "workers", None)) and workers.closed:
        raise CancelledError


def leave_to_this_process(owner: object) -> None:
    """Have no forked child finalize an object, which would flush or delete the parent's files."""
    _of_the_parent.add(owner)


_serving = threading.local()
_open_workers: WeakSet[Workers] = WeakSet()
_of_the_parent: WeakSet[object] = WeakSet()


@atexit.register
def _close_all() -> None:
    # A daemon thread frozen while it holds h5py's lock would hang the interpreter's exit.
    for workers in list(_open_workers):
        workers.close()


def _abandon_all() -> None:
    for workers in list(_open_workers):
        workers.abandon()
    for owner in list(_of_the_parent):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # the exit would clear any list of ours


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
