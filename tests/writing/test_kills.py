"""A real process that is killed at each step of a write leaves the old store or the new one."""

import dask.array
import numpy as np
import pytest

import chunkflow
from tests.helpers import read_with_zarr, run_python, write_hdf5

pytestmark = pytest.mark.slow

WRITES = {
    "add": "chunkflow.add_columns(store, {'x': lazy * 3, 'new': lazy}, overwrite=True)",
    "append": "chunkflow.convert(folder + '/more.h5', store, append=True)",
    "convert": "chunkflow.convert({'x': lazy * 3}, store, overwrite=True, shuffle=True)",
    "map": "chunkflow.open_dataset(folder + '/more.h5')"
    ".map_partitions(dict, count=2, target=store, overwrite=True)",
}
# Each fork writes its own copy, and dies as it is about to rename or delete for the nth time.
SCRIPT = """
import itertools, os, shutil, sys, warnings
import dask.array, chunkflow, chunkflow.dataset.opening, chunkflow.dataset.mapping_to_store
chunkflow.convert, chunkflow.add_columns
warnings.simplefilter("ignore")
folder, lazy = sys.argv[1], dask.array.arange(10, chunks=4)
for step in itertools.count():
    store = shutil.copytree(folder + "/old.zarr", f"{folder}/{step}.zarr")
    if not os.fork():
        steps = itertools.count()
        events = ("os.rename", "os.remove", "os.rmdir")
        sys.addaudithook(lambda event, _: event in events and next(steps) == step and os._exit(9))
        WRITE
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != 9:
        sys.exit(print(step) or status)
"""


def values(store):
    assert chunkflow.verify(store)
    return {
        name: own.tolist() for name, own in chunkflow.open_dataset(store).take(slice(None)).items()
    }


@pytest.mark.parametrize("kind", WRITES)
def test_a_killed_write_leaves_one_store_and_can_be_run_again(tmp_path, kind):
    write_hdf5(tmp_path / "more.h5", {"x": np.arange(10, 20)})
    chunkflow.convert({"x": np.arange(10)}, tmp_path / "old.zarr", chunks=2, shards=4)
    result = run_python("-c", SCRIPT.replace("WRITE", WRITES[kind]), tmp_path)
    assert result.returncode == 0, result.stderr
    *killed, last = (tmp_path / f"{step}.zarr" for step in range(int(result.stdout) + 1))
    old, new, seen = values(tmp_path / "old.zarr"), values(last), []
    assert old != new
    for store in killed:
        # Between the two renames of a swap, an error says where the old store is.
        seen.append(values(store if store.exists() else tmp_path / f".{store.name}.chunkflow-old"))
        assert seen[-1] in (old, new)
        names = {"chunkflow": chunkflow, "lazy": dask.array.arange(10, chunks=4)}
        exec(WRITES[kind], names | {"store": store, "folder": str(tmp_path)})
        assert values(store) == new
        assert read_with_zarr(store, "x").tolist() == new["x"]
        assert not list(store.glob("*scratch*"))
    assert old in seen
    assert new in seen
