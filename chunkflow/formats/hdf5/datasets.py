"""From an HDF5 dataset to its nodes: one array, or one for each field."""

import logging
import math
from typing import Any

import numpy as np
from h5py import h5d, h5s, h5t, h5z

from chunkflow.base.sizes import KiB
from chunkflow.formats.hdf5 import chunks, filters
from chunkflow.formats.hdf5.arrays import ContiguousArray, Hdf5Array
from chunkflow.formats.hdf5.attributes import as_attribute, read_items, type_record
from chunkflow.formats.hdf5.indexed import GzipArray, UnfilteredArray
from chunkflow.formats.hdf5.library import call
from chunkflow.formats.hdf5.references import ReferenceReader
from chunkflow.formats.hdf5.types import Fields, parse
from chunkflow.formats.hdf5.variable import VariableArray
from chunkflow.io.files import SourceFile
from chunkflow.model.arrays import Array
from chunkflow.model.attributes import Names
from chunkflow.model.fields import field_array, field_nodes, field_path
from chunkflow.model.forms import Form, Json, Ragged, Reference
from chunkflow.model.tree import Bare, Node
from chunkflow.plans.regions import cell_count

_log = logging.getLogger(__name__)

# Below this size, HDF5's own loop over chunks is faster than one in Python.
_SMALL_CHUNK_NBYTES = 4 * KiB
_MOST_INDEXED_CHUNKS = 2**19


