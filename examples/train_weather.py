"""Forecast a day's temperature from the three before, over monthly netCDF files.

python examples/train_weather.py
"""

import tempfile
from pathlib import Path

import raw_files
import torch
from torch import nn

import chunkflow


def train(folder):
    ds = chunkflow.open_dataset(folder / "2024-*.nc", columns="t2m", decode=True)
    patches = ds.patches({"time": 4, "lat": 24, "lon": 24}, step={"time": 1})
    loader = patches.batches(32, shuffle=True)

    model = nn.Conv2d(3, 1, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for epoch in range(3):
        for batch in loader.to_torch():
            days = (batch["t2m"] - 280) / 15
            loss = nn.functional.mse_loss(model(days[:, :3]), days[:, 3:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


with tempfile.TemporaryDirectory() as folder:
    raw_files.weather(Path(folder))
    train(Path(folder))
