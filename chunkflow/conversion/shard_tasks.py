"""The task of a conversion: writing a run of whole shards. It is safe to run twice."""

import heapq
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import groupby
from operator import floordiv, mod
from typing import NamedTuple

import numpy as np

from chunkflow.base.errors import DamageError
from chunkflow.base.progress import Advance
from chunkflow.base.sizes import MiB
from chunkflow.conversion.array_plan import ArrayPlan, Shards
from chunkflow.conversion.bundles import Bundle
from chunkflow.model.arrays import Array, check_whole
from chunkflow.model.fields import sharing
from chunkflow.model.forms import Values
from chunkflow.plans.coverage import join_rows
from chunkflow.plans.regions import Index, Region, Shape, cells, shape_of
from chunkflow.store.spec.shards import ShardWriter, checksum_in
from chunkflow.store.spec.stamps import Stamp, StampCheck, WriterOpening
from chunkflow.store.write.destinations import Destination

_LARGE_NBYTES = 8 * MiB


class ShardStep(NamedTuple):
    """The work of one task: some shards of one bundle."""

    bundle: int
    shards: list[Shards] | None
    """Those of each of the bundle's arrays. None tests a checksum over the whole source array."""


@dataclass
class ShardOutcome:
    """What a task reports back: the shards that it reused, and the faults that it met."""

    reused: int = 0
    unreported_nbytes: int = 0
    damaged: dict[str, str] = field(default_factory=dict)
    large_shards: list[str] = field(default_factory=list)
    checksums: dict[str, int] = field(default_factory=dict)
    """Those of the scalars."""

    def advance(self, nbytes: int) -> None:
        self.unreported_nbytes += nbytes


@dataclass(frozen=True)
class ShardJob:
    """All that the tasks share."""

    bundles: list[Bundle]
    destination: Destination
    opening: WriterOpening | None
    """None in a store of format 1, which has no stamps."""
    scratch: Array | None
    """What to read in place of the one array of the one bundle."""
    advance: Advance | None
    """None on a cluster, where progress comes with the outcome."""

    def run(self, steps: list[ShardStep]) -> ShardOutcome:
        outcome = ShardOutcome()
        for number, shards in steps:
            bundle = self.bundles[number]
            try:
                if shards is None:
                    check_whole(bundle.arrays[0].array)
                else:
                    self._write(bundle, shards, outcome)
            except DamageError as error:
                for each in bundle.arrays:
                    outcome.damaged.setdefault(each.path, str(error))
        return outcome

    def _write(self, bundle: Bundle, shards: list[Shards], outcome: ShardOutcome) -> None:
        arrays = [self.scratch] if self.scratch else [each.array for each in bundle.arrays]
        jobs = zip(bundle.arrays, sharing(arrays) if arrays[1:] else arrays, shards, strict=True)
        with ExitStack() as stack:
            writers = [stack.enter_context(closing(self._writer(*job, outcome))) for job in jobs]
            deque(heapq.merge(*writers), maxlen=0)  # always the one that is furthest behind
        outcome.large_shards += [
            plan.shard_key(index)
            for plan, own in zip(bundle.arrays, shards, strict=True)
            for index, regions in own.items()
            if plan.nbytes_of(regions) >= _LARGE_NBYTES
        ]

    def _writer(
        self, plan: ArrayPlan, array: Array, shards: Shards, outcome: ShardOutcome
    ) -> Generator[int, None, None]:
        advance, missing = self.advance or outcome.advance, []
        if not array.shape and shards:  # also in a resumed run, to learn its checksum
            pieces = plan.codec.encode(array.values(()))
            with self.destination.create(plan.shard_key(())) as file:
                for piece in pieces:
                    file.write(piece)
            outcome.checksums[plan.path] = checksum_in(pieces[-1])
            advance(array.nbytes)
            return
        for index, regions in shards.items():
            check = stamp_check(plan, index, self.opening)
            if self.destination.has(plan.shard_key(index), plan.grid, check):
                outcome.reused += 1
                advance(plan.nbytes_of(regions))
            else:
                missing += regions
        yield from _write_shards(plan, array, missing, self, advance)


def stamp_check(plan: ArrayPlan, shard: Index, opening: WriterOpening | None) -> StampCheck | None:
    return plan.stamper(opening).check(*plan.place(shard)) if opening and shard else None


def _stamp(plan: ArrayPlan, shard: Index, opening: WriterOpening | None) -> Stamp | None:
    return plan.stamper(opening).stamp(*plan.place(shard)) if opening else None


def _write_shards(
    plan: ArrayPlan, array: Array, regions: list[Region], job: ShardJob, advance: Advance
) -> Generator[int, None, None]:
    """Write the shards of some regions, pausing at each row reached."""
    (chunks, shards), grid = plan.layout, plan.grid
    slabs = (slab for region in join_rows(regions) for slab in _slabs(plan, array, region))
    for shard, slabs_of_shard in groupby(slabs, lambda slab: tuple(map(floordiv, slab[0], shards))):
        with job.destination.create(plan.shard_key(shard)) as file:
            writer = ShardWriter(file, grid)
            for corner, values in slabs_of_shard:
                for part in cells(values.shape, chunks):
                    starts = (start + axis.start for start, axis in zip(corner, part, strict=True))
                    index = tuple(map(mod, map(floordiv, starts, chunks), grid))
                    writer.add(index, plan.codec.encode(padded(values[part], chunks, array)))
                advance(values.size * array.sizes.item_nbytes)
                yield corner[0] + len(values)
            writer.finish(_stamp(plan, shard, job.opening))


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


def padded(values: Values, shape: Shape, array: Array) -> Values:
    """Zarr stores a chunk at the array's edge at its full size."""
    if values.shape == shape:
        return values
    chunk = array.form.blank(shape)
    chunk[tuple(map(slice, values.shape))] = values
    return chunk
