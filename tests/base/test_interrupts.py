"""Ctrl-C at the worst moments ends a call and its threads, and the call works the next time."""

import gc
import itertools
import sys
import threading
from contextlib import suppress
from functools import partial

import h5py
import numpy as np
import pytest

import chunkflow
from chunkflow.base.workers import Workers
from chunkflow.objects import reads
from tests.helpers import assert_same, joined, read_with_zarr, write_hdf5

pytestmark = pytest.mark.slow

X = np.arange(48_000).reshape(400, -1)  # enough for `save` to make an array of it
LAYOUT = {"chunks": 50, "shards": 200}


def assert_threads_end():
    for thread in threading.enumerate():
        if thread.name == "chunkflow":
            thread.join(10)
            assert not thread.is_alive()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    source = write_hdf5(folder / "in.h5", {"x": X})
    chunkflow.convert(source, folder / "plain.zarr", **LAYOUT)
    chunkflow.convert(source, folder / "shuffled.zarr", shuffle=True, **LAYOUT)
    return folder


def convert(made, target):
    chunkflow.convert(made / "in.h5", target, **LAYOUT)
    return read_with_zarr(target, "x")


def write(made, target):
    with chunkflow.Writer(target, **LAYOUT) as writer:
        writer.append({"x": X})
    return read_with_zarr(target, "x")


def save(made, target):
    chunkflow.save({"x": X}, target)
    return read_with_zarr(target, "data/x")


def export(made, target):
    chunkflow.export(made / "shuffled.zarr", target.with_suffix(".h5"))
    with h5py.File(target.with_suffix(".h5")) as file:
        return file["x"][...]


def verify(made, target):
    assert chunkflow.verify(made / "plain.zarr", made / "in.h5").problems == []
    return X


def reading(read):
    return lambda made, _: joined(read(chunkflow.open_dataset(made / "plain.zarr")))["x"]


CALLS = {call.__name__: call for call in (convert, write, save, export, verify)} | {
    "load": lambda made, _: chunkflow.load(made / "plain.zarr", "x"),
    "batches": reading(lambda ds: ds.batches(100)),
    "partitions": reading(lambda ds: (part.load() for part in ds.partitions(4))),
    "map_partitions": reading(lambda ds: ds.map_partitions(dict, count=4)),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("has_started", [False, True])
def test_as_a_thread_starts(made, tmp_path, monkeypatch, name, has_started):
    start = threading.Thread.start

    def start_with_ctrl_c(thread):
        is_now = thread.name == "chunkflow" and next(countdown) == 0
        if has_started or not is_now:
            start(thread)
        if is_now:
            raise KeyboardInterrupt

    monkeypatch.setattr(reads, "_THREAD_NBYTES", X.nbytes // 4)
    interrupted = 0
    for moment in range(3):
        countdown, target = itertools.count(moment, -1), tmp_path / f"{moment}.zarr"
        found = None
        with suppress(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
            patch.setattr(threading.Thread, "start", start_with_ctrl_c)
            found = CALLS[name](made, target)
        if found is None:
            interrupted += 1
            assert_threads_end()
            found = CALLS[name](made, target)
        assert_same(found, X)
    assert interrupted


def interrupt_at(moment, call):
    """Interrupt where a signal can: as a function begins, or as one that is written in C ends."""
    countdown, own = itertools.count(moment, -1), sys._getframe()

    def watch(frame, event, _):
        while frame not in (own, None) and frame.f_code.co_name != "start_thread":
            frame = frame.f_back  # Python's own start of a thread is left alone
        if frame is own and event in ("call", "c_return") and next(countdown) == 0:
            raise KeyboardInterrupt

    gc.disable()  # a finalizer would swallow the interrupt
    try:
        sys.setprofile(watch)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


def test_anywhere_in_handing_out_tasks_and_waiting_for_them():
    def work(workers):
        first = workers.submit(int)
        workers.submit(int, after=[first]).result()
        workers.run([int] * 5)

    for moment in itertools.count():
        with Workers(1, patient=True) as workers:
            if not interrupt_at(moment, partial(work, workers)):
                break
            assert list(workers.map(pow, 2, range(5))) == [1, 2, 4, 8, 16]
    assert moment > 100
