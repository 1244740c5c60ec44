"""Where a new store is written, and how a stopped conversion finds its work there again."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from chunkflow.base.errors import TargetError
from chunkflow.io.remote.paths import AnyPath
from chunkflow.model.forms import Json
from chunkflow.store.spec.stamps import WriterOpening
from chunkflow.store.write import guards
from chunkflow.store.write.destinations import Destination


class ConversionIdentity(NamedTuple):
    """Digests of all that decides what is in the shards."""

    sources: str
    contents: str
    options: str


class Target(ABC):
    """The path of a store to come."""

    folder: AnyPath
    """Where it is built: at that path, unless a whole store is there."""
    shares_scratch: bool
    """Whether the workers of a cluster can read the scratch folder."""

    def __init__(self, path: AnyPath, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self._mark: Json = {"id": uuid.uuid4().hex}
        self._run = uuid.uuid4().hex
        """What tells this run from those that it resumes, whose id it keeps."""
        self.is_resumed = False
        self.started_over = False
        """Whether the work of an earlier run was there, and of no use."""

    @property
    def opening(self) -> WriterOpening:
        return WriterOpening(self._mark["id"], self._mark["id"])

    @abstractmethod
    def building(self, job: ConversionIdentity) -> AbstractContextManager[None]:
        """Make an unfinished store in `folder`. If the job stops, its whole shards stay there."""

    @abstractmethod
    def destination(self, *, on_cluster: bool) -> Destination: ...

    @abstractmethod
    def probe(self) -> AnyPath:
        """Make something new in `folder`, which the workers of a cluster have to see."""

    @abstractmethod
    def empty_scratch_folder(self) -> Path: ...

    @abstractmethod
    def discard(self, key: str) -> None:
        """Remove an array that could not be read to its end."""

    @abstractmethod
    def finish(self, documents: Mapping[str, Json], record: Json) -> int:
        """Write the metadata, make it all durable, mark the store finished and return its size."""

    @abstractmethod
    def _has_shards(self) -> bool: ...

    @abstractmethod
    def _empty(self) -> None:
        """Delete the root's document last, so that what a kill leaves is known for a store."""

    def _take_over(self, job: ConversionIdentity) -> None:
        """Keep what an earlier run of this very job has written, and nothing else."""
        self._mark["job"] = job._asdict()
        mark = guards.mark_of(self.folder) or {}
        earlier = mark.get("job", {})
        self.is_resumed = earlier == self._mark["job"]
        if self.is_resumed:
            self._mark["id"] = str(mark.get("id"))  # the shards are stamped with it
            return
        self.started_over = self._has_shards()
        has_same_sources = earlier.get("sources") == job.sources
        is_stale = has_same_sources and earlier.get("contents") != job.contents
        if self.started_over and not is_stale and not self._overwrite:
            difference = "with other options" if has_same_sources else "from another source"
            raise TargetError(
                f"{self.path} is an unfinished conversion {difference}. Run that one again to "
                "finish it, or start over with overwrite=True or --overwrite."
            )
        self._empty()
