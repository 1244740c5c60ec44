"""A loader gives its rank's share, and goes on from a saved state."""

import json
import shutil
from itertools import islice

import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import assert_rows, flat, ids, joined, smallest_budget, write_hdf5

SHUFFLED = {"shuffle": True, "shuffle_window": 8}


def state_after(loader, steps):
    assert len(list(islice(loader, steps))) == steps
    return json.loads(json.dumps(loader.state_dict()))


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("shuffle", [False, True])
def test_two_ranks_take_the_same_steps_over_1025_rows(tmp_path, shuffle):
    ds = chunkflow.open_dataset(write_hdf5(tmp_path / "in.h5", {"id": np.arange(1025)}))
    loaders = [ds.batches(256, shuffle, rank=rank, world_size=2) for rank in (0, 1)]
    first, second = map(ids, loaders)
    assert [list(map(len, first)), list(map(len, second))] == [[256, 128, 128], [256, 129, 128]]
    assert list(map(len, loaders)) == [3, 3]
    assert sorted(flat(first + second)) == list(range(1025))


@pytest.mark.parametrize(("rows", "size"), [(3, 8), (1003, 1)])
def test_steps_that_cannot_be_equal_name_drop_last(ds, rows, size):
    part = ds.subset(slice(rows))
    with pytest.raises(ChunkflowError, match="drop_last=True"):
        part.batches(size, rank=0, world_size=4)
    assert len(list(part.batches(size, rank=3, world_size=4, drop_last=True))) == rows // 4 // size


def test_a_rank_reads_its_own_chunks_and_then_only_its_cache(store, data):
    decodes = 0
    for rank in range(4):
        ds = chunkflow.open_dataset(store)
        loader = ds.batches(32, **SHUFFLED, rank=rank, world_size=4)
        first, stats = joined(loader), ds.stats
        assert_rows(first, data, first["id"])
        second = joined(loader)["id"].tolist()
        assert second != first["id"].tolist()
        assert sorted(second) == sorted(first["id"])
        assert ds.stats.bytes_read == stats.bytes_read
        decodes += stats.decodes
    assert decodes <= 3 * (101 + 3)


def test_the_rank_is_read_from_the_environment_as_a_pass_starts(ds, monkeypatch):
    loader, whole = ds.batches(100), ds.batches(100, rank=0, world_size=1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert flat(ids(loader)) == list(range(501, 1003))
    assert (len(loader), len(whole), len(ds.partitions(1)[0].load()["id"])) == (6, 11, 1003)
    assert "for rank 1 of 2" in repr(loader)
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(ChunkflowError, match="RANK='2' and WORLD_SIZE='2'"):
        list(loader)


@pytest.mark.parametrize(
    "options",
    [{"rank": 0}, {"world_size": 2}, {"rank": 2, "world_size": 2}, {"rank": -1, "world_size": 2}],
)
def test_a_rank_that_cannot_be_is_refused(ds, options):
    with pytest.raises(ChunkflowError, match="rank"):
        ds.batches(4, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        SHUFFLED,
        {**SHUFFLED, "drop_last": True, "rank": 1, "world_size": 2},
        {**SHUFFLED, "weights": "id"},
    ],
)
def test_resuming_from_every_step_gives_the_batches_of_an_unbroken_run(ds, options):
    loader, states, epochs = ds.batches(96, **options), [], [[], [], []]
    for epoch in epochs:
        for batch in loader:
            epoch.append(batch["id"].tolist())
            states.append(json.dumps(loader.state_dict()))
    assert max(map(len, states)) < 300
    for step, state in enumerate(states[len(loader) : 2 * len(loader)], 1):
        fresh = resumed(ds.batches(96, **options, seed=5), json.loads(state))
        assert (fresh.epoch, fresh.state_dict()) == (1, json.loads(state))
        assert [ids(fresh), ids(fresh)] == [epochs[1][step:], epochs[2]]


def test_a_state_from_before_or_after_an_epoch_is_that_of_its_start(ds):
    loader = ds.batches(96, **SHUFFLED)
    for _ in range(2):
        fresh = resumed(ds.batches(96, **SHUFFLED), loader.state_dict())
        assert ids(fresh) == ids(loader) != []


def test_set_epoch_keeps_a_state_of_that_epoch_and_drops_any_other(ds):
    state = state_after(ds.batches(96, **SHUFFLED), 4)
    for epoch, steps in ((0, 7), (1, 11)):
        loader = resumed(ds.batches(96, **SHUFFLED), state)
        loader.set_epoch(epoch)
        assert len(list(loader)) == steps


