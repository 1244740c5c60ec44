"""Seeded orders that are the same on every machine and in every release of NumPy."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Keys = NDArray[np.uint64]

_ROUNDS = 6
_STRIP = 2**16


def derive_key(*parts: int | str | None) -> int:
    """Return 64 bits that depend on every part, so that no two uses of a seed share an order."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def random_keys(key: int, count: int) -> Keys:
    # NumPy promises that PCG64's raw stream stays as it is; Generator's methods may change.
    return np.random.PCG64(key).random_raw(count)


def permutation(count: int, key: int) -> Integers:
    """Return 0 to `count` - 1 in a random order, using 8 bytes for each."""
    # With its number in the low bits of each key, a plain sort does the work of a slower argsort.
    low_bits = np.uint64(2 ** count.bit_length() - 1)
    keys = random_keys(key, count)
    for start in range(0, count, _STRIP):
        strip = keys[start : start + _STRIP]
        strip &= ~low_bits
        strip |= np.arange(start, start + len(strip), dtype=np.uint64)
    keys.sort()
    keys &= low_bits
    return keys.view(np.int64)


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


def _mix(bits: Keys) -> Keys:
    """One step of SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
