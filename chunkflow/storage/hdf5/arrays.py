"""HDF5 datasets as arrays. h5py reads any of them; plain ones are read without it, in parallel."""

import math
from array import array as packed_array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import deflate
import h5py
import numpy as np

from chunkflow.errors import SourceError
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    cell_count,
    cell_region,
    flat_index,
    grid_shape,
    grow,
    overlaps,
    shape_of,
    whole,
    within,
)
from chunkflow.sizes import KiB
from chunkflow.storage.arrays import Array, Attributes, Buffer, ChunkedArray, Values
from chunkflow.storage.hdf5 import filters
from chunkflow.storage.hdf5.attributes import read_attributes
from chunkflow.storage.hdf5.file import H5PY_ERRORS, Hdf5File
from chunkflow.storage.hdf5.types import is_stored_as_numpy, memory_dtype
from chunkflow.storage.raw import SCRATCH_NBYTES, as_bytes, raw_grain, read_raw

# Below this size, HDF5's own loop over chunks is faster than one in Python.
_SMALL_CHUNK_NBYTES = 4 * KiB
_MOST_INDEXED_CHUNKS = 2**19
_INDEX_ENTRY_NBYTES = 24
# HDF5 takes kilobytes of memory for each chunk that one call touches.
_CHUNKS_PER_CALL = 256


@dataclass(eq=False, kw_only=True)
class Hdf5Array(Array):
    """Any dataset, read through h5py, which serves one thread at a time."""

    file: Hdf5File
    stored_dtype: np.dtype[Any]

    def read(self, region: Region, out: Values) -> int:
        if not out.size:
            return 0
        parts = [(region, out)]
        if self.chunks:
            box = grow(self.chunks, self.shape, _CHUNKS_PER_CALL * math.prod(self.chunks))
            parts = [(within(region, to), out[to]) for _, _, to in overlaps(region, box)]
        for part, target in parts:
            self._read_with_h5py(part, target)
        self.file.check_unchanged()
        return out.nbytes

    def _read_with_h5py(self, region: Region, out: Values) -> None:
        try:
            dataset = self.file.node(self.path)
            if self.dtype.hasobject:
                out[...] = dataset.asstr("utf-8")[(*region, ...)]
            elif out.flags.c_contiguous and self.stored_dtype.isnative:
                # Where a dataset has no fill value, HDF5 leaves unwritten parts as it finds them.
                np.asarray(as_bytes(out)).fill(0)
                dataset.read_direct(out.view(dataset.dtype), region or None)
            else:
                out[...] = dataset[(*region, ...)]
        except UnicodeDecodeError as error:
            raise SourceError(
                f"{self.path!r} in {self.file.path} holds strings that are not UTF-8, which "
                "chunkflow cannot carry. Leave it out."
            ) from error
        except H5PY_ERRORS as error:
            raise self._damaged(error) from error

    @property
    def scratch_nbytes(self) -> int:
        # HDF5's filters each decode into a buffer of their own.
        return super().scratch_nbytes * 3 // 2

    def read_attributes(self) -> Attributes:
        return read_attributes(self.file.node(self.path))

    def measure_stored(self) -> int:
        return int(self.file.node(self.path).id.get_storage_size())

    def _damaged(self, error: Exception) -> SourceError:
        return SourceError(
            f"{self.path!r} in {self.file.path} is damaged ({error}). Restore the file from a copy."
        )


@dataclass(eq=False, kw_only=True)
class ContiguousArray(Hdf5Array):
    offset: int

    def read(self, region: Region, out: Values) -> int:
        nbytes = read_raw(self.file, self.offset, self.shape, self.stored_dtype, region, out)
        self.file.check_unchanged()
        return nbytes

    @property
    def scratch_nbytes(self) -> int:
        return min(self.nbytes, SCRATCH_NBYTES)


