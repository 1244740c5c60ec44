"""A shuffled epoch from an S3 server that waits before each answer.

The server only reads, and sends files straight from the page cache, so that it leaves the cores to
the contenders. All of them sign their requests, with dummy keys.
"""

import asyncio
import multiprocessing
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import s3fs  # noqa: F401  (imported here, so that no contender is timed importing)
import tensorstore
import zarr
from aiohttp import web

import chunkflow
from benchmarks import trial
from benchmarks.contenders import BUDGET, tensorstore_windows
from benchmarks.workloads import Columns, column_names

DELAY_SECONDS = 0.03
SLICING = "zarr-python"
_REQUESTS = 128  # as chunkflow makes; tensorstore's own 32 is slower
_SLICED_CHUNKS = 20
_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def _serve(folder: Path, listener: socket.socket) -> None:
    async def answer(request: web.Request) -> web.StreamResponse:
        await asyncio.sleep(DELAY_SECONDS)
        file = folder / request.match_info["key"]
        is_served = file.is_file() and file.resolve().is_relative_to(folder)
        return web.FileResponse(file) if is_served else web.Response(status=404)

    application = web.Application()
    application.router.add_get("/bucket/{key:.*}", answer)
    web.run_app(application, sock=listener, print=None, access_log=None, backlog=1024)


@contextmanager
def server(folder: Path) -> Iterator[str]:
    """Yield the endpoint at which a folder is the bucket named "bucket"."""
    os.environ.update(_ENVIRONMENT)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(folder, listener)
        )
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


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
    return trial.digest(LOADERS[name](endpoint, store.name, column_names(source), size))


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
