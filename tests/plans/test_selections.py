"""Subsets, splits, labels and weights take little memory, and are what plain arrays would be."""

import pickle
import tracemalloc
import zlib
from contextlib import contextmanager
from itertools import islice, pairwise

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import chunkflow
from chunkflow.base.sizes import MiB
from chunkflow.dataset.row_values import numbered
from chunkflow.plans.chunking import Chunking
from chunkflow.plans.permutation import permutation, shares_of_permutation
from chunkflow.plans.rows import as_array, pick, positions_of
from chunkflow.plans.splits import split_by_chunk, split_by_row
from tests.helpers import write_hdf5

ROWS = 140_000  # more than two strips


@contextmanager
def peak_below(nbytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


def unwritten(folder, count, budget="16MiB"):
    with h5py.File(folder / "unwritten.h5", "w") as file:
        file.create_dataset("x", (count,), "uint8", chunks=(2**16,))
    return chunkflow.open_dataset(folder / "unwritten.h5", memory_budget=budget)


@given(st.integers(0, 200_000), st.integers(0, 2**63), st.lists(st.floats(0, 1), max_size=5))
@settings(max_examples=30)
def test_shares_are_those_of_the_order_that_is_not_built(count, key, cuts):
    ends = np.array([*sorted(round(cut * count) for cut in cuts), count])
    order, expected = permutation(count, key), np.empty(count, int)
    for share, (start, stop) in enumerate(pairwise([0, *ends])):
        expected[order[start:stop]] = share
    assert np.array_equal(np.concatenate([[], *shares_of_permutation(count, key, ends)]), expected)


@given(st.integers(0, 5000), st.integers(1, 300), st.data())
def test_any_chain_of_selections_is_the_array_that_it_stands_for(count, chunk_rows, data):
    rows, numbers = range(count), np.arange(count)
    for way in data.draw(st.lists(st.sampled_from(["slice", "mask", "row", "chunk"]), max_size=4)):
        seed, shares = data.draw(st.integers(0, 99)), [0.6, 0, 0.3, 0.1]
        if way == "row":
            rows, numbers = (split_by_row(x, shares, seed)[seed % 4] for x in (rows, numbers))
        elif way == "chunk":
            both = (split_by_chunk(x, chunk_rows, shares, seed) for x in (rows, numbers))
            rows, numbers = (parts[seed % 4] for parts in both)
        else:
            key = np.random.default_rng(seed).random(len(rows)) < seed / 90
            if way == "slice":
                key = slice(None, None, data.draw(st.sampled_from([-3, -1, 2, 400])))
                key = data.draw(st.just(key) | st.slices(len(rows)))
            rows, numbers = pick(rows, positions_of(key, len(rows))), numbers[key]
    assert as_array(pickle.loads(pickle.dumps(rows))).tolist() == numbers.tolist()
    places = np.random.default_rng(0).integers(max(1, len(rows)), size=min(9, len(rows)))
    assert pick(rows, places).tolist() == numbers[places].tolist()
    if len(rows):
        chunking = Chunking.along_storage(rows, chunk_rows)
        pieces = [list(piece) for piece in chunking.pieces(np.arange(len(chunking)))]
        blocks = numbers // chunk_rows
        assert pieces == [sorted(numbers[blocks == block]) for block in np.unique(blocks)]


def test_a_subset_can_be_narrowed_any_number_of_times(ds):
    for _ in range(1000):
        ds = ds.subset(np.arange(len(ds)) > 0)
    assert ds.take(slice(None))["id"].tolist() == [1000, 1001, 1002]


@given(st.sampled_from(["?", "i1", "u8", ">i8", "f2", "f8", "S1"]), st.integers(1, 5), st.data())
def test_labels_are_numbered_in_the_order_of_their_fields(dtype, width, data):
    kinds = data.draw(arrays(dtype, (6, width)))
    kinds[data.draw(arrays(bool, kinds.shape))] = np.zeros((), dtype)
    values = kinds[data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=12))]
    keys = [[(x != x, 0 if x != x else x) for x in row] for row in values.tolist()]
    distinct = sorted({tuple(key) for key in keys})
    assert numbered(values, "x").tolist() == [distinct.index(tuple(key)) for key in keys]


def test_slices_and_chunk_splits_of_a_billion_rows_cost_nothing_by_row(tmp_path):
    ds = unwritten(tmp_path, 10**9, "64MiB")
    with peak_below(64 * MiB):
        backwards = ds.subset(slice(None, None, -2))
        train, test = backwards.split([0.9, 0.1], by="chunk")
        assert len(train) + len(test) == len(backwards) == 5 * 10**8
        assert len(pickle.dumps(train)) < MiB
        for shuffle in (False, True):
            batch = next(iter(test.batches(64, shuffle, row_index="n")))
            assert (batch["n"] % 2).all()


