"""Which blocks stay in memory.

A pass reads each block once, so an LRU cache would drop every block just before its next use.
Keeping a fixed set instead hits as often as any policy can.
"""

from collections import OrderedDict
from collections.abc import Hashable
from enum import IntEnum

Key = tuple[Hashable, int]
"""The block's owner, and its number."""


class CachePriority(IntEnum):
    """How sure the next use of a block is. A block displaces only those of a lower priority."""

    RECENT = 0
    """Read at random. These alone displace each other, the least recently used first."""
    EACH_PASS = 1
    MANY_TIMES_A_PASS = 2


class Cache:
    """Not safe for threads: the budget that owns it holds a lock."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._blocks: dict[Key, object] = {}
        self._tiers: list[OrderedDict[Key, int]] = [OrderedDict() for _ in CachePriority]
        """The size of each block of each priority, the oldest first."""
        self._tier_nbytes = [0 for _ in CachePriority]
        self.by_owner: dict[Hashable, int] = {}

    def get(self, keys: list[Key], priority: CachePriority) -> list[object | None]:
        """Return blocks, which from now on have at least the given priority."""
        for level in range(max(1, priority)):
            if tier := self._tiers[level]:
                for key in [key for key in keys if key in tier]:
                    self._add(key, *self._pop(level, key), priority)
        return list(map(self._blocks.get, keys))

    def room(self, priority: CachePriority, capacity: int) -> int:
        """Return what is free, or held by blocks that one of this priority displaces."""
        return capacity - sum(self._tier_nbytes[max(1, priority) :])

    def put(
        self, key: Key, block: object, nbytes: int, priority: CachePriority, capacity: int
    ) -> None:
        if self.nbytes + nbytes > capacity:
            if nbytes > self.room(priority, capacity):
                return
            self.shrink(capacity - nbytes)
        if key in self._blocks:
            self.get([key], priority)
        else:
            self._add(key, block, nbytes, priority)

    def shrink(self, capacity: int) -> None:
        for level, tier in enumerate(self._tiers):
            while tier and self.nbytes > capacity:
                self._pop(level, next(iter(tier)))

    def discard(self, key: Key) -> None:
        for level, tier in enumerate(self._tiers):
            if key in tier:
                self._pop(level, key)

    def forget(self, owners: set[Hashable]) -> None:
        for level, tier in enumerate(self._tiers):
            for key in [key for key in tier if key[0] in owners]:
                self._pop(level, key)

    def _add(self, key: Key, block: object, nbytes: int, level: int) -> None:
        self._blocks[key], self._tiers[level][key] = block, nbytes
        self._tier_nbytes[level] += nbytes
        self.nbytes += nbytes
        self.by_owner[key[0]] = self.by_owner.get(key[0], 0) + nbytes

    def _pop(self, level: int, key: Key) -> tuple[object, int]:
        nbytes = self._tiers[level].pop(key)
        self._tier_nbytes[level] -= nbytes
        self.nbytes -= nbytes
        if left := self.by_owner.pop(key[0], 0) - nbytes:
            self.by_owner[key[0]] = left
        return self._blocks.pop(key), nbytes
