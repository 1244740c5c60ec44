"""Writing without a conversion: batches of rows, and trees of pandas objects."""

import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

import h5py
import pandas as pd

import chunkflow
import chunkflow.objects.frames  # imported here, so that no contender is timed importing
import chunkflow.objects.loading
import chunkflow.objects.mapping
import chunkflow.objects.saving
import chunkflow.store.read.source
import chunkflow.writing.writer
from benchmarks import digests, trial, workloads
from benchmarks.contenders import BUDGET
from benchmarks.workloads import Columns
from chunkflow.io.paths import folder_nbytes


def _append_with_chunkflow(batches: Iterable[Columns], target: Path) -> None:
    with chunkflow.Writer(target, memory_budget=BUDGET) as writer:
        for batch in batches:
            writer.append(batch)


def _append_with_h5py(batches: Iterable[Columns], target: Path) -> None:
    """Resize and assign, into one-row chunks with lzf. It does not wait for the disk."""
    columns = {}
    with h5py.File(target, "w") as file:
        for batch in batches:
            for name, values in batch.items():
                if name not in columns:
                    row = values.shape[1:]
                    layout = {"chunks": (1, *row), "maxshape": (None, *row), "compression": "lzf"}
                    columns[name] = file.create_dataset(name, (0, *row), values.dtype, **layout)
                columns[name].resize(len(columns[name]) + len(values), axis=0)
                columns[name][-len(values) :] = values


APPENDERS = {"chunkflow": _append_with_chunkflow, "h5py": _append_with_h5py}


def time_appending(name: str, source: Path, target: Path, size: int) -> trial.Trial:
    batches = list(chunkflow.open_dataset(source).batches(size, cache=False))
    target.parent.mkdir(exist_ok=True)
    os.sync()
    return trial.measure(lambda: APPENDERS[name](batches, target))


def digest_file(written: Path, source: Path) -> tuple[int, int]:
    return digests.of_source(written, 256)


def _save_with_pandas(records: dict, target: Path) -> None:
    with pd.HDFStore(target, "w") as store:
        for run, record in records.items():
            for kind, members in record.items():
                for name, value in members.items():
                    store.put(f"{run}/{kind}/{name}", value, track_times=False)


def _load_with_pandas(records: dict, target: Path) -> dict:
    """It is given the keys, as listing them takes it as long again."""
    with pd.HDFStore(target, "r") as store:
        return {
            run: {kind: {n: store[f"{run}/{kind}/{n}"] for n in record[kind]} for kind in record}
            for run, record in records.items()
        }


SAVERS = {
    "HDFStore": (_save_with_pandas, _load_with_pandas),
    "chunkflow": (
        chunkflow.save,
        lambda _, target: dict(chunkflow.open_mapping(target, memory_budget=BUDGET).items()),
    ),
}


def time_records(name: str, count: int, folder: Path) -> tuple[float, float, int]:
    """Return the seconds to save and to load all records, and the number of files."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    records, (save, load), loaded = workloads.records(count), SAVERS[name], {}
    saving = trial.measure(lambda: save(records, folder / name)).seconds
    loading = trial.measure(lambda: loaded.update(load(records, folder / name))).seconds
    for run, record in records.items():
        for kind, members in record.items():
            if not all(value.equals(loaded[run][kind][key]) for key, value in members.items()):
                raise ValueError(f"{name} has changed {run}.")
    return saving, loading, sum(path.is_file() for path in folder.rglob("*"))


def one_record(folder: Path) -> tuple[float, float]:
    """Return the seconds to open the store, and the share of it that one record reads."""
    before, started = _bytes_read(), time.perf_counter()
    mapping = chunkflow.open_mapping(store := folder / "chunkflow")
    seconds = time.perf_counter() - started
    mapping["run7"]
    return seconds, (_bytes_read() - before) / folder_nbytes(store)


def _bytes_read() -> int:
    """By the kernel's count, which includes metadata, and modules that are imported."""
    return int(Path("/proc/self/io").read_text().split()[1])
