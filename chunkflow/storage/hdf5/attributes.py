"""The attributes of HDF5 groups and datasets."""

from typing import Any

from chunkflow.storage.arrays import Attributes
from chunkflow.storage.hdf5.file import H5PY_ERRORS
from chunkflow.storage.hdf5.types import type_refusal


def read_attributes(node: Any) -> Attributes:
    """Return the attributes that can be carried, as h5py gives them."""
    refused = refused_attributes(node)
    return {name: node.attrs[name] for name in node.attrs if _shown(name) not in refused}


def refused_attributes(node: Any) -> dict[str, str]:
    reasons = {_shown(name): _refusal(node.attrs, name) for name in node.attrs}
    return {name: reason for name, reason in reasons.items() if reason}


def _shown(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _refusal(attributes: Any, name: str | bytes) -> str | None:
    if isinstance(name, bytes):
        return "a name that is not UTF-8"
    try:
        attribute = attributes.get_id(name)
        if attribute.shape is None:
            return "a null dataspace"
        return type_refusal(attribute.get_type())
    except H5PY_ERRORS as error:
        return f"unreadable ({error})"
