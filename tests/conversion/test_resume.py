"""A stopped conversion goes on from where it was, unless that would be wrong."""

import errno
import os
import random
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.store.spec.shards import ShardWriter
from tests.helpers import flip, shard_files, write_hdf5

pytestmark = pytest.mark.slow

OPTIONS = {"chunks": 10, "shards": 20}


@pytest.fixture
def source(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", data=np.arange(4000).reshape(1000, 4), compression="gzip")
        file["text"] = [b"caf\xe9", *[b"row"] * 999]
        file["table"] = np.rec.fromarrays([np.arange(1000), np.arange(1000) / 2])
    return tmp_path / "in.h5"


def inodes(store):
    whole = (path for path in shard_files(store) if path.suffix != ".partial")
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in whole}


def stop(source, target, failure=KeyboardInterrupt, **options):
    add, calls = ShardWriter.add, iter(range(10**6))

    def add_or_fail(*arguments):
        if next(calls) > 250:
            raise failure
        add(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardWriter, "add", add_or_fail)
        with pytest.raises((KeyboardInterrupt, ChunkflowError)):
            chunkflow.convert(source, target, **OPTIONS, **options)


@pytest.mark.parametrize("seed", range(3))
def test_kills_at_random_moments(source, target, seed):
    moments = random.Random(seed)
    command = [sys.executable, "-m", "chunkflow", "convert", source, target, "--overwrite"]
    command += ["--chunks", "2", "--shards", "4"]
    kept = {}
    for _ in range(3):
        wanted = len(kept) + moments.randrange(200)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and sum(len(f) for *_, f in os.walk(target)) <= wanted:
                time.sleep(0.002)
            process.kill()
        assert process.returncode in (0, -signal.SIGKILL), "it failed by itself; see its stderr"
        if chunkflow.verify(target):
            return  # it was quicker than the kill
        assert inodes(target).items() >= kept.items()
        kept = inodes(target)
    report = chunkflow.convert(source, target, chunks=2, shards=4)
    assert report.reused_shards == len(kept) > 0
    assert inodes(target).items() >= kept.items()
    assert report.files == sum(path.is_file() for path in target.rglob("*"))
    assert chunkflow.verify(target, source).problems == []


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError(errno.ENOSPC, "No space left")])
def test_after_an_interrupt_or_a_full_disk_only_missing_and_torn_shards_are_written(
    source, target, failure
):
    stop(source, target, failure)
    assert "unfinished" in str(chunkflow.verify(target))
    torn, emptied, *sound = kept = inodes(target)
    flip(torn, 5)
    emptied.write_bytes(b"")
    report = chunkflow.convert(source, target, memory_budget="20MiB", **OPTIONS)
    assert report.reused_shards == len(sound) > 100
    assert "Resumed, reusing" in str(report)
    assert inodes(target).items() >= {path: kept[path] for path in sound}.items()
    assert chunkflow.verify(target, source).problems == []


def test_replacing_a_store_is_resumed_too(source, hdf5, tmp_path, target):
    chunkflow.convert(hdf5, target)
    stop(source, target, overwrite=True)
    assert chunkflow.verify(target, hdf5)
    assert chunkflow.convert(source, target, overwrite=True, **OPTIONS).reused_shards > 100
    assert chunkflow.verify(target, source)
    assert {path.name for path in tmp_path.iterdir()} == {"in.h5", "out.zarr"}


def test_a_changed_source_starts_over_even_if_its_date_is_put_back(source, target):
    stop(source, target)
    status = source.stat()
    with h5py.File(source, "a") as file:
        file["table"][0] = (9, 9)
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    report = chunkflow.convert(source, target, **OPTIONS)
    assert (report.started_over, report.reused_shards) == (True, 0)
    assert chunkflow.verify(target, source).problems == []


def test_a_changed_file_behind_a_link_starts_over(source, tmp_path, target):
    front = write_hdf5(tmp_path / "front.h5", {})
    with h5py.File(front, "a") as file:
        file["all"] = h5py.ExternalLink(source.name, "/")
    stop(front, target)
    with h5py.File(source, "a") as file:
        file["table"][0] = (9, 9)
    assert chunkflow.convert(front, target, **OPTIONS).started_over


@pytest.mark.parametrize(
    "options", [{"chunks": 5}, {"shards": 40}, {"compression": "zstd"}, {"exclude": "x"}, None]
)
def test_another_job_does_not_destroy_the_work_unless_asked(source, hdf5, target, options):
    stop(source, target)
    kept, other = inodes(target), source if options else hdf5
    with pytest.raises(ChunkflowError, match="other options" if options else "another source"):
        chunkflow.convert(other, target, **OPTIONS | (options or {}))
    assert inodes(target) == kept
    report = chunkflow.convert(other, target, overwrite=True, **OPTIONS | (options or {}))
    assert (report.started_over, chunkflow.verify(target, other).problems) == (True, [])


def test_everything_is_on_disk_before_the_finished_mark(source, target, monkeypatch):
    flushed, fsync = set(), os.fsync

    def note(descriptor):
        if b'"finished": true' not in (target / "zarr.json").read_bytes():
            flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    stop(source, target)
    monkeypatch.setattr(os, "fsync", note)
    chunkflow.convert(source, target, **OPTIONS)
    assert flushed >= {path.stat().st_ino for path in (target, *target.rglob("*"))}


def test_a_stopped_shuffle_goes_on_with_its_own_seed_only(source, target):
    stop(source, target, shuffle=True)
    (target / "zarr.json.scratch").mkdir()  # as a kill leaves it
    (target / "zarr.json.scratch" / "bucket-0").write_bytes(b"stale")
    for options in ({}, {"shuffle": True, "seed": 1}):
        with pytest.raises(ChunkflowError, match="with other options"):
            chunkflow.convert(source, target, **OPTIONS, **options)
    report = chunkflow.convert(source, target, **OPTIONS, shuffle=True, memory_budget="5MiB")
    assert report.reused_shards > 100
    assert chunkflow.verify(target, source).problems == []
