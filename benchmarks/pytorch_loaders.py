"""Ways to get batches of tensors, each with the same memory."""

import time
from collections.abc import Iterable
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
from torch.utils.data import DataLoader, Dataset

import chunkflow
import chunkflow.dataset.opening  # imported here, so that no contender is timed importing
import chunkflow.frameworks.torch_loader
import chunkflow.store.read.source
from benchmarks.contenders import BUDGET
from benchmarks.digests import digest
from benchmarks.workloads import column_names

_WORKERS = 2


class Hdf5Rows(Dataset):
    """What people write by hand. Each worker opens the file, and its wide columns share a cache."""

    def __init__(self, source: Path) -> None:
        self._source, self._names = source, column_names(source)
        self._length = len(chunkflow.open_dataset(source))

    @cached_property
    def _columns(self) -> dict[str, h5py.Dataset]:
        file = h5py.File(self._source, rdcc_nbytes=BUDGET // _WORKERS // 3, rdcc_nslots=100_003)
        return {name: file[name] for name in self._names}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> dict[str, np.ndarray]:
        return {name: column[row] for name, column in self._columns.items()}


def _numpy(store: Path, source: Path, size: int) -> Iterable:
    return chunkflow.open_dataset(store, memory_budget=BUDGET).batches(size, shuffle=True)


def _tensors(store: Path, source: Path, size: int) -> Iterable:
    return _numpy(store, source, size).to_torch()


def _in_workers(store: Path, source: Path, size: int) -> Iterable:
    return _numpy(store, source, size).to_dataloader(_WORKERS, multiprocessing_context="fork")


def _h5py_rows(store: Path, source: Path, size: int, shuffle: bool) -> Iterable:
    loader = _data_loader(Hdf5Rows(source), batch_size=size, shuffle=shuffle)
    # A whole epoch of random rows takes a quarter of an hour.
    return islice(loader, _WORKERS) if shuffle else loader


_data_loader = partial(DataLoader, num_workers=_WORKERS, multiprocessing_context="fork")

WHOLE_EPOCHS = {
    "NumPy batches": _numpy,
    "`to_torch()`": _tensors,
    "`to_dataloader()`": lambda *inputs: _numpy(*inputs).to_dataloader(),
    "`to_dataloader(2)`, in workers": _in_workers,
    "h5py rows in two workers, **in order**": partial(_h5py_rows, shuffle=False),
}
LOADERS = WHOLE_EPOCHS | {"h5py rows in two workers": partial(_h5py_rows, shuffle=True)}


def rows_a_second(name: str, store: Path, source: Path, size: int) -> float:
    """Open the data and read it; whole epochs twice, for a figure with the process warm."""
    for _ in range(2 if name in WHOLE_EPOCHS else 1):
        rows, started = 0, time.perf_counter()
        for batch in LOADERS[name](store, source, size):
            rows += len(batch["h"])
            seconds = time.perf_counter() - started  # without the time that workers take to end
    return rows / seconds


def digest_epoch(name: str, store: Path, source: Path, size: int) -> tuple[int, int]:
    batches = LOADERS[name](store, source, size)
    return digest({key: np.asarray(values) for key, values in batch.items()} for batch in batches)
