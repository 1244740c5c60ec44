"""`scatter` from arrays, against a loop over rows."""

import sys

import numpy as np
import pytest

from chunkflow import kernel
from chunkflow.kernel.arguments import Target
from tests.kernel.kernels import (
    FAR,
    ROW_TYPES,
    each_kernel,
    integers,
    misfits,
    random_rows,
    read_only,
)


def random_call(random, row_type):
    """Arguments in which no two rows have the same place."""
    height, has_rows, has_places = random.integers(1, 70), *random.integers(0, 2, 2)
    pieces = tuple(random_rows(random, height, row_type) for _ in range(random.integers(1, 5)))
    room, blocks, runs, rows = height * len(pieces), [], [], []
    for number in range(random.integers(0, 4)):
        blocks.append(random_rows(random, length := random.integers(1, 100), row_type))
        for _ in range(random.integers(1, 4)):
            start, count = len(rows), random.integers(0, length + 1)
            origin = start - random.integers(0, length - count + 1)
            rows += list(origin + random.integers(0, length, count))
            runs.append((number, origin, start, len(rows)))
    places = random.permutation(len(rows) + 20)[: len(rows)] - 10
    shift, limit = random.choice([0, 0, -7, 5, -room]), random.choice([room, random.integers(room)])
    return (
        Target(pieces, int(shift), int(limit)),
        tuple(blocks),
        integers(*runs).reshape(-1, 4),
        integers(*rows) if has_rows else None,
        places if has_places else None,
    )


def row_by_row(target, blocks, runs, rows, places):
    """Return the bytes that the target should have, or None if the runs are not valid."""
    line = [row.tobytes() for piece in target.pieces for row in np.split(piece, len(piece))]
    for number, origin, start, stop in runs.tolist():
        block = blocks[number]
        if not 0 <= start <= stop or any(a is not None and stop > len(a) for a in (rows, places)):
            return None
        if rows is None and not 0 <= start - origin <= stop - origin <= len(block):
            return None
        for n in range(start, stop):
            row = (n if rows is None else int(rows[n])) - origin
            place = (n if places is None else int(places[n])) + target.shift
            if not 0 <= row < len(block):
                return None
            if 0 <= place < target.limit:
                line[place] = block[row : row + 1].tobytes()
    return b"".join(line)


def content(target):
    return b"".join(piece.tobytes() for piece in target.pieces)


@each_kernel
@pytest.mark.parametrize("row_type", ROW_TYPES)
def test_rows_go_to_their_places_and_nothing_else_changes(loops, row_type):
    random = np.random.default_rng(ROW_TYPES.index(row_type))
    for _ in range(30):
        target, blocks, *_ = call = random_call(random, row_type)
        expected = row_by_row(*call)
        assert loops.scatter(*call) == len(blocks)
        assert content(target) == expected


@each_kernel
def test_any_number_out_of_bounds_is_refused_or_its_row_left_out(loops):
    random, refusals = np.random.default_rng(0), 0
    for _ in range(600):
        target, _, runs, rows, places = call = random_call(random, "i2")
        choices = [a for a in (runs[:, 1:], rows, places) if a is not None and a.size]
        if not choices:
            continue
        numbers = choices[random.integers(len(choices))].flat
        at = random.integers(len(numbers))
        near = [] if numbers.base is places else [numbers[at] + step for step in (-99, -1, 1, 99)]
        numbers[at] = random.choice(FAR + near)
        if (expected := row_by_row(*call)) is None:
            refusals += 1
            with pytest.raises(ValueError, match="lies outside"):
                loops.scatter(*call)
        else:
            loops.scatter(*call)
            assert content(target) == expected
    assert 200 < refusals < 400


def plain_call(**changes):
    call = {
        "target": Target.of(np.zeros((4, 2), np.int16)),
        "blocks": (np.ones((4, 2), np.int16),),
        "runs": integers((0, 0, 0, 4)),
        "rows": np.arange(4),
        "places": np.arange(4),
    }
    return (call | changes).values()


BAD = {
    "a limit past the pieces": {"target": Target((np.zeros((4, 2), np.int16),), 0, 5)},
    "a negative limit": {"target": Target((np.zeros((4, 2), np.int16),), 0, -1)},
    "a vast shift": {"target": Target((np.zeros((4, 2), np.int16),), 2**63 - 1, 4)},
    "no pieces": {"target": Target((), 0, 0)},
    "pieces of no size": {"target": Target.of(np.zeros((4, 0), np.int16))},
    "unlike pieces": {"target": Target((np.zeros((3, 2), "i2"), np.zeros((1, 2), "i2")), 0, 4)},
    "a read-only piece": {"target": Target.of(read_only(np.zeros((4, 2), np.int16)))},
    "a piece with gaps": {"target": Target.of(np.zeros((8, 2), np.int16)[::2])},
    "a piece by columns": {"target": Target.of(np.zeros((4, 2), np.int16, "F"))},
    "a block with gaps": {"blocks": (np.ones((8, 2), np.int16)[::2],)},
    "a block by columns": {"blocks": (np.ones((4, 2), np.int16, "F"),)},
    "a block of wider rows": {"blocks": (np.ones((4, 2), np.int32),)},
    "a block of narrower rows": {"blocks": (np.ones((8, 2), np.int8),)},
    "a block of no rows": {"blocks": (np.ones((0, 2), np.int16),)},
    "no block for a run": {"blocks": ()},
    "no run for a block": {"runs": np.empty((0, 4), np.int64)},
    "runs of five numbers": {"runs": integers((0, 0, 0, 4, 0))},
    "too few rows": {"rows": np.arange(3)},
    "too few places": {"places": np.arange(3)},
    "no rows at all": {"rows": integers()},
}


@each_kernel
@pytest.mark.parametrize("name", BAD)
def test_arguments_that_do_not_fit_are_refused(loops, name):
    assert loops.scatter(*plain_call()) == 1
    with pytest.raises(ValueError, match=r"\w"):
        loops.scatter(*plain_call(**BAD[name]))


@each_kernel
def test_numbers_have_to_be_int64(loops):
    for name, numbers in zip(("runs", "rows", "places"), list(plain_call())[2:], strict=True):
        for misfit in misfits(numbers):
            with pytest.raises(TypeError, match="int64"):
                loops.scatter(*plain_call(**{name: misfit}))


@each_kernel
def test_no_array_is_held_after_a_call_or_a_refusal(loops):
    target, blocks, runs, rows, places = call = list(plain_call())
    arrays = [*target.pieces, *blocks, runs, rows, places]
    before = list(map(sys.getrefcount, arrays))
    loops.scatter(*call)
    for changed in ([*call[:4], places.astype("i4")], [*call[:4], places[:2].copy()]):
        with pytest.raises((TypeError, ValueError)):
            loops.scatter(*changed)
    del changed
    assert list(map(sys.getrefcount, arrays)) == before


def test_objects_are_counted_and_not_copied_as_bytes():
    item, out = object(), np.empty(2, object)
    block = np.array([None, item])
    before = sys.getrefcount(item)
    kernel.scatter(Target.of(out), (block,), integers((0, 0, 0, 2)), None, integers(1, 0))
    assert sys.getrefcount(item) == before + 1
    assert out.tolist() == [item, None]


def test_rows_of_no_size_need_no_copy():
    target, block = Target.of(np.empty((3, 0))), np.empty((3, 0))
    assert kernel.scatter(target, (block,), integers((0, 0, 0, 3)), None, None) == 1
