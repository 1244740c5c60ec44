"""Go through a dataset part by part. Each is read while the one before is in use."""

import tempfile
from pathlib import Path

from sample import write_sample

import chunkflow

with tempfile.TemporaryDirectory() as folder:
    store = chunkflow.convert(
        write_sample(Path(folder, "reviews.h5")), Path(folder, "reviews.zarr")
    )
    ds = chunkflow.open_dataset(store.target, memory_budget="64MiB")

    for part in ds.partitions(count=8):
        ratings = part["h"]  # a Dask array: nothing is read yet
        arrays = part.load()  # a dict of NumPy arrays
        words = (arrays["a"] > 0).sum()
        print(f"{part.rows}: {words:,} words, mean rating {ratings.mean().compute():.2f}")
    print(ds.stats)
