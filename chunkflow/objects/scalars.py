"""The specs of values that have no members."""

import ast
import datetime as dt
import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
from numpy.lib import format as npy

from chunkflow.writing.batches import dtype_refusal

Spec = Any
"""None, a bool, a number or text stands for itself. A list begins with a tag."""

_AS_TEXT: dict[str, type] = {
    kind.__name__: kind for kind in (float, complex, Decimal, Fraction, UUID)
}
_DTYPE = re.compile(r"[<>|][biufcmMSUV]\d+(\[\w+\])?")


class UnsupportedError(Exception):
    """A value cannot be saved. The message says why, as a clause."""


def is_json(value: Any) -> bool:
    kind = type(value)
    if kind is int:
        return bool(abs(value) < 2**63)
    return kind is str or kind is bool or value is None or (kind is float and math.isfinite(value))


def encode(value: Any) -> Spec | None:
    kind = type(value)
    if isinstance(value, np.generic):
        return ["scalar", value.tobytes()[: value.dtype.itemsize], spell_dtype(value.dtype)]
    if isinstance(value, np.dtype):
        return ["dtype", "O" if value == np.dtype(object) else spell_dtype(value)]
    if kind is int:
        return ["int", hex(value)]
    if kind in _AS_TEXT.values():
        return [kind.__name__, str(value)]
    if isinstance(value, PurePath):
        return ["Path", value.as_posix()]
    if kind is range:
        return ["range", value.start, value.stop, value.step]
    if kind is dt.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if kind is dt.date:
        return ["date", value.isoformat()]
    if kind in (dt.datetime, dt.time):
        naive = value.replace(tzinfo=None).isoformat()
        # pytz tells the two passes through a repeated hour apart by their zones, not by `fold`.
        zone, offset = spell_zone(value.tzinfo), value.utcoffset()
        for fold in (value.fold, 1 - value.fold):
            if value.replace(tzinfo=read_zone(zone), fold=fold).utcoffset() == offset:
                return [kind.__name__, naive, zone, fold]
        return [kind.__name__, naive, offset.total_seconds(), value.fold]
    return None


def spell_dtype(dtype: np.dtype[Any]) -> str:
    if reason := dtype_refusal(dtype):
        raise UnsupportedError(reason)
    if dtype.hasobject:
        raise UnsupportedError(f"the type {dtype} has Python objects in it")
    if dtype.subdtype:
        raise UnsupportedError(f"the type {dtype} has axes of its own")
    try:
        return repr(dtype.descr) if dtype.names else dtype.str
    except ValueError:
        raise UnsupportedError("its fields are out of order; use repack_fields") from None


def read_dtype(spelled: str) -> np.dtype[Any]:
    if spelled.startswith("["):
        dtype = np.dtype(npy.descr_to_dtype(ast.literal_eval(spelled)))
    elif not _DTYPE.fullmatch(spelled) or (dtype := np.dtype(spelled)).str != spelled:
        raise ValueError(f"{spelled!r:.40} is not how a type is written")
    if dtype.hasobject:
        raise ValueError(f"the type {dtype} has Python objects in it")
    return dtype


def spell_zone(zone: Any) -> str | float | None:
    """Return a zone's name, or its offset in seconds."""
    if zone is None:
        return None
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if (offset := zone.utcoffset(None)) is None:
        raise UnsupportedError(f"the time zone {zone!r} has no name; use zoneinfo's")
    return float(offset.total_seconds())


def read_zone(spelled: str | float | None) -> dt.tzinfo | None:
    if spelled is None:
        return None
    return ZoneInfo(spelled) if isinstance(spelled, str) else dt.timezone(dt.timedelta(0, spelled))


def extra_attributes(value: object, known: Container[str]) -> Iterator[tuple[str, Any]]:
    """Yield those that an object lists in `__extra_attr__`, such as properties."""
    names = getattr(value, "__extra_attr__", None) or ()
    for name in [names] if isinstance(names, str) else names:
        if not hasattr(value, name):
            raise UnsupportedError(f"its __extra_attr__ has {name!r}, which it lacks")
        if name not in known:
            yield name, getattr(value, name)


def _array(content: bytes, spelled: str, shape: Sequence[int]) -> Any:
    if math.prod(shape) * (dtype := read_dtype(spelled)).itemsize != len(content):
        raise ValueError(f"{len(content):,} bytes are no array of {dtype} and shape {shape}")
    if not dtype.itemsize:
        return np.ndarray(shape, dtype)
    return np.frombuffer(content, dtype).reshape(shape).copy()


def _moment(kind: Any) -> Callable[..., Any]:
    def read(text: str, zone: str | float | None, fold: int) -> Any:
        if (moment := kind.fromisoformat(text)).isoformat() != text or moment.tzinfo:
            raise ValueError(f"{text!r:.40} is not how a {kind.__name__} is written")
        return moment.replace(tzinfo=read_zone(zone), fold=fold)

    return read


DECODERS: dict[str, Callable[..., Any]] = {
    **_AS_TEXT,
    "scalar": lambda content, dtype: _array(content, dtype, ())[()],
    "Fraction": lambda text: Fraction(*map(int, text.split("/"))),  # an exponent could take hours
    "dtype": lambda spelled: np.dtype(object) if spelled == "O" else read_dtype(spelled),
    "int": lambda digits: int(digits, 16),
    "Path": Path,
    "range": range,
    "timedelta": dt.timedelta,
    "date": dt.date.fromisoformat,
    "datetime": _moment(dt.datetime),
    "time": _moment(dt.time),
    "array": _array,
}
