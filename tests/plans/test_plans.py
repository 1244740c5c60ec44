"""Properties of the pure plans, against brute force."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from chunkflow.base.sizes import MiB
from chunkflow.plans.chunking import ColumnGrain, choose_chunk_rows
from chunkflow.plans.copying import plan_copy
from chunkflow.plans.layout import Footprint, choose_layouts
from chunkflow.plans.moves import Line
from chunkflow.plans.partitions import PartitionPlan
from chunkflow.plans.permutation import permutation, permute, random_keys
from chunkflow.plans.regions import cells, overlaps, within
from chunkflow.plans.working_set import ReadCosts, WorkingSet, default_window, widen

seeds = st.integers(0, 2**63)
ranges = st.builds(lambda a, n: range(a, a + n), st.integers(0, 50), st.integers(0, 200))
picked = st.lists(st.integers(0, 249), max_size=200).map(lambda rows: np.array(rows, np.int64))
selections = ranges | picked


@given(st.integers(0, 3000), seeds)
def test_both_kinds_of_order_hold_each_item_once(count, key):
    assert sorted(permutation(count, key)) == list(range(count))
    assert sorted(permute(np.arange(count), count, random_keys(key, 1))) == list(range(count))


def test_an_item_is_equally_likely_in_each_place():
    for count in (2, 3, 7):
        first = permute(np.zeros(21_000, np.int64), count, random_keys(1, 21_000))
        np.testing.assert_allclose(np.bincount(first), 21_000 / count, rtol=0.06)


@given(st.lists(selections, max_size=4), st.integers(1, 40))
def test_moves_rebuild_the_rows(pieces, block_rows):
    expected = [row for piece in pieces for row in piece]
    out = np.full(len(expected), -1)
    line = Line.of(pieces)
    moves = line.moves(block_rows)
    assert moves.blocks == sorted({row // block_rows for row in expected})
    for block, origin, start, stop in moves.runs:
        values, positions = np.arange(block_rows) + block * block_rows, np.arange(start, stop)
        assert 0 < len(positions) <= block_rows
        rows = positions if moves.rows is None else moves.rows[positions]
        out[positions if line.places is None else line.places[positions]] = values[rows - origin]
    assert out.tolist() == expected


@given(st.integers(1, 500), st.integers(1, 500), st.none() | seeds, st.booleans())
def test_partitions_lose_no_row_at_their_seams(length, number, seed, by_count):
    number = min(number, length)
    plan = (
        PartitionPlan(length, number, None, seed)
        if by_count
        else PartitionPlan.of_rows(length, number, seed)
    )
    parts = [plan.part(position) for position in range(plan.count)]
    assert sorted(row for part in parts for row in part) == list(range(length))
    assert min(map(len, parts)) >= 1
    assert max(map(len, parts)) == plan.most_rows


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 5), st.integers(1, 9)), max_size=3))
def test_overlaps_tile_a_region(axes):
    shape, cell, box = (tuple(axis[part] for axis in axes) for part in range(3))
    seen = np.zeros(shape, int)
    for region in cells(shape, box):
        for index, in_cell, in_region in overlaps(region, cell):
            corner = tuple(slice(i * n, None) for i, n in zip(index, cell, strict=True))
            assert within(corner, in_cell) == within(region, in_region)
            seen[within(region, in_region)] += 1
    assert (seen == 1).all()


@st.composite
def families(draw):
    length = draw(st.integers(0, 10**8))
    family = {}
    for number in range(draw(st.integers(1, 5))):
        shape = (length, *draw(st.lists(st.integers(0, 3000), max_size=3)))
        grain = tuple(draw(st.integers(1, 700)) for _ in shape)
        family[str(number)] = Footprint(shape, draw(st.sampled_from([1, 4, 8])), grain)
    return family


@given(families())
def test_layouts_are_whole_rows_in_small_chunks_in_bounded_shards(family):
    for path, (chunk, shard) in choose_layouts(family, {}, {}).items():
        array = family[path]
        assert all(c >= 1 and s % c == 0 for c, s in zip(chunk, shard, strict=True))
        if math.prod(array.shape):
            assert math.prod(chunk) * array.item_nbytes <= MiB
            assert math.prod(shard) * array.item_nbytes <= 64 * MiB
            assert chunk[1:] == array.shape[1:] or array.row_nbytes > MiB


def test_columns_of_one_length_are_cut_together_and_with_the_source():
    wide = Footprint((40_000, 1000), 8, (625, 16))
    family = {"a": wide, "d": wide, "e": wide, "label": Footprint((40_000,), 8, (625,))}
    layouts = choose_layouts(family, {}, {})
    assert layouts["a"] == layouts["e"] == ((40, 1000), (5000, 1000))
    assert layouts["label"].chunks == (2040,)
    assert plan_copy(wide, layouts["a"], 256 * MiB).decodes == 1
    grains = [ColumnGrain(family[path].row_nbytes, layouts[path].chunks[0]) for path in family]
    assert choose_chunk_rows(40_000, grains) == 40


@given(
    *[st.integers(1, 50 * MiB)] * 3,
    st.integers(1, 10**6),
    st.integers(0, 4000 * MiB),
    st.integers(1, 64),
)
def test_a_loader_fits_its_budget_and_leaves_half_where_it_can(
    thread, chunk, batch, chunks, extra, cores
):
    least = WorkingSet(ReadCosts(0, thread), chunk, batch)
    budget = least.nbytes + extra
    window = default_window(least, chunks, budget, mixes=True)
    assert 1 <= window <= min(256, chunks)
    chosen = WorkingSet(least.reads, chunk, batch, window)
    widened = widen(chosen, -(-chunks // window), budget // 2, cores, group_batches=True)
    assert widened.nbytes <= max(budget // 2, chosen.nbytes) <= budget
    assert (widened.window_chunks, widened.threads <= cores) == (window, True)
