"""Reading on a local Dask cluster of one-thread workers, and planning for a large one."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import dask.array
import numpy as np
import zarr
from distributed import Client, LocalCluster

import chunkflow
from benchmarks.trial import Trial, measure
from benchmarks.workloads import Columns
from chunkflow.plans.chunking import Chunking
from chunkflow.plans.epoch import EpochPlan, Position, Stage

WIDE = "box_feature/data"


@contextmanager
def cluster(workers: int, threads: int = 1) -> Iterator[Client]:
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=threads, **options) as local,
        Client(local) as client,
    ):
        yield client


def count(partition: Columns) -> int:
    return int(np.count_nonzero(partition[WIDE]))


def _count_slowly(partition: Columns) -> int:
    """Hold the GIL for a fraction of a millisecond a row, as decoding in Python does."""
    return sum(sum(map(bool, row.ravel().tolist())) for row in partition[WIDE])


def _mapped(function: Callable[[Columns], int], store: Path, client: Client) -> int:
    ds = chunkflow.open_dataset(store, columns=WIDE, memory_budget="256MiB")
    return sum(ds.map_partitions(function, client, progress=False))


def _from_zarr(store: Path, client: Client, by_shard: bool) -> int:
    array = zarr.open_array(store, path=WIDE, mode="r")
    lazy = dask.array.from_zarr(array, chunks=array.shards if by_shard else None)
    return int(
        client.compute(lazy.map_blocks(_count_block, chunks=(1, 1, 1), dtype=int).sum()).result()
    )


def _count_block(block: np.ndarray) -> np.ndarray:
    return np.full((1, 1, 1), np.count_nonzero(block))


COUNTERS = {
    "`map_partitions`": partial(_mapped, count),
    "`from_zarr`, a task for each shard": partial(_from_zarr, by_shard=True),
    "`from_zarr` as it comes": partial(_from_zarr, by_shard=False),
}
count_slowly = partial(_mapped, _count_slowly)


def timed(counter: Callable[[Path, Client], int], store: Path, client: Client) -> tuple[float, int]:
    started = time.perf_counter()
    total = counter(store, client)
    return time.perf_counter() - started, total


def second_pass(store: Path, stored_nbytes: int, client: Client) -> float:
    """Return the share that is read again when each of two workers can cache 60% of the store."""
    ds = chunkflow.open_dataset(store, memory_budget=int(0.6 * stored_nbytes))
    totals = [
        (sum(ds.map_partitions(count, client, progress=False)), ds.stats.bytes_read)[1]
        for _ in range(2)
    ]
    return totals[1] / totals[0] - 1


def rates(store: Path, client: Client, seconds: float, count: int) -> tuple[float, float]:
    """Map a function that only sleeps, and return the partitions and the tasks of a second."""

    def tasks_so_far() -> int:
        return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)

    ds = chunkflow.open_dataset(store)
    list(ds.map_partitions(len, client, count=8, progress=False))  # the workers import
    before, started = tasks_so_far(), time.perf_counter()
    some = ds.subset(slice(count))
    list(some.map_partitions(lambda _: time.sleep(seconds), client, rows=1, progress=False))
    elapsed = time.perf_counter() - started
    return count / elapsed, (tasks_so_far() - before) / elapsed


def plan_100_terabytes(resumed: bool) -> Trial:
    """10^8 chunks and 1,024 ranks of 4 workers; `resumed`, half done by 1,000 ranks before."""
    stages = (Stage(1000, 4, 256, 256, False, steps=200_000),) * resumed
    position = Position(0, 0, (*stages, Stage(1024, 4, 256, 256, False)))

    def plan() -> None:
        chunks = Chunking.along_storage(range(10**8 * 1024), 1024)
        next(EpochPlan(chunks, position).pass_of(517, 0).windows())

    return measure(plan)
