"""Listing what an HDF5 file holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import h5py

from chunkflow.errors import SourceError
from chunkflow.storage.arrays import Attributes, Source
from chunkflow.storage.hdf5 import filters
from chunkflow.storage.hdf5.arrays import open_array
from chunkflow.storage.hdf5.attributes import read_attributes, refused_attributes
from chunkflow.storage.hdf5.file import H5PY_ERRORS, Hdf5File
from chunkflow.storage.hdf5.types import type_refusal

_LINK_NAMES = {h5py.h5l.TYPE_SOFT: "a soft link", h5py.h5l.TYPE_EXTERNAL: "an external link"}


@dataclass(eq=False, kw_only=True)
class Hdf5Source(Source):
    file: Hdf5File

    def read_attributes(self, group: str) -> Attributes:
        return read_attributes(self.file.node(group))

    def refused_attributes(self, path: str) -> Mapping[str, str]:
        return refused_attributes(self.file.node(path))


def open_hdf5(path: Path) -> Source:
    file = Hdf5File(path)
    user_block = file.read(0, file.root.userblock_size)
    source = Hdf5Source(location=str(path), kind="HDF5", file=file, user_block=bytes(user_block))
    try:
        first_paths = {h5py.h5o.get_info(file.root.id).addr: ""}
        for group in source.groups:  # grows as groups are found
            _add_members(source, group, first_paths)
    except H5PY_ERRORS as error:
        raise SourceError(
            f"{path} is a damaged HDF5 file ({error}). Restore it from a copy."
        ) from error
    return source


def _add_members(source: Hdf5Source, parent: str, first_paths: dict[int, str]) -> None:
    group = source.file.node(parent)
    for name in group:
        if isinstance(name, bytes):
            path = f"{parent}/{name.decode(errors='backslashreplace')}".lstrip("/")
            source.refused[path] = "a name that is not UTF-8"
            continue
        path = f"{parent}/{name}" if parent else name
        link = group.id.links.get_info(name.encode())
        if link.type != h5py.h5l.TYPE_HARD:
            reason = _LINK_NAMES.get(link.type, "a user-defined link")
        elif first_paths.setdefault(link.u, path) != path:
            reason = f"a second hard link to /{first_paths[link.u]}"
        else:
            reason = _add_object(source, group, name, path)
        if reason:
            source.refused[path] = reason


def _add_object(source: Hdf5Source, group: h5py.Group, name: str, path: str) -> str:
    """Add a group or dataset to the source, or return why it cannot be."""
    try:
        node = group[name]
        if isinstance(node, h5py.Group):
            source.groups.append(path)
        elif not isinstance(node, h5py.Dataset):
            return "a named type"
        elif reason := _dataset_refusal(node):
            return reason
        else:
            source.arrays[path] = open_array(source.file, path, node)
    except H5PY_ERRORS as error:
        return f"unreadable ({error})"
    return ""


def _dataset_refusal(dataset: h5py.Dataset) -> str | None:
    properties = dataset.id.get_create_plist()
    if dataset.shape is None:
        return "a null dataspace"
    if properties.get_layout() == h5py.h5d.VIRTUAL:
        return "a virtual dataset"
    if properties.get_external_count():
        return "external storage"
    return type_refusal(dataset.id.get_type()) or filters.missing_filter(
        filters.pipeline(properties)
    )
