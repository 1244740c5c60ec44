"""Nothing that is not the store is deleted, and no unfinished store is read."""

import errno
import resource
import shutil
import signal
import threading

import numpy as np
import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.store.spec.shards import ShardWriter
from tests.helpers import assert_rows, run_python, snapshot, write_hdf5

KILL_AT = """
import os, pathlib, signal, sys, chunkflow
method, count = sys.argv[3], iter(range(int(sys.argv[4]), -9999, -1))
real = getattr(pathlib.Path, method)
def fatal(*arguments):
    if next(count) <= 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*arguments)
setattr(pathlib.Path, method, fatal)
chunkflow.convert(sys.argv[1], sys.argv[2], chunks=10, shards=100, overwrite=True)
"""


def convert_killed(source, target, method, after_calls):
    assert (
        run_python("-c", KILL_AT, source, target, method, after_calls).returncode == -signal.SIGKILL
    )


def assert_holds(store, data):
    assert_rows(chunkflow.open_dataset(store).take(slice(None)), data, slice(None))


@pytest.fixture
def old(tmp_path, target):
    arrays = {"old": np.arange(5)}
    chunkflow.convert(write_hdf5(tmp_path / "old.h5", arrays), target)
    return arrays


def test_a_store_is_replaced_only_when_asked(hdf5, tmp_path, target, data, old):
    with pytest.raises(ChunkflowError, match=r"already exists.*overwrite"):
        chunkflow.convert(hdf5, target)
    assert_holds(target, old)
    chunkflow.convert(hdf5, target, overwrite=True)
    assert_holds(target, data)
    assert {path.name for path in tmp_path.iterdir()} == {"old.h5", "out.zarr"}
    assert not (target / "old").exists()


@pytest.mark.parametrize("version", [2, 3])
def test_another_programs_store_can_be_replaced(hdf5, target, data, version):
    zarr.create_array(target, name="g/a", data=np.ones((4, 4)), chunks=(2, 2), zarr_format=version)
    chunkflow.convert(hdf5, target, overwrite=True)
    assert_holds(target, data)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("notes", "holds other things"),
        ("notes/todo.txt", "is a file"),
        ("notes/todo.txt/out.zarr", "Cannot write"),
        ("old.h5", "is the source"),
        (".", "contains the source"),
        ("out.zarr", r"already exists|no part of the store: photos/1"),
    ],
)
def test_other_things_are_never_touched(tmp_path, old, name, message, overwrite):
    for stranger in ("notes/todo.txt", "out.zarr/photos/1"):
        (tmp_path / stranger).parent.mkdir()
        (tmp_path / stranger).write_text("precious")
    before = snapshot(tmp_path)
    with pytest.raises(ChunkflowError, match=message):
        chunkflow.convert(tmp_path / "old.h5", tmp_path / name, overwrite=overwrite)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["out.zarr/keep/other.zarr", "out.zarr/other.zarr", ".out.zarr.chunkflow-old"]
)
def test_another_store_in_the_way_is_not_deleted(tmp_path, store, target, old, name):
    other = shutil.copytree(store, tmp_path / name)
    before = snapshot(tmp_path)
    with pytest.raises(ChunkflowError, match=r"no part of the store: .*other\.zarr|Rename it"):
        chunkflow.convert(other if name.startswith(".") else store, target, overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_part_of_a_store_is_no_target(hdf5, target, old):
    for inside in ("old", "new"):
        with pytest.raises(ChunkflowError, match="inside a Zarr store"):
            chunkflow.convert(hdf5, target / inside, overwrite=True)
    assert_holds(target, old)


@pytest.mark.parametrize("name", ["run#1.zarr", "run?x", "run;1", "a::b", "é [1]", "new/deep/er"])
def test_awkward_targets_leave_their_neighbours_alone(hdf5, tmp_path, data, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "log").write_text("precious")
    for _ in range(2):
        chunkflow.convert(hdf5, str(tmp_path / name), overwrite=True)
    assert_holds(str(tmp_path / name), data)
    assert snapshot(tmp_path / "run") == {"log": b"precious"}


def test_an_empty_folder_will_do(hdf5, target, data):
    target.mkdir()
    chunkflow.convert(hdf5, target)
    assert_holds(target, data)


# 34 is the last rename: the first marks the store unfinished, and 33 are shards.
@pytest.mark.slow
@pytest.mark.parametrize("renames", [1, 30, 34])
def test_a_killed_conversion_is_refused_and_can_be_run_again(hdf5, target, data, renames):
    convert_killed(hdf5, target, "replace", renames)
    for path in (target, *target.glob("*/")):
        with pytest.raises(ChunkflowError, match="unfinished"):
            chunkflow.open_dataset(path)
    assert chunkflow.convert(hdf5, target, chunks=10, shards=100).reused_shards >= renames - 2
    assert_holds(target, data)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "calls"), [("replace", 20), ("rename", 0), ("rename", 1)])
def test_a_kill_while_replacing_loses_no_store(hdf5, tmp_path, target, data, old, method, calls):
    convert_killed(hdf5, target, method, calls)
    for path in (target, target / "old") if (method, calls) == ("rename", 1) else ():
        with pytest.raises(ChunkflowError, match=r"chunkflow-old\. Rename that to out\.zarr"):
            chunkflow.open_dataset(path)
    with pytest.raises(ChunkflowError, match="already exists"):
        chunkflow.convert(hdf5, target)
    assert_holds(target, old)
    chunkflow.convert(hdf5, target, overwrite=True)
    assert_holds(target, data)
    assert {path.name for path in tmp_path.iterdir()} == {"old.h5", "out.zarr"}


@pytest.mark.parametrize("name", ["out.zarr", "new.zarr"])
def test_a_refused_write_leaves_everything_as_it_was(hdf5, tmp_path, old, name):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))  # less than any shard

    before = snapshot(tmp_path)
    command = "-B", "-m", "chunkflow", "convert", hdf5, tmp_path / name, "--overwrite"
    result = run_python(*command, "--compression", "none", preexec_fn=limit_file_size)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Free some space" in result.stderr
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("failure", "seen"),
    [
        (OSError(errno.ENOSPC, "No space left"), ChunkflowError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_full_disk_or_an_interrupt_keeps_the_old_store(
    hdf5, tmp_path, target, old, monkeypatch, failure, seen
):
    def fail(*_):
        raise failure

    before = snapshot(tmp_path)
    monkeypatch.setattr(ShardWriter, "add", fail)
    with pytest.raises(seen):
        chunkflow.convert(hdf5, target, overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_second_writer_is_told_so(hdf5, target, data, monkeypatch):
    writing, go_on, add = threading.Event(), threading.Event(), ShardWriter.add
    monkeypatch.setattr(ShardWriter, "add", lambda *a: (writing.set(), go_on.wait(), add(*a)))
    first = threading.Thread(target=chunkflow.convert, args=(hdf5, target))
    first.start()
    writing.wait()
    try:
        with pytest.raises(ChunkflowError, match="Another run is writing"):
            chunkflow.convert(hdf5, target, overwrite=True)
    finally:
        go_on.set()
        first.join()
    assert_holds(target, data)
