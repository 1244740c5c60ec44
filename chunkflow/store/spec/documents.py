"""From a source's nodes to the documents of its store, as docs/format.md specifies them."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkflow.formats import netcdf
from chunkflow.model.arrays import Array
from chunkflow.model.attributes import natural_json
from chunkflow.model.forms import Bytes, Form, Json, Text, Values
from chunkflow.model.tree import Bare, Compound, Group, Leaf, Link, Node, Source, name_of
from chunkflow.plans.dimensions import name_dimensions
from chunkflow.plans.layout import Layout
from chunkflow.store.spec.attributes import RECORD, encode_attributes
from chunkflow.store.spec.codecs import Codec
from chunkflow.store.spec.format import byte_axis, group_document
from chunkflow.store.spec.names import escape, quoted
from chunkflow.store.spec.shards import INDEX_CODECS

OF_NETCDF = "netCDF variables"
"""The kind of a source whose dimensions are in the store that it is added to."""


@dataclass(frozen=True)
class ArrayStorage:
    """How an array has been written."""

    separator: str
    layout: Layout
    codec: Codec
    written: Sequence[tuple[int, int]] | None
    """The runs of shard numbers that have a file, unless all chunks do."""
    is_utf8: bool
    proof: Json
    """What ties its files to it, for its record."""


def documents(
    source: Source, keys: Mapping[str, str], storage: Mapping[str, ArrayStorage]
) -> dict[str, Json]:
    """Return the document of each group and array, by its key."""
    is_netcdf = source.kind == OF_NETCDF or netcdf.has_dimensions(source.nodes)
    dimensions = _dimension_names(source, keys, is_netcdf)
    found = {}
    for path, node in source.nodes.items():
        if not isinstance(node, Group | Leaf):
            continue
        shown, record = _describe(node, is_netcdf)
        if name_of(keys[path]) != name_of(path):
            record["name"] = name_of(path)
        if isinstance(node, Leaf):
            record |= _array_record(node.array, storage[path])
            record |= {"is_shuffled": True} if node.is_shuffled else {}
            record |= {"is_episodes": True} if node.is_episodes else {}
            document = _array_document(node.array, storage[path], dimensions[keys[path]])
        else:
            record |= _group_record(source, path, node, is_netcdf)
            document = group_document({})
        document["attributes"] = shown | ({RECORD: quoted(record)} if record else {})
        found[keys[path]] = document
    return found


def _dimension_names(
    source: Source, keys: Mapping[str, str], is_netcdf: bool
) -> dict[str, tuple[str, ...]]:
    shapes, declared = {}, {}
    for path, array in source.arrays.items():
        shapes[keys[path]] = (*array.shape, *byte_axis(array))
        if names := array.dimension_names:
            declared[keys[path]] = [
                name and escape(name, is_netcdf=is_netcdf) for name in (*names, None)
            ]
    return name_dimensions(shapes, declared, [keys[group] for group in source.groups])


def _describe(node: Node, is_netcdf: bool) -> tuple[Json, Json]:
    shown, notes = encode_attributes(node, is_netcdf=is_netcdf)
    record = {"attributes": notes, "hdf5": node.hdf5, "parts": node.parts, "context": node.context}
    return shown, {key: value for key, value in record.items() if value}


def _group_record(source: Source, path: str, group: Group, is_netcdf: bool) -> Json:
    record: Json = {"compound": True} if isinstance(group, Compound) else {}
    if group.order is not None:
        record["order"] = [name_of(member) for member in source.members[path]]
    for member in source.members[path]:
        node = source.nodes[member]
        if isinstance(node, Link):
            entry: Json = {"link": node.kind, "target": node.target}
            entry |= {"file": node.file} if node.file else {}
        elif isinstance(node, Bare):
            shown, own = _describe(node, is_netcdf)
            entry = {"kind": node.kind, "shown": shown, **own}
        else:
            continue
        record.setdefault("members", {})[name_of(member)] = entry
    return record


def _array_record(array: Array, storage: ArrayStorage) -> Json:
    record = dict(storage.proof)
    is_implied = type(array.form) is Form and not byte_axis(array)
    if not is_implied and array.form != (Text() if storage.is_utf8 else Bytes()):
        record["dtype"] = array.form.to_json()
    if _is_boxed(array, storage):
        record["scalar"] = True
    if storage.written is not None:
        record["written"] = storage.written
    if sizes := array.sizes.by_row:
        record["sizes"] = {"rows": sizes.rows.tolist(), "totals": sizes.totals.tolist()}
    return record


def _is_boxed(array: Array, storage: ArrayStorage) -> bool:
    """zarr-python cannot read a scalar of variable bytes, so that is stored as one row."""
    return not array.shape and array.dtype.hasobject and not storage.is_utf8


def _array_document(array: Array, storage: ArrayStorage, dimensions: Sequence[str]) -> Json:
    shape, chunks, shards = ((*own, *byte_axis(array)) for own in (array.shape, *storage.layout))
    codecs = storage.codec.chain(array.dtype, is_utf8=storage.is_utf8)
    keys: Json = {"name": "default", "configuration": {"separator": storage.separator}}
    if array.shape:
        sharding = {
            "chunk_shape": chunks,
            "codecs": codecs,
            "index_codecs": INDEX_CODECS,
            "index_location": "end",
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    elif array.dtype.hasobject:
        keys = {"name": "v2", "configuration": {"separator": "."}}  # "0", with or without an axis
    if _is_boxed(array, storage):
        shape, shards, dimensions = (1,), (1,), ["scalar_1"]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": "string" if storage.is_utf8 else _data_type(array.dtype),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shards}},
        "chunk_key_encoding": keys,
        "fill_value": array.fill.item().decode() if storage.is_utf8 else _fill_value(array.fill),
        "codecs": codecs,
        "dimension_names": dimensions,
    }


def _data_type(dtype: np.dtype[Any]) -> str | Json:
    names = {"S": "null_terminated_bytes", "U": "fixed_length_utf32"}
    if dtype.kind in names:
        return {"name": names[dtype.kind], "configuration": {"length_bytes": dtype.itemsize}}
    if dtype.kind in "mM":
        unit, factor = np.datetime_data(dtype)
        name = "numpy.datetime64" if dtype.kind == "M" else "numpy.timedelta64"
        return {"name": name, "configuration": {"unit": unit, "scale_factor": factor}}
    return {"O": "variable_length_bytes", "V": "uint8"}.get(dtype.kind, dtype.name)


def _fill_value(fill: Values) -> Any:
    if fill.dtype.kind == "V":
        return fill.tobytes()[0]
    if fill.dtype.kind in "OS":
        return base64.b64encode(fill.item()).decode()
    if fill.dtype.kind in "mM":
        return fill.view(np.int64).item()
    if fill.dtype.kind == "c":
        return [_fill_value(fill.real), _fill_value(fill.imag)]
    if fill.dtype.kind == "f" and np.isnan(fill):
        bits = fill.astype(fill.dtype.newbyteorder(">")).tobytes()
        is_usual = fill.tobytes() == np.array(np.nan, fill.dtype).tobytes()
        return "NaN" if is_usual else f"0x{bits.hex()}"
    return natural_json(fill)
