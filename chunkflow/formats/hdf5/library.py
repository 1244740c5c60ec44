"""The calls of the HDF5 library that h5py lacks, or makes only through its own conversions.

h5py cannot read every type (references in ragged fields, HDF5 1.12's references, tagged opaque
data), and gives wrong values for some (ragged big-endian numbers). So values travel in HDF5's own
memory layout, and `types.py` takes them apart.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from h5py import h5s
from h5py._objects import phil  # the library is not safe for threads, and this is h5py's lock

from chunkflow.formats.hdf5 import binding
from chunkflow.plans.regions import Region, shape_of

H5PY_ERRORS = (OSError, RuntimeError, ValueError, TypeError, KeyError)
"""What h5py, and this module, raise for a file that cannot be read or written."""

DEFAULT = ctypes.c_int64(0)
CHUNKS_PER_CALL = 256
"""HDF5 takes kilobytes of memory for each chunk that one call touches."""


class _ErrorEntry(ctypes.Structure):
    """One frame of HDF5's error stack, as C lays it out."""

    _fields_ = (
        ("ids", ctypes.c_int64 * 3),
        ("line", ctypes.c_uint),
        ("function", ctypes.c_char_p),
        ("file", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
    )


_ErrorVisitor = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_uint, ctypes.POINTER(_ErrorEntry), ctypes.c_void_p
)


def call(name: str, *arguments: Any, returns: Any = ctypes.c_int) -> int:
    """Call a function with h5py's identifiers, arrays for its buffers, and ctypes values."""
    function = binding.required(name)
    with phil:
        function.restype = returns
        try:
            result: int = function(*map(_as_argument, arguments))
        except SystemError as error:  # how ctypes reports what a remote file has raised
            raise error.__cause__ or error from None
        if result < 0:
            raise OSError(_innermost_error() or f"{name} failed")
    return result


def open_with(name: str, *arguments: Any) -> Any:
    """Call a function that returns an identifier, and have h5py own that."""
    return h5py.h5i.wrap_identifier(call(name, *arguments, returns=ctypes.c_int64))


def open_space_with(name: str, *arguments: Any) -> h5s.SpaceID:
    return h5s.SpaceID(call(name, *arguments, returns=ctypes.c_int64))


def _as_argument(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return ctypes.c_void_p(argument.ctypes.data)
    return ctypes.c_int64(argument.id) if hasattr(argument, "id") else argument


def _innermost_error() -> str:
    descriptions: list[bytes] = []

    def note(_: int, entry: Any, __: int) -> int:
        descriptions.append(entry.contents.description or b"")
        return 0

    if walk := binding.function("H5Ewalk2"):
        walk(DEFAULT, 0, _ErrorVisitor(note), None)
    return b"".join(descriptions[:1]).decode(errors="replace")


def space_of(shape: tuple[int, ...]) -> h5s.SpaceID:
    return h5s.create_simple(shape) if shape else h5s.create(h5s.SCALAR)


def transfer(name: str, dataset: Any, memory_type: Any, region: Region, buffer: Any) -> None:
    """Read or write a region of a dataset, with H5Dread or H5Dwrite."""
    selection = dataset.get_space()
    if region:
        selection.select_hyperslab(tuple(axis.start for axis in region), shape_of(region))
    call(name, dataset, memory_type, space_of(shape_of(region)), selection, DEFAULT, buffer)


@contextmanager
def reclaimed(memory_type: Any, shape: tuple[int, ...], buffer: Any) -> Iterator[None]:
    """Free what HDF5 has allocated for the strings, ragged items and references in a buffer."""
    try:
        yield
    finally:
        call("H5Treclaim", memory_type, space_of(shape), DEFAULT, buffer)
