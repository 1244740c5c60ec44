"""Comparing all that two sources hold beside their values."""

import json
from collections.abc import Iterator
from typing import Any

from chunkflow.formats.labels import LABELS, labelled
from chunkflow.model.arrays import Array, same_values
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Json
from chunkflow.model.tree import Leaf, Node, Source, Unreadable, parent_of

_DETAILS = {
    "axes": "order of axes",
    "comment": "comment",
    "dtype": "type",
    "enum": "enum",
    "fill": "fill value",
    "maxshape": "maximum shape",
    "named_type": "named type",
    "shape": "shape",
}


def compare_metadata(source: Source, store: Source) -> Iterator[str]:
    if source.record.get("user_block") != store.record.get("user_block"):
        yield "The user block differs."
    for one, other, where in ((source, store, "the store"), (store, source, "the source")):
        for path, node in one.nodes.items():
            is_top = path not in other.nodes and parent_of(path) in other.nodes
            if is_top and not isinstance(node, Unreadable):
                yield f"/{path} is not in {where}."
    exported = labelled(store).nodes
    for path, node in source.nodes.items():
        if path in store.nodes and not isinstance(node, Unreadable):
            found = exported[path] if LABELS in node.attributes else store.nodes[path]
            yield from _compare_nodes(f"/{path}", node, found)


def comparable_arrays(source: Source, store: Source) -> Iterator[str]:
    for path, array in source.arrays.items():
        if path in store.arrays and _items(array) == _items(store.arrays[path]):
            yield path


def _items(array: Array) -> object:
    return array.shape, array.form


def _compare_nodes(label: str, expected: Node, found: Node) -> Iterator[str]:
    if (kind := _with_shape(expected)) != _with_shape(found):
        yield f"{label} is {kind} in the source, but {_with_shape(found)} in the store."
        return
    forms = [node.array.form for node in (expected, found) if isinstance(node, Leaf)]
    if len(set(forms)) > 1 or not _same_type(expected.hdf5, found.hdf5):
        yield f"{label} has another type in the store."
    for key, noun in _DETAILS.items():
        wanted, there = expected.hdf5.get(key), found.hdf5.get(key)
        if _spelled(wanted) != _spelled(there) and not (
            key == "fill" and _fills_agree(expected, found)
        ):
            yield _differs(f"The {noun} of {label}", wanted, there)
    if expected.parts and _spelled(expected.parts) != _spelled(found.parts):
        yield f"The value or attributes of {label} differ in a source after the first."
    for name in dict.fromkeys([*expected.attributes, *found.attributes]):
        if name not in expected.lost_attributes:
            pair = expected.attributes.get(name), found.attributes.get(name)
            yield from _compare_attributes(f"{label}@{name}", *pair)


def _compare_attributes(
    label: str, expected: Attribute | None, found: Attribute | None
) -> Iterator[str]:
    if not expected or not found:
        yield f"{label} is not in the {'store' if expected else 'source'}."
    elif _spelled(expected.plain) != _spelled(found.plain):
        yield _differs(label, expected.plain, found.plain)
    elif {**expected.note, "type": 0} != {**found.note, "type": 0}:
        yield f"{label} has another type, or other bits, in the store."
    elif not _same_type(expected.note, found.note):
        yield f"{label} has another HDF5 type in the store."


def _spelled(value: Any) -> str:
    """Unlike ==, this tells 0.0 from -0.0, and 1 from 1.0 and True."""
    return json.dumps(value, sort_keys=True)


def _fills_agree(expected: Node, found: Node) -> bool:
    """A store from another format has no HDF5 fill value, and `export` gives it the array's."""
    if "fill" in found.hdf5 or not isinstance(expected, Leaf) or not isinstance(found, Leaf):
        return False
    return expected.array.dtype == found.array.dtype and bool(
        same_values(expected.array.fill, found.array.fill)
    )


def _differs(subject: str, expected: Any, found: Any) -> str:
    return f"{subject} is {expected!r:.80} in the source, but {found!r:.80} in the store."


def _same_type(first: Json, second: Json) -> bool:
    spellings = first.get("type"), second.get("type")
    if spellings[0] == spellings[1] or None in spellings:
        return spellings[0] == spellings[1]
    from chunkflow.formats.hdf5.outlines import recorded_type
    from chunkflow.formats.hdf5.usual_types import same_type

    # One type has several spellings, by the format of the file that it came from.
    return same_type(recorded_type(first), recorded_type(second))


def _with_shape(node: Node) -> str:
    if isinstance(node, Leaf):
        return f"{node.array.form.name} of shape {node.array.shape}"
    return node.description
