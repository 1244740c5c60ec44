"""One writer at a time, on file systems whose locks are not those of a local disk."""

import errno
import fcntl
import os
import signal
import stat
import threading

import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.io import locks
from tests.helpers import assert_rows, joined, run_python

pytestmark = pytest.mark.slow

real_flock = fcntl.flock


def on_nfs(file, operation):
    """Another machine sees no lock on a folder, and a file has to be open for writing."""
    descriptor = file if isinstance(file, int) else file.fileno()
    if stat.S_ISDIR(os.fstat(descriptor).st_mode):
        return
    if operation & fcntl.LOCK_EX and not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
        raise OSError(errno.EBADF, "Bad file descriptor")
    real_flock(descriptor, operation)


def on_lustre(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.fixture(params=[on_nfs, on_lustre], autouse=True)
def file_system(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", request.param)
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.05)


def test_writers_take_turns_and_leave_nothing_behind(hdf5, target, tmp_path):
    with chunkflow.Writer(target) as writer:
        writer.append({"x": [1]})
    (link := tmp_path / "link.zarr").symlink_to(target)
    with chunkflow.Writer(target, "append") as writer:
        writer.append({"x": [2]})
        for intrude in (
            lambda: chunkflow.Writer(link, "append"),
            lambda: chunkflow.convert(hdf5, target, overwrite=True),
        ):
            with pytest.raises(ChunkflowError, match="Another run is writing"):
                intrude()
    assert zarr.open_group(target)["x"][:].tolist() == [1, 2]
    chunkflow.convert(hdf5, target, overwrite=True)
    chunkflow.export(target, tmp_path / "back.h5")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["back.h5", "link.zarr", "out.zarr"]


def test_of_two_runs_that_follow_a_killed_one_only_one_writes(target, tmp_path):
    script = f"""if True:
        import os, chunkflow
        writer = chunkflow.Writer({str(target)!r})
        writer.append({{"x": [1]}})
        writer.commit()
        os.kill(os.getpid(), {signal.SIGKILL:d})
    """
    assert run_python("-c", script).returncode == -signal.SIGKILL
    both_tried, refusals = threading.Barrier(2, timeout=60), []

    def append():
        try:
            with chunkflow.Writer(target, "append") as writer:
                writer.append({"x": [2]})
                both_tried.wait()
        except ChunkflowError as error:
            refusals.append(str(error))
            both_tried.wait()

    (other := threading.Thread(target=append)).start()
    append()
    other.join()
    assert [refusal[:22] for refusal in refusals] == ["Another run is writing"]
    assert zarr.open_group(target)["x"][:].tolist() == [1, 2]
    assert list(tmp_path.iterdir()) == [target]


def test_the_disk_cache_works(bucket, hdf5, data, tmp_path):
    url, counts = bucket.upload(hdf5), []
    for _ in range(2):
        ds = chunkflow.open_dataset(url, cache_dir=tmp_path, **bucket.access)
        bucket.requests()
        assert_rows(joined(ds.batches(500)), data, ...)
        counts.append(len(bucket.requests()))
    assert counts[0] > 0 == counts[1]
