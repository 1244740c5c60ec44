"""What stamps cost an epoch, and a commit as its store grows: python -m benchmarks.stamps."""

import json
import shutil
import statistics
import time
from pathlib import Path

import click
import numpy as np

import chunkflow
from benchmarks.cases import Case
from benchmarks.tables import heading, row, with_range
from benchmarks.workloads import WORKLOADS
from chunkflow.storage.zarr import format
from chunkflow.storage.zarr.attributes import RECORD

_COMMITS = 20


def _time_epoch(store: Path, size: int) -> float:
    started = time.perf_counter()
    for _ in chunkflow.open_dataset(store).batches(size, shuffle=True, cache=False):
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


def epochs(cases: list[Case]) -> None:
    heading("Workload", "With stamps, s", "Without, s", "Cost")
    for case in cases:
        stores = [case.store, _without_stamps(case.store)]
        times: dict[Path, list[float]] = {store: [] for store in stores}
        for number in range(case.runs + 1):
            for store in stores[:: -1 if number % 2 else 1]:
                times[store].append(_time_epoch(store, case.batch_size))
        stamped, plain = (times[store][1:] for store in stores)  # the first warms up
        cost = statistics.median(np.divide(stamped, plain)) - 1
        row(case.name, with_range(stamped, ".3f"), with_range(plain, ".3f"), f"{cost:+.1%}")


def commits(folder: Path, most_shards: int) -> None:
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


@click.command(context_settings={"show_default": True})
@click.option("--workload", "names", multiple=True, type=click.Choice(list(WORKLOADS)))
@click.option("--scale", default=1.0, help="1 makes each workload about 0.9 GB.")
@click.option("--runs", default=15)
@click.option("--shards", default=10_000, help="The size that the store of commits reaches.")
@click.option("--folder", default="build/benchmarks", type=Path, help="Where the data is kept.")
def main(names: tuple[str, ...], scale: float, runs: int, shards: int, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    epochs([Case(name, scale, folder.resolve(), runs) for name in names or WORKLOADS])
    commits(folder, shards)


if __name__ == "__main__":
    main()
