from concurrent.futures import ThreadPoolExecutor

import pytest

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.reading.reader import Reader
from tests.helpers import assert_rows, assert_same


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({"count": 4}, [250, 251, 251, 251]),
        ({"rows": 400}, [400, 400, 203]),
        ({"nbytes": "300kB"}, [460, 460, 83]),
        ({}, [1003]),
    ],
)
def test_partitions_hold_every_row_once(ds, data, options, lengths):
    parts = ds.partitions(**options)
    assert [len(part.rows) for part in parts] == lengths
    assert (len(parts), ds.stats.bytes_read) == (len(lengths), 0)
    assert [row for part in parts for row in part.rows] == list(range(1003))
    for part in parts:
        loaded = part.load()
        assert_rows(loaded, data, part.rows)
        assert part.nbytes == sum(values.nbytes for values in loaded.values())
        assert_same(part["x"].compute(), loaded["x"])


def test_partitions_are_sized_from_the_budget(store):
    ds = chunkflow.open_dataset(store, memory_budget="1MiB")
    assert sum(len(part.load()["id"]) for part in ds.partitions()) == 1003
    assert 2**16 < ds.partitions()[0].nbytes <= 2**20 / 6
    assert ds.stats.peak_bytes <= 2**20


def test_shuffled_partitions(ds):
    def starts(**options):
        return [part.rows.start for part in ds.partitions(20, **options)]

    assert sorted(starts(shuffle=True)) == starts() != starts(shuffle=True)
    assert starts(shuffle=True) == starts(shuffle=True) != starts(shuffle=True, seed=1)


def test_loading_one_starts_reading_the_next(ds, monkeypatch):
    started, start = [], Reader.start
    monkeypatch.setattr(
        Reader,
        "start",
        lambda self, rows, workers: (started.append(rows.start), start(self, rows, workers))[1],
    )
    seen = []
    for part in ds.partitions(rows=400):
        part.load()
        seen.append(list(started))
    assert seen == [[0, 400], [0, 400, 800], [0, 400, 800]]


def test_loading_twice_out_of_turn_or_on_other_threads(store, data):
    budget = chunkflow.MemoryBudget()
    parts = chunkflow.open_dataset(store, memory_budget=budget).partitions(9)
    for number, part in enumerate(parts):
        for _ in range(number % 3):
            loaded = part.load()
            assert_rows(loaded, data, part.rows)
            loaded["x"][:] = 0
        if number == 7:
            break
    assert budget.reserved_bytes == 0
    with ThreadPoolExecutor(2) as threads:
        for part, loaded in zip(parts, threads.map(lambda part: part.load(), parts), strict=True):
            assert_rows(loaded, data, part.rows)
    assert (parts[-1].rows.stop, len(parts[2:5])) == (1003, 3)


@pytest.mark.parametrize(
    "options", [{"count": 0}, {"rows": -1}, {"nbytes": "big"}, {"count": 2, "rows": 2}]
)
def test_wrong_arguments(ds, options):
    with pytest.raises(ChunkflowError, match=next(iter(options))):
        ds.partitions(**options)
