import mmap
import sys
import tracemalloc

import numpy as np
import pytest

from chunkflow.base.sizes import MiB
from chunkflow.memory.ledger import Ledger
from chunkflow.memory.pages import Arena
from chunkflow.memory.recycling import Heaps
from chunkflow.plans.working_set import ReadCosts, fit_reads


@pytest.mark.skipif(sys.platform != "linux", reason="other systems free the pages later")
def test_a_part_of_an_arena_is_freed_by_itself_and_its_neighbours_keep_their_values():
    arena, size = Arena(MiB), 5 * mmap.PAGESIZE + 77
    parts = [arena.take(size) for _ in range(3)]
    for part in range(3):
        parts[part][:] = 7
    mapping, start = parts[1].base.mapping, parts[1].base.start
    del parts[1]
    assert all((part == 7).all() for part in parts)
    assert np.count_nonzero(np.frombuffer(mapping, np.uint8)[start:][:size]) < 2 * mmap.PAGESIZE


@pytest.mark.parametrize("sizes", [[3, 5], [100_000] * 30, [0, 70_000, 1, 3 * MiB, 64]])
def test_parts_that_are_taken_together_do_not_overlap(sizes):
    parts = [np.asarray(part) for part in Arena(2 * MiB).take_many(sizes)]
    for number, part in enumerate(parts):
        part[:] = number
    assert list(map(len, parts)) == sizes
    assert all((part == number).all() for number, part in enumerate(parts))


@pytest.mark.parametrize(("reserved", "is_kept"), [(4 * MiB, True), (5 * MiB, False)])
def test_spare_memory_gives_way_to_a_reservation(reserved, is_kept):
    ledger = Ledger(10 * MiB)
    ledger.keep_spare("owner", "spare", 6 * MiB)
    with ledger.reserve(lambda room: fit_reads(ReadCosts(reserved, 0), 0, 1)):
        assert ledger.take_spare("owner") == ("spare" if is_kept else None)


def test_no_python_runs_as_a_part_is_freed_where_it_could_swallow_ctrl_c():
    part, calls = Arena(MiB).take(MiB // 2), []
    sys.setprofile(lambda frame, event, _: calls.append(event))
    del part
    sys.setprofile(None)
    assert "call" not in calls


def test_a_heap_is_used_again_only_once_nothing_refers_to_it():
    heaps, size = Heaps(4), 2**20
    first = heaps.empty(size)
    address, part = first.ctypes.data, memoryview(first[5:9])
    del first
    second = heaps.empty(size)
    assert second.ctypes.data != address
    del part
    assert heaps.empty(size - 1000).ctypes.data == address


def test_heaps_of_other_sizes_make_way_for_a_new_one():
    heaps = Heaps(100)
    tracemalloc.start()
    try:
        for power in range(20):
            assert len(heaps.empty(size := int(1e5 * 1.2**power))) == size
            assert tracemalloc.get_traced_memory()[0] < 1.1 * size
    finally:
        tracemalloc.stop()
