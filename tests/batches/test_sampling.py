"""Weights, balance, splits by group and sequences."""

import pickle
from itertools import islice

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import assert_rows, assert_same, flat, ids, joined, smallest_budget, write_hdf5

LABELS = np.repeat([0, 1, 2], [1800, 180, 20])


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """2,000 rows in chunks of 20, sorted by a label of which the last is rare."""
    folder = tmp_path_factory.mktemp("labelled")
    names = np.array(["cat", "dog", "eel"], h5py.string_dtype())[LABELS]
    arrays = {"id": np.arange(2000), "label": LABELS, "name": names, "hot": np.eye(3)[LABELS]}
    arrays["user"] = np.random.default_rng(0).zipf(1.5, 2000) % 97
    source = write_hdf5(folder / "in.h5", arrays)
    return chunkflow.convert(source, folder / "out.zarr", chunks=20).target


@pytest.mark.parametrize("balance", ["label", "name", "hot", LABELS])
def test_balance_gives_each_label_a_third_in_every_batch_of_sorted_data(labelled, balance):
    loader = chunkflow.open_dataset(labelled).batches(500, True, shuffle_window=34, balance=balance)
    batches = list(loader)
    epoch = joined(batches)
    assert_same(epoch["label"], LABELS[epoch["id"]])
    assert (len(epoch["id"]), len(loader)) == (2000, 4)
    np.testing.assert_allclose(np.bincount(epoch["label"]), 2000 / 3, atol=12)
    for batch in batches:
        np.testing.assert_allclose(np.bincount(batch["label"]), 500 / 3, rtol=0.3)
    assert set(joined(loader)["id"]) != set(epoch["id"])


def test_weights_follow_the_rows_of_a_subset_and_count_within_a_label(labelled):
    part = chunkflow.open_dataset(labelled).subset([1999, 5, 1850, 7, 6, 1851])
    assert sorted(flat(ids(part.batches(4, True, weights=[3, 0, 1, 2, 0, 0])))) == [
        *[7] * 2,
        1850,
        *[1999] * 3,
    ]
    both = part.batches(4, True, weights=[1, 0, 5, 9, 0, 5], balance="label")
    assert sorted(flat(ids(both))) == [7, 7, 1850, 1851, 1999, 1999]


def test_equal_weights_give_every_row_once(ds):
    assert sorted(flat(ids(ds.batches(64, True, weights=np.full(1003, 0.3))))) == list(range(1003))


def test_weighted_ranks_read_whole_chunks_once_and_none_of_no_weight(labelled):
    weights, decodes, rows = np.random.default_rng(0).random(2000) * (LABELS == 0), 0, []
    for rank in (0, 1):
        ds = chunkflow.open_dataset(labelled, columns="id")
        options = {"shuffle_window": 4, "cache": False, "rank": rank, "world_size": 2}
        loader = ds.batches(64, True, weights=weights, **options)
        rows.append([set(np.array(flat(ids(loader))) // 20) for _ in range(2)])
        decodes += ds.stats.decodes
    assert decodes <= 2 * 91
    assert all(len(first ^ second) <= 2 for first, second in rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "id", "shuffle": False}, "shuffle=True"),
        ({"weights": [1, 2]}, "a value for each row"),
        ({"weights": "x"}, "one number for each row"),
        ({"weights": np.zeros(1003)}, "All weights are 0"),
        ({"weights": np.arange(1003) - 1}, "Row 0 has the weight -1"),
        ({"weights": np.full(1003, np.nan)}, "finite"),
        ({"balance": "lable"}, "No column matches"),
        ({"balance": True}, "a column's name"),
        ({"balance": [None, 1] * 501 + [1]}, "cannot be compared"),
    ],
)
def test_wrong_weights_are_refused(ds, options, message):
    with pytest.raises(ChunkflowError, match=message):
        ds.batches(4, **{"shuffle": True, **options})


@pytest.mark.parametrize("seed", range(3))
def test_no_group_is_in_two_splits(labelled, seed):
    ds = chunkflow.open_dataset(labelled).subset(slice(None, None, -1))
    parts = [p.take(slice(None)) for p in ds.split([0.7, 0, 0.2, 0.1], seed=seed, group="user")]
    users = flat(set(part["user"]) for part in parts)
    assert len(users) == len(set(users))
    assert sorted(flat(ids(parts))) == list(range(2000))
    assert [rows == sorted(rows, reverse=True) != [] for rows in ids(parts)] == [1, 0, 1, 1]


