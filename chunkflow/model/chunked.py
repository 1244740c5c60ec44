"""Arrays whose chunks can be fetched as they are stored, and decoded later."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TypeGuard

import numpy as np

from chunkflow.base.sizes import MiB
from chunkflow.model.arrays import Array, Buffer, view
from chunkflow.model.forms import Ragged, Values
from chunkflow.model.items import Items
from chunkflow.plans.regions import (
    Index,
    Overlap,
    Region,
    Shape,
    overlaps,
    whole,
)

REMOTE_FETCH_NBYTES = 16 * MiB
_FETCH_NBYTES = MiB
_MOST_CHUNKS_PER_FETCH = 16


class Stored(ABC):
    """A region as it is stored."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int:
        """Return its bytes, as for a single chunk."""

    @abstractmethod
    def decode(self, out: Values) -> None: ...


class Fetchable(Array):
    """An array whose reads can have two steps, so that the cache can keep its chunks compressed."""

    @property
    @abstractmethod
    def has_compressed_chunks(self) -> bool: ...

    @abstractmethod
    def fetch(self, regions: Sequence[Region]) -> Sequence[Stored]: ...


def has_compressed_chunks(array: Array) -> TypeGuard[Fetchable]:
    """Whether `fetch` gives something smaller than the values."""
    return isinstance(array, Fetchable) and array.has_compressed_chunks


@dataclass(eq=False, kw_only=True)
class ChunkedArray(Fetchable):
    """An array on a grid of chunks, each of which is fetched and decoded by itself."""

    chunks: Shape

    @property
    def has_compressed_chunks(self) -> bool:
        return self.compression != "none"

    @abstractmethod
    def fetch_chunks(self, indices: Sequence[Index]) -> list[Buffer | None]:
        """Return chunks as they are stored, with None for each that was never written."""

    @abstractmethod
    def decode_chunk(self, index: Index, stored: Buffer, out: Values) -> None:
        """Decode a whole chunk into a contiguous array of its shape."""

    def decode_parts(self, parts: list[Overlap], stored: list[Buffer | None], out: Values) -> None:
        for (index, in_chunk, in_region), chunk in zip(parts, stored, strict=True):
            self._place(index, chunk, in_chunk, view(out, in_region))

    def read(self, region: Region, out: Values) -> int:
        nbytes, parts = 0, overlaps(region, self.chunks)
        count = self._chunks_per_fetch
        if self.is_remote:  # whoever reads has room for a stored copy of as much
            count = max(count, min(out.nbytes, REMOTE_FETCH_NBYTES) // self._chunk_nbytes)
        while group := list(islice(parts, count)):
            fetched = self.fetch_chunks([index for index, _, _ in group])
            stored = StoredRegion(self, group, fetched)
            stored.decode(out)
            nbytes += len(stored)
        return nbytes

    def fetch(self, regions: Sequence[Region]) -> "list[StoredRegion]":
        parts = [list(overlaps(region, self.chunks)) for region in regions]
        fetched = iter(self.fetch_chunks([index for part in parts for index, _, _ in part]))
        return [StoredRegion(self, part, list(islice(fetched, len(part)))) for part in parts]

    def stored_sizes(self, indices: Sequence[Index]) -> list[int] | None:
        """Return the bytes that fetching each chunk would take, if that is cheap to tell."""
        return None

    @property
    def decoded_nbytes(self) -> int | None:
        """What a `Chunk` says of its stored chunks, or None if the kernel cannot decode them."""
        return None

    def decode_items(self, index: Index, stored: Buffer, form: Ragged) -> Items:
        """Decode a whole chunk of ragged rows."""
        self.decode_chunk(index, stored, values := np.empty(self.chunks, self.dtype))
        return Items.of(values, form)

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
        return (self._chunks_per_fetch + 2) * self.sizes.box_nbytes(self.chunks)

    @cached_property
    def _chunks_per_fetch(self) -> int:
        if self.dtype.hasobject:
            return 1
        return max(1, min(_FETCH_NBYTES // self._chunk_nbytes, _MOST_CHUNKS_PER_FETCH))

    @cached_property
    def _chunk_nbytes(self) -> int:
        return math.prod(self.chunks) * self.sizes.item_nbytes

    def _place(self, index: Index, stored: Buffer | None, part: Region, out: Values) -> None:
        if stored is None:
            out[...] = self.fill
        elif out.shape == self.chunks and out.flags.c_contiguous:
            self.decode_chunk(index, stored, out)
        else:
            chunk = np.empty(self.chunks, self.dtype)
            self.decode_chunk(index, stored, chunk)
            out[...] = view(chunk, part)


@dataclass(slots=True)
class StoredRegion(Stored):
    """The chunks of a region, still compressed."""

    array: ChunkedArray
    parts: list[Overlap]
    chunks: list[Buffer | None]

    def __len__(self) -> int:
        return sum(map(len, filter(None, self.chunks)))

    def decode(self, out: Values) -> None:
        self.array.decode_parts(self.parts, self.chunks, out)
