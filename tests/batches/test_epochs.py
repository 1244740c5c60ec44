"""Properties of the epoch plan, over rows, chunks, batches, ranks, workers and changes of these."""

from collections import Counter
from itertools import zip_longest

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chunkflow import ChunkflowError
from chunkflow.plans.chunking import Chunking
from chunkflow.plans.epoch import EpochPlan, Position, Stage
from chunkflow.plans.sequences import cover, sequence_starts
from chunkflow.plans.weighting import Weighting, Weights
from chunkflow.plans.windows import Lane

seeds = st.integers(0, 2**63)
ranges = st.builds(
    lambda start, count, step: range(start, start + count * step, step),
    st.integers(0, 50),
    st.integers(0, 200),
    st.sampled_from([1, 1, 1, 2, 7, 40]),
)
picked = st.lists(st.integers(0, 249), max_size=200).map(lambda rows: np.array(rows, np.int64))
chunkings = st.builds(Chunking.along_storage, ranges | picked, st.integers(1, 30))
sizes = (st.integers(1, most) for most in (5, 4, 40, 9))
layouts = st.builds(Stage, *sizes, st.booleans(), steps=st.just(0))


def batches_of(plan):
    batches, batch = [], []
    for window, cuts in plan.windows():
        assert 0 < len(window) <= plan.lane.window_chunks * plan.lane.chunks.most_rows
        for cut in cuts:
            assert cut.offset == len(batch)
            batch += window.rows()[cut.start : cut.stop].tolist()
            if cut.ends_batch:
                batches.append(batch)
                batch = []
    assert not batch
    return batches


def run(chunks, position):
    """Return the batches of each rank, whose workers take turns as in a DataLoader."""
    stage, ranks = position.stages[-1], []
    for rank in range(stage.ranks):
        plans = (EpochPlan(chunks, position).pass_of(rank, turn) for turn in range(stage.workers))
        turns = [batch for round in zip_longest(*map(batches_of, plans)) for batch in round]
        ranks.append([batch for batch in turns if batch])
        assert ranks[-1] == turns[: len(ranks[-1])]  # no worker ends before its turn
    return ranks


def rows_in(ranks):
    return [row for batches in ranks for batch in batches for row in batch]


def is_impossible(rows, layout):
    is_uneven = rows % layout.ranks and (rows < layout.ranks or layout.batch_rows == 1)
    return is_uneven and not layout.drop_last


@settings(max_examples=300)
@given(chunkings, layouts, st.none() | seeds)
def test_all_ranks_take_the_same_steps_and_every_row_comes_once(chunking, layout, seed):
    position, count, size = Position(seed, 0, (layout,)), chunking.row_count, layout.batch_rows
    if is_impossible(count, layout):
        with pytest.raises(ChunkflowError, match="drop_last"):
            run(chunking, position)
        return
    ranks = run(chunking, position)
    steps = (
        count // (layout.ranks * size) if layout.drop_last else -(-count // (layout.ranks * size))
    )
    assert {len(batches) for batches in ranks} == {steps}
    short = 0 if layout.drop_last else min(2, layout.ranks)
    for batches in ranks:
        assert all(len(batch) == size for batch in batches[: max(0, steps - short)])
        assert all(len(batch) <= size for batch in batches)
    assert Counter(rows_in(ranks)) <= Counter(chunking.rows)
    assert layout.drop_last or len(rows_in(ranks)) == count
    assert seed is not None or rows_in(ranks) == sorted(rows_in(ranks))


@settings(max_examples=150)
@given(chunkings, layouts, st.none() | seeds, st.data())
def test_a_position_goes_on_with_the_batches_of_an_unbroken_run(chunking, layout, seed, data):
    if is_impossible(chunking.row_count, layout):
        layout = layout._replace(drop_last=True)
    position = Position(seed, 3, (layout,))
    whole = run(chunking, position)
    steps = data.draw(st.integers(0, len(whole[0])))
    assert run(chunking, position.after(steps)) == [batches[steps:] for batches in whole]


@settings(max_examples=200)
@given(chunkings, st.lists(layouts, min_size=2, max_size=4), st.none() | seeds, st.data())
def test_the_remaining_rows_come_once_through_any_changes_of_layout(chunks, changes, seed, data):
    if seed is not None and chunks.row_count and data.draw(st.booleans()):
        weights = np.random.default_rng(seed).choice([0.1, 1, 50], chunks.row_count)
        chunks = Weighting(chunks, Weights.of(weights)).draws(seed, 0)
    left = Counter(row for rows in chunks.pieces(np.arange(len(chunks))) for row in rows)
    position = Position(seed)
    for layout in changes:
        if not is_impossible(left.total(), layout):
            position = position.going_on_with(layout)
            ranks = run(chunks, position)
            assert len({len(batches) for batches in ranks}) == 1
            assert Counter(rows_in(ranks)) <= left
            assert layout.drop_last or Counter(rows_in(ranks)) == left
            steps = data.draw(st.integers(0, len(ranks[0])))
            left -= Counter(rows_in(batches[:steps] for batches in ranks))
            position = position.after(steps)


