"""Numbering the distinct values of rows in sorted order, in a few bytes a row."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkflow.plans.permutation import Integers, Labels
from chunkflow.plans.regions import strips

Strip = tuple[slice | Integers, NDArray[Any]]
"""Some positions, and the values there."""
Scan = Callable[[], Iterable[Strip]]
"""Goes through all positions, each time that it is called."""

_FEW_FIELDS = 2
_ENTRY = np.dtype([("place", ">u4"), ("value", ">u8")])


def numbered(scan: Scan, count: int) -> Labels:
    """A row of several values, such as a one-hot row, is one label, compared field by field."""
    sample = next((values[:0].copy() for _, values in scan()), np.empty((0, 0)))
    if not (fields := math.prod(sample.shape[1:])):
        return np.zeros(count, np.uint8)
    if fields > _FEW_FIELDS and sample.dtype.kind in "biuf" and sample.itemsize <= 8:
        return _numbered_by_keys(scan, count)
    labels = _ranks(partial(_field, scan, 0), count)
    for field in range(1, fields):
        labels = _ranks(partial(_pairs, labels, _ranks(partial(_field, scan, field), count)), count)
    return labels


def _field(scan: Scan, field: int) -> Iterator[Strip]:
    return ((places, values.reshape(len(values), -1)[:, field]) for places, values in scan())


def _pairs(first: Labels, second: Labels) -> Iterator[Strip]:
    base = int(second.max()) + 1
    return ((s, first[s].astype(np.uint64) * base + second[s]) for s in strips(len(first)))


def _ranks(scan: Scan, count: int) -> Labels:
    found: list[NDArray[Any]] = []
    unmerged = 0
    for _, values in scan():
        found.append(np.unique(values))
        if (unmerged := unmerged + len(found[-1])) > 2 * len(found[0]):
            found, unmerged = [_merged(found)], 0
    distinct = _merged(found)
    labels = np.empty(count, np.min_scalar_type(len(distinct)))
    for places, values in scan():
        labels[places] = np.searchsorted(distinct, values)
    return labels


def _merged(found: list[NDArray[Any]]) -> NDArray[Any]:
    return np.unique(np.concatenate(found))


def _numbered_by_keys(scan: Scan, count: int) -> Labels:
    numbers: dict[bytes, int] = {}
    labels: Labels = np.empty(count, np.uint8)
    for places, values in scan():
        own = [numbers.setdefault(key, len(numbers)) for key in _keys(values)]
        labels = labels.astype(np.min_scalar_type(len(numbers)), copy=False)
        labels[places] = own
    ranks = np.argsort([numbers[key] for key in sorted(numbers)]).astype(labels.dtype)
    for strip in strips(count):
        labels[strip] = ranks[labels[strip]]
    return labels


def _keys(values: NDArray[Any]) -> Iterator[bytes]:
    """Spell rows of numbers by the fields that are not 0, in bytes that sort as the rows do.

    Where two rows first differ, a negative number is less than the other's 0 and a positive one
    more. So negative fields count up to the mark that ends a key, and positive ones down to it.
    """
    values = values.reshape(len(values), -1)
    width = values.shape[1]
    rows, fields = np.divmod(np.flatnonzero(values != 0), width)
    found = values[rows, fields]
    entries = np.empty(len(found), _ENTRY)
    entries["place"] = np.where(found < 0, fields, 2 * width - fields)
    if found.dtype.kind == "f":
        bits = np.where(np.isnan(found), np.nan, found).astype(np.float64).view(np.uint64)
        entries["value"] = np.where(found < 0, ~bits, bits)
    else:
        entries["value"] = found.astype(np.uint64)
    text, end = entries.tobytes(), width.to_bytes(4, "big")
    bounds = np.searchsorted(rows, np.arange(len(values) + 1)) * _ENTRY.itemsize
    return (text[start:stop] + end for start, stop in pairwise(bounds.tolist()))
