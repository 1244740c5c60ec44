"""How a DataLoader's workers agree on a pass, with each other and with their parent.

Workers get a copy of the dataset and tell nobody what they do. So each keeps a note, in a temporary
folder, of the pass that it is in; and the parent keeps one of where the user last put the loader.
A pass begins where the latest note says that the next should. Each worker resumes from a state of
its own, so of one pass's notes, that of the worker which had come furthest holds.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable
from multiprocessing.util import Finalize
from pathlib import Path
from typing import NamedTuple

from chunkflow.base.errors import ChunkflowError
from chunkflow.batches.state import Bookmark
from chunkflow.plans.epoch import Position

_PARENT = "parent"


class PassEntry(NamedTuple):
    """Where one pass of a DataLoader's workers began, or where the parent chose to go on."""

    number: int
    """Passes, and the parent's choices, count up together."""
    crew: str | None
    """What the workers of one DataLoader have in common. None for the parent."""
    start: Bookmark
    following: Position
    """Where the next pass starts. With epochs of a fixed length, this one's layout decides that."""


class PassRegistry:
    """The folder lasts as long as this object does in the process that made it."""

    def __init__(self, position: Position) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="chunkflow-workers-"))
        Finalize(self, shutil.rmtree, (self._folder, True), exitpriority=0)
        self._write(_PARENT, PassEntry(0, None, Bookmark(position), position))

    def latest(self) -> PassEntry:
        return _latest(self._notes().values())

    def choose(self, position: Position) -> int:
        """Say where the next pass starts, and return the number of that note."""
        number = self.latest().number + 1
        self._write(_PARENT, PassEntry(number, None, Bookmark(position), position))
        return number

    def find_pass(self, worker: int, crew: str) -> PassEntry:
        """Return the pass that others of the crew have begun without this worker, or a new one."""
        notes = self._notes()
        seen = notes[str(worker)].number if str(worker) in notes else 0
        begun = [entry for entry in notes.values() if entry.crew == crew and entry.number > seen]
        if begun:
            return _latest(begun)
        number, _, _, start = _latest(notes.values())
        return PassEntry(number + 1, crew, Bookmark(start), start.at_epoch(start.epoch + 1))

    def join(self, worker: int, entry: PassEntry) -> None:
        self._write(str(worker), entry)

    def starts_of(self, own: PassEntry) -> list[Bookmark]:
        """Return where each worker that has joined a pass began it."""
        return [entry.start for entry in self._notes().values() if entry[:2] == own[:2]]

    def _notes(self) -> dict[str, PassEntry]:
        notes = {}
        for file in self._folder.glob("*.json"):
            number, crew, *places = json.loads(file.read_text())
            start, following = map(Bookmark.from_json, places)
            notes[file.stem] = PassEntry(number, crew, start, following.position)
        if not notes:
            raise ChunkflowError(
                f"{self._folder}, where a DataLoader's workers keep count of epochs, was deleted. "
                "Set TMPDIR to a folder that is not cleaned while the run lasts."
            )
        return notes

    def _write(self, name: str, entry: PassEntry) -> None:
        draft = self._folder / name
        places = entry.start.to_json(), Bookmark(entry.following).to_json()
        draft.write_text(json.dumps([entry.number, entry.crew, *places]))
        draft.replace(draft.with_suffix(".json"))


def _latest(entries: Iterable[PassEntry]) -> PassEntry:
    return max(entries, key=lambda entry: (entry.number, entry.start.position.steps))
