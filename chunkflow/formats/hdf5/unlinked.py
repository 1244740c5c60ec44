"""Objects that no link leads to, but references do. They become members of a group of their own."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from chunkflow.formats.hdf5.file import Hdf5File
from chunkflow.io.paths import AnyPath
from chunkflow.model.tree import child

Address = tuple[AnyPath, int]


@dataclass(eq=False)
class Unlinked:
    """Names such objects by numbers, in the order in which references to them are read."""

    group: str = ""
    is_adopting: bool = False
    paths: dict[Address, str] = field(default_factory=dict)
    adopted: deque[tuple[str, Hdf5File, int]] = field(default_factory=deque)
    """Those that have a name, and are still to be listed."""
    lost: set[object] = field(default_factory=set)
    """The targets of the references that are read as null."""

    def path_of(self, file: Hdf5File, address: int) -> str | None:
        if self.is_adopting and (file.path, address) not in self.paths:
            path = self.paths[file.path, address] = child(self.group, str(len(self.paths)))
            self.adopted.append((path, file, address))
        return self.paths.get((file.path, address))

    @contextmanager
    def adopting(self, is_adopting: bool) -> Iterator[None]:
        before, self.is_adopting = self.is_adopting, is_adopting
        try:
            yield
        finally:
            self.is_adopting = before


@dataclass(eq=False, kw_only=True)
class UnlinkedOfPart(Unlinked):
    """For a part of a file. The names depend on all of it, which is listed if one is needed."""

    list_whole: Callable[[], Unlinked]

    @cached_property
    def _whole(self) -> Unlinked:
        return self.list_whole()

    def path_of(self, file: Hdf5File, address: int) -> str | None:
        return self._whole.path_of(file, address)
