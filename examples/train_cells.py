"""Join and shuffle two .h5ad files, and learn each cell's type from its counts.

python examples/train_cells.py
"""

import tempfile
from pathlib import Path

import raw_files
import torch
from torch import nn

import chunkflow


def train(folder):
    chunkflow.convert(folder / "donor*.h5ad", folder / "atlas.zarr", decode=True, shuffle=True)
    ds = chunkflow.open_dataset(folder / "atlas.zarr", columns=["X", "obs/type"], decode=True)
    loader = ds.batches(128, shuffle=True, dense=True, dtypes={"obs/type": "int64"})

    model = nn.Linear(ds["X"].shape[1], len(ds.categories["obs/type"]))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(3):
        for batch in loader.to_torch():
            loss = nn.functional.cross_entropy(model(batch["X"].log1p()), batch["obs/type"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


with tempfile.TemporaryDirectory() as folder:
    raw_files.cells(Path(folder))
    train(Path(folder))
