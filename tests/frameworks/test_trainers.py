"""Lightning, accelerate and Hugging Face's Trainer, each on two real processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import chunkflow
from tests.helpers import ROOT, flat, write_hdf5

pytestmark = [pytest.mark.extras, pytest.mark.timeout(400)]

ROWS, LENGTH, EPOCHS, STOP = 103, 6, 3, 8
WORKERS = ["0 workers", "2 workers"]


class Runs(NamedTuple):
    trainer: str
    folder: Path
    ranks: list[dict]


@pytest.fixture(scope="module", params=["lightning", "accelerate", "hugging_face"])
def runs(request, tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp(request.param)
    data = {"id": np.arange(ROWS), "x": np.random.default_rng(0).random((ROWS, 4), np.float32)}
    chunkflow.convert(write_hdf5(folder / "train.h5", data), folder / "train.zarr", chunks=5)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared = (
        os.environ | meeting | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "HF_HUB_OFFLINE": "1"}
    )
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, ROOT / "tests/frameworks/trainer_runs.py", request.param, folder]
    ranks = [
        subprocess.Popen(command, env=shared | {"RANK": n, "LOCAL_RANK": n}, cwd=folder)
        for n in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return Runs(
        request.param, folder, [json.loads((folder / f"{n}.json").read_text()) for n in "01"]
    )


def rows_of(run, epoch):
    return flat(rows for number, rows in run["steps"] if number == epoch)


@pytest.mark.parametrize("workers", WORKERS)
def test_each_epoch_has_every_row_once_in_equal_steps_and_a_new_order(runs, workers):
    first, second = (rank[workers] for rank in runs.ranks)
    assert first["length"] == second["length"] == LENGTH
    assert len(first["steps"]) == len(second["steps"]) == EPOCHS * LENGTH
    orders = [rows_of(first, epoch) + rows_of(second, epoch) for epoch in range(EPOCHS)]
    assert [sorted(order) for order in orders] == EPOCHS * [list(range(ROWS))]
    assert len(set(map(tuple, orders))) == EPOCHS
    assert first["weights"] == second["weights"]


@pytest.mark.parametrize("workers", WORKERS)
def test_validation_has_no_padding_and_no_repeats(runs, workers):
    first, second = (rank[workers] for rank in runs.ranks)
    assert first["validated"] + second["validated"] == list(range(41))
    if runs.trainer == "lightning":
        assert first["predicted"] + second["predicted"] == list(range(41))
    elif runs.trainer == "accelerate":
        assert sorted(first["gathered"]) == list(range(41))
    else:
        assert first["labels"] == [row % 3 for row in range(41)]
        assert first["losses"][0] == pytest.approx(first["losses"][1], rel=1e-5)
        assert first["error"] < 1e-5


@pytest.mark.parametrize("workers", WORKERS)
def test_a_resume_gives_an_unbroken_run_and_makes_no_batch_that_it_skips(runs, workers):
    for number, rank in enumerate(runs.ranks):
        whole, resumed = rank[workers], rank[f"{workers}, resumed"]
        assert resumed["steps"] == whole["steps"][STOP:]
        assert resumed["weights"] == whole["weights"]
        made = (runs.folder / f"{workers}-{number}.log").read_text().splitlines()
        assert sorted(map(json.loads, made)) == sorted(rows for _, rows in resumed["steps"])


def test_every_other_way_to_run_gives_those_steps_or_names_the_right_call(runs):
    skipped = {
        "after an epoch": LENGTH,
        "at a last step": LENGTH,
        "resumed": STOP,
        "skipping": STOP,
    }
    for rank in runs.ranks:
        assert {f"{workers}, refused" for workers in WORKERS} < rank.keys()
        for name, run in rank.items():
            workers, how = name.partition(", ")[0], name.rpartition(", ")[2]
            if how in ("refused", "undivided"):
                assert "to_dataloader()" in run, name
            else:
                assert run["steps"] == rank[workers]["steps"][skipped.get(how, 0) :], name
                # A plain DataLoader draws from the generator that the model's dropout uses.
                assert how == "skipping" or run["weights"] == rank[workers]["weights"], name
