import threading

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.batches import schedule
from tests.helpers import assert_rows, assert_same, joined, write_hdf5


def order(loader):
    return joined(loader)["id"].tolist()


@settings(max_examples=60)
@given(
    use_store=st.booleans(),
    size=st.integers(3, 1200),
    window=st.none() | st.integers(1, 120),
    drop_last=st.booleans(),
    budget=st.sampled_from(["8MiB", "1GiB"]),
)
def test_every_row_comes_once_with_its_columns(
    store, hdf5, data, use_store, size, window, drop_last, budget
):
    ds = chunkflow.open_dataset(store if use_store else hdf5, memory_budget=budget)
    loader = ds.batches(
        size, shuffle=bool(window), shuffle_window=window, drop_last=drop_last, row_index="n"
    )
    batches = list(loader)
    full, rest = divmod(1003, size)
    assert [len(batch["id"]) for batch in batches] == [size] * full + [rest] * (
        rest and not drop_last
    )
    assert len(loader) == len(batches)
    for batch in batches:
        assert_rows(batch, data, batch["n"])
    rows = [row for batch in batches for row in batch["n"]]
    assert len(set(rows)) == len(rows)
    assert window or rows == list(range(len(rows)))


def test_columns_with_chunks_of_their_own(target):
    data = {}
    for name, chunks in {"id": (997,), "a": (64, 3), "b": (50, 10), "c": (7, 40)}.items():
        data[name] = np.arange(2000 * 40).reshape(2000, 40) if chunks[1:] else np.arange(2000)
        zarr.create_array(target, name=name, data=data[name], chunks=chunks)
    for cache in (True, False):
        epoch = joined(
            chunkflow.open_dataset(target).batches(99, True, shuffle_window=3, cache=cache)
        )
        assert sorted(epoch["id"]) == list(range(2000))
        assert_rows(epoch, data, epoch["id"])


def test_each_pass_is_the_next_epoch_and_any_can_be_repeated(ds):
    loader = ds.batches(64, shuffle=True, shuffle_window=8)
    iter(loader)
    first, second = order(loader), order(loader)
    assert first != second
    assert first == order(ds.batches(64, shuffle=True, shuffle_window=8))
    assert first != order(ds.batches(64, shuffle=True, shuffle_window=8, seed=1))
    loader.set_epoch(1)
    assert order(loader) == second


def test_the_order_owes_nothing_to_cores_cache_or_budget(store, monkeypatch):
    orders = []
    for cores, budget, cache in ((1, "1GiB", True), (8, "1GiB", False), (3, "400KiB", True)):
        monkeypatch.setattr(schedule, "core_count", lambda cores=cores: cores)
        ds = chunkflow.open_dataset(store, memory_budget=budget)
        orders.append(order(ds.batches(7, shuffle=True, shuffle_window=5, cache=cache)))
    assert orders[0] == orders[1] == orders[2]


def test_batches_of_sorted_data_span_all_of_it(ds):
    for batch in ds.batches(100, shuffle=True, shuffle_window=20, drop_last=True):
        assert set(batch["id"] // 251) == {0, 1, 2, 3}


def test_leaving_early_harms_no_later_epoch(store):
    budget = chunkflow.MemoryBudget("8MiB")
    loader = chunkflow.open_dataset(store, memory_budget=budget).batches(10, True, shuffle_window=4)
    threads = threading.active_count()
    for _ in loader:
        assert budget.reserved_bytes > 0
        break
    assert (budget.reserved_bytes, threading.active_count()) == (0, threads)
    assert "at epoch 1" in repr(loader)
    assert sorted(order(loader)) == list(range(1003))


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_belong_to_the_caller(tmp_path, shuffle):
    values = np.arange(4096 * 512).reshape(4096, 512)
    np.save(tmp_path / "in.npy", values)
    loader = chunkflow.open_dataset(tmp_path / "in.npy").batches(256, shuffle, row_index="n")
    kept = []
    for _ in range(2):
        for number, batch in enumerate(loader):
            assert_same(batch["data"], values[batch["n"]])
            if number % 2:
                kept.append((batch["data"][1:, :3], batch["n"][1:]))
            else:
                batch["data"][:] = -1
    for view, rows in kept:
        assert_same(view, values[rows, :3])


def test_a_transform_runs_on_other_threads_after_the_casts(ds, data):
    def transform(batch):
        return [batch["x"], batch["id"]], threading.current_thread()

    (x, number), thread = next(
        iter(ds.batches(8, dtypes={"x": "f2", "id": np.uint8}, transform=transform))
    )
    assert_same(x, data["x"][:8].astype("f2"))
    assert_same(number, np.arange(8, dtype="u1"))
    assert thread is not threading.current_thread()


def test_one_type_for_all_columns(ds):
    batch = next(iter(ds.batches(8, dtypes="float32", row_index="n")))
    assert [str(values.dtype) for values in batch.values()] == ["float32"] * 3 + ["int64"]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2**40 + 5, "i4"),
        (-1, "u8"),
        (2, "?"),
        (0.5, "i8"),
        (np.nan, "i8"),
        (2.0**63, "i8"),
        (1e300, "f4"),
        (10**6, "f2"),
    ],
)
def test_a_cast_never_changes_a_value_in_silence(tmp_path, value, dtype):
    source = write_hdf5(tmp_path / "in.h5", {"x": np.array([0, 1, 1, value])})
    batches = iter(chunkflow.open_dataset(source).batches(2, dtypes={"x": dtype}, transform=dict))
    assert next(batches)["x"].tolist() == [0, 1]
    with pytest.raises(ChunkflowError, match=r"column 'x' in rows 2 to 3: .* does not fit"):
        next(batches)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_failing_transform_names_the_rows_after_the_batches_before_it(ds, shuffle):
    def fail_on_500(batch):
        return 1 / int(500 not in batch["id"])

    expected = [batch["id"].tolist() for batch in ds.batches(7, shuffle)]
    position = next(number for number, rows in enumerate(expected) if 500 in rows)
    batches = iter(ds.batches(7, shuffle, transform=fail_on_500))
    assert [next(batches) for _ in range(position)] == [1] * position
    with pytest.raises(ChunkflowError, match="'id', 'nested/tokens', 'x'") as error:
        next(batches)
    assert (", ".join(map(str, expected[position])) if shuffle else "497 to 503") in str(
        error.value
    )
    assert isinstance(error.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"shuffle": True, "seed": None}, "seed must be"),
        ({"shuffle_window": 4}, "shuffle=True"),
        ({"row_index": "id"}, "no column has"),
        ({"transform": "log"}, "function"),
        ({"dtypes": {"y": "f4"}}, "No column matches 'y'"),
        ({"dtypes": {"x": "flaot"}}, "NumPy type"),
        ({"dtypes": {"x": "U3"}}, "Use a transform"),
    ],
)
def test_wrong_arguments_are_refused_when_the_loader_is_made(ds, options, message):
    with pytest.raises(ChunkflowError, match=message):
        ds.batches(**{"batch_size": 4, **options})
