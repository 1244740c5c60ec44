"""Making the objects of a source in a new HDF5 file."""

import base64
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5o, h5p, h5s, h5t

from chunkflow.base.errors import TargetError
from chunkflow.base.text import printable
from chunkflow.formats.hdf5.library import DEFAULT, call, open_with, space_of, transfer
from chunkflow.formats.hdf5.outlines import (
    DatasetOutline,
    fields_of,
    fitting_type,
    for_hdf5,
    recorded_type,
)
from chunkflow.formats.hdf5.references import ReferenceWriter
from chunkflow.formats.hdf5.types import Fields, Hdf5Type, parse
from chunkflow.formats.hdf5.usual_types import same_type, usual_type
from chunkflow.formats.netcdf import SCALE_LINKS, scales_listed
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Json, Values, encode, form_from_json
from chunkflow.model.tree import Bare, Group, Link, Node, Source
from chunkflow.plans.regions import Region, Shape, shape_of

_IN_ORDER = h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED
_GZIP_LEVEL = 4


class Hdf5Writer:
    """Creates a source's groups, datasets, links and attributes in an open file."""

    def __init__(
        self, file: h5py.File, source: Source, outlines: Mapping[str, DatasetOutline]
    ) -> None:
        self._root, self._source, self._outlines = h5g.open(file.id, b"/"), source, outlines
        self._places = {"": b"/"}
        """A path by which each object that has been made can be reached."""
        self._named_types: dict[str, Any] = {}
        self._referenced: set[str] = set()
        self.lost_references: dict[str, str] = {}
        """For each place with a reference to something that is not in the file, one such."""

    def make(self, path: str) -> None:
        """Add a name to its group. Names keep their order, so a link may precede its target."""
        node, name, naming = self._source.nodes[path], encode(f"/{path}"), _naming(path)
        if isinstance(node, Link) and node.file:
            self._root.links.create_external(name, encode(node.file), encode(node.target), naming)
            return
        if isinstance(node, Link) and node.kind == "soft":
            self._root.links.create_soft(name, encode(node.target), naming)
            return
        own = node.target[1:] if isinstance(node, Link) else path
        node = self._source.nodes[own]
        if own in self._places:
            self._root.links.create_hard(name, self._root, self._places[own], lcpl=naming)
        elif own in self._outlines:
            self._make_dataset(name, self._outlines[own], node.hdf5, naming)
        elif isinstance(node, Bare):
            h5o.link(self._named_type(own), self._root, name, naming)
        else:
            properties = h5p.create(h5p.GROUP_CREATE)
            track_order(properties, node)
            h5g.create(self._root, name, naming, properties)
        self._places.setdefault(own, name)

    def _named_type(self, path: str) -> Any:
        """A dataset may need a named type before it is the turn of that type's name."""
        if path not in self._named_types:
            stored = self._named_types[path] = recorded_type(self._source.nodes[path].hdf5)
            call("H5Tcommit_anon", self._root, stored, DEFAULT, DEFAULT)
        return self._named_types[path]

    def _make_dataset(
        self, name: bytes, outline: DatasetOutline, record: Json, naming: Any
    ) -> None:
        properties = h5p.create(h5p.DATASET_CREATE)
        track_order(properties, outline.node)
        memory = parse(outline.stored.encode(), writing=True)
        if outline.chunks:
            properties.set_chunk(outline.chunks)
            _set_filters(properties, [] if memory.has_pointers else record.get("filters", []))
        if outline.fill:
            with self._items("", memory, outline.fill, ()) as fill:
                call("H5Pset_fill_value", properties, memory.memory, fill)
        if not outline.is_filled:
            properties.set_fill_time(h5d.FILL_TIME_NEVER)
        space = h5s.create(h5s.NULL) if outline.shape is None else space_of(outline.shape)
        if "maxshape" in record:
            limits = (h5s.UNLIMITED if limit is None else limit for limit in record["maxshape"])
            space = h5s.create_simple(outline.shape, tuple(limits))
        stored = self._named(outline.stored, record)
        open_with("H5Dcreate2", self._root, name, stored, space, naming, properties, DEFAULT)

    def _named(self, stored: Any, record: Json) -> Any:
        """Return the named type that a type came from, if the file is to have that."""
        path = record.get("named_type", "/")[1:]
        node = self._source.nodes.get(path)
        is_there = isinstance(node, Bare) and node.kind == "named type"
        return (
            self._named_type(path)
            if is_there and same_type(self._named_type(path), stored)
            else stored
        )

    def open(self, path: str) -> Any:
        return h5o.open(self._root, self._places[path])

    def write(self, path: str, dataset: Any, region: Region, fields: Fields) -> None:
        memory = parse(self._outlines[path].stored.encode(), writing=True)
        with self._items(f"/{path}", memory, fields, shape_of(region)) as items:
            transfer("H5Dwrite", dataset, memory.memory, region, items)

    def write_attributes(self, path: str) -> None:
        node = self._source.nodes[path]
        if not node.attributes and "comment" not in node.hdf5:
            return
        item = self.open(path)
        # netCDF cannot open a file in which an array's list of scales has a null reference.
        lost = [scale for scale in scales_listed(node) if scale and not self._find(f"/{scale}")]
        if lost:
            self.lost_references[f"/{path}@{SCALE_LINKS[0]}"] = f"/{lost[0]}"
        for name, attribute in node.attributes.items():
            if not (lost and name in SCALE_LINKS):
                self._write_attribute(item, name, attribute, f"/{path}@{name}")
        if "comment" in node.hdf5:
            call("H5Oset_comment", item, encode(node.hdf5["comment"]))

    def _write_attribute(self, item: Any, name: str, attribute: Attribute, label: str) -> None:
        note = attribute.note
        if attribute.is_null:
            stored = recorded_type(note) or usual_type(form_from_json(note["dtype"]))
            h5a.create(item, encode(name), self._named(stored, note), h5s.create(h5s.NULL))
            return
        typed = fields_of(attribute)
        rank = len(note["shape"]) if "fields" in note and () not in typed else None
        stored, shape = fitting_type(
            note, {n: (t.form, t.values.shape) for n, t in typed.items()}, rank
        )
        made = h5a.create(item, encode(name), self._named(stored, note), space_of(shape))
        memory = parse(stored.encode(), writing=True)
        with self._items(label, memory, {n: t.values for n, t in typed.items()}, shape) as items:
            call("H5Awrite", made, memory.memory, items)

    @contextmanager
    def _items(
        self, label: str, memory: Hdf5Type, fields: Fields, shape: Shape
    ) -> Iterator[Values]:
        def lose(reference: str) -> None:
            self.lost_references.setdefault(label, reference)

        items = np.zeros(shape, memory.layout)
        with closing(ReferenceWriter(self._find, lose)) as references:
            memory.join({n: for_hdf5(values) for n, values in fields.items()}, items, references)
            yield items

    def _find(self, path: str) -> Any | None:
        own = self._source.resolve(path)
        if own is None or own not in self._places:
            return None
        self._referenced.add(own)
        return self.open(own)

    def hide_unlinked(self) -> None:
        """Take away the names that the source did not have, if references lead to all of them."""
        for path in self._source.unlinked_groups:
            if self._referenced.issuperset(self._source.members[path]):
                # HDF5 keeps whatever has a link, be that its own.
                (group := self.open(path)).links.create_hard(b"itself", group, b".")
                self._root.unlink(encode(path))


