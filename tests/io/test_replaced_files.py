"""A source that changes while it is open gives the values of one version, or an error."""

import os
import pickle
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import write_hdf5

pytestmark = pytest.mark.slow

ROWS = np.arange(100, 200)


@pytest.fixture
def tmp_path():
    """On a disk, where a new file may get the inode of one that was just deleted."""
    with TemporaryDirectory() as folder:
        yield Path(folder).resolve()


def write(path, values):
    """Write two columns of the same numbers, which take different ways out of the file."""
    if path.suffix == ".h5":
        write_hdf5(path, {"a": values, "b": values.astype(str).astype(object)})
    elif path.suffix == ".npy":
        np.save(path, np.rec.fromarrays([values, values], names="a,b"))
    else:
        (np.savez_compressed if "packed" in path.name else np.savez)(path, a=values, b=values)
    return path


def rename(new, path):
    new.replace(path)


def recreate(new, path):
    path.unlink()
    shutil.copy2(new, path)


@pytest.mark.parametrize("change", [rename, recreate, shutil.copy2])
@pytest.mark.parametrize("way", ["alone", "unpickled", "joined"])
@pytest.mark.parametrize("name", ["in.h5", "in.npy", "in.npz", "packed.npz"])
def test_a_row_is_of_one_version_even_if_sizes_and_dates_agree(tmp_path, name, way, change):
    path, new = write(tmp_path / f"0{name}", ROWS), write(tmp_path / f"new-{name}", ROWS + 1)
    os.utime(new, ns=(0, path.stat().st_mtime_ns))
    others = [shutil.copy(path, tmp_path / f"{n}{name}") for n in range(1, 70) if way == "joined"]
    ds = chunkflow.open_dataset([path, *others])
    ds = pickle.loads(pickle.dumps(ds)) if way == "unpickled" else ds
    first, second = ds.columns
    assert (ds[first].compute()[:100] == ROWS).all()
    change(new, path)
    try:
        outcome = ds[second][:100].compute().astype(int).tolist()
    except ChunkflowError as error:
        outcome = "has changed since it was opened" in str(error)
    assert outcome in (True, ROWS.tolist())
    again = chunkflow.open_dataset(path).take(slice(None))
    assert again[second].astype(int).tolist() == again[first].tolist() == list(ROWS + 1)


def test_a_rewritten_file_opens_anew_while_its_old_dataset_lives(tmp_path):
    old = chunkflow.open_dataset(write(tmp_path / "in.h5", ROWS))
    old.take([0])
    shutil.copyfile(write(tmp_path / "new.h5", ROWS[:60] + 1), tmp_path / "in.h5")
    found = chunkflow.open_dataset(tmp_path / "in.h5").take(slice(None))
    assert found["b"].astype(int).tolist() == list(ROWS[:60] + 1)


def test_a_large_file_is_replaced_by_one_that_differs_in_one_value(tmp_path):
    values = np.zeros(100_000, int)
    ds = chunkflow.open_dataset(path := write(tmp_path / "in.npz", values))
    ds.take([0], cache=False)
    values[5000] = 1
    os.utime(new := write(tmp_path / "new.npz", values), ns=(0, path.stat().st_mtime_ns))
    new.replace(path)
    assert ds.take([5000], cache=False)["a"] == [0]  # the old one is still open
    with pytest.raises(ChunkflowError, match="has changed"):
        pickle.loads(pickle.dumps(ds)).take([5000])


def test_new_rights_and_links_are_no_change(tmp_path):
    ds = chunkflow.open_dataset(path := write(tmp_path / "in.h5", ROWS))
    path.chmod(0o400)
    (tmp_path / "backup.h5").hardlink_to(path)
    for each in (ds, pickle.loads(pickle.dumps(ds))):
        assert each.take([5])["b"] == ["105"]


@pytest.mark.parametrize("kind", ["virtual", "external"])
def test_a_file_that_a_dataset_draws_on_is_replaced(tmp_path, kind):
    def write_part(path, values):
        write_hdf5(path, {"x": values}) if kind == "virtual" else values.tofile(path)
        return path

    write_part(tmp_path / "part", ROWS)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout(ROWS.shape, ROWS.dtype)
            layout[:] = h5py.VirtualSource("part", "x", ROWS.shape)
            file.create_virtual_dataset("x", layout)
        else:
            file.create_dataset("x", ROWS.shape, ROWS.dtype, external=[("part", 0, ROWS.nbytes)])
    ds = chunkflow.open_dataset(tmp_path / "in.h5")
    assert ds.take([0], cache=False)["x"] == [100]
    write_part(tmp_path / "new", ROWS + 1).replace(tmp_path / "part")
    for each in (ds, pickle.loads(pickle.dumps(ds))):
        with pytest.raises(ChunkflowError, match="part has changed"):
            each.take([0])
