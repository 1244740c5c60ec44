"""`shuffle` gives the order of the first release, with either kernel."""

import numpy as np
import pytest

from chunkflow import kernel
from tests.kernel.kernels import compiled, misfits, needs_compiled, read_only

# Around each power of two, the number of bits in a key and of buckets changes.
COUNTS = [*range(40), *(2**power + step for power in range(6, 18) for step in (-1, 0, 1)), 300_007]


@pytest.fixture(params=[pytest.param(True, marks=needs_compiled), False], ids=["compiled", "twin"])
def shuffle(request, monkeypatch):
    monkeypatch.setattr(kernel, "is_compiled", request.param)
    return kernel.shuffle


def test_numbers_are_sorted_by_the_high_bits_of_their_draws(shuffle):
    for count, key in zip(COUNTS, np.random.PCG64(0).random_raw(len(COUNTS)).tolist(), strict=True):
        draws = np.random.PCG64(key).random_raw(count) >> np.uint64(count.bit_length())
        expected = np.argsort(draws, kind="stable")
        order, places = shuffle(count, key), shuffle(count, key, inverts=True)
        assert order.dtype == places.dtype == np.int64
        assert np.array_equal(order, expected)
        assert np.array_equal(places[expected], np.arange(count))


def test_orders_that_the_first_release_gave(shuffle):
    assert shuffle(10, 0).tolist() == [3, 2, 1, 8, 6, 0, 7, 4, 5, 9]
    some = shuffle(1_000_003, 2**64 - 1)[::200_000]
    assert some.tolist() == [
        253258,
        932969,
        768894,
        854926,
        462575,
        530485,
    ]


def capsules(*generators):
    return [generator.capsule for generator in generators]


@needs_compiled
def test_generators_that_differ_cannot_make_it_write_outside_its_output():
    refusals = 0
    for key, count in enumerate(COUNTS[:-9] * 2):
        generators, padded = map(np.random.PCG64, (key, key + 1)), np.full(count + 2, -1)
        try:
            compiled.shuffle(*capsules(*(kept := list(generators))), padded[1:-1], key % 2)
        except ValueError:
            refusals += 1
        assert padded[0] == padded[-1] == -1, kept
    assert refusals


@needs_compiled
def test_it_takes_only_generators_and_a_writable_array_of_int64():
    generators, out = [np.random.PCG64(0), np.random.PCG64(0)], np.zeros(8, np.int64)
    unaligned = np.zeros(65, np.uint8)[1:].view(np.int64)
    for misfit in [*misfits(out), unaligned, read_only(out), out[::2], None]:
        with pytest.raises((TypeError, ValueError)):
            compiled.shuffle(*capsules(*generators), misfit, False)
    with pytest.raises(ValueError, match="PyCapsule"):
        compiled.shuffle(*generators, out, False)
