"""Running one epoch on a Dask cluster: each window is a task, which returns its batches."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from chunkflow.cluster.executor import Cluster
from chunkflow.loading.ahead import ahead
from chunkflow.loading.batching import Batcher, BatchOptions, Draft
from chunkflow.loading.on_cluster import PlacedTable
from chunkflow.loading.reader import Reader
from chunkflow.loading.table import Batch, Table
from chunkflow.plans.windows import Cut, PassPlan, Window
from chunkflow.plans.working_set import WorkingSet, fit_reads
from chunkflow.workers import Workers


class _Unfinished(NamedTuple):
    """Rows as they are stored: a part of a batch, or a batch that needs no transform."""

    arrays: Batch


def cluster_batches(
    batcher: Batcher,
    plan: PassPlan,
    memory: WorkingSet,
    then: Callable[[Any], Any],
    cluster: Cluster,
) -> Generator[Any, None, None]:
    windows = _windows(batcher, plan, memory, cluster)
    finished = (deque(map(then, batches)) for batches in windows)
    with closing(windows), closing(ahead(finished, memory.windows)) as ready:
        while True:
            with batcher.table.tally.waiting():
                if (batches := next(ready, None)) is None:
                    return
            while batches:
                yield batches.popleft()


def _windows(
    batcher: Batcher, plan: PassPlan, memory: WorkingSet, cluster: Cluster
) -> Generator[Iterator[Any], None, None]:
    table, options = batcher.table, batcher.options
    least = replace(
        memory, reads=table.costs, windows=1, threads=1, queued_tasks=1, batches_per_task=1
    )
    stream = PlacedTable.of(table, cluster).prepare(partial(_work, options, least), table.span)
    sent: deque[tuple[Window, list[Cut]]] = deque()
    parts: list[Draft] = []

    def tasks() -> Iterator[tuple[object, object]]:
        for window, cuts in plan.windows():
            sent.append((window, list(cuts)))
            # Only rows in order come in the same windows in every epoch.
            first = window.pieces[0]
            yield sent[-1], (first[0], len(first)) if plan.lane.key is None else None

    def batches(window: Window, cuts: list[Cut], results: deque[Any]) -> Iterator[Any]:
        for cut in cuts:
            if not isinstance(result := results.popleft(), _Unfinished):
                yield result
                continue
            parts.append(Draft(result.arrays, [(window, cut)]))
            if cut.ends_batch:
                draft = _joined(parts)
                parts.clear()
                if options.transform:
                    yield from stream([(draft, None)], urgent=True)
                else:
                    yield batcher.complete(draft)

    with closing(stream(tasks())) as results:
        for result in results:
            yield batches(*sent.popleft(), result)


def _joined(parts: list[Draft]) -> Draft:
    if len(parts) == 1:
        return parts[0]
    arrays = {
        name: np.concatenate([part.arrays[name] for part in parts]) for name in parts[0].arrays
    }
    return Draft(arrays, [origin for part in parts for origin in part.origins])


def _work(
    options: BatchOptions, least: WorkingSet, table: Table, task: tuple[Window, list[Cut]] | Draft
) -> Any:
    """On a worker: cut a window into batches, or transform a batch that spans windows."""
    batcher = Batcher(table, options)
    if isinstance(task, Draft):
        return batcher.complete(task)
    window, cuts = batcher.as_read(task[0]), task[1]
    table.require(
        least.nbytes, "this loader on a Dask worker", " Or give a smaller shuffle_window."
    )
    results: deque[Any] = deque()

    def fit(room: int) -> WorkingSet:
        reads = fit_reads(least.reads, room - least.nbytes, cores=1)
        return replace(least, reads=reads.costs, threads=reads.threads)

    with table.ledger.reserve(fit) as memory, Workers(memory.threads) as workers:
        buffer, order = batcher.empty_window(sum(map(len, window.pieces))), window.order()
        workers.run(batcher.jobs(Reader(table, options.worth, memory.reads), window, buffer))
        for cut in cuts:
            arrays = batcher.empty_batch(cut.stop - cut.start)
            batcher.gather(buffer, order, cut._replace(offset=0), arrays)
            # Without a transform, casts are left to the client, so that the small type travels.
            is_ready = options.transform and cut.ends_batch and not cut.offset
            results.append(
                batcher.complete(Draft(arrays, [(window, cut)]))
                if is_ready
                else _Unfinished(arrays)
            )
    return results
