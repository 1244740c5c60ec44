"""Attributes in a Zarr document. Those on which xarray acts are shown in the form that it needs."""

import base64
import json
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from chunkflow.base.text import printable
from chunkflow.formats import netcdf
from chunkflow.formats.netcdf import SINGLE_NUMBERS, TEXT_ONLY
from chunkflow.model.attributes import Attribute, natural_json
from chunkflow.model.forms import Json, form_of
from chunkflow.model.tree import Leaf, Node

RECORD = netcdf.CHUNKFLOW_RECORD
"""The one attribute under which chunkflow says what Zarr cannot.

On a group, xarray passes over names that begin with `_nc`, so no copy gets the mark of a store.
"""
FORMAT_1_RECORD = "chunkflow"
RECORD_NAMES = (RECORD, FORMAT_1_RECORD)

_HIDDEN = object()


def encode_attributes(node: Node, *, is_netcdf: bool) -> tuple[Json, Json]:
    """Return the attributes to show, and the notes on them for the record."""
    shown: Json = {}
    notes: Json = {}
    hidden = {*RECORD_NAMES, *(netcdf.bookkeeping(node) if is_netcdf else ())}
    for name, attribute in node.attributes.items():
        plain = _unboxed(name, attribute, is_netcdf)
        if name in hidden or printable(name) != name:
            visible = _HIDDEN
        elif isinstance(node, Leaf):
            visible = _for_xarray(name, attribute, plain, node.array.dtype, is_netcdf)
        else:
            visible = plain
        if visible is not _HIDDEN:
            shown[name] = visible
        if visible != plain or type(visible) is not type(plain):
            notes[name] = attribute.to_json()
        elif attribute.note:
            notes[name] = attribute.note
    return shown, notes


def _unboxed(name: str, attribute: Attribute, is_netcdf: bool) -> Any:
    is_single = attribute.note.get("shape") == [1] and _is_list_of_one(attribute.plain)
    if is_single and (is_netcdf or name in TEXT_ONLY or name in SINGLE_NUMBERS):
        return attribute.plain[0]
    return attribute.plain


def _is_list_of_one(plain: Any) -> bool:
    return isinstance(plain, list) and len(plain) == 1 and not isinstance(plain[0], list | dict)


def decode_attributes(
    shown: Mapping[str, Any], notes: Json, dtype: np.dtype[Any] | None
) -> dict[str, Attribute]:
    """Return what `encode_attributes` was given, and any others as they are."""
    attributes = {name: Attribute.of_json(value) for name, value in shown.items()}
    if dtype is not None and dtype.kind == "f" and isinstance(shown.get("_FillValue"), str):
        with suppress(ValueError, struct.error):  # unless xarray wrote it, it stays text
            (number,) = struct.unpack("<d", base64.b64decode(shown["_FillValue"]))
            attributes["_FillValue"] = Attribute.of(form_of(np.dtype(float)), np.array(number))
    for name, note in notes.items():
        if "value" in note:
            attributes[name] = Attribute.from_json(note)
        elif name in shown:
            is_single = note.get("shape") == [1] and not isinstance(shown[name], list | dict)
            plain = attributes[name].plain
            attributes[name] = Attribute([plain] if is_single else plain, note)
    return attributes


def note_agrees(name: str, note: Json, shown: Json, dtype: np.dtype[Any] | None) -> bool:
    """Whether a note is still true of what is shown, which another program may have changed."""
    if "value" in note:
        attribute = Attribute.from_json(note)
        plain = _unboxed(name, attribute, is_netcdf=False)
        visible = plain if dtype is None else _for_xarray(name, attribute, plain, dtype, False)
        if name in shown:
            return bool(visible == shown[name])
        return visible is _HIDDEN or name not in SINGLE_NUMBERS
    if name not in shown:
        return False
    attribute = decode_attributes({name: shown[name]}, {name: note}, dtype)[name]
    if "python_json" in note:
        return bool(natural_json(json.loads(note["python_json"])) == attribute.plain)
    return attribute.plain in ("", None) if attribute.is_null else attribute.fields() is not None


def _for_xarray(
    name: str, attribute: Attribute, plain: Any, dtype: np.dtype[Any], is_netcdf: bool
) -> Any:
    if name in ("_Encoding", "dtype"):  # xarray writes these to netCDF, and would obey anyone's
        return plain if is_netcdf and isinstance(plain, str) and dtype.kind != "O" else _HIDDEN
    if name == "coordinates":
        return plain if isinstance(plain, str) else _HIDDEN
    if name not in SINGLE_NUMBERS:
        return plain
    try:
        numbers = np.asarray(attribute.value).reshape(-1)
    except ValueError:  # ragged lists
        return _HIDDEN
    if dtype.kind not in "iuf" or numbers.dtype.kind not in "iuf" or not numbers.size:
        return _HIDDEN
    if name == "_FillValue" and dtype.kind == "f" and numbers.size == 1:
        return base64.b64encode(struct.pack("<d", numbers[0])).decode()
    if not np.isfinite(numbers).all() or (numbers.size > 1 and name != "missing_value"):
        return _HIDDEN
    if name == "_FillValue":
        return int(numbers[0]) if numbers[0] == int(numbers[0]) else _HIDDEN
    return plain if numbers.size > 1 else np.ravel(plain)[0].item()
