"""Attributes from the user's own values."""

import sys
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from chunkflow.base.errors import TargetError, UsageError
from chunkflow.base.limits import nesting_refusal
from chunkflow.base.patterns import unknown_name
from chunkflow.io.locations import AccessOptions, Location, StorageOptions
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Bytes, Text, encode, form_of, objects
from chunkflow.model.in_memory import as_array, is_tensor
from chunkflow.model.tree import Node
from chunkflow.sources import open_source
from chunkflow.store.write.amendment import require_our_store
from chunkflow.writing.batches import dtype_refusal, name_refusal
from chunkflow.writing.editor import Editor

_MOST_DIGITS = sys.int_info.default_max_str_digits
_TOO_LARGE = 10**_MOST_DIGITS


class WriterAttributes(MutableMapping[str, Any]):
    """A node's attributes. A value is checked and copied as it is set."""

    def __init__(self, node: Node) -> None:
        self._node = replace(node, attributes=dict(node.attributes))
        self._changed: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        return self._node.attributes[name].value

    def __setitem__(self, name: str, value: object) -> None:
        if not isinstance(name, str):
            raise UsageError(f"An attribute's name is text, not {name!r}.")
        if reason := name_refusal(name):
            raise UsageError(f"The attribute {name!r} cannot be stored: {reason}. Rename it.")
        try:
            self._node.attributes[name] = attribute_of(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(
                f"The attribute {name!r} cannot be stored: {error}. Give numbers, text, arrays, or "
                "lists and dicts of those; or use chunkflow.save."
            ) from None
        self._changed.add(name)

    def __delitem__(self, name: str) -> None:
        del self._node.attributes[name]
        self._changed.add(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._node.attributes)

    def __len__(self) -> int:
        return len(self._node.attributes)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _apply(self, editor: Editor, path: str) -> None:
        editor.set_attributes(path, self._node, self._changed)


def attribute_of(value: object) -> Attribute:
    if isinstance(value, bytes):
        return Attribute.of(Bytes(), objects([bytes(value)], ()))
    if not isinstance(value, np.ndarray | np.generic | float | complex) and not is_tensor(value):
        if reason := nesting_refusal(plain := _as_json(value)):
            raise ValueError(reason)
        return Attribute.of_json(plain)
    values = as_array(value)
    if reason := dtype_refusal(values.dtype):
        raise TypeError(reason)
    if values.dtype.kind in "OT":
        items = values.reshape(-1).tolist()
        if not all(isinstance(item, str) for item in items):
            raise TypeError("it is an array of objects")
        return Attribute.of(Text(), objects(map(encode, items), values.shape))
    if values.dtype.kind == "V":
        raise TypeError("it is a structured array")
    form = form_of(values.dtype)
    return Attribute.of(form, values.astype(form.shown_dtype).view(form.dtype))


def _as_json(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        value = as_array(value).tolist()
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _as_json(item) for key, item in value.items()}
    if type(value) is int and abs(value) >= _TOO_LARGE:
        raise ValueError(f"Python reads no integer of over {_MOST_DIGITS:,} digits from JSON")
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"JSON has no form for {value!r:.40}")


def set_attrs(
    store: "Location",
    attrs: Mapping[str, Any],
    root: str | None = None,
    *,
    storage_options: StorageOptions = None,
) -> None:
    """Add or replace attributes in a finished store.

    Parameters
    ----------
    store
        A store that chunkflow wrote.
    attrs
        Numbers, text, arrays, or lists and dicts of those, by name.
    root
        The path of a saved root, a group or an array. By default they are the store's own.
    storage_options
        For a store that is a URL, as fsspec takes it.

    Raises
    ------
    UsageError
        A name or a value cannot be stored.
    UnknownNameError
        The root names nothing.
    TargetError
        The store cannot be changed.

    Examples
    --------
    >>> report = chunkflow.convert("data.h5", "data.zarr")
    >>> chunkflow.set_attrs("data.zarr", {"unit": "m"})
    >>> chunkflow.open_dataset("data.zarr").attrs
    {'unit': 'm'}
    """
    if not isinstance(attrs, Mapping):
        raise UsageError(f"attrs must be a dict, not {attrs!r:.60}. Give the root after it.")
    if not require_our_store(path := AccessOptions.of(storage_options).locate(store)):
        raise TargetError(f"{path} is no finished store. Check the path.")
    with Editor(path, extends=True) as editor, closing(open_source(path)) as source:
        name = source.resolve((root or "").strip("/"))
        if name is None:
            raise unknown_name(root, editor.keys, "path")
        if name not in editor.keys or "pack" in editor.record():
            raise TargetError(f"/{name} is packed or no Zarr node, so it takes no attributes.")
        attributes = WriterAttributes(source.nodes[name])
        attributes.update(attrs)
        attributes._apply(editor, name)
        editor.commit()
