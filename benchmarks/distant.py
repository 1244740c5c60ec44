"""A shuffled epoch from a slow S3 server. Every contender signs its requests, with dummy keys."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import s3fs  # noqa: F401  (imported here, so that no contender is timed importing)
import tensorstore
import zarr

import chunkflow
import chunkflow.dataset.opening  # imported here, so that no contender is timed importing
import chunkflow.store.read.source
from benchmarks import digests, trial
from benchmarks.contenders import BUDGET, tensorstore_windows
from benchmarks.workloads import Columns, column_names

SLICING = "zarr-python"
_REQUESTS = 128  # as chunkflow makes; tensorstore's own 32 is slower
_SLICED_CHUNKS = 20


def _chunkflow(endpoint: str, store: str, names: list[str], size: int) -> Iterator[Columns]:
    options = {"memory_budget": BUDGET, "storage_options": {"endpoint_url": endpoint}}
    yield from chunkflow.open_dataset(f"s3://bucket/{store}", **options).batches(size, shuffle=True)


def _tensorstore(endpoint: str, store: str, names: list[str], size: int) -> Iterator[Columns]:
    # With a cache, it fetches each shard's index once.
    pools = {
        "s3_request_concurrency": {"limit": _REQUESTS},
        "cache_pool": {"total_bytes_limit": BUDGET // 4},
    }
    s3 = {"driver": "s3", "bucket": "bucket", "endpoint": endpoint, "aws_region": "us-east-1"}
    s3["aws_credentials"] = {"type": "environment"}
    context = tensorstore.Context(pools)
    specs = {
        name: {"driver": "zarr3", "kvstore": s3 | {"path": f"{store}/{name}/"}} for name in names
    }
    opening = {n: tensorstore.open(specs[n], recheck_cached=False, context=context) for n in names}
    yield from tensorstore_windows({name: opening[name].result() for name in names}, size)


LOADERS = {"chunkflow": _chunkflow, "tensorstore": _tensorstore}


def digest_epoch(name: str, endpoint: str, store: Path, source: Path, size: int) -> tuple[int, int]:
    return digests.digest(LOADERS[name](endpoint, store.name, column_names(source), size))


def time_epoch(name: str, endpoint: str, store: Path, source: Path, size: int) -> trial.Trial:
    names = column_names(source)
    if name == SLICING:
        return _time_slicing(endpoint, store.name, names)
    return trial.time_twice(lambda: LOADERS[name](endpoint, store.name, names, size))


def _time_slicing(endpoint: str, store: str, names: list[str]) -> trial.Trial:
    """Slice some chunks of rows, in a random order, and scale the time up to all of them."""
    options = {"endpoint_url": endpoint}
    group = zarr.open_group(f"s3://bucket/{store}", mode="r", storage_options=options)
    arrays = [group[name] for name in names]
    rows = min(array.chunks[0] for array in arrays)
    starts = np.random.default_rng(0).permutation(np.arange(0, arrays[0].shape[0], rows))
    some = starts[:_SLICED_CHUNKS]
    seconds, growth = trial.measure(lambda: [len(a[s : s + rows]) for s in some for a in arrays])
    return trial.Trial(seconds * len(starts) / len(some), growth)
