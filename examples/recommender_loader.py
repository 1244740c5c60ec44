"""Eight aligned columns as ([a, ..., g], h) batches, reshuffled each epoch, inside a budget."""

import tempfile
from pathlib import Path

from sample import write_sample

import chunkflow


def inputs_and_target(batch):
    return [batch[name] for name in "abcdefg"], batch["h"]


with tempfile.TemporaryDirectory() as folder:
    store = chunkflow.convert(
        write_sample(Path(folder, "reviews.h5")), Path(folder, "reviews.zarr")
    )
    ds = chunkflow.open_dataset(store.target, memory_budget="64MiB")
    loader = ds.batches(256, shuffle=True, dtypes={"h": "float32"}, transform=inputs_and_target)
    for epoch in range(3):
        rows = sum(len(target) for _inputs, target in loader)
        print(f"epoch {epoch}: {len(loader)} batches, {rows} rows")