def create_file(path: Path, source: Source) -> h5py.File:
    properties, access = h5p.create(h5p.FILE_CREATE), h5p.create(h5p.FILE_ACCESS)
    if not hasattr(access, "set_file_locking"):
        raise TargetError(
            f"Export needs a later HDF5 than this h5py has, {h5py.version.hdf5_version}. "
            "Install h5py from PyPI or conda-forge."
        )
    properties.set_userblock(len(user_block(source)))
    track_order(properties, source.nodes[""])
    # The oldest format that holds attributes of any size. Newer ones are used only where needed.
    access.set_libver_bounds(h5py.h5f.LIBVER_V18, h5py.h5f.LIBVER_LATEST)
    # HDF5 crashes after it has failed to flush a dataset in closing it, so none keeps any values.
    access.set_cache(0, 1, 0, 1.0)
    access.set_sieve_buf_size(0)
    access.set_file_locking(False, True)  # the caller holds the lock
    return h5py.File(h5py.h5f.create(bytes(path), h5py.h5f.ACC_TRUNC, properties, access))


def user_block(source: Source) -> bytes:
    return base64.b64decode(source.record.get("user_block", ""))


def track_order(properties: Any, node: Node) -> None:
    properties.set_obj_track_times(False)
    if node.hdf5.get("attributes_in_order"):
        properties.set_attr_creation_order(_IN_ORDER)
    if type(node) is Group and node.order is not None:
        properties.set_link_creation_order(_IN_ORDER)


def _naming(path: str) -> Any:
    properties = h5p.create(h5p.LINK_CREATE)
    is_utf8 = not path.isascii() and printable(path) == path
    properties.set_char_encoding(h5t.CSET_UTF8 if is_utf8 else h5t.CSET_ASCII)
    return properties


def _set_filters(properties: Any, original: list[str]) -> None:
    """Any HDF5 reads gzip, and a lossy filter such as ZFP must not be applied a second time."""
    if set(original) - {"fletcher32", "shuffle"}:
        properties.set_shuffle()
        properties.set_deflate(_GZIP_LEVEL)
    if "fletcher32" in original:
        properties.set_fletcher32()
