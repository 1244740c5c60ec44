"""What stamps cost an epoch, and a commit as its store grows."""

import json
import shutil
import time
from pathlib import Path

import numpy as np

import chunkflow
from benchmarks.cases import Case
from benchmarks.tables import heading, row, with_range
from chunkflow.store.spec import format
from chunkflow.store.spec.attributes import RECORD

_COMMITS = 20


def _time_epoch(store: Path, size: int) -> float:
    ds = chunkflow.open_dataset(store)
    loader = ds.subset(slice(len(ds) // 8)).batches(size, shuffle=True, cache=False)
    started = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - started


def _without_stamps(store: Path) -> Path:
    """Return a store of the very same shards, whose records do not have their stamps read."""
    shutil.rmtree(twin := store.with_suffix(".unstamped"), ignore_errors=True)
    shutil.copytree(store, twin, copy_function=lambda old, new: Path(new).hardlink_to(old))
    documents = format.documents_in(json.loads((root := twin / format.METADATA).read_bytes()))
    for document in documents.values():
        document["attributes"].get(RECORD, {}).pop("stamps", None)
    root.unlink()
    stored = format.as_stored(documents)
    root.write_bytes(format.serialize(format.root_document(stored, {"finished": True})))
    return twin


def stamps(cases: list[Case]) -> None:
    heading("Workload", "With stamps, s", "Without, s", "Cost", "95% interval")
    for case in cases:
        stores = [case.store, _without_stamps(case.store)]
        times: dict[Path, list[float]] = {store: [] for store in stores}
        for number in range(40 * case.runs + 1):
            for store in stores[:: -1 if number % 2 else 1]:
                times[store].append(_time_epoch(store, case.batch_size))
        stamped, plain = (times[store][1:] for store in stores)  # the first warms up
        costs = np.divide(stamped, plain) - 1
        medians = np.median(np.random.default_rng(0).choice(costs, (2000, len(costs))), axis=1)
        interval = " to ".join(f"{end:+.1%}" for end in np.quantile(medians, [0.025, 0.975]))
        seconds = (f"{np.median(own):.3f}" for own in (stamped, plain))
        row(case.name, *seconds, f"{np.median(costs):+.1%}", interval)


def commits(cases: list[Case]) -> None:
    folder, most_shards = cases[0].folder, max(100, round(10_000 * cases[0].scale))
    heading("Shards in the store", "Commit of one row, ms")
    with chunkflow.Writer(folder / "commits.zarr", overwrite=True, chunks=1, shards=1) as writer:
        for shards in (most_shards // 100, most_shards // 10, most_shards):
            writer.append({"x": np.ones((max(1, shards - len(writer)), 4))})
            writer.commit()
            count, times = len(writer), []
            for _ in range(_COMMITS):
                writer.append({"x": np.ones((1, 4))})
                started = time.perf_counter()
                writer.commit()
                times.append(1000 * (time.perf_counter() - started))
            row(f"{count:,}", with_range(times, ".1f"))
    shutil.rmtree(folder / "commits.zarr")
