"""Carrying out a conversion plan."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from chunkflow.conversion.plan import ArrayPlan, ConversionPlan
from chunkflow.plans.regions import Region, Shape, cells, grid_shape, shape_of
from chunkflow.storage.arrays import Array, Values
from chunkflow.storage.scratch import ScratchArray
from chunkflow.storage.zarr.format import chunk_key
from chunkflow.storage.zarr.shards import ShardWriter, WholeFile
from chunkflow.storage.zarr.target import Target
from chunkflow.workers import Workers

Advance = Callable[[int], None]
"""Told of each number of source bytes that is done."""


def copy_arrays(plan: ConversionPlan, target: Target, advance: Advance) -> None:
    with Workers(plan.threads, patient=True) as workers:

        def report(nbytes: int) -> None:
            if workers.closed:
                raise CancelledError  # another task has failed, or the user pressed Ctrl-C
            advance(nbytes)

        def tasks(array_plan: ArrayPlan, array: Array) -> Iterator[Callable[[], None]]:
            yield partial(plan.source.check, array_plan.array)
            for region in cells(array.shape, array_plan.copy.task):
                yield partial(write_shards, array_plan, array, region, target.folder, report)

        workers.run(
            task for each in plan.arrays if not each.tile for task in tasks(each, each.array)
        )
        for each in plan.arrays:
            if each.tile:
                scratch = _stage(each.array, each.tile, target.scratch_file, workers, report)
                workers.run(tasks(each, scratch))


def _stage(array: Array, tile: Shape, file: Path, workers: Workers, advance: Advance) -> Array:
    """Decode an array into a scratch file, each of its chunks once."""
    scratch = ScratchArray(
        path=array.path, shape=array.shape, dtype=array.dtype, tile=tile, location=file
    )

    def copy(*regions: Region) -> None:
        for region in regions:
            scratch.write_tile(region, array.values(region))
            advance(array.item_nbytes * int(np.prod(shape_of(region))))

    axes = slice(None, None, -1 if array.fortran_order else 1)
    regions = (region[axes] for region in cells(array.shape[axes], tile[axes]))
    workers.run(
        [partial(copy, *regions)] if array.is_stream else (partial(copy, r) for r in regions)
    )
    return scratch


def write_shards(
    plan: ArrayPlan, array: Array, region: Region, folder: Path, advance: Advance
) -> None:
    """Write the whole shards that cover a region. This is safe to do twice."""
    if not region:
        with WholeFile(folder / chunk_key(array.path, ())) as file:
            for piece in plan.codec.encode(array.values(())):
                file.write(piece)
        advance(array.nbytes)
        return
    chunks, shards = plan.layout
    across = [axis.start // length for axis, length in zip(region[1:], shards[1:], strict=True)]
    slabs = _slabs(plan, array, region)
    for number, slabs_of_shard in groupby(slabs, key=lambda slab: slab[0] // shards[0]):
        path = folder / chunk_key(array.path, (number, *across))
        with ShardWriter(path, grid_shape(shards, chunks)) as writer:
            for start, values in slabs_of_shard:
                for part in cells(values.shape, chunks):
                    inner = (
                        axis.start // length
                        for axis, length in zip(part[1:], chunks[1:], strict=True)
                    )
                    index = (start % shards[0] // chunks[0], *inner)
                    writer.add(index, plan.codec.encode(_padded(values[part], chunks, array)))
                advance(values.size * array.item_nbytes)


def _slabs(plan: ArrayPlan, array: Array, region: Region) -> Iterator[tuple[int, Values]]:
    """Yield each chunk's worth of rows with its first row, reading in the source's own bands."""
    rows, others = region[0], region[1:]
    chunk_rows, band_rows = plan.layout.chunks[0], plan.copy.band_rows
    buffer = np.empty((plan.copy.buffer_rows, *shape_of(others)), array.dtype)
    first = read = rows.start  # the buffer holds the rows from `first` up to `read`
    while read < rows.stop:
        stop = min(rows.stop, read - read % band_rows + band_rows)
        array.read((slice(read, stop), *others), buffer[read - first : stop - first])
        held = stop - first
        full = held if stop == rows.stop else held - held % chunk_rows
        for offset in range(0, full, chunk_rows):
            yield first + offset, buffer[offset : min(offset + chunk_rows, full)]
        if full:
            buffer[: held - full] = buffer[full:held]
        first, read = first + full, stop


def _padded(values: Values, shape: Shape, array: Array) -> Values:
    """Zarr stores a chunk at the array's edge at its full size."""
    if values.shape == shape:
        return values
    chunk = np.full(shape, "", object) if array.dtype.hasobject else np.zeros(shape, array.dtype)
    chunk[tuple(map(slice, values.shape))] = values
    return chunk
