"""`explain` is held to the counters of the epochs that follow it."""

from dataclasses import asdict

import numpy as np
import pytest

import chunkflow
from chunkflow import MemoryBudget
from tests.helpers import write_hdf5

ROWS = 8000


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """32 MB, of which one half compresses well, and a narrow column in longer chunks."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("forecast")
    columns = {
        "label": np.arange(ROWS),
        "noise": random.integers(0, 256, (ROWS, 2000), np.uint8),
        "tokens": random.integers(0, 200, (ROWS, 250)),
    }
    hdf5 = write_hdf5(folder / "in.h5", columns)
    store = chunkflow.convert(hdf5, folder / "out.zarr", chunks={"*": 16, "label": 400}).target
    return {"hdf5": hdf5, "store": store}


LOADERS = {
    "shuffled": lambda ds: ds.batches(64, shuffle=True),
    "ordered": lambda ds: ds.batches(64),
    "uncached": lambda ds: ds.batches(64, shuffle=True, cache=False),
    "one rank of three": lambda ds: ds.batches(64, shuffle=True, rank=1, world_size=3),
    "split": lambda ds: ds.split([0.5, 0.5], by="chunk")[0].batches(64, shuffle=True),
    "sequences": lambda ds: ds.sequences(4, 4).batches(16, shuffle=True),
}


@pytest.mark.parametrize("size", ["10MiB", "24MiB", "44MiB", "1GiB"])
@pytest.mark.parametrize(
    ("source", "way"), [("hdf5", "shuffled"), *(("store", way) for way in LOADERS)]
)
def test_the_forecast_comes_true(sources, source, way, size):
    budget = MemoryBudget(size)
    ds = chunkflow.open_dataset(sources[source], memory_budget=budget)
    forecast = (loader := LOADERS[way](ds)).explain()
    assert (ds.stats.bytes_read, ds.stats.peak_bytes, loader.epoch) == (0, 0, 0)

    (reserved,) = {budget.reserved_bytes for _ in loader}
    assert reserved == forecast.window_bytes + forecast.queue_bytes + forecast.reading_bytes
    assert reserved + forecast.cache_bytes == forecast.budget_bytes == budget.nbytes

    first = asdict(ds.stats)
    assert sum(1 for _ in loader) == len(loader)
    later = {name: total - first[name] for name, total in asdict(ds.stats).items()}
    lookups = later["hits"] + later["misses"]
    assert forecast.hit_rate == pytest.approx(later["hits"] / lookups, abs=0.05)
    assert forecast.decodes == pytest.approx(later["decodes"], abs=0.05 * lookups)
    assert forecast.bytes_read == pytest.approx(later["bytes_read"], abs=0.05 * first["bytes_read"])
    assert (forecast.bytes_read == 0) == (later["bytes_read"] == 0)
    assert f"hit rate of {forecast.hit_rate:.0%}" in repr(forecast)


def test_a_long_epoch_is_judged_by_its_beginning(sources, monkeypatch):
    loader = chunkflow.open_dataset(sources["store"], memory_budget="10MiB").batches(64, True)
    whole = loader.explain()
    monkeypatch.setattr("chunkflow.batches.forecast._MOST_CHUNKS_PLANNED", 100)
    figures = [asdict(own) | {"chunks": 0} for own in (loader.explain(), whole)]
    assert figures[0] == pytest.approx(figures[1], rel=0.05)


def test_no_rows(ds):
    assert ds.subset([]).batches(8, shuffle=True).explain().bytes_read == 0


def test_a_pass_under_way_does_not_change_the_forecast(ds):
    before = (loader := ds.batches(8, shuffle=True)).explain()
    next(running := iter(loader))
    assert loader.explain() == before
    running.close()
