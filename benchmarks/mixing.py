"""How well an order mixes data that is sorted by its label, and what a model learns from it."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np

import chunkflow

FULL = "Full shuffle in memory"

_LABELS, _FEATURES, _ROWS, _BATCH = 100, 1024, 220_000, 256
_BUFFER_ROWS = 1000
_LEARNING_RATE = 0.2

Batches = Iterator[tuple[np.ndarray, np.ndarray]]


def _examples(labels: np.ndarray, seed: int) -> np.ndarray:
    """Unit noise around a centre for each label."""
    centres = np.random.default_rng(0).standard_normal((_LABELS, _FEATURES), np.float32) / 9
    noise = np.random.default_rng(seed).standard_normal((len(labels), _FEATURES), np.float32)
    return centres[labels] + noise


def _in_order(x: np.ndarray, y: np.ndarray, order: np.ndarray) -> Batches:
    for rows in np.split(order, range(_BATCH, len(order), _BATCH)):
        yield x[rows], y[rows]


def _through_buffer(count: int, seed: int) -> np.ndarray:
    """The order that `tf.data`'s `shuffle(1000)` gives."""
    random, order = np.random.default_rng(seed), np.arange(count)
    held = np.minimum(_BUFFER_ROWS, count - order)
    for place, other in enumerate(order + random.integers(held)):
        order[[place, other]] = order[[other, place]]
    return order


def _from_store(store: Path, window: int | None, seed: int) -> Batches:
    loader = chunkflow.open_dataset(store).batches(_BATCH, True, seed, shuffle_window=window)
    return ((batch["x"], batch["y"]) for batch in loader)


def _score(batches: Batches, labels: np.ndarray) -> tuple[float, float]:
    """Return the mean entropy of a batch's labels, and a linear model's accuracy afterwards."""
    weights, entropies = np.zeros((_FEATURES, _LABELS), np.float32), []
    bias, seen = np.zeros(_LABELS, np.float32), np.zeros(_LABELS, int)
    for x, y in batches:
        seen += np.bincount(y, minlength=_LABELS)
        shares = np.unique(y, return_counts=True)[1] / len(y)
        entropies.append(-shares @ np.log(shares))
        logits = x @ weights + bias
        errors = np.exp(logits - logits.max(1, keepdims=True))
        errors /= errors.sum(1, keepdims=True)
        errors[np.arange(len(y)), y] -= 1
        weights -= _LEARNING_RATE / _BATCH * x.T @ errors
        bias -= _LEARNING_RATE / _BATCH * errors.sum(0)
    np.testing.assert_array_equal(seen, np.bincount(labels))
    held_out = np.arange(20_000) % _LABELS
    guesses = (_examples(held_out, seed=2) @ weights + bias).argmax(1)
    return float(np.mean(entropies)), float(np.mean(guesses == held_out))


def scores(folder: Path, scale: float, runs: int) -> dict[str, tuple[float, float]]:
    """Return the entropy and the accuracy of each order, as means over seeds."""
    y = np.arange(rows := int(_ROWS * scale)) * _LABELS // rows
    x, source = _examples(y, seed=1), folder / "sorted.h5"
    with h5py.File(source, "w") as file:
        file["x"], file["y"] = x, y
    plain, shuffled = (
        chunkflow.convert(source, folder / name, overwrite=True, shuffle=shuffle).target
        for name, shuffle in (("sorted.zarr", False), ("shuffled.zarr", True))
    )
    orders: dict[str, Callable[[int], Batches]] = {
        FULL: lambda seed: _in_order(x, y, np.random.default_rng(seed).permutation(rows)),
        "Buffer of 1,000 rows": lambda seed: _in_order(x, y, _through_buffer(rows, seed)),
        "Window of 16 chunks": partial(_from_store, plain, 16),
        "Window of 128 chunks": partial(_from_store, plain, 128),
        "Default window": partial(_from_store, plain, None),
        "Shuffled store, window of 1 chunk": partial(_from_store, shuffled, 1),
        "Shuffled store, window of 128 chunks": partial(_from_store, shuffled, 128),
    }
    return {
        name: tuple(np.mean([_score(order(seed), y) for seed in range(runs)], axis=0))
        for name, order in orders.items()
    }
