"""The real PyTorch: tensors, DataLoader workers, StatefulDataLoader, gloo and torchrun."""

import copy
import json
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from itertools import islice

import h5py
import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowError
from examples.sample import write_sample
from tests.helpers import ROOT, assert_rows, flat, ids, joined, needs, run_python, smallest_budget

needs("torch", "torchdata")

import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

pytestmark = [
    pytest.mark.extras,
    pytest.mark.filterwarnings(
        "ignore:This DataLoader will create",
        "ignore:.*multi-threaded.*fork:DeprecationWarning",
        "ignore:'set_vital' is deprecated",
    ),
]

Pair = namedtuple("Pair", "inputs rest")

EVERY_ROW = list(range(1003))
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def shuffled(ds, size=96, **options):
    return ds.batches(size, shuffle=True, shuffle_window=8, **options)


def with_workers(loader, workers=2, kind=DataLoader, **options):
    return kind(loader.to_torch(), batch_size=None, num_workers=workers, **options)


def test_tensors_are_the_loader_s_batches_without_a_copy(ds):
    made = []

    def transform(batch):
        made.append(batch["x"])
        return Pair([batch["x"], batch["id"][::-1]], {"big": batch["id"].astype(">i4"), "n": 3})

    batches = ds.batches(2000, transform=transform).to_torch()
    (((x, backwards), rest),) = batches
    assert (len(batches), x.data_ptr()) == (1, made[0].ctypes.data)
    assert (backwards.tolist(), rest["big"].tolist(), rest["n"]) == (EVERY_ROW[::-1], EVERY_ROW, 3)
    numpy, tensors = shuffled(ds), shuffled(ds).to_torch()
    assert [ids(tensors), ids(DataLoader(tensors, batch_size=None))] == [ids(numpy), ids(numpy)]


def test_columns_that_are_no_numbers(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["text"], file["fixed"] = ["a", "é"], np.array([b"x", b"yz"])
        file["raw"], file["long"] = np.array([b"ab", b"cd"], "V2"), np.ones(2, np.longdouble)
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))[1] = [4, 5]
    ds = chunkflow.open_dataset(tmp_path / "in.h5")
    with pytest.raises(ChunkflowError, match="long doubles"):
        list(ds.batches(2).to_torch())
    (batch,) = with_workers(ds.batches(2, dtypes={"long": "f8"}), 1)
    assert (batch["text"], batch["fixed"]) == (["a", "é"], [b"x", b"yz"])
    assert batch["raw"].tolist() == [[97, 98], [99, 100]]
    assert [item.tolist() for item in batch["ragged"]] == [[], [4, 5]]


@pytest.mark.parametrize(
    ("method", "source", "persistent"),
    [
        ("fork", "store", False),
        ("fork", "hdf5", True),
        ("spawn", "store", True),
        ("forkserver", "hdf5", True),
        ("fork", "store in S3", True),
        ("spawn", "hdf5 in S3", True),
        ("forkserver", "store in S3", True),
    ],
)
def test_workers_give_every_row_once_in_a_new_order_each_epoch(
    request, data, method, source, persistent
):
    location, access = request.getfixturevalue(source.split()[0]), {}
    if "S3" in source:
        bucket = request.getfixturevalue("bucket")
        location, access = bucket.upload(location), bucket.access
    loader = shuffled(chunkflow.open_dataset(location, **access))
    next(iter(loader))
    batches = with_workers(loader, multiprocessing_context=method, persistent_workers=persistent)
    first, second = joined(batches), joined(batches)
    assert_rows(first, data, first["id"])
    assert sorted(first["id"]) == sorted(second["id"]) == EVERY_ROW
    assert first["id"].tolist() != second["id"].tolist()
    assert (len(batches), loader.epoch) == (11, 3)
    loader.set_epoch(1)
    assert flat(ids(batches)) == first["id"].tolist()
    next(iter(batches))
    assert loader.epoch == 3
    loader.set_epoch(2)
    assert flat(ids(batches)) == second["id"].tolist()


def test_epochs_advance_under_one_torch_seed_and_changing_workers(ds):
    loader, orders = shuffled(ds), set()
    for workers in (2, 2, 3, 0, 2, 3):
        torch.manual_seed(0)
        orders.add(order := tuple(flat(ids(with_workers(loader, workers)))))
        assert sorted(order) == EVERY_ROW
    assert (len(orders), loader.epoch) == (6, 6)


@pytest.mark.parametrize("workers", [1, 3, 13])
def test_workers_keep_rows_in_order(ds, workers):
    assert ids(with_workers(ds.batches(96), workers)) == ids(ds.batches(96))


