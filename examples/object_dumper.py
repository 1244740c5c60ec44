"""Dump objects under several roots, and load one into an existing object.

Tensors and modules of PyTorch may stand wherever the arrays do.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import chunkflow


@dataclass
class Settings:
    rate: float = 0.1
    layers: tuple = (64, 64)


class Experiment:
    __extra_attr__ = ("_step",)  # other private names are left out

    def __init__(self, step=0):
        self.settings = Settings()
        self.weights = {"hidden": np.full((400, 400), step, np.float32), "bias": np.zeros(400)}
        self._step = step


with tempfile.TemporaryDirectory() as folder:
    store = Path(folder, "experiments.zarr")
    for step in (60, 120):
        root = chunkflow.save(Experiment(step), store, "run", if_exists="rename")
        chunkflow.set_attrs(store, {"accuracy": step / 200}, root)
    print("roots:", list(chunkflow.open_mapping(store)))
    print("as a namespace:", chunkflow.load(store, root).settings)
    experiment = chunkflow.load(store, root, into=Experiment())
    print(f"{root} is at step {experiment._step}:", chunkflow.open_mapping(store, root).attrs)
