"""Each kind of write, stopped at each kind of moment: what is there is the old or the new, whole.

A forked child does the writing. Python's audit events let it fail at its n-th change to the disk.
"""

import errno
import gc
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import threading
from pathlib import Path
from random import Random

import anndata
import h5py
import numpy as np
import psutil
import pytest
import scipy.sparse
import zarr

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.io.files import open_for_reading
from tests.helpers import run_python, snapshot, spelled, write_hdf5
from tests.science import dense, write_cells

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]

VALUES = np.random.default_rng(0).random((40, 1000))
MOMENTS = int(os.environ.get("CHUNKFLOW_FAULT_MOMENTS", 4))
LAYOUT = {"chunks": 10, "shards": 20}


def append(target, **options):
    with chunkflow.Writer(target, **options) as writer:
        writer.append({"x": VALUES[:25]})
        writer.copy(target.parent.parent / "new.h5", "x", "more/x")


def converter(**options):
    return lambda target: chunkflow.convert(target.parent.parent / "new.h5", target, **options)


# What each needs at the target, and the write.
WRITES = {
    "convert": (None, converter(**LAYOUT)),
    "shuffle": (None, converter(shuffle=True)),
    "pack": (None, converter(pack=True)),
    "overwrite": ("old.zarr", converter(overwrite=True, **LAYOUT)),
    "create": (None, append),
    "recreate": ("old.zarr", lambda target: append(target, overwrite=True)),
    "append": ("old.zarr", lambda target: append(target, mode="append")),
    "save": (None, lambda target: chunkflow.save({"x": VALUES}, target)),
    "add a root": ("saved.zarr", lambda target: chunkflow.save({"x": VALUES}, target, "new")),
    "replace a root": ("old.zarr", lambda target: chunkflow.save(VALUES, target, "r", "replace")),
    "replace all": ("saved.zarr", lambda target: chunkflow.save(VALUES, target, None, "replace")),
    "set_attrs": ("old.zarr", lambda target: chunkflow.set_attrs(target, {"a": "?" * 9000})),
    "export": (
        "new.h5",
        lambda target: chunkflow.export(target.parent.parent / "old.zarr", target, overwrite=True),
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    write_hdf5(folder / "new.h5", {"x": VALUES, "y": np.arange(40)})
    with chunkflow.Writer(folder / "old.zarr", **LAYOUT) as writer:
        writer.append({"x": -VALUES[:25]})
    chunkflow.save("old", folder / "old.zarr", "r")
    chunkflow.save("old", folder / "saved.zarr")
    return folder


def prepare(folder, before):
    shutil.rmtree(folder / "place", ignore_errors=True)
    (target := folder / "place" / "target").parent.mkdir()
    if before:
        (shutil.copytree if before.endswith(".zarr") else shutil.copy)(folder / before, target)
    return target


def state_of(target):
    """Return what a reader finds, or None if it is told that there is nothing whole."""
    try:
        found = chunkflow.load(target, ""), chunkflow.open_mapping(target, "").attrs
    except ChunkflowError as error:
        assert str(target) in str(error)  # noqa: PT017
        return None
    assert target.is_file() or chunkflow.verify(target).problems == []
    return list(map(spelled, found))


def changes_the_disk(event, arguments):
    if event == "open":
        return not isinstance(arguments[0], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    return event in ("os.mkdir", "os.remove", "os.rename", "os.rmdir")


def in_child(write, target, fault=lambda number, event: None, largest_file=None):
    """Return the number of changes and the error's message, or None if the child was killed."""

    def run():
        numbers, message = itertools.count(), None
        sys.dont_write_bytecode = True
        if largest_file:
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
        sys.addaudithook(lambda e, a: changes_the_disk(e, a) and fault(next(numbers), e))
        try:
            write(target)
        except ChunkflowError as error:
            message = str(error)
        results.put((next(numbers), message))

    context = multiprocessing.get_context("fork")
    results, child = context.SimpleQueue(), context.Process(target=run)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return None if child.exitcode else results.get()


def killed_at(moment):
    return lambda number, _: number == moment and os.kill(os.getpid(), signal.SIGKILL)


def failing_from(moment, code, events=("open", "os.mkdir", "os.remove", "os.rename", "os.rmdir")):
    def fault(number, event):
        if number >= moment and event in events:
            raise OSError(code, os.strerror(code))

    return fault


@pytest.mark.parametrize("kind", WRITES)
def test_a_kill_or_a_full_disk(folder, kind):
    (before, write), random = WRITES[kind], Random(kind)
    old = state_of(target := prepare(folder, before))
    write(target)  # here, so that no child has to import anything
    new = state_of(target)
    count, _ = in_child(write, prepare(folder, before))
    assert old != new == state_of(target)

    moments = random.sample(range(count), min(count, MOMENTS))
    faults = [{"fault": killed_at(moment)} for moment in moments]
    faults += [{"fault": failing_from(m, errno.ENOSPC, ("open", "os.mkdir"))} for m in moments[::2]]
    for fault in [*faults, {"largest_file": random.randrange(100, 8000)}]:
        result = in_child(write, prepare(folder, before), **fault)
        found = state_of(target)
        if result and result[1]:
            assert str(target.parent) in result[1]
            assert "space" in result[1]
        # Between the two renames of a swap, the old store waits beside its place.
        is_swapping = result is None and not target.exists() and any(target.parent.glob("*-old"))
        assert found in ((new,) if result and not result[1] else (old, new)) or is_swapping
        if found != new:
            write(target)
            assert state_of(target) == new
            assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize("kind", WRITES)
def test_a_read_only_target(folder, kind):
    """Permissions do not bind root, so every change fails here as it does on such a disk."""
    before, write = WRITES[kind]
    files = snapshot((target := prepare(folder, before)).parent)
    _, message = in_child(write, target, failing_from(0, errno.EROFS))
    assert f"Cannot write {target}: Read-only file system" in message
    assert snapshot(target.parent) == files


def test_a_store_that_may_not_be_deleted_is_not_replaced(hdf5, target, monkeypatch):
    chunkflow.convert(hdf5, target)
    files = snapshot(target.parent)
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != target / "x" / "c")
    with pytest.raises(ChunkflowError, match="Permission denied"):
        chunkflow.convert(hdf5, target, overwrite=True, include="id")
    assert snapshot(target.parent) == files


FEW_FILES = """if True:
    import resource, sys, chunkflow
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    sources, target = sys.argv[1:]
    chunkflow.convert(sources, target, chunks=1, shards=1)
    assert chunkflow.verify(target)
    for source in (sources, target):
        loader = chunkflow.open_dataset(source).batches(64, shuffle=True, row_index="row")
        print(sum((batch["data"] == batch["row"]).sum() for batch in loader))
"""


@pytest.mark.parametrize(("suffix", "count"), [(".h5", 300), (".npy", 2000), (".zarr", 300)])
def test_more_sources_and_shards_than_may_be_open(tmp_path, target, suffix, count):
    (tmp_path / "in").mkdir()
    for number in range(count):
        path = tmp_path / "in" / f"{number}{suffix}"
        if suffix == ".h5":
            with h5py.File(path, "w") as file:
                file.create_dataset("data", data=[number], compression="lzf")
        elif suffix == ".npy":
            np.save(path, [number])
        else:
            zarr.create_array(path, data=np.array([number]))
    result = run_python("-c", FEW_FILES, tmp_path / "in" / "*", target)
    assert (result.stderr, result.stdout.split()) == ("", [str(count)] * 2)


@pytest.mark.parametrize("budget", ["8MiB", "256MiB"])
@pytest.mark.parametrize("kind", ["rows", "box", "patches", "sparse rows"])
def test_a_read_holds_few_files_open(tmp_path, target, monkeypatch, kind, budget):
    values = np.arange(1, 1201, dtype="f4").reshape(600, 2)
    if kind == "sparse rows":
        cells = anndata.AnnData(scipy.sparse.csr_matrix(values))
        source, layout = write_cells(tmp_path / "in.h5ad", cells), {"chunks": 2, "shards": 2}
    else:
        source = write_hdf5(tmp_path / "in.h5", {"X": values})
        layout = dict.fromkeys(("chunks", "shards"), (1, 2 if kind == "rows" else 1))
    chunkflow.convert(source, target, **layout)
    numbers = []

    def noting(*arguments):
        numbers.append(number := open_for_reading(*arguments))  # the lowest that is free
        return number

    monkeypatch.setattr("chunkflow.store.read.folder.open_for_reading", noting)
    ds = chunkflow.open_dataset(target, columns="X", memory_budget=budget, decode=True)
    if kind == "box":
        assert np.array_equal(ds["X"][:, 1].compute(), values[:, 1])
    else:
        ds = ds.patches((1, 1)) if kind == "patches" else ds
        found = np.concatenate([dense(batch["X"]) for batch in ds.batches(600)])
        assert np.array_equal(found.reshape(values.shape), values)
    assert max(numbers) - psutil.Process().num_fds() < 150


@pytest.mark.parametrize("source", ["store", "hdf5"])
def test_200_epochs_with_early_breaks_leak_nothing(request, source):
    budget, random, process = chunkflow.MemoryBudget("1200KiB"), Random(0), psutil.Process()
    ds = chunkflow.open_dataset(request.getfixturevalue(source), memory_budget=budget)
    loader = ds.batches(100, shuffle=True, transform=lambda batch: batch["id"])

    def held_after(epochs):
        for _ in range(epochs):
            last = random.choice([0, random.randrange(len(loader)), None])
            for step, _ in enumerate(loader):
                if step == last:
                    break
        # All of that is free without the help of the garbage collector.
        counts = threading.active_count(), process.num_fds(), budget.reserved_bytes
        gc.collect()
        return counts, sys.getallocatedblocks()

    (counts, blocks), (later_counts, later_blocks) = held_after(20), held_after(200)
    assert all(later <= first for later, first in zip(later_counts, counts, strict=True))
    assert later_blocks - blocks < 200
    assert (loader.epoch, budget.reserved_bytes) == (220, 0)
