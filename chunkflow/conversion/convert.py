"""The `convert` function."""

import os
import time
from dataclasses import replace
from pathlib import Path

from chunkflow.conversion.compression import check_compression
from chunkflow.conversion.copy import copy_arrays
from chunkflow.conversion.options import ExtentChoice, wishes
from chunkflow.conversion.plan import plan_conversion
from chunkflow.conversion.progress import progress_bar
from chunkflow.conversion.report import ConversionReport
from chunkflow.conversion.selection import Patterns, choose
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.storage.files import local_path
from chunkflow.storage.sources import open_source
from chunkflow.storage.zarr.format import user_block_record
from chunkflow.storage.zarr.target import Target


def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
    overwrite: bool = False,
    chunks: ExtentChoice = None,
    shards: ExtentChoice = None,
    compression: str | None = "auto",
    include: Patterns = None,
    exclude: Patterns = None,
    dry_run: bool = False,
    progress: bool | None = None,
) -> ConversionReport:
    """Copy an HDF5, `.npy` or `.npz` file, or a Zarr store, into a sharded Zarr v3 store.

    The source is only read. If anything goes wrong, a store that was at `target` stays whole.

    Parameters
    ----------
    memory_budget
        The most memory to hold.
    overwrite
        Replace a Zarr store at `target`, once the new one is finished.
    chunks, shards
        A number of rows, a shape or a size such as "4MiB"; or a dict of these by path or glob.
        By default, chunks are about 1 MiB over all columns, and shards about 32 MiB.
    compression
        "lz4", "zstd" (smaller and slower), "none", or "auto": LZ4 where a sample gains from it.
    include, exclude
        Paths of arrays or groups, or globs, to convert or to leave out. `exclude` also takes
        "path@name" for an attribute that cannot be carried.
    dry_run
        Return the plan, and write nothing.
    progress
        Show a progress bar; by default, only on a terminal.
    """
    started = time.perf_counter()
    ledger, compression = ledger_of(memory_budget), check_compression(compression)
    chosen, skipped = choose(open_source(source), include, exclude)
    store = Target(local_path(target), Path(chosen.location), overwrite=overwrite)
    chunk_wishes = wishes(chunks, chosen.arrays, "chunks")
    shard_wishes = wishes(shards, chosen.arrays, "shards")
    plan = plan_conversion(chosen, chunk_wishes, shard_wishes, compression, ledger)
    report = ConversionReport.of_plan(plan, store.path, skipped)
    if dry_run:
        return report
    work = sum(each.array.nbytes * (2 if each.tile else 1) for each in plan.arrays)
    with ledger.reserve(lambda _: plan), store.building(), progress_bar(work, progress) as advance:
        copy_arrays(plan, store, advance)
        stored = store.finish(
            plan.root_attributes, user_block_record(chosen.user_block), plan.documents
        )
    return replace(report, stored_bytes=stored, seconds=time.perf_counter() - started)
