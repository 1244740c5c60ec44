"""The keys under which groups and arrays lie in a store, and names inside its records."""

import hashlib
import re
import sys
import unicodedata
from collections.abc import Callable, Container
from itertools import chain, count
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from chunkflow.formats.netcdf import NON_COORDINATE_PREFIX, has_dimensions, is_scale
from chunkflow.model.forms import encode
from chunkflow.model.tree import Group, Leaf, Source, child, name_of

_LONGEST_KEY = 255
_NOT_UTF8 = "\udc80-\udcff"
_IN_KEYS = re.compile(
    # Zarr reserves these beginnings, and zarr-python takes a backslash for a slash.
    rf"^(?:\.(?=\.*\Z|z(?:array|group|attrs|metadata)\Z)|z(?=arr\.json))|[\\\0{_NOT_UTF8}]",
    re.IGNORECASE,
)
# Windows takes "c:x" for another drive, drops a last dot or space, and has devices in every folder.
_ON_WINDOWS = re.compile(
    r'[<>:"|?*\x01-\x1f]|[. ]\Z|^(?=(?:aux|con|nul|prn|com\d|lpt\d) *(?:\.|\Z)).', re.IGNORECASE
)
_IN_RECORDS = re.compile(f"[%{_NOT_UTF8}]")


def store_keys(source: Source) -> dict[str, str]:
    """Return the key of each group and array. It is the path, wherever that can be."""
    keys, is_netcdf = {"": ""}, has_dimensions(source.nodes)
    for group in source.groups:
        paths = [p for p in source.members[group] if isinstance(source.nodes[p], Group | Leaf)]
        # Where names clash, one that needs no change keeps it; above all, a coordinate's.
        wishes = {path: escape(name_of(path), is_netcdf=is_netcdf) for path in paths}
        ranks = {p: (wishes[p] != name_of(p), not is_scale(source.nodes[p])) for p in paths}
        taken: set[str] = set()
        for path in sorted(paths, key=ranks.__getitem__):
            taken.add(folded(name := free_key(wishes[path], taken)))
            keys[path] = child(keys[group], name)
    return keys


def free_key(wanted: str, taken: Container[str]) -> str:
    """Return a key that is none of its `folded` siblings."""
    candidates = chain([wanted], (_ending_in(wanted, number) for number in count(2)))
    return next(key for key in candidates if folded(key) not in taken)


def could_be_key(key: str, name: str) -> bool:
    """Whether `store_keys` may give a name this key."""
    wishes = (escape(name, is_netcdf=is_netcdf) for is_netcdf in (False, True))
    number = key.rpartition("~")[2]
    return any(key in (wish, _ending_in(wish, number)) for wish in wishes)


def escape(name: str, *, is_netcdf: bool) -> str:
    key = _IN_KEYS.sub(_percent, name.removeprefix(NON_COORDINATE_PREFIX) or name)
    key = _ON_WINDOWS.sub(_percent, key) if sys.platform == "win32" else key
    # Zarr reserves this too, but xarray writes such names to netCDF and Zarr, and looks for them.
    if key.startswith("__") and not is_netcdf:
        key = f"%5F{key[1:]}"
    if len(raw := key.encode()) <= _LONGEST_KEY:
        return key
    return _ending_in(key, hashlib.sha256(raw).hexdigest()[:8])


def is_key(key: object) -> bool:
    """Whether this names a place inside a store."""
    if not isinstance(key, str) or re.search(r"[\\\0\ud800-\udfff]", key) or PurePath(key).drive:
        return False
    return all(step.strip(".") for step in key.split("/"))


def _ending_in(key: str, tag: object) -> str:
    room = _LONGEST_KEY - len(f"~{tag}")
    return f"{key.encode()[:room].decode(errors='ignore')}~{tag}"


def folded(name: str) -> str:
    """Return what macOS or Windows would take a name for."""
    return unicodedata.normalize("NFD", name).casefold()


def _percent(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in encode(match[0]))


def quoted(record: Any) -> Any:
    """Make every string in a record fit for JSON, which cannot hold bytes that are not UTF-8."""
    return _each_string(record, lambda text: _IN_RECORDS.sub(_percent, text))


def unquoted(record: Any) -> Any:
    return _each_string(record, lambda text: unquote(text, errors="surrogateescape"))


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _each_string(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_string(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
