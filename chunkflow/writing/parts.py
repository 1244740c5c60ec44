"""Computed values as scratch files in their store, for when a shard cannot be written from them.

A worker writes a part, and only says where it lies. Another then reads it for the shards.
"""

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from chunkflow.base.errors import UsageError
from chunkflow.io.durability import explaining_errors
from chunkflow.io.files import SourceFile
from chunkflow.io.paths import AnyPath, is_remote
from chunkflow.io.remote_files import open_file
from chunkflow.model.arrays import Array, KnowsRowSizes, view_of_last_axes
from chunkflow.model.forms import Form, Values, objects
from chunkflow.model.in_memory import MemoryArray
from chunkflow.model.mapped import widened
from chunkflow.model.raw import SCRATCH_NBYTES, as_bytes, read_raw
from chunkflow.model.sparse import SparseArray
from chunkflow.model.stacked import StackedArray
from chunkflow.plans.regions import Region
from chunkflow.plans.row_sizes import RowSizes
from chunkflow.store.spec.shards import Writable
from chunkflow.store.write.destinations import Destination
from chunkflow.store.write.guards import SCRATCH_NAME
from chunkflow.transforms.joining.checks import describe_rows_of

_OFFSET = np.dtype(np.int64)


@dataclass(eq=False, kw_only=True)
class PartArray(KnowsRowSizes):
    """Values as they are in memory. Items of variable size come after the offsets of all."""

    location: AnyPath
    offset: int
    row_sizes: RowSizes | None

    def read(self, region: Region, out: Values) -> int:
        if not out.size:
            return 0
        file = open_file(self.location)
        try:
            if self.dtype.hasobject:
                return self._read_items(file, region, out)
            return read_raw(file, self.offset, self.shape, self.dtype, region, out)
        finally:
            file.release()

    def _read_items(self, file: SourceFile, region: Region, out: Values) -> int:
        shape, first = (*out.shape[:1], *self.shape[1:]), region[0].start if region else 0
        ends = np.empty(math.prod(shape) + 1, _OFFSET)
        file.read_into(self.offset + first * math.prod(shape[1:]) * ends.itemsize, as_bytes(ends))
        start = self.offset + (math.prod(self.shape) + 1) * ends.itemsize + int(ends[0])
        heap = file.read(start, int(ends[-1] - ends[0])) if ends[-1] > ends[0] else b""
        items = (bytes(heap[at:end]) for at, end in pairwise((ends - ends[0]).tolist()))
        out[...] = view_of_last_axes(objects(items, shape), region[1:])
        return len(heap)

    def find_row_sizes(self) -> RowSizes:
        assert self.row_sizes
        return self.row_sizes

    @property
    def scratch_nbytes(self) -> int:
        return SCRATCH_NBYTES

    @property
    def is_remote(self) -> bool:
        return is_remote(self.location)


@dataclass(frozen=True, repr=False)  # Dask logs a task, and it may hold credentials
class PartWriter:
    """Writes into a folder of this run's own, so no task of an earlier one can reach its parts."""

    destination: Destination
    run: str

    @property
    def key(self) -> str:
        return f"{SCRATCH_NAME}/parts-{self.run}"

    def write(self, number: int, arrays: Mapping[str, Array]) -> dict[str, Array]:
        # A task may run twice, and need not give the same both times.
        key = f"{self.key}/c.{number}.{uuid.uuid4().int}"
        with explaining_errors(self.destination.folder), self.destination.create(key) as file:
            part = _Part(file, self.destination.folder / key)
            return {name: part.add(array) for name, array in arrays.items()}


class _Part:
    """A file that is being written."""

    def __init__(self, file: Writable, location: AnyPath) -> None:
        self._file, self._location, self._nbytes = file, location, 0

    def add(self, array: Array) -> Array:
        if isinstance(array, SparseArray):
            data, indices, indptr = map(self.add, array.inputs)
            return replace(array, data=data, indices=indices, indptr=indptr)
        assert isinstance(array, MemoryArray)
        values, start = np.asarray(array.content, order="C"), self._nbytes
        if values.dtype.hasobject:
            self._write(as_bytes(np.cumsum([0, *map(len, values.flat)], dtype=_OFFSET)))
            self._write(b"".join(values.flat))
        else:
            self._write(as_bytes(values.astype(array.dtype, copy=False)))
        return PartArray(
            path=array.path,
            shape=array.shape,
            form=array.form,
            location=self._location,
            offset=start,
            row_sizes=array.sizes.by_row,
        )

    def _write(self, content: bytes | memoryview) -> None:
        self._file.write(content)
        self._nbytes += len(content)


def end_to_end(path: str, parts: Sequence[Array]) -> Array:
    """Join parts along their rows. Numbers of one kind take the widest type among them."""
    if not parts[0].shape:
        return parts[0]
    parts = [part for part in parts if part.shape[0]] or parts[:1]
    if all(type(part.form) is Form for part in parts) and len({p.dtype.kind for p in parts}) == 1:
        dtype = np.result_type(*{part.dtype for part in parts})
        parts = [widened(part, dtype) for part in parts]
    if len(kinds := dict.fromkeys(map(describe_rows_of, parts))) > 1:
        raise UsageError(
            f"{path!r} is {' in one part, and '.join(list(kinds)[:2])} in another, so nothing was "
            "written. Give each part the same type and shape of rows, as with astype."
        )
    return StackedArray.of(list(parts), (sum(p.shape[0] for p in parts), *parts[0].shape[1:]))
