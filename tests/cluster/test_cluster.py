"""A real Dask cluster on loopback: worker processes that cache, die and join."""

import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from itertools import islice

import h5py
import numpy as np
import pytest
import zarr
from distributed import Client, get_worker

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.cluster.executor import WorkerChooser
from chunkflow.dataset import mapping
from chunkflow.store.spec.shards import ShardWriter
from tests.forks import assert_a_fork_ends
from tests.helpers import (
    assert_rows,
    assert_same,
    flat,
    flip,
    ids,
    joined,
    run_python,
    shard_files,
    snapshot,
    stamp_alike,
    write_hdf5,
)
from tests.servers import SECRET

pytestmark = pytest.mark.slow

EVERY_ROW = list(range(1003))
LAYOUT = {"chunks": 10, "shards": 50}


def until(condition):
    while not condition():  # the test's timeout ends this
        time.sleep(0.02)


def die_once(flag):
    """Kill the first worker that gets here."""
    try:
        flag.touch(exist_ok=False)
    except FileExistsError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


def shards_of(store):
    return {path.relative_to(store): path.read_bytes() for path in shard_files(store)}


@pytest.fixture(params=["threads", "cluster"])
def either(request):
    return request.getfixturevalue("client") if request.param == "cluster" else None


def test_partitions_are_mapped_in_order(either, store, hdf5, data):
    for source in (store, hdf5):
        ds = chunkflow.open_dataset(source)
        assert_rows(joined(ds.map_partitions(dict, either)), data, EVERY_ROW)
    picked = ds.sequences(3, 5).subset([7, 0, 7])
    assert ids(picked.map_partitions(dict, either, rows=2)) == [
        [[35, 36, 37], [0, 1, 2]],
        [[35, 36, 37]],
    ]
    assert list(ds.subset([]).map_partitions(dict, either)) == []


def started(folder, count):
    """Wait for some tasks to leave their marks, give any others time to, and return all."""
    until(lambda: len(list(folder.iterdir())) >= count)
    time.sleep(0.2)
    return sorted(int(path.name) for path in folder.iterdir())


def test_few_partitions_are_in_flight_and_an_error_names_its_rows(
    either, ds, tmp_path, monkeypatch
):
    def note(part):
        (tmp_path / str(part["id"][0])).touch()
        return int(part["id"][0]) // int(500 not in part["id"])

    monkeypatch.setattr(mapping, "core_count", lambda: 2)  # as many threads as the cluster has
    monkeypatch.setattr("chunkflow.cluster.executor._MOST_ITEMS", 1)  # as for a slow function
    results = ds.map_partitions(note, either, rows=10)
    assert not any(tmp_path.iterdir())
    assert next(results) == 0
    assert started(tmp_path, 4) == [0, 10, 20, 30]  # two for each thread
    assert list(islice(results, 49)) == list(range(10, 500, 10))
    assert started(tmp_path, 53) == list(range(0, 530, 10))
    with pytest.raises(ChunkflowError, match=r"ZeroDivisionError.* rows 500 to 509") as error:
        next(results)
    assert isinstance(error.value.__cause__, ZeroDivisionError)


def test_the_workers_caches_add_up_and_stats_sum_over_them(client, tmp_path):
    client.restart()  # an earlier test's larger budget may last a few seconds more
    source = write_hdf5(tmp_path / "in.h5", {"x": np.arange(5_000_000)})
    store = chunkflow.convert(source, tmp_path / "out.zarr", compression="none").target
    budget = chunkflow.MemoryBudget("28MB")  # for 40 MB
    ds = chunkflow.open_dataset(store, memory_budget=budget)
    first = list(ds.map_partitions(lambda _: get_worker().name, client))
    read = ds.stats.bytes_read
    assert list(ds.map_partitions(lambda _: get_worker().name, client)) == first
    assert (len(set(first)), budget.cached_bytes) == (2, 0)
    assert 40e6 <= read == ds.stats.bytes_read
    assert 40e6 < ds.stats.peak_bytes <= 2 * budget.nbytes


