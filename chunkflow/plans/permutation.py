"""Seeded orders that are the same on every machine and in every release of NumPy."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkflow import kernel
from chunkflow.kernel.twin import number_keys
from chunkflow.plans.regions import strips

Integers = NDArray[np.int64]
Keys = NDArray[np.uint64]
Labels = NDArray[np.unsignedinteger[Any]]
"""A number from 0 for each row, in as few bytes as will do."""

_ROUNDS = 6
_BIN_BITS = 14


def derive_key(*parts: int | str | None) -> int:
    """Return 64 bits that depend on every part, so that no two uses of a seed share an order."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def random_keys(key: int, count: int) -> Keys:
    # NumPy promises that PCG64's raw stream stays as it is; Generator's methods may change.
    return np.random.PCG64(key).random_raw(count)


def permutation(count: int, key: int) -> Integers:
    """Return 0 to `count` - 1 in a random order, using 8 bytes for each."""
    return kernel.shuffle(count, key)


def shares_of_permutation(count: int, key: int, ends: Integers) -> Iterator[Labels]:
    """Cut `permutation(count, key)` at `ends`, and yield each number's share, in strips.

    The order is never built. Its keys are drawn three times: to count those of each bin, to sort
    the few bins in which a share ends, and to compare each with the first key of every share.
    """

    def drawn() -> Iterator[Keys]:
        stream = np.random.PCG64(key)
        return (number_keys(stream.random_raw(s.stop - s.start), s, count) for s in strips(count))

    def bins(keys: Keys) -> Integers:
        return (keys >> np.uint64(64 - _BIN_BITS)).view(np.int64)

    ends, sizes = ends[ends < count], np.zeros(2**_BIN_BITS, np.int64)
    for keys in drawn():
        sizes += np.bincount(bins(keys), minlength=len(sizes))
    homes = np.searchsorted(np.cumsum(sizes), ends, "right")
    is_home = np.isin(np.arange(len(sizes)), homes)
    near = np.concatenate([np.empty(0, np.uint64), *(k[is_home[bins(k)]] for k in drawn())])
    firsts = np.sort(near)[ends - np.cumsum(sizes * ~is_home)[homes]]
    for keys in drawn():
        shares = np.zeros(len(keys), np.min_scalar_type(len(firsts)))
        for first in firsts:
            shares += keys >= first
        yield shares


def permute(positions: Integers, count: int, keys: Keys) -> Integers:
    """Return what stands at `positions` in a random order of `count` items, without building it.

    `keys` holds one key, or one for each position to look each up in an order of its own.
    """
    side = np.uint64(math.isqrt(max(count - 1, 0)) + 1)
    items = positions.astype(np.uint64)
    # A Feistel network orders a square of side x side items; go on from those outside the range.
    outside = np.arange(len(items))
    while len(outside):
        left, right = np.divmod(items[outside], side)
        round_keys = keys[outside] if len(keys) > 1 else keys
        for _ in range(_ROUNDS):
            round_keys = _mix(round_keys)
            left, right = right, (left + _mix(right ^ round_keys) % side) % side
        items[outside] = left * side + right
        outside = outside[items[outside] >= count]
    # Walking the cycles favours some places; a random rotation makes each equally likely.
    return ((items + keys % np.uint64(max(count, 1))) % np.uint64(max(count, 1))).view(np.int64)


def keys_of(numbers: Keys, key: int | Keys) -> Keys:
    """Return random bits for each of some numbers, whichever others are asked for."""
    return _mix(_mix(numbers) ^ np.asarray(key, np.uint64))


def _mix(bits: Keys) -> Keys:
    """One step of SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
