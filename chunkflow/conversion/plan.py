"""Everything that a conversion will do, settled before anything is written."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from chunkflow.conversion.compression import choose_codec
from chunkflow.memory.ledger import Ledger
from chunkflow.plans.copying import CopyPlan, plan_copy, staging_tile
from chunkflow.plans.dimensions import name_dimensions
from chunkflow.plans.layout import Footprint, Layout, Wish, choose_layouts
from chunkflow.plans.regions import Shape, cell_count
from chunkflow.storage.arrays import Array, Source
from chunkflow.storage.raw import SCRATCH_NBYTES
from chunkflow.storage.zarr import format
from chunkflow.storage.zarr.attributes import encode_attributes
from chunkflow.storage.zarr.codecs import Codec, Json
from chunkflow.workers import core_count


@dataclass(frozen=True)
class ArrayPlan:
    array: Array
    layout: Layout
    codec: Codec
    copy: CopyPlan
    tile: Shape | None
    """Set where the array goes through a scratch file, in boxes of this shape."""
    task_nbytes: int
    """The most that one thread holds for this array."""

    @property
    def file_count(self) -> int:
        return cell_count(self.array.shape, self.layout.shards)


@dataclass(frozen=True)
class ConversionPlan:
    source: Source
    arrays: list[ArrayPlan]
    root_attributes: Json
    documents: dict[str, Json]
    threads: int
    nbytes: int
    """The most memory that the conversion holds."""


def plan_conversion(
    source: Source,
    chunks: Mapping[str, Wish],
    shards: Mapping[str, Wish],
    compression: str,
    ledger: Ledger,
) -> ConversionPlan:
    footprints = {path: array.footprint for path, array in source.arrays.items()}
    layouts = choose_layouts(footprints, chunks, shards)
    indexes = sum(array.index_nbytes for array in source.arrays.values())
    room = ledger.limit - indexes
    arrays = [
        _plan_array(array, layouts[path], choose_codec(array, compression, room), room)
        for path, array in source.arrays.items()
    ]
    largest = max(arrays, key=lambda plan: plan.task_nbytes, default=None)
    task_nbytes = largest.task_nbytes if largest else 0
    if largest:
        ledger.require(indexes + task_nbytes, f"converting {largest.array.path!r}")
    threads = min(core_count(), room // max(1, task_nbytes))
    root_attributes = encode_attributes(source.read_attributes(""))
    documents = _documents(source, arrays)
    return ConversionPlan(
        source, arrays, root_attributes, documents, threads, indexes + threads * task_nbytes
    )


def _plan_array(array: Array, layout: Layout, codec: Codec, room: int) -> ArrayPlan:
    """Copy directly if that fits and decodes little twice; else go through a scratch file."""
    copy = plan_copy(array.footprint, layout, room)
    direct = ArrayPlan(array, layout, codec, copy, None, copy.task_nbytes + array.scratch_nbytes)
    if array.dtype.hasobject or not array.shape or not array.nbytes:
        return direct
    if direct.task_nbytes <= room and not copy.is_wasteful:
        return direct
    unchunked = Footprint(array.shape, array.item_nbytes, (1,) * len(array.shape))
    copy = plan_copy(unchunked, layout, room)
    tile = staging_tile(
        unchunked if array.is_stream else array.footprint,
        (room - array.scratch_nbytes) // core_count(),
        fortran_order=array.fortran_order,
    )
    staging_nbytes = math.prod(tile) * array.item_nbytes + array.scratch_nbytes
    staged = ArrayPlan(
        array, layout, codec, copy, tile, max(staging_nbytes, copy.task_nbytes + SCRATCH_NBYTES)
    )
    return staged if staged.task_nbytes <= max(room, direct.task_nbytes - 1) else direct


def _documents(source: Source, arrays: list[ArrayPlan]) -> dict[str, Json]:
    shapes = {path: array.shape for path, array in source.arrays.items()}
    declared = {path: array.dimension_names for path, array in source.arrays.items()}
    names = name_dimensions(shapes, declared, source.groups)
    documents = {
        path: format.group_document(encode_attributes(source.read_attributes(path)))
        for path in source.groups
        if path
    }
    for plan in arrays:
        array = plan.array
        attributes = encode_attributes(array.read_attributes(), array.dtype)
        documents[array.path] = format.array_document(
            array, plan.layout, plan.codec, names[array.path], attributes
        )
    return documents
