"""Any Zarr array, read through zarr-python."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import zarr

from chunkflow.base.errors import DamageError, RemoteError
from chunkflow.base.sizes import MiB
from chunkflow.io.paths import AnyPath, is_remote
from chunkflow.model.arrays import (
    KnowsRowSizes,
    KnowsStoredSize,
    PartlyAllocated,
    measure_rows,
    view,
)
from chunkflow.model.forms import Values, objects
from chunkflow.plans.coverage import Boxes, boxes_of_cells
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    cell_count,
    grid_shape,
    grow,
    overlaps,
    within,
)
from chunkflow.plans.row_sizes import RowSizes
from chunkflow.store.read.folder import Folder
from chunkflow.store.read.watch import Watch
from chunkflow.store.spec.format import METADATA_NAMES
from chunkflow.store.spec.stamps import CommitHistory

# zarr-python decodes all the chunks of a call at once.
_FALLBACK_CALL_NBYTES = MiB
_FALLBACK_CALL_CHUNKS = 256
_CHUNK_KEY = re.compile(r"(?:c[./])?([0-9]+(?:[./][0-9]+)*)")


@dataclass(eq=False, kw_only=True)
class ZarrArray(PartlyAllocated, KnowsStoredSize, KnowsRowSizes):
    """An array with any codecs, which zarr-python decodes."""

    chunks: Shape
    folder: Folder
    key: str
    """The array's folder inside the store, ending in a slash unless it is the store's own."""
    opened: "zarr.Array[Any] | None"
    recorded_sizes: RowSizes | None = None
    written: Sequence[Sequence[int]] | None = None
    """In a chunkflow store, the runs of shard numbers that have a file, unless all chunks do."""
    history: CommitHistory | None = None
    """What the stamps of its shards have to agree with, if they have any."""
    checksum: int | None = None
    """That of a scalar's file, if its record tells it."""
    watch: Watch | None = None
    """For an array of another program's."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "opened": None}

    @property
    def is_remote(self) -> bool:
        return is_remote(self.folder.path)

    def read(self, region: Region, out: Values) -> int:
        self.folder.pin()
        for _, _, part in overlaps(region, self._call_shape):
            try:
                values: Any = self._open()[within(region, part) or ...]
            except RemoteError:
                raise
            except Exception as error:  # each codec has errors of its own
                self._check_still_there()
                raise self._damaged(self.folder.path / self.key, repr(error)) from error
            target = view(out, part)
            if self.dtype.hasobject:
                items = np.asarray(values, object).flat
                values = objects(
                    (i.encode() if isinstance(i, str) else i for i in items), target.shape
                )
            elif self.dtype.kind == "V":
                values = np.ascontiguousarray(values).view(self.dtype).reshape(target.shape)
            target[...] = values
        self._check_still_there()
        return out.nbytes

    def _check_still_there(self) -> None:
        self.folder.check_still_there()
        self._check_not_rewritten()

    def _check_not_rewritten(self) -> None:
        if self.watch:
            self.watch.confirm()

    def _open(self) -> "zarr.Array[Any]":
        if self.opened is None:
            with warnings.catch_warnings(action="ignore"):
                self.opened = zarr.open_array(self.folder.for_zarr(), path=self.key, mode="r")
        return self.opened

    @cached_property
    def _call_shape(self) -> Shape:
        if self.dtype.hasobject:
            return self.chunks
        most = _FALLBACK_CALL_CHUNKS * math.prod(self.chunks)
        return grow(
            self.chunks, self.shape, min(most, _FALLBACK_CALL_NBYTES // self.dtype.itemsize)
        )

    @property
    def scratch_nbytes(self) -> int:
        return 4 * self.sizes.box_nbytes(self._call_shape)

    def measure_stored(self) -> int:
        return self.folder.nbytes_below(self.key) if self.folder.can_list else self.nbytes

    def find_row_sizes(self) -> RowSizes:
        return self.recorded_sizes or measure_rows(self)

    def find_allocated(self) -> Boxes:
        """Another program's store has the chunks that it has files for."""
        if self.folder.store_id or not self.folder.can_list:
            return None
        cell, listed = self.shards or self.chunks, list(self.listed_files())
        if None in listed or len(listed) == cell_count(self.shape, cell):
            return None
        return boxes_of_cells(np.array(listed, np.int64), cell, self.shape)

    def listed_files(self, further_axes: int = 0) -> Iterator[Index | None]:
        """Yield the position of each file in the array, or None for a key of another kind."""
        grid = grid_shape(self.shape, self.shards or self.chunks)
        for key in self.folder.keys_below(self.key):
            if key.rpartition("/")[2] in METADATA_NAMES:
                continue
            match = _CHUNK_KEY.fullmatch(key)
            index = tuple(map(int, re.split("[./]", match[1]))) if match else ()
            if len(index) != len(grid) + further_axes:
                yield None
            elif all(map(int.__lt__, index, grid)):
                yield index[: len(grid)]

    def _damaged(self, file: AnyPath, cause: object) -> DamageError:
        return DamageError(f"{file} is damaged: {cause}. Restore it, or convert the source again.")
