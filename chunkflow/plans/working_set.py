"""How a read divides its share of the memory budget. What it leaves is the cache's."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from chunkflow.base.sizes import MiB
from chunkflow.plans.chunking import WINDOW_CHUNKS

# Rows in order need a window only to keep the threads busy. A long one takes less planning.
_ORDERED_WINDOW_NBYTES, _LONG_WINDOW_NBYTES = 16 * MiB, 48 * MiB
# Handing a task to a thread costs about as much as copying this much, so small batches share one.
_TASK_NBYTES = 4 * MiB
_MOST_BATCHES_PER_TASK = 64
_FETCH_AHEAD_NBYTES = 4 * MiB
# A loop over partitions has the last one, the one that it is loading, and the one read ahead.
_PARTITIONS_ALIVE = 3
_SORTING_NBYTES, _PLANNED_BLOCK_NBYTES = 16, 512
# Threads that read remote storage mostly wait.
_WAITING_THREADS = 32


def most_threads(cores: int, is_remote: bool) -> int:
    return max(cores, _WAITING_THREADS) if is_remote else cores


class ReadCosts(NamedTuple):
    """The bytes that reading a dataset takes, whatever becomes of its rows."""

    fixed: int
    """Chunk indexes, and what the longest strings take beyond the usual."""
    thread: int
    fetch_ahead: int = 0
    """How much a thread fetches before it decodes any; it is faster with some than with none."""
    is_remote: bool = False
    decoders: int | None = None
    """If set, the threads take turns at decoding. One that waits holds only what it fetches."""
    block: int = 0
    """The least that a thread fetches."""

    def fetching_ahead(self) -> "ReadCosts":
        return self._replace(fetch_ahead=_FETCH_AHEAD_NBYTES)

    def total(self, threads: int) -> int:
        decoding = min(threads, self.decoders or threads)
        waiting = (threads - decoding) * max(self.fetch_ahead, self.block)
        return self.fixed + decoding * (self.thread + self.fetch_ahead) + waiting

    def threads_within(self, nbytes: int, cores: int) -> int:
        counts = range(most_threads(cores, self.is_remote), 1, -1)
        return next((threads for threads in counts if self.total(threads) <= nbytes), 1)


@dataclass(frozen=True)
class WorkingSet:
    """The memory of one pass over a loader. The defaults are the least that works."""

    reads: ReadCosts
    chunk_nbytes: int
    batch_nbytes: int
    window_chunks: int = 1
    windows: int = 1
    """2 reads the next window while batches are cut from this one."""
    threads: int = 1
    queued_tasks: int = 1
    batches_per_task: int = 1

    @property
    def window_nbytes(self) -> int:
        return self.window_chunks * self.chunk_nbytes

    @property
    def queue_nbytes(self) -> int:
        return self.queued_tasks * self.batches_per_task * self.batch_nbytes

    @property
    def nbytes(self) -> int:
        windows = self.windows * self.window_nbytes
        return self.reads.total(self.threads) + windows + self.queue_nbytes

    def sparing_a_batch(self, *, is_busy: bool) -> "WorkingSet | None":
        """Shorten the queue, if it can bear that, for a window that ends within a batch of its own.

        Threads that are busy with each batch need a task each, beside the caller's.
        """
        if self.batches_per_task > 1:
            return replace(self, batches_per_task=self.batches_per_task - 1)
        has_more = self.queued_tasks > (self.threads + 1 if is_busy else 1)
        return replace(self, queued_tasks=self.queued_tasks - 1) if has_more else None


def default_window(least: WorkingSet, chunk_count: int, budget: int, *, mixes: bool) -> int:
    """Return the chunks per window. The order depends on it, so the number of cores must not."""
    wanted = WINDOW_CHUNKS if mixes else _ORDERED_WINDOW_NBYTES // least.chunk_nbytes
    wanted = min(wanted, WINDOW_CHUNKS, chunk_count)
    overhead = replace(
        least, reads=least.reads.fetching_ahead(), windows=0, threads=2, queued_tasks=3
    ).nbytes
    # Large batches must not squeeze the window to nothing; the queue gives way instead.
    room = max(budget // 2 - max(overhead, budget // 32), budget // 4)
    buffers = 1 if wanted == chunk_count and wanted * least.chunk_nbytes <= room else 2
    spare = budget - replace(least, windows=0).nbytes
    return max(1, min(wanted, min(room // buffers, spare) // least.chunk_nbytes))


def widen(
    least: WorkingSet, window_count: int, room: int, cores: int, *, group_batches: bool
) -> WorkingSet:
    """Spend up to `room` bytes on prefetch and threads, the most useful first."""
    grouped = min(_TASK_NBYTES // max(1, least.batch_nbytes), _MOST_BATCHES_PER_TASK)
    steps: list[dict[str, Any]] = [{"windows": min(2, max(1, window_count))}, {"queued_tasks": 2}]
    steps += [{"threads": min(2, cores)}, {"queued_tasks": 3}]
    fetching = [{"reads": least.reads.fetching_ahead()}]
    steps += fetching if least.reads.is_remote else []
    if group_batches:
        steps += [{"batches_per_task": 2**power} for power in range(grouped.bit_length())]
    steps += fetching
    for threads in range(3, cores + 1):
        steps += [{"threads": threads}, {"queued_tasks": threads + 1}]
    if not group_batches:
        steps += [{"queued_tasks": cores + 2}]
    if least.reads.is_remote:
        # Windows are as large as for local data, so requests take some of the cache's share.
        room += room // 4
        steps += [{"threads": threads} for threads in range(cores, most_threads(cores, True) + 1)]
    best = least
    for step in steps:
        wider = replace(best, **step)
        if wider.nbytes <= room:
            best = wider
    return best


def lengthen(memory: WorkingSet, chunk_count: int, room: int) -> WorkingSet:
    """Spend what is left of `room` on long windows, for rows in order."""
    more = max(0, room - memory.nbytes) // (memory.windows * memory.chunk_nbytes)
    wanted = min(_LONG_WINDOW_NBYTES // memory.chunk_nbytes, WINDOW_CHUNKS, chunk_count)
    chunks = max(memory.window_chunks, min(wanted, memory.window_chunks + more))
    return replace(memory, window_chunks=chunks)


def deepen(
    least: WorkingSet, chunk_count: int, chunk_rows: int, blocks: int, room: int, cores: int
) -> WorkingSet:
    """Spend `room` on one long window, for rows so scattered that each window reads all `blocks`.

    Two windows of half the length would overlap their reading, and read twice as much.
    """
    bare = replace(least, window_chunks=0)
    bare = widen(bare, 1, min(room, max(room // 3, bare.nbytes)), cores, group_batches=False)
    spare, nbytes = room - bare.nbytes, least.chunk_nbytes + chunk_rows * _SORTING_NBYTES
    # The plan of a window has an entry for each block, or for each row if those are fewer.
    count = max(
        (spare - blocks * _PLANNED_BLOCK_NBYTES) // nbytes,
        spare // (nbytes + chunk_rows * _PLANNED_BLOCK_NBYTES),
    )
    if (count := min(count, chunk_count)) <= least.window_chunks:
        return least
    nbytes += min(blocks, count * chunk_rows) * _PLANNED_BLOCK_NBYTES // count
    return replace(bare, window_chunks=count, chunk_nbytes=nbytes)


class ReadSet(NamedTuple):
    """The memory of reads whose results go straight to the caller."""

    costs: ReadCosts
    threads: int
    prefetches: bool
    nbytes: int


def fit_reads(reads: ReadCosts, room: int, cores: int, part_nbytes: int = 0) -> ReadSet:
    """Fit threads into `room`, and one partition read ahead if there is space for that."""
    prefetches = part_nbytes > 0 and reads.total(1) + part_nbytes <= room
    spare = room - prefetches * part_nbytes
    if reads.is_remote and reads.fetching_ahead().total(1) <= spare:
        reads = reads.fetching_ahead()
    threads = reads.threads_within(spare, cores)
    # In a small budget, the cache has a better use for that.
    is_cheap = threads * _FETCH_AHEAD_NBYTES <= room // 4
    if is_cheap and reads.fetching_ahead().total(threads) + _PARTITIONS_ALIVE * part_nbytes <= room:
        reads = reads.fetching_ahead()
    nbytes = reads.total(threads)
    if prefetches:
        nbytes = min(room, nbytes + _PARTITIONS_ALIVE * part_nbytes)
    return ReadSet(reads, threads, prefetches, nbytes)


def default_partition_nbytes(reads: ReadCosts, budget: int) -> int:
    return max(budget // 2 - reads.fetching_ahead().total(2), budget // 4) // _PARTITIONS_ALIVE
