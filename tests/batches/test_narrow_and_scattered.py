"""Windows for sequences of tokens, and for a pass in order over rows that are not."""

import json
import zlib
from itertools import islice

import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowError, MemoryBudget
from chunkflow.batches.schedule import Delivery
from chunkflow.plans.permutation import permutation
from tests.helpers import assert_same, joined, smallest_budget, write_hdf5

TOKENS = (np.arange(2**20) % 50_021).astype("u2")


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """64 chunks, of which a window of the budget could hold one with the numbers of its rows."""
    source = write_hdf5(tmp_path_factory.mktemp("tokens") / "in.h5", {"x": TOKENS})
    store = chunkflow.convert(source, source.with_suffix(".zarr"), chunks=2**14).target
    return lambda budget="4MiB": chunkflow.open_dataset(store, memory_budget=budget)


def loader_of(sequences, size=64, **options):
    return sequences.batches(size, True, row_index="n", **options)


def starts(batches):
    return [batch["n"].tolist() for batch in batches]


def digest(batches):
    return zlib.crc32(json.dumps(starts(batches)).encode())


SEQUENCES = {
    "overlapping": lambda ds: (ds.sequences(64), {}),
    "end to end": lambda ds: (ds.sequences(64, 64), {}),
    "in groups": lambda ds: (ds.sequences(64, 3, group=np.arange(len(ds)) // 1000), {}),
    "of a split": lambda ds: (ds.split([0.9, 0.1], by="chunk")[0].sequences(64, 32), {}),
    "weighted": lambda ds: (ds.sequences(64, 16), {"weights": np.arange(2**16 - 3) % 5}),
}


@pytest.mark.parametrize("way", SEQUENCES)
def test_a_batch_of_token_sequences_comes_from_all_over_the_data(tokens, way):
    sequences, options = SEQUENCES[way](tokens())
    for batch in islice(loader_of(sequences, **options), 20):
        assert len(set(batch["n"] // 2**14)) >= 16
        assert_same(batch["x"], TOKENS[batch["n"][:, None] + np.arange(64)])


@pytest.mark.parametrize("step", [16, 100])
def test_each_sequence_comes_once_through_a_change_of_budget_and_ranks(tokens, step):
    first = loader_of(tokens().sequences(64, step), 500)
    batches, state = list(islice(first, 9)), json.loads(json.dumps(first.state_dict()))
    assert state["chunkflow"] == 2
    for rank in range(3):
        loader = loader_of(tokens("1GiB").sequences(64, step), 700, rank=rank, world_size=3)
        loader.load_state_dict(state)
        batches += loader
    epoch = joined(batches)
    assert sorted(epoch["n"]) == list(range(0, len(TOKENS) - 63, step))
    assert_same(epoch["x"], TOKENS[epoch["n"][:, None] + np.arange(64)])


@pytest.mark.parametrize("steps", [0, 5])
def test_mixed_sequences_resume_exactly(tokens, steps):
    unbroken, first, second = (loader_of(tokens().sequences(64, 64), 500) for _ in range(3))
    begun = starts(islice(first, steps))
    second.load_state_dict(first.state_dict())
    assert begun + starts(second) + starts(second) == starts(unbroken) + starts(unbroken)


STATES_OF_THE_FIRST_RELEASE = [
    (
        {
            "chunkflow": 1,
            "rows": 16384,
            "data": "c3273d071418d79481e5e93d42f743f1",
            "seed": 0,
            "epoch": 0,
            "stages": [],
            "next_worker": 0,
        },
        3615291989,
        1861359755,
    ),
    (
        {
            "chunkflow": 1,
            "rows": 16384,
            "data": "c3273d071418d79481e5e93d42f743f1",
            "seed": 0,
            "epoch": 0,
            "stages": [
                {
                    "ranks": 1,
                    "workers": 1,
                    "batch_rows": 500,
                    "window_chunks": 1,
                    "drop_last": False,
                    "steps": 5,
                }
            ],
            "next_worker": 0,
        },
        2672246039,
        1861359755,
    ),
]


@pytest.mark.parametrize(("state", "rest", "following"), STATES_OF_THE_FIRST_RELEASE)
def test_a_state_of_the_first_release_goes_on_in_its_own_order(tokens, state, rest, following):
    loader = loader_of(tokens().sequences(64, 64), 500)
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert (digest(loader), digest(loader)) == (rest, following)


def test_a_given_or_a_long_window_keeps_the_order_of_the_first_release(tokens):
    given = loader_of(tokens().sequences(64, 64), 500, shuffle_window=2)
    assert digest(given) == 2312208474
    assert digest(loader_of(tokens("1GiB").sequences(64, 64), 500)) == 3503812131


@pytest.mark.parametrize("piece_rows", [None, 1, 2**15, "8"])
def test_a_state_with_impossible_pieces_is_refused(tokens, piece_rows):
    next(iter(loader := loader_of(tokens().sequences(64))))
    with pytest.raises(ChunkflowError, match="damaged"):
        loader.load_state_dict(loader.state_dict() | {"piece_rows": piece_rows})


def test_the_smallest_budget_for_token_sequences_works(tokens):
    with pytest.raises(ChunkflowError, match="too small") as error:
        loader_of(tokens(1).sequences(64))
    assert len(next(iter(loader_of(tokens(smallest_budget(error)).sequences(64))))["x"]) == 64


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """32 MiB that do not compress, and an order of their rows."""
    values = np.random.default_rng(0).integers(0, 256, (2**15, 1024), np.uint8)
    source = write_hdf5(tmp_path_factory.mktemp("noise") / "in.h5", {"x": values})
    store = chunkflow.convert(source, source.with_suffix(".zarr"), chunks=64).target
    return store, values, permutation(len(values), 0)


def test_rows_out_of_order_are_read_once_for_each_window_that_the_budget_allows(noise):
    store, values, order = noise
    ds = chunkflow.open_dataset(store, memory_budget=(budget := MemoryBudget("16MiB")))
    forecast = (loader := ds.subset(order).batches(100)).explain()
    assert_same(joined(loader)["x"], values[order])
    first = ds.stats.bytes_read
    assert first < 5 * ds.nbytes  # 6 windows, less what the cache keeps
    assert {budget.reserved_bytes for _ in loader} == {budget.nbytes - forecast.cache_bytes}
    assert forecast.cache_bytes >= budget.nbytes // 2
    assert forecast.bytes_read == pytest.approx(ds.stats.bytes_read - first, rel=0.05)
    assert f"{forecast.bytes_read / ds.nbytes:.0f} times the chunks" in repr(forecast)


@pytest.mark.parametrize("remedy", ["sort them", "shuffle=True", "raise the budget"])
def test_the_remedies_for_rows_out_of_order_work(noise, remedy):
    store, _, order = noise
    tight = chunkflow.open_dataset(store, memory_budget="16MiB").subset(order)
    assert remedy in repr(tight.batches(100).explain())
    ds = chunkflow.open_dataset(store, memory_budget="96MiB" if "raise" in remedy else "16MiB")
    part = ds.subset(np.sort(order) if "sort" in remedy else order)
    loader = part.batches(100, shuffle="shuffle" in remedy)
    assert "times" not in repr(loader.explain())
    assert sum(len(batch["x"]) for batch in loader) == len(ds)
    assert ds.stats.bytes_read < 1.5 * ds.nbytes


def test_rows_out_of_order_keep_it_beside_another_pass_and_after_a_resume(noise):
    store, _, order = noise
    ds = chunkflow.open_dataset(store, memory_budget="16MiB")
    next(other := iter(ds.batches(100, shuffle=True)))
    first, second = (ds.subset(order[:20_000]).batches(100, row_index="n") for _ in range(2))
    begun = list(islice(first, 7))
    other.close()
    second.load_state_dict(first.state_dict())
    assert_same(joined([*begun, *second])["n"], order[:20_000])


def test_workers_that_take_turns_each_fill_their_window(noise):
    store, _, order = noise
    ds = chunkflow.open_dataset(store, memory_budget="8MiB")
    loader = ds.subset(order).batches(128, row_index="n", cache=False)
    source = loader._source
    position = source.laid_out(source.progress.upcoming, ranks=1, workers=4)
    batches = source.batches_from(position, rank=0, turn=1, delivery=Delivery())
    assert starts(batches) == order.reshape(-1, 128)[1::4].tolist()
    assert ds.stats.bytes_read < 5.5 * ds.nbytes  # a quarter of the rows, in windows of 2 MiB
