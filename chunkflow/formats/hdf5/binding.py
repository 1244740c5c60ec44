"""Finding the functions of the very copy of the HDF5 library that h5py has loaded."""

import ctypes
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import h5py
from h5py import defs

from chunkflow.base.errors import SourceError

# h5py wraps these under their older names, which are also all that HDF5 1.10 has of the first.
_OLDER_NAMES = {
    "H5Treclaim": "H5Dvlen_reclaim",
    "H5Dcreate2": "H5Dcreate",
    "H5Rdereference2": "H5Rdereference",
}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class UnboundError(SourceError):
    """Something needs a function that neither the library nor h5py lets Python call."""


@cache
def function(name: str) -> Any | None:
    """Return the library's own function or, where its symbols are hidden, h5py's wrapper of it."""
    with suppress(OSError, AttributeError):
        # Only this module of h5py is sure to link the library.
        return ctypes.CDLL("hdf5" if sys.platform == "win32" else defs.__file__)[name]
    if capsule := defs.__pyx_capi__.get(_OLDER_NAMES.get(name, name)):
        # A wrapper needs the GIL, and raises h5py's errors by itself.
        return ctypes.PYFUNCTYPE(ctypes.c_int)(_capsule_pointer(capsule, _capsule_name(capsule)))
    return None


def required(name: str) -> Any:
    if (found := function(name)) is None:
        raise UnboundError(
            f"it needs {name}, which cannot be called in this h5py's HDF5 "
            f"{h5py.version.hdf5_version}; install h5py from PyPI or conda-forge"
        )
    return found
