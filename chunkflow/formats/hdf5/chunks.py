"""What HDF5 says of where a dataset's values lie."""

import ctypes
import io
from array import array as packed_array
from collections.abc import Callable
from functools import cache
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5s

from chunkflow import kernel
from chunkflow.formats.hdf5 import binding
from chunkflow.formats.hdf5.library import DEFAULT, call
from chunkflow.plans.coverage import Boxes, boxes_of_cells
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Shape, cell_count, intersection, whole

_EXTENSIBLE_ARRAY = 4
# Past this, listing the chunks is worth its memory only if the gaps are most of the dataset.
_MANY_CHUNKS = 2**20
# Before HDF5 1.12.3, the time to list chunks grows with the square of their number.
_MOST_LISTED_SINGLY = 2**12


def is_listed_truly(dataset: Any) -> bool:
    """HDF5 reports wrong places for the chunks in an index that grows along a later axis."""
    limits = dataset.get_space().get_simple_extent_dims(True)
    if limits[0] == h5s.UNLIMITED or limits.count(h5s.UNLIMITED) != 1:
        return True
    if not binding.function("H5Dget_chunk_index_type"):
        return False
    kind = ctypes.c_int()
    call("H5Dget_chunk_index_type", dataset, ctypes.byref(kind))
    return kind.value != _EXTENSIBLE_ARRAY


def visit(dataset: Any, note: Callable[[Any], None]) -> bool:
    """Show each chunk to `note`, or return False if this HDF5 would take too long."""
    if hasattr(dataset, "chunk_iter"):
        dataset.chunk_iter(note)
    elif (count := dataset.get_num_chunks()) <= _MOST_LISTED_SINGLY:
        for number in range(count):
            note(dataset.get_chunk_info(number))
    else:
        return False
    return True


@cache
def _counts_user_block() -> bool:
    """Up to 1.14.3, HDF5 counts a chunk's offset from the end of the user block. Try this one."""
    image, mark, offsets = io.BytesIO(), b"a chunk", []
    with h5py.File(image, "w", userblock_size=512) as file:
        dataset = file.create_dataset("x", data=bytearray(mark), chunks=(len(mark),))
        visit(dataset.id, lambda chunk: offsets.append(chunk.byte_offset))
    return offsets == [image.getvalue().index(mark)]


def listed(dataset: Any, most: int) -> Integers | None:
    """Return a row for each chunk: its first item, then its offset, size and filter mask."""
    if not is_listed_truly(dataset) or (table := _entries(dataset, most)) is None:
        return None
    user_block = h5py.h5i.get_file_id(dataset).get_create_plist().get_userblock()
    if user_block and not _counts_user_block():
        table[:, -3] += user_block
    # A list with an impossible entry is not to be trusted at all.
    return None if np.any(table < 0) or np.any(table[:, :-3] >= dataset.shape) else table


def _entries(dataset: Any, most: int) -> Integers | None:
    """Return None if there are more than `most`, or if this HDF5 would take too long."""
    width, noter = dataset.rank + 3, kernel.chunk_noter()
    if noter and hasattr(dataset, "chunk_iter") and binding.function("H5Dchunk_iter"):
        table = np.empty(3 + most * width, np.int64)
        table[:3] = dataset.rank, most, 0
        call("H5Dchunk_iter", dataset, DEFAULT, noter, table)
        return table[3:].reshape(-1, width)[: table[2]] if table[2] <= most else None
    entries = packed_array("Q")

    def note(chunk: Any) -> None:
        entries.extend((*chunk.chunk_offset, chunk.byte_offset, chunk.size, chunk.filter_mask))

    if not visit(dataset, note) or len(entries) > most * width:
        return None
    return np.frombuffer(entries, np.int64).reshape(-1, width)


def allocated(dataset: Any) -> Boxes:
    properties, shape = dataset.get_create_plist(), dataset.shape
    if not shape or properties.get_external_count():
        return None
    if properties.get_layout() == h5d.VIRTUAL:
        return _mapped(properties, shape)
    if properties.get_layout() != h5d.CHUNKED:
        return None if dataset.get_storage_size() else []
    chunks = properties.get_chunk()
    count, possible = dataset.get_num_chunks(), cell_count(shape, chunks)
    if not count:
        return []
    if count >= possible or count > max(_MANY_CHUNKS, possible // 2):
        return None
    table = listed(dataset, count)
    if table is None or len(table) != count:
        return None
    return boxes_of_cells(table[:, :-3] // chunks, chunks, shape)


def _mapped(properties: Any, shape: Shape) -> Boxes:
    """Return a box around each part of a virtual dataset that has a source."""
    boxes = []
    for number in range(properties.get_virtual_count()):
        try:
            first, last = properties.get_virtual_vspace(number).get_select_bounds()
        except (RuntimeError, ValueError, TypeError):  # the selection is empty, or has no end
            return None
        boxes.append(
            intersection(whole(shape), tuple(map(slice, first, (end + 1 for end in last))))
        )
    return list(filter(None, boxes))
