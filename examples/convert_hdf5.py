"""Look at the plan, convert, and read the store without chunkflow."""

import tempfile
from pathlib import Path

import xarray
from sample import write_sample

import chunkflow

with tempfile.TemporaryDirectory() as folder:
    source, target = write_sample(Path(folder, "reviews.h5")), Path(folder, "reviews.zarr")

    print(chunkflow.convert(source, target, memory_budget="64MiB", dry_run=True))
    print(chunkflow.convert(source, target, memory_budget="64MiB"))
    print(xarray.open_zarr(target))
