"""Attributes as JSON that reads naturally, with a record of what JSON alone would lose."""

import base64
import json
import math
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from chunkflow.storage.arrays import Attributes, Values
from chunkflow.storage.zarr.codecs import Json

RECORD = "chunkflow"
"""The one attribute under which chunkflow says what Zarr cannot."""

_TEXT = "text"
_NON_FINITE = {math.inf: "Infinity", -math.inf: "-Infinity"}
# xarray needs these as single numbers, where netCDF stores arrays of one.
_SINGLE_NUMBERS = ("_FillValue", "missing_value", "scale_factor", "add_offset")
# xarray fails on these unless they are text.
_TEXT_ONLY = ("coordinates", "dtype")


def encode_attributes(attributes: Attributes, dtype: np.dtype[Any] | None = None) -> Json:
    """Return the attributes of a group, or of an array of type `dtype`, for its document."""
    shown: Json = {}
    notes: Json = {}
    for name, value in attributes.items():
        plain, note = _encode(value)
        if name == RECORD:
            note["value"] = plain
        elif dtype is None:
            shown[name] = plain
        else:
            shown |= (adapted := _for_xarray(name, value, plain, dtype))
            if adapted != {name: plain}:
                note["value"] = plain
        if note:
            notes[name] = note
    return {**shown, RECORD: {"attributes": notes}} if notes else shown


def decode_attributes(stored: Mapping[str, Any], dtype: np.dtype[Any] | None = None) -> Attributes:
    """Return the values that `encode_attributes` was given, and any others as they are."""
    attributes = dict(stored)
    record = attributes.pop(RECORD) if isinstance(stored.get(RECORD), dict) else {}
    if dtype is not None and dtype.kind == "f" and isinstance(stored.get("_FillValue"), str):
        with suppress(ValueError, struct.error):  # unless xarray wrote it, it stays text
            (attributes["_FillValue"],) = struct.unpack(
                "<d", base64.b64decode(stored["_FillValue"])
            )
    for name, note in record.get("attributes", {}).items():
        if "value" in note or name in attributes:
            plain = note.get("value", attributes.get(name))
            try:
                attributes[name] = _decode(plain, note)
            except (TypeError, ValueError, OverflowError):  # another tool has changed it since
                attributes[name] = plain
    return attributes


def natural_json(value: Any) -> Any:
    """Spell a value as valid JSON: arrays as lists, and numbers as Zarr spells fill values."""
    if isinstance(value, np.ndarray | np.generic):
        is_json = value.dtype.kind in "biu" or (
            value.dtype.kind == "f" and np.isfinite(value).all()
        )
        return value.tolist() if is_json else natural_json(value.tolist())
    if isinstance(value, Mapping):
        return {name: natural_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [natural_json(item) for item in value]
    if isinstance(value, complex):
        return natural_json([value.real, value.imag])
    if isinstance(value, float) and not math.isfinite(value):
        return _NON_FINITE.get(value, "NaN")
    if isinstance(value, str | bytes):
        return _raw_text(value).decode(errors="replace")
    return value


def _raw_text(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


def _encode(value: Any) -> tuple[Any, Json]:
    if not isinstance(value, str | np.ndarray | np.generic):
        # From another Zarr store, and so JSON already, but for the NaN that zarr-python allows.
        plain = natural_json(value)
        return plain, {} if plain == value else {"python_json": json.dumps(value)}
    values = np.array(value, object) if isinstance(value, str) else np.asarray(value)
    plain = natural_json(values)
    note: Json = {"dtype": _TEXT if values.dtype.hasobject else values.dtype.str}
    if values.shape:
        note["shape"] = values.shape
    if _exact(np.asarray(_decode(plain, note), values.dtype)) != (exact := _exact(values)):
        return plain, {**note, "base64": exact}
    is_json_type = note["dtype"] in (_TEXT, "|b1", "<i8", "<f8") and not values.shape
    return plain, {} if is_json_type and isinstance(plain, str) == isinstance(value, str) else note


def _exact(values: Values) -> str:
    """Spell the very bytes. HDF5's variable strings cannot hold a NUL, so that ends each."""
    if values.dtype.hasobject:
        return base64.b64encode(b"".join(_raw_text(item) + b"\0" for item in values.flat)).decode()
    return base64.b64encode(values.tobytes()).decode()


def _decode(plain: Any, note: Json) -> Any:
    if "python_json" in note:
        return json.loads(note["python_json"])
    if "dtype" not in note:
        return plain
    dtype = np.dtype(object if note["dtype"] == _TEXT else note["dtype"])
    if "base64" in note:
        raw = base64.b64decode(note["base64"])
        if dtype.hasobject:
            values = np.array(raw.decode(errors="surrogateescape").split("\0")[:-1], object)
        else:
            values = np.frombuffer(raw, dtype).copy()
    elif dtype.kind == "c":
        values = np.array(plain, object).astype(np.float64).reshape(-1).view(complex).astype(dtype)
    elif dtype.kind == "S":
        values = np.array([item.encode() for item in np.array(plain, object).flat], dtype)
    else:
        values = np.array(plain, object).astype(dtype)
    return values.reshape(note.get("shape", ()))[()]


def _for_xarray(name: str, value: Any, plain: Any, dtype: np.dtype[Any]) -> Json:
    """Show an attribute that xarray acts on in the form it needs, or not at all."""
    if name in _TEXT_ONLY:
        return {name: plain} if isinstance(plain, str) and name != "dtype" else {}
    if name not in _SINGLE_NUMBERS:
        return {name: plain}
    try:
        numbers = np.asarray(value).reshape(-1)
    except ValueError:  # ragged lists
        return {}
    if dtype.kind not in "iuf" or numbers.dtype.kind not in "iuf" or not numbers.size:
        return {}
    if name == "_FillValue" and dtype.kind == "f" and numbers.size == 1:
        return {name: base64.b64encode(struct.pack("<d", numbers[0])).decode()}
    if not np.isfinite(numbers).all() or (numbers.size > 1 and name != "missing_value"):
        return {}
    if name == "_FillValue":
        return {name: int(numbers[0])} if numbers[0] == int(numbers[0]) else {}
    return {name: numbers.tolist() if numbers.size > 1 else numbers[0].item()}
