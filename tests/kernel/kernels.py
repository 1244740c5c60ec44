"""Running a test on the compiled kernel and on its twin."""

import numpy as np
import pytest

from chunkflow import kernel
from chunkflow.kernel import twin

LEAST, MOST = -(2**63), 2**63 - 1
FAR = [LEAST, -(2**62), -(2**32), -1, 2**31, 2**32, 2**61, 2**62, MOST]
"""Numbers that lie outside every array, some of which would come inside by an overflow."""

needs_compiled = pytest.mark.skipif(not kernel.is_compiled, reason="needs the compiled kernel")
compiled = kernel._compiled if kernel.is_compiled else None
each_kernel = pytest.mark.parametrize(
    "loops",
    [pytest.param(compiled, id="compiled", marks=needs_compiled), pytest.param(twin, id="twin")],
)
kernel.takes_chunks()  # it binds the libraries

# Each size that has a loop of its own, some between, and types that have no buffer format.
ROW_TYPES = ["u1", "i2", "3u1", "f4", "i8", "M8[s]", ">c16", "S7", "(2,5)f8", "70u4", "i1,f8"]


def integers(*values):
    return np.array(values, np.int64)


def random_rows(random, count, row_type):
    """An array with an allocation of its own, so that a sanitiser knows where it ends."""
    values = np.empty(count, row_type)
    values.reshape(-1).view(np.uint8)[:] = random.integers(0, 256, values.nbytes, np.uint8)
    return values


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def misfits(numbers):
    """The same numbers, in arrays that are not of native int64."""
    return [numbers.astype(dtype) for dtype in ("i4", "u8", "f8", ">i8")]
