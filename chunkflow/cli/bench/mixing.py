"""How well batches mix the labels of a column."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from chunkflow.base.errors import UsageError, listing
from chunkflow.base.patterns import free_name
from chunkflow.cli.bench.trials import Setup
from chunkflow.dataset.dataset import Dataset
from chunkflow.dataset.row_values import numbered
from chunkflow.plans.permutation import Integers

_MOST_BATCHES = 256
_SORTED_BELOW, _WELL_MIXED = 0.9, 0.97


class Mixing(NamedTuple):
    """The entropy of a batch's labels, as a share of that under a full shuffle."""

    stored: float
    loaded: float

    def lines(self, label: str, *, shuffles: bool) -> Iterator[str]:
        yield (
            f"Batches have {self.loaded:.0%} of a full shuffle's entropy of {label!r}, and rows as "
            f"they are stored {self.stored:.0%}."
        )
        if self.stored >= _SORTED_BELOW:
            return
        if not shuffles or self.loaded >= _WELL_MIXED:
            yield f"The data is sorted by {label!r}, so it needs batches(shuffle=True)."
        else:
            yield (
                f"The data is sorted by {label!r}, and batches(shuffle=True) mixes it only in "
                "part. A larger memory_budget allows a larger shuffle_window."
            )
        if self.loaded < _WELL_MIXED or not shuffles:
            yield "For a full shuffle in any budget, convert it with shuffle=True or --shuffle."


def score_mixing(setup: Setup, dataset: Dataset, labels: Dataset) -> Mixing:
    size = min(setup.batching["batch_size"], len(dataset))
    count, key = min(_MOST_BATCHES, len(dataset) // size), free_name("row", dataset.columns)
    stored = list(np.linspace(0, len(dataset) - size, count, dtype=int)[:, None] + np.arange(size))
    loaded = stored
    if setup.batching["shuffle"]:
        loader = setup.loader(dataset, row_index=key, progress=False)
        loaded = [batch[key] for batch in islice(loader, count)]
    random = np.random.default_rng(0)
    ideal = _entropy(labels, [random.choice(len(dataset), size, replace=False) for _ in loaded])
    scores = (_entropy(labels, rows) / ideal if ideal else 1 for rows in (stored, loaded))
    return Mixing(*(min(1, score) for score in scores))


def open_labels(setup: Setup, dataset: Dataset, label: str, budget: int) -> Dataset:
    labels = setup.open(budget, columns=label)
    if len(labels.columns) > 1:
        raise UsageError(f"--label takes one column, not all of {listing(labels.columns)}.")
    if len(labels) != len(dataset):
        raise UsageError(
            f"{label!r} has {len(labels):,} rows, and the other columns {len(dataset):,}. Give "
            "--label one that lines up with them."
        )
    return labels


def _entropy(labels: Dataset, batches: Sequence[Integers]) -> float:
    (values,) = labels.take(np.concatenate(batches), cache=False).values()
    total = 0.0
    for batch in numbered(values, "--label").reshape(len(batches), -1):
        shares = np.unique(batch, return_counts=True)[1] / len(batch)
        total += float((shares * np.log(1 / shares)).sum())
    return total / len(batches)
