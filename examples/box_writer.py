"""Append batches of box features with no total known, then copy one array from another file."""

import tempfile
from pathlib import Path

import h5py
import numpy as np

import chunkflow

SCHEMA = {
    "box_feature/data": ("float32", (9, 256)),
    "box_count/data": "int8",
    "label/data": ("int32", (None,)),  # any number of labels in a row
}


def extract_features(images):
    random = np.random.default_rng(0)
    for start in range(0, images, 256):
        counts = random.integers(1, 10, min(256, images - start))
        yield {
            "box_feature/data": random.random((len(counts), 9, 256)),
            "box_count/data": counts,
            "label/data": [random.integers(0, 100, count) for count in counts],
        }


with tempfile.TemporaryDirectory() as folder:
    with h5py.File(other := Path(folder, "other.h5"), "w") as file:
        file["others/data"] = np.arange(5000).reshape(1000, 5)
    with chunkflow.Writer(store := Path(folder, "boxes.zarr"), schema=SCHEMA) as writer:
        for batch in extract_features(1000):
            writer.append(batch)
        writer.copy(other, "others/data")
        writer.attrs["backbone"] = "resnet50"
    print(chunkflow.open_dataset(store))
