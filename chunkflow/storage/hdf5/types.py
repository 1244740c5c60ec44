"""Which HDF5 types can be carried, and as what."""

from typing import Any

import h5py
import numpy as np
from h5py import h5t

_CLASS_NAMES = {
    h5t.ARRAY: "an array type",
    h5t.BITFIELD: "a bitfield type",
    h5t.COMPOUND: "a compound type",
    h5t.ENUM: "an enum type",
    h5t.OPAQUE: "an opaque type",
    h5t.REFERENCE: "a reference type",
    h5t.TIME: "a time type",
    h5t.VLEN: "a ragged type",
}


def type_refusal(stored: h5t.TypeID) -> str | None:
    """Say why values of this type cannot be carried, or None if they can."""
    kind = stored.get_class()
    unusual = _CLASS_NAMES.get(kind, f"a {8 * stored.get_size()}-bit number type")
    try:
        dtype = stored.dtype
    except (TypeError, ValueError):
        return unusual
    if dtype.char in "gG":
        return "a long double type"
    # h5py writes bools as an enum, and complex numbers as a compound.
    is_plain = kind in (h5t.INTEGER, h5t.FLOAT, h5t.STRING) or dtype.kind in "bc"
    return None if is_plain else unusual


def memory_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in native byte order, without h5py's annotations."""
    return np.dtype(dtype.str).newbyteorder("=")


def is_stored_as_numpy(stored: h5t.TypeID) -> bool:
    """Whether the bytes in the file are NumPy's own, unlike those of a 12-bit integer, say."""
    return stored.dtype.kind in "biufc" and bool(stored == h5t.py_create(stored.dtype))


def is_text(dtype: np.dtype[Any]) -> bool:
    """Whether these are strings of variable length."""
    return dtype.hasobject and h5py.check_string_dtype(dtype) is not None
