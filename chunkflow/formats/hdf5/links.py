"""Walking an HDF5 file's links, through other files too, and finding each object once."""

import os
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from h5py import h5, h5g, h5l, h5p

from chunkflow.base.errors import SourceError
from chunkflow.base.limits import path_refusal, require_few_objects
from chunkflow.base.patterns import free_name, lineage
from chunkflow.formats.hdf5.file import Hdf5File, hdf5_file, name_by_address
from chunkflow.formats.hdf5.library import H5PY_ERRORS
from chunkflow.formats.hdf5.references import ReferenceReader, address_of
from chunkflow.formats.hdf5.unlinked import Unlinked
from chunkflow.io.files import SourceFile
from chunkflow.io.paths import AnyPath, lies_in
from chunkflow.model.forms import decode, encode
from chunkflow.model.tree import (
    MOST_LINK_HOPS,
    UNLINKED,
    Group,
    Link,
    Node,
    Unreadable,
    child,
    name_of,
    parent_of,
)


class ObjectAddress(NamedTuple):
    """An object, as its file and a path of hard links in that file."""

    file: Hdf5File
    name: str

    def open(self) -> Any:
        return self.file.node(self.name)


class OutsideError(SourceError):
    """A source names a file that it may not draw on."""


class LinkedFiles:
    """The files that one source draws on, each opened once."""

    def __init__(self, main: Hdf5File, *, allows_outside: bool) -> None:
        self.main, real = main, main.path.resolve()
        self.hdf5: dict[AnyPath, Hdf5File] = {real: main}
        self.raw: dict[Path, SourceFile] = {}
        self.used: set[SourceFile] = set()
        """Those that were asked for since this was last emptied."""
        self._spellings = {real: {main.path}}
        self._folders = None if allows_outside else (main.path.parent.resolve(), real.parent)

    def open(self, path: AnyPath) -> Hdf5File:
        if (real := path.resolve()) not in self.hdf5:
            self.require_inside(real)
            self.hdf5[real] = hdf5_file(path)
        self._spellings.setdefault(real, set()).add(path)
        self.used.add(self.hdf5[real])
        return self.hdf5[real]

    def add_raw(self, path: Path) -> None:
        if path not in self.raw:
            self.raw[path] = SourceFile(path)
        self.used.add(self.raw[path])

    def find(self, file: Hdf5File, name: str, *, by_hdf5: bool) -> AnyPath | None:
        """Find a file that another names. `by_hdf5`, the library will look for it too."""
        found = file.beside(name)
        # Where HDF5 looks depends on the symbolic link through which it came to the file.
        for path in self._spellings[file.path.resolve()] if by_hdf5 else ():
            taken = _found_by_hdf5(Path(str(path)), Path(name))
            if taken and not (found and taken.samefile(str(found))):
                raise SourceError(
                    f"for {name} in its virtual sources, HDF5 would take {taken.absolute()}; "
                    "work in another folder, or put the files in place of their symbolic links"
                )
        return found

    def require_inside(self, path: AnyPath) -> None:
        """A stranger's file could otherwise have any file of this machine copied into a store."""
        real = path.resolve()
        if self._folders and not any(lies_in(real, folder) for folder in self._folders):
            raise OutsideError(
                f"{real} lies outside the source's folder; if you trust the source, use "
                "allow_outside=True or --allow-outside"
            )

    def follow(
        self, start: ObjectAddress, path: str, *, by_hdf5: bool = False
    ) -> ObjectAddress | None:
        """Return the object at a path from a group, or None if it leads nowhere."""
        here, steps, hops = start, [path], 0
        while steps:
            name = steps.pop()
            if "/" in name:
                here = here._replace(name="") if name.startswith("/") else here
                steps += name.split("/")[::-1]
            if "/" in name or name in ("", "."):
                continue
            group = here.open()
            if not isinstance(group, h5g.GroupID) or not group.links.exists(encode(name)):
                return None
            kind = group.links.get_info(encode(name)).type
            if kind == h5l.TYPE_HARD:
                here = ObjectAddress(here.file, child(here.name, name))
                continue
            if (hops := hops + 1) > MOST_LINK_HOPS or not (link := _link(group, name, kind)):
                return None
            if link.file is not None:
                if not (found := self.find(here.file, link.file, by_hdf5=by_hdf5)):
                    return None
                here = ObjectAddress(self.open(found), "")
            steps.append(link.target)
        return here


def _found_by_hdf5(file: Path, wanted: Path) -> Path | None:
    """HDF5 looks beside a symbolic link, then in the working directory, then beside its target."""
    tail = Path(wanted.name) if wanted.is_absolute() else wanted
    # Joined to a folder, an absolute name stays itself.
    places = (file.parent / wanted, file.parent / tail, tail, file.resolve().parent / tail)
    return next(filter(os.path.isfile, places), None)


def _link(group: Any, name: str, kind: int) -> Link | None:
    if kind == h5l.TYPE_SOFT:
        return Link(kind="soft", target=decode(group.links.get_val(encode(name))))
    if kind == h5l.TYPE_EXTERNAL:
        file, target = map(decode, group.links.get_val(encode(name)))
        return Link(kind="external", target=target, file=file)
    return None


