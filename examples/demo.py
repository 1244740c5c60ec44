"""What `make demo` runs: convert a sample, then read it under a budget smaller than the data."""

import tempfile
import time
from pathlib import Path

from sample import write_sample

import chunkflow

with tempfile.TemporaryDirectory() as folder:
    print("Writing a sample HDF5 file...")
    source = write_sample(Path(folder, "reviews.h5"), rows=10_000)
    report = chunkflow.convert(source, Path(folder, "reviews.zarr"), memory_budget="96MiB")
    print(report)

    ds = chunkflow.open_dataset(report.target, memory_budget="96MiB")
    loader = ds.batches(256, shuffle=True)
    print(ds, loader, sep="\n")
    for epoch in range(3):
        started, read_before = time.perf_counter(), ds.stats.bytes_read
        rows = sum(len(batch["h"]) for batch in loader)
        seconds, read = time.perf_counter() - started, ds.stats.bytes_read - read_before
        print(
            f"epoch {epoch}: {rows:,} rows in {seconds:.2f} s "
            f"({ds.nbytes / seconds / 1e9:.1f} GB/s), {read / 2**20:.1f} MiB read from the store"
        )
    print(f"At most {ds.stats.peak_bytes / 2**20:.0f} MiB of the budget was in use.")
