import gc
import os
import pickle

import pytest
from distributed.system import memory_limit
from hypothesis import given
from hypothesis import strategies as st

from chunkflow import ChunkflowError, MemoryBudget, open_dataset
from chunkflow.base.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [
        ("2GB", 2 * 10**9),
        ("2 gib", 2 * 2**30),
        ("1.5G", 1_500_000_000),
        ("512m", 512 * 10**6),
        ("512Mi", 512 * 2**20),
        (" 64\N{NO-BREAK SPACE}KiB\r\n", 65536),
        ("1_000_000", 10**6),
        ("1e9", 10**9),
        ("300 bytes", 300),
        (4096, 4096),
        (2e9, 2 * 10**9),
    ],
)
def test_budgets_as_people_type_them(typed, nbytes):
    assert MemoryBudget(typed).nbytes == nbytes


@pytest.mark.parametrize(
    "typed",
    [
        "1,5GB",
        "-1",
        -1,
        0,
        0.25,
        "",
        "lots",
        "2 gigs",
        "GB",
        None,
        True,
        float("inf"),
        "0%",
        "101%",
    ],
)
def test_a_mistyped_budget_is_shown_in_the_error(typed):
    with pytest.raises(ChunkflowError, match="memory_budget") as error:
        MemoryBudget(typed)
    assert repr(typed) in str(error.value)


LIGHTNING = {"LOCAL_RANK": "0", "NODE_RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1", "WORLD_SIZE": "16"}, 2),
        (LIGHTNING, 4),
        (LIGHTNING | {"SLURM_STEP_TASKS_PER_NODE": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "3(x2),2", "SLURM_NTASKS": "8"}, 3),
        ({"SLURM_NTASKS_PER_NODE": "8"}, 1),  # a batch script, which is one process
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 2),
        ({"RANK": "1", "WORLD_SIZE": "2"}, 1),
    ],
)
def test_a_percentage_is_divided_among_local_ranks(monkeypatch, environment, ranks):
    monkeypatch.setattr(os, "environ", environment)
    assert MemoryBudget("25 %").nbytes == memory_limit() // 4 // ranks


def test_a_percentage_is_divided_among_ranks_that_start_later(monkeypatch, store):
    """Lightning's first rank is the script itself, which has opened its data by then."""
    monkeypatch.setattr(os, "environ", environment := {})
    budget = MemoryBudget("25%")
    loader = open_dataset(store, memory_budget=budget).batches(8)
    environment |= LIGHTNING
    assert loader.explain().budget_bytes == budget.nbytes == memory_limit() // 16
    environment.clear()  # as for a spawned worker, which cannot ask torch.distributed
    copy = pickle.dumps(budget)
    assert pickle.loads(copy)._ledger is budget._ledger
    del budget, loader
    gc.collect()
    assert pickle.loads(copy).nbytes == memory_limit() // 16


@given(st.integers(1, 2**55))
def test_a_size_rounded_up_reads_back_as_a_little_more(nbytes):
    assert nbytes <= parse_size(format_size(nbytes, round_up=True), "size") <= nbytes * 1.1
