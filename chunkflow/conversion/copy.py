"""Carrying out a conversion plan: its tasks, on threads or on a cluster."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from itertools import chain, starmap

from chunkflow.base.errors import DamageError
from chunkflow.base.progress import Advance
from chunkflow.base.sizes import KiB
from chunkflow.base.workers import Executor, Workers
from chunkflow.conversion.array_plan import ArrayPlan
from chunkflow.conversion.bundles import Bundle
from chunkflow.conversion.graphs import computed, shard_tasks
from chunkflow.conversion.plan import ConversionPlan
from chunkflow.conversion.shard_tasks import ShardJob, ShardOutcome, ShardStep, stamp_check
from chunkflow.model.arrays import Array
from chunkflow.model.assigned import ComputedArray
from chunkflow.model.forms import Json, Text
from chunkflow.model.in_memory import MemoryArray
from chunkflow.plans.regions import Shape
from chunkflow.store.spec.documents import ArrayStorage
from chunkflow.store.spec.stamps import StampCheck
from chunkflow.store.write.amendment import Amendment
from chunkflow.store.write.target import Target
from chunkflow.transforms.reordered import SpilledArray
from chunkflow.transforms.scratch import stage

# Handing a task to a thread costs more than copying a small array.
_SMALL_NBYTES, _SMALL_PER_TASK = 64 * KiB, 64


class Copier:
    """`executor` writes the shards. `workers`, which may be the same, fill the scratch folder."""

    def __init__(
        self, target: Target | Amendment, workers: Workers, executor: Executor, advance: Advance
    ) -> None:
        self._target, self._workers, self._executor = target, workers, executor
        self._show_progress = advance
        self._destination = target.destination(on_cluster=executor is not workers)
        self.damaged: dict[str, str] = {}
        """The arrays that could not be read to their end, each with the reason."""
        self._checksums: dict[str, int] = {}
        self.reused = 0
        """The shards that an earlier run had written."""

    def copy(self, plan: ConversionPlan) -> None:
        kinds = defaultdict[type, list[Bundle]](list)
        for bundle in (bundle for bundle in plan.bundles if not bundle.arrays[0].tile):
            kind = type(bundle.arrays[0].array)
            kinds[kind if kind in (ComputedArray, MemoryArray) else Array].append(bundle)
        if ComputedArray in kinds:
            self._compute([bundle.arrays[0] for bundle in kinds.pop(ComputedArray)])
        for kind, bundles in kinds.items():
            self._write(bundles, is_local=kind is MemoryArray)  # or each worker would get it whole
        for bundle in plan.bundles:
            if bundle.arrays[0].tile:
                try:
                    scratch = self._fill_scratch(*bundle.arrays)
                except DamageError as error:
                    self.damaged[bundle.arrays[0].path] = str(error)
                else:
                    self._write([bundle], scratch, is_local=not self._target.shares_scratch)

    def _fill_scratch(self, plan: ArrayPlan) -> Array | None:
        assert plan.tile
        folder = self._target.empty_scratch_folder()
        if all(starmap(self._destination.has, self._files(plan))):
            self._advance(plan.nbytes)
        elif isinstance(plan.array, SpilledArray):
            plan.array.spill(folder, self._workers, self._advance)
        else:
            return stage(plan.array, plan.tile, folder, self._workers, self._advance)
        return None

    def _compute(self, plans: list[ArrayPlan]) -> None:
        job = ShardJob([], self._destination, self._target.opening, None, None)
        tasks = [task for plan in plans for task in shard_tasks(job, plan)]
        arrays = [plan.array for plan in plans if isinstance(plan.array, ComputedArray)]
        computed(arrays, tasks, self._executor.client, self._workers.count, self._note)

    def _write(
        self, bundles: list[Bundle], scratch: Array | None = None, *, is_local: bool
    ) -> None:
        executor = self._workers if is_local else self._executor
        advance = self._advance if executor is self._workers else None
        job = ShardJob(bundles, self._destination, self._target.opening, scratch, advance)
        with closing(executor.map(ShardJob.run, job, self._tasks(bundles))) as outcomes:
            for outcome in outcomes:
                self._note(outcome)

    def _note(self, outcome: ShardOutcome) -> None:
        # The other arrays go on after damage, so that the user gets the whole list.
        self.damaged = outcome.damaged | self.damaged
        self.reused += outcome.reused
        self._checksums |= outcome.checksums
        self._show_progress(outcome.unreported_nbytes)
        # This thread is idle, and what it flushes now need not be waited for at the end.
        for key in outcome.large_shards:
            self._destination.flush(key)

    def _tasks(self, bundles: list[Bundle]) -> Iterator[list[ShardStep]]:
        def steps(number: int) -> Iterator[ShardStep]:
            for shards in chain([None], bundles[number].tasks()):
                if bundles[number].arrays[0].path not in self.damaged:
                    yield ShardStep(number, shards)

        small = []
        for number, bundle in enumerate(bundles):
            if sum(each.array.nbytes for each in bundle.arrays) <= _SMALL_NBYTES:
                small.append(number)
            else:
                yield from ([step] for step in steps(number))
        for start in range(0, len(small), _SMALL_PER_TASK):
            yield [
                step for number in small[start : start + _SMALL_PER_TASK] for step in steps(number)
            ]

    def storage(self, plan: ArrayPlan) -> ArrayStorage:
        """Say how an array has been written. Whether it is valid text shows only afterwards."""
        is_utf8 = isinstance(plan.array.form, Text)
        if is_utf8:
            fill, *_ = plan.codec.encode(plan.array.fill)
            chunks = chain.from_iterable(starmap(self._destination.chunks, self._files(plan)))
            is_utf8 = all(map(plan.codec.is_utf8, chain([fill], chunks)))
        return ArrayStorage(
            plan.separator, plan.layout, plan.codec, plan.written, is_utf8, self._proof(plan)
        )

    def _proof(self, plan: ArrayPlan) -> Json:
        if not (opening := self._target.opening):
            return {}
        if not plan.array.shape:
            return {"crc32c": self._checksums[plan.path]}
        return {
            "stamps": plan.stamper(opening).history(plan.first_row + plan.array.shape[0]).to_json()
        }

    def _files(self, plan: ArrayPlan) -> Iterator[tuple[str, Shape, StampCheck | None]]:
        for index, _ in plan.shards():
            yield plan.shard_key(index), plan.grid, stamp_check(plan, index, self._target.opening)

    def _advance(self, nbytes: int) -> None:
        if self._workers.closed:
            raise CancelledError  # another task has failed, or the user pressed Ctrl-C
        self._show_progress(nbytes)
