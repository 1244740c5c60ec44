"""The `convert` function."""

import time
from contextlib import closing
from dataclasses import replace
from typing import Literal

from chunkflow.base.arguments import whole_number
from chunkflow.base.errors import SourceError, UsageError
from chunkflow.base.progress import progress_bar
from chunkflow.base.workers import Executor, Workers
from chunkflow.cluster.connection import ClientChoice, Connection, connection_of
from chunkflow.conversion.compression import check_compression
from chunkflow.conversion.copy import Copier
from chunkflow.conversion.options import ExtentChoice, wishes
from chunkflow.conversion.plan import ConversionPlan, plan_conversion
from chunkflow.conversion.report import ConversionReport, report_of
from chunkflow.conversion.selection import (
    Patterns,
    choose,
    dataset_of,
    find_unreadable,
    gather_groups,
    number_sources,
    refusal,
    without,
    without_optional,
)
from chunkflow.conversion.shuffling import shuffled
from chunkflow.conversion.storing import for_matrices, storable
from chunkflow.io.locations import AccessOptions, Location, StorageOptions
from chunkflow.io.paths import is_remote
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.memory.ledger import Ledger
from chunkflow.model.tree import Source
from chunkflow.sources import Locations, open_source
from chunkflow.store.packs import packed
from chunkflow.store.spec.documents import documents
from chunkflow.store.write.target import Target, new_target
from chunkflow.transforms.joining.options import JoinOptions
from chunkflow.transforms.matrices import with_matrices_as_groups
from chunkflow.transforms.row_axis import RowAxis


def convert(
    source: "Locations",
    target: "Location",
    *,
    memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
    overwrite: bool = False,
    skip_unreadable: bool = False,
    chunks: ExtentChoice = None,
    shards: ExtentChoice = None,
    compression: str | None = "auto",
    include: Patterns = None,
    exclude: Patterns = None,
    shuffle: bool = False,
    seed: int = 0,
    shuffle_columns: Patterns = None,
    pack: bool = False,
    gather: str | None = None,
    gather_as: Literal["rows", "episodes"] = "rows",
    dry_run: bool = False,
    progress: bool | None = None,
    client: "ClientChoice" = None,
    allow_outside: bool = False,
    storage_options: StorageOptions = None,
    sort: bool | str | None = None,
    stack: bool = False,
    source_index: str | None = None,
    decode: bool = False,
    row_axis: RowAxis = 0,
) -> ConversionReport:
    """Copy an HDF5, `.npy` or `.npz` file, or a Zarr store, into a sharded Zarr v3 store.

    A list or glob of sources is joined along the rows. Sources are only read. If the conversion
    stops, a store that was at `target` stays whole, and the same call goes on from where it was.

    Parameters
    ----------
    source
        A path, a URL or a zarr `Store`; or a list or glob of them.
    target
        Where the store is to be.
    memory_budget
        The most memory to hold.
    overwrite
        Replace a Zarr store at `target`, once the new one is finished.
    skip_unreadable
        Leave out what cannot be read, and list it in the report and the store.
    chunks, shards
        A number of rows, a shape or a size such as "4MiB"; or a dict of these by path or glob,
        or of lengths by the name of a dimension.
        By default, chunks are about 1 MiB over all columns, and shards about 32 MiB.
    compression
        "lz4", "zstd" (smaller and slower), "none", or "auto": LZ4 where a sample gains from it.
    include, exclude
        Paths of arrays or groups, or globs, to convert or to leave out.
    shuffle, seed
        Store the rows in a random order, which `verify` and `export` undo.
    shuffle_columns
        Where lengths differ: shuffle these arrays, and all that are as long as one of them.
    pack
        Keep small arrays together in a few files, where only chunkflow finds them by their paths.
    gather, gather_as
        Make columns of the sibling groups that a glob such as "data/demo_*" matches: with a row
        for each group, or as episodes that are joined along their first axis.
    dry_run
        Return the plan, and write nothing.
    progress
        Show a progress bar; by default, only on a terminal.
    client
        A Dask client, or a scheduler's address, whose workers write the shards.
    allow_outside
        Let an HDF5 file's links and virtual or external data lead outside its folder.
    storage_options
        For a source or target that is a URL, as fsspec takes it.
    sort, stack, source_index
        How several sources are joined and numbered, as for `open_dataset`.
    decode
        Store the values that CF's conventions stand for, and cells as AnnData with sparse rows.
    row_axis
        The axis to store first, as for `open_dataset`. `export` puts it back.

    Returns
    -------
    ConversionReport
        What was written, or in a dry run would be.

    Raises
    ------
    SourceError
        Some of the source cannot be read or carried, or the sources cannot be joined.
    TargetError
        The target is taken, or cannot be written.
    BudgetError
        The budget is too small. The message has the smallest that works.

    Examples
    --------
    >>> report = chunkflow.convert("data.h5", "data.zarr", chunks=2)
    >>> report.arrays["x"].chunks
    (2, 2)
    """
    started = time.perf_counter()
    ledger, compression = ledger_of(memory_budget), check_compression(compression)
    connection = connection_of(client)
    access = AccessOptions.of(storage_options, allow_outside=allow_outside)
    shuffle, seed = shuffle or shuffle_columns is not None, whole_number("seed", seed, 0)
    if seed and not shuffle:
        raise UsageError("seed has no effect on rows in order. Add shuffle=True or --shuffle.")
    joining = JoinOptions.of(sort, stack, None, decode, row_axis)
    with closing(open_source(source, access, joining)) as opened:
        chosen = gather_groups(choose(opened, include, exclude), gather, gather_as)
        chosen = number_sources(chosen, source_index)
        store = new_target(access.locate(target), chosen.files, overwrite=overwrite)
        readable = without_optional(chosen)
        if (unreadable := find_unreadable(readable, packs=pack)) and not skip_unreadable:
            raise refusal(chosen, unreadable)
        readable = storable(without(readable, unreadable))
        chunk_wishes = for_matrices(
            readable, wishes(chunks, readable.arrays, "chunks"), are_chunks=True
        )
        shard_wishes = for_matrices(
            readable, wishes(shards, readable.arrays, "shards"), are_chunks=False
        )
        if shuffle:
            readable = shuffled(readable, seed, shuffle_columns)
        readable = with_matrices_as_groups(readable, ledger.limit)
        if pack:
            readable = packed(readable)
            for path in readable.below(readable.record["pack"]):
                chunk_wishes[path] = 1
        plan = plan_conversion(
            readable,
            chunk_wishes,
            shard_wishes,
            compression,
            ledger,
            uploads=is_remote(store.path),
        )
        if dry_run:
            return report_of(plan, readable, chosen, store.path)
        report = _carry_out(plan, chosen, store, ledger, skip_unreadable, progress, connection)
    return replace(report, seconds=time.perf_counter() - started)


