"""The files of a folder, however unlike, as the groups of one tree."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from chunkflow.base.errors import SourceError
from chunkflow.base.patterns import lineage, natural_order
from chunkflow.io.paths import AnyPath, files_below, is_folder, is_zarr_node
from chunkflow.model.attributes import Attribute, TypedValues
from chunkflow.model.forms import Form, Json, Ragged, Reference, Values, decode, encode, objects
from chunkflow.model.mapped import ItemwiseArray
from chunkflow.model.tree import (
    Group,
    Leaf,
    Link,
    Node,
    Source,
    Unreadable,
    child,
    name_of,
    parent_of,
)

_OF_A_ZARR_NODE = ("zarr.json", ".zgroup", ".zarray")


def is_plain_folder(path: AnyPath) -> bool:
    return is_folder(path) and not is_zarr_node(path)


def members_of(folder: AnyPath, but: AnyPath) -> list[str]:
    """Return the paths of the files and stores at any depth, less hidden ones and `but`."""
    files = list(files_below(folder))
    stores = {parent_of(path) for path in files if name_of(path) in _OF_A_ZARR_NODE}
    tops = {next((step for step in lineage(path) if step in stores), path) for path in files}
    shown = (top for top in tops if not any(step.startswith(".") for step in top.split("/")))
    own = but.resolve()
    return sorted((top for top in shown if (folder / top).resolve() != own), key=natural_order)


def as_groups(location: str, members: Mapping[str, Source | str | SourceError]) -> Source:
    """A member is a source, the reason why it is none, or the error in opening it."""
    sources = {name: own for name, own in members.items() if isinstance(own, Source)}
    if all(isinstance(own, str) for own in members.values()):
        raise SourceError(
            f"{location} is a folder with no HDF5, .npy, .npz or Zarr in it. Check it."
        )
    skipped = {f"/{name}": why for name, why in members.items() if isinstance(why, str)}
    nodes: dict[str, Node] = {"": Group()}
    record: Json = {"shuffled": {}, "skipped": skipped}
    for name, home in _homes([name for name in members if f"/{name}" not in skipped]).items():
        nodes |= {above: Group() for above in lineage(home)[:-1] if above not in nodes}
        if not (source := sources.get(name)):
            nodes[home] = Unreadable(reason=str(members[name]).rstrip("."))
            continue
        nodes |= {_below(home, path): _moved(node, home) for path, node in source.nodes.items()}
        own = source.record
        skipped |= {f"/{_below(home, at[1:])}": why for at, why in own.get("skipped", {}).items()}
        if "user_block" in own:
            skipped[f"/{home}@(user block)"] = "only a whole file has one"
        record["shuffled"] |= {child(home, p): seed for p, seed in own.get("shuffled", {}).items()}
    readings = [source.record.get("readings", []) for source in sources.values()]
    record["readings"] = min(readings, key=len, default=[])
    return Source(
        location=location,
        kind="folder",
        nodes=nodes,
        files=[file for source in sources.values() for file in source.files],
        handles=[handle for source in sources.values() for handle in source.handles],
        record={key: value for key, value in record.items() if value},
    )


def _homes(names: list[str]) -> dict[str, str]:
    """A group has its file's name, less the suffix unless another would then have that too."""
    stems = {name: str(PurePosixPath(name).with_suffix("")) for name in names}
    folders = {above for name in names for above in lineage(name)[:-1]}
    counts = Counter([*stems.values(), *folders, *(n for n in names if n != stems[n])])
    return {name: stem if counts[stem] == 1 else name for name, stem in stems.items()}


def _below(home: str, path: str) -> str:
    return child(home, path).rstrip("/")


def _moved(node: Node, home: str) -> Node:
    """Have links, references and named types lead to the same objects as before."""
    attributes = {name: _moved_attribute(own, home) for name, own in node.attributes.items()}
    node = replace(node, attributes=attributes, hdf5=_with_named_type(node.hdf5, home))
    if isinstance(node, Link) and not node.file and node.target.startswith("/"):
        return replace(node, target=f"/{_below(home, node.target[1:])}")
    if isinstance(node, Leaf) and _has_references(form := node.array.form):
        return replace(node, array=ItemwiseArray.of(node.array, form, partial(_led, home, form)))
    return node


def _with_named_type(note: Json, home: str) -> Json:
    if "named_type" not in note:
        return note
    path = note["named_type"]
    return note | {"named_type": "/" * path.startswith("/") + _below(home, path.lstrip("/"))}


def _moved_attribute(attribute: Attribute, home: str) -> Attribute:
    fields = attribute.fields() if "reference" in str(attribute.note) else None
    if fields and any(_has_references(form) for form, _ in fields.values()):
        led = {names: TypedValues(own.form, _led(home, *own)) for names, own in fields.items()}
        moved = Attribute.of_fields(led, tuple(attribute.note.get("shape", ())))
        note = {key: own for key, own in attribute.note.items() if key not in ("base64", "fields")}
        attribute = Attribute(moved.plain, note | moved.note)
    return Attribute(attribute.plain, _with_named_type(attribute.note, home))


def _has_references(form: Form) -> bool:
    return (
        _has_references(form.element) if isinstance(form, Ragged) else isinstance(form, Reference)
    )


def _led(home: str, form: Form, values: Values) -> Values:
    if not _has_references(form):
        return values
    if isinstance(form, Ragged):
        items = (form.pack(_led(home, form.element, form.unpack(item))) for item in values.flat)
        return objects(items, values.shape)
    return objects((encode(_reference(home, decode(item))) for item in values.flat), values.shape)


def _reference(home: str, text: str) -> str:
    if not text.startswith("{"):
        return text and f"/{_below(home, text[1:])}"
    found = json.loads(text)
    moved = {} if "file" in found else {"path": _reference(home, found["path"])}
    return json.dumps(found | moved, ensure_ascii=False)
