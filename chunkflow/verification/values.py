"""Comparing the values of two sources, block by block, each read by its own library."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from chunkflow.base.errors import DamageError, counted, listing
from chunkflow.base.progress import Advance
from chunkflow.base.sizes import MiB
from chunkflow.base.workers import Executor, Workers, core_count
from chunkflow.model.arrays import Array, independent, same_values
from chunkflow.model.fields import (
    BLOCK_COPIES,
    BLOCK_NBYTES,
    allocated_records,
    families,
    first_field,
    fitting_block,
    records_nbytes,
    sharing,
)
from chunkflow.model.tree import Source
from chunkflow.plans.coverage import blocks
from chunkflow.plans.regions import Region, Shape, whole
from chunkflow.plans.working_set import ReadCosts
from chunkflow.transforms.reordered import readable, spill_nbytes
from chunkflow.transforms.scratch import stage, temporary_copy, tile_for
from chunkflow.verification.resources import Resources

# Up to this size, nobody's word is taken for which parts are allocated.
_READ_WHOLE_NBYTES = 256 * MiB
_LARGEST_BLOCK_NBYTES = 256 * MiB
_ROWS_NAMED = 5


class _Difference(NamedTuple):
    """How many values of a block differ and where, or why it could not be read."""

    values: int = 0
    first_rows: Sequence[int] = ()
    failure: str | None = None


@dataclass
class _Pair:
    """An array in the source and in the store, with the differences found so far."""

    path: str
    expected: Array
    found: Array
    count: int = 0
    first_rows: list[int] = field(default_factory=list)
    failure: str | None = None
    is_sparse: bool = False
    """Whether parts that neither side has allocated go unread."""

    def compare(self, expected: Array, region: Region) -> _Difference:
        region = (*region, *whole(expected.shape[len(region) :]))
        try:
            same = same_values(expected.values(region), independent(self.found).values(region))
        except DamageError as error:
            return _Difference(failure=str(error))
        if same.all():
            return _Difference()
        rows = np.flatnonzero(~same.reshape(len(same), -1).all(axis=1)) if region else np.empty(0)
        first_rows = [region[0].start + row for row in rows[:_ROWS_NAMED].tolist()]
        return _Difference(same.size - int(np.count_nonzero(same)), first_rows)

    def note(self, difference: _Difference) -> None:
        self.count += difference.values
        self.first_rows = sorted({*self.first_rows, *difference.first_rows})[:_ROWS_NAMED]
        self.failure = self.failure or difference.failure

    @property
    def problem(self) -> str | None:
        if self.failure:
            return f"/{self.path} cannot be compared: {self.failure}"
        if self.count and not self.first_rows:
            return f"/{self.path} differs."
        if self.count:
            rows = f"row{'s' * (len(self.first_rows) > 1)} {listing(self.first_rows)}"
            return f"/{self.path} differs in {counted(self.count, 'value')}, first in {rows}."
        if self.is_sparse and not same_values(self.expected.fill, self.found.fill):
            return f"/{self.path} has another fill value in the store."
        return None


@dataclass(frozen=True)
class _Pass:
    """One array, or fields of the same records, and the blocks to read them in."""

    pairs: list[_Pair]
    block: Shape
    tile: Shape | None = None
    """Set where the two sides' chunks cross, so that the source goes through a scratch file."""
    scratch: Array | None = None

    @property
    def shape(self) -> Shape:
        return self.pairs[0].expected.shape[: len(self.block)]

    @property
    def arrays(self) -> list[Array]:
        return [independent(side) for pair in self.pairs for side in (pair.expected, pair.found)]

    @property
    def needs_scratch(self) -> bool:
        return bool(self.tile or spill_nbytes(self.arrays))

    @property
    def block_nbytes(self) -> int:
        return records_nbytes([pair.expected for pair in self.pairs], self.block)

    @property
    def task_nbytes(self) -> int:
        expected = max(independent(pair.expected).scratch_nbytes for pair in self.pairs)
        found = max(independent(pair.found).scratch_nbytes for pair in self.pairs)
        staging = self.pairs[0].expected.sizes.box_nbytes(self.tile) if self.tile else 0
        comparing = max(expected, found) + max(staging, BLOCK_COPIES * self.block_nbytes)
        return max(comparing, spill_nbytes(self.arrays))

    def regions(self) -> list[Region]:
        """Return the blocks in which either side has data."""
        arrays = [array for pair in self.pairs for array in (pair.expected, pair.found)]
        is_large = sum(array.nbytes for array in arrays) > 2 * _READ_WHOLE_NBYTES
        boxes = allocated_records(arrays, len(self.block)) if is_large else None
        for pair in self.pairs:
            pair.is_sparse = boxes is not None
        return list(blocks(self.shape, self.block, boxes))

    def compare(self, region: Region) -> list[_Difference]:
        arrays = [self.scratch] if self.scratch else [independent(p.expected) for p in self.pairs]
        shared = sharing(arrays, self.block) if arrays[1:] else arrays
        return [pair.compare(array, region) for pair, array in zip(self.pairs, shared, strict=True)]


