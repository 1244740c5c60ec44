"""The attributes of HDF5 objects, and their fill values, which are kept in the same way."""

import base64
import ctypes
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from h5py import h5, h5a, h5i, h5p

from chunkflow.base.limits import attribute_refusal
from chunkflow.formats.hdf5.binding import UnboundError
from chunkflow.formats.hdf5.library import H5PY_ERRORS, call, reclaimed
from chunkflow.formats.hdf5.references import ReferenceReader, address_of
from chunkflow.formats.hdf5.types import Fields, Hdf5Type, parse
from chunkflow.formats.hdf5.usual_types import is_usual
from chunkflow.model.attributes import Attribute, TypedValues
from chunkflow.model.forms import Json, Values, decode
from chunkflow.model.tree import Node
from chunkflow.plans.regions import Shape

# HDF5 leaves a deleted dataset in these, which is no reason to bring it back.
_SCALE_LISTS = (b"DIMENSION_LIST", b"REFERENCE_LIST")


class _TooLargeError(Exception):
    """An attribute is refused for its size, before it is read."""


def read_attributes(node: Node, item: Any, references: ReferenceReader) -> None:
    """Give a node the attributes of an object, and the names of those that cannot be read."""
    names: list[bytes] = []
    is_ordered = _tracks_order(item)
    # HDF5's count of attributes is no shortcut: it is 0 in files that other libraries write.
    h5a.iterate(item, names.append, index_type=h5.INDEX_CRT_ORDER if is_ordered else h5.INDEX_NAME)
    for name in names if is_ordered else sorted(names):
        try:
            with references.unlinked.adopting(name not in _SCALE_LISTS):
                node.attributes[decode(name)] = _read(h5a.open(item, name), references)
        except (_TooLargeError, UnboundError) as error:
            node.lost_attributes[decode(name)] = str(error)
        except H5PY_ERRORS as error:
            node.lost_attributes[decode(name)] = f"HDF5 cannot read it ({error})"
    if is_ordered:
        node.hdf5["attributes_in_order"] = True
    if size := call("H5Oget_comment", item, None, ctypes.c_size_t(0)):
        comment = ctypes.create_string_buffer(size + 1)
        call("H5Oget_comment", item, comment, ctypes.c_size_t(len(comment)))
        node.hdf5["comment"] = decode(comment.value)


def _tracks_order(item: Any) -> bool:
    if h5i.get_type(item) == h5i.DATATYPE:
        return False
    return bool(item.get_create_plist().get_attr_creation_order() & h5p.CRT_ORDER_TRACKED)


def _read(attribute: Any, references: ReferenceReader) -> Attribute:
    stored, shape = attribute.get_type(), attribute.shape
    memory = parse(stored.encode())
    if shape is None:
        result = Attribute.null(next(iter(memory.fields.values())).form)
    else:
        _require_small(math.prod(shape) * memory.layout.itemsize)
        fields = read_items(
            memory, shape, references, lambda out: call("H5Aread", attribute, memory.memory, out)
        )
        variable = (values.flat for values in fields.values() if values.dtype.hasobject)
        _require_small(sum(map(len, chain.from_iterable(variable))))
        result = as_attribute(memory, fields, shape)
    if not (record := type_record(stored, references)):
        return result
    return replace(result, note={**result.note, **record})


def _require_small(nbytes: int) -> None:
    if reason := attribute_refusal(nbytes):
        raise _TooLargeError(reason)


def read_items(
    memory: Hdf5Type, shape: Shape, references: ReferenceReader, read: Callable[[Values], object]
) -> Fields:
    items = np.zeros(shape, memory.layout)
    if not memory.has_pointers:
        read(items)
        return memory.split(items, references)
    with reclaimed(memory.memory, shape, items):
        read(items)
        return memory.split(items, references)


def as_attribute(memory: Hdf5Type, fields: Fields, shape: Shape) -> Attribute:
    typed = {
        names: TypedValues(memory.fields[names].form, values) for names, values in fields.items()
    }
    return Attribute.of_fields(typed, shape)


def type_record(stored: Any, references: ReferenceReader) -> Json:
    """Say what the form of the values does not say of their type."""
    record: Json = {}
    if not is_usual(encoded := stored.encode()):
        record["type"] = base64.b64encode(encoded).decode()
    if (field := parse(encoded).fields.get(())) and field.enum:
        record["enum"] = field.enum
    if stored.committed() and (path := references.paths.get(address_of(stored))) is not None:
        record["named_type"] = f"/{path}"
    return record
