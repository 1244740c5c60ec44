"""An uncompressed copy of an array on disk, for changing between chunk shapes that cross."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import TypeVar

from chunkflow.base.errors import DamageError, TargetError
from chunkflow.base.progress import Advance
from chunkflow.base.sizes import MiB
from chunkflow.base.workers import Workers
from chunkflow.io.files import read_at
from chunkflow.model.arrays import Array, PartlyAllocated, allocated_boxes, footprint
from chunkflow.model.forms import Values
from chunkflow.model.raw import SCRATCH_NBYTES, as_bytes, read_raw
from chunkflow.plans.coverage import Boxes, occupied
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    cell_region,
    clip,
    grow,
    overlaps,
    shape_of,
)

T = TypeVar("T")

TILE_NBYTES = 32 * MiB


@dataclass(eq=False, kw_only=True)
class ScratchArray(PartlyAllocated):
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


def tile_for(array: Array, most_nbytes: int) -> Shape:
    """Return the box of whole chunks in which to go through an array."""
    grain = (1,) * len(array.shape) if array.is_stream else clip(array.grain, array.shape)
    items = most_nbytes // footprint(array).allowing_for_skew().item_nbytes
    axes = slice(None, None, -1 if array.fortran_order else 1)
    return clip(grow(grain[axes], array.shape[axes], items)[axes], array.shape)


def read_tiles(
    array: Array,
    tile: Shape,
    tiles: Iterable[Index],
    use: Callable[[Index, Values], None],
    workers: Workers,
) -> None:
    """Decode tiles on all threads, or on one if the array is a stream, and hand each to `use`."""
    # Raised only once no task is running, as the caller may then clear the scratch folder.
    damage: list[DamageError] = []

    def read(*indices: Index) -> None:
        for index in takewhile(lambda _: not damage, indices):
            try:
                use(index, array.values(cell_region(index, tile, array.shape)))
            except DamageError as error:
                damage.append(error)

    order = sorted(tiles, key=lambda index: index[::-1] if array.fortran_order else index)
    workers.run([partial(read, *order)] if array.is_stream else (partial(read, i) for i in order))
    if damage:
        raise damage[0]


def stage(array: Array, tile: Shape, folder: Path, workers: Workers, advance: Advance) -> Array:
    """Decode an array into a file in an empty folder, each of its chunks once."""
    tiles = (index for index, _ in occupied(array.shape, tile, allocated_boxes(array)))
    tile_nbytes = math.prod(tile) * array.dtype.itemsize
    offsets = {index: number * tile_nbytes for number, index in enumerate(tiles)}
    (file := folder / "tiles").touch()

    def write(index: Index, values: Values) -> None:
        with file.open("r+b") as stream:
            stream.seek(offsets[index])
            stream.write(as_bytes(values))
        advance(values.nbytes)

    read_tiles(array, tile, offsets, write, workers)
    return ScratchArray(
        path=array.path,
        shape=array.shape,
        form=array.form,
        fill_value=array.fill_value,
        tile=tile,
        offsets=offsets,
        boxes=allocated_boxes(array),
        location=file,
    )


@contextmanager
def temporary_copy(path: str, write: Callable[[Path], T], parent: Path | None) -> Iterator[T]:
    """Have an array written into a folder that lasts for the block; by default, one in TMPDIR."""
    with ExitStack() as stack:
        try:
            if parent:
                parent.mkdir(exist_ok=True)
            folder = stack.enter_context(TemporaryDirectory(prefix="chunkflow-", dir=parent))
            copy = write(Path(folder))
        except OSError as error:
            remedy = "Free some space there" if parent else "Set TMPDIR to a folder with room"
            raise TargetError(
                f"Cannot write a scratch copy of /{path} in {parent or gettempdir()}: "
                f"{error.strerror}. {remedy}."
            ) from error
        yield copy


@dataclass(frozen=True)
class _OpenScratch:
    """A scratch file that is open for reading at offsets."""

    descriptor: int

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not read_at(self.descriptor, offset, buffer):
            raise TargetError("The scratch file was cut short while in use. Try again.")
