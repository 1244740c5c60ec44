"""Where a loader stands, and that position as JSON, which docs/format.md specifies."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from chunkflow.base.errors import UsageError, counted
from chunkflow.batches.schedule import Schedule
from chunkflow.plans.epoch import Anchor, Position, Stage

State = dict[str, Any]

STATE_VERSION = 2
_MOST_RANKS = 2**20
_DAMAGED = "This state is damaged or was edited. Load another, or choose an epoch with set_epoch."


class Bookmark(NamedTuple):
    """A place in an epoch from which a loader can go on."""

    position: Position
    next_worker: int = 0
    """The worker of a DataLoader whose turn it is."""

    def to_json(self) -> State:
        return {**_position_to_json(self.position), "next_worker": self.next_worker}

    @classmethod
    def from_json(cls, state: Mapping[str, Any]) -> "Bookmark":
        return cls(_position_from_json(state), _count(state["next_worker"]))


def _position_to_json(position: Position) -> State:
    state: State = {
        "seed": position.seed,
        "epoch": position.epoch,
        "stages": [stage._asdict() for stage in position.stages],
        "piece_rows": position.piece_rows,
    }
    if anchor := position.anchor:
        state["anchor"] = anchor._asdict() | {"in_data": _position_to_json(anchor.in_data)}
    return state


def _position_from_json(state: Mapping[str, Any]) -> Position:
    stages = tuple(_stage(**entry) for entry in state["stages"])
    seed = None if state["seed"] is None else _count(state["seed"], most=math.inf)
    piece_rows = None if state["piece_rows"] is None else _count(state["piece_rows"])
    is_vast = any(stage.ranks * stage.workers > _MOST_RANKS for stage in stages)
    if is_vast or (stages and piece_rows is None) or not all(each.steps for each in stages[:-1]):
        raise ValueError
    anchor = _anchor(**state["anchor"]) if "anchor" in state else None
    return Position(seed, _count(state["epoch"]), stages, piece_rows, anchor)


def _anchor(epoch: object, steps: object, in_data: Mapping[str, Any]) -> Anchor:
    return Anchor(_count(epoch), _count(steps), _position_from_json(in_data))


def _stage(drop_last: object, steps: object, **sizes: object) -> Stage:
    if not isinstance(drop_last, bool):
        raise TypeError
    counts = {name: _count(value, least=1) for name, value in sizes.items()}
    return Stage(drop_last=drop_last, steps=_count(steps), **counts)


def _count(value: object, least: int = 0, most: float = 2**62) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError
    return value


def save_state(bookmark: Bookmark, schedule: Schedule) -> State:
    data = {"rows": schedule.row_count, "data": schedule.fingerprint}
    state = {"chunkflow": STATE_VERSION, **data, **bookmark.to_json()}
    if state["piece_rows"] == 0 or not schedule.piece_lengths:  # format 1 can say that
        del state["piece_rows"]
        state["chunkflow"] = 1
    return state


def load_state(state: object, schedule: Schedule) -> Bookmark:
    """Read a loader's state, or that of a `StatefulDataLoader`, which has one for each worker."""
    found = [_load_one(each, schedule) for each in _states_in(state)]
    if not found or not isinstance(state, Mapping):
        raise UsageError(f"{state!r:.80} is no loader's state. Give what state_dict() returned.")
    bookmark = furthest(found)
    position = bookmark.position
    if state.get("_iterator_finished") and "_snapshot" in state:
        return Bookmark(position.at_epoch(position.epoch + 1))
    if state.get("_steps_since_snapshot"):
        raise UsageError(
            "This state was taken between two snapshots of a StatefulDataLoader. Load it into one "
            "with the same layout, or keep snapshot_every_n_steps=1."
        )
    return bookmark


def furthest(bookmarks: Sequence[Bookmark]) -> Bookmark:
    """Return where a pass stands, given where each of its workers last saw it."""
    latest = max(bookmarks, key=lambda bookmark: bookmark.position.steps)
    reached = latest.position
    for position, _ in bookmarks:
        is_same_pass = (position.seed, position.epoch) == (reached.seed, reached.epoch)
        # In turns, no worker is a whole round behind, in the stages that it knows of.
        most_behind = sum(stage.workers - 1 for stage in reached.stages)
        if not is_same_pass or reached.steps - position.steps > most_behind:
            raise UsageError(
                "The workers' states are not those of one pass in turns. Resume from the state of "
                "one DataLoader that has in_order=True."
            )
    return latest


def _states_in(state: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(state, Mapping) and "chunkflow" in state:
        yield state
    elif isinstance(state, Mapping):
        for key in ("_snapshot", "_worker_snapshots", "dataset_state"):
            yield from _states_in(state.get(key))
        for key in (key for key in state if str(key).startswith("worker_")):
            yield from _states_in(state[key])


def _load_one(state: Mapping[str, Any], schedule: Schedule) -> Bookmark:
    if state["chunkflow"] == 1:
        state = {**state, "piece_rows": 0}
    elif state["chunkflow"] != STATE_VERSION:
        raise UsageError(
            f"This state has format {state['chunkflow']!r:.20}, and this chunkflow reads those "
            f"up to {STATE_VERSION}. Upgrade chunkflow."
        )
    try:
        bookmark, rows, data = Bookmark.from_json(state), _count(state["rows"]), state["data"]
    except (KeyError, TypeError, ValueError):
        raise UsageError(_DAMAGED) from None
    if (rows, data) != (schedule.row_count, schedule.fingerprint):
        difference = "other values, columns, rows, chunks or weights, or another bucket or steps"
        if rows != schedule.row_count:
            difference = f"{counted(rows, 'row')}, where this has {schedule.row_count:,}"
        raise UsageError(
            f"This state is from other data: a dataset of {difference}. Open the data as it was "
            "then, or choose an epoch with set_epoch."
        )
    if (bookmark.position.seed is not None) != schedule.shuffles:
        raise UsageError(
            f"This state is from a loader with shuffle={not schedule.shuffles}. Give this one the "
            "same, or choose an epoch with set_epoch."
        )
    if (piece_rows := bookmark.position.piece_rows) and piece_rows not in schedule.piece_lengths:
        raise UsageError(_DAMAGED)
    with suppress(ValueError):  # its ranks could not have had equal steps
        if schedule.is_possible(bookmark.position):
            return bookmark
    raise UsageError(_DAMAGED)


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
