"""Segment volumes of unlike shapes from jittered patches, half of them with foreground.

python examples/train_volumes.py
"""

import tempfile
from pathlib import Path

import raw_files
import torch
from torch import nn

import chunkflow


def train(folder):
    scans = map(chunkflow.open_dataset, sorted(folder.glob("scan*.h5")))
    patches = chunkflow.concat([scan.patches((16, 32, 32), jitter=True) for scan in scans])
    has_foreground = patches["label"].any(axis=(1, 2, 3)).compute()
    loader = patches.batches(4, shuffle=True, balance=has_foreground, dtypes="float32")

    model = nn.Conv3d(1, 1, 3, padding=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for epoch in range(3):
        for batch in loader.to_torch():
            logits = model(batch["raw"][:, None] / 128 - 1)[:, 0]
            loss = nn.functional.binary_cross_entropy_with_logits(logits, batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


with tempfile.TemporaryDirectory() as folder:
    raw_files.volumes(Path(folder))
    train(Path(folder))