def _carry_out(
    plan: ConversionPlan,
    chosen: Source,
    store: Target,
    ledger: Ledger,
    skip_unreadable: bool,
    progress: bool | None,
    connection: Connection | None,
) -> ConversionReport:
    work, job = sum(each.nbytes * (2 if each.tile else 1) for each in plan.arrays), plan.job()
    with ledger.reserve(lambda _: plan), store.building(job):
        with (
            progress_bar("Converting", work, progress) as advance,
            Workers(plan.threads, patient=True) as workers,
        ):
            executor: Executor = workers
            if connection:
                paths = [*chosen.files, store.probe()]
                executor = connection.executor(paths, ledger.limit, plan.task_nbytes)
            copier = Copier(store, workers, executor, advance)
            copier.copy(plan)
        if plan.job() != job:
            raise SourceError(f"{chosen.location} changed while it was read. Convert it again.")
        copied = _without_damage(plan, copier, store, skip_unreadable)
        storage = {e.path: copier.storage(e) for e in plan.arrays if e.path in copied.nodes}
        stored = store.finish(documents(copied, plan.keys, storage), copied.record)
    return replace(
        report_of(plan, copied, chosen, store.path),
        stored_bytes=stored,
        reused_shards=copier.reused,
        started_over=store.started_over,
    )


def _without_damage(plan: ConversionPlan, copier: Copier, store: Target, skip: bool) -> Source:
    """Drop the datasets whose damage showed only as they were copied."""
    source = plan.source
    damaged = {
        dataset_of(source, p): copier.damaged[p] for p in source.arrays if p in copier.damaged
    }
    for path in damaged:
        store.discard(plan.keys[path])
    reasons = {f"/{path}": reason for path, reason in damaged.items()}
    if reasons and not skip:
        raise refusal(source, reasons)
    return without(source, reasons)