def test_splits_by_group_have_their_share_of_rows_and_at_least_one_group(ds, labelled):
    parts = ds.split([0.8, 0.1, 0.1], group=np.arange(1003) % 200)
    np.testing.assert_allclose(list(map(len, parts)), [802, 100, 100], atol=6)
    few = chunkflow.open_dataset(labelled)
    for seed in range(6):
        assert sorted(map(len, few.split([0.98, 0.01, 0.01], seed=seed, group="name"))) == [
            20,
            180,
            1800,
        ]
    with pytest.raises(ChunkflowError, match="too few groups"):
        few.split([0.25] * 4, group="name")
    with pytest.raises(ChunkflowError, match="groups or chunks"):
        few.split([0.5, 0.5], by="chunk", group="name")


@settings(max_examples=50)
@given(
    length=st.integers(1, 40),
    step=st.integers(1, 45),
    window=st.none() | st.integers(1, 30),
    world_size=st.integers(1, 3),
    pick=st.sampled_from([slice(None), slice(3, 17), slice(None, None, -2)]),
    use_store=st.booleans(),
)
def test_each_sequence_comes_once(
    store, hdf5, data, length, step, window, world_size, pick, use_store
):
    ds = chunkflow.open_dataset(store if use_store else hdf5)
    sequences = ds.subset(slice(5, None)).sequences(length, step).subset(pick)
    starts = list(range(5, 1004 - length, step)[pick])
    options = {"shuffle_window": window, "row_index": "n", "world_size": world_size}
    loaders = [sequences.batches(37, bool(window), rank=r, **options) for r in range(world_size)]
    epoch = joined(flat(loaders))
    assert epoch["n"].tolist() == starts or (window and sorted(epoch["n"]) == sorted(starts))
    assert_rows(epoch, data, epoch["n"][:, None] + np.arange(length))


@pytest.mark.parametrize("step", [1, 7, 30])
def test_sequences_are_a_dataset_like_any_other(ds, data, step):
    sequences = pickle.loads(pickle.dumps(ds.sequences(24, step)))
    rows = np.arange(0, 980, step)[:, None] + np.arange(24)
    assert len(sequences) == len(rows)
    assert "sequences of 24 rows" in repr(sequences)
    assert sequences.nbytes == sum(values[rows].nbytes for values in data.values())
    assert_rows(sequences.take([9, -1, 9, 0]), data, rows[[9, -1, 9, 0]])
    assert_rows(sequences.take([]), data, rows[:0])
    assert_rows(joined(part.load() for part in sequences.partitions(nbytes="200kB")), data, rows)
    assert_same(sequences["x"][3:, 5:9, 1].compute(), data["x"][rows][3:, 5:9, 1])
    assert_same(sequences.partitions(3)[0]["id"].compute(), rows[: len(rows) // 3])
    assert sequences.to_xarray()["x"].dims[:2] == ("sequence", "row")
    assert sum(map(len, sequences.split([0.5, 0.5], by="chunk"))) == len(rows)


def test_overlapping_sequences_are_held_once(tmp_path):
    np.save(tmp_path / "in.npy", values := np.arange(100_000.0))

    def loader(budget):
        ds = chunkflow.open_dataset(tmp_path / "in.npy", memory_budget=budget)
        return ds.sequences(500).batches(64, True, row_index="n")

    with pytest.raises(ChunkflowError, match="too small") as error:
        loader(1)
    for budget in (smallest_budget(error), "4MiB"):  # the sequences take 400 MB
        for batch in islice(loader(budget), 20):
            assert_same(batch["data"], values[batch["n"][:, None] + np.arange(500)])


def test_no_sequence_spans_a_gap_or_two_groups(labelled):
    ds = chunkflow.open_dataset(labelled)
    part = ds.subset([*range(1795, 1806), *range(1975, 1984)])
    assert part.sequences(5, 4).take(slice(None))["id"][:, 0].tolist() == [1795, 1799, 1975, 1979]
    grouped = part.sequences(5, 4, group="name")
    assert grouped.take(slice(None))["name"].tolist() == [["cat"] * 5, ["dog"] * 5, ["dog"] * 5]
    assert sorted(map(len, grouped.split([0.5, 0.5], group="name"))) == [1, 2]
    with pytest.raises(ChunkflowError, match="group='name'"):
        part.sequences(5).split([0.5, 0.5], group="name")
    with pytest.raises(ChunkflowError, match="smaller length"):
        part.sequences(12)
    with pytest.raises(ChunkflowError, match="sequences already"):
        grouped.sequences(2)


def test_balanced_sequences_resume(labelled):
    def loader():
        sequences = chunkflow.open_dataset(labelled).sequences(8, 2, group="label")
        return sequences.batches(50, True, shuffle_window=6, balance="label")

    first, second = loader(), loader()
    begun = list(islice(first, 5))
    second.load_state_dict(first.state_dict())
    epoch = joined([*begun, *second])
    assert_same(epoch["id"], joined(loader())["id"])
    assert_same(epoch["id"], epoch["id"][:, :1] + np.arange(8))
    np.testing.assert_allclose(np.bincount(epoch["label"][:, 0]), 991 / 3, atol=10)
