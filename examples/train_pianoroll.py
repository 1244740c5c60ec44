"""Train a Keras model on piano rolls from a 5-D .npy file, in a new order each epoch.

    python examples/train_pianoroll.py [rolls.npy]

The cache holds the rolls as bools. They become float32 only in each batch.
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import chunkflow

BARS, STEPS, PITCHES, TRACKS = 4, 48, 84, 5


def write_rolls(path, rows=256):
    """Random notes that are each held for 8 steps."""
    notes = np.random.default_rng(0).random((rows, BARS, STEPS // 8, PITCHES, TRACKS)) < 0.02
    np.save(path, notes.repeat(8, axis=2))
    return path


def now_and_next(batch):
    rolls = batch["data"].reshape(-1, BARS * STEPS, PITCHES, TRACKS)
    return rolls[:, :-1], rolls[:, 1:]


def train(source):
    ds = chunkflow.open_dataset(source, memory_budget="256MiB")
    loader = ds.batches(32, shuffle=True, dtypes="float32", transform=now_and_next)
    model = keras.Sequential([keras.layers.Dense(TRACKS, activation="sigmoid")])
    model.compile(keras.optimizers.Adam(0.2), "binary_crossentropy")
    history = model.fit(loader.to_tensorflow(), epochs=3, shuffle=False, verbose=0)
    for epoch, loss in enumerate(history.history["loss"]):
        print(f"epoch {epoch}: loss {loss:.4f}")


with tempfile.TemporaryDirectory() as folder:
    train(sys.argv[1] if sys.argv[1:] else write_rolls(Path(folder, "rolls.npy")))