def compare_values(
    source: Source, store: Source, paths: Sequence[str], resources: Resources
) -> list[str]:
    pairs = {path: _Pair(path, source.arrays[path], store.arrays[path]) for path in paths}
    passes = [
        each
        for family in families({path: pair.expected for path, pair in pairs.items()})
        for each in _plan([pairs[path] for path in family], resources.ledger.limit)
    ]
    costs = ReadCosts(0, max((each.task_nbytes for each in passes), default=0))
    work = [(each, each.regions()) for each in passes]
    nbytes = sum(len(regions) * each.block_nbytes for each, regions in work)
    job, files = f"comparing {store.location} with its source", [*source.files, *store.files]
    with resources.running(job, costs, files, "Comparing", nbytes) as (workers, executor, advance):
        _compare([job for job in work if not job[0].needs_scratch], executor, advance)
        for each, regions in work:
            if each.needs_scratch:
                _compare_through_scratch(each, regions, workers, advance)
    return [pair.problem for pair in pairs.values() if pair.problem]


def _compare(work: list[tuple[_Pass, list[Region]]], executor: Executor, advance: Advance) -> None:
    passes = [each for each, _ in work]
    tasks = [(number, region) for number, (_, regions) in enumerate(work) for region in regions]
    with closing(executor.map(_compare_block, passes, tasks)) as results:
        for (number, _), differences in zip(tasks, results, strict=True):
            for pair, difference in zip(passes[number].pairs, differences, strict=True):
                pair.note(difference)
            advance(passes[number].block_nbytes)


def _compare_block(passes: list[_Pass], task: tuple[int, Region]) -> list[_Difference]:
    return passes[task[0]].compare(task[1])


def _plan(pairs: list[_Pair], room: int) -> list[_Pass]:
    widest = max(pairs, key=lambda pair: pair.expected.nbytes)
    expected, found = widest.expected, widest.found
    records = first_field(expected) if pairs[1:] else None
    rank = len((records.records if records else expected).shape)
    spare = room - max(independent(array).scratch_nbytes for array in (expected, found))
    most = max(0, min(BLOCK_NBYTES, spare // (2 * BLOCK_COPIES * core_count())))
    arrays = [pair.expected for pair in pairs]
    direct = _Pass(pairs, fitting_block(arrays, (expected.grain[:rank], found.grain[:rank]), most))
    if direct.task_nbytes <= room and direct.block_nbytes <= _LARGEST_BLOCK_NBYTES:
        return [direct]
    if pairs[1:]:
        return [each for pair in pairs for each in _plan([pair], room)]
    block = fitting_block(arrays, (found.grain,), most)
    is_stageable = expected.shape and not expected.dtype.hasobject
    staged = _Pass(pairs, block, tile_for(expected, most) if is_stageable else None)
    return [min(direct, staged, key=lambda each: each.task_nbytes)]


def _compare_through_scratch(
    each: _Pass, regions: list[Region], workers: Workers, advance: Advance
) -> None:
    try:
        with ExitStack() as folders:
            folders.enter_context(readable(each.arrays, workers))
            if each.tile:
                array, path = independent(each.pairs[0].expected), each.pairs[0].path
                write = partial(stage, array, each.tile, workers=workers, advance=lambda _: None)
                each = replace(
                    each, scratch=folders.enter_context(temporary_copy(path, write, None))
                )
            _compare([(each, regions)], workers, advance)
    except DamageError as error:
        for pair in each.pairs:
            pair.failure = str(error)
