"""A loader's progress, as a process and the workers of its DataLoader share it."""

import os
from typing import Any
from weakref import WeakSet

from torch.utils.data import get_worker_info

from chunkflow.base.errors import ChunkflowError
from chunkflow.batches.ranks import Rank, detect_rank
from chunkflow.batches.schedule import Schedule
from chunkflow.batches.state import Bookmark, PositionTracker, furthest
from chunkflow.frameworks.callers import Caller, find_caller
from chunkflow.frameworks.pass_registry import PassEntry, PassRegistry
from chunkflow.plans.epoch import Position

_WORKERS_KNOW = (
    "A DataLoader's workers have run this loader, and only they know how far it has come. Use "
    "to_dataloader(), or torchdata's StatefulDataLoader and its state_dict(). Between epochs, "
    "set_epoch() gives this loader a state of its own again."
)


class SharedPositionTracker(PositionTracker):
    """It has no registry until it is copied into another process."""

    def __init__(self, progress: PositionTracker, schedule: Schedule, rank: Rank | None) -> None:
        vars(self).update(vars(progress))
        self._schedule, self._given_rank = schedule, rank
        self._registry: PassRegistry | None = None
        self._owner: int | None = None
        self._entry_seen = 0
        self._joined: PassEntry | None = None
        """The pass that a worker has loaded a state for, and not yet begun."""
        self._running: PassEntry | None = None
        self._parent_rank: Rank | None = None
        self.caller = Caller()
        """The trainer that started the workers."""
        _alive.add(self)

    def __getstate__(self) -> dict[str, Any]:
        self.hand_over()
        return {**vars(self), "_owner": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _alive.add(self)

    def hand_over(self) -> None:
        """Get ready for a copy, which may be a worker's."""
        if get_worker_info() is not None:
            return
        self._parent_rank = detect_rank()  # a spawned worker cannot ask torch.distributed
        self.caller = find_caller()
        if self._owner != os.getpid():  # each rank needs a registry of its own
            self._registry, self._owner, self._entry_seen = (
                PassRegistry(self._upcoming),
                os.getpid(),
                0,
            )
        self._catch_up()

    @property
    def rank(self) -> Rank:
        return self._given_rank or self._parent_rank or detect_rank()

    @property
    def upcoming(self) -> Position:
        self._catch_up()
        return super().upcoming

    @property
    def reached(self) -> Bookmark:
        # A wrapper's generator joins its pass only with its first batch, and is asked before that.
        if get_worker_info() and not self._running:
            return (self._joined or self._find_pass()).start
        self._catch_up()
        return super().reached

    def move_to(self, bookmark: Bookmark) -> None:
        super().move_to(bookmark)
        if get_worker_info():
            # A StatefulDataLoader has all workers load before it asks any for a batch.
            self._joined = self._join(self._joined or self._find_pass(), bookmark)

    def _set_upcoming(self, position: Position) -> None:
        super()._set_upcoming(position)
        if self._registry and self._owner == os.getpid():
            self._entry_seen = self._registry.choose(position)

    def _catch_up(self) -> None:
        if not self._registry or self._owner != os.getpid():
            return
        if (entry := self._registry.latest()).number > self._entry_seen:
            self._entry_seen, self._upcoming = entry.number, entry.following
            self.lose_track(_WORKERS_KNOW)

    def join_pass(self) -> PassEntry:
        """In a worker: begin the pass that it has loaded a state for, or else the next."""
        entry, self._joined = self._joined, None
        if entry is None:
            found = self._find_pass()
            start = self._lay_out(self.caller.start_of_pass(found.start.position))
            entry = self._join(found, Bookmark(start))
        self._upcoming, self._running = entry.following, entry
        self.reach(entry.start)
        return entry

    def start_of(self, entry: PassEntry) -> Bookmark:
        """Say where a worker goes on, laid out. Each has the state after its own last batch."""
        start, starts = entry.start, self._shared_registry().starts_of(entry)
        layout = self._lay_out(start.position).at_start_of_stage
        if any(each.position.at_start_of_stage != layout for each in starts):
            start = furthest(starts)
        position = self._lay_out(start.position)
        self._upcoming = position.at_epoch(position.epoch + 1)
        return start._replace(position=position)

    def leave_pass(self, entry: PassEntry) -> None:
        if self._running is entry:  # an abandoned pass may end after the next has begun
            self._running = None

    def _find_pass(self) -> PassEntry:
        worker = get_worker_info()
        crew = f"{worker.seed - worker.id}/{worker.num_workers}"
        return self._shared_registry().find_pass(worker.id, crew)

    def _lay_out(self, position: Position) -> Position:
        workers = get_worker_info().num_workers
        self._schedule.table.ledger.divide_among(workers)  # which decides the window
        return self._schedule.laid_out(position, self.rank.world_size, workers)

    def _join(self, found: PassEntry, start: Bookmark) -> PassEntry:
        following = self._lay_out(start.position).at_epoch(start.position.epoch + 1)
        entry = found._replace(start=start, following=following)
        self._shared_registry().join(get_worker_info().id, entry)
        return entry

    def _shared_registry(self) -> PassRegistry:
        if not self._registry:
            raise ChunkflowError(
                "This loader was not handed to its workers by their parent. Call to_torch() before "
                "the DataLoader starts, in a process that can write to a temporary folder."
            )
        return self._registry


_alive: WeakSet[SharedPositionTracker] = WeakSet()


def _hand_over_all() -> None:
    for progress in list(_alive):
        progress.hand_over()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hand_over_all)