def test_only_the_window_that_was_begun_is_read_again(store):
    state = state_after(chunkflow.open_dataset(store).batches(50, **SHUFFLED), 18)
    ds = chunkflow.open_dataset(store)
    assert len(flat(ids(resumed(ds.batches(50, **SHUFFLED), state)))) == 103
    assert ds.stats.decodes <= 3 * 16


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, SHUFFLED])
def test_any_rank_s_state_serves_another_layout(ds, options):
    seen, state = [], ds.batches(1, **options).state_dict()
    for world_size, size, steps in ((3, 20, 4), (2, 33, 5), (5, 7, 1), (1, 50, 3), (4, 16, None)):
        loaders = [
            resumed(ds.batches(size, **options, rank=rank, world_size=world_size), state)
            for rank in range(world_size)
        ]
        seen += [flat(ids(islice(loader, steps))) for loader in loaders]
        state = loaders[-1].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert sorted(flat(seen)) == list(range(1003))
    assert sorted(flat(flat(map(ids, loaders)))) == list(range(1003))


def test_a_run_keeps_its_window_under_another_budget_or_says_what_that_takes(store):
    def loader(budget, **options):
        return chunkflow.open_dataset(store, memory_budget=budget).batches(20, True, **options)

    for first, then in (("400KiB", "1GiB"), ("1GiB", "2MiB")):
        unbroken, later = loader(first), resumed(loader(then), state_after(loader(first), 7))
        assert [ids(later), ids(later)] == [ids(unbroken)[7:], ids(unbroken)]
    state = state_after(loader("1GiB"), 7)
    with pytest.raises(ChunkflowError, match="smaller shuffle_window") as error:
        list(resumed(loader("400KiB"), state))
    assert len(list(resumed(loader(smallest_budget(error)), state))) == 44
    rest = flat(ids(resumed(loader("400KiB", shuffle_window=2), state)))
    assert sorted(rest + flat(ids(loader("1GiB"))[:7])) == list(range(1003))


def test_a_state_serves_the_same_data_in_another_place(ds, store, hdf5, tmp_path):
    state, expected = state_after(ds.batches(96, True), 4), ids(ds.batches(96, True))[4:]
    again = chunkflow.convert(hdf5, tmp_path / "again.zarr", chunks=10, compression="zstd").target
    for copy in (shutil.copytree(store, tmp_path / "copy.zarr"), again):
        assert ids(resumed(chunkflow.open_dataset(copy).batches(96, True), state)) == expected


def test_a_state_from_other_data_is_refused(ds, store, hdf5, data, tmp_path):
    def converted(name, source, **options):
        return chunkflow.open_dataset(chunkflow.convert(source, tmp_path / name, **options).target)

    state = state_after(ds.batches(96, True), 4)
    changed = write_hdf5(tmp_path / "other.h5", data | {"x": data["x"] + 1})
    others = [
        converted("values", changed, chunks=10),
        converted("chunks", hdf5, chunks=11),
        converted("order", hdf5, chunks=10, shuffle=True),
        chunkflow.open_dataset(store, columns="id"),
        ds.subset(slice(1000)),
        ds.subset([0, *range(1002)]),
        ds.sequences(1),
    ]
    for loader in [
        *(other.batches(96, True) for other in others),
        ds.batches(96, True, weights="id"),
    ]:
        with pytest.raises(ChunkflowError, match="from other data"):
            loader.load_state_dict(state)
    with pytest.raises(ChunkflowError, match="shuffle=True"):
        ds.batches(96).load_state_dict(state)


@pytest.mark.parametrize("side", [128, 2048])
def test_images_with_blank_edges_are_told_apart(tmp_path, side):
    images, loaders = np.zeros((3, side, side), np.uint8), []
    for name in ("a.npy", "b.npy"):
        images[:, side // 2, side // 2] += 1
        np.save(tmp_path / name, images)
        loaders.append(chunkflow.open_dataset(tmp_path / name).batches(1))
    with pytest.raises(ChunkflowError, match="from other data"):
        loaders[0].load_state_dict(loaders[1].state_dict())


def test_too_few_remaining_rows_for_the_new_ranks_are_explained(ds):
    loader = resumed(ds.batches(100, rank=0, world_size=4), state_after(ds.batches(100), 10))
    with pytest.raises(ChunkflowError, match=r"its last 3 rows .*drop_last.*set_epoch\(1\)"):
        list(loader)


def test_a_damaged_state_is_refused_and_changes_nothing(ds):
    state, loader = state_after(ds.batches(96, True), 4), ds.batches(96, True)
    (stage,) = state["stages"]
    wrong_stages = [{"steps": 12}, {"steps": -1}, {"ranks": 0}, {"ranks": 10**12}, {"more": 1}]
    changes = [{"chunkflow": 2}, {"epoch": "1"}, {"seed": 0.5}, {"stages": 3}, {"stages": [[]]}]
    changes += [{"stages": [stage | change]} for change in wrong_stages]
    lacking = [{key: state[key] for key in state if key != lost} for lost in state]
    for wrong in [None, {}, json.dumps(state), *lacking, *(state | change for change in changes)]:
        with pytest.raises(ChunkflowError, match="state"):
            loader.load_state_dict(wrong)
    assert ids(loader) == ids(ds.batches(96, True))