class ListingScope(NamedTuple):
    """One object of a file, with all below it if `deep`, and else with its members' names."""

    path: str
    deep: bool


class LinkWalk:
    """Finds the groups and links of a file, and the place of every object."""

    def __init__(self, files: LinkedFiles, scope: ListingScope | None, unlinked: Unlinked) -> None:
        self.files, self._scope, self.main = files, scope, files.main
        self.nodes: dict[str, Node] = {}
        self.places: dict[str, ObjectAddress] = {}
        self.unlinked = unlinked
        self._references: dict[Hdf5File, ReferenceReader] = {}
        self._count = 0
        self._groups: deque[str] = deque()
        self._external: deque[tuple[str, Link]] = deque()
        self._soft: deque[tuple[str, Link]] = deque()
        root = ObjectAddress(self.main, "")
        self._add("", root, address_of(root.open()), root.open(), b".")
        self._finish()
        unlinked.group = free_name(UNLINKED, {*self.nodes, *self.places})

    def add_unlinked(self) -> None:
        """Add the objects that the references read so far have brought to light."""
        while self.unlinked.adopted:
            path, file, address = self.unlinked.adopted.popleft()
            self.nodes.setdefault(self.unlinked.group, Group(hdf5={"unlinked": True}))
            place = ObjectAddress(file, name_by_address(address))
            self._add(path, place, address, place.open(), b".")
        self._finish()

    def _finish(self) -> None:
        # An object's own path is its shortest, and one with no link to another file if it has one.
        while self._groups or self._external or self._soft:
            if self._groups:
                self._list(self._groups.popleft())
            else:
                self._follow(*(self._external or self._soft).popleft())

    def references(self, file: Hdf5File) -> ReferenceReader:
        if file not in self._references:
            self._references[file] = ReferenceReader(
                file, self.unlinked, is_partial=bool(self._scope)
            )
        return self._references[file]

    def _add(self, path: str, place: ObjectAddress, address: int, near: Any, name: bytes) -> None:
        if reason := path_refusal(path):
            self.nodes[path] = Unreadable(reason=reason)
            return
        first = self.references(place.file).paths.setdefault(address, path)
        if first != path:
            self.nodes[path] = Link(kind="hard", target=f"/{first}")
            return
        try:
            is_group = h5g.get_objinfo(near, name).type == h5g.GROUP
        except H5PY_ERRORS as error:
            self.nodes[path] = Unreadable(reason=f"HDF5 cannot open it ({error})")
            return
        self.places[path] = place
        if is_group:
            self._groups.append(path)

    def _list(self, path: str) -> None:
        (file, inner), scope = self.places[path], self._scope
        group = file.node(inner)
        is_ordered = group.get_create_plist().get_link_creation_order() & h5p.CRT_ORDER_TRACKED
        try:
            if scope and path in lineage(scope.path)[:-1]:
                members = _member(group, scope.path[len(path) :].lstrip("/").partition("/")[0])
            else:
                self._count += group.get_num_objs()
                require_few_objects(self._count, self.main.path)
                members = _members(group, h5.INDEX_CRT_ORDER if is_ordered else h5.INDEX_NAME)
        except H5PY_ERRORS as error:
            if not path:
                raise
            self.nodes[path] = Unreadable(reason=f"HDF5 cannot list it ({error})")
            del self.places[path]
            return
        self.nodes[path] = Group(order=[name for name, _, _ in members] if is_ordered else None)
        for name, kind, address in members:
            if scope == (path, False):
                self.nodes[child(path, name)] = Unreadable(reason="it was not listed")
            elif kind == h5l.TYPE_HARD:
                self._add(
                    child(path, name),
                    ObjectAddress(file, child(inner, name)),
                    address,
                    group,
                    encode(name),
                )
            elif not (link := _link(group, name, kind)):
                reason = "a user-defined link, which only the program that made it can follow"
                self.nodes[child(path, name)] = Unreadable(reason=reason)
            elif link.kind == "soft" and file is self.main and not scope:
                self.nodes[child(path, name)] = link
            else:
                (self._external if link.file else self._soft).append((child(path, name), link))

    def _follow(self, path: str, link: Link) -> None:
        """Copy what an external link leads to. A soft link in another file may lead anywhere."""
        try:
            place = self.files.follow(self.places[parent_of(path)], name_of(path))
            address = place and address_of(place.open())
        except (SourceError, *H5PY_ERRORS) as error:
            self.nodes[path] = Unreadable(reason=f"its {link} cannot be followed: {error}")
            return
        if not place or address is None:
            self.nodes[path] = link
        elif link.kind == "soft" and address in (paths := self.references(place.file).paths):
            self.nodes[path] = Link(kind="soft", target=f"/{paths[address]}")
        else:
            self._add(path, place, address, place.open(), b".")


def _member(group: Any, name: str) -> list[tuple[str, int, int]]:
    link = group.links.get_info(encode(name))
    return [(name, link.type, link.u)]


def _members(group: Any, index: int) -> list[tuple[str, int, int]]:
    found: list[tuple[str, int, int]] = []
    group.links.iterate(
        lambda name, link: found.append((decode(name), link.type, link.u)),
        info=True,
        idx_type=index,
    )
    return found
