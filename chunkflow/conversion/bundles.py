"""The tasks of a conversion. The fields of a compound share theirs, to decode its records once."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, starmap
from operator import itemgetter

from chunkflow.base.workers import core_count
from chunkflow.conversion.array_plan import ArrayPlan, Shards
from chunkflow.model.arrays import footprint
from chunkflow.model.fields import first_field
from chunkflow.plans.copying import plan_copy
from chunkflow.plans.regions import (
    Index,
    Region,
    cell_count,
    clip,
)

# Each field that is being written has a file open.
_MOST_OPEN_SHARDS = 128


@dataclass(frozen=True)
class Bundle:
    """Arrays that one task writes side by side, as they are fields of the same records."""

    arrays: list[ArrayPlan]

    def tasks(self) -> Iterator[list[Shards]]:
        """Deal out the shards of each array. A task takes those that begin in some rows."""
        spans = [each.copy.task[0] if each.copy.task else 1 for each in self.arrays]
        # Where the shards of two fields end at different rows, two tasks read those between.
        rows = min(math.lcm(*spans), 4 * max(spans))

        def dealt(number: int, plan: ArrayPlan) -> Iterator[tuple[int, int, Index, list[Region]]]:
            for index, regions in plan.shards():
                band = index[0] * plan.layout.shards[0] // rows if index else 0
                yield band, number, index, regions

        for _, band in groupby(heapq.merge(*starmap(dealt, enumerate(self.arrays))), itemgetter(0)):
            tasks: dict[Index, list[Shards]] = defaultdict(lambda: [{} for _ in self.arrays])
            for _, number, index, regions in band:
                column = index[1:] if len(self.arrays) == 1 else ()  # fields have but one
                tasks[column][number][index] = regions
            yield from tasks.values()

    @property
    def task_nbytes(self) -> int:
        first, *others = self.arrays
        return first.task_nbytes + sum(each.copy.task_nbytes for each in others)

    @property
    def download_nbytes(self) -> int:
        """What a remote source's answers take beside that: a band, and the gaps in it."""
        return sum(2 * each.copy.task_nbytes for each in self.arrays if each.array.is_remote)

    @property
    def upload_nbytes(self) -> int:
        """A shard of each array, and the client's copy of one."""
        sizes = [
            e.array.sizes.box_nbytes(clip(e.layout.shards, e.array.shape)) for e in self.arrays
        ]
        return sum(sizes) + max(sizes)


def bundles_of(family: list[ArrayPlan], room: int) -> Iterator[Bundle]:
    """Put together as many fields as memory and open files allow."""
    most_fields = max(1, _MOST_OPEN_SHARDS // min(core_count(), 8))
    bundle: list[ArrayPlan] = []
    for each in family:
        if not (shared := len(family) > 1 and _in_shared_bands(each, room)):
            yield Bundle([each])
            continue
        is_full = Bundle([*bundle, shared]).task_nbytes > room // core_count()
        if bundle and (is_full or len(bundle) == most_fields):
            yield Bundle(bundle)
            bundle = []
        bundle.append(shared)
    if bundle:
        yield Bundle(bundle)


def _in_shared_bands(plan: ArrayPlan, room: int) -> ArrayPlan | None:
    """Have a field read in the bands of its records, if those and its shards span all columns."""
    array, field = plan.array, first_field(plan.array)
    if not field or not field.band or plan.tile:
        return None
    across = zip(array.shape[1:], plan.layout.shards[1:], field.band[1:], strict=False)
    if any(length > min(steps) for length, *steps in across):
        return None
    if cell_count(array.shape[1:], plan.layout.shards[1:]) > 1:
        return None
    copy = plan_copy(footprint(array), plan.layout, room, band_rows=field.band[0])
    shared = replace(plan, copy=copy, task_nbytes=copy.task_nbytes + array.scratch_nbytes)
    return shared if shared.task_nbytes <= room else None