def test_a_worker_s_budget_stays_clear_of_its_pause_and_is_freed_with_the_dataset(client, store):
    def on_workers(read):
        return client.run(
            lambda dask_worker: read(
                sys.modules["chunkflow.cluster.worker_state"]._residents[dask_worker].ledger
            )
        ).values()

    ds = chunkflow.open_dataset(store, memory_budget="100GiB")
    list(ds.map_partitions(len, client))
    assert all(0.1 < limit / 2**31 < 0.5 for limit in on_workers(lambda ledger: ledger.limit))
    assert all(on_workers(lambda ledger: ledger.cached))
    client.run(gc.disable)  # as good as so, on a worker with nothing to do
    with pytest.raises(ChunkflowError, match="ZeroDivisionError"):
        list(ds.map_partitions(lambda _: 1 / 0, client))
    del ds
    until(lambda: (gc.collect(), not any(on_workers(lambda ledger: ledger.cached)))[1])
    client.run(gc.enable)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (64, {"row_index": "n", "dtypes": {"x": "f8"}}),
        (
            37,
            {
                "shuffle": True,
                "shuffle_window": 8,
                "transform": lambda batch: {**batch, "sum": batch["x"].sum()},
            },
        ),
        (
            300,
            {"shuffle": True, "shuffle_window": 3, "rank": 1, "world_size": 2, "transform": dict},
        ),
        (50, {"shuffle": True, "shuffle_window": 20, "weights": "id", "drop_last": True}),
    ],
)
def test_batches_are_those_of_a_run_without_a_client(client, ds, size, options):
    part = ds.sequences(3) if size == 37 else ds
    local, remote = part.batches(size, **options), part.batches(size, **options, client=client)
    for _ in range(2):
        for expected, found in zip(local, remote, strict=True):
            assert_rows(found, {name: np.asarray(values) for name, values in expected.items()}, ...)
            found["id"][:] = -1
    begun = ids(islice(remote, 1))
    resumed = (
        pickle.loads(pickle.dumps(part.batches(size, **options, client=client)))
        if size == 64
        else remote
    )
    resumed.load_state_dict(remote.state_dict())
    assert begun + ids(resumed) == ids(local)


def test_transforms_run_on_the_workers_and_wait_for_the_trainer(client, ds, tmp_path):
    def transform(batch):
        (tmp_path / str(batch["id"][0])).touch(exist_ok=False)
        return get_worker().address, batch["id"].tolist()

    options = {"shuffle": True, "shuffle_window": 1, "drop_last": True}
    part = ds.subset(range(1000))  # so that each window is two whole batches
    expected = ids(part.batches(5, **options))
    batches = iter(part.batches(5, **options, transform=transform, client=client))
    taken = [next(batches)]
    # Three batches are fetched, which are of two windows, and three more windows are under way.
    assert started(tmp_path, 10) == sorted(rows[0] for rows in expected[:10])
    taken += islice(batches, 100)
    assert started(tmp_path, 110) == sorted(rows[0] for rows in expected[:110])
    workers, rows = zip(*taken, *batches, strict=True)
    assert list(rows) == expected
    assert Counter(workers) == dict.fromkeys(client.nthreads(), 100)


def test_a_forked_child_is_told_to_begin_its_own_pass(client, ds):
    assert_a_fork_ends(lambda: ds.map_partitions(dict, client, rows=100), can_go_on=False)
    assert_a_fork_ends(lambda: iter(ds.batches(99, transform=dict, client=client)), can_go_on=False)


def test_a_worker_killed_in_mid_epoch_loses_no_row(client, ds, tmp_path):
    def fatal(flag):
        def function(batch):
            if 500 in batch["id"]:
                die_once(flag)
            return batch

        return function

    options = {"shuffle": True, "shuffle_window": 5}
    loader = ds.batches(20, **options, transform=fatal(tmp_path / "a"), client=client)
    assert ids(loader) == ids(ds.batches(20, **options))
    client.wait_for_workers(2)
    assert flat(ids(ds.map_partitions(fatal(tmp_path / "b"), client))) == EVERY_ROW
    assert len(list(tmp_path.iterdir())) == 2


def test_workers_that_join_share_the_work_and_the_rest_stays_at_home():
    def deal(threads):
        dealer = WorkerChooser(homes)
        return [dealer.worker_for(key, threads) for key in range(60)]

    homes = {}
    before, after = deal({"a": 1, "b": 1}), deal({"a": 1, "b": 1, "c": 2})
    assert deal({"c": 2, "b": 1, "a": 1}) == after
    assert all(new in (old, "c") for old, new in zip(before, after, strict=True))
    assert Counter(after)["c"] >= 27
    assert all(len(set(after[start : start + 8])) == 3 for start in range(52))
    assert Counter(deal({"b": 1, "c": 2, "d": 1}))["d"] >= 13


