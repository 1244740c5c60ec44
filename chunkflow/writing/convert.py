"""The `convert` function."""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal

from chunkflow.base.arguments import whole_number
from chunkflow.base.errors import UsageError, listing
from chunkflow.base.hints import deferred
from chunkflow.cluster.connection import ClientChoice, connection_of
from chunkflow.conversion.compression import check_compression
from chunkflow.conversion.convert import Settings, copy_files, planned
from chunkflow.conversion.options import ExtentChoice
from chunkflow.conversion.report import ConversionReport, report_of
from chunkflow.conversion.selection import Patterns, choose, gather_groups, number_sources
from chunkflow.io.locations import AccessOptions, Location, StorageOptions
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.sources import Locations, open_to_convert
from chunkflow.store.write.amendment import require_our_store
from chunkflow.store.write.target import new_target, undo_broken_swap
from chunkflow.transforms.joining.options import JoinOptions
from chunkflow.transforms.row_axis import RowAxis
from chunkflow.writing.computing import plan_computed, with_default_client, write_computed
from chunkflow.writing.extending import Addition, extend
from chunkflow.writing.given import GivesSource, given_source

if TYPE_CHECKING:
    from xarray import Dataset as XarrayDataset
else:
    XarrayDataset = deferred("xarray:Dataset")


def convert(
    source: "Locations | GivesSource | XarrayDataset | Mapping[str, Any]",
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
    append: bool = False,
) -> ConversionReport:
    """Copy files, stores, a dataset or computed arrays into a sharded Zarr v3 store.

    A list or glob of sources is joined along the rows. Sources are only read. If the conversion
    stops, a store that was at `target` stays whole, and the same call goes on from where it was.

    Parameters
    ----------
    source
        An HDF5, `.npy` or `.npz` file or a Zarr store, as a path, a URL or a zarr `Store`; a list
        or glob of them; or a folder, whose files become groups. Or a `Dataset`, an
        `xarray.Dataset`, or a dict of Dask or NumPy arrays: those start over after a stop.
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
    append
        Add the rows to a store at `target`, if there is one, under the checks of a join. A file
        that it has already is not added again.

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
    started, seed = time.perf_counter(), whole_number("seed", seed, 0)
    shuffle = shuffle or shuffle_columns is not None
    if seed and not shuffle:
        raise UsageError("seed has no effect on rows in order. Add shuffle=True or --shuffle.")
    settings = Settings(
        ledger_of(memory_budget),
        connection_of(client),
        progress,
        chunks,
        shards,
        check_compression(compression),
        seed if shuffle else None,
        shuffle_columns,
        pack,
        skip_unreadable,
    )
    access = AccessOptions.of(storage_options, allow_outside=allow_outside)
    joining, path = JoinOptions.of(sort, stack, None, decode, row_axis), access.locate(target)
    if append:
        _refuse("append=True", overwrite=overwrite, shuffle=shuffle, pack=pack, gather=gather)
        undo_broken_swap(path.resolve())
    if given := given_source(source, settings.ledger):
        reading = {"sort": sort, "stack": stack, "decode": decode, "row_axis": row_axis}
        _refuse("a source that is no file", gather=gather, source_index=source_index, **reading)
        settings = with_default_client(settings, given)
    if append and require_our_store(path.resolve()):
        addition = Addition(given or source, access, joining, include, exclude, source_index)
        report = extend(path.resolve(), addition, settings, dry_run=dry_run)
        return replace(report, seconds=time.perf_counter() - started)
    with closing(given or open_to_convert(source, access, joining, path)) as opened:
        chosen = gather_groups(choose(opened, include, exclude), gather, gather_as)
        chosen = number_sources(chosen, source_index)
        store = new_target(path, chosen.files, overwrite=overwrite)
        if dry_run:
            plan = (plan_computed if given else planned)(chosen, store.path, settings)
            return report_of(plan, plan.source, chosen, store.path)
        if given:
            report = write_computed(chosen, store, settings)
        else:
            is_one = "sources" not in chosen.record
            notes = {"origin": PurePath(chosen.location).name} if is_one else {}
            report = copy_files(chosen, store, settings, notes)
    return replace(report, seconds=time.perf_counter() - started)


def _refuse(circumstance: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value]:
        raise UsageError(f"{listing(given)} cannot go with {circumstance}. Leave that out.")