@dataclass(eq=False, kw_only=True)
class IndexedArray(Hdf5Array):
    """A chunked dataset that knows where in the file each chunk lies."""

    chunks: Shape

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_index"}

    @property
    def index_nbytes(self) -> int:
        return _INDEX_ENTRY_NBYTES * cell_count(self.shape, self.chunks)

    def locate(self, index: Index) -> tuple[int, int] | None:
        """Return a chunk's offset and size, or None to leave it to h5py, which knows every case."""
        if "_index" not in vars(self):
            vars(self)["_index"] = self._list_chunks()
        numbers, offsets, sizes = vars(self)["_index"]
        number = flat_index(index, self._grid)
        entry = bisect_left(numbers, number)
        found = entry < len(numbers) and numbers[entry] == number
        return (offsets[entry], sizes[entry]) if found else None

    @cached_property
    def _grid(self) -> Shape:
        return grid_shape(self.shape, self.chunks)

    def _list_chunks(self) -> list[memoryview]:
        entries = packed_array("q")

        def note(chunk: Any) -> None:
            if not chunk.filter_mask:  # it is set where a chunk skipped a filter
                entries.extend((*chunk.chunk_offset, chunk.byte_offset, chunk.size))

        try:
            self.file.node(self.path).id.chunk_iter(note)
        except H5PY_ERRORS as error:
            raise self._damaged(error) from error
        table = np.array(entries, np.int64).reshape(-1, len(self.shape) + 2)
        if np.any(table[:, :-2] >= self.shape):
            table = table[:0]  # a list with an impossible entry is not to be trusted at all
        numbers = np.ravel_multi_index(tuple((table[:, :-2] // self.chunks).T), self._grid)
        order = np.argsort(numbers)
        return [column[order].data for column in (numbers, table[:, -2], table[:, -1])]


@dataclass(eq=False, kw_only=True)
class UnfilteredArray(IndexedArray):
    def read(self, region: Region, out: Values) -> int:
        nbytes = 0
        for index, in_chunk, in_region in overlaps(region, self.chunks):
            part = out[in_region]
            if place := self.locate(index):
                nbytes += read_raw(
                    self.file, place[0], self.chunks, self.stored_dtype, in_chunk, part
                )
            else:
                self._read_with_h5py(within(region, in_region), part)
        self.file.check_unchanged()
        return nbytes

    @property
    def grain(self) -> Shape:
        return raw_grain(self.chunks, self.item_nbytes)

    @property
    def scratch_nbytes(self) -> int:
        return min(self.nbytes, SCRATCH_NBYTES)


@dataclass(eq=False, kw_only=True)
class GzipArray(ChunkedArray, IndexedArray):
    shuffled: bool

    def fetch_chunks(self, indices: Sequence[Index]) -> list[Buffer | None]:
        places = map(self.locate, indices)
        chunks: list[Buffer | None] = [self.file.read(*place) if place else b"" for place in places]
        self.file.check_unchanged()
        return chunks

    def decode_chunk(self, index: Index, stored: Buffer, out: Values) -> None:
        try:
            filters.inflate(stored, out, shuffled=self.shuffled)
        except (deflate.DeflateError, ValueError):
            # It was never written, is stored without its filters, or is damaged: h5py can tell.
            region = cell_region(index, self.chunks, self.shape)
            self._read_with_h5py(region, out[whole(shape_of(region))])
            return
        if not self.stored_dtype.isnative:
            out.byteswap(inplace=True)


def _lists_chunks_truly(maxshape: tuple[int | None, ...]) -> bool:
    """HDF5 reports wrong places for the chunks of a dataset that grows along one later axis."""
    return maxshape.count(None) != 1 or maxshape[0] is None


def open_array(file: Hdf5File, path: str, dataset: h5py.Dataset) -> Hdf5Array:
    """Choose the fastest way to read a dataset that is sure to give h5py's values."""
    properties = dataset.id.get_create_plist()
    pipeline = filters.pipeline(properties)
    stored_dtype, chunks = np.dtype(dataset.dtype.str), dataset.chunks
    has_fill = stored_dtype.kind in "biufc" and properties.fill_value_defined()
    common: dict[str, Any] = {
        "path": path,
        "shape": dataset.shape,
        "dtype": memory_dtype(stored_dtype),
        "chunks": chunks,
        "compression": "+".join(pipeline.values()) or "none",
        "fill_value": dataset.fillvalue if has_fill else None,
        "file": file,
        "stored_dtype": stored_dtype,
    }
    if not is_stored_as_numpy(dataset.id.get_type()):
        return Hdf5Array(**common)
    if properties.get_layout() == h5py.h5d.CONTIGUOUS and dataset.id.get_storage_size():
        return ContiguousArray(offset=dataset.id.get_offset(), **common)
    is_indexable = (
        chunks
        and _lists_chunks_truly(dataset.maxshape)
        and math.prod(chunks) * stored_dtype.itemsize >= _SMALL_CHUNK_NBYTES
        and 0 < cell_count(dataset.shape, chunks) <= _MOST_INDEXED_CHUNKS
        and hasattr(dataset.id, "chunk_iter")
    )
    if is_indexable and not pipeline:
        return UnfilteredArray(**common)
    if is_indexable and tuple(pipeline) in filters.FAST_PIPELINES:
        return GzipArray(shuffled=filters.SHUFFLE in pipeline, **common)
    return Hdf5Array(**common)
