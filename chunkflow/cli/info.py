"""What `chunkflow info` says about a source."""

from typing import Any

from chunkflow.errors import SourceError, counted
from chunkflow.sizes import format_size
from chunkflow.storage.arrays import Array, Attributes
from chunkflow.storage.sources import open_source
from chunkflow.storage.zarr.attributes import natural_json
from chunkflow.text import aligned, format_shape

Facts = dict[str, Any]


def describe(location: str) -> Facts:
    source = open_source(location)
    arrays, unsupported = {}, dict(source.refused)
    for path, array in source.arrays.items():
        try:
            arrays[path] = _describe_array(array)
        except SourceError as error:  # the size of text is sampled, and that may fail
            unsupported[path] = str(error)
    for path in (*source.groups, *arrays):
        unsupported |= {f"{path}@{n}": why for n, why in source.refused_attributes(path).items()}
    return {
        "path": source.location,
        "format": source.kind,
        "nbytes": sum(array["nbytes"] for array in arrays.values()),
        "stored_bytes": sum(array["stored_bytes"] for array in arrays.values()),
        "groups": {path: {"attrs": _shown(source.read_attributes(path))} for path in source.groups},
        "arrays": arrays,
        "unsupported": unsupported,
    }


def _describe_array(array: Array) -> Facts:
    return {
        "shape": array.shape,
        "dtype": array.type_name,
        "chunks": array.chunks,
        "shards": array.shards,
        "compression": array.compression,
        "dimension_names": array.dimension_names,
        "nbytes": array.nbytes,
        "stored_bytes": array.measure_stored(),
        "attrs": _shown(array.read_attributes()),
    }


def _shown(attributes: Attributes) -> Facts:
    return {name: natural_json(value) for name, value in attributes.items()}


def render(facts: Facts) -> str:
    heading = ["", "type", "shape", "chunks", "shards", "compression", "size", "stored"]
    rows = [heading]
    for path in sorted([*facts["groups"], *facts["arrays"]], key=lambda path: path.split("/")):
        name = "  " * path.count("/") + path.rpartition("/")[2]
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
    unsupported = [f"Not supported: /{path} ({why})" for path, why in facts["unsupported"].items()]
    return "\n".join([title, *aligned(rows), *unsupported])