def test_workers_divide_the_budget(store):
    def loader(size):
        budget = chunkflow.MemoryBudget(size)
        ds = chunkflow.open_dataset(store, memory_budget=budget)
        return shuffled(ds, transform=lambda _: budget.nbytes)

    assert set(with_workers(loader(9_000_000), 3)) == {3_000_000}
    with pytest.raises(ChunkflowError, match="in each of 3 workers") as error:
        list(with_workers(loader("400KiB"), 3))
    assert len(list(with_workers(loader(smallest_budget(error)), 3))) == 11


def test_the_parent_of_workers_gives_no_stale_state(ds):
    loader = shuffled(ds)
    batches = iter(with_workers(loader))
    next(batches)
    with pytest.raises(ChunkflowError, match="StatefulDataLoader"):
        loader.state_dict()
    del batches
    loader.set_epoch(loader.epoch)
    assert loader.state_dict()["epoch"] == 1


def test_a_state_from_the_parent_goes_on_in_workers_that_are_running(ds):
    loader, alone = shuffled(ds), shuffled(ds)
    batches = with_workers(loader, 3, persistent_workers=True)
    list(batches)
    seen = ids(islice(alone, 4))
    loader.load_state_dict(alone.state_dict())
    assert sorted(flat(seen + ids(batches))) == EVERY_ROW == sorted(flat(ids(batches)))
    assert loader.epoch == 2


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"workers": 3}, {"persistent_workers": True, "snapshot_every_n_steps": 2}],
)
def test_a_stateful_dataloader_resumes_from_every_step_and_between_epochs(ds, options):
    def make(seed):
        return with_workers(shuffled(ds, 200, seed=seed), kind=StatefulDataLoader, **options)

    unbroken, epochs, states = make(0), [], []
    ids(unbroken)
    for _ in range(3):
        epochs.append([])
        batches = iter(unbroken)
        states.append(copy.deepcopy(unbroken.state_dict()))
        for batch in batches:
            epochs[-1].append(batch["id"].tolist())
            states.append(copy.deepcopy(unbroken.state_dict()))
        states.append(copy.deepcopy(unbroken.state_dict()))
    for step, state in enumerate(states[:8]):
        (resumed := make(9)).load_state_dict(state)
        expected = [epochs[0][step:], epochs[1]] if step < 7 else epochs[1:]
        assert [ids(resumed), ids(resumed)] == expected


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stateful_dataloader_s_state_serves_other_layouts(ds, shuffle):
    seen, state, last_workers = [], None, None
    layouts = [
        (2, 3, 20, 4),
        (3, 3, 16, 1),
        (1, 3, 30, 5),
        (2, 2, 25, 3),
        (1, 0, 9, 2),
        (2, 2, 40, None),
    ]
    for world_size, workers, size, steps in layouts:
        for rank in range(world_size):
            loader = ds.batches(size, shuffle, rank=rank, world_size=world_size)
            batches = with_workers(loader, workers, StatefulDataLoader)
            if state:
                (batches if workers == last_workers else loader).load_state_dict(state)
            seen += ids(islice(batches, steps))
        state, last_workers = json.loads(json.dumps(batches.state_dict())), workers
    assert sorted(flat(seen)) == EVERY_ROW
    loader.load_state_dict(state)
    assert (loader.epoch, len(list(loader))) == (1, 13)


class Wrapper(torch.utils.data.IterableDataset):
    """A user's own dataset, which begins its pass only when it is asked for a batch."""

    def __init__(self, batches, late_worker=0):
        self.batches, self.late_worker = batches, late_worker
        self.state_dict, self.load_state_dict = batches.state_dict, batches.load_state_dict

    def __iter__(self):
        time.sleep(0.1 * (torch.utils.data.get_worker_info().id == self.late_worker))
        yield from self.batches


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(("steps", "size"), [(1, 96), (5, 20)])
def test_a_wrapper_resumes_in_a_later_epoch(ds, persistent, steps, size):
    def make(size):
        batches = Wrapper(shuffled(ds, size).to_torch())
        return StatefulDataLoader(batches, None, num_workers=2, persistent_workers=persistent)

    first, second = make(96), make(size)
    list(first)
    seen = ids(islice(first, steps))
    second.load_state_dict(first.state_dict())
    assert sorted(flat(seen + ids(second))) == EVERY_ROW
    assert second.dataset.batches.epoch == 2


