"""The accounts of one budget: reservations come first, and the cache has the rest."""

import gc
import os
import threading
import uuid
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from chunkflow.base.errors import BudgetError
from chunkflow.base.sizes import MiB, format_size
from chunkflow.memory.cache import Cache, CachePriority
from chunkflow.memory.pages import Arena, trim_heap

Entry = tuple[int, object, int]
"""A block's number, the block, and its size."""
ENTRY_OVERHEAD_NBYTES = 800
"""What Python takes to keep one stored chunk or decoded block in the cache."""

# The arena holds up to a huge page more than it has given out, which a small budget would feel.
_SLAB_NBYTES = _LEAST_BUDGET_FOR_ARENA = 64 * MiB


class Demand(Protocol):
    """Any plan that says how much memory to reserve for it."""

    @property
    def nbytes(self) -> int: ...


D = TypeVar("D", bound=Demand)


class Ledger:
    """Safe for threads. Each process has its own, shared by all copies that are unpickled there."""

    def __init__(self, limit: int, name: str | None = None) -> None:
        self._whole = limit
        self._workers = 1
        self._name = name or uuid.uuid4().hex
        self._decoded_sizes: dict[Hashable, int] = {}
        self._reset()
        _ledgers[self._name] = self

    def _reset(self) -> None:
        self.peak = self._left_by_failures = 0
        # Reentrant, as the garbage collector may end a reservation on a thread that holds it.
        self._lock = threading.RLock()
        self._reservations: dict[object, int] = {}
        self._loans: dict[object, tuple[int, int]] = {}
        self._cache = Cache()
        self._gone: list[Hashable] = []
        self._arena = Arena(_SLAB_NBYTES)
        self._spares: dict[Hashable, tuple[object, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._whole, self._name)

    @property
    def limit(self) -> int:
        return self._whole // self._workers

    def resize(self, limit: int) -> None:
        with self._lock:
            self._whole = limit
            self._cache.shrink(self._capacity)
            self._settle()

    def divide_among(self, workers: int) -> None:
        """Make this process one of some workers, which together have the budget."""
        self._workers = workers

    @property
    def reserved(self) -> int:
        loans = self._loans.copy().values()
        lent = max([sum(own for own, _ in loans), *(together for _, together in loans)])
        return sum(self._reservations.copy().values()) + lent

    @property
    def cached(self) -> int:
        with self._lock:
            self._drop_gone()
            return self._cache.nbytes

    def require(self, nbytes: int, job: str, remedy: str = "") -> None:
        """Refuse a job that could not run with the whole budget to itself."""
        if nbytes > self.limit:
            job += f" in each of {self._workers} workers" if self._workers > 1 else ""
            smallest = format_size(nbytes * self._workers, round_up=True)
            raise BudgetError(
                f"A memory budget of {format_size(self._whole)} is too small for {job}. The "
                f"smallest that works is {smallest}.{remedy}"
            )

    @property
    def first_offer(self) -> int:
        """What a job is offered that has the budget to itself."""
        return self.limit // 2

    @property
    def offer(self) -> int:
        """Later jobs leave a quarter of the budget for a third."""
        return min(self.first_offer, self.limit * 3 // 4 - self.reserved)

    @contextmanager
    def reserve(self, fit: Callable[[int], D]) -> Iterator[D]:
        """Hold the memory of `fit(offer)`, which exceeds that only where it cannot do with less."""
        token = object()
        if self._left_by_failures > self.limit // 8:
            self._left_by_failures = 0
            gc.collect()
        try:
            if (demand := self._try_reserve(token, fit)) is None:
                gc.collect()  # an abandoned iterator may be waiting for it
                demand = self._try_reserve(token, fit)
            if demand is None:
                held = self.reserved * self._workers
                needed = held + fit(0).nbytes * self._workers
                raise BudgetError(
                    f"Other reads hold {format_size(held)} of the memory budget of "
                    f"{format_size(self._whole)}, which leaves too little for this one. Finish or "
                    "close their iterators, give the loaders a smaller shuffle_window, or raise "
                    f"the budget to {format_size(needed, round_up=True)} or more."
                )
            yield demand
        except Exception:
            # An error, its frames and its future form a cycle, which holds what the job had.
            self._left_by_failures += self._reservations.get(token, 0)
            raise
        finally:
            self._reservations.pop(token, None)

    def _try_reserve(self, token: object, fit: Callable[[int], D]) -> D | None:
        with self._lock:
            demand = fit(self.offer)
            if self.reserved + demand.nbytes > self.limit:
                return None
            self._reservations[token] = demand.nbytes
            self._make_room()
            return demand

    @contextmanager
    def borrow(self, nbytes: int, together: int) -> Iterator[None]:
        """Hold memory for a task of Dask's, which must neither wait nor fail for want of it.

        `together` is for all of its kind that run at once, so that the cache keeps one size.
        """
        token = object()
        try:
            with self._lock:
                self._loans[token] = nbytes, together
                self._make_room()
            yield
        finally:
            self._loans.pop(token, None)

    def _make_room(self) -> None:
        cached = self._cache.nbytes
        self._drop_gone()
        self._cache.shrink(self._capacity)
        if cached - self._cache.nbytes > self.limit // 16:
            trim_heap()  # windows are mapped anew, and cannot use what the blocks had
        self._settle()

    def get(
        self, owner: Hashable, blocks: Iterable[int], priority: CachePriority
    ) -> list[object | None]:
        with self._lock:
            return self._cache.get([(owner, block) for block in blocks], priority)

    def would_admit(self, nbytes: int, priority: CachePriority) -> bool:
        with self._lock:
            return nbytes <= self._cache.room(priority, self._capacity)

    def would_displace_itself(self, owner: Hashable, nbytes: int) -> bool:
        """Whether blocks that are read at random could come in only for others of their owner's."""
        with self._lock:
            own = self._cache.by_owner.get(owner, 0)
            return own + nbytes > self._cache.room(CachePriority.RECENT, self._capacity)

    def put(self, owner: Hashable, entries: Iterable[Entry], priority: CachePriority) -> None:
        with self._lock:
            capacity = self._capacity
            for number, block, nbytes in entries:
                self._cache.put((owner, number), block, nbytes, priority, capacity)
            self._settle()

    @contextmanager
    def filling(
        self, owner: Hashable, sizes: list[int], priority: CachePriority, entries: list[Entry]
    ) -> Iterator[list[memoryview]]:
        """Yield memory for as many blocks as the cache will take. It then takes the `entries`."""
        claims = list(accumulate(size + ENTRY_OVERHEAD_NBYTES for size in sizes))
        claim = (object(), 0)
        try:
            with self._lock:
                if count := bisect_right(claims, self._cache.room(priority, self._capacity)):
                    self._cache.put(claim, None, claims[count - 1], priority, self._capacity)
                    self._settle()
                # Blocks that are read at random would not be dropped along with their neighbours.
                if priority and self.limit >= _LEAST_BUDGET_FOR_ARENA:
                    memory = self._arena.take_many(sizes[:count])
                else:
                    memory = [np.empty(size, np.uint8).data for size in sizes[:count]]
            yield memory
        finally:
            with self._lock:
                self._cache.discard(claim)
                self.put(owner, entries, priority)

    def keep_spare(self, owner: Hashable, spare: object, nbytes: int) -> None:
        """Keep an owner's empty memory for its next job, until anything else needs the room."""
        with self._lock:
            self._spares[owner] = spare, nbytes
            self._settle()

    def take_spare(self, owner: Hashable) -> object | None:
        with self._lock:
            return self._spares.pop(owner, (None, 0))[0]

    def enrol(self, owner: Hashable, decoded_nbytes: int) -> None:
        self._decoded_sizes[owner] = decoded_nbytes

    @property
    def decoded_nbytes(self) -> int:
        """What all the data of all the cache's owners takes without compression."""
        return sum(self._decoded_sizes.copy().values())

    @property
    def has_room_for_decoded(self) -> bool:
        return self.decoded_nbytes <= self._capacity

    def forget(self, owner: Hashable) -> None:
        """Drop an owner's blocks soon. This takes no lock, so a finalizer may call it."""
        self._decoded_sizes.pop(owner, None)
        self._spares.pop(owner, None)
        self._gone.append(owner)

    def forget_now(self, owners: Iterable[Hashable]) -> None:
        for owner in owners:
            self.forget(owner)
        with self._lock:
            self._drop_gone()

    @property
    def _capacity(self) -> int:
        return self.limit - self.reserved

    def _drop_gone(self) -> None:
        if owners := {self._gone.pop() for _ in range(len(self._gone))}:
            self._cache.forget(owners)

    def _settle(self) -> None:
        used = self.reserved + self._cache.nbytes
        self.peak = max(self.peak, used)
        if used + sum(nbytes for _, nbytes in self._spares.copy().values()) > self.limit:
            self._spares.clear()


_ledgers: WeakValueDictionary[str, Ledger] = WeakValueDictionary()


def _unpickle(limit: int, name: str) -> Ledger:
    return _ledgers.get(name) or Ledger(limit, name)


def _reset_all() -> None:
    # The parent's threads, which held the lock and the reservations, do not exist in a child.
    for ledger in list(_ledgers.values()):
        ledger._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
