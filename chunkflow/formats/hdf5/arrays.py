"""HDF5 datasets as arrays. The library reads any; plain ones are read without it, in parallel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from typing import Any

import deflate
import numpy as np

from chunkflow.base.errors import DamageError
from chunkflow.formats.hdf5 import chunks, filters
from chunkflow.formats.hdf5.file import Hdf5File, RemoteHdf5File
from chunkflow.formats.hdf5.library import CHUNKS_PER_CALL, H5PY_ERRORS, transfer
from chunkflow.formats.hdf5.types import Hdf5Type, parse
from chunkflow.io.files import ByteRange, ByteSource, SourceFile
from chunkflow.model.arrays import Array, Buffer, KnowsStoredSize, PartlyAllocated, Shortcut, view
from chunkflow.model.attributes import Names
from chunkflow.model.chunked import REMOTE_FETCH_NBYTES, ChunkedArray
from chunkflow.model.forms import Values
from chunkflow.model.raw import SCRATCH_NBYTES, as_bytes, extent, raw_grain, read_raw
from chunkflow.plans.coverage import Boxes
from chunkflow.plans.regions import (
    Index,
    Overlap,
    Region,
    Shape,
    cell_count,
    cell_region,
    grid_shape,
    grow,
    intersection,
    overlaps,
    seen_from,
    shape_of,
    whole,
    within,
)

_INDEX_ENTRY_NBYTES = 24
_MOST_PARTS_AT_ONCE = 1024
_NOT_GZIP = (deflate.DeflateError, ValueError)


@dataclass(eq=False, kw_only=True)
class Hdf5Array(PartlyAllocated, KnowsStoredSize):
    """Items of a fixed size, read by the HDF5 library, which serves one thread at a time."""

    file: Hdf5File
    name: str
    """The dataset's path in that file, which an external link may have led to."""
    encoded_type: bytes
    only: frozenset[Names] | None = None
    """The fields to read, if not all."""
    draws_on: Sequence[SourceFile] = ()
    """Its virtual sources and external storage, which HDF5 opens by name whenever it likes."""
    fails_on_gaps: bool = False
    """HDF5 refuses to read what is unwritten if the fill value is undefined or of variable size."""

    @property
    def type(self) -> Hdf5Type:
        return parse(self.encoded_type, self.only)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.file, RemoteHdf5File)

    @cached_property
    def stored_dtype(self) -> np.dtype[Any]:
        return self.dtype if self.dtype.kind == "V" else self.type.layout

    def read(self, region: Region, out: Values) -> int:
        if not out.size:
            return 0
        parts = [region]
        if self.fails_on_gaps and (boxes := self.allocated) is not None:
            out[...] = self.fill
            first, last = self._box_rows
            near = np.flatnonzero((first < region[0].stop) & (last > region[0].start)).tolist()
            parts = list(filter(None, (intersection(region, boxes[number]) for number in near)))
        if self.chunks:
            call = grow(self.chunks, self.shape, CHUNKS_PER_CALL * math.prod(self.chunks))
            parts = [within(part, to) for part in parts for _, _, to in overlaps(part, call)]
        try:
            for part in parts:
                self._read_with_library(part, view(out, seen_from(region, part)))
        finally:
            self.file.check_unchanged()
            for other in self.draws_on:
                other.check_in_place()
        return out.nbytes

    @cached_property
    def _box_rows(self) -> Values:
        rows = [(box[0].start, box[0].stop) for box in self.allocated or ()]
        return np.array(rows, np.int64).reshape(-1, 2).T

    def _read_with_library(self, region: Region, out: Values) -> None:
        is_direct = out.flags.c_contiguous and out.dtype == self.stored_dtype
        items = out if is_direct else np.empty(out.shape, self.stored_dtype)
        # Where a dataset has no fill value, HDF5 leaves unwritten parts as it finds them.
        np.asarray(as_bytes(items)).fill(0)
        try:
            transfer("H5Dread", self.file.dataset(self.name), self.type.memory, region, items)
        except H5PY_ERRORS as error:
            raise self._damaged(error) from error
        if not is_direct:
            out[...] = items

    @property
    def grain(self) -> Shape:
        if self.chunks and self.compression == "none":
            return raw_grain(self.chunks, self.sizes.item_nbytes)
        return super().grain

    @property
    def scratch_nbytes(self) -> int:
        # HDF5's filters each decode into a buffer of their own.
        return super().scratch_nbytes * 3 // 2

    def measure_stored(self) -> int:
        return int(self.file.node(self.name).get_storage_size())

    def find_allocated(self) -> Boxes:
        try:
            boxes = chunks.allocated(self.file.node(self.name))
        except H5PY_ERRORS as error:
            raise self._damaged(error) from error
        return boxes and [(*box, *whole(self.shape[len(box) :])) for box in boxes]

    def _damaged(self, error: Exception) -> DamageError:
        return DamageError(
            f"{self.path!r} in {self.file.path} is damaged ({error}). Restore the file from a copy."
        )


@dataclass(eq=False, kw_only=True)
class ShortcutArray(Hdf5Array, Shortcut):
    """A dataset whose stored bytes are its values, so that any thread can read them."""

    def through_library(self) -> Array:
        return self._read_by(Hdf5Array)


@dataclass(eq=False, kw_only=True)
class ContiguousArray(ShortcutArray):
    """A dataset that lies in one piece, at an offset in the file."""

    offset: int

    def read(self, region: Region, out: Values) -> int:
        nbytes = read_raw(self.file, self.offset, self.shape, self.stored_dtype, region, out)
        self.file.check_unchanged()
        return nbytes

    @property
    def scratch_nbytes(self) -> int:
        return min(self.nbytes, SCRATCH_NBYTES)

    def find_allocated(self) -> Boxes:
        return None


