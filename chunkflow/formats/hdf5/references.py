"""References to objects, regions and attributes, as text.

A reference to an object is its path, and a null one is empty. Any other is a JSON object.
"""

import ctypes
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from h5py import h5f, h5g, h5i, h5s

from chunkflow.formats.hdf5.file import Hdf5File
from chunkflow.formats.hdf5.library import DEFAULT, H5PY_ERRORS, call, open_space_with, open_with
from chunkflow.formats.hdf5.unlinked import Unlinked
from chunkflow.model.forms import Json, decode, encode

# The three types of reference, by their size in memory. HDF5 1.12 added the last, for any target.
_OBJECT_NBYTES, _REGION_NBYTES = 8, 12
_OBJECT, _REGION, _NEW_REGION, _NEW_ATTRIBUTE = 0, 1, 3, 4
_LONGEST_NAME = 2**16


def address_of(node: Any) -> int:
    return int(h5g.get_objinfo(node).objno[0])


@dataclass(eq=False)
class ReferenceReader:
    """Turns one file's references into text that names their targets by path."""

    file: Hdf5File
    unlinked: Unlinked = field(default_factory=Unlinked)
    paths: dict[int, str] = field(default_factory=dict)
    """The path in the source of each object of this file, by its address."""
    is_partial: bool = False
    """Whether `paths` may lack objects that the source has."""
    opened: int = 0
    """How many references it has had to open, which is slow."""

    def spell(self, reference: bytes) -> bytes:
        if not any(reference):
            return b""
        if len(reference) == _OBJECT_NBYTES:
            path = self.paths.get(int(np.frombuffer(reference, np.uint64)[0]))
            if path is not None:
                return encode(f"/{path}")
        self.opened += 1
        if len(reference) > _REGION_NBYTES:
            return self._spell_new(reference)
        root = self.file.node("")
        kind = _REGION if len(reference) == _REGION_NBYTES else _OBJECT
        try:
            target = open_with("H5Rdereference2", root, DEFAULT, kind, reference)
        except H5PY_ERRORS:
            self.unlinked.lost.add((self.file.path, reference))
            return b""
        if kind == _OBJECT:
            return self._spelled(target, {})
        return self._spelled(
            target, _selection(open_space_with("H5Rget_region", root, kind, reference))
        )

    def _spell_new(self, reference: bytes) -> bytes:
        # Opening notes the file in the reference, so HDF5 must get one that it may change and free.
        own = ctypes.create_string_buffer(len(reference))
        call("H5Rcopy", reference, own)
        try:
            kind = call("H5Rget_type", own)
            target, details = open_with("H5Ropen_object", own, DEFAULT, DEFAULT), {}
            if kind in (_REGION, _NEW_REGION):
                details = _selection(open_space_with("H5Ropen_region", own, DEFAULT, DEFAULT))
            if kind == _NEW_ATTRIBUTE:
                name = ctypes.create_string_buffer(_LONGEST_NAME)
                call("H5Rget_attr_name", own, name, ctypes.c_size_t(len(name)))
                details = {"attribute": decode(name.value)}
            return self._spelled(target, details)
        finally:
            call("H5Rdestroy", own)

    def _spelled(self, target: Any, details: Json) -> bytes:
        is_here = target.fileno == self.file.node("").fileno
        if is_here and self.is_partial and (name := h5i.get_name(target)):
            found = {"path": decode(name), **details}
        elif is_here and (path := self.paths.get(address_of(target))) is not None:
            found = {"path": f"/{path}", **details}
        elif name := h5i.get_name(target):
            # It lies in a file, or a part of one, that is not copied.
            file = self.file.path.name if is_here else decode(h5f.get_name(target))
            found = {"file": file, "path": decode(name), **details}
        elif is_here and (path := self.unlinked.path_of(self.file, address_of(target))):
            # What is left of a deleted object looks just like one that was kept on purpose.
            self.paths[address_of(target)], found = path, {"path": f"/{path}", **details}
        else:
            self.unlinked.lost.add((self.file.path, address_of(target)))
            return b""
        return encode(json.dumps(found, ensure_ascii=False) if len(found) > 1 else found["path"])


def _selection(space: h5s.SpaceID) -> Json:
    kind = space.get_select_type()
    if kind == h5s.SEL_ALL:
        return {"all": True}
    if kind == h5s.SEL_POINTS:
        return {"points": space.get_select_elem_pointlist().tolist()}
    if not space.get_select_npoints():
        return {"blocks": []}
    if space.is_regular_hyperslab():
        parts = zip(
            ("start", "stride", "count", "block"), space.get_regular_hyperslab(), strict=True
        )
        return {"hyperslab": dict(parts)}
    return {"blocks": space.get_select_hyper_blocklist().tolist()}


class ReferenceWriter:
    """Makes the references for one write. `find` opens the object at a path, if there is one."""

    def __init__(self, find: Callable[[str], Any | None], lose: Callable[[str], None]) -> None:
        self._find, self._lose = find, lose
        self._held: list[object] = []
        self._new_references: list[Any] = []

    def hold(self, memory: object) -> None:
        self._held.append(memory)

    def close(self) -> None:
        for reference in self._new_references:
            call("H5Rdestroy", reference)

    def make(self, text: bytes, size: int) -> bytes:
        if not text:
            return bytes(size)
        wanted = json.loads(decode(text)) if text.startswith(b"{") else {"path": decode(text)}
        if "file" in wanted or (target := self._find(wanted["path"])) is None:
            self._lose(decode(text))
            return bytes(size)
        reference, space = ctypes.create_string_buffer(size), _space(target, wanted)
        if size <= _REGION_NBYTES:
            kind = (_REGION, space) if space else (_OBJECT, ctypes.c_int64(-1))
            call("H5Rcreate", reference, target, b".", *kind)
            return reference.raw
        if space:
            call("H5Rcreate_region", target, b".", space, DEFAULT, reference)
        elif "attribute" in wanted:
            call("H5Rcreate_attr", target, b".", encode(wanted["attribute"]), DEFAULT, reference)
        else:
            call("H5Rcreate_object", target, b".", DEFAULT, reference)
        self._new_references.append(reference)
        return reference.raw


def _space(dataset: Any, wanted: Json) -> Any | None:
    if not wanted.keys() & {"all", "points", "hyperslab", "blocks"}:
        return None
    space = dataset.get_space()
    if "points" in wanted:
        space.select_elements(wanted["points"])
    elif "hyperslab" in wanted:
        space.select_hyperslab(**{name: tuple(axes) for name, axes in wanted["hyperslab"].items()})
    elif "blocks" in wanted:
        space.select_none()
        for first, last in wanted["blocks"]:
            count = tuple(np.subtract(last, first) + 1)
            space.select_hyperslab(tuple(first), count, op=h5s.SELECT_OR)
    return space
