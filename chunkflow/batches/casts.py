"""The `dtypes` of a loader."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from chunkflow.base.casting import cast
from chunkflow.base.errors import ChunkflowError, UsageError
from chunkflow.base.patterns import unknown_name
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Ragged, Sparse, is_sparse_matrix
from chunkflow.reading.table import Batch, Table

Casts = dict[str, np.dtype[Any]]
Dtypes = DTypeLike | Mapping[str, DTypeLike] | None

_NUMBERS = "biufc"


def resolve_casts(dtypes: Dtypes, table: Table, padded: Collection[str] = ()) -> Casts:
    """Return the columns that change type. A single type stands for every column of numbers."""
    stored = {
        name: (form.element if name in padded and isinstance(form, Ragged) else form).shown_dtype
        for name, form in ((name, array.form) for name, array in table.arrays.items())
    }
    if dtypes is None:
        return {}
    numeric = [name for name, dtype in stored.items() if dtype.kind in _NUMBERS]
    wishes: Mapping[Any, Any] = (
        dtypes if isinstance(dtypes, Mapping) else dict.fromkeys(numeric, dtypes)
    )
    casts = {}
    for name, wanted in wishes.items():
        if name not in stored:
            raise unknown_name(name, stored, "column")
        try:
            dtype = stored[name] if wanted is None else np.dtype(wanted)
        except (TypeError, ValueError, SyntaxError):
            raise UsageError(
                f"dtypes gives {wanted!r} for {name!r}. Give a NumPy type, such as 'float32'."
            ) from None
        if dtype == stored[name]:
            continue
        kinds = stored[name].kind + dtype.kind
        if not set(kinds) <= set(_NUMBERS) or (kinds[0] == "c" and kinds != "cc"):
            raise UsageError(
                f"dtypes cannot make {dtype} of {name!r}, which is {stored[name]}. Use a transform."
            )
        casts[name] = dtype
    return casts


def casts_nbytes(casts: Casts, table: Table) -> int:
    """Return what the new types take for one stored row."""
    return sum(_row_items(table.columns[n].array) * dtype.itemsize for n, dtype in casts.items())


def _row_items(array: Array) -> int:
    if isinstance(array.form, Sparse):
        return array.sizes.row_nbytes // array.form.entry_nbytes
    return math.prod(array.shape[1:])


def apply_casts(batch: dict[str, Any], casts: Casts, describe_rows: Callable[[], str]) -> Batch:
    for name, dtype in casts.items():
        with naming_the_cast(name, describe_rows):
            if is_sparse_matrix(matrix := batch[name]):
                matrix.sum_duplicates()  # whose sum might not fit
                matrix.data = cast(matrix.data, dtype)
            else:
                batch[name] = cast(batch[name], dtype)
    return batch


@contextmanager
def naming_the_cast(name: str, describe_rows: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ChunkflowError(
            f"Cannot cast column {name!r} in {describe_rows()}: {error}. "
            "Choose a wider type, or round the values in a transform."
        ) from None
