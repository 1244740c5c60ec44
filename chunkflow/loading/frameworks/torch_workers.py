"""A loader's progress, as a process and the workers of its DataLoader share it."""

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch.utils.data import get_worker_info

from chunkflow.errors import ChunkflowError
from chunkflow.loading.frameworks.board import Board, Note
from chunkflow.loading.progress import Progress
from chunkflow.loading.ranks import Rank, detect_rank
from chunkflow.loading.state import Bookmark, furthest
from chunkflow.plans.epoch import Position

_WORKERS_KNOW = (
    "A DataLoader's workers have run this loader, and only they know how far it has come. Use "
    "torchdata's StatefulDataLoader and its state_dict(). Between epochs, set_epoch() gives this "
    "loader a state of its own again."
)


class SharedProgress(Progress):
    """It has no board until it is copied into another process."""

    def __init__(self, progress: Progress) -> None:
        vars(self).update(vars(progress))
        self._board: Board | None = None
        self._owner: int | None = None
        self._note_seen = 0
        self._chosen: Bookmark | None = None
        """A state that a worker was given for its next pass."""
        self._parent_rank: Rank | None = None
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
        if self._owner != os.getpid():  # each rank needs a board of its own
            self._board, self._owner, self._note_seen = Board(self._upcoming), os.getpid(), 0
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
        self._catch_up()
        return super().reached

    def move_to(self, bookmark: Bookmark) -> None:
        super().move_to(bookmark)
        self._chosen = bookmark if get_worker_info() else None

    def _set_upcoming(self, position: Position) -> None:
        super()._set_upcoming(position)
        if self._board and self._owner == os.getpid():
            self._note_seen = self._board.choose(position)

    def _catch_up(self) -> None:
        if not self._board or self._owner != os.getpid():
            return
        if (note := self._board.latest()).number > self._note_seen:
            self._note_seen, self._upcoming = note.number, note.following
            self.lose_track(_WORKERS_KNOW)

    def join_pass(self, lay_out: Callable[[Position], Position]) -> Callable[[], Bookmark]:
        """In a worker: join a pass, and return the function that says where its steps begin.

        A StatefulDataLoader gives each worker the state after that worker's last batch. All have
        joined before any is asked for a batch, and by then the latest of these is known.
        """
        worker, board = get_worker_info(), self._board
        if not board:
            raise ChunkflowError(
                "This loader was not handed to its workers by their parent. Call to_torch() before "
                "the DataLoader starts, in a process that can write to a temporary folder."
            )
        found = board.find_pass(worker.id, f"{worker.seed - worker.id}/{worker.num_workers}")
        chosen, self._chosen = self._chosen, None
        start = chosen or Bookmark(lay_out(found.start.position))
        board.join(worker.id, note := Note(found.number, found.crew, start))
        self._upcoming = note.following
        self.reach(start)
        return lambda: furthest(board.starts_of(note)) if chosen else start


_alive: WeakSet[SharedProgress] = WeakSet()


def _hand_over_all() -> None:
    for progress in list(_alive):
        progress.hand_over()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hand_over_all)
