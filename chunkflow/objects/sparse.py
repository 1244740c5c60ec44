"""The specs of SciPy's sparse matrices and arrays. scipy is imported only to load one."""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from chunkflow.base.errors import needing
from chunkflow.model.forms import Values
from chunkflow.objects.grammar import MemberEncoder
from chunkflow.objects.scalars import Spec, UnsupportedError
from chunkflow.objects.state import added_attributes
from chunkflow.plans.regions import Shape

_COMPRESSED = ("csr", "csc", "bsr")
_CLASSES = {
    f"{format}_{kind}": format
    for format in (*_COMPRESSED, "dia", "coo", "lil", "dok")
    for kind in ("array", "matrix")
}
_OWN = (
    "data",
    "indices",
    "indptr",
    "offsets",
    "coords",
    "row",
    "col",
    "rows",
    "dtype",
    "maxprint",
    "has_canonical_format",
)


def is_sparse(value: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(value))


def encode(value: Any, encoder: MemberEncoder) -> Spec:
    name = next((k.__name__ for k in type(value).__mro__ if k.__name__ in _CLASSES), None)
    if name is None or value.dtype.hasobject:
        raise UnsupportedError(f"a sparse {type(value).__name__} of {value.dtype} is not saved")
    encoder.leave_out(value, added_attributes(value, _OWN))
    if value.format in _COMPRESSED:
        arrays = {"data": value.data, "indices": value.indices, "indptr": value.indptr}
    elif value.format == "dia":
        arrays = {"data": value.data, "offsets": value.offsets}
    else:
        listed = value.tocoo(copy=False)
        places = listed.coords if hasattr(listed, "coords") else (listed.row, listed.col)
        arrays = {"data": listed.data} | {f"axis_{n}": each for n, each in enumerate(places)}
    parts = [encoder.member(key, array, encoder.array) for key, array in arrays.items()]
    return ["sparse", name, list(map(int, value.shape)), parts]


def decode(name: str, shape: list[int], arrays: list[Values]) -> Any:
    with needing("Loading a sparse matrix", "scipy"):
        module = import_module("scipy.sparse")
    if (matrix := _built(module, name, tuple(shape), *arrays)).shape != tuple(shape):
        raise ValueError(f"a {name} cannot have the shape {shape}")
    return matrix


def _built(module: Any, name: str, shape: Shape, data: Values, *places: Values) -> Any:
    format = _CLASSES[name]
    if any(each.dtype.kind != "i" or each.ndim != 1 for each in places):
        raise ValueError("the places in a sparse matrix are no integers")
    if format == "dia":
        (offsets,) = places
        return getattr(module, name)((data, offsets), shape=shape)
    if format not in _COMPRESSED:
        listed = getattr(module, name.replace(format, "coo"))((data, places), shape=shape)
        return listed.asformat(format)
    indices, starts = places
    matrix = getattr(module, name)((data, indices, starts), shape=shape)
    # SciPy's own code trusts these, and would read beyond the arrays.
    if np.any(starts[1:] < starts[:-1]):
        raise ValueError("the rows of a sparse matrix overlap")
    matrix.check_format(full_check=True)
    return matrix
