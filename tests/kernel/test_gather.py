"""`gather`, against NumPy's indexing."""

import sys

import numpy as np
import pytest

from chunkflow import kernel
from tests.kernel.kernels import (
    FAR,
    ROW_TYPES,
    each_kernel,
    integers,
    misfits,
    random_rows,
    read_only,
)


@each_kernel
@pytest.mark.parametrize("row_type", ROW_TYPES)
def test_rows_and_sequences_of_them(loops, row_type):
    random = np.random.default_rng(ROW_TYPES.index(row_type))
    for count in (0, 1, 31, 32, 33, 100):
        source = read_only(random_rows(random, random.integers(5, 60), row_type))
        for steps in (0, np.arange(1)[None], np.arange(5)[None]):
            rows = random.integers(0, len(source) - np.max(steps), count)
            expected = source[rows[:, None] + steps if np.ndim(steps) else rows]
            out = np.zeros_like(expected)
            loops.gather(source, source.strides[0], rows, out)
            assert out.tobytes() == expected.tobytes()


@each_kernel
@pytest.mark.parametrize("span", [1, 3, 10, 11])
def test_a_row_that_reaches_outside_the_source_is_refused(loops, span):
    source, out = np.ones((10, 2), np.int32), np.zeros((40, span, 2), np.int32)
    for row in [11 - span, *FAR]:
        for at in (0, 39):
            rows = np.zeros(40, np.int64)
            rows[at] = row
            with pytest.raises(ValueError, match="a row lies outside"):
                loops.gather(source, 8, rows, out)


SOURCE, ROWS = np.ones((4, 2), np.int32), integers(3, 0)
BAD = {
    "no source": (SOURCE[:0], 8, ROWS, np.zeros((2, 2), np.int32)),
    "no rows": (SOURCE, 8, ROWS[:0], np.zeros((2, 2), np.int32)),
    "no stride": (SOURCE, 0, ROWS, np.zeros((2, 2), np.int32)),
    "a negative stride": (SOURCE, -8, ROWS, np.zeros((2, 2), np.int32)),
    "a vast stride": (SOURCE, 2**63 - 1, ROWS, np.zeros((2, 2), np.int32)),
    "an output of uneven rows": (SOURCE, 8, ROWS, np.zeros(3, np.uint8)),
    "a read-only output": (SOURCE, 8, ROWS, read_only(np.zeros((2, 2), np.int32))),
    "an output with gaps": (SOURCE, 8, ROWS, np.zeros((4, 2), np.int32)[::2]),
    "a source by columns": (np.asfortranarray(SOURCE), 8, ROWS, np.zeros((2, 2), np.int32)),
}


@each_kernel
@pytest.mark.parametrize("name", BAD)
def test_arguments_that_do_not_fit_are_refused(loops, name):
    with pytest.raises((TypeError, ValueError)):
        loops.gather(*BAD[name])
    assert not BAD[name][-1].any()


@each_kernel
def test_rows_have_to_be_int64(loops):
    for rows in misfits(ROWS):
        with pytest.raises(TypeError, match="int64"):
            loops.gather(SOURCE, 8, rows, np.zeros((2, 2), np.int32))


def test_objects_are_counted_and_not_copied_as_bytes():
    item, out = object(), np.empty(2, object)
    source = np.array([None, item])
    before = sys.getrefcount(item)
    kernel.gather(source, integers(1, 1), out)
    assert sys.getrefcount(item) == before + 2


@pytest.mark.parametrize(("shape", "rows"), [((0, 3), []), ((3, 0), [2, 1])])
def test_there_may_be_nothing_to_copy(shape, rows):
    kernel.gather(np.empty(shape), integers(*rows), np.empty((len(rows), shape[1])))
