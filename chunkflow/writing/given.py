"""The user's own arrays as a source: NumPy's, Dask's or xarray's, alone or in a dict."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from typing import Any, Protocol, runtime_checkable

import numpy as np

from chunkflow.base.errors import UsageError
from chunkflow.base.patterns import lineage
from chunkflow.formats.anndata import MATRIX_PARTS
from chunkflow.formats.netcdf import CHUNKFLOW_RECORD
from chunkflow.memory.ledger import Ledger
from chunkflow.model.arrays import Array
from chunkflow.model.assigned import ComputedArray
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Bytes, Dates, Form, Sparse, Values, form_of, is_sparse_matrix
from chunkflow.model.in_memory import MemoryArray, as_array, is_tensor
from chunkflow.model.sparse import SparseArray
from chunkflow.model.tree import Group, Leaf, Node, Source
from chunkflow.writing.attributes import attribute_of
from chunkflow.writing.batches import checked_path, dtype_refusal, flattened, stored_column

OF_THE_USER = "the arrays given"


@runtime_checkable
class GivesSource(Protocol):
    """A `Dataset`."""

    def _as_source(self, ledger: Ledger) -> Source: ...


@dataclass(frozen=True)
class Unseen(Bytes):
    """Objects that Dask has yet to compute, and that then show what they are."""


def given_source(given: Any, ledger: Ledger) -> Source | None:
    """Return None for what names files."""
    if isinstance(given, GivesSource):
        return given._as_source(ledger)
    xarray, attributes = sys.modules.get("xarray"), {}
    if xarray and isinstance(given, xarray.Dataset):
        variables, attributes = xarray.conventions.encode_dataset_coordinates(given)
        given = variables
    elif hasattr(given, "__array__") and not hasattr(given, "columns"):
        if getattr(given, "dtype", None) is not None and given.dtype.kind not in "OUT":
            raise UsageError("An array needs a name in its store. Give a dict, such as {'x': x}.")
        return None
    elif not isinstance(given, Mapping) and not hasattr(given, "iloc"):
        return None
    leaves = {path: leaf_of(path, own) for path, own in flattened(given, "source").items()}
    return source_of(leaves, attributes)


def source_of(nodes: Mapping[str, Node], attributes: Mapping[Any, Any]) -> Source:
    groups: dict[str, Node] = {above: Group() for path in nodes for above in lineage(path)[:-1]}
    groups[""] = described(Group(), attributes)
    return Source(location=OF_THE_USER, kind="arrays", nodes={**groups, **nodes}, files=[])


def described(node: Node, attributes: Mapping[Any, Any]) -> Node:
    for name, value in attributes.items():
        if name == CHUNKFLOW_RECORD:  # xarray has it from another store
            continue
        try:
            node.attributes[str(name)] = attribute_of(value)
        except (TypeError, ValueError, RecursionError) as error:
            node.lost_attributes[str(name)] = str(error)
    return node


def leaf_of(path: str, given: Any) -> Leaf:
    try:
        leaf = Leaf(array=_array(checked_path(path), given))
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(
            f"Cannot write {path!r}: {error}. Give an array of numbers or text."
        ) from None
    if _is_of_xarray(given):
        leaf.array.dimension_names = tuple(map(str, given.dims))
        described(leaf, given.attrs)
    return with_plain_dates(leaf)


def _is_of_xarray(given: object) -> bool:
    return isinstance(getattr(given, "dims", None), tuple)


def _array(path: str, given: Any) -> Array:
    if _is_of_xarray(given) and given.chunks is not None:
        given = given.data
    if hasattr(given, "to_dask_array"):
        given = given.to_dask_array()
    dtype: Any = getattr(given, "dtype", None)
    is_fixed = isinstance(dtype, np.dtype) and dtype.kind not in "OT"
    if is_fixed and (reason := dtype_refusal(dtype) or (dtype.names and "it has fields")):
        raise ValueError(reason)
    if hasattr(given, "__dask_keys__") and hasattr(given, "chunksize"):
        form = form_of(given.dtype) if is_fixed else Unseen()
        return lazy_array(
            path, given, _sparse_form(given) if is_sparse_matrix(given._meta) else form
        )
    if is_fixed and not is_sparse_matrix(given) and not hasattr(given, "iloc"):
        if isinstance(given, np.ndarray | np.generic):
            return MemoryArray.of(path, as_array(given))
        # It may lie in a file, as those of h5py and xarray do.
        form = form_of(given.dtype)
        checked = partial(_as_promised, path, form)
        return MemoryArray(
            path=path, shape=given.shape, form=form, content=given, as_values=checked
        )
    return array_in_memory(path, given.values if _is_of_xarray(given) else given)


def _as_promised(path: str, form: Form, part: Any) -> Values:
    """netCDF4 masks and scales each slice, whatever the type of its variable."""
    if np.ma.is_masked(part) or form_of((values := np.asarray(part)).dtype) != form:
        raise UsageError(
            f"{path!r} gives values that are masked, or not of its type {form.name}. Convert its "
            "file instead, with decode=True."
        )
    return values.astype(form.shown_dtype, copy=False).view(form.dtype)


def lazy_array(path: str, lazy: Any, form: Form) -> ComputedArray:
    """Where Dask does not know the number of rows, it has none until it is computed."""
    if any(map(math.isnan, lazy.shape[1:])):
        raise ValueError("the shape of its rows is unknown, and needs compute_chunk_sizes()")
    shape = tuple(0 if math.isnan(length) else length for length in lazy.shape)
    if form.dtype.hasobject or shape != lazy.shape:  # these are joined along their rows alone
        lazy = lazy.rechunk(dict.fromkeys(range(1, lazy.ndim), -1)) if lazy.ndim > 1 else lazy
    shape = shape[: len(shape) - len(form.shown_axes)]
    return ComputedArray(path=path, shape=shape, form=form, lazy=lazy, is_kept=False)


def _sparse_form(matrix: Any) -> Sparse:
    if matrix.ndim != 2:
        raise ValueError("it is sparse, and has not two axes")
    return Sparse(element=form_of(matrix.dtype), width=matrix.shape[1])


def array_in_memory(path: str, given: Any) -> Array:
    """Take anything that a `Writer` takes, and also a scalar, a sparse matrix or cftime's dates."""
    if is_sparse_matrix(given):
        sparse, rows = _sparse_form(given), given.tocsr()
        data, indices, indptr = (MemoryArray.of(path, getattr(rows, n)) for n in MATRIX_PARTS)
        return SparseArray(
            path=path, shape=rows.shape[:1], form=sparse, data=data, indices=indices, indptr=indptr
        )
    if is_tensor(given) or np.isscalar(given):
        given = as_array(given)
    if isinstance(given, np.ndarray) and given.size and hasattr(first := given.flat[0], "calendar"):
        dates = Dates(np.dtype(np.int64), first.calendar)
        return MemoryArray.of(path, dates.count(given), dates)
    if isinstance(given, np.ndarray) and given.dtype.hasobject and given.ndim and given.size:
        given = given.tolist() if isinstance(given.flat[0], Number | np.bool_) else given
    is_scalar = isinstance(given, np.ndarray) and not given.shape
    values, form = stored_column(given[None] if is_scalar else given)
    return MemoryArray.of(path, values[0, ...] if is_scalar else values, form)


def with_plain_dates(leaf: Leaf) -> Leaf:
    """A store has cftime's dates as numbers, with the attributes that say what those are."""
    if not isinstance(form := leaf.array.form, Dates):
        return leaf
    clock = {"units": Attribute(form.units), "calendar": Attribute(form.calendar)}
    numbers = replace(leaf.array, form=form_of(form.dtype))
    return replace(leaf, array=numbers, attributes=leaf.attributes | clock)
