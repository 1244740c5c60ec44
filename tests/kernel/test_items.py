"""`find_items` and `join_items`, against the lists of bytes that numcodecs encodes."""

import struct

import numpy as np
import pytest
from numcodecs import VLenBytes

from tests.kernel.kernels import FAR, each_kernel, integers, misfits, read_only

ITEMS = [b"first", b"", b"\0" * 9, b"last"]


def heap_of(items):
    return np.frombuffer(VLenBytes().encode(np.array(items, object)), np.uint8).copy()


def found(loops, heap, count):
    spans = np.full((count, 3), -1)
    loops.find_items(heap, spans)
    return spans


def joined(loops, heaps, spans, nbytes):
    out = np.zeros(nbytes, np.uint8)
    loops.join_items(heaps, spans, out)
    return out.tobytes()


@each_kernel
def test_items_are_found_and_joined_in_any_order(loops):
    random, sizes = np.random.default_rng(0), [0, 0, 1, 7, 255, 256, 70_000]
    for _ in range(40):
        counts = random.integers(0, 12, random.integers(1, 4))
        lists = [[random.bytes(size) for size in random.choice(sizes, n)] for n in counts]
        heaps = tuple(map(heap_of, lists))
        spans = np.concatenate([found(loops, *pair) for pair in zip(heaps, counts, strict=True)])
        assert not spans[:, 0].any()
        spans[:, 0] = np.repeat(range(len(heaps)), counts)
        items = [item for own in lists for item in own]
        picks = random.integers(0, max(1, len(items)), random.integers(0, 2 * len(items) + 1))
        expected = b"".join(items[pick] for pick in picks)
        for kind in (np.asarray, bytes, memoryview):
            assert joined(loops, tuple(map(kind, heaps)), spans[picks], len(expected)) == expected


@each_kernel
def test_a_list_that_is_cut_short_or_miscounted_is_refused(loops):
    heap = heap_of(ITEMS)
    cases = [(heap[:length].copy(), 4) for length in range(len(heap))]
    for case in [*cases, (heap, 0), (heap, 3), (heap, 5)]:
        with pytest.raises(ValueError, match="items"):
            found(loops, *case)


@each_kernel
def test_a_length_that_reaches_outside_the_list_is_refused(loops):
    for _, start, _ in found(loops, heap_of(ITEMS), 4):
        for length in (len(heap := heap_of(ITEMS)) - start + 1, 2**31 - 1, 2**31, 2**32 - 1):
            struct.pack_into("<I", heap, start - 4, length)
            with pytest.raises(ValueError, match="it ends within its items"):
                found(loops, heap, 4)


@each_kernel
def test_a_span_outside_its_heap_is_refused(loops):
    heaps, spans = (np.ones(10, np.uint8), np.ones(4, np.uint8)), integers((0, 0, 10), (1, 2, 2))
    assert joined(loops, heaps, spans, 12) == b"\1" * 12
    for field, beyond in enumerate([2, 3, 3]):
        for number in (beyond, *FAR):
            (changed := spans.copy())[1, field] = number
            with pytest.raises(ValueError, match="an item lies outside its heap"):
                joined(loops, heaps, changed, 12)
    with pytest.raises(ValueError, match="an item lies outside its heap"):
        joined(loops, (), spans, 12)


@each_kernel
@pytest.mark.parametrize("nbytes", [0, 17, 19])
def test_the_items_have_to_fill_the_output(loops, nbytes):
    heap = heap_of(ITEMS)
    with pytest.raises(ValueError, match="the items have another size"):
        joined(loops, (heap,), found(loops, heap, 4), nbytes)


@each_kernel
def test_arrays_of_other_types_and_read_only_outputs_are_refused(loops):
    heap = heap_of(ITEMS)
    for spans in misfits(sound := found(loops, heap, 4)):
        with pytest.raises(TypeError, match="int64"):
            loops.find_items(heap, spans)
        with pytest.raises(TypeError, match="int64"):
            joined(loops, (heap,), spans, 18)
    with pytest.raises(ValueError, match="read-only"):
        loops.find_items(heap, read_only(sound))
    with pytest.raises((TypeError, ValueError), match=r"read-(only|write)"):
        loops.join_items((heap,), sound, read_only(np.zeros(18, np.uint8)))
