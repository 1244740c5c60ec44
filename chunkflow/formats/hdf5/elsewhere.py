"""Datasets whose values lie in other files. HDF5 reads fill values for any that it cannot find."""

import os
import sys
from collections.abc import Iterator
from itertools import count, islice, starmap
from pathlib import Path
from typing import Any

from h5py import h5d, h5f, h5s, h5t

from chunkflow.formats.hdf5 import filters
from chunkflow.formats.hdf5.file import external_folder
from chunkflow.formats.hdf5.links import LinkedFiles, ObjectAddress

_SPARE_DESCRIPTORS = 200
_LOOKED_PAST_A_GAP = 100


def missing_data(
    place: ObjectAddress, files: LinkedFiles, seen: tuple[ObjectAddress, ...] = ()
) -> str | None:
    """Say what a dataset lacks, if anything, and note the files that it draws on."""
    dataset = place.open()
    properties = dataset.get_create_plist()
    if not properties.get_external_count() and properties.get_layout() != h5d.VIRTUAL:
        return None
    if not isinstance(path := place.file.path, Path):
        return "it is virtual or stored externally, which HDF5 reads only from a local disk"
    if properties.get_external_count():
        return _missing_storage(path, dataset, properties, files, is_virtual_source=bool(seen))
    if place in seen:
        return "it is a virtual dataset that draws on itself"
    known = len(files.hdf5)
    for number in range(properties.get_virtual_count()):
        if reason := _missing_source(place, properties, number, files, (*seen, place)):
            return reason
    if dataset.get_type().detect_class(h5t.REFERENCE) and len(files.hdf5) > known:
        return "it is a virtual dataset of references, which have no meaning outside their file"
    names = {properties.get_virtual_filename(n) for n in range(properties.get_virtual_count())}
    if (needed := max(len(names), len(files.hdf5) - known) + _SPARE_DESCRIPTORS) > _most_files():
        return f"HDF5 opens all of its sources at once; allow that with `ulimit -n {needed}`"
    return None


def _missing_storage(
    file: Path, dataset: Any, properties: Any, files: LinkedFiles, *, is_virtual_source: bool
) -> str | None:
    folder = external_folder(file, properties)
    left = dataset.get_space().get_simple_extent_npoints() * dataset.get_type().get_size()
    for number in range(properties.get_external_count()):
        name, offset, size = properties.get_external(number)
        path, size = folder / os.fsdecode(name), left if size == h5f.UNLIMITED else min(left, size)
        if not size:
            continue
        if not path.is_file():
            return f"its external storage {path} is missing"
        files.require_inside(path)
        if is_virtual_source and Path(os.fsdecode(name)).resolve() != path.resolve():
            return f"HDF5 looks for its external storage in the working directory; work in {folder}"
        if path.stat().st_size < offset + size:
            return f"its external storage {path} is truncated: it needs {offset + size:,} bytes"
        files.add_raw(path)
        left -= size
    return None


def _missing_source(
    place: ObjectAddress,
    properties: Any,
    number: int,
    files: LinkedFiles,
    seen: tuple[ObjectAddress, ...],
) -> str | None:
    spelled = properties.get_virtual_filename(number), properties.get_virtual_dsetname(number)

    def find(file_name: str, name: str) -> ObjectAddress | None:
        file = place.file
        path = file.path if file_name == "." else files.find(file, file_name, by_hdf5=True)
        source = path and files.follow(ObjectAddress(files.open(path), ""), name, by_hdf5=True)
        return source if source and isinstance(source.open(), h5d.DatasetID) else None

    series = _numbered(spelled)
    for block, (file_name, name) in enumerate(series):
        # The first must be there. For a later one, what HDF5 finds instead would go unnoticed.
        is_missing = not block and file_name != "." and not place.file.beside(file_name)
        if is_missing or not (source := find(file_name, name)):
            # HDF5 ends a series of numbered sources at the first that is missing.
            is_end = block and not any(starmap(find, islice(series, _LOOKED_PAST_A_GAP)))
            return None if is_end else f"its virtual source {name} in {file_name} is missing"
        dataset = source.open()
        own = dataset.get_create_plist()
        reason = filters.missing_filter(filters.pipeline(own))
        reason = reason or filters.oversized(own, dataset.get_type())
        if reason := reason or missing_data(source, files, seen):
            return f"of its virtual source {name} in {file_name}, {reason}"
        if _is_too_small(dataset, properties, number):
            return f"its virtual source {name} in {file_name} is smaller than it was"
    return None


def _numbered(names: tuple[str, str]) -> Iterator[list[str]]:
    """Yield the names of the sources, in which %b stands for 0, 1, 2 and so on."""
    pieces = [name.split("%%") for name in names]
    is_series = any("%b" in piece for name in pieces for piece in name)
    for block in count() if is_series else [0]:
        yield ["%".join(piece.replace("%b", str(block)) for piece in name) for name in pieces]


def _is_too_small(dataset: Any, properties: Any, number: int) -> bool:
    try:
        wanted = properties.get_virtual_srcspace(number)
        if wanted.get_select_type() == h5s.SEL_ALL:
            mapped = properties.get_virtual_vspace(number).get_select_npoints()
            return bool(dataset.get_space().get_simple_extent_npoints() < mapped)
        _, last = wanted.get_select_bounds()
    except (RuntimeError, ValueError, TypeError):  # the selection is empty, or has no end
        return False
    return any(length <= end < sys.maxsize for end, length in zip(last, dataset.shape, strict=True))


def _most_files() -> int:
    if sys.platform == "win32":
        return 8192
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit
