"""Running one epoch: threads fill a window while they cut batches from the one before.

One thread submits every task, in the order of the plan and with the tasks that it comes after, so
timing has no say in what a batch holds. That is not the caller's, which only takes what is ready.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from chunkflow.errors import ChunkflowError, listing
from chunkflow.loading.ahead import ahead
from chunkflow.loading.casts import Casts, apply_casts
from chunkflow.loading.reader import Reader
from chunkflow.loading.table import Batch, Table, gather_sequences
from chunkflow.memory.cache import Worth
from chunkflow.memory.recycling import Recycler
from chunkflow.plans.permutation import Integers
from chunkflow.plans.rows import describe_rows
from chunkflow.plans.windows import Cut, PassPlan, Window
from chunkflow.plans.working_set import WorkingSet
from chunkflow.workers import Workers


@dataclass(frozen=True)
class BatchOptions:
    casts: Casts
    transform: Callable[[Batch], Any] | None
    row_index: str | None
    cache: bool
    then: Callable[[Any], Any] | None = None
    """A framework's own conversion, after the transform."""


@dataclass
class _Load:
    """A window on its way into a buffer."""

    window: Window
    cuts: Iterator[Cut]
    buffer: Batch
    order: Future[Integers | None]
    """Done once the buffer is full."""


@dataclass
class _Draft:
    """A batch being filled, and where its rows come from."""

    arrays: Batch
    origins: list[tuple[Window, Cut]] = field(default_factory=list)

    def describe_rows(self) -> str:
        rows = np.concatenate([window.rows_of(cut) for window, cut in self.origins])
        return describe_rows(rows)


class Pipeline:
    def __init__(
        self,
        table: Table,
        plan: PassPlan,
        options: BatchOptions,
        memory: WorkingSet,
        window_rows: int,
    ) -> None:
        self._table, self._plan, self._options, self._memory = table, plan, options, memory
        self._window_rows = window_rows
        self._reader = Reader(table, Worth.EACH_PASS if options.cache else None, memory.reads)
        self._workers = Workers(memory.threads)
        self._unfinished: _Draft | None = None
        self._recyclers = {
            name: Recycler(
                (plan.steps.batch_rows, *values.shape[1:]), values.dtype, memory.batches_per_task
            )
            for name, values in self._new_batch(0).items()
        }

    def batches(self) -> Generator[Any, None, None]:
        tally, clock = self._table.tally.mine(), time.perf_counter_ns
        with (
            self._workers,
            closing(ahead(self._submit_tasks(), self._memory.queued_tasks)) as tasks,
        ):
            asked = clock()
            for task in tasks:
                batches = task.result()
                tally["wait_ns"] += clock() - asked
                while batches:
                    yield batches.popleft()
                asked = clock()

    def _submit_tasks(self) -> Iterator[Future[deque[Any]]]:
        """Submit one more task for each one taken, and refill each buffer as it comes free."""
        windows = self._plan.windows()
        loads = deque(
            self._load(
                window, cuts, self._with_row_index(self._table.empty(self._window_rows)), after=()
            )
            for window, cuts in islice(windows, self._memory.windows)
        )
        recent: deque[Future[deque[Any]]] = deque(maxlen=self._memory.queued_tasks)
        while loads:
            load = loads.popleft()
            while cuts := list(islice(load.cuts, self._memory.batches_per_task)):
                work = [(cut, self._draft_for(load.window, cut)) for cut in cuts]
                after: list[Future[Any]] = [load.order]
                after += [recent[-1]] if cuts[0].offset else []  # it began this batch
                fill = partial(self._fill, load, work)
                recent.append(self._workers.submit(fill, after=after, urgent=True))
                del work, fill  # the batches are the caller's to free
                yield recent[-1]
            for window, next_cuts in islice(windows, 1):
                loads.append(self._load(window, next_cuts, load.buffer, after=list(recent)))

    def _draft_for(self, window: Window, cut: Cut) -> _Draft:
        draft = self._unfinished or _Draft(self._empty_batch(cut.batch_rows))
        draft.origins.append((window, cut))
        self._unfinished = None if cut.ends_batch else draft
        return draft

    def _empty_batch(self, rows: int) -> Batch:
        if rows < self._plan.steps.batch_rows:
            return self._new_batch(rows)
        return {name: recycler.empty() for name, recycler in self._recyclers.items()}

    def _new_batch(self, rows: int) -> Batch:
        shape, arrays = self._table.shown_shape, self._table.arrays
        return self._with_row_index({n: np.empty(shape(n, rows), arrays[n].dtype) for n in arrays})

    def _with_row_index(self, arrays: Batch) -> Batch:
        if self._options.row_index:
            arrays[self._options.row_index] = np.empty(len(next(iter(arrays.values()))), np.int64)
        return arrays

    def _load(
        self, window: Window, cuts: Iterator[Cut], buffer: Batch, after: Sequence[Future[Any]]
    ) -> _Load:
        if self._table.span:
            window = window.of_sequences(self._table.span)
        jobs = list(self._reader.jobs(window.pieces, buffer))
        if self._options.row_index:
            jobs.append(partial(window.row_numbers, buffer[self._options.row_index]))
        order = self._workers.submit(window.order)
        reads = [self._workers.submit(job, after=after) for job in jobs]
        ready = self._workers.submit(order.result, after=[order, *reads], urgent=True)
        return _Load(window, cuts, buffer, ready)

    def _fill(self, load: _Load, work: list[tuple[Cut, _Draft]]) -> deque[Any]:
        order, span = load.order.result(), self._table.span
        batches: deque[Any] = deque()
        for cut, draft in work:
            places = slice(cut.offset, cut.offset + cut.stop - cut.start)
            for name, values in load.buffer.items():
                if order is None:
                    draft.arrays[name][places] = values[cut.start : cut.stop]
                elif span and name in self._table.columns:
                    firsts = order[cut.start : cut.stop]
                    draft.arrays[name][places] = gather_sequences(values, firsts, span)
                else:  # the default mode would gather into a temporary array first
                    values.take(order[cut.start : cut.stop], 0, draft.arrays[name][places], "clip")
            if cut.ends_batch:
                batch, then = self._complete(draft), self._options.then
                batches.append(then(batch) if then else batch)
        return batches

    def _complete(self, draft: _Draft) -> Any:
        batch, transform = self._table.present(draft.arrays), self._options.transform
        batch = apply_casts(batch, self._options.casts, draft.describe_rows)
        try:
            return transform(batch) if transform else batch
        except Exception as error:
            raise ChunkflowError(
                f"The transform raised {error!r} on {draft.describe_rows()} of columns "
                f"{listing(map(repr, self._table.columns))}."
            ) from error
