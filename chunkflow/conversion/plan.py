"""Everything that a conversion will do, settled before anything is written."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, starmap
from operator import itemgetter

from chunkflow.conversion.compression import choose_codec
from chunkflow.memory.ledger import Ledger
from chunkflow.plans.copying import CopyPlan, plan_copy, staging_tile
from chunkflow.plans.coverage import is_scattered, occupied
from chunkflow.plans.layout import Footprint, Layout, Wish, choose_layouts
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    ceil_div,
    cell_count,
    flat_index,
    grid_shape,
    shape_of,
)
from chunkflow.storage.arrays import Array
from chunkflow.storage.fields import families, first_field, sharing
from chunkflow.storage.files import fingerprint
from chunkflow.storage.raw import SCRATCH_NBYTES
from chunkflow.storage.tree import Source
from chunkflow.storage.zarr.codecs import Codec
from chunkflow.storage.zarr.format import FORMAT_VERSION, digest, has_zarr_fill
from chunkflow.storage.zarr.names import store_keys
from chunkflow.storage.zarr.target import Job
from chunkflow.workers import core_count

Shards = dict[Index, list[Region]]
"""The parts of an array that go into each of some shards."""

# Each field that is being written has a file open.
_MOST_OPEN_SHARDS = 128
# Strings are held by HDF5, by Python, and twice more as they are encoded.
_COPIES_OF_VARIABLE_ITEMS = 2


@dataclass(frozen=True)
class ArrayPlan:
    path: str
    key: str
    array: Array
    layout: Layout
    codec: Codec
    copy: CopyPlan
    tile: Shape | None
    """Set where the array goes through a scratch file, in boxes of this shape."""
    task_nbytes: int
    """The most that one thread holds for this array."""

    @cached_property
    def _sparse_shards(self) -> Shards | None:
        array, (chunks, shards) = self.array, self.layout
        if array.allocated is None or not has_zarr_fill(array):
            return None
        return dict(occupied(array.shape, shards, array.allocated, chunks))

    @property
    def file_count(self) -> int:
        sparse = self._sparse_shards
        return cell_count(self.array.shape, self.layout.shards) if sparse is None else len(sparse)

    @property
    def nbytes(self) -> int:
        """The size of the values to be read."""
        if self._sparse_shards is None:
            return self.array.nbytes
        return sum(map(self.nbytes_of, self._sparse_shards.values()))

    def nbytes_of(self, regions: list[Region]) -> int:
        return self.array.item_nbytes * sum(math.prod(shape_of(region)) for region in regions)

    @property
    def written(self) -> list[tuple[int, int]] | None:
        """The runs of shard numbers that get a file, if the array is sparse."""
        if self._sparse_shards is None:
            return None
        grid = grid_shape(self.array.shape, self.layout.shards)
        runs: list[tuple[int, int]] = []
        for number in (flat_index(index, grid) for index in self._sparse_shards):
            runs.append((runs.pop()[0] if runs and runs[-1][1] == number else number, number + 1))
        return runs

    def shards(self) -> Iterator[tuple[Index, list[Region]]]:
        if self._sparse_shards is None:
            return occupied(self.array.shape, self.layout.shards, None)
        return iter(self._sparse_shards.items())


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
                tasks[index[1:] if any(index[1:]) else ()][number][index] = regions
            yield from tasks.values()

    @property
    def task_nbytes(self) -> int:
        first, *others = self.arrays
        return first.task_nbytes + sum(each.copy.task_nbytes for each in others)


@dataclass(frozen=True)
class ConversionPlan:
    source: Source
    keys: dict[str, str]
    bundles: list[Bundle]
    threads: int
    nbytes: int
    """The most memory that the conversion holds."""

    @cached_property
    def arrays(self) -> list[ArrayPlan]:
        by_path = {each.path: each for bundle in self.bundles for each in bundle.arrays}
        return [by_path[path] for path in self.source.arrays]

    def job(self) -> Job:
        files = self.source.files
        options = [
            (each.path, each.key, each.layout, each.codec.compressor, each.codec.shuffle)
            for each in self.arrays
        ]
        return Job(
            sources=digest([str(file.resolve()) for file in files]),
            contents=digest([FORMAT_VERSION, *map(fingerprint, files)]),
            options=digest([self.source.location, list(self.keys.values()), options]),
        )


def plan_conversion(
    source: Source,
    chunks: Mapping[str, Wish],
    shards: Mapping[str, Wish],
    compression: str,
    ledger: Ledger,
) -> ConversionPlan:
    arrays, keys = source.arrays, store_keys(source)
    layouts = choose_layouts({path: _for_layout(a) for path, a in arrays.items()}, chunks, shards)
    indexes = sum(array.index_nbytes for array in arrays.values())
    room = ledger.limit - indexes

    def plan(paths: list[str]) -> Iterator[ArrayPlan]:
        for path, sampled in zip(paths, sharing(arrays[path] for path in paths), strict=True):
            codec = choose_codec(sampled, compression, room)
            yield _plan_array(path, keys[path], arrays[path], layouts[path], codec, room)

    bundles = [bundle for paths in families(arrays) for bundle in _bundles(list(plan(paths)), room)]
    largest = max(bundles, key=lambda bundle: bundle.task_nbytes, default=None)
    task_nbytes = largest.task_nbytes if largest else 0
    if largest:
        ledger.require(indexes + task_nbytes, f"converting {largest.arrays[0].path!r}")
    threads = min(core_count(), room // max(1, task_nbytes))
    return ConversionPlan(source, keys, bundles, threads, indexes + threads * task_nbytes)


def _for_layout(array: Array) -> Footprint:
    if not is_scattered(array.allocated, array.shape):
        return array.footprint
    return replace(array.footprint, grain=array.chunks or array.grain, is_scattered=True)


def _plan_array(
    path: str, key: str, array: Array, layout: Layout, codec: Codec, room: int
) -> ArrayPlan:
    """Copy directly if that fits and decodes little twice; else go through a scratch file."""
    footprint = array.footprint
    if array.dtype.hasobject:
        densest = ceil_div(array.box_nbytes(layout.chunks), math.prod(layout.chunks))
        footprint = replace(footprint, item_nbytes=_COPIES_OF_VARIABLE_ITEMS * densest)
    copy = plan_copy(footprint, layout, room)
    direct = ArrayPlan(
        path, key, array, layout, codec, copy, None, copy.task_nbytes + array.scratch_nbytes
    )
    if array.dtype.hasobject or not array.shape or not array.nbytes:
        return direct
    if direct.task_nbytes <= room and not copy.is_wasteful:
        return direct
    unchunked = Footprint(array.shape, array.item_nbytes, (1,) * len(array.shape))
    copy = plan_copy(unchunked, layout, room)
    tile = tile_for(array, (room - array.scratch_nbytes) // core_count())
    staging_nbytes = array.box_nbytes(tile) + array.scratch_nbytes
    nbytes = max(staging_nbytes, copy.task_nbytes + SCRATCH_NBYTES)
    staged = replace(direct, copy=copy, tile=tile, task_nbytes=nbytes)
    return staged if staged.task_nbytes <= max(room, direct.task_nbytes - 1) else direct


def tile_for(array: Array, most_nbytes: int) -> Shape:
    """Return the box in which an array is decoded into a scratch file."""
    footprint = array.footprint
    if array.is_stream:
        footprint = replace(footprint, grain=(1,) * len(array.shape))
    return staging_tile(footprint, most_nbytes, fortran_order=array.fortran_order)


def _bundles(family: list[ArrayPlan], room: int) -> Iterator[Bundle]:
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
    copy = plan_copy(array.footprint, plan.layout, room, band_rows=field.band[0])
    shared = replace(plan, copy=copy, task_nbytes=copy.task_nbytes + array.scratch_nbytes)
    return shared if shared.task_nbytes <= room else None
