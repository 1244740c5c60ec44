"""Which blocks stay in memory.

A pass reads each block once, so an LRU cache would drop every block just before its next use.
Keeping a fixed set instead hits as often as any policy can.
"""

from collections import OrderedDict
from collections.abc import Hashable
from enum import IntEnum

Key = tuple[Hashable, int]
"""The block's owner, and its number."""


class Worth(IntEnum):
    """How sure the next use of a block is. A block displaces only those of less worth."""

    RECENT = 0
    """Read at random. These alone displace each other, the least recently used first."""
    EACH_PASS = 1
    MANY_TIMES_A_PASS = 2


class Cache:
    """Not safe for threads: the budget that owns it holds a lock."""

    def __init__(self) -> None:
        self._tiers: list[OrderedDict[Key, tuple[object, int]]] = [OrderedDict() for _ in Worth]
        self._tier_nbytes = [0 for _ in Worth]

    @property
    def nbytes(self) -> int:
        return sum(self._tier_nbytes)

    def get(self, key: Key, worth: Worth) -> object | None:
        """Return a block, which from now on has at least the given worth."""
        for level, tier in enumerate(self._tiers):
            if entry := tier.get(key):
                if level < worth or level == Worth.RECENT:
                    self._add(key, self._pop(level, key), worth)
                return entry[0]
        return None

    def would_admit(self, nbytes: int, worth: Worth, capacity: int) -> bool:
        return nbytes + sum(self._tier_nbytes[max(1, worth) :]) <= capacity

    def put(self, key: Key, block: object, nbytes: int, worth: Worth, capacity: int) -> None:
        if self.nbytes + nbytes > capacity:
            if not self.would_admit(nbytes, worth, capacity):
                return
            self.shrink(capacity - nbytes)
        if self.get(key, worth) is None:
            self._add(key, (block, nbytes), worth)

    def shrink(self, capacity: int) -> None:
        for level, tier in enumerate(self._tiers):
            while tier and self.nbytes > capacity:
                self._pop(level, next(iter(tier)))

    def forget(self, owners: set[Hashable]) -> None:
        for level, tier in enumerate(self._tiers):
            for key in [key for key in tier if key[0] in owners]:
                self._pop(level, key)

    def _add(self, key: Key, entry: tuple[object, int], level: int) -> None:
        self._tiers[level][key] = entry
        self._tier_nbytes[level] += entry[1]

    def _pop(self, level: int, key: Key) -> tuple[object, int]:
        entry = self._tiers[level].pop(key)
        self._tier_nbytes[level] -= entry[1]
        return entry
