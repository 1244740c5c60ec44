"""The column that says which episode each row is of, in a store of gathered groups."""

from collections.abc import Iterable

import numpy as np

from chunkflow.patterns import lineage
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import whole
from chunkflow.storage.arrays import Array
from chunkflow.storage.stacked import StackedArray
from chunkflow.storage.tree import Source, parent_of

EPISODE_NAMES = "episode_names"
"""The attribute by which such a column is known."""


def episode_columns(source: Source, paths: Iterable[str]) -> list[str]:
    """Return those that some arrays belong to: as long as they are, and beside or above them."""
    places = {(above, source.arrays[p].shape[:1]) for p in paths for above in lineage(p)}
    return [
        path
        for path, array in source.arrays.items()
        if EPISODE_NAMES in source.nodes[path].attributes and array.dtype.kind == "i"
        if (parent_of(path), array.shape) in places
    ]


def episode_numbers(column: Array) -> Integers:
    """Number the episodes through all rows, though each joined store numbers its own from 0."""
    begins = np.diff(column.values(whole(column.shape)), prepend=-1) != 0
    if isinstance(column, StackedArray):
        begins[[start for start in column.starts if start < len(begins)]] = True
    return np.cumsum(begins)
