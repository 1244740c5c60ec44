"""An uncompressed copy of an array on disk, for changing between chunk shapes that cross."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from chunkflow.errors import DamageError, TargetError
from chunkflow.plans.coverage import Boxes, occupied
from chunkflow.plans.regions import Index, Region, Shape, cell_region, overlaps, shape_of
from chunkflow.progress import Advance
from chunkflow.storage.arrays import Array
from chunkflow.storage.files import read_at
from chunkflow.storage.forms import Values
from chunkflow.storage.raw import SCRATCH_NBYTES, as_bytes, read_raw
from chunkflow.workers import Workers


@dataclass(eq=False, kw_only=True)
class ScratchArray(Array):
    """Tiles, one after another in a file. Any part of a tile can be read without the rest."""

    tile: Shape
    offsets: dict[Index, int]
    boxes: Boxes
    location: Path

    def read(self, region: Region, out: Values) -> int:
        nbytes = 0
        with self.location.open("rb", buffering=0) as stream:
            file = _OpenScratch(stream.fileno())
            for index, in_tile, in_region in overlaps(region, self.tile):
                if (offset := self.offsets.get(index)) is None:
                    out[in_region] = self.fill
                    continue
                shape = shape_of(cell_region(index, self.tile, self.shape))
                nbytes += read_raw(file, offset, shape, self.dtype, in_tile, out[in_region])
        return nbytes

    @property
    def scratch_nbytes(self) -> int:
        return SCRATCH_NBYTES

    def find_allocated(self) -> Boxes:
        return self.boxes


def stage(array: Array, tile: Shape, file: Path, workers: Workers, advance: Advance) -> Array:
    """Decode an array into a scratch file, each of its chunks once."""
    tiles = [index for index, _ in occupied(array.shape, tile, array.allocated)]
    tiles.sort(key=lambda index: index[::-1] if array.fortran_order else index)
    tile_nbytes = math.prod(tile) * array.dtype.itemsize
    offsets = {index: number * tile_nbytes for number, index in enumerate(tiles)}
    file.write_bytes(b"")

    # Raised only once no task is running, as the caller may use the file for another array.
    damage: list[DamageError] = []

    def copy(*indices: Index) -> None:
        for index in indices:
            if damage:
                return
            try:
                values = array.values(cell_region(index, tile, array.shape))
            except DamageError as error:
                damage.append(error)
                return
            with file.open("r+b") as stream:
                stream.seek(offsets[index])
                stream.write(as_bytes(values))
            advance(values.nbytes)

    workers.run([partial(copy, *tiles)] if array.is_stream else (partial(copy, i) for i in tiles))
    if damage:
        raise damage[0]
    return ScratchArray(
        path=array.path,
        shape=array.shape,
        form=array.form,
        fill_value=array.fill_value,
        tile=tile,
        offsets=offsets,
        boxes=array.allocated,
        location=file,
    )


@dataclass(frozen=True)
class _OpenScratch:
    descriptor: int

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not read_at(self.descriptor, offset, buffer):
            raise TargetError("The scratch file was cut short while in use. Try again.")
