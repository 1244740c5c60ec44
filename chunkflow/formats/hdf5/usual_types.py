"""The HDF5 types that go without saying, so that a store need not record them."""

from functools import lru_cache
from typing import Any

import h5py
import numpy as np
from h5py import h5t

from chunkflow.formats.hdf5.types import parse
from chunkflow.model.forms import Form, Ragged, Reference, Terminated, Text
from chunkflow.plans.regions import Shape


def usual_type(form: Form) -> Any:
    """Return the type that `export` gives a form if none is recorded."""
    if isinstance(form, Ragged):
        return h5t.vlen_create(with_axes(usual_type(form.element), form.shape))
    if isinstance(form, Reference):
        return h5t.STD_REF_OBJ
    if isinstance(form, Terminated):
        string = h5t.C_S1.copy()
        string.set_size(form.dtype.itemsize)
        return string
    dtype = form.shown_dtype
    if dtype.hasobject:
        dtype = h5py.string_dtype() if isinstance(form, Text) else h5py.vlen_dtype(np.uint8)
    return h5t.py_create(h5py.opaque_dtype(dtype) if dtype.kind in "mM" else dtype, logical=True)


def with_axes(element: Any, axes: Shape) -> Any:
    return h5t.array_create(element, axes) if axes else element


@lru_cache(256)
def is_usual(encoded: bytes) -> bool:
    field = parse(encoded).fields.get(())
    if field is None or field.axes or field.form.shown_dtype.char in "gG":
        return False
    return same_type(usual_type(field.form), h5t.decode(encoded))


def same_type(first: Any, second: Any) -> bool:
    """HDF5's own comparison overlooks the character set of variable strings."""
    return bool(first == second) and _string_traits(first) == _string_traits(second)


def _string_traits(stored: Any) -> object:
    kind = stored.get_class()
    if kind in (h5t.ARRAY, h5t.VLEN):
        return _string_traits(stored.get_super())
    if kind == h5t.COMPOUND:
        numbers = range(stored.get_nmembers())
        return {
            stored.get_member_name(n): _string_traits(stored.get_member_type(n)) for n in numbers
        }
    return (stored.get_cset(), stored.get_strpad()) if kind == h5t.STRING else None
