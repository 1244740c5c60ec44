"""Where a loader stands, between passes and within one."""

from chunkflow.base.errors import UsageError
from chunkflow.batches.state import Bookmark
from chunkflow.plans.epoch import Position


class PositionTracker:
    """After a `break`, a checkpoint is of the epoch that was left, and the next pass is another."""

    def __init__(self, position: Position) -> None:
        self._upcoming = position
        self._reached: Bookmark | str = Bookmark(position)
        self._steps_beyond = 0

    @property
    def upcoming(self) -> Position:
        """Where the next pass starts."""
        return self._upcoming

    @property
    def reached(self) -> Bookmark:
        """The first batch that the caller has not received."""
        if isinstance(self._reached, str):
            raise UsageError(self._reached)
        position, steps = self._reached.position, self._steps_beyond
        return Bookmark(position.after(steps)) if steps else self._reached

    def move_to(self, bookmark: Bookmark) -> None:
        self._set_upcoming(bookmark.position)
        self.reach(bookmark)

    def reach(self, bookmark: Bookmark, steps_beyond: int = 0) -> None:
        """Note a position. This happens for each batch, so the adding up is left for later."""
        self._reached, self._steps_beyond = bookmark, steps_beyond

    def lose_track(self, message: str) -> None:
        """Have a checkpoint fail with this message, as only another knows what was received."""
        self._reached = message

    def count_pass(self, start: Position, following: Position) -> None:
        """Move on from `start`, unless the user has chosen another epoch in the meantime."""
        if self.upcoming is start:
            self._set_upcoming(following)

    def _set_upcoming(self, position: Position) -> None:
        self._upcoming = position
