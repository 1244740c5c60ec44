"""What a Dask worker keeps between tasks: the objects that they share, and one budget."""

import gc
import pickle
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import psutil
from dask.sizeof import sizeof
from distributed import Worker, get_worker
from distributed.utils import sync
from tornado.ioloop import PeriodicCallback

from chunkflow.base.errors import BudgetError, ChunkflowError, RemoteError, SourceError
from chunkflow.base.sizes import MiB, format_size
from chunkflow.io.paths import AnyPath, is_readable
from chunkflow.memory.ledger import D, Ledger

# Dask spills and warns about this far below where it pauses a worker.
_MARGIN = 0.1
# The rest is for what tasks load and return, and results that wait.
_SHARE_OF_ROOM = 2 / 3
_RETRY_SECONDS, _TIDY_SECONDS = 0.005, 5
MOST_RESULT_NBYTES = 4 * MiB
EARLIER_RESULTS = "chunkflow_results"

Results = tuple[list[Any], float, int]
"""Those of a task's first items, with the seconds and bytes that they have taken."""


@dataclass(frozen=True)
class SharedObject:
    """A pickled function that makes an object. Its key is that of the task which gave it."""

    key: str
    content: bytes = field(repr=False)  # Dask logs what a task fails on, and it holds credentials

    def __call__(self) -> "SharedObject":
        return self


class Guest(Protocol):
    """What the tasks of a user's own graph share. No client says when those are over."""

    def stays(self) -> bool:
        """Free what can be spared while it is idle, and say whether it is still worth keeping."""


class _WorkerLedger(Ledger):
    """A budget whose refusal points at the worker's memory limit."""

    def require(self, nbytes: int, job: str, remedy: str = "") -> None:
        if nbytes > self.limit:
            raise BudgetError(
                f"Worker {get_worker().name} has {format_size(self.limit)} for chunkflow, and "
                f"{job} needs {format_size(nbytes, round_up=True)}. Raise its memory limit.{remedy}"
            )

    def _try_reserve(self, token: object, fit: Callable[[int], D]) -> D | None:
        """Wait for room. Unlike a user's iterator, a task always ends and frees its own."""
        while (demand := super()._try_reserve(token, fit)) is None and fit(0).nbytes <= self.limit:
            time.sleep(_RETRY_SECONDS)
        return demand


class WorkerState:
    """The shared objects and the one budget of a Dask worker."""

    def __init__(self, worker: Worker) -> None:
        self.objects: dict[str, object] = {}
        self.guests: dict[str, Guest] = {}
        self.ledger = _WorkerLedger(0)
        self._lock = threading.Lock()
        self._budgets: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self.most_nbytes = _room(worker)
        self._scheduler, self._loop = worker.scheduler, worker.loop
        tidying = PeriodicCallback(self._tidy, 1000 * _TIDY_SECONDS)
        worker.periodic_callbacks["chunkflow"] = tidying  # stopped with the worker
        worker.loop.add_callback(tidying.start)

    def allow(self, owner: object, nbytes: int) -> None:
        """Make the budget the largest that any living owner asks for, as far as there is room."""
        self._budgets[owner] = nbytes
        self._fit_ledger()

    def _fit_ledger(self) -> None:
        self.ledger.resize(min(max(self._budgets.values(), default=0), self.most_nbytes))

    def open(self, shared_object: SharedObject) -> object:
        with self._lock:
            if (found := self.objects.get(shared_object.key)) is None:
                sync(self._loop, self._drop_released)
                found = self.objects[shared_object.key] = pickle.loads(shared_object.content)()
            return found

    async def _tidy(self) -> None:
        for key in [key for key, guest in self.guests.copy().items() if not guest.stays()]:
            del self.guests[key]
        await self._drop_released()
        # A failed task's traceback holds its table in a cycle, and an idle worker collects none.
        living = [*self.objects.copy().values(), *self.guests.copy().values()]
        if not {id(owner) for owner in self._budgets} <= set(map(id, living)):
            gc.collect()
            self._fit_ledger()

    async def _drop_released(self) -> None:
        """Dask drops spare copies of a shared object at any time: only the scheduler can tell."""
        if keys := list(self.objects):
            for key, state in (await self._scheduler.get_task_status(keys=keys)).items():
                if state is None:
                    self.objects.pop(key, None)
        self._fit_ledger()


def _room(worker: Worker) -> int:
    memory = worker.memory_manager
    limit = memory.memory_limit or psutil.virtual_memory().total
    free = ((memory.memory_pause_fraction or 0.8) - _MARGIN) * limit
    free -= psutil.Process().memory_info().rss
    return int(max(free * _SHARE_OF_ROOM, _MARGIN * limit))


_residents: WeakKeyDictionary[Worker, WorkerState] = WeakKeyDictionary()
_residents_lock = threading.Lock()


def worker_state(worker: Worker | None = None) -> WorkerState:
    worker = worker or get_worker()
    with _residents_lock:
        if worker not in _residents:
            _residents[worker] = WorkerState(worker)
        return _residents[worker]


def call(function: Callable[..., Any], items: bytes, *shared: SharedObject) -> Results:
    """Run a task. Its items are pickled, as Dask would search them for keys and tasks of its own.

    It leaves the rest to another task once it has many bytes of results. An error carries those
    before it, so that they still reach the caller.
    """
    results, nbytes = list[Any](), 0
    try:
        opened, started = list(map(worker_state().open, shared)), time.perf_counter()
        for item in pickle.loads(items):
            results.append(function(*opened, pickle.loads(item)))
            if (nbytes := nbytes + sizeof(results[-1])) > MOST_RESULT_NBYTES:
                break
    except (SourceError, RemoteError) as error:
        placed = type(error)(f"On worker {get_worker().name}: {error}")
        vars(placed)[EARLIER_RESULTS] = results
        raise placed from error.__cause__
    except Exception as error:
        vars(error)[EARLIER_RESULTS] = results
        raise
    return results, time.perf_counter() - started, nbytes


def forget(key: str, dask_worker: Worker) -> None:
    if dask_worker in _residents and _residents[dask_worker].objects.pop(key, None) is not None:
        gc.collect()  # arrays refer to themselves, and hold their files open


def inspect_worker(paths: Iterable[AnyPath], dask_worker: Worker) -> tuple[int, list[str]]:
    """Return the most memory that chunkflow may have here, and the paths that cannot be seen."""
    room = worker_state(dask_worker).most_nbytes
    return room, [fault for path in paths if (fault := _fault_of(path))]


def _fault_of(path: AnyPath) -> str | None:
    try:
        return None if is_readable(path) else str(path)
    except ChunkflowError as error:
        return f"{path} ({error})"
