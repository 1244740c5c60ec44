"""Finding the arrays in what a transform returns, and giving them types that frameworks have."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from chunkflow.base.errors import UsageError


def map_leaves(
    function: Callable[[Any], Any], nest: Any, *, list_type: Callable[[Any], Any] = list
) -> Any:
    """Rebuild nested dicts, lists and tuples, with the function applied to all else."""

    def rebuild(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: rebuild(value) for key, value in item.items()}
        if isinstance(item, list):
            return list_type(map(rebuild, item))
        if isinstance(item, tuple):
            return getattr(item, "_make", tuple)(map(rebuild, item))
        return function(item)

    return rebuild(nest)


def as_numbers(values: Any, framework: str) -> Any:
    """Give the types that only NumPy has as those that every framework does."""
    if not isinstance(values, np.ndarray):
        return values
    if values.dtype.char in "gG":
        raise UsageError(f"{framework} has no long doubles. Give the column a type with dtypes=.")
    if values.dtype.type is np.void:
        return np.ascontiguousarray(values)[..., None].view(np.uint8)
    return values.astype(np.int64) if values.dtype.kind in "mM" else values
