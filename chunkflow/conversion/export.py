"""The `export` function."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from chunkflow.base.errors import SourceError, TargetError, counted, listing
from chunkflow.base.progress import Advance, progress_bar
from chunkflow.base.sizes import format_size
from chunkflow.base.text import as_lines
from chunkflow.base.workers import Workers
from chunkflow.conversion.export_target import check_target
from chunkflow.conversion.omissions import omissions
from chunkflow.conversion.shuffling import unshuffled
from chunkflow.formats.hdf5.binding import UnboundError
from chunkflow.formats.hdf5.library import CHUNKS_PER_CALL, H5PY_ERRORS
from chunkflow.formats.hdf5.outlines import DatasetOutline, objects_of, outline_of
from chunkflow.formats.hdf5.writing import Hdf5Writer, create_file, user_block
from chunkflow.formats.labels import labelled
from chunkflow.io.durability import scratch_of, whole_file
from chunkflow.io.locations import AccessOptions, Location, StorageOptions
from chunkflow.io.paths import AnyPath, is_folder
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.model.arrays import Array, same_values, view
from chunkflow.model.fields import BLOCK_COPIES
from chunkflow.model.forms import Values
from chunkflow.model.tree import Leaf, Link, Source
from chunkflow.plans.coverage import occupied
from chunkflow.plans.regions import Region, grow, intersection, overlaps, whole, within
from chunkflow.plans.working_set import ReadCosts, fit_reads
from chunkflow.sources import open_source
from chunkflow.store.spec.records import refusing_malformed
from chunkflow.transforms.reordered import readable, spill_nbytes
from chunkflow.transforms.row_axis import with_axes_as_they_were

_SPARSE_CALL_ITEMS = 4096


@dataclass(frozen=True, repr=False)
class ExportReport:
    """What `export` wrote. It prints as a summary, and a line for each thing that is lacking."""

    target: AnyPath
    datasets: int
    stored_bytes: int
    omissions: list[str]
    """What the conversion left out, and the references that lead nowhere for that reason."""
    seconds: float

    def __repr__(self) -> str:
        data = f"{counted(self.datasets, 'dataset')} to {self.target}"
        summary = f"Exported {data} ({format_size(self.stored_bytes)}) in {self.seconds:.1f} s."
        return as_lines([summary, *self.omissions])


def export(
    store: "Location",
    target: "Location",
    *,
    overwrite: bool = False,
    memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> ExportReport:
    """Write a Zarr store to an HDF5 file, which for a converted file is that file again.

    The file takes its name only when it is whole and on disk.

    Parameters
    ----------
    store
        The Zarr store to read.
    target
        Where the file is to be.
    overwrite
        Replace an HDF5 file at `target`.
    memory_budget
        The most memory to hold.
    progress
        Show a progress bar; by default, only on a terminal.
    storage_options
        For a store or target that is a URL, as fsspec takes it.

    Returns
    -------
    ExportReport
        What was written.

    Raises
    ------
    SourceError
        The store is missing or cannot be read.
    TargetError
        The target is taken, or cannot be written.
    BudgetError
        The budget is too small. The message has the smallest that works.

    Examples
    --------
    >>> report = chunkflow.convert("data.h5", "data.zarr")
    >>> chunkflow.export("data.zarr", "back.h5").datasets
    2
    """
    started, ledger = time.perf_counter(), ledger_of(memory_budget)
    access = AccessOptions.of(storage_options)
    folder, path = access.locate(store), access.locate(target).resolve()
    if not is_folder(folder) and folder.is_file():
        raise SourceError(
            f"{folder} is a file. Name the Zarr store first, and the new file second."
        )
    source = open_source(folder)
    check_target(path, overwrite)
    source = labelled(with_axes_as_they_were(unshuffled(source, ledger.limit)))
    reading = ReadCosts(
        sum(array.index_nbytes for array in source.arrays.values()),
        max((array.scratch_nbytes for array in source.arrays.values()), default=0),
    )
    room = max(0, ledger.limit - reading.total(1)) // BLOCK_COPIES
    outlines = dict(_outlines(source, room))
    largest = max((outline.block_nbytes for outline in outlines.values()), default=0)
    spilling = spill_nbytes(source.arrays.values())
    costs = reading._replace(thread=max(spilling, reading.thread + BLOCK_COPIES * largest))
    ledger.require(costs.total(1), f"exporting {source.location}")
    with ledger.reserve(partial(fit_reads, costs, cores=1)), whole_file(path) as partial_path:
        lost = _write(partial_path, source, outlines, progress)
        nbytes = partial_path.stat().st_size
    notes = [
        f"{label} has lost its references to what the store lacks, such as {what}."
        for label, what in lost.items()
    ]
    if mixed := [f"/{p}" for p, n in source.nodes.items() if isinstance(n, Leaf) and n.is_shuffled]:
        notes.append(
            f"{listing(mixed)} stay in a random order. Only the whole of a store that was shuffled "
            "has the order of its source."
        )
    times = [f"/{path}" for path, array in source.arrays.items() if array.dtype.kind in "mM"]
    if times and source.is_decoded:
        notes.append(
            f"{listing(times)} hold NumPy's times, which h5py reads and netCDF does not. For a "
            "netCDF file, use xarray's to_netcdf."
        )
    seconds = time.perf_counter() - started
    return ExportReport(path, len(outlines), nbytes, [*omissions(source), *notes], seconds)


def _outlines(source: Source, room: int) -> Iterator[tuple[str, DatasetOutline]]:
    for name in objects_of(source):
        with refusing_malformed(source.location, name):
            outline = outline_of(source, name, room)
        if outline:
            yield name, outline


def _write(
    path: Path, source: Source, outlines: Mapping[str, DatasetOutline], progress: bool | None
) -> dict[str, str]:
    """Write the file, and return the references that it lacks."""
    paths = list(objects_of(source))
    regions = {name: list(_regions(outline)) for name, outline in outlines.items()}
    work = sum(len(regions[name]) * outline.block_nbytes for name, outline in outlines.items())
    with refusing_malformed(source.location):
        file, name = create_file(path, source), ""
    try:
        writer = Hdf5Writer(file, source, outlines)
        for name in paths[1:]:
            writer.make(name)
        with progress_bar("Exporting", work, progress) as advance:
            for name in paths:
                if not isinstance(source.nodes[name], Link):
                    writer.write_attributes(name)
                if regions.get(name):
                    arrays = outlines[name].arrays.values()
                    with Workers(1) as worker, readable(arrays, worker, scratch_of(path)):
                        _copy(writer, name, outlines[name], regions[name], advance)
        writer.hide_unlinked()
        file.close()
    except UnboundError as error:
        raise TargetError(f"Cannot write /{name} to HDF5: {error}.") from error
    except H5PY_ERRORS as error:
        is_of_the_data = isinstance(error, ValueError | TypeError)
        remedy = (
            "Convert the store without it"
            if is_of_the_data
            else "If the disk is full, free some space"
        )
        raise TargetError(f"Cannot write /{name} to HDF5 ({error}). {remedy}.") from error
    finally:
        with suppress(*H5PY_ERRORS):
            file.close()
    with path.open("r+b") as stream:
        stream.write(user_block(source))
    return writer.lost_references


def _regions(outline: DatasetOutline) -> Iterator[Region]:
    if outline.arrays and outline.shape is not None:
        shape = next(iter(outline.arrays.values())).shape[: len(outline.shape)]
        for _, regions in occupied(shape, outline.block, outline.boxes, (1,) * len(shape)):
            # The store may have a netCDF variable padded.
            cut = (intersection(region, whole(outline.shape)) for region in regions)
            yield from (region for region in cut if region is not None)


def _copy(
    writer: Hdf5Writer, path: str, outline: DatasetOutline, regions: list[Region], advance: Advance
) -> None:
    dataset, chunks = writer.open(path), outline.chunks or outline.block
    items = CHUNKS_PER_CALL * math.prod(chunks)
    # The store's chunks hold fill values around what was written, and those need not be allocated.
    skips_fill = outline.chunks and outline.boxes is not None and not outline.is_padded
    call = grow(
        chunks, outline.shape or (), min(items, _SPARSE_CALL_ITEMS) if skips_fill else items
    )
    for region in regions:
        fields = {
            names: array.values((*region, *whole(array.shape[len(region) :])))
            for names, array in outline.arrays.items()
        }
        for _, _, part in overlaps(region, call):
            parts = {names: view(values, part) for names, values in fields.items()}
            if not (skips_fill and all(map(_is_fill, parts.values(), outline.arrays.values()))):
                writer.write(path, dataset, within(region, part), parts)
        advance(outline.block_nbytes)


def _is_fill(values: Values, array: Array) -> bool:
    return bool(same_values(values, np.broadcast_to(array.fill, values.shape)).all())
