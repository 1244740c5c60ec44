"""Running one epoch: threads fill a window while they cut batches from the one before.

One thread submits every task, in the order of the plan and with the tasks that it comes after, so
timing has no say in what a batch holds. That is not the caller's, which only takes what is ready.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from chunkflow.base.workers import Workers
from chunkflow.batches.ahead import ahead
from chunkflow.batches.batching import Batcher, RawBatch
from chunkflow.memory.recycling import Recycler
from chunkflow.plans.permutation import Integers
from chunkflow.plans.windows import BatchCut, PassPlan, Window
from chunkflow.plans.working_set import WorkingSet
from chunkflow.reading.cached_table import CachedTable
from chunkflow.reading.reader import Reader
from chunkflow.reading.table import Batch


@dataclass
class _Load:
    """A window on its way into a buffer, or into a cached table."""

    window: Window
    cuts: Iterator[BatchCut]
    buffer: Batch
    cached: weakref.ref[CachedTable] | None
    """Weak, or a paused pass would keep a table that the budget has let go."""
    order: Future[Integers | None]
    """Done once the rows are there."""
    turn: threading.Lock = field(default_factory=threading.Lock)


class Pipeline:
    """`then` is a framework's own conversion of each batch."""

    def __init__(
        self,
        batcher: Batcher,
        plan: PassPlan,
        memory: WorkingSet,
        then: Callable[[Any], Any],
        window_rows: int,
        reads_all: bool,
    ) -> None:
        self._batcher, self._plan, self._memory = batcher, plan, memory
        self._then, self._window_rows = then, window_rows
        self._reader = Reader(
            batcher.table, batcher.options.priority, memory.reads, reads_all=reads_all
        )
        if batcher.options.cache:
            CachedTable.admit(batcher.table)
        self._workers = Workers(memory.threads)
        self._unfinished: RawBatch | None = None
        queued = memory.queued_tasks * memory.batches_per_task
        self._recyclers = {
            name: Recycler((plan.steps.batch_rows, *values.shape[1:]), values.dtype, queued)
            for name, values in batcher.empty_batch(0).items()
        }

    def batches(self) -> Generator[Any, None, None]:
        counter, clock = self._batcher.table.counter.mine(), time.perf_counter_ns
        with (
            self._workers,
            closing(ahead(self._submit_tasks(), self._memory.queued_tasks)) as tasks,
        ):
            asked = clock()
            for task in tasks:
                batches = task.result()
                counter["wait_ns"] += clock() - asked
                while batches:
                    yield batches.popleft()
                asked = clock()

    def _submit_tasks(self) -> Iterator[Future[deque[Any]]]:
        """Submit one more task for each one taken, and refill each buffer as it comes free."""
        windows = self._plan.windows()
        loads = deque(
            self._load(window, cuts, self._batcher.empty_window(self._window_rows), after=())
            for window, cuts in islice(windows, self._memory.windows)
        )
        recent: deque[Future[deque[Any]]] = deque(maxlen=self._memory.queued_tasks)
        while loads:
            load = loads.popleft()
            while cuts := list(islice(load.cuts, self._memory.batches_per_task)):
                work = [(cut, self._raw_batch_for(load.window, cut)) for cut in cuts]
                after: list[Future[Any]] = [load.order]
                after += [recent[-1]] if cuts[0].offset else []  # it began this batch
                fill = partial(self._fill, load, work)
                recent.append(self._workers.submit(fill, after=after, urgent=True))
                del work, fill  # the batches are the caller's to free
                yield recent[-1]
            for window, next_cuts in islice(windows, 1):
                loads.append(self._load(window, next_cuts, load.buffer, after=list(recent)))

    def _raw_batch_for(self, window: Window, cut: BatchCut) -> RawBatch:
        raw = self._unfinished or RawBatch(self._empty_batch(cut.batch_rows))
        raw.origins.append((window, cut))
        self._unfinished = None if cut.ends_batch else raw
        return raw

    def _empty_batch(self, rows: int) -> Batch:
        return {name: recycler.empty(rows) for name, recycler in self._recyclers.items()}

    def _load(
        self, window: Window, cuts: Iterator[BatchCut], buffer: Batch, after: Sequence[Future[Any]]
    ) -> _Load:
        window = self._batcher.as_read(window)
        if cached := CachedTable.find(self._batcher.table):
            jobs = list(self._reader.filling_tasks(window.pieces, cached))
        else:
            jobs = list(self._batcher.jobs(self._reader, window, buffer))
        order = self._workers.submit(window.rows if cached else window.order)
        reads = [self._workers.submit(job, after=after) for job in jobs]
        ready = self._workers.submit(order.result, after=[order, *after, *reads], urgent=True)
        return _Load(window, cuts, buffer, weakref.ref(cached) if cached else None, ready)

    def _locate(self, load: _Load) -> tuple[Batch, Integers | None]:
        """Return the arrays that have a window's rows, and their places there."""
        with load.turn:
            order = load.order.result()
            if load.cached and (cached := load.cached()):
                return cached.arrays, order
            if load.cached:
                for job in self._batcher.jobs(self._reader, load.window, load.buffer):
                    job()
                load.cached, load.order = None, Future()
                load.order.set_result(order := load.window.order())
            return load.buffer, order

    def _fill(self, load: _Load, work: list[tuple[BatchCut, RawBatch]]) -> deque[Any]:
        source, order = self._locate(load)
        batches: deque[Any] = deque()
        for cut, raw in work:
            self._batcher.gather(source, order, cut, raw.arrays)
            if cut.ends_batch:
                batches.append(self._then(self._batcher.complete(raw)))
        return batches
