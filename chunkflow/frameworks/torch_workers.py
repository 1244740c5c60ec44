"""A loader's progress, as a process and the workers of its DataLoader share it."""

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch.utils.data import get_worker_info

from chunkflow.base.errors import ChunkflowError
from chunkflow.batches.ranks import Rank, detect_rank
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

    def __init__(self, progress: PositionTracker) -> None:
        vars(self).update(vars(progress))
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
        return self._parent_rank or detect_rank()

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
            self._joined = self._join((self._joined or self._find_pass())._replace(start=bookmark))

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

    def join_pass(self, lay_out: Callable[[Position], Position]) -> PassEntry:
        """In a worker: begin the pass that it has loaded a state for, or else the next."""
        entry, self._joined = self._joined, None
        if entry is None:
            found = self._find_pass()
            start = lay_out(self.caller.start_of_pass(found.start.position))
            entry = self._join(found._replace(start=Bookmark(start)))
        self._upcoming, self._running = entry.following, entry
        self.reach(entry.start)
        return entry

    def start_of(self, entry: PassEntry, lay_out: Callable[[Position], Position]) -> Bookmark:
        """Say where a worker goes on. Each has loaded the state after its own last batch."""
        starts = self._shared_board().starts_of(entry)
        layout = lay_out(entry.start.position).at_start_of_stage
        if all(start.position.at_start_of_stage == layout for start in starts):
            return entry.start
        return furthest(starts)

    def restate(self, entry: PassEntry, start: Bookmark) -> None:
        """Note the layout that a pass has taken, where the next one's start depends on it."""
        self._upcoming = self._join(entry._replace(start=start)).following

    def leave_pass(self, entry: PassEntry) -> None:
        if self._running is entry:  # an abandoned pass may end after the next has begun
            self._running = None

    def _find_pass(self) -> PassEntry:
        worker = get_worker_info()
        crew = f"{worker.seed - worker.id}/{worker.num_workers}"
        return self._shared_board().find_pass(worker.id, crew)

    def _join(self, entry: PassEntry) -> PassEntry:
        self._shared_board().join(get_worker_info().id, entry)
        return entry

    def _shared_board(self) -> PassRegistry:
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
