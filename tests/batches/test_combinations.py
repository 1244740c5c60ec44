"""All that a loader can be asked for, in any combination, against arrays in memory."""

import json
from collections import Counter
from itertools import islice
from typing import NamedTuple

import h5py
import numpy as np
import pytest
from distributed import Client, LocalCluster
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import chunkflow
from chunkflow.batches.schedule import Delivery
from tests.helpers import assert_same, flat, ids

SIZES = (400, 57)
ROWS = sum(SIZES)
_random = np.random.default_rng(0)
TOKENS = [_random.integers(1, 999, n, np.int32) for n in _random.integers(0, 40, ROWS)]
X = _random.random((ROWS, 700))
WEIGHTS = np.arange(ROWS) % 3


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A store, and a file whose rows go on from its last."""
    folder = tmp_path_factory.mktemp("combined")
    for name, rows in {"a.h5": range(SIZES[0]), "b.h5": range(SIZES[0], ROWS)}.items():
        with h5py.File(folder / name, "w") as file:
            file["id"], file["x"] = np.array(rows), X[rows]
            column = file.create_dataset("tokens", (len(rows),), h5py.vlen_dtype(np.int32))
            for place, row in enumerate(rows):
                column[place] = TOKENS[row]
    return chunkflow.convert(folder / "a.h5", folder / "a.zarr", chunks=16).target, folder / "b.h5"


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


def draw_noise(batch, rng):
    return batch | {"noise": rng.integers(2**62, size=len(batch["id"]))}


class Case(NamedTuple):
    size: int
    window: int | None
    step: int
    joins: bool
    shares: bool
    weighs: bool
    pads: bool
    buckets: bool
    augments: bool
    steps: int | None
    layout: tuple[int, int]
    """Ranks and workers."""

    def dataset(self, sources):
        parts = [chunkflow.open_dataset(source) for source in sources[: 1 + self.joins]]
        parts = [part.subset(slice(0, None, self.step)) for part in parts]
        shares = [0.6, 0.4] if self.joins and self.shares else None
        ds = chunkflow.concat(parts, shares, "part") if self.joins else parts[0]
        return ds.assign(weight=WEIGHTS[self.rows])

    @property
    def rows(self):
        runs = [range(SIZES[0]), range(SIZES[0], ROWS)][: 1 + self.joins]
        return flat(run[:: self.step] for run in runs)

    @property
    def draws(self):
        return bool(self.window) and (self.weighs or (self.joins and self.shares))

    def loader(self, ds, **more):
        options = {"shuffle_window": self.window, "steps": self.steps, **more}
        options |= {"pad": -1, "dtypes": {"tokens": "int64"}} if self.pads else {}
        options |= {"bucket": "tokens"} if self.window and self.buckets else {}
        options |= {"weights": "weight"} if self.window and self.weighs else {}
        options |= {"augment": draw_noise} if self.augments else {}
        return ds.batches(self.size, bool(self.window), **options)

    def check(self, batch):
        rows = batch["id"]
        assert_same(batch["x"], X[rows])
        assert_same(batch["weight"], WEIGHTS[rows])
        assert not self.joins or batch["part"].tolist() == (rows >= SIZES[0]).tolist()
        assert ("noise" in batch) == self.augments
        expected = [TOKENS[row].tolist() for row in rows]
        if self.pads:
            longest = max(map(len, expected))
            expected = [tokens + [-1] * (longest - len(tokens)) for tokens in expected]
            assert batch["tokens"].dtype == np.int64
            assert_same(batch["tokens_mask"], batch["tokens"] != -1)
        assert [tokens.tolist() for tokens in batch["tokens"]] == expected


layouts = st.tuples(st.integers(1, 3), st.integers(1, 3))
cases = st.builds(
    Case,
    size=st.integers(12, 60),
    window=st.none() | st.integers(1, 12) | st.integers(1, 12),
    step=st.sampled_from([1, 1, 2]),
    steps=st.none() | st.integers(1, 12),
    layout=layouts,
)


def run(case, ds, layout, epochs, state=None):
    """Return each rank's batches of each epoch, as its workers would give them in turn."""
    ranks, workers = layout
    found = []
    for rank in range(ranks):
        source = case.loader(ds, rank=rank, world_size=ranks)._source
        if state:
            source.load_state(json.loads(state))

        def in_turn(position, source=source, rank=rank):
            lanes = [
                list(source.batches_from(position, rank, n, Delivery())) for n in range(workers)
            ]
            yield from (lanes[n % workers][n // workers] for n in range(sum(map(len, lanes))))

        found.append([])
        for _ in range(epochs):
            passing = source.follow(in_turn, workers)
            found[-1].append([(batch, json.dumps(source.state())) for batch in passing])
    return found


def spelled(steps):
    return [(batch["id"].tolist(), list(batch.get("noise", ()))) for batch, _ in steps]


def first_pass(ranks, count):
    """Return the rows that ranks give until they have `count`, a step at a time."""
    rows = flat(batch["id"].tolist() for step in zip(*ranks, strict=True) for batch, _ in step)
    return rows[:count]


@settings(max_examples=45)
@given(case=cases, stop=st.integers(0, 30), later=layouts, size=st.integers(12, 60))
def test_any_combination(sources, case, stop, later, size):
    ds, count = case.dataset(sources), len(case.rows)
    length = len(case.loader(ds, rank=0, world_size=case.layout[0]))
    epochs = min(8, count // (case.size * case.steps) + 2) if case.steps else 2
    whole = run(case, ds, case.layout, epochs)
    assert {len(epoch) for rank in whole for epoch in rank} == {length}
    streams = [flat(rank) for rank in whole]
    for batch, _ in flat(streams):
        case.check(batch)
    if case.steps:  # they only cut the same stream of batches in other places
        plain = run(case._replace(steps=None), ds, case.layout, 1)
        for stream, (epoch,) in zip(streams, plain, strict=True):
            assert spelled(stream[: len(epoch)]) == spelled(epoch[: len(stream)])
    rows = first_pass(streams, count)
    assume(len(rows) == count)
    if not case.draws:
        assert sorted(rows) == case.rows
    elif case.weighs:
        assert WEIGHTS[rows].all()
    if case.window and case.joins and case.shares:
        assert sum(row < SIZES[0] for row in rows) == pytest.approx(0.6 * count, abs=2)

    pass_steps = len(case._replace(steps=None).loader(ds, rank=0, world_size=case.layout[0]))
    done = stop % min(pass_steps, len(streams[0])) + 1
    state, left = streams[-1][done - 1][1], epochs - (done - 1) // length
    for stream, rest in zip(streams, run(case, ds, case.layout, left, state), strict=True):
        assert spelled(flat(rest)) == spelled(stream[done:])

    before = first_pass([stream[:done] for stream in streams], count)
    assume(not 0 < count - len(before) < later[0])
    more = count // (size * case.steps) + 2 if case.steps else 1
    rest = [flat(rank) for rank in run(case._replace(size=size), ds, later, more, state)]
    assert Counter(before + first_pass(rest, count - len(before))) == Counter(rows)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@settings(max_examples=8)
@given(case=cases)
def test_a_cluster_gives_the_same(sources, client, case):
    ds, ranks = case.dataset(sources), {"rank": 0, "world_size": case.layout[0]}
    here, there = case.loader(ds, **ranks), case.loader(ds, client=client, **ranks)
    for _ in range(2):
        batches = list(there)
        assert spelled((b, None) for b in batches) == spelled((b, None) for b in here)
        for batch in batches:
            case.check(batch)


def test_an_epoch_that_is_chosen_or_cut_short_begins_where_it_would_have(sources):
    ds = chunkflow.open_dataset(sources[0], columns=["id"])
    loader = ds.batches(48, shuffle=True, steps=4)
    epochs = [ids(loader) for _ in range(6)]
    loader.set_epoch(3)
    assert ids(islice(loader, 1)) == epochs[3][:1]
    assert ids(loader) == epochs[4]