class Hdf5Dataset:
    """Inspects an open dataset, and chooses how each of its arrays is read."""

    def __init__(self, path: str, name: str, item: Any, references: ReferenceReader) -> None:
        self._path, self._name, self._item, self._references = path, name, item, references
        self._shape = item.shape
        self._properties = item.get_create_plist()
        self._stored = item.get_type()
        self._encoded = self._stored.encode()
        self._type = parse(self._encoded)
        self._pipeline = filters.pipeline(self._properties)
        self._fill_status = self._properties.fill_value_defined()
        self._has_fill = self._fill_status == h5d.FILL_VALUE_USER_DEFINED
        is_chunked = self._properties.get_layout() == h5d.CHUNKED
        self._chunks = self._properties.get_chunk() if is_chunked else None
        self.draws_on: list[SourceFile] = []

    @property
    def lies_elsewhere(self) -> bool:
        properties = self._properties
        return bool(properties.get_external_count() or properties.get_layout() == h5d.VIRTUAL)

    def refusal(self) -> str | None:
        if (reason := filters.missing_filter(self._pipeline)) and self._needs_missing_filter():
            return reason
        return filters.oversized(self._properties, self._stored)

    def _needs_missing_filter(self) -> bool:
        """A writer that lacked an optional filter has stored its chunks without it."""
        steps = enumerate(self._pipeline)
        mask = sum(1 << step for step, number in steps if not h5z.filter_avail(number))
        skipped: set[int] = set()
        is_known = chunks.visit(self._item, lambda chunk: skipped.add(chunk.filter_mask))
        return not is_known or any(~each & mask for each in skipped)

    def nodes(self) -> dict[str, Node]:
        record = type_record(self._stored, self._references)
        if self._shape is None:
            form = next(iter(self._type.fields.values())).form
            return {self._path: Bare(kind="null dataset", hdf5={"dtype": form.to_json(), **record})}
        fill = self._read_fill()
        is_filled = self._properties.get_fill_time() != h5d.FILL_TIME_NEVER
        nodes = field_nodes(self._path, self._shape, self._arrays(fill if is_filled else {}))
        nodes[self._path].hdf5 |= record | self._storage_record(fill, is_filled)
        for names, field in self._type.fields.items():
            if names and field.enum and (leaf := nodes.get(field_path(self._path, names))):
                leaf.hdf5["enum"] = field.enum
        return nodes

    def _read_fill(self) -> Fields:
        if not self._has_fill:
            return {}
        memory = self._type.memory

        def read(out: object) -> None:
            call("H5Pget_fill_value", self._properties, memory, out)

        return read_items(self._type, (), self._references, read)

    def _storage_record(self, fill: Fields, is_filled: bool) -> Json:
        record: Json = {}
        limits = self._item.get_space().get_simple_extent_dims(True)
        if limits != self._shape:
            record["maxshape"] = [None if limit == h5s.UNLIMITED else limit for limit in limits]
        if fill:
            record["fill"] = as_attribute(self._type, fill, ()).to_json()
        if not is_filled:
            record["never_filled"] = True
        if self._chunks:
            record["chunks"] = list(self._chunks)
        if self._pipeline:
            record["filters"] = list(self._pipeline.values())
        return record

    def _arrays(self, fill: Fields) -> dict[Names, Array]:
        fields = self._type.fields
        fixed = [names for names, field in fields.items() if not field.form.dtype.hasobject]
        arrays = self._fixed_arrays(fixed, fill) if fixed else {}
        return {names: arrays.get(names) or self._variable_array(names, fill) for names in fields}

    def _common(self) -> dict[str, Any]:
        return {
            "path": self._path,
            "shape": self._shape,
            "chunks": self._chunks,
            "compression": "+".join(self._pipeline.values()) or "none",
            "file": self._references.file,
            "name": self._name,
            "draws_on": self.draws_on,
            "encoded_type": self._encoded,
            "fails_on_gaps": self._fill_status == h5d.FILL_VALUE_UNDEFINED
            or (self._has_fill and self._type.has_pointers),
        }

    def _fixed_arrays(self, fixed: list[Names], fill: Fields) -> dict[Names, Array]:
        only = frozenset(fixed) if self._type.has_pointers else None
        memory = parse(self._encoded, only)
        if (field := memory.fields.get(())) and not field.axes:
            return {(): self._fastest(field.form, only, fill[()][()] if fill else None)}
        form = Form(np.dtype(f"V{memory.layout.itemsize}"))
        record = np.zeros((), memory.layout)
        if fill:
            call("H5Pget_fill_value", self._properties, memory.memory, record)
        records = self._fastest(form, only, record.tobytes())
        return {n: field_array(records, memory.layout, n, memory.fields[n].form) for n in fixed}

    def _fastest(self, form: Form, only: frozenset[Names] | None, fill_value: Any) -> Hdf5Array:
        """Choose the fastest way to read a dataset that is sure to give HDF5's values."""
        common: Json = self._common() | {"form": form, "only": only, "fill_value": fill_value}
        item = self._item
        if reason := self._needs_library(form, only, fails_on_gaps=common["fails_on_gaps"]):
            self._log_choice(self._path, "through the HDF5 library", reason)
            return Hdf5Array(**common)
        if not self._chunks:
            self._log_choice(self._path, "directly", "it is contiguous")
            return ContiguousArray(offset=item.get_offset(), **common)
        if not self._pipeline:
            self._log_choice(self._path, "directly", "its chunks are unfiltered")
            return UnfilteredArray(**common)
        self._log_choice(self._path, "directly", "its gzip chunks can be found by their offsets")
        return GzipArray(shuffled=filters.SHUFFLE in self._pipeline, **common)

    def _needs_library(
        self, form: Form, only: frozenset[Names] | None, *, fails_on_gaps: bool
    ) -> str | None:
        """Return the reason to take no shortcut, if there is one."""
        item, itemsize = self._item, form.dtype.itemsize
        if only or self._type.memory != self._stored:
            return "its stored bytes have to be converted"
        if self.lies_elsewhere:
            return "it is virtual, or stored in other files"
        if not self._chunks:
            is_there = self._properties.get_layout() == h5d.CONTIGUOUS and item.get_storage_size()
            return None if is_there else "it is compact, or was never written"
        count = cell_count(self._shape, self._chunks)
        if math.prod(self._chunks) * itemsize < _SMALL_CHUNK_NBYTES:
            return "its chunks are small"
        if not 0 < count <= _MOST_INDEXED_CHUNKS:
            return f"it has {count} chunks"
        if not chunks.is_listed_truly(item):
            return "HDF5 does not tell where its chunks lie"
        if fails_on_gaps and item.get_num_chunks() < count:
            return "it has unwritten chunks, which HDF5 would refuse to read"
        if self._pipeline and tuple(self._pipeline) not in filters.FAST_PIPELINES:
            return f"its filters are {'+'.join(self._pipeline.values())}"
        if filters.SHUFFLE in self._pipeline and self._properties.get_filter(0)[2] != (itemsize,):
            return "its bytes are shuffled by another size than that of an item"
        return None

    def _log_choice(self, path: str, way: str, reason: str) -> None:
        _log.debug("/%s in %s is read %s: %s.", path, self._references.file.path, way, reason)

    def _variable_array(self, names: Names, fill: Fields) -> Array:
        form, axes, _ = self._type.fields[names]
        element = form
        while isinstance(element, Ragged):
            element = element.element
        is_whole = not names and not axes and self._stored.get_class() != h5t.REFERENCE
        fills = set(fill[names].flat) if fill else {b""}
        common: Json = self._common() | {
            "path": field_path(self._path, names),
            "shape": (*self._shape, *axes),
            "chunks": self._chunks and (*self._chunks, *axes),
        }
        array = VariableArray(
            form=form,
            fill_value=min(fills),
            only=frozenset([names]),
            rank=len(self._shape),
            references=self._references if isinstance(element, Reference) else None,
            has_length_first=is_whole
            and not (isinstance(form, Ragged) and form.element.dtype.hasobject),
            **common,
        )
        self._log_choice(array.path, "through the HDF5 library", "its items vary in size")
        if len(fills) > 1:
            array.allocated = None
        return array
