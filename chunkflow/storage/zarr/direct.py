"""Zarr arrays with common codecs, read straight from their files."""

import math
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import floordiv, itemgetter, mod
from pathlib import Path
from typing import Any

import numpy as np

from chunkflow.errors import DamageError, SourceError
from chunkflow.plans.coverage import Boxes, boxes_of_cells
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    cell_count,
    flat_index,
    grid_index,
    grid_shape,
)
from chunkflow.sizes import MiB
from chunkflow.storage.arrays import Array, Buffer, ChunkedArray
from chunkflow.storage.files import identity
from chunkflow.storage.forms import Values
from chunkflow.storage.raw import as_bytes
from chunkflow.storage.zarr import shards
from chunkflow.storage.zarr.arrays import ZarrArray
from chunkflow.storage.zarr.codecs import Codec, DamagedChunkError, verified

_MOST_INDEX_NBYTES = 4 * MiB
_INDEX_OVERHEAD_NBYTES = 512


@dataclass(eq=False, kw_only=True)
class DirectArray(ChunkedArray, ZarrArray):
    codec: Codec
    key_prefix: tuple[str, ...]
    key_suffix: tuple[str, ...]
    key_separator: str
    _indexes: dict[Index, shards.ShardIndex] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_indexes": {}}

    @property
    def index_nbytes(self) -> int:
        if not self.shards:
            return 0
        return min(self._most_indexes, cell_count(self.shape, self.shards)) * self._one_index_nbytes

    def read(self, region: Region, out: Values) -> int:
        is_plain = not self.codec.compressor and not self.dtype.hasobject and out.flags.c_contiguous
        if not is_plain or not (index := self.exact_chunk(region)):
            return super().read(region, out)
        (stored,) = self.fetch_chunks([index], into=as_bytes(out))
        if stored is None:
            out[...] = self.fill
        return len(stored or b"")

    def fetch_chunks(
        self, indices: Sequence[Index], into: memoryview | None = None
    ) -> list[Buffer | None]:
        """Fetch chunks; or one that is not compressed, `into` the memory of its values."""
        chunks: list[Buffer | None] = []
        for file, places in groupby(map(self._locate, indices), key=itemgetter(0)):
            key = self._file_key(file)
            try:
                chunks += self._fetch_from(file, key, [inner for _, inner in places], into)
            except (DamagedChunkError, OSError) as error:
                raise self._explain(key, error) from error
        return chunks

    def decode_chunk(self, index: Index, stored: Buffer, out: Values) -> None:
        try:
            self.codec.decode(stored, out)
        except DamagedChunkError as error:
            file, _ = self._locate(index)
            raise self._damaged(self.folder.path / self._file_key(file), error) from None

    def through_library(self) -> Array:
        return self._read_by(ZarrArray)

    def files(self) -> Iterator[Index]:
        """Yield the position of each file that a chunkflow store has for this array."""
        for start, stop in self._file_runs:
            yield from (grid_index(number, self._file_grid) for number in range(start, stop))

    def stray_files(self) -> list[Path]:
        """Return those that lie where the conversion wrote none. Other readers would use them."""
        files = [] if self.written is None else self.listed_files(len(self.key_suffix))
        strays = (file for file in files if file is not None and not self._must_exist(file))
        return [self.folder.path / self._file_key(file) for file in sorted(strays)]

    @property
    def file_count(self) -> int:
        return sum(stop - start for start, stop in self._file_runs)

    @property
    def _file_runs(self) -> Sequence[Sequence[int]]:
        return [(0, math.prod(self._file_grid))] if self.written is None else self.written

    def check_file(self, file: Index) -> None:
        """Test that a file is there, with all its chunks, and each checksum in it."""
        for index in self._chunks_of(file):
            self.fetch_chunks([index])

    def find_allocated(self) -> Boxes:
        if self.written is None:
            return super().find_allocated()
        indices = [index for file in self.files() for index in self._chunks_of(file)]
        return boxes_of_cells(np.array(indices, np.int64), self.chunks, self.shape)

    def _chunks_of(self, file: Index) -> list[Index]:
        """Return the chunks that a file must hold, which in a sparse array its index tells."""
        if not file:
            return [()]
        is_held = np.ones(self._shard_grid, bool) if self.written is None else self._held(file)
        indices = np.argwhere(is_held) + np.multiply(file, self._shard_grid)
        is_inside = (indices < grid_shape(self.shape, self.chunks)).all(axis=1)
        return list(map(tuple, indices[is_inside].tolist()))

    def _held(self, file: Index) -> Values:
        key = self._file_key(file)
        try:
            if (descriptor := self.folder.open(key)) is None:
                raise self._missing(key)
            try:
                return np.asarray(self._index_of(file, descriptor)[..., 0] != shards.ABSENT)
            finally:
                os.close(descriptor)
        except (DamagedChunkError, OSError) as error:
            raise self._explain(key, error) from error

    def _must_exist(self, file: Index) -> bool:
        """chunkflow knows which files it wrote, so an absent one is lost and not a fill value."""
        if self.written is None:
            return bool(self.folder.store_id)
        number = flat_index(file, self._file_grid)
        run = bisect_right(self.written, number, key=itemgetter(0))
        return run > 0 and number < self.written[run - 1][1]

    def _missing(self, key: str) -> DamageError:
        return DamageError(
            f"{self.folder.path / key} is missing. Restore it, or convert the source again."
        )

    def _explain(self, key: str, error: DamagedChunkError | OSError) -> SourceError:
        if isinstance(error, OSError):
            return SourceError(f"Cannot read {self.folder.path / key}: {error.strerror}.")
        return self._damaged(self.folder.path / key, error)

    def _locate(self, index: Index) -> tuple[Index, Index]:
        """Return the position of a chunk's file in the array, and of the chunk in the file."""
        if not self.shards:
            return index, ()
        grid = self._shard_grid
        return tuple(map(floordiv, index, grid)), tuple(map(mod, index, grid))

    def _fetch_from(
        self, file: Index, key: str, inners: list[Index], into: memoryview | None
    ) -> list[Buffer | None]:
        if (descriptor := self.folder.open(key)) is None:
            if self._must_exist(file):
                raise self._missing(key)
            return [None] * len(inners)
        try:
            if self.written is not None and not self._must_exist(file):
                raise DamagedChunkError("the conversion did not write it")
            table = self._index_of(file, descriptor)
            return [self._fetch(descriptor, into, *table[inner].tolist()) for inner in inners]
        finally:
            os.close(descriptor)

    def _fetch(
        self, descriptor: int, into: memoryview | None, offset: int, size: int
    ) -> Buffer | None:
        if offset == shards.ABSENT:
            if self.folder.store_id and self.written is None:
                raise DamagedChunkError("a chunk is missing from it")
            return None
        if into is not None:
            return shards.read_values(
                descriptor, offset, size, into, checksummed=self.codec.checksummed
            )
        stored = shards.read_part(descriptor, offset, size)
        return verified(stored) if self.codec.checksummed else stored

    def _index_of(self, file: Index, descriptor: int) -> shards.ShardIndex:
        """Return a shard's index. A file that is one chunk is a shard with only that in it."""
        if not self.shards:
            return np.array([0, os.fstat(descriptor).st_size], np.uint64)
        # Another program may write to its own store at any time; ours are only ever replaced.
        key = file if self.folder.store_id else (*file, *identity(os.fstat(descriptor)))
        if (table := self._indexes.get(key)) is None:
            if len(self._indexes) >= self._most_indexes:
                self._indexes.clear()
            table = self._indexes[key] = shards.read_index(descriptor, self._shard_grid)
        return table

    def _file_key(self, file: Index) -> str:
        steps = [*self.key_prefix, *map(str, file), *self.key_suffix]
        return self.key + (self.key_separator.join(steps) or "0")

    @cached_property
    def _file_grid(self) -> Shape:
        return grid_shape(self.shape, self.shards or self.chunks)

    @cached_property
    def _shard_grid(self) -> Shape:
        return grid_shape(self.shards or self.chunks, self.chunks)

    @property
    def _one_index_nbytes(self) -> int:
        return shards.index_nbytes(self._shard_grid) + _INDEX_OVERHEAD_NBYTES

    @property
    def _most_indexes(self) -> int:
        return max(1, _MOST_INDEX_NBYTES // self._one_index_nbytes)
