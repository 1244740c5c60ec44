"""Changing the type of numbers, which may round a float and never changes a value otherwise."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert numbers, or raise ValueError if one would overflow or lose a fraction."""
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    if np.can_cast(values.dtype, dtype) or not values.size:
        return result
    if dtype.kind in "fc":
        if np.isfinite(result).all():
            return result
        wrong = np.isfinite(values) & ~np.isfinite(result)
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        # Python's numbers compare exactly, where NumPy's would round the limit.
        for extreme in (values.min().item(), values.max().item()):
            if not low <= extreme <= high:
                raise ValueError(f"{extreme} does not fit {dtype}")
        if values.dtype.kind != "f":
            return result
        wrong = result != values
    if wrong.any():
        raise ValueError(f"{values[wrong][0]} does not fit {dtype}")
    return result
