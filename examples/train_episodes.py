"""Predict a robot's next eight actions from its last two states.

python examples/train_episodes.py
"""

import tempfile
from pathlib import Path

import raw_files
import torch
from torch import nn

import chunkflow


def train(folder):
    ds = chunkflow.open_dataset(folder / "demos.h5", "data/demo_*", ["state", "action"])
    samples = ds.sequences(offsets={"state": [-1, 0], "action": range(8)}, pad=True)
    loader = samples.batches(32, shuffle=True)

    model = nn.Sequential(nn.Flatten(), nn.Linear(2 * 4, 8 * 4), nn.Unflatten(1, (8, 4)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(3):
        for batch in loader.to_torch():
            errors = model(batch["state"]) - batch["action"]
            loss = errors[batch["action_mask"]].square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


with tempfile.TemporaryDirectory() as folder:
    raw_files.episodes(Path(folder))
    train(Path(folder))
