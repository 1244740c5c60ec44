"""The protocol that every source follows: read this region into that buffer."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkflow.plans.layout import Footprint
from chunkflow.plans.regions import Index, Region, Shape, clip, grow, overlaps, shape_of, whole
from chunkflow.sizes import MiB

Values = NDArray[Any]
Attributes = dict[str, Any]
Buffer = bytes | bytearray | memoryview

_SAMPLED_ITEMS = 256
_FETCH_NBYTES = MiB
_MOST_CHUNKS_PER_FETCH = 16


def view(values: Values, region: Region) -> Values:
    """Return a part of an array that shares its memory, even if it has no axes."""
    return values[region] if region else values


def true_nbytes(values: Values) -> int:
    """Return the memory that an array takes, with the objects that it points to."""
    return values.nbytes + (sum(map(sys.getsizeof, values.flat)) if values.dtype.hasobject else 0)


@dataclass(eq=False, kw_only=True)
class Array(ABC):
    """An array in a file. Any thread may read it, and it works after pickling or a fork."""

    path: str
    shape: Shape
    dtype: np.dtype[Any]
    """The type of the values read: in native byte order, and `object` for text of any length."""
    chunks: Shape | None = None
    shards: Shape | None = None
    compression: str = "none"
    dimension_names: tuple[str | None, ...] | None = None
    fill_value: Any = None
    holds_bytes: bool = False
    """Whether the objects are `bytes` rather than `str`."""
    fortran_order: bool = False
    is_stream: bool = False
    """Whether the array can only be decoded from its start onwards."""

    @abstractmethod
    def read(self, region: Region, out: Values) -> int:
        """Fill `out`, which has the region's shape, and return the bytes taken from storage."""

    def read_attributes(self) -> Attributes:
        return {}

    def measure_stored(self) -> int:
        """Return the bytes that the array takes on disk."""
        return self.nbytes

    @property
    def grain(self) -> Shape:
        """The smallest box that is worth reading."""
        return self.chunks or (1,) * len(self.shape)

    @property
    def scratch_nbytes(self) -> int:
        """The most that a read holds beside `out`: a chunk as stored, and decoded."""
        return 2 * math.prod(self.grain) * self.item_nbytes

    @property
    def index_nbytes(self) -> int:
        """The most that the array keeps between reads to find its chunks."""
        return 0

    @cached_property
    def item_nbytes(self) -> int:
        """The memory that one item takes; for text, the mean over a sample."""
        if not self.dtype.hasobject:
            return max(1, self.dtype.itemsize)
        samples = self.samples(_SAMPLED_ITEMS)
        count = sum(sample.size for sample in samples)
        return sum(map(true_nbytes, samples)) // count if count else self.dtype.itemsize

    @property
    def type_name(self) -> str:
        if self.dtype.hasobject:
            return "bytes" if self.holds_bytes else "text"
        return str(self.dtype).lstrip("|<")

    @property
    def row_nbytes(self) -> int:
        return self.item_nbytes * math.prod(self.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.item_nbytes * math.prod(self.shape)

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.shape, self.item_nbytes, self.grain)

    def values(self, region: Region) -> Values:
        out = np.empty(shape_of(region), self.dtype)
        self.read(region, out)
        return out

    def samples(self, items: int) -> list[Values]:
        """Read about `items` items at the start, the middle and the end, decoding little else."""
        if not math.prod(self.shape):
            return []
        grain = clip(self.grain, self.shape)
        span = grow(grain, self.shape, items)
        box = grow((1,) * len(span), clip(span, self.shape), items)
        corners = {
            tuple(
                (n - 1) * half // 2 // step * step for n, step in zip(self.shape, span, strict=True)
            )
            for half in range(3)
        }
        return [
            self.values(tuple(map(_bounded, corner, box, self.shape))) for corner in sorted(corners)
        ]


def _bounded(start: int, count: int, length: int) -> slice:
    return slice(start, min(start + count, length))


