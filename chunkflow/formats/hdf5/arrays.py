"""HDF5 datasets as arrays. The library reads any; plain ones are read without it, in parallel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from chunkflow.base.errors import DamageError
from chunkflow.formats.hdf5 import chunks
from chunkflow.formats.hdf5.file import Hdf5File, RemoteHdf5File
from chunkflow.formats.hdf5.library import CHUNKS_PER_CALL, H5PY_ERRORS, transfer
from chunkflow.formats.hdf5.types import Hdf5Type, parse
from chunkflow.io.files import SourceFile
from chunkflow.model.arrays import (
    Array,
    KnowsStoredSize,
    PartlyAllocated,
    Shortcut,
    view,
)
from chunkflow.model.attributes import Names
from chunkflow.model.forms import Values
from chunkflow.model.raw import SCRATCH_NBYTES, as_bytes, raw_grain, read_raw
from chunkflow.model.raw_array import RawArray
from chunkflow.plans.coverage import Boxes
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import (
    Region,
    Shape,
    grow,
    intersection,
    overlaps,
    seen_from,
    whole,
    within,
)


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
class ContiguousArray(ShortcutArray, RawArray):
    """A dataset that lies in one piece, at an offset in the file."""

    offset: int

    def read(self, region: Region, out: Values) -> int:
        nbytes = read_raw(self.file, self.offset, self.shape, self.stored_dtype, region, out)
        self.file.check_unchanged()
        return nbytes

    @property
    def has_whole_rows(self) -> bool:
        return bool(self.shape) and not self.is_remote

    def offsets_of(self, rows: Integers) -> Integers:
        return self.offset + rows * self.sizes.row_nbytes

    @property
    def scratch_nbytes(self) -> int:
        return min(self.nbytes, SCRATCH_NBYTES)

    def find_allocated(self) -> Boxes:
        return None
