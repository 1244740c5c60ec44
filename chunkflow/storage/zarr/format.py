"""The metadata documents of a chunkflow store, as docs/format.md specifies them."""

import base64
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from chunkflow.errors import SourceError
from chunkflow.plans.layout import Layout
from chunkflow.storage.arrays import Array
from chunkflow.storage.zarr.attributes import RECORD, natural_json
from chunkflow.storage.zarr.codecs import Codec, Json
from chunkflow.storage.zarr.shards import INDEX_CODECS

FORMAT_VERSION = 1
METADATA = "zarr.json"
METADATA_NAMES = frozenset({METADATA, ".zarray", ".zgroup", ".zattrs", ".zmetadata"})

_LONGEST_NAME = 255


def chunk_key(path: str, index: Sequence[int]) -> str:
    return "/".join([path, "c", *map(str, index)])


def name_refusal(name: str) -> str | None:
    """Say why a group or array cannot have this name in a store, or None if it can."""
    if name in (".", "..", *METADATA_NAMES) or name.lower().startswith(METADATA):
        return "a name that Zarr reserves"
    if "\\" in name:
        return "a name with a backslash, which zarr-python takes for a slash"
    if len(name.encode()) > _LONGEST_NAME:
        return f"a name of more than {_LONGEST_NAME} bytes"
    return None


def type_refusal(array: Array) -> str | None:
    """Say why a store cannot hold the values of an array that can be read, or None if it can."""
    if array.dtype.kind == "V":
        return "a structured or opaque type"
    return "bytes of variable length" if array.holds_bytes else None


def group_document(attributes: Json) -> Json:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def root_document(attributes: Json, mark: Json, nodes: Mapping[str, Json] | None = None) -> Json:
    """Return the root's document, with the store's mark and a copy of every other document."""
    record = {"version": FORMAT_VERSION, **mark, **attributes.get(RECORD, {})}
    document = group_document({**attributes, RECORD: record})
    if nodes is not None:
        # zarr-python loses members unless those of one group stand together.
        paths = sorted(nodes, key=lambda path: (path.count("/"), path.split("/")))
        copies = {path: nodes[path] for path in paths}
        listed = {"kind": "inline", "must_understand": False, "metadata": copies}
        document["consolidated_metadata"] = listed
    return document


def array_document(
    array: Array, layout: Layout, codec: Codec, dimension_names: Sequence[str], attributes: Json
) -> Json:
    codecs = codec.chain(array.dtype)
    if array.shape:
        sharding = {
            "chunk_shape": layout.chunks,
            "codecs": codecs,
            "index_codecs": INDEX_CODECS,
            "index_location": "end",
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": array.shape,
        "data_type": _data_type(array.dtype),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": layout.shards}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": _fill_value(array),
        "codecs": codecs,
        "dimension_names": dimension_names,
        "attributes": attributes,
    }


def _data_type(dtype: np.dtype[Any]) -> str | Json:
    if dtype.kind in "SU":
        name = "null_terminated_bytes" if dtype.kind == "S" else "fixed_length_utf32"
        return {"name": name, "configuration": {"length_bytes": dtype.itemsize}}
    if dtype.kind in "mM":
        unit, factor = np.datetime_data(dtype)
        name = "numpy.datetime64" if dtype.kind == "M" else "numpy.timedelta64"
        return {"name": name, "configuration": {"unit": unit, "scale_factor": factor}}
    return "string" if dtype.hasobject else dtype.name


def _fill_value(array: Array) -> Any:
    if array.dtype.kind in "OSU":
        return ""
    if array.dtype.kind in "mM":
        return np.iinfo(np.int64).min
    return natural_json(np.array(0 if array.fill_value is None else array.fill_value, array.dtype))


def user_block_record(user_block: bytes) -> Json:
    return {"user_block": base64.b64encode(user_block).decode()} if user_block else {}


def serialize(document: Json) -> bytes:
    return json.dumps(document, allow_nan=False, ensure_ascii=False).encode()


def read_document(folder: Path) -> Json | None:
    """Return the Zarr v3 document of a folder, or None if it has none."""
    try:
        document = json.loads((folder / METADATA).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        document = None
    if not isinstance(document, dict) or not isinstance(document.get("attributes", {}), dict):
        raise SourceError(
            f"{folder / METADATA} is damaged. Restore it, or convert the source again."
        )
    return document


def root_mark(document: Json | None) -> Json | None:
    """Return the record that marks the root of a chunkflow store, if this is one."""
    record = (document or {}).get("attributes", {}).get(RECORD)
    return record if isinstance(record, dict) and "version" in record else None


def read_root_mark(folder: Path) -> Json | None:
    return root_mark(read_document(folder))


def is_zarr_node(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (METADATA, ".zgroup", ".zarray"))