@given(st.integers(1, 600), st.integers(1, 30), st.integers(2, 6), st.none() | seeds)
def test_a_rank_keeps_its_rows_and_shares_few_chunks(count, chunk_rows, ranks, seed):
    chunking = Chunking.along_storage(range(ranks + count), chunk_rows)
    # Not even another number of workers moves a row to another rank.
    first, later = (
        [set(rows_in([batches])) for batches in run(chunking, Position(seed, epoch, (layout,)))]
        for epoch, layout in enumerate(
            [Stage(ranks, 1, 16, 4, False), Stage(ranks, 3, 9, 7, False)]
        )
    )
    assert first == later
    assert sum(len({row // chunk_rows for row in rows}) for rows in first) < len(chunking) + ranks


def test_every_lane_spans_sorted_data():
    chunking = Chunking.along_storage(range(8000), 10)
    for batches in run(chunking, Position(0, 0, (Stage(4, 2, 250, 50, False),))):
        assert all(len({row // 400 for row in batch}) == 20 for batch in batches)


def test_drop_last_drops_other_rows_in_each_epoch():
    chunking, layout = Chunking.along_storage(range(1000), 10), Stage(3, 2, 32, 8, True)
    given_rows = [set(rows_in(run(chunking, Position(0, epoch, (layout,))))) for epoch in range(4)]
    assert {len(rows) for rows in given_rows} == {960}
    assert set.union(*given_rows) == set(range(1000))


def test_seeded_orders_never_change():
    """A saved state means what it did only as long as these hold."""
    chunking = Chunking.along_storage(range(14), 2)
    position = Position(7, 1, (Stage(1, 1, 4, 3, False),))
    assert run(chunking, position) == [[[11, 0, 1, 10], [6, 7, 12, 2], [13, 3, 9, 8], [5, 4]]]
    position = position.after(1).going_on_with(Stage(2, 2, 2, 2, False))
    assert run(chunking, position) == [[[8, 9], [12, 13], [2]], [[3, 7], [4, 5], [6]]]
    draws = Weighting(chunking, Weights.of(np.arange(14.0))).draws(7, 1)
    assert run(draws, Position(7, 1, (Stage(2, 1, 7, 2, False),))) == [
        [[13, 4, 12, 13, 9, 8, 8]],
        [[13, 3, 10, 6, 7, 10, 11]],
    ]


@given(st.integers(1, 400), st.integers(1, 40), seeds)
def test_a_window_draws_one_chunk_from_each_stretch(chunks, window_chunks, key):
    lane = Lane(Chunking.along_storage(range(chunks), 1), window_chunks, key)
    for window, _, _ in lane.windows(0, chunks):
        stretches = [piece.start // lane.window_count for piece in window.pieces]
        assert stretches == list(range(len(stretches)))
        assert len(stretches) >= chunks // lane.window_count


@pytest.mark.parametrize(("rows", "ranks"), [(10**15, 1), (10**11, 10**5)])
def test_a_huge_dataset_needs_no_array_over_its_chunks(rows, ranks):
    position = Position(0, 0, (Stage(ranks, 1, 32, 256, False),))
    plan = EpochPlan(Chunking.along_storage(range(rows), 10), position).pass_of(ranks - 1, 0)
    window, _ = next(plan.windows())
    assert 2550 <= len(window) <= 2560


@settings(max_examples=40)
@given(st.lists(st.sampled_from([0, 0.01, 1, 3, 200]), max_size=60), st.integers(1, 20), seeds)
def test_a_row_is_drawn_as_often_as_its_weight_says(weights, chunk_rows, seed):
    weights = np.array([*weights, 1])
    due, counts = weights / weights.sum() * len(weights), np.zeros(len(weights))
    weighting = Weighting(
        Chunking.along_storage(range(len(weights)), chunk_rows), Weights.of(weights)
    )
    for epoch in range(100):
        draws = weighting.draws(seed, epoch)
        pieces = draws.pieces(np.arange(len(draws)))
        assert max(map(len, pieces)) <= draws.most_rows <= 2 * chunk_rows
        assert sum(map(len, pieces)) == len(weights)
        counts += np.bincount(np.concatenate(pieces), minlength=len(weights))
    assert not counts[weights == 0].any()
    np.testing.assert_allclose(counts / 100, due, atol=0.25, rtol=0.03)


@given(ranges | picked, st.integers(1, 6), st.integers(1, 4), seeds)
def test_sequences_are_runs_without_a_gap_or_a_change(rows, length, step, seed):
    groups = np.cumsum(np.random.default_rng(seed).random(len(rows)) < 0.1)
    expected, first = [], 0
    for place in range(len(rows)):
        if place and (rows[place] != rows[place - 1] + 1 or groups[place] != groups[place - 1]):
            first = place
        if place - first + 1 >= length and (place - first + 1 - length) % step == 0:
            expected.append(rows[place] - length + 1)
    assert list(sequence_starts(rows, length, step, [groups])) == expected


@given(ranges | picked, st.integers(1, 9))
def test_a_cover_has_each_row_of_its_sequences_once(starts, length):
    rows, firsts = cover(starts, length)
    assert list(rows) == sorted({start + offset for start in starts for offset in range(length)})
    assert [rows[first] for first in firsts] == list(starts)
