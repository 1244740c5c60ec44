"""Real processes: fork, spawn, Dask workers, kills and Ctrl-C."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys

import pytest

import chunkflow
from tests.forks import assert_a_fork_ends, in_a_fork
from tests.helpers import assert_rows, assert_same, joined, read_with_zarr, run_python

pytestmark = pytest.mark.slow

ENDLESS_READER = """
import sys, chunkflow
loader = chunkflow.open_dataset(sys.argv[1]).batches(10, shuffle=True, cache=False)
print(flush=True)
while True:
    list(loader)
"""

STUCK_TRANSFORM = """
import os, signal, sys, threading, chunkflow
signal.signal(signal.SIGINT, signal.default_int_handler)
def stuck(batch):
    if batch["id"][0] == 0:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    threading.Event().wait()
list(chunkflow.open_dataset(sys.argv[1]).batches(10, transform=stuck))
"""


def read_everything(loader, partition, lazy, results):
    results.put((joined(loader), partition.load(), lazy.compute(scheduler="synchronous")))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("source", ["store", "hdf5"])
def test_a_child_reads_while_its_parent_is_in_mid_epoch(request, data, source, method):
    ds = chunkflow.open_dataset(request.getfixturevalue(source))
    loader = ds.batches(10, shuffle=True, shuffle_window=2)
    context = multiprocessing.get_context(method)
    results, in_parent = context.Queue(), iter(loader)
    next(in_parent)
    for partition in ds.partitions(2):
        partition.load()
        child = context.Process(target=read_everything, args=(loader, partition, ds["x"], results))
        child.start()
        epoch, loaded, computed = results.get(timeout=60)
        child.join()
        break
    assert epoch["id"].tolist() == joined(loader)["id"].tolist()
    assert_rows(epoch, data, epoch["id"])
    assert_rows(loaded, data, partition.rows)
    assert_same(computed, data["x"])
    assert sum(len(batch["id"]) for batch in in_parent) == 993


@pytest.mark.parametrize(
    ("begin", "can_go_on"),
    [
        (lambda ds: iter(ds.batches(10)), False),
        (lambda ds: ds.map_partitions(dict, rows=10), False),
        (lambda ds: (part.load() for part in ds.partitions(rows=10)), True),
    ],
)
def test_a_forked_child_goes_on_with_a_pass_or_is_told_to_begin_its_own(ds, begin, can_go_on):
    assert_a_fork_ends(lambda: begin(ds), can_go_on=can_go_on)


def test_a_forked_child_cannot_use_its_parent_s_writer(target):
    def in_child():
        for call in (lambda: writer.append({"x": [9]}), writer.commit, writer.close):
            with pytest.raises(chunkflow.ChunkflowError, match="only in the process that made it"):
                call()

    with chunkflow.Writer(target, chunks=2, shards=100) as writer:
        writer.append({"x": range(5)})
        in_a_fork(in_child)
        writer.append({"x": [5]})
    assert read_with_zarr(target, "x").tolist() == list(range(6))


def test_a_forked_child_that_exits_leaves_its_parent_s_writer_alone(target):
    script = """if True:
        import os, sys, time, chunkflow
        def write():
            with chunkflow.Writer(sys.argv[1], chunks=10, shards=1000) as writer:
                writer.append({"x": range(55)})
                time.sleep(0.2)  # for the first chunks to reach a file's buffer
                os.wait() if os.fork() else sys.exit()
                writer.append({"x": range(55, 100)})
        write()
    """
    assert run_python("-W", "ignore::DeprecationWarning", "-c", script, target).stderr == ""
    assert read_with_zarr(target, "x").tolist() == list(range(100))


def test_pickles_are_small_and_copies_share_one_budget(store, hdf5):
    for source in (store, hdf5):
        budget = chunkflow.MemoryBudget()
        ds = chunkflow.open_dataset(source, memory_budget=budget)
        list(ds.batches(100))
        for thing in (ds, ds.batches(4, shuffle=True), ds.partitions(3)[1], ds["x"]):
            assert len(pickle.dumps(thing)) < 4000
        cached, copy = budget.cached_bytes, pickle.loads(pickle.dumps(ds))
        copy.take([0])
        assert budget.cached_bytes > cached


def test_a_killed_run_does_not_disturb_another(store, ds):
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS_READER, store], stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        batches = iter(ds.batches(10, shuffle=True, shuffle_window=4))
        first = next(batches)
        other.kill()
    assert sorted(joined([first, *batches])["id"]) == list(range(1003))


def test_ctrl_c_does_not_wait_for_a_stuck_transform(store):
    result = run_python("-c", STUCK_TRANSFORM, store)
    assert result.returncode == -signal.SIGINT
    assert result.stderr.endswith("KeyboardInterrupt\n")


def test_a_process_exits_with_an_iterator_still_open(hdf5):
    script = (
        "import sys, chunkflow; it = iter(chunkflow.open_dataset(sys.argv[1]).batches(1)); next(it)"
    )
    result = run_python("-c", script, hdf5)
    assert (result.returncode, result.stderr) == (0, "")


def test_libraries_are_imported_only_when_used(store):
    script = (
        "import sys, chunkflow.cli.main\n"
        "heavy = {'numpy', 'zarr', 'h5py', 'dask', 'xarray'}\n"
        "loaded = lambda: print(*sorted(heavy & set(sys.modules)))\n"
        "loaded(); list(chunkflow.open_dataset(sys.argv[1]).batches(99)); loaded()"
    )
    assert run_python("-c", script, store).stdout == "\nnumpy zarr\n"


@pytest.mark.extras
@pytest.mark.skipif("CHUNKFLOW_OTHER_PYTHON" not in os.environ, reason="`make test-all` runs it")
def test_another_release_of_zarr_reads_our_stores_and_we_read_its(tmp_path):
    other = os.environ["CHUNKFLOW_OTHER_PYTHON"]
    for number, (writer, reader) in enumerate([(sys.executable, other), (other, sys.executable)]):
        for python, step in ((writer, "write"), (reader, "read")):
            result = run_python("-m", "tests.exchange", step, tmp_path / str(number), python=python)
            assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("package", ["torch", "tensorflow"])
def test_a_missing_framework_is_named_with_its_install_command(store, package):
    script = (
        f"import sys, chunkflow; sys.modules[{package!r}] = None\n"
        f"chunkflow.open_dataset(sys.argv[1]).batches(1).to_{package}()"
    )
    assert run_python("-c", script, store).stderr.endswith(f"Run `pip install {package}`.\n")


def test_nothing_needs_what_only_linux_has(hdf5, tmp_path):
    script = """if True:
        import os, sys, mmap, multiprocessing, h5py, zarr
        for name in "fork register_at_fork pread preadv posix_fadvise sched_getaffinity".split():
            delattr(os, name)
        del mmap.MADV_HUGEPAGE
        os.supports_dir_fd.clear()

        def refuse_proc(event, arguments):
            if event == "open" and str(arguments[0]).startswith("/proc"):
                raise FileNotFoundError(arguments[0])

        sys.addaudithook(refuse_proc)
        import chunkflow
        source, store = sys.argv[1:]
        for compression in ("none", "lz4"):
            chunkflow.convert(source, store, chunks=10, compression=compression, overwrite=True)
            assert chunkflow.verify(store, source)
            for path in (source, store):
                print(sum(b["id"].sum() for b in chunkflow.open_dataset(path).batches(9, True)))
        chunkflow.save({"x": 1}, store, "saved")
        print(chunkflow.load(store, "saved/x"))
    """
    result = run_python("-c", script, hdf5, tmp_path / "out.zarr")
    assert (result.stderr, result.stdout.split()) == ("", ["502503"] * 4 + ["1"])
