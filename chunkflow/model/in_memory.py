"""The user's own arrays and tensors, as arrays to be written."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from chunkflow.model.arrays import Array
from chunkflow.model.forms import Form, Values, form_of
from chunkflow.plans.regions import Region


@dataclass(eq=False, kw_only=True)
class MemoryArray(Array):
    """Values that are already in memory, or on a tensor's device."""

    content: Any
    as_values: Callable[[Any], Values] = np.asarray
    """Applied to each part that is read, so that a tensor leaves its device a little at a time."""

    @classmethod
    def of(cls, path: str, values: Values, form: Form | None = None) -> Self:
        """Take values of a fixed size as they are, or others as their `form` stores them."""
        form = form or form_of(values.dtype)
        content = values.view(form.dtype) if form.dtype.kind == "V" else values
        return cls(path=path, shape=values.shape, form=form, content=content)

    def read(self, region: Region, out: Values) -> int:
        out[...] = self.as_values(self.content[region] if region else self.content)
        return out.nbytes


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: object) -> Values:
    """Return an array of the same numbers. NumPy lacks the smallest floats, which are widened."""
    if isinstance(value, np.ma.MaskedArray):
        raise ValueError("it is a masked array, whose mask would be lost")
    dtype: Any = getattr(value, "dtype", None)
    if hasattr(dtype, "na_value") and dtype.kind in "biu" and value.isna().any():  # type: ignore[attr-defined]
        raise ValueError(f"it is {dtype} with missing values, for which NumPy has no type")
    if not is_tensor(value):
        return np.asarray(value)
    tensor: Any = value
    if tensor.is_floating_point() and str(tensor.dtype) not in _NUMPY_FLOATS:
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True))


_NUMPY_FLOATS = ("torch.float16", "torch.float32", "torch.float64")
