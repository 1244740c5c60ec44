"""What `chunkflow info` says about a source."""

from typing import Any

from chunkflow.base.errors import counted
from chunkflow.base.sizes import format_size
from chunkflow.base.text import aligned, as_lines, format_shape
from chunkflow.conversion.selection import dataset_of, find_unreadable
from chunkflow.io.locations import AccessOptions, StorageOptions
from chunkflow.model.arrays import nbytes_on_disk
from chunkflow.model.tree import Bare, Leaf, Link, Node, name_of
from chunkflow.sources import open_source

Facts = dict[str, Any]


def describe(location: str, storage_options: StorageOptions, allow_outside: bool) -> Facts:
    source = open_source(location, AccessOptions.of(storage_options, allow_outside=allow_outside))
    unreadable, dangling = find_unreadable(source), source.dangling
    arrays = {
        path: _describe_array(node)
        for path, node in source.nodes.items()
        if isinstance(node, Leaf) and f"/{dataset_of(source, path)}" not in unreadable
    }
    return {
        "path": source.location,
        "format": source.kind,
        "nbytes": sum(array["nbytes"] for array in arrays.values()),
        "stored_bytes": sum(array["stored_bytes"] for array in arrays.values()),
        "groups": {path: {"attrs": _attributes(source.nodes[path])} for path in source.groups},
        "arrays": arrays,
        "others": {
            path: f"{node}, which leads nowhere" if f"/{path}" in dangling else str(node)
            for path, node in source.nodes.items()
            if isinstance(node, Link | Bare)
        },
        "unreadable": unreadable,
        "skipped": source.record.get("skipped", {}),
        "shuffled": source.record.get("shuffled", {}),
    }


def _describe_array(node: Leaf) -> Facts:
    array = node.array
    return {
        "shape": array.shape,
        "dtype": array.form.name,
        "chunks": array.chunks,
        "shards": array.shards,
        "compression": array.compression,
        "dimension_names": array.dimension_names,
        "nbytes": array.nbytes,
        "stored_bytes": nbytes_on_disk(array),
        "attrs": _attributes(node),
    } | ({"enum": node.hdf5["enum"]} if "enum" in node.hdf5 else {})


def _attributes(node: Node) -> Facts:
    return {name: attribute.plain for name, attribute in node.attributes.items()}


def render(facts: Facts) -> str:
    heading = ["", "type", "shape", "chunks", "shards", "compression", "size", "stored"]
    rows = [heading]
    for path in sorted([*facts["groups"], *facts["arrays"]], key=lambda path: path.split("/")):
        name = "  " * path.count("/") + name_of(path)
        if array := facts["arrays"].get(path):
            shapes = (format_shape(array[key]) for key in ("shape", "chunks", "shards"))
            sizes = (format_size(array[key]) for key in ("nbytes", "stored_bytes"))
            rows.append([name, array["dtype"], *shapes, array["compression"], *sizes])
        elif path:
            rows.append([f"{name}/", *[""] * (len(heading) - 1)])
    title = (
        f"{facts['path']}: {facts['format']}, {counted(len(facts['arrays']), 'array')}, "
        f"{format_size(facts['nbytes'])} ({format_size(facts['stored_bytes'])} stored)"
    )
    notes = [f"/{path}: {what}" for path, what in facts["others"].items()]
    notes += [f"Cannot read {label}: {why}" for label, why in facts["unreadable"].items()]
    notes += [f"The conversion left out {label}: {why}" for label, why in facts["skipped"].items()]
    notes += [
        f"The arrays as long as /{path} are shuffled (seed {seed}), and it has their old rows."
        for path, seed in facts["shuffled"].items()
    ]
    return as_lines([title, *aligned(rows), *notes])
