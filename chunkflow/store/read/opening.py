"""From an array's metadata to the fastest reader that is sure to give zarr-python's values."""

import logging
import sys
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from chunkflow.io.paths import AnyPath
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Bytes, Form, Json, Ragged, Text, form_from_json, form_of
from chunkflow.plans.regions import Shape, cell_count
from chunkflow.plans.row_sizes import RowSizes
from chunkflow.store.read.arrays import ZarrArray
from chunkflow.store.read.folder import Folder, LocalFolder
from chunkflow.store.read.local_array import LocalArray
from chunkflow.store.read.remote_array import RemoteArray
from chunkflow.store.read.remote_folder import RemoteFolder
from chunkflow.store.read.watch import Watch
from chunkflow.store.spec.codecs import Codec
from chunkflow.store.spec.stamps import CommitHistory

_log = logging.getLogger(__name__)

_MOST_FILES = 2**32
_THROUGH_ZARR = "/%s in %s is read through zarr-python: %s."


def open_array(folder: Folder, path: str, array: "zarr.Array[Any]", record: Json) -> Array:
    document: Json = array.metadata.to_dict()
    # Format 2 has no place for dimension names, so xarray keeps them in an attribute.
    names: Any = document.get("dimension_names") or array.attrs.get("_ARRAY_DIMENSIONS")
    form = form_from_json(record["dtype"]) if "dtype" in record else _form(array.dtype)
    has_byte_axis = "dtype" in record and form.dtype.kind == "V"
    shape = array.shape[:-1] if has_byte_axis or record.get("scalar") else array.shape
    if folder.store_id:
        _check_record(array, shape, record)
    fill_value, sizes = array.fill_value, record.get("sizes")
    if fill_value is None and not form.dtype.hasobject:  # in format 2; for dates it is not zero
        fill_value = array.metadata.dtype.default_scalar()
    if form.dtype.hasobject and not isinstance(fill_value, bytes):
        fill_value = fill_value.encode() if isinstance(fill_value, str) else None
    elif form.dtype.kind == "V" and fill_value is not None:
        fill_value = np.asarray(fill_value, array.dtype).tobytes()
        fill_value *= form.dtype.itemsize // array.dtype.itemsize
    key = f"{array.path}/" if array.path else ""
    common: dict[str, Any] = {
        "path": path,
        "shape": shape,
        "form": form,
        "chunks": tuple(max(1, length) for length in array.chunks[: len(shape)]),
        "shards": array.shards and array.shards[: len(shape)],
        "compression": _compression(document),
        "dimension_names": tuple(names[: len(shape)])
        if names and len(names) == array.ndim
        else None,
        "fill_value": fill_value,
        "folder": folder,
        "key": key,
        "opened": array,
        "recorded_sizes": sizes and RowSizes(np.array(sizes["rows"]), np.array(sizes["totals"])),
        "written": record.get("written"),
        "history": CommitHistory.from_json(record["stamps"]) if "stamps" in record else None,
        "checksum": record.get("crc32c"),
        "watch": None if folder.store_id else Watch(folder, key, array),
    }
    direct = _direct_v3 if array.metadata.zarr_format == 3 else _direct_v2
    if not array.dtype.names and (arguments := direct(document)):
        reader = LocalArray if isinstance(folder, LocalFolder) else RemoteArray
        opened = reader(**common, **arguments, key_suffix=("0",) * has_byte_axis)
        if sys.byteorder != "little":
            _log.debug(_THROUGH_ZARR, path, folder.path, "this machine is big-endian")
            return opened.through_library()
        _log.debug("/%s in %s is read directly: its codecs are common ones.", path, folder.path)
        return opened
    if record.keys() & {"stamps", "crc32c"}:
        raise ValueError("the array has codecs that chunkflow does not write")
    reason = "it has fields" if array.dtype.names else "its codecs or its layout are unusual"
    _log.debug(_THROUGH_ZARR, path, folder.path, reason)
    return ZarrArray(**common)


