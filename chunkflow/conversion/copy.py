"""Carrying out a conversion plan."""

import heapq
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, groupby
from operator import floordiv, mod
from pathlib import Path

import numpy as np

from chunkflow.conversion.array_plan import ArrayPlan, Shards
from chunkflow.conversion.bundles import Bundle
from chunkflow.conversion.plan import ConversionPlan
from chunkflow.errors import DamageError
from chunkflow.plans.coverage import join_rows
from chunkflow.plans.regions import Index, Region, Shape, cells, grid_shape, shape_of
from chunkflow.progress import Advance
from chunkflow.sizes import KiB
from chunkflow.storage.arrays import Array
from chunkflow.storage.fields import sharing
from chunkflow.storage.forms import Text, Values
from chunkflow.storage.reordered import ReorderedArray
from chunkflow.storage.scratch import stage
from chunkflow.storage.zarr.codecs import DamagedChunkError
from chunkflow.storage.zarr.documents import Storage
from chunkflow.storage.zarr.shards import ShardWriter, WholeFile, chunks_in
from chunkflow.storage.zarr.target import Target
from chunkflow.workers import Workers

Task = Callable[[], None]

# Handing a task to a thread costs more than copying a small array.
_SMALL_NBYTES, _SMALL_PER_TASK = 64 * KiB, 64


class Copier:
    def __init__(self, target: Target, workers: Workers, advance: Advance) -> None:
        self._target, self._workers, self._show_progress = target, workers, advance
        self.damaged: dict[str, str] = {}
        """The arrays that could not be read to their end, each with the reason."""
        self.reused: list[Path] = []
        """The shards that an earlier run had written."""

    def copy(self, plan: ConversionPlan) -> None:
        direct = [bundle for bundle in plan.bundles if not bundle.arrays[0].tile]
        large = (bundle for bundle in direct if not _is_small(bundle))
        small = list(filter(_is_small, direct))
        self._workers.run(
            chain(
                (task for bundle in large for task in self._tasks(bundle)),
                (
                    partial(self._copy_each, small[start : start + _SMALL_PER_TASK])
                    for start in range(0, len(small), _SMALL_PER_TASK)
                ),
            )
        )
        for bundle in plan.bundles:
            if bundle.arrays[0].tile:
                self._guarded(bundle, partial(self._copy_through_scratch, bundle))

    def _copy_each(self, bundles: list[Bundle]) -> None:
        for bundle in bundles:
            for task in self._tasks(bundle):
                task()

    def _tasks(self, bundle: Bundle, scratch: Array | None = None) -> Iterator[Task]:
        yield partial(self._guarded, bundle, bundle.arrays[0].array.check)
        for shards in bundle.tasks():
            yield partial(self._guarded, bundle, partial(self._write, bundle, shards, scratch))

    def _guarded(self, bundle: Bundle, task: Task) -> None:
        """Go on with the other arrays after damage, so that the user gets the whole list."""
        try:
            if bundle.arrays[0].path not in self.damaged:
                task()
        except DamageError as error:
            for each in bundle.arrays:
                self.damaged.setdefault(each.path, str(error))

    def _copy_through_scratch(self, bundle: Bundle) -> None:
        (plan,) = bundle.arrays
        assert plan.tile
        folder, scratch = self._target.empty_scratch_folder(), None
        if all(self._is_written(plan, index) for index, _ in plan.shards()):
            self._advance(plan.nbytes)
        elif isinstance(plan.array, ReorderedArray):
            plan.array.spill(folder, self._workers, self._advance)
        else:
            scratch = stage(plan.array, plan.tile, folder, self._workers, self._advance)
        self._workers.run(self._tasks(bundle, scratch))

    def _write(self, bundle: Bundle, shards: list[Shards], scratch: Array | None) -> None:
        arrays = [scratch] if scratch else [each.array for each in bundle.arrays]
        jobs = zip(bundle.arrays, sharing(arrays) if arrays[1:] else arrays, shards, strict=True)
        with ExitStack() as stack:
            writers = [stack.enter_context(closing(self._writer(*job))) for job in jobs]
            deque(heapq.merge(*writers), maxlen=0)  # always the one that is furthest behind

    def _writer(self, plan: ArrayPlan, array: Array, shards: Shards) -> Generator[int, None, None]:
        missing: list[Region] = []
        for index, regions in shards.items():
            if self._is_written(plan, index):
                self.reused.append(self._path(plan, index))
                self._advance(plan.nbytes_of(regions))
            else:
                missing += regions
        return write_shards(plan, array, missing, self._target.folder, self._advance)

    def _is_written(self, plan: ArrayPlan, index: Index) -> bool:
        """A shard takes its name only when whole, but a power cut may have kept it off the disk."""
        if not self._target.is_resumed:
            return False
        try:
            deque(chunks_in(self._path(plan, index), _grid(plan)), maxlen=0)
        except (FileNotFoundError, DamagedChunkError):
            return False
        return True

    def storage(self, plan: ArrayPlan) -> Storage:
        """Say how an array has been written. Whether it is valid text shows only afterwards."""
        is_utf8 = isinstance(plan.array.form, Text)
        if is_utf8:
            fill, *_ = plan.codec.encode(plan.array.fill)
            files = (self._path(plan, index) for index, _ in plan.shards())
            chunks = (chunk for file in files for chunk in chunks_in(file, _grid(plan)))
            is_utf8 = all(map(plan.codec.is_utf8, chain([fill], chunks)))
        return Storage(plan.separator, plan.layout, plan.codec, plan.written, is_utf8)

    def _path(self, plan: ArrayPlan, index: Index) -> Path:
        return self._target.folder / plan.shard_key(index)

    def _advance(self, nbytes: int) -> None:
        if self._workers.closed:
            raise CancelledError  # another task has failed, or the user pressed Ctrl-C
        self._show_progress(nbytes)


