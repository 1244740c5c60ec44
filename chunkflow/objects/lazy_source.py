"""Listing only the part of a source that is wanted, where listing all of it would be slow."""

from typing import TYPE_CHECKING

from chunkflow.io.locations import AccessOptions
from chunkflow.model.tree import UNLINKED, Link, Source
from chunkflow.sources import open_source
from chunkflow.store.packs import Pack

if TYPE_CHECKING:
    from chunkflow.formats.hdf5.unlinked import Unlinked


class LazySource:
    """A source that is listed only around the paths that are asked for."""

    def __init__(self, location: object, access: AccessOptions) -> None:
        self._top = open_source(location, access, lazy=True)
        self._allows_outside = access.allows_outside
        self._pack = Pack(self._top) if "pack" in self._top.record else None
        self._unpacked: tuple[str | None, Source] | None = None
        self.location = self._top.location
        self.are_separate = self._top.kind == "HDF5" or self._pack is not None
        """Whether each part is a source of its own."""
        self._unlinked: Unlinked | None = None

    def close(self) -> None:
        self._top.close()

    def reach(self, path: str) -> None:
        """Only the whole of an HDF5 file shows what references alone lead to."""
        if self._top.kind == "HDF5" and path.startswith(UNLINKED):
            self._top, self.are_separate = self._hdf5_part("", deep=True), False

    def around(self, path: str, *, deep: bool) -> Source:
        """Return a source that has a path, and all below it, or else only its members' names."""
        if self._top.kind == "HDF5" and self.are_separate:
            return self._hdf5_part(path, deep)
        if self._pack is None:
            return self._top
        if (member := path.partition("/")[0]) not in self._pack.members:
            return self._pack.unpacked(None if deep else ())
        if (last := self._unpacked) is None or last[0] not in (member, None):
            source = self._pack.unpacked([member])
            has_links = any(isinstance(source.nodes[p], Link) for p in source.below(member))
            last = self._unpacked = (None, self._pack.unpacked()) if has_links else (member, source)
        return last[1]

    def _hdf5_part(self, path: str, deep: bool) -> Source:
        from chunkflow.formats.hdf5.file import Hdf5File
        from chunkflow.formats.hdf5.links import ListingScope
        from chunkflow.formats.hdf5.source import open_hdf5, unlinked_of_parts

        file = self._top.handles[0]
        assert isinstance(file, Hdf5File)
        file.check_unchanged()
        outside = self._allows_outside
        self._unlinked = self._unlinked or unlinked_of_parts(file, outside)
        return open_hdf5(
            file, ListingScope(path, deep), allows_outside=outside, unlinked=self._unlinked
        )
