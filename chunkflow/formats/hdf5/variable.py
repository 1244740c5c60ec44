"""Fields whose items lie elsewhere in the file: strings, ragged arrays and references."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import deflate
import numpy as np
from h5py import h5d

from chunkflow.formats.hdf5 import chunks, filters
from chunkflow.formats.hdf5.arrays import Hdf5Array
from chunkflow.formats.hdf5.attributes import read_items
from chunkflow.formats.hdf5.file import CACHED_CHUNKS
from chunkflow.formats.hdf5.library import H5PY_ERRORS, transfer
from chunkflow.formats.hdf5.references import ReferenceReader
from chunkflow.formats.hdf5.types import parse
from chunkflow.model.arrays import KnowsItemSizes, view_of_last_axes
from chunkflow.model.forms import Ragged, Values
from chunkflow.model.raw import read_raw
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Region, Shape, cell_region, overlaps, shape_of

# In the file, a string takes 16 bytes of its chunk, where in memory it takes 8.
_STORED_GROWTH = 2


@dataclass(eq=False, kw_only=True)
class VariableArray(Hdf5Array, KnowsItemSizes):
    """One field of strings, ragged arrays or references, read by the HDF5 library."""

    rank: int
    """That of the dataset. Array types add the other axes."""
    references: ReferenceReader | None
    has_length_first: bool
    """Whether the dataset's items are stored as their length and the place of their content."""

    def _read_with_library(self, region: Region, out: Values) -> None:
        own, memory = region[: self.rank], self.type
        references = self.references or ReferenceReader(self.file)
        try:
            dataset = self.file.dataset(self.name, self._stored_item_nbytes)
            read = partial(transfer, "H5Dread", dataset, memory.memory, own)
            (values,) = read_items(memory, shape_of(own), references, read).values()
        except H5PY_ERRORS as error:
            raise self._damaged(error) from error
        out[...] = view_of_last_axes(values, region[self.rank :])

    @property
    def grain(self) -> Shape:
        # A chunk holds only addresses, and is cached. What they point to can be read item by item.
        return (1,) * self.rank + self.shape[self.rank :]

    @property
    def scratch_nbytes(self) -> int:
        chunk = math.prod((self.chunks or ())[: self.rank])
        return (CACHED_CHUNKS + 2) * chunk * self._stored_item_nbytes

    @property
    def _stored_item_nbytes(self) -> int:
        return _STORED_GROWTH * parse(self.encoded_type).layout.itemsize

    def measure_stored(self) -> int:
        return super().measure_stored() + (self.sizes.by_row.total if self.sizes.by_row else 0)

    def measure(self, region: Region) -> Integers | None:
        try:
            lengths = self._stored_lengths(region) if self.has_length_first else None
        except (*H5PY_ERRORS, deflate.DeflateError):
            return None  # HDF5 can read it, or say what is wrong
        if lengths is not None and isinstance(self.form, Ragged):
            lengths *= self.form.element.dtype.itemsize * math.prod(self.form.shape)
        return lengths

    def _stored_lengths(self, region: Region) -> Integers | None:
        """Read the lengths without the content, if no unusual filter hides them."""
        dataset = self.file.node(self.name)
        properties = dataset.get_create_plist()
        address_nbytes, _ = self.file.root.id.get_create_plist().get_sizes()
        stored = np.dtype([("length", "<u4"), ("place", f"V{address_nbytes + 4}")])
        items = np.zeros(shape_of(region), stored)
        if properties.get_layout() == h5d.CONTIGUOUS and not properties.get_external_count():
            if not dataset.get_storage_size():
                return None
            read_raw(self.file, dataset.get_offset(), self.shape, stored, region, items)
        elif self.chunks and chunks.is_listed_truly(dataset):
            for index, in_chunk, in_region in overlaps(region, self.chunks):
                corner = tuple(axis.start for axis in cell_region(index, self.chunks, self.shape))
                if (
                    raw := _chunk(dataset, corner, stored.itemsize * math.prod(self.chunks))
                ) is None:
                    return None
                items[in_region] = np.frombuffer(raw, stored).reshape(self.chunks)[in_chunk]
        else:
            return None
        return items["length"].astype(np.int64)


def _chunk(dataset: Any, corner: Shape, nbytes: int) -> bytes | None:
    skipped, raw = dataset.read_direct_chunk(corner)
    pipeline = enumerate(filters.pipeline(dataset.get_create_plist()))
    applied = [number for step, number in pipeline if not skipped >> step & 1]
    if applied == [filters.GZIP]:
        return bytes(deflate.zlib_decompress(raw, nbytes))
    return None if applied else bytes(raw)