@dataclass(eq=False, kw_only=True)
class ChunkedArray(Array):
    """An array whose chunks can be fetched in their stored form and decoded later."""

    chunks: Shape

    @abstractmethod
    def fetch_chunks(self, indices: Sequence[Index]) -> list[Buffer | None]:
        """Return chunks as they are stored, with None for each that was never written."""

    @abstractmethod
    def decode_chunk(self, index: Index, stored: Buffer, out: Values) -> None:
        """Decode a whole chunk into a contiguous array of its shape."""

    def read(self, region: Region, out: Values) -> int:
        nbytes, parts = 0, overlaps(region, self.chunks)
        while group := list(islice(parts, self._chunks_per_fetch)):
            fetched = self.fetch_chunks([index for index, _, _ in group])
            stored = StoredRegion(self, group, fetched)
            stored.decode(out)
            nbytes += stored.nbytes
        return nbytes

    def fetch(self, regions: Sequence[Region]) -> "list[StoredChunk] | list[StoredRegion]":
        indices = list(filter(None, map(self.exact_chunk, regions)))
        if len(indices) == len(regions):
            return list(map(StoredChunk, repeat(self), indices, self.fetch_chunks(indices)))
        parts = [list(overlaps(region, self.chunks)) for region in regions]
        fetched = iter(self.fetch_chunks([index for part in parts for index, _, _ in part]))
        return [StoredRegion(self, part, list(islice(fetched, len(part)))) for part in parts]

    def exact_chunk(self, region: Region) -> Index | None:
        """Return the index of the chunk that is just this region, in the layout for training."""
        if not region or region[1:] != self._whole_chunk[1:]:
            return None
        number, offset = divmod(region[0].start, self.chunks[0])
        is_exact = not offset and region[0].stop - region[0].start == self.chunks[0]
        return (number, *[0] * (len(region) - 1)) if is_exact else None

    @cached_property
    def _whole_chunk(self) -> Region:
        return whole(self.chunks)

    @property
    def scratch_nbytes(self) -> int:
        return (self._chunks_per_fetch + 2) * math.prod(self.chunks) * self.item_nbytes

    @cached_property
    def _chunks_per_fetch(self) -> int:
        if self.dtype.hasobject:
            return 1
        chunks = _FETCH_NBYTES // (math.prod(self.chunks) * self.item_nbytes)
        return max(1, min(chunks, _MOST_CHUNKS_PER_FETCH))

    def _place(self, index: Index, stored: Buffer | None, part: Region, out: Values) -> None:
        if stored is None:
            out[...] = self.fill_value
        elif out.shape == self.chunks and out.flags.c_contiguous:
            self.decode_chunk(index, stored, out)
        else:
            chunk = np.empty(self.chunks, self.dtype)
            self.decode_chunk(index, stored, chunk)
            out[...] = view(chunk, part)


@dataclass(slots=True)
class StoredChunk:
    """The common `StoredRegion`, without the objects that would cost time to make and to keep."""

    array: ChunkedArray
    index: Index
    stored: Buffer | None
    count = 1

    @property
    def nbytes(self) -> int:
        return len(self.stored or b"")

    def decode(self, out: Values) -> None:
        self.array._place(self.index, self.stored, self.array._whole_chunk, out)


@dataclass(slots=True)
class StoredRegion:
    """The chunks of a region, still compressed."""

    array: ChunkedArray
    parts: list[tuple[Index, Region, Region]]
    chunks: list[Buffer | None]

    @property
    def count(self) -> int:
        return len(self.chunks)

    @property
    def nbytes(self) -> int:
        return sum(map(len, filter(None, self.chunks)))

    def decode(self, out: Values) -> None:
        for (index, in_chunk, in_region), stored in zip(self.parts, self.chunks, strict=True):
            self.array._place(index, stored, in_chunk, view(out, in_region))


@dataclass(eq=False, kw_only=True)
class Source:
    """What a file or store holds. Paths have no leading slash, and the root's is empty."""

    location: str
    kind: str
    arrays: dict[str, Array] = field(default_factory=dict)
    groups: list[str] = field(default_factory=lambda: [""])
    refused: dict[str, str] = field(default_factory=dict)
    """The paths that cannot be read, each with the reason."""
    user_block: bytes = b""

    def read_attributes(self, group: str) -> Attributes:
        return {}

    def refused_attributes(self, path: str) -> Mapping[str, str]:
        """Return the attributes of a group or array that cannot be read, each with the reason."""
        return {}

    def check(self, array: Array) -> None:
        """Test a checksum that covers a whole array, which reading it in parts cannot."""
