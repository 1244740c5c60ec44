"""An uncompressed copy of an array on disk, for changing between chunk shapes that cross."""

import math
from dataclasses import dataclass
from pathlib import Path

from chunkflow.errors import TargetError
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    cell_region,
    flat_index,
    grid_shape,
    overlaps,
    shape_of,
)
from chunkflow.storage.arrays import Array, Values
from chunkflow.storage.files import read_at
from chunkflow.storage.raw import SCRATCH_NBYTES, as_bytes, read_raw


@dataclass(eq=False, kw_only=True)
class ScratchArray(Array):
    """Tiles, one after another in a file. Any part of a tile can be read without the rest."""

    tile: Shape
    location: Path

    def write_tile(self, region: Region, values: Values) -> None:
        index = tuple(axis.start // length for axis, length in zip(region, self.tile, strict=True))
        self.location.touch()
        with self.location.open("r+b") as stream:
            stream.seek(self._offset(index))
            stream.write(as_bytes(values))

    def read(self, region: Region, out: Values) -> int:
        nbytes = 0
        with self.location.open("rb", buffering=0) as stream:
            file = _OpenScratch(stream.fileno())
            for index, in_tile, in_region in overlaps(region, self.tile):
                shape = shape_of(cell_region(index, self.tile, self.shape))
                offset = self._offset(index)
                nbytes += read_raw(file, offset, shape, self.dtype, in_tile, out[in_region])
        return nbytes

    @property
    def scratch_nbytes(self) -> int:
        return SCRATCH_NBYTES

    def _offset(self, index: Index) -> int:
        number = flat_index(index, grid_shape(self.shape, self.tile))
        return number * math.prod(self.tile) * self.dtype.itemsize


@dataclass(frozen=True)
class _OpenScratch:
    descriptor: int

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not read_at(self.descriptor, offset, buffer):
            raise TargetError("The scratch file was cut short while in use. Convert again.")