@pytest.mark.parametrize("late_worker", [0, 1])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("runs", [[(64, 3)], [(64, 4)], [(64, 2), (50, 1)], [(64, 3), (50, 1)]])
def test_fixed_epochs_lose_no_row_after_a_resume_whichever_worker_is_late(
    ds, runs, persistent, late_worker
):
    def resumed(size, state):
        batches = Wrapper(ds.batches(size, steps=7).to_torch(), late_worker)
        loader = StatefulDataLoader(batches, None, num_workers=2, persistent_workers=persistent)
        loader.load_state_dict(state)
        return loader

    seen, state = [], {}
    for size, steps in runs:
        seen += ids(islice(loader := resumed(size, state), steps))
        state = loader.state_dict()
    loader = resumed(50, state)
    seen += ids(loader) + ids(loader)
    assert len(seen) == 14
    assert flat(seen) == EVERY_ROW[: len(flat(seen))]


def test_a_loader_in_place_of_its_adapter_names_that(ds):
    for mistaken in (ds, ds.batches(8)):
        with pytest.raises((TypeError, ChunkflowError), match=r"\.to_torch\(\)"):
            list(DataLoader(mistaken, batch_size=None))


def test_states_of_workers_that_do_not_say_where_a_pass_stands_are_refused(ds):
    def state_after(steps, **options):
        batches = with_workers(shuffled(ds), kind=StatefulDataLoader, **options)
        list(islice(batches, steps))
        return batches.state_dict()

    with pytest.raises(ChunkflowError, match="snapshot_every_n_steps=1"):
        shuffled(ds).load_state_dict(state_after(3, snapshot_every_n_steps=2))
    early, late = (state_after(steps)["_snapshot"]["_worker_snapshots"] for steps in (2, 7))
    with pytest.raises(ChunkflowError, match="in_order=True"):
        shuffled(ds).load_state_dict(late | {"worker_1": early["worker_1"]})


def test_copies_are_small_count_for_themselves_and_leave_no_files(ds, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    batches = shuffled(ds).to_torch()
    assert len(pickle.dumps(batches)) < 4000
    other = pickle.loads(pickle.dumps(batches))
    for _ in range(2):
        list(DataLoader(other, batch_size=None, num_workers=1))
    assert (batches.epoch, other.epoch) == (0, 2)
    del batches, other
    assert not list(tmp_path.glob("chunkflow*"))


def test_a_map_style_dataset_reads_each_batch_at_once(store, data):
    ds = chunkflow.open_dataset(store)
    rows = ds.subset(slice(None, None, -1)).to_torch(dtypes={"x": "float64"})
    assert (len(rows), rows[2]["id"].item(), rows[-1]["x"].dtype) == (1003, 1000, torch.float64)
    assert rows[torch.tensor([0, 5])]["id"].tolist() == [1002, 997]
    with pytest.raises(IndexError):
        rows[1003]
    before = ds.stats
    (batch,) = DataLoader(rows, batch_size=20, sampler=range(103, 123))
    assert ds.stats.hits + ds.stats.misses - before.hits - before.misses == 2 * 3
    assert batch["id"].tolist() == list(range(899, 879, -1))
    epoch = joined(DataLoader(ds.to_torch(), batch_size=64, shuffle=True, num_workers=2))
    assert sorted(epoch["id"]) == EVERY_ROW
    assert_rows(epoch, data, epoch["id"])


def test_two_gloo_ranks_end_together_on_uneven_rows(store, tmp_path):
    command = [sys.executable, ROOT / "tests" / "ranks_script.py", store, tmp_path / "meeting"]
    options = {"stdout": subprocess.PIPE, "env": os.environ | LOOPBACK}
    ranks = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        output, _ = (rank.communicate(timeout=100)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    epochs = list(map(json.loads, output.splitlines()))
    assert [sorted(flat(epoch)) for epoch in epochs] == [EVERY_ROW] * 3
    assert {(len(first), len(second)) for first, second in epochs} == {(501, 502)}


def test_the_recommender_trains_under_torchrun_and_resumes_exactly(tmp_path):
    store = chunkflow.convert(write_sample(tmp_path / "in.h5", 1025), tmp_path / "in.zarr").target

    def losses(checkpoint, *flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        torchrun = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", port
        script = ROOT / "examples" / "train_recommender.py", store, tmp_path / checkpoint
        result = run_python(
            *torchrun, "--master-addr", "127.0.0.1", *script, *flags, env=os.environ | LOOPBACK
        )
        assert result.returncode == 0, result.stderr
        return re.findall(r"epoch (\d): loss (\S+)", result.stdout)

    # The last checkpoint is two steps old, so the second run has to repeat those to the digit.
    stopped, resumed = losses("run.pt", "--stop-after", 12), losses("run.pt", "--epochs", 4)
    assert (len(stopped), len(resumed), stopped[10:]) == (12, 10, resumed[:2])
    assert float(resumed[-2][1]) < float(stopped[0][1]) / 3