def _is_small(bundle: Bundle) -> bool:
    return sum(each.array.nbytes for each in bundle.arrays) <= _SMALL_NBYTES


def _grid(plan: ArrayPlan) -> Shape:
    return grid_shape(plan.layout.shards, plan.layout.chunks)


def write_shards(
    plan: ArrayPlan, array: Array, regions: list[Region], folder: Path, advance: Advance
) -> Generator[int, None, None]:
    """Write the shards of some regions, pausing at each row reached. This is safe to do twice."""
    if regions == [()]:
        with WholeFile(folder / plan.shard_key(())) as file:
            for piece in plan.codec.encode(array.values(())):
                file.write(piece)
        advance(array.nbytes)
        return
    (chunks, shards), grid = plan.layout, _grid(plan)
    slabs = (slab for region in join_rows(regions) for slab in _slabs(plan, array, region))
    for shard, slabs_of_shard in groupby(slabs, lambda slab: tuple(map(floordiv, slab[0], shards))):
        with ShardWriter(folder / plan.shard_key(shard), grid) as writer:
            for corner, values in slabs_of_shard:
                for part in cells(values.shape, chunks):
                    starts = (start + axis.start for start, axis in zip(corner, part, strict=True))
                    index = tuple(map(mod, map(floordiv, starts, chunks), grid))
                    writer.add(index, plan.codec.encode(_padded(values[part], chunks, array)))
                advance(values.size * array.item_nbytes)
                yield corner[0] + len(values)


def _slabs(plan: ArrayPlan, array: Array, region: Region) -> Iterator[tuple[Index, Values]]:
    """Yield each chunk's worth of rows with its corner, reading in the source's own bands."""
    rows, others = region[0], region[1:]
    across = [axis.start for axis in others]
    chunk_rows, band_rows = plan.layout.chunks[0], plan.copy.band_rows
    buffer = np.empty((plan.copy.buffer_rows, *shape_of(others)), array.dtype)
    first = read = rows.start  # the buffer holds the rows from `first` up to `read`
    while read < rows.stop:
        stop = min(rows.stop, read - read % band_rows + band_rows)
        array.read((slice(read, stop), *others), buffer[read - first : stop - first])
        held = stop - first
        full = held if stop == rows.stop else held - held % chunk_rows
        for offset in range(0, full, chunk_rows):
            yield (first + offset, *across), buffer[offset : min(offset + chunk_rows, full)]
        if full:
            buffer[: held - full] = buffer[full:held]
        first, read = first + full, stop


def _padded(values: Values, shape: Shape, array: Array) -> Values:
    """Zarr stores a chunk at the array's edge at its full size."""
    if values.shape == shape:
        return values
    chunk = array.form.blank(shape)
    chunk[tuple(map(slice, values.shape))] = values
    return chunk