@pytest.mark.parametrize("options", [{}, {"shuffle": True}])
def test_a_conversion_writes_the_store_of_a_local_run(client, tmp_path, options, monkeypatch):
    stamp_alike(monkeypatch)
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        file.create_dataset(
            "crossing", data=np.arange(20_000).reshape(500, 40), chunks=(500, 1), compression="gzip"
        )
        file["text"], file["scalar"] = [b"caf\xe9", *[b"row"] * 499], 3
        file["table"] = np.rec.fromarrays([np.arange(500), np.arange(500) / 2])
    local, remote = tmp_path / "local.zarr", tmp_path / "remote.zarr"
    chunkflow.convert(source, local, **LAYOUT, **options)
    chunkflow.convert(source, remote, **LAYOUT, **options, client=client)
    assert snapshot(remote) | {"zarr.json": None} == snapshot(local) | {"zarr.json": None}
    assert chunkflow.verify(remote, source, client=client).problems == []
    with h5py.File(source, "r+") as file:  # no worker has kept it open
        file["crossing"][77, 3] = -1
    flip(shard_files(remote / "text")[2], 3)
    problems = chunkflow.verify(remote, source, client=client).problems
    assert (len(problems), problems) == (2, chunkflow.verify(remote, source).problems)


def before_each_chunk(action):
    """Return what makes a worker call `action` whenever it adds a chunk to a shard."""

    def patch():
        add = vars(ShardWriter).get("plain_add") or ShardWriter.add
        ShardWriter.plain_add, ShardWriter.add = add, lambda *a: (action(a[0]), add(*a))

    return patch


@pytest.fixture
def patch_workers(client):
    yield lambda action: client.run(before_each_chunk(action))
    client.run(before_each_chunk(lambda _: None))


def test_a_worker_killed_in_mid_conversion_leaves_a_sound_store(
    client, patch_workers, hdf5, tmp_path, target
):
    flag = tmp_path / "killed"
    patch_workers(
        lambda writer: writer.nbytes and "x/c/7" in str(writer._file._path) and die_once(flag)
    )
    report = chunkflow.convert(hdf5, target, **LAYOUT, client=client)
    assert flag.exists()
    assert report.files == sum(path.is_file() for path in target.rglob("*"))
    assert chunkflow.verify(target, hdf5).problems == []


def test_a_stopped_conversion_resumes_and_its_late_tasks_write_nothing(
    client, patch_workers, data, tmp_path, target, monkeypatch
):
    hdf5 = write_hdf5(tmp_path / "in.h5", data)  # with no chunks, each shard is an item
    monkeypatch.setattr("chunkflow.cluster.executor._MOST_ITEMS", 1)

    def fail_or_linger(writer):
        if "x/c/7/" in str(writer._file._path):
            until((tmp_path / "lingering").exists)
            raise OSError(28, "No space left on device")
        if "x/c/8/" in str(writer._file._path):
            (tmp_path / "lingering").touch()
            until((tmp_path / "go on").exists)

    patch_workers(fail_or_linger)
    with pytest.raises(ChunkflowError, match="Free some space"):
        chunkflow.convert(hdf5, target, **LAYOUT, client=client)
    stopped = shards_of(target)
    (tmp_path / "go on").touch()
    until(
        lambda: not any(client.run(lambda dask_worker: dask_worker.state.executing_count).values())
    )
    assert shards_of(target) == stopped
    patch_workers(lambda _: None)
    assert (
        chunkflow.convert(hdf5, target, **LAYOUT, client=client).reused_shards == len(stopped) > 20
    )
    assert chunkflow.verify(target, hdf5).problems == []


@pytest.mark.parametrize("hidden", ["data.h5", "out.zarr"])
def test_a_path_that_a_worker_cannot_see_is_named_before_any_work(client, hdf5, target, hidden):
    def hide(name):
        os.plain_access = access = getattr(os, "plain_access", os.access)
        os.access = lambda path, mode, **options: (
            name not in str(path) and access(path, mode, **options)
        )

    client.run(hide, hidden, workers=list(client.nthreads())[:1])
    try:
        with pytest.raises(ChunkflowError, match=f"1 worker .* cannot see .*{hidden}"):
            chunkflow.convert(hdf5, target, client=client)
    finally:
        client.run(hide, "\0")
    assert not target.exists()