def test_a_split_by_row_or_a_mask_takes_a_bit_or_two_for_each_row(tmp_path):
    ds, mask = unwritten(tmp_path, 2**23), np.arange(2**23) % 3 == 0
    with peak_below(7 * MiB):
        parts, masked = ds.split([0.5, 0.25, 0.25]), ds.subset(mask)
        assert list(map(len, [*parts, masked])) == [2**22, 2**21, 2**21, np.count_nonzero(mask)]
    assert len(pickle.dumps(parts)) < 2.5 * len(ds) / 8
    assert len(pickle.dumps(parts[0].partitions(rows=100)[7])) < 20_000


def test_sequences_of_a_split_cost_nothing_by_row(tmp_path):
    train, _ = unwritten(tmp_path, 2**23).split([0.9, 0.1], by="chunk")
    with peak_below(6 * MiB):
        assert 0 < len(train) - len(train.sequences(16)) < 15 * 100  # at each gap


@pytest.mark.parametrize("shuffled", [False, True])
def test_one_hot_labels_are_never_held_together(tmp_path, shuffled):
    hot = np.eye(4000, dtype="u1")[np.arange(8000) % 4000]  # 32 MB, and 16 MB of distinct ones
    source = write_hdf5(tmp_path / "in.h5", {"hot": hot}, chunks=(100, 4000))
    ds = chunkflow.open_dataset(source, memory_budget="16MiB")
    ds = ds.subset(permutation(len(ds), 0)) if shuffled else ds
    with peak_below(14 * MiB):
        ds.batches(64, True, balance="hot")
        assert list(map(len, ds.split([0.75, 0.25], group="hot"))) == [6000, 2000]
    assert ds.stats.bytes_read < 2.4 * hot.nbytes


def test_labels_and_weights_take_a_few_bytes_for_each_row(tmp_path):
    labels = (np.arange(2**22) % 100).astype("u1")
    source = write_hdf5(tmp_path / "in.h5", {"label": labels}, chunks=(2**14,))
    ds = chunkflow.open_dataset(source, memory_budget="16MiB")
    with peak_below(4 * len(ds)):
        ds.batches(64, True, balance="label", weights="label").state_dict()
        ds.split([0.5, 0.5], group=labels)


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    ids = np.arange(ROWS)
    label = ids * ids % 37
    columns = {"id": ids, "label": label, "hot": np.eye(37, dtype="u1")[label]}
    columns |= {"weight": (ids % 11 / 7).astype("f4"), "episode": ids // 777}
    source = write_hdf5(tmp_path_factory.mktemp("long") / "in.h5", columns, chunks=True)
    store = chunkflow.convert(source, source.with_suffix(".zarr"), chunks=1000).target
    return chunkflow.open_dataset(store, memory_budget="24MiB")


LOADERS = {
    "step": lambda ds: (ds.subset(slice(3, None, 2)), {}),
    "backwards": lambda ds: (ds.subset(slice(None, 5, -3)), {"weights": "weight"}),
    "mask": lambda ds: (ds.subset(np.arange(ROWS) % 7 < 4), {"rank": 1, "world_size": 3}),
    "by row": lambda ds: (ds.split([0.7, 0.2, 0.1], seed=3)[1], {}),
    "by chunk": lambda ds: (ds.split([0.7, 0.3], "chunk", seed=3)[0], {}),
    "by group": lambda ds: (ds.split([0.6, 0.4], group="hot")[0], {}),
    "balance": lambda ds: (ds, {"balance": "hot"}),
    "both": lambda ds: (ds.subset(permutation(ROWS, 5)), {"balance": "label", "weights": "weight"}),
    "sequences": lambda ds: (ds.sequences(5, 2, group="episode"), {"balance": "episode"}),
}


def order_and_fingerprint(ds, way):
    part, options = LOADERS[way](ds)
    loader = part.batches(1000, True, 7, row_index="n", **options)
    rows = np.concatenate([batch["n"] for batch in islice(loader, 20)])
    return zlib.crc32(rows.astype("<i8").tobytes()), loader.state_dict()["data"]


FIRST_RELEASE = {
    "step": (1098595434, "f9c4653614f43c973b7ea59adeb82497"),
    "backwards": (1108039413, "925ab4d1451aad8e62796efe6ea6e123"),
    "mask": (3190934281, "a2b818b5f420b9a3e6b3fbccc4849cdd"),
    "by row": (430511482, "150c61a24be613a8f3b4d08691303778"),
    "by chunk": (255920407, "929326ada6e6f5d34474e9bcf1d5fe05"),
    "by group": (2836654001, "22729dca03d47b5d53da37bf1f59a648"),
    "balance": (3390582378, "e9011273fb46654d15b5b2e592857396"),
    "both": (935748296, "9498ca4adfa3003cb1e7da731740d25b"),
    "sequences": (4220912595, "e03b23599b9052a8abe1013d0f68e366"),
}


@pytest.mark.parametrize("way", LOADERS)
def test_orders_and_fingerprints_are_those_of_the_first_release(long, way):
    assert order_and_fingerprint(long, way) == FIRST_RELEASE[way]
