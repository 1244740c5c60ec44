"""Chunked datasets that are read by the offsets of their chunks, without the HDF5 library."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import numpy as np
from h5py._objects import phil

from chunkflow.formats.hdf5 import chunks, filters
from chunkflow.formats.hdf5.arrays import ShortcutArray
from chunkflow.formats.hdf5.library import H5PY_ERRORS
from chunkflow.io.files import ByteRange, ByteSource
from chunkflow.model.arrays import Buffer
from chunkflow.model.chunked import REMOTE_FETCH_NBYTES, ChunkedArray, StoredRegion
from chunkflow.model.forms import Values
from chunkflow.model.raw import (
    SCRATCH_NBYTES,
    SPANS_AT_ONCE,
    extent,
    read_raw,
    read_spans,
)
from chunkflow.model.raw_array import RawArray
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import (
    Index,
    Overlap,
    Region,
    Shape,
    ceil_div,
    cell_count,
    cell_region,
    grid_shape,
    intersection,
    overlaps,
    seen_from,
    whole,
    within,
)

_INDEX_ENTRY_NBYTES = 24
_INFLATED_AT_ONCE = 256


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
        places = self._places[tuple(zip(*indices, strict=True))].tolist() if indices else []
        return [(offset, size) if size else None for offset, size in places]

    @property
    def _places(self) -> Integers:
        """The offset and size of each chunk, by its index. One that is not listed has no size."""
        if "_index" not in vars(self):
            with phil:  # h5py's lock: else a second thread would wait, and list them again
                if "_index" not in vars(self):
                    vars(self)["_index"] = self._list_chunks()
        places: Integers = vars(self)["_index"]
        return places

    def _list_chunks(self) -> Integers:
        try:
            table = chunks.listed(self.file.node(self.name), cell_count(self.shape, self.chunks))
        except H5PY_ERRORS as error:
            raise self._damaged(error) from error
        places = np.zeros((*grid_shape(self.shape, self.chunks), 2), np.int64)
        if table is not None:
            table = table[table[:, -1] == 0]  # the mask is set where a chunk skipped a filter
            places[tuple((table[:, :-3] // self.chunks).T)] = table[:, -3:-1]
        return places


@dataclass(eq=False, kw_only=True)
class UnfilteredArray(IndexedArray, RawArray):
    """A dataset of uncompressed chunks, of which any part can be read alone."""

    def read(self, region: Region, out: Values) -> int:
        is_rows = self.has_whole_rows and out.shape[1:] == self.shape[1:] and out.flags.c_contiguous
        if is_rows and out.size and out.dtype == self.dtype:
            nbytes = self._read_run(region[0], out)
        else:
            nbytes = self._read_parts(region, out)
        self.file.check_unchanged()
        return nbytes

    def _read_run(self, rows: slice, out: Values) -> int:
        length, nbytes = self.chunks[0], 0
        step = SPANS_AT_ONCE * length
        for start in range(rows.start, rows.stop, step):
            stop = min(rows.stop, start + step)
            bounds = np.arange(start - start % length, stop + length, length)
            bounds[0], bounds[-1] = start, stop
            spans = np.empty((len(bounds) - 1, 2), np.int64)
            spans[:, 0] = self.offsets_of(bounds[:-1])
            spans[:, 1] = (bounds[1:] - bounds[:-1]) * self.sizes.row_nbytes
            part = out[start - rows.start : stop - rows.start]
            read_spans(self.file, spans, self.stored_dtype, part)
            nbytes += part.nbytes
            for number in np.flatnonzero(spans[:, 0] < 0).tolist():
                first, last = bounds[number : number + 2].tolist()
                nbytes -= self._read_unlisted(first, part[first - start : last - start])
        return nbytes

    def _read_parts(self, region: Region, out: Values) -> int:
        nbytes, parts, layout = 0, overlaps(region, self.chunks), (self.chunks, self.stored_dtype)
        count = min(out.nbytes, REMOTE_FETCH_NBYTES) // self.sizes.box_nbytes(self.chunks)
        while group := list(islice(parts, max(1, min(count, SPANS_AT_ONCE)))):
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
        return nbytes

    @property
    def has_whole_rows(self) -> bool:
        return self.chunks[1:] == self.shape[1:] and not self.is_remote

    def offsets_of(self, rows: Integers) -> Integers:
        numbers, in_chunk = np.divmod(rows, self.chunks[0])
        offsets, sizes = self._places.reshape(-1, 2)[numbers].T
        starts: Integers = offsets + in_chunk * self.sizes.row_nbytes
        return np.where(sizes, starts, -1)

    def _read_unlisted(self, first: int, out: Values) -> int:
        self._read_with_library((slice(first, first + len(out)), *whole(self.shape[1:])), out)
        return out.nbytes

    @property
    def scratch_nbytes(self) -> int:
        return min(self.nbytes, SCRATCH_NBYTES)


@dataclass(eq=False, kw_only=True)
class GzipArray(ChunkedArray, IndexedArray):
    """A dataset of gzip chunks, which are fetched by their offsets and inflated without HDF5."""

    shuffled: bool

    def read(self, region: Region, out: Values) -> int:
        if self.is_remote or not out.size or not hasattr(os, "pread"):
            return super().read(region, out)
        nbytes, origin = 0, tuple(axis.start for axis in region)
        for indices in self._indices_in(region):
            places = self._places[tuple(indices.T)]
            self._inflate(places, indices, origin, out)
            nbytes += int(places[:, 1].sum())
        self.file.check_unchanged()
        return nbytes

    def _indices_in(self, region: Region) -> Iterator[Integers]:
        axes = list(zip(region, self.chunks, strict=True))
        first = np.array([axis.start // step for axis, step in axes])
        counts = (np.array([ceil_div(axis.stop, step) for axis, step in axes]) - first).tolist()
        for start in range(0, total := math.prod(counts), _INFLATED_AT_ONCE):
            numbers = np.arange(start, min(total, start + _INFLATED_AT_ONCE))
            yield first + np.column_stack(np.unravel_index(numbers, counts))

    def fetch(self, regions: Sequence[Region]) -> list[StoredRegion]:
        if self.is_remote:
            return super().fetch(regions)
        fetched = list(map(self._fetch_region, regions))
        self.file.check_unchanged()
        return fetched

    def _fetch_region(self, region: Region) -> StoredRegion:
        """Its chunks are kept and dropped together, so they can share one buffer."""
        if not (parts := list(overlaps(region, self.chunks))):
            return StoredRegion(self, [], [])
        cells = tuple(slice(a, b + 1) for a, b in zip(parts[0][0], parts[-1][0], strict=True))
        places = np.ascontiguousarray(self._places[cells]).reshape(-1, 2)
        bounds = [0, *places[:, 1].cumsum().tolist()]
        self.file.read_spans(places, stored := np.empty(bounds[-1], np.uint8).data)
        return StoredRegion(self, parts, [stored[start:stop] for start, stop in pairwise(bounds)])

    def fetch_chunks(self, indices: Sequence[Index]) -> list[Buffer | None]:
        places = self.locate(indices)
        chunks = iter(self.file.read_many(list(filter(None, places))))
        self.file.check_unchanged()
        return [next(chunks) if place else b"" for place in places]

    def decode_chunk(self, index: Index, stored: Buffer, out: Values) -> None:
        origin = tuple(number * step for number, step in zip(index, self.chunks, strict=True))
        self._inflate((stored,), np.array([index]), origin, out)

    def decode_parts(self, parts: list[Overlap], stored: list[Any], out: Values) -> None:
        if parts:
            axes = zip(self.chunks, *parts[0], strict=True)
            origin = tuple(step * n + inside.start - to.start for step, n, inside, to in axes)
            self._inflate(tuple(stored), np.array([part[0] for part in parts]), origin, out)

    def _inflate(
        self, stored: tuple[Buffer, ...] | Integers, indices: Integers, origin: Index, out: Values
    ) -> None:
        """Decode chunks, or those at some places of the file. `out` begins at `origin`."""
        descriptor = None if isinstance(stored, tuple) else self.file.descriptor()
        corners = indices * self._chunk_shape - origin
        failed = filters.inflate(
            stored,
            descriptor.number if descriptor else -1,
            corners,
            self._chunk_shape,
            self.stored_dtype,
            out,
            shuffled=self.shuffled,
        )
        if not failed:
            return
        # They were never written, are stored without their filters, or are damaged: HDF5 can tell.
        self.file.check_unchanged()
        region = tuple(map(slice, origin, np.add(origin, out.shape).tolist()))
        for index in indices[failed].tolist():
            if part := intersection(region, cell_region(index, self.chunks, self.shape)):
                self._read_with_library(part, out[seen_from(region, part)])

    @cached_property
    def _chunk_shape(self) -> Integers:
        return np.array(self.chunks, np.int64)

    @property
    def scratch_nbytes(self) -> int:
        return 3 * self._chunks_per_fetch * self.sizes.box_nbytes(self.chunks)
