"""Running one epoch: threads fill a window while the caller takes the batches of the one before.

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

from chunkflow import kernel
from chunkflow.base.workers import Workers
from chunkflow.batches.ahead import ahead
from chunkflow.batches.batching import Batcher, Loaded, RawBatch
from chunkflow.batches.options import BatchOptions
from chunkflow.batches.spares import Spares
from chunkflow.plans.moves import Line
from chunkflow.plans.windows import BatchCut, BatchCuts, PassPlan, Window
from chunkflow.plans.working_set import WorkingSet
from chunkflow.reading.cached_table import CachedTable
from chunkflow.reading.reader import Reader
from chunkflow.reading.table import Table
from chunkflow.reading.trays import Tray

_CALLERS_BATCHES = 2  # a loop has one until it gets the next


@dataclass
class _Load:
    """A window on its way into trays, or else into a cached table, while that lasts."""

    window: Window
    cuts: Iterator[BatchCut]
    trays: dict[str, Tray]
    loaded: Future[Loaded]
    """Done once the rows are there."""
    turn: threading.Lock = field(default_factory=threading.Lock)


class Pipeline:
    """`then` is a framework's own conversion of each batch."""

    def __init__(
        self,
        table: Table,
        options: BatchOptions,
        plan: PassPlan,
        memory: WorkingSet,
        spares: Spares,
        then: Callable[[Any], Any],
        window_rows: int,
        reads_all: bool,
    ) -> None:
        self._plan, self._then, self._window_rows = plan, then, window_rows
        self._reader = Reader(
            table, options.priority, memory.reads, reads_all=reads_all, key=options.jitter_key
        )
        if options.cache:
            CachedTable.admit(table)
        # Weak, or a paused pass would keep a table that the budget has let go.
        cached = CachedTable.find(table)
        self._cached = weakref.ref(cached) if cached else lambda: None
        sparing = memory.sparing_a_batch(is_busy=options.calls_the_user)
        fills = bool(sparing and kernel.is_compiled and not cached and not table.samples.shape)
        batch_rows = max(1, min(plan.given.batch_rows, plan.given.row_count))
        alive = memory.queued_tasks * memory.batches_per_task + _CALLERS_BATCHES
        alive += fills * memory.windows * window_rows // batch_rows
        recyclers = spares.recyclers(batch_rows, alive, options.dense)
        is_filling = fills and recyclers.keys() - options.dense.keys()
        self._memory = sparing if sparing and is_filling else memory
        self._batcher = Batcher(table, options, recyclers, fills_batches=fills)
        self._only_hands_over = (fills or not recyclers) and not (
            options.calls_the_user or options.casts or options.paddings or options.dense
        )
        self._workers = Workers(memory.threads)
        self._unfinished: RawBatch | None = None

    def batches(self) -> Generator[Any, None, None]:
        counter, clock = self._batcher.table.counter.mine(), time.perf_counter_ns
        # The workers close first, as the other thread may be waiting for them.
        with closing(ahead(self._tasks(), self._memory.queued_tasks)) as tasks, self._workers:
            asked = clock()
            for task in tasks:
                batches = task.result() if isinstance(task, Future) else task
                counter["wait_ns"] += clock() - asked
                while batches:
                    yield batches.popleft()
                asked = clock()

    def _tasks(self) -> Iterator[Future[deque[Any]] | deque[Any]]:
        """Start one more task for each one taken, and refill trays as they come free."""
        windows = self._plan.windows()
        loads = deque(
            self._load(window, cuts, self._batcher.trays(self._window_rows), after=())
            for window, cuts in islice(windows, self._memory.windows)
        )
        recent: deque[Future[deque[Any]]] = deque(maxlen=self._memory.queued_tasks)
        while loads:
            load = loads.popleft()
            while cuts := list(islice(load.cuts, self._memory.batches_per_task)):
                work = [(cut, self._raw_batch_for(load.window, cut)) for cut in cuts]
                if self._only_hands_over:  # a worker would first have to finish its reading
                    if batches := self._fill(load, work):  # or the caller would wait for the next
                        yield batches
                    continue
                after: list[Future[Any]] = [load.loaded]
                after += [recent[-1]] if cuts[0].offset else []  # it began this batch
                fill = partial(self._fill, load, work)
                recent.append(self._workers.submit(fill, after=after, urgent=True))
                del work, fill  # the batches are the caller's to free
                yield recent[-1]
            for window, next_cuts in islice(windows, 1):
                loads.append(self._load(window, next_cuts, load.trays, after=list(recent)))

    def _raw_batch_for(self, window: Window, cut: BatchCut) -> RawBatch:
        raw = self._unfinished or RawBatch()
        raw.origins.append((window, cut))
        self._unfinished = None if cut.ends_batch else raw
        return raw

    def _load(
        self, window: Window, cuts: BatchCuts, trays: dict[str, Tray], after: Sequence[Future[Any]]
    ) -> _Load:
        window, submit = self._batcher.as_read(window), self._workers.submit
        if cached := self._cached():
            opened = submit(partial(self._number, window))
            reads = list(map(submit, self._reader.filling_tasks(window.pieces, cached)))
        else:
            line = Line.of(window.pieces)
            opened = submit(
                partial(self._open, trays, window, line, cuts), after=after, urgent=True
            )
            reads = [submit(task, after=[opened]) for task in self._reader.tasks(line, trays)]
        loaded = submit(partial(_close, opened), after=[opened, *after, *reads], urgent=True)
        return _Load(window, iter(cuts), trays, loaded)

    def _open(
        self, trays: dict[str, Tray], window: Window, line: Line, cuts: BatchCuts | None = None
    ) -> Loaded:
        return self._batcher.open(trays, window, line, window.arrange(), cuts)

    def _number(self, window: Window) -> Loaded:
        """In a cached table, a sample begins at its own number."""
        rows = window.rows()
        return Loaded({}, rows, rows)

    def _locate(self, load: _Load) -> Loaded:
        with load.turn:
            if (loaded := load.loaded.result()).trays:
                return loaded
            if cached := self._cached():
                return loaded._replace(trays=cached.trays)
            loaded = self._open(load.trays, load.window, line := Line.of(load.window.pieces))
            for task in self._reader.tasks(line, load.trays):
                task()
            load.loaded = Future()
            load.loaded.set_result(loaded)
            return loaded

    def _fill(self, load: _Load, work: list[tuple[BatchCut, RawBatch]]) -> deque[Any]:
        loaded, batches = self._locate(load), deque[Any]()
        for cut, raw in work:
            self._batcher.give(loaded, cut, raw)
            if cut.ends_batch:
                batches.append(self._then(self._batcher.complete(raw)))
        return batches


def _close(opened: Future[Loaded]) -> Loaded:
    for tray in (loaded := opened.result()).trays.values():
        tray.close()
    return loaded