def unrecorded_array(store: AnyPath, **fields: Any) -> Array:
    """Open shards of ours that no document describes yet."""
    fields |= {"opened": None, "key_prefix": ("c",), "key_suffix": ()}
    if isinstance(store, Path):
        return LocalArray(folder=LocalFolder(store, None), **fields)
    return RemoteArray(folder=RemoteFolder(store, None), **fields)


def has_recorded_type(array: "zarr.Array[Any]", record: Json) -> bool:
    """Whether an array can hold what its record's `dtype` and `scalar` say."""
    if record.get("scalar") and array.shape != (1,):
        return False
    if "dtype" not in record:
        return True
    own, form = _form(array.dtype), form_from_json(record["dtype"])
    if form.dtype.kind == "V":
        lengths = {each[-1:] for each in (array.shape, array.chunks, array.shards or array.chunks)}
        return own.dtype == np.uint8 and lengths == {(form.dtype.itemsize,)}
    return own == Bytes() if isinstance(form, Ragged) else own.dtype == form.dtype


def _check_record(array: "zarr.Array[Any]", shape: Shape, record: Json) -> None:
    if not has_recorded_type(array, record):
        raise ValueError("it gives another type than the array has")
    shards = cell_count(shape, (array.shards or array.chunks)[: len(shape)])
    marks = [mark for run in record.get("written", [(0, shards)]) for mark in run]
    files = sum(marks[1::2]) - sum(marks[::2])
    if marks != sorted(marks) or max(marks, default=0) > shards or files > _MOST_FILES:
        raise ValueError("it lists shards that the array cannot have")
    if "stamps" in record:
        length = CommitHistory.from_json(record["stamps"]).last[1]
        if not array.shards or shape[:1] != (length,):
            raise ValueError("its stamps are not those of the array's rows")
    if "crc32c" in record and shape:
        raise ValueError("it has a scalar's checksum")
    if sizes := record.get("sizes"):
        rows, totals = sizes["rows"], sizes["totals"]
        is_ascending = rows == sorted(rows) and totals == sorted(totals)
        if not is_ascending or len(rows) != len(totals) or rows[-1] != (*shape, 1)[0]:
            raise ValueError("its sizes are not those of the array's rows")


def _form(dtype: np.dtype[Any]) -> Form:
    return {"T": Text(), "O": Bytes()}.get(dtype.kind) or form_of(dtype)


def _direct_v3(document: Json) -> dict[str, Any] | None:
    chain, keys = document["codecs"], document["chunk_key_encoding"]
    if len(chain) == 1 and chain[0]["name"] == "sharding_indexed":
        sharding = chain[0]["configuration"]
        index_codec = Codec.from_chain(sharding["index_codecs"])
        if index_codec != Codec() or sharding["index_location"] != "end" or not document["shape"]:
            return None
        chain = sharding["codecs"]
    codec = Codec.from_chain(chain)
    if not codec or keys["name"] not in ("default", "v2") or document.get("storage_transformers"):
        return None
    prefix = ("c",) if keys["name"] == "default" else ()
    return {
        "codec": codec,
        "key_prefix": prefix,
        "key_separator": keys["configuration"]["separator"],
    }


def _direct_v2(document: Json) -> dict[str, Any] | None:
    compressor = (document["compressor"] or {}).get("id")
    is_little_endian = str(document["dtype"])[0] in "<|"
    if document["filters"] or document["order"] != "C" or not is_little_endian:
        return None
    if compressor not in (None, "blosc", "zstd"):
        return None
    codec = Codec(compressor, checksummed=False)
    return {"codec": codec, "key_prefix": (), "key_separator": document["dimension_separator"]}


def _compression(document: Json) -> str:
    """Name the compressors, looking inside shards and inside Blosc."""
    names = []
    for codec in document.get("codecs") or filter(None, [document.get("compressor")]):
        settings = codec.get("configuration", codec)
        name = settings.get("cname") or codec.get("name") or codec["id"]
        names.append(_compression(settings) if name == "sharding_indexed" else name)
    plain = ("none", "bytes", "crc32c", "transpose", "vlen-utf8", "vlen-bytes")
    return "+".join(name for name in names if name not in plain) or "none"
