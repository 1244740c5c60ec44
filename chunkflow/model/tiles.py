"""An array as a list of its tiles, so that boxes of it are read and cached as rows are."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

from chunkflow.kernel.arguments import Chunk
from chunkflow.model.arrays import (
    AddressedArray,
    Array,
    Buffer,
    DerivedArray,
    KnowsRowSizes,
    KnowsStoredSize,
    nbytes_on_disk,
)
from chunkflow.model.chunked import ChunkedArray, Fetchable, Stored, has_compressed_chunks
from chunkflow.model.forms import Values
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    cell_count,
    cell_region,
    grid_index,
    grid_shape,
    shape_of,
    whole,
)
from chunkflow.plans.row_sizes import RowSizes


@dataclass(eq=False, kw_only=True)
class Tiles(DerivedArray, KnowsRowSizes, KnowsStoredSize, Fetchable):
    """Only whole tiles are read. One at the array's edge is filled up with any values."""

    @cached_property
    def _grid(self) -> Shape:
        return grid_shape(self.inner.shape, self.shape[1:])

    def box_of(self, number: int) -> Region:
        return cell_region(grid_index(number, self._grid), self.shape[1:], self.inner.shape)

    def _boxes(self, region: Region) -> list[Region]:
        return [self.box_of(number) for number in range(region[0].start, region[0].stop)]

    def read(self, region: Region, out: Values) -> int:
        boxes = self._boxes(region)
        return sum(map(self.inner.read, boxes, _parts(out, boxes)))

    @property
    def has_compressed_chunks(self) -> bool:
        return has_compressed_chunks(self.inner)

    def fetch(self, regions: Sequence[Region]) -> Sequence[Stored]:
        assert has_compressed_chunks(self.inner)
        boxes = [self._boxes(region) for region in regions]
        fetched = iter(self.inner.fetch([box for own in boxes for box in own]))
        return [_StoredTiles(own, [next(fetched) for _ in own]) for own in boxes]

    @property
    def grain(self) -> Shape:
        return (1, *self.shape[1:])

    def measure_stored(self) -> int:
        return nbytes_on_disk(self.inner)

    def find_row_sizes(self) -> RowSizes:
        sizes = self.inner.sizes.by_row
        return RowSizes.even(self.shape[0], sizes.total if sizes else 0)


def _parts(out: Values, boxes: list[Region]) -> list[Values]:
    if out.dtype.hasobject:
        out[...] = b""
    return [tile[whole(shape_of(box))] for tile, box in zip(out, boxes, strict=True)]


@dataclass(slots=True)
class _StoredTiles(Stored):
    """Tiles of an array that can fetch any box."""

    boxes: list[Region]
    parts: list[Stored]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def decode(self, out: Values) -> None:
        for stored, part in zip(self.parts, _parts(out, self.boxes), strict=True):
            stored.decode(part)


@dataclass(eq=False, kw_only=True)
class _Chunks(ChunkedArray, Tiles):
    """Tiles that are the array's own chunks."""

    inner: ChunkedArray

    def _index(self, index: Index) -> Index:
        return grid_index(index[0], self._grid)

    def fetch_chunks(self, indices: Sequence[Index]) -> list[Buffer | None]:
        return self.inner.fetch_chunks(list(map(self._index, indices)))

    def decode_chunk(self, index: Index, stored: Buffer, out: Values) -> None:
        self.inner.decode_chunk(self._index(index), stored, out[0])

    @property
    def decoded_nbytes(self) -> int | None:
        return self.inner.decoded_nbytes


@dataclass(eq=False, kw_only=True)
class _AddressedChunks(_Chunks, AddressedArray):
    """Chunks that the kernel reads."""

    def chunks_at(
        self, blocks: list[int], block_rows: int
    ) -> AbstractContextManager[dict[int, Chunk]]:
        assert isinstance(self.inner, AddressedArray)
        return self.inner.chunks_at(blocks, self.shape[1])

    @property
    def file_count(self) -> int:
        assert isinstance(self.inner, AddressedArray)
        return self.inner.file_count


def tiles_of(array: Array, tile: Shape) -> Tiles:
    kind: type[Tiles] = Tiles
    if isinstance(array, ChunkedArray) and tile == array.chunks and not array.dtype.hasobject:
        kind = _AddressedChunks if isinstance(array, AddressedArray) else _Chunks
    return kind(
        path=array.path,
        shape=(cell_count(array.shape, tile), *tile),
        form=array.form,
        chunks=(1, *tile),
        compression=array.compression,
        fill_value=array.fill_value,
        inner=array,
    )
