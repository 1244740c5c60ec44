"""Save nested dicts of small pandas objects, and have parallel runs each read their own records."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

import chunkflow

RUNS = 2


def simulate(seed):
    random = np.random.default_rng(seed)
    return {
        "scores": {f"score{n}": pd.Series([random.random()]) for n in range(25)},
        "tables": {f"table{n}": pd.DataFrame(random.random((14, 20))) for n in range(200)},
    }


def summarise(store, rank):
    records = chunkflow.open_mapping(store, memory_budget="16MiB")
    share = records.records(rank=rank, world_size=RUNS)
    return {name: record["tables"]["table0"].mean(axis=None) for name, record in share}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "results.zarr")
        chunkflow.save({f"run{seed}": simulate(seed) for seed in range(12)}, store)
        with ProcessPoolExecutor(RUNS, get_context("spawn")) as processes:
            shares = list(processes.map(partial(summarise, store), range(RUNS)))
    print(f"{sum(map(len, shares))} records, read by {len(shares)} runs")
