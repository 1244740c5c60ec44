"""Tasks that take blocks of the user's Dask arrays, in one graph, so that each is computed once."""

import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from chunkflow.base.errors import ChunkflowError, ClusterError, UsageError
from chunkflow.conversion.array_plan import ArrayPlan
from chunkflow.conversion.bundles import Bundle
from chunkflow.conversion.shard_tasks import ShardJob, ShardOutcome, ShardStep
from chunkflow.io.durability import explaining_errors
from chunkflow.model.arrays import Array
from chunkflow.model.assigned import ComputedArray
from chunkflow.model.forms import Form, Values
from chunkflow.model.gridded import GridArray, blocks_in
from chunkflow.model.in_memory import MemoryArray, as_array
from chunkflow.plans.regions import Index, Region, Shape, ceil_div, shape_of

if TYPE_CHECKING:
    from distributed import Client

R = TypeVar("R")

# Dask holds about so many of its blocks for each thread, whatever is done with them.
_USUAL_BLOCKS = 3


@dataclass(frozen=True, eq=False, repr=False)  # Dask logs a task, and it may hold credentials
class BlockTask(Generic[R]):
    """A function of some blocks of one array."""

    function: Callable[[list[Any]], R]
    keys: list[Any]

    def __call__(self, *blocks: Any) -> R:
        return self.function(list(blocks))


def computed(
    arrays: Sequence[ComputedArray],
    tasks: Sequence[BlockTask[R]],
    client: "Client | None",
    threads: int,
    then: Callable[[R], None],
) -> None:
    """Run the tasks, and hand each result to `then`. Its order is that in which they end."""
    from dask.array import Array as DaskArray
    from dask.highlevelgraph import HighLevelGraph

    # Optimised one by one, each array would get its own copy of what they share.
    merged = HighLevelGraph.merge(*(array.lazy.__dask_graph__() for array in arrays))
    graph = dict(DaskArray.__dask_optimize__(merged, [task.keys for task in tasks]))
    name = f"chunkflow-write-{uuid.uuid4().hex}"
    own = {(name, n): (replace(task, keys=[]), *task.keys) for n, task in enumerate(tasks)}
    with _explaining():
        if client:
            _on_cluster(graph | own, list(own), client, then)
        else:
            _on_threads(graph | own, list(own), threads, then)


def _on_threads(graph: Any, keys: list[Any], threads: int, then: Callable[[Any], None]) -> None:
    from dask.threaded import get

    def note(key: Any, result: Any, *_: object) -> None:
        if key in wanted:
            then(result)

    wanted = set(keys)
    # The pool waits for its tasks, so none still writes as a failure is cleared up.
    with ThreadPoolExecutor(threads, "chunkflow") as pool:
        get(graph, keys, pool=pool, callbacks=[(None, None, None, note, None)])


def _on_cluster(graph: Any, keys: list[Any], client: "Client", then: Callable[[Any], None]) -> None:
    from distributed import KilledWorker, as_completed

    futures = client.get(graph, keys, sync=False)
    try:
        for _, result in as_completed(futures, with_results=True):
            if isinstance(result, CancelledError):
                raise result
            then(result)
    except (CancelledError, KilledWorker) as error:
        raise ClusterError(
            f"Dask has given up the tasks ({error!r:.200}). If workers ran out of memory, give "
            "them more or use smaller blocks. Then run it again."
        ) from error
    finally:
        for future in futures:
            future.release()


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except (ChunkflowError, CancelledError):
        raise
    except Exception as error:
        raise ChunkflowError(
            f"Computing the arrays raised {error!r}, so nothing was written."
        ) from error


def as_declared(block: Any, path: str, form: Form, shape: Shape) -> Values:
    """Dask takes the user's word for the shape and type of a block, and never looks."""
    try:
        values = as_array(block)
    except ValueError as error:
        raise UsageError(f"Cannot write {path!r}: {error}. Fill it in first.") from None
    if len(values.shape) != len(shape) or any(map(_differ, values.shape, shape)):
        raise UsageError(
            f"A block of {path!r} has the shape {values.shape}, where Dask expects {shape}. Give "
            "map_blocks the right chunks=."
        )
    if form.dtype.kind == "V" and values.itemsize == form.dtype.itemsize:
        return values.view(form.dtype)
    if values.dtype == form.dtype or not values.size or form.dtype.hasobject:
        return values
    if np.can_cast(values.dtype, form.dtype):
        with np.errstate(all="ignore"):
            cast = values.astype(form.dtype)
            if values.dtype.kind not in "iu" or (cast.astype(values.dtype) == values).all():
                return cast
    raise UsageError(
        f"A block of {path!r} is {values.dtype}, where Dask expects {form.name}. Give map_blocks "
        "the right dtype=, or end with astype."
    )


def _differ(found: int, expected: float) -> bool:
    return found != expected and not math.isnan(expected)


def holds_too_much(plan: ArrayPlan, room: int) -> bool:
    """Whether the blocks that one shard is written from are more than a thread can have."""
    array = plan.array
    assert isinstance(array, ComputedArray)
    block = [max(1, *lengths) for lengths in array.lazy.chunks]
    axes = zip(plan.layout.shards, block, array.shape, strict=True)
    held = math.prod(min(length, ceil_div(shard, own) * own) for shard, own, length in axes)
    return held > max(room // array.sizes.item_nbytes, _USUAL_BLOCKS * math.prod(block))


def shard_tasks(job: ShardJob, plan: ArrayPlan) -> Iterator[BlockTask[ShardOutcome]]:
    """Yield a task for each shard, which has none of the graph and only its own blocks' edges."""
    array = plan.array
    assert isinstance(array, ComputedArray)
    bare = GridArray(path=array.path, shape=array.shape, form=array.form, edges=(), blocks={})
    job = replace(job, bundles=[Bundle([replace(plan, array=bare)])])
    for index, regions in plan.shards():
        blocks = dict(pair for region in regions for pair in blocks_in(region, array.edges))
        write = _ShardOfBlocks(job, ShardStep(0, [{index: regions}]), list(blocks.values()))
        yield BlockTask(write, [(array.lazy.name, *block) for block in blocks])


@dataclass(frozen=True, eq=False, repr=False)
class _ShardOfBlocks:
    """Writes one shard, given the blocks that it meets."""

    job: ShardJob
    step: ShardStep
    extents: list[Region]

    def __call__(self, blocks: list[Any]) -> ShardOutcome:
        bare = self.job.bundles[0].arrays[0].array
        ends = [
            {end for e in own for end in (e.start, e.stop)}
            for own in zip(*self.extents, strict=True)
        ]
        edges, found = list(map(sorted, ends)), dict[Index, Array]()
        for extent, block in zip(self.extents, blocks, strict=True):
            index = tuple(own.index(axis.start) for own, axis in zip(edges, extent, strict=True))
            values = as_declared(block, bare.path, bare.form, shape_of(extent))
            found[index] = MemoryArray.of(bare.path, values, bare.form)
        assert isinstance(bare, GridArray)
        job = replace(self.job, scratch=replace(bare, edges=edges, blocks=found))
        with explaining_errors(job.destination.folder):
            return job.run([self.step])
