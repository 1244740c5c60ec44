"""Write a small HDF5 file like a recommender's: python examples/sample.py reviews.h5 [ROWS]."""

import sys
from pathlib import Path

import h5py
import numpy as np


def write_sample(path: Path, rows: int = 2000) -> Path:
    """Eight columns: three of padded tokens, two of id lists, two ids and a rating."""
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for name in "ade":
            tokens = np.minimum(random.zipf(1.3, (rows, 1000)), 50_000)
            tokens *= np.arange(1000) < random.integers(100, 1001, (rows, 1))
            file.create_dataset(name, data=tokens, compression="gzip", compression_opts=1)
        for name, shape in {"b": (rows, 10), "c": (rows, 10), "f": rows, "g": rows}.items():
            file[name] = random.integers(0, 50_000, shape)
        file["h"] = random.integers(1, 6, rows).astype(float)
        file.attrs["title"] = "Synthetic reviews"
    return path


if __name__ == "__main__":
    write_sample(Path(sys.argv[1]), *map(int, sys.argv[2:]))
