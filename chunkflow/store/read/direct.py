"""Zarr arrays with common codecs, read straight from their files."""

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import floordiv, itemgetter, mod, mul

import numpy as np

from chunkflow.base.errors import DamageError, DeniedError
from chunkflow.base.sizes import MiB
from chunkflow.io.paths import AnyPath
from chunkflow.model.arrays import Array, Buffer, Shortcut, view
from chunkflow.model.chunked import ChunkedArray
from chunkflow.model.forms import Json, Ragged, Values
from chunkflow.model.items import Items
from chunkflow.plans.coverage import Boxes, boxes_of_cells
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    cell_count,
    flat_index,
    grid_index,
    grid_shape,
    overlaps,
    within,
)
from chunkflow.store.read.arrays import ZarrArray
from chunkflow.store.spec import records, shards
from chunkflow.store.spec.attributes import RECORD
from chunkflow.store.spec.codecs import Codec, DamagedChunkError, verified
from chunkflow.store.spec.format import record_in
from chunkflow.store.spec.stamps import CommitHistory, Stamp

_MOST_INDEX_NBYTES = 4 * MiB
_INDEX_OVERHEAD_NBYTES = 512


@dataclass(eq=False, kw_only=True)
class DirectArray(ChunkedArray, ZarrArray, Shortcut):
    """What reading from a disk and from remote storage have in common."""

    codec: Codec
    key_prefix: tuple[str, ...]
    key_suffix: tuple[str, ...]
    key_separator: str

    @property
    def index_nbytes(self) -> int:
        if not self.shards:
            return 0
        return min(self._most_indexes, cell_count(self.shape, self.shards)) * self._one_index_nbytes

    def decode_chunk(self, index: Index, stored: Buffer, out: Values) -> None:
        try:
            self.codec.decode(stored, out)
        except DamagedChunkError as error:
            file, _ = self._locate(index)
            raise self._damaged(self._path(file), error) from None

    def decode_items(self, index: Index, stored: Buffer, form: Ragged) -> Items:
        try:
            return self.codec.decode_items(stored, form, self.chunks)
        except DamagedChunkError as error:
            raise self._damaged(self._path(self._locate(index)[0]), error) from None

    @cached_property
    def decoded_nbytes(self) -> int | None:
        if self.dtype.hasobject or self.codec.compressor not in (None, "blosc"):
            return None
        return self._chunk_nbytes if self.codec.compressor else 0

    def through_library(self) -> Array:
        library = self._read_by(ZarrArray)
        if not self._lists_checksums:
            return library
        return _ProvenArray(**vars(library), direct=self)

    def prove(self, region: Region) -> None:
        """Test that the files of a region belong there."""
        if not self.shards:
            self.fetch_chunks([()])
            return
        for file, _, _ in overlaps(region, self.shards):
            if self._must_exist(file):
                self._held(file)
            else:
                self.fetch_chunks([tuple(map(mul, file, self._shard_grid))])

    def files(self) -> Iterator[Index]:
        """Yield the position of each file that a chunkflow store has for this array."""
        for start, stop in self._file_runs:
            yield from (grid_index(number, self._file_grid) for number in range(start, stop))

    def stray_files(self) -> list[AnyPath]:
        """Return those that lie where the conversion wrote none. Other readers would use them."""
        files = [] if self.written is None else self.listed_files(len(self.key_suffix))
        strays = (file for file in files if file is not None and not self._must_exist(file))
        return list(map(self._path, sorted(strays)))

    @property
    def file_count(self) -> int:
        return sum(stop - start for start, stop in self._file_runs)

    @property
    def _file_runs(self) -> Sequence[Sequence[int]]:
        return [(0, math.prod(self._file_grid))] if self.written is None else self.written

    def check_file(self, file: Index) -> None:
        """Test that a file is there, with all its chunks, and each checksum in it."""
        indices, count = self._chunks_of(file), self._chunks_per_check
        for start in range(0, len(indices), count):
            self.fetch_chunks(indices[start : start + count])

    @property
    def check_nbytes(self) -> int:
        return 2 * self._chunks_per_check * self.sizes.box_nbytes(self.chunks)

    @property
    def _chunks_per_check(self) -> int:
        return self._chunks_per_fetch if self.is_remote else 1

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

    @abstractmethod
    def _held(self, file: Index) -> Values:
        """Say of each chunk of a shard whether it is there."""

    def _may_change(self, file: Index) -> bool:
        """Another program may write to its store at any time. In ours, a last shard may grow."""
        return not self.folder.store_id or (bool(file) and file[0] + 1 == self._file_grid[0])

    @cached_property
    def _lists_checksums(self) -> bool:
        return self.history is not None or self.checksum is not None

    def _verified(self, stored: Buffer, listed: int) -> Buffer:
        """Return a chunk less its checksum."""
        chunk = verified(stored) if self.codec.checksummed else stored
        shards.require_listed(stored, listed if self._lists_checksums else None)
        return chunk

    def _is_unforeseen(self, file: Index, stamp: Stamp | None) -> bool:
        """Whether only the store's present root can tell if a shard belongs to it."""
        if not self.history or not stamp or stamp.array != self.history.array:
            return False
        return self._may_change(file) and not self.history.admits(stamp, self._end_of(file))

    def _require_stamp(self, file: Index, stamp: Stamp | None, root: Json | None) -> None:
        if not self.history or not stamp:
            return
        history = self.history
        # A root that has lost this array, or is another store's, vouches for nothing.
        with suppress(LookupError, TypeError, ValueError):
            document = (root or {})["consolidated_metadata"]["metadata"][self.key.rstrip("/")]
            records.check(record := record_in(document["attributes"], RECORD) or {}, records.Record)
            if history.leads_to(later := CommitHistory.from_json(record["stamps"])):
                history = later
        history.require(file, self._end_of(file), stamp)

    def _end_of(self, file: Index) -> int:
        return min(self.shape[0], (file[0] + 1) * (self.shards or self.chunks)[0])

    def _check_presence(self, file: Index, *, is_there: bool) -> None:
        if not is_there and self._must_exist(file):
            raise self._missing(self._file_key(file))
        if is_there and self.written is not None and not self._must_exist(file):
            raise self._damaged(self._path(file), "the conversion did not write it")

    def _require_sparse(self, file: Index) -> None:
        """Refuse a shard that lacks a chunk, where all were written."""
        if self.folder.store_id and self.written is None:
            raise self._damaged(self._path(file), "a chunk is missing from it")

    def _must_exist(self, file: Index) -> bool:
        """chunkflow knows which files it wrote, so an absent one is lost and not a fill value."""
        if self.written is None:
            return bool(self.folder.store_id)
        number = flat_index(file, self._file_grid)
        run = bisect_right(self.written, number, key=itemgetter(0))
        return run > 0 and number < self.written[run - 1][1]

    def _missing(self, key: str) -> DamageError:
        return DamageError(
            f"{self.folder.path / key} is missing. Restore it, or convert the source again; or if "
            "its column was replaced meanwhile, open the store again."
        )

    def _locate(self, index: Index) -> tuple[Index, Index]:
        """Return the position of a chunk's file in the array, and of the chunk in the file."""
        if not self.shards:
            return index, ()
        grid = self._shard_grid
        return tuple(map(floordiv, index, grid)), tuple(map(mod, index, grid))

    def _path(self, file: Index) -> AnyPath:
        return self.folder.path / self._file_key(file)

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


@dataclass(eq=False, kw_only=True)
class _ProvenArray(ZarrArray):
    """zarr-python gives the values, but knows nothing of stamps."""

    direct: DirectArray

    def read(self, region: Region, out: Values) -> int:
        try:
            super().read(region, out)
        except DeniedError:  # as a shard that was never written is, to those who may not list
            for file, _, part in overlaps(region, self.shards or self.chunks):
                if self.direct._must_exist(file):
                    super().read(within(region, part), view(out, part))
                else:
                    view(out, part)[...] = self.fill
        self.direct.prove(region)
        return out.nbytes