def test_what_cannot_run_on_a_cluster_is_explained(cluster, client, ds):
    lock = threading.Lock()
    with pytest.raises(ChunkflowError, match="cannot be sent to the workers"):
        list(ds.map_partitions(lambda _: lock, client))
    for wrong, message in (
        (cluster, "distributed.Client"),
        (" ", "is empty"),
        ("nonsense://x", "No Dask"),
    ):
        with pytest.raises(ChunkflowError, match=message):
            list(ds.map_partitions(len, wrong))
    with Client(cluster, set_as_default=False) as closing:
        loader = ds.batches(8, client=closing)
    with pytest.raises(ChunkflowError, match="client is closed"):
        list(loader)


def test_dask_and_xarray_views_compute_on_the_cluster(client, store, hdf5, data):
    for source in (store, hdf5):
        ds = chunkflow.open_dataset(source)
        assert_same(ds["x"].compute(), data["x"])
        assert ds.to_xarray()["id"].sum().compute() == sum(EVERY_ROW)


def test_the_commands_work_with_dask_s_own(hdf5, tmp_path, target):
    meeting = [
        "--scheduler-file",
        tmp_path / "scheduler.json",
        "--host",
        "127.0.0.1",
        "--no-dashboard",
    ]
    meeting += ["--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--port", "0"], ["worker", "--no-nanny", "--nthreads", "2"]]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *command, *meeting], stderr=subprocess.DEVNULL
        )
        for command in commands
    ]
    try:
        until(lambda: meeting[1].exists() and meeting[1].read_text().endswith("}"))
        scheduler = "--scheduler", json.loads(meeting[1].read_text())["address"]
        assert run_python("-m", "chunkflow", "convert", hdf5, target, *scheduler).returncode == 0
        assert "matches" in run_python("-m", "chunkflow", "verify", target, hdf5, *scheduler).stdout
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_workers_convert_verify_and_read_in_s3_and_log_no_credentials(client, bucket, hdf5):
    source, url = bucket.upload(hdf5), f"{bucket.url}/out.zarr"
    for options in ({"shuffle": True}, {"overwrite": True}):
        report = chunkflow.convert(
            source, url, shards=500, **options, client=client, **bucket.access
        )
        assert chunkflow.verify(url, source, client=client, **bucket.access).problems == []
        assert len(bucket.contents("out.zarr/")) == report.files
    ds = chunkflow.open_dataset(url, **bucket.access)
    assert ids(ds.batches(99, True, client=client)) == ids(ds.batches(99, True))
    assert ds["id"].sum().compute() == sum(ds.map_partitions(lambda p: p["id"].sum(), client))
    bucket.proxy.fault = lambda request: 403 if "/c/" in request.path else None
    with pytest.raises(ChunkflowError, match=r"On worker .* credentials"):
        list(chunkflow.open_dataset(url, **bucket.access).map_partitions(len, client))
    tasks = client.run_on_scheduler(
        lambda dask_scheduler: str([t.run_spec for t in dask_scheduler.tasks.values()])
    )
    assert SECRET not in str([client.get_worker_logs(), client.get_scheduler_logs(), tasks])


def test_a_target_in_this_process_s_memory_is_refused(client, hdf5):
    for target in (zarr.storage.MemoryStore(), "memory://out.zarr"):
        with pytest.raises(ChunkflowError, match="cannot see"):
            chunkflow.convert(hdf5, target, client=client)


def test_a_worker_with_another_release_is_named_and_gets_no_task(client, ds):
    def pretend(release):
        sys.modules["chunkflow"].__version__ = release

    list(chunkflow.open_dataset(ds._table.files[0]).map_partitions(len, client))
    client.run(pretend, "0.0", workers=list(client.nthreads())[:1])
    try:
        with pytest.raises(ChunkflowError, match=r"1 worker .* has chunkflow 0\.0"):
            list(ds.map_partitions(len, client))
    finally:
        client.run(pretend, chunkflow.__version__)


def test_the_tasks_of_a_paused_worker_go_to_another(client, ds):
    def pause_at(fraction, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = fraction

    results = ds.map_partitions(lambda part: part["id"].tolist(), client)
    begun, paused = next(results), list(client.nthreads())[:1]
    client.run(pause_at, 1e-6, workers=paused)
    try:
        until(lambda: len(client.sync(client.scheduler.ncores_running)) == 1)
        assert flat([begun, *results]) == EVERY_ROW
    finally:
        client.run(pause_at, 0.8)
        until(lambda: len(client.sync(client.scheduler.ncores_running)) == 2)


def test_batches_that_span_windows_are_transformed_on_all_workers(client, ds):
    options = {"shuffle_window": 2, "transform": lambda _: get_worker().name, "client": client}
    assert len(set(ds.batches(100, True, **options))) == 2
