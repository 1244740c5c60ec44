"""Writing a source whose arrays Dask has yet to compute."""

import math
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkflow.base.errors import ChunkflowError, UsageError
from chunkflow.base.progress import progress_bar
from chunkflow.base.workers import core_count
from chunkflow.cluster.connection import Connection
from chunkflow.conversion.convert import Settings, copied, finished, planned
from chunkflow.conversion.graphs import BlockTask, as_declared, computed, holds_too_much
from chunkflow.conversion.options import wishes
from chunkflow.conversion.plan import ConversionPlan
from chunkflow.conversion.report import ConversionReport
from chunkflow.io.paths import AnyPath
from chunkflow.model.arrays import Array
from chunkflow.model.assigned import ComputedArray
from chunkflow.model.forms import Form, Sparse
from chunkflow.model.gridded import GridArray
from chunkflow.model.in_memory import MemoryArray
from chunkflow.model.tree import Leaf, Source
from chunkflow.plans.regions import Index, Shape
from chunkflow.store.write.amendment import Amendment
from chunkflow.store.write.target import ConversionIdentity, Target
from chunkflow.writing.given import OF_THE_USER, Unseen, array_in_memory, with_plain_dates
from chunkflow.writing.parts import PartWriter, end_to_end


def lazy_arrays(source: Source) -> dict[str, ComputedArray]:
    return {p: a for p, a in source.arrays.items() if isinstance(a, ComputedArray)}


def with_default_client(settings: Settings, source: Source) -> Settings:
    """The user's Dask arrays are computed where `compute` would do it."""
    is_for_dask = source.location == OF_THE_USER and lazy_arrays(source)
    if is_for_dask and not settings.connection and "distributed" in sys.modules:
        from dask.base import get_scheduler

        if isinstance(
            client := getattr(get_scheduler(), "__self__", None), sys.modules["distributed"].Client
        ):
            return replace(settings, connection=Connection(client))
    return settings


def is_known(array: ComputedArray) -> bool:
    """Whether it can be laid out before it is computed."""
    return not array.dtype.hasobject and not any(map(math.isnan, array.lazy.shape))


def plan_computed(source: Source, target: AnyPath, settings: Settings) -> ConversionPlan:
    if unknown := [path for path, array in lazy_arrays(source).items() if not is_known(array)]:
        raise UsageError(
            f"The size of {unknown[0]!r} shows only as it is computed, so there is no dry run. "
            "Exclude it, or leave out dry_run."
        )
    return planned(source, target, replace(settings, pack=False))


def needs_parts(source: Source, plan: Callable[[], ConversionPlan], settings: Settings) -> bool:
    """Whether shards cannot be written straight from Dask's blocks."""
    arrays, room = lazy_arrays(source), settings.ledger.limit // (2 * core_count())
    if not arrays:
        return False
    if settings.seed is not None or settings.pack or not all(map(is_known, arrays.values())):
        return True
    return any(holds_too_much(each, room) for each in plan().arrays if each.path in arrays)


def write_computed(source: Source, store: Target, settings: Settings) -> ConversionReport:
    for choice, argument in ((settings.chunks, "chunks"), (settings.shards, "shards")):
        wishes(choice, source.arrays, argument)  # a mistake shows before anything is computed
    is_staged = needs_parts(source, lambda: planned(source, store.path, settings), settings)

    def make(writer: PartWriter) -> Source:
        return in_parts(source, writer, settings) if is_staged else source

    return write_made(make, source.files, store, settings)


def write_made(
    make: Callable[[PartWriter], Source], files: list[AnyPath], store: Target, settings: Settings
) -> ConversionReport:
    """Write a source that comes into being only once its store has been begun."""
    with store.building(ConversionIdentity.once()):
        with scratch_parts(store, files, settings) as writer:
            plan = planned(source := make(writer), store.path, settings)
            with settings.ledger.reserve(lambda _: plan):
                copier = copied(plan, store, settings)
        return replace(finished(plan, copier, source, store, settings, {}), started_over=False)


@contextmanager
def scratch_parts(
    site: Target | Amendment, files: list[AnyPath], settings: Settings
) -> Iterator[PartWriter]:
    site.begin_scratch()
    if connection := settings.connection:  # this refuses workers that cannot see the store
        connection.executor([*files, site.probe()], settings.ledger.limit, 0)
    writer = PartWriter(site.destination(on_cluster=bool(connection)), uuid.uuid4().hex)
    try:
        yield writer
    finally:
        with suppress(OSError, ChunkflowError):  # it goes with the rest of the scratch folder
            writer.destination.discard(writer.key)


@dataclass(frozen=True, eq=False, repr=False)
class _BlockToPart:
    """Writes one block of an array."""

    writer: PartWriter
    number: int
    path: str
    form: Form
    index: Index
    shape: Shape

    def __call__(self, blocks: list[Any]) -> tuple[str, Index, Array]:
        (block,), path = blocks, self.path
        if not isinstance(self.form, Sparse):
            block = as_declared(block, path, self.form, self.shape)
        try:
            is_open = isinstance(self.form, Sparse | Unseen)
            array = (
                array_in_memory(path, block) if is_open else MemoryArray.of(path, block, self.form)
            )
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"Cannot write {path!r}: {error}. Give it one kind of item.") from None
        return path, self.index, self.writer.write(self.number, {path: array})[path]


def in_parts(source: Source, writer: PartWriter, settings: Settings) -> Source:
    """Compute all of a source's Dask arrays into scratch files, and have it read those."""
    arrays, tasks = lazy_arrays(source), list[BlockTask[tuple[str, Index, Array]]]()
    if not arrays:
        return source
    for path, array in arrays.items():
        for index in np.ndindex(array.lazy.numblocks):
            shape = tuple(own[n] for own, n in zip(array.lazy.chunks, index, strict=True))
            write = _BlockToPart(writer, len(tasks), path, array.form, index, shape)
            tasks.append(BlockTask(write, [(array.lazy.name, *index)]))
    parts: dict[str, dict[Index, Array]] = {path: {} for path in arrays}
    with progress_bar("Computing", len(tasks), settings.progress, "blocks") as advance:

        def note(result: tuple[str, Index, Array]) -> None:
            parts[result[0]][result[1]] = result[2]
            advance(1)

        client = settings.connection.client() if settings.connection else None
        computed(list(arrays.values()), tasks, client, core_count(), note)
    nodes = dict(source.nodes)
    for path, array in arrays.items():
        leaf = nodes[path]
        assert isinstance(leaf, Leaf)
        nodes[path] = with_plain_dates(replace(leaf, array=_assembled(array, parts[path])))
    return replace(source, nodes=nodes)


def _assembled(array: ComputedArray, parts: Mapping[Index, Array]) -> Array:
    whole: Array
    if is_known(array):
        shape, edges = array.shape, array.edges
        whole = GridArray(path=array.path, shape=shape, form=array.form, edges=edges, blocks=parts)
    else:
        whole = end_to_end(array.path, [parts[index] for index in sorted(parts)])
    whole.dimension_names = array.dimension_names
    return whole