@dataclass(eq=False, kw_only=True)
class IndexedArray(ShortcutArray):
    """A chunked dataset that knows where in the file each chunk lies."""

    chunks: Shape

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_index"}

    @property
    def index_nbytes(self) -> int:
        return _INDEX_ENTRY_NBYTES * cell_count(self.shape, self.chunks)

    def locate(self, indices: Sequence[Index]) -> list[ByteRange | None]:
        """Return each chunk's place, or None to leave it to HDF5, which knows every case."""
        if "_index" not in vars(self):
            vars(self)["_index"] = self._list_chunks()
        numbers, places = vars(self)["_index"]
        if not len(numbers) or not indices:
            return [None] * len(indices)
        wanted = np.ravel_multi_index(tuple(zip(*indices, strict=True)), self._grid)
        entries = np.minimum(numbers.searchsorted(wanted), len(numbers) - 1)
        found = zip(places[entries].tolist(), (numbers[entries] == wanted).tolist(), strict=True)
        return [tuple(place) if is_listed else None for place, is_listed in found]

    @cached_property
    def _grid(self) -> Shape:
        return grid_shape(self.shape, self.chunks)

    def _list_chunks(self) -> tuple[Values, Values]:
        try:
            table = chunks.listed(self.file.node(self.name))
        except H5PY_ERRORS as error:
            raise self._damaged(error) from error
        # The mask is set where a chunk skipped a filter.
        table = np.zeros((0, len(self.shape) + 3), int) if table is None else table
        table = table[table[:, -1] == 0, :-1]
        numbers = np.ravel_multi_index(tuple((table[:, :-2] // self.chunks).T), self._grid)
        order = np.argsort(numbers)
        return numbers[order], table[order, -2:]


@dataclass(eq=False, kw_only=True)
class UnfilteredArray(IndexedArray):
    """A dataset of uncompressed chunks, of which any part can be read alone."""

    def read(self, region: Region, out: Values) -> int:
        nbytes, parts, layout = 0, overlaps(region, self.chunks), (self.chunks, self.stored_dtype)
        count = min(out.nbytes, REMOTE_FETCH_NBYTES) // self.sizes.box_nbytes(self.chunks)
        while group := list(islice(parts, max(1, min(count, _MOST_PARTS_AT_ONCE)))):
            stored = []
            places = self.locate([index for index, _, _ in group])
            for place, (_, in_chunk, in_region) in zip(places, group, strict=True):
                if place:
                    stored.append((place[0], in_chunk, out[in_region]))
                else:
                    self._read_with_library(within(region, in_region), out[in_region])
            file: ByteSource = self.file
            if len(stored) > 1:
                file = self.file.prefetched(extent(at, *layout, part) for at, part, _ in stored)
            nbytes += sum(read_raw(file, at, *layout, part, to) for at, part, to in stored)
        self.file.check_unchanged()
        return nbytes

    @property
    def scratch_nbytes(self) -> int:
        return min(self.nbytes, SCRATCH_NBYTES)


@dataclass(eq=False, kw_only=True)
class GzipArray(ChunkedArray, IndexedArray):
    """A dataset of gzip chunks, which are fetched by their offsets and inflated without HDF5."""

    shuffled: bool

    def fetch_chunks(self, indices: Sequence[Index]) -> list[Buffer | None]:
        places = self.locate(indices)
        chunks = iter(self.file.read_many(list(filter(None, places))))
        self.file.check_unchanged()
        return [next(chunks) if place else b"" for place in places]

    def decode_chunk(self, index: Index, stored: Buffer, out: Values) -> None:
        try:
            (out[...],) = self._inflate([stored])
        except _NOT_GZIP:
            # It was never written, is stored without its filters, or is damaged: HDF5 can tell.
            region = cell_region(index, self.chunks, self.shape)
            self._read_with_library(region, out[whole(shape_of(region))])

    def decode_parts(self, parts: list[Overlap], stored: list[Any], out: Values) -> None:
        """Chunks are often small and narrow, so those that lie side by side are placed as one."""
        axis, start, step = self._inner_axis, 0, self._chunks_per_fetch
        for _, alike in groupby([(index[:axis], in_chunk) for index, in_chunk, _ in parts]):
            stop = start + len(list(alike))
            for first in range(start, stop, step):
                run = slice(first, min(first + step, stop))
                try:
                    self._place_run(parts[run], self._inflate(stored[run]), out)
                except _NOT_GZIP:
                    super().decode_parts(parts[run], stored[run], out)
            start = stop

    def _place_run(self, parts: list[Overlap], chunks: Values, out: Values) -> None:
        axis, (_, in_chunk, first), last = self._inner_axis, parts[0], parts[-1][2]
        source = np.moveaxis(chunks[(slice(None), *in_chunk)], 0, axis)
        target = out[tuple(slice(a.start, b.stop) for a, b in zip(first, last, strict=True))]
        # To split an axis never copies.
        target.reshape(source.shape)[...] = source

    def _inflate(self, stored: Sequence[Buffer]) -> Values:
        return filters.inflate(stored, self.chunks, self.stored_dtype, shuffled=self.shuffled)

    @cached_property
    def _inner_axis(self) -> int:
        """The last axis that has several chunks."""
        return max((axis for axis, count in enumerate(self._grid) if count > 1), default=0)

    @property
    def scratch_nbytes(self) -> int:
        return 3 * self._chunks_per_fetch * self.sizes.box_nbytes(self.chunks)
