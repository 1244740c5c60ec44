"""Running one epoch on a Dask cluster: each window is a task, which returns its batches."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from distributed import Client

from chunkflow.base.workers import Workers
from chunkflow.batches.ahead import ahead
from chunkflow.batches.batching import Batcher, RawBatch, lengths_for
from chunkflow.batches.options import BatchOptions
from chunkflow.cluster.executor import ReadyResult
from chunkflow.plans.moves import Line
from chunkflow.plans.windows import BatchCut, PassPlan, Window
from chunkflow.plans.working_set import WorkingSet, fit_reads
from chunkflow.reading.on_cluster import ClusterTable
from chunkflow.reading.reader import Reader
from chunkflow.reading.table import Table

_COPIES = 2  # a window, and the batches that are cut from it


class _Unfinished(NamedTuple):
    """Rows as they are stored: a part of a batch, or a batch that needs no transform."""

    columns: dict[str, Any]


def cluster_batches(
    batcher: Batcher, plan: PassPlan, memory: WorkingSet, then: Callable[[Any], Any], client: Client
) -> Generator[Any, None, None]:
    table, options = batcher.table, batcher.options
    placed = ClusterTable.of(table, client)
    # With room for a second window, that is fetched while the batches of the first are taken.
    count = 1 + (memory.windows - 1) * memory.window_nbytes // max(1, memory.batch_nbytes)

    def boxes() -> Iterator[list[Any]]:
        with ExitStack() as stack:
            cut = stack.enter_context(closing(_cut(batcher, plan, memory, placed)))
            if options.calls_the_user:  # a batch that spans windows has yet to get that
                tasks = ((item, None) for item in cut)
                work = partial(_complete, options)
                batches = stack.enter_context(closing(placed.stream(work, table.span, tasks, 0)))
            else:
                batches = (batcher.complete(item) for item in cut if isinstance(item, RawBatch))
            yield from ([then(batch)] for batch in batches)

    with closing(ahead(boxes(), count)) as ready:
        while True:
            with table.counter.waiting():
                if (boxed := next(ready, None)) is None:
                    return
            yield boxed.pop()


def _cut(
    batcher: Batcher, plan: PassPlan, memory: WorkingSet, placed: ClusterTable
) -> Generator[RawBatch | ReadyResult, None, None]:
    """Yield each batch, either transformed already or with its rows as they are stored."""
    table, sent = batcher.table, deque[tuple[Window, list[BatchCut]]]()
    least = WorkingSet(table.costs, memory.chunk_nbytes, memory.batch_nbytes, memory.window_chunks)

    def tasks() -> Iterator[tuple[tuple[Window, list[BatchCut]], Hashable]]:
        for window, cuts in plan.windows():
            sent.append((window, list(cuts)))
            # Only rows in order come in the same windows in every epoch.
            first = window.pieces[0]
            task = window.measured_by(None), sent[-1][1]
            yield task, (first[0], len(first)) if plan.lane.key is None else None

    work, parts = partial(_work, batcher.options, least), []
    with closing(
        placed.stream(work, table.span, tasks(), _COPIES * least.window_nbytes)
    ) as windows:
        for results in windows:
            window, cuts = sent.popleft()
            results.reverse()
            for cut in cuts:
                if not isinstance(result := results.pop(), _Unfinished):
                    yield ReadyResult(result)
                    continue
                parts.append(RawBatch(result.columns, [(window, cut)]))
                if cut.ends_batch:
                    yield batcher.join(parts)
                    parts = []


def _complete(options: BatchOptions, table: Table, raw: RawBatch) -> Any:
    return Batcher(table, options).complete(raw)


def _work(
    options: BatchOptions, least: WorkingSet, table: Table, task: tuple[Window, list[BatchCut]]
) -> list[Any]:
    """On a worker: cut a window into batches. Dask can tell the size of a list, and spill it."""
    batcher, results = Batcher(table, options), []
    window, cuts = batcher.as_read(task[0].measured_by(lengths_for(table, options))), task[1]
    if (needed := replace(least, windows=_COPIES)).nbytes <= table.ledger.limit:
        least = needed
    table.require(least.nbytes, "this loader", " Or give a smaller shuffle_window.")

    def fit(room: int) -> WorkingSet:
        reads = fit_reads(least.reads, room - least.nbytes, cores=1)
        return replace(least, reads=reads.costs, threads=reads.threads)

    with table.ledger.reserve(fit) as memory, Workers(memory.threads) as workers:
        line = Line.of(window.pieces)
        loaded = batcher.open(batcher.trays(len(line)), window, line, window.arrange())
        reader = Reader(table, options.priority, memory.reads, key=options.jitter_key)
        workers.run(reader.tasks(line, loaded.trays))
        for cut in cuts:
            raw = RawBatch(origins=[(window, cut)])
            batcher.give(loaded, BatchCut(cut.start, cut.stop, 0, cut.stop - cut.start), raw)
            # Without a transform, casts are left to the client, so that the small type travels.
            is_ready = options.calls_the_user and cut.ends_batch and not cut.offset
            results.append(batcher.complete(raw) if is_ready else _Unfinished(raw.columns))
    return results
