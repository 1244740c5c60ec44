"""Recognising a source by its content, whatever its name."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path, PurePath
from typing import TypeAlias

from chunkflow.base.errors import DeniedError, SourceError, UsageError, listing, warn
from chunkflow.base.patterns import natural_order
from chunkflow.formats.meaning.context import with_context
from chunkflow.io.files import SourceFile
from chunkflow.io.locations import AccessOptions, Location
from chunkflow.io.paths import (
    AnyPath,
    exists,
    fetch_ahead,
    glob_matches,
    is_folder,
    is_store_object,
    is_stream,
    is_zarr_node,
    looks_like_glob,
)
from chunkflow.io.remote_files import open_file
from chunkflow.model.tree import Source, child
from chunkflow.store.spec.format import METADATA, stand_ins
from chunkflow.transforms.decoding.cells import with_cells_decoded
from chunkflow.transforms.decoding.cf import with_cf_decoded
from chunkflow.transforms.decoding.uniting import made_alike, without_needless_refusals
from chunkflow.transforms.folders import as_groups, is_plain_folder, members_of
from chunkflow.transforms.joining.join import as_rows, end_to_end, join
from chunkflow.transforms.joining.options import JoinOptions
from chunkflow.transforms.joining.order import sorted_by, warn_of_backward_time
from chunkflow.transforms.row_axis import with_rows_first

Locations: TypeAlias = Location | Iterable[Location]

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
    b"\x0e\x03\x13\x01": "an HDF4 file, not HDF5. Convert it with `h4toh5` first",
    b"CDF\x01": "a netCDF-3 file, not HDF5. Convert it with `nccopy -k nc4` first",
    b"CDF\x02": "a netCDF-3 file, not HDF5. Convert it with `nccopy -k nc4` first",
    b"CDF\x05": "a netCDF-3 (CDF-5) file, not HDF5. Convert it with `nccopy -k nc4` first",
    b"MATLAB 5.0": "a MATLAB v5 file, not HDF5. Save it again with `save -v7.3`",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"<!doctype html": "a web page, not the data. Download it again",
    b"<html": "a web page, not the data. Download it again",
}
_OTHER_DATA = (b"CDF", b"MATLAB", b"\x0e\x03\x13\x01")
_DATA_SUFFIXES = (".h5", ".hdf5", ".hdf", ".h5ad", ".nc", ".nc4", ".mat", ".npy", ".npz")
_NO_DATA = "not an HDF5, .npy or .npz file, nor a Zarr store"
_PLAIN_ACCESS, _PLAIN_JOIN = AccessOptions(), JoinOptions()


class _NoDataError(SourceError):
    """A file that does not even claim to hold arrays, as a folder's README."""


def open_source(
    location: object,
    access: AccessOptions = _PLAIN_ACCESS,
    joining: JoinOptions = _PLAIN_JOIN,
    *,
    lazy: bool = False,
) -> Source:
    """Open an HDF5, `.npy` or `.npz` file or a Zarr store; or join a list or glob of them.

    `lazy` leaves one HDF5 file unlisted, and one packed store as it is stored, for `LazySource`.
    """
    paths = expand(location, access, joining.sort)
    if len(paths) == 1 and not joining.stack and not isinstance(joining.sort, str):
        return read_as(_open_one(paths[0], access, lazy), joining)
    wholes = cache(partial(_open_one, access=access, lazy=False))
    opened = [_in_context(_open_one(path, access, lazy=False), path, wholes) for path in paths]
    return joined_as([read_as(source, joining) for source in opened], joining)


def joined_as(sources: Sequence[Source], joining: JoinOptions) -> Source:
    if isinstance(joining.sort, str):
        sources = sorted_by(sources, joining.sort, joining.group)
    if len(sources) == 1 and not joining.stack:
        return sources[0]
    sources = made_alike(sources) if joining.decodes else sources
    plan = as_rows(sources, shares_coordinates=True) if joining.stack else end_to_end(sources)
    joined = join(plan._replace(is_decoded=joining.decodes))
    joined = without_needless_refusals(joined) if joining.decodes else joined
    if not isinstance(joining.sort, bool):
        warn_of_backward_time(plan.sources, plan.rows, joining.group)
    sort = joining.sort
    if isinstance(sort, str) and joining.group:
        sort = child(joining.group, sort)
    joined.record["join"] |= {"sort": sort, "stack": joining.stack}
    return joined


def open_to_convert(
    location: object, access: AccessOptions, joining: JoinOptions, store: AnyPath
) -> Source:
    """Open as `open_source` does, or a folder as one tree. `store` is no part of that."""
    paths = expand(location, access, joining.sort)
    if paths[1:] or not is_plain_folder(paths[0]):
        return open_source(paths, access, joining)
    if joining.stack or isinstance(joining.sort, str):
        raise UsageError(f"The files of a folder become groups. To join them, give '{paths[0]}/*'.")
    found: dict[str, Source | str | SourceError] = {}
    for name in members_of(paths[0], store):
        try:
            found[name] = read_as(_open_one(paths[0] / name, access, lazy=False), joining)
        except _NoDataError:
            found[name] = f"it is {_NO_DATA}"
        except SourceError as error:
            found[name] = error
    return as_groups(str(paths[0]), found)


def read_as(source: Source, joining: JoinOptions) -> Source:
    for reading in joining.readings:
        if reading.decode:
            may_lift = not joining.group or joining.group.partition("/")[0] not in source.nodes
            source = with_cf_decoded(with_cells_decoded(source, may_lift=may_lift))
        if reading.row_axis:
            source = with_rows_first(source, reading.row_axis)
        readings = [*source.record.get("readings", ()), reading._asdict()]
        source = replace(source, record=source.record | {"readings": readings})
    return source


def expand(location: object, access: AccessOptions, sort: bool | str | None) -> list[AnyPath]:
    """Return the paths that a name, a glob or a list stands for, in the order of their names."""
    items = list(location) if isinstance(location, list | tuple | Set | Iterator) else [location]
    if not items:
        raise UsageError("The list of sources is empty. Name at least one file or store.")
    listed = [path for item in items for path in sorted(_matches(item, access), key=natural_order)]
    counts = Counter(path.resolve() for path in listed)
    if repeated := [path for path, count in counts.items() if count > 1]:
        raise UsageError(f"{listing(repeated)} would be joined more than once. Name each once.")
    # The name of a store in memory is its address, which would give no steady order.
    if any(map(is_store_object, listed)):
        return listed
    if sort is False and not isinstance(location, Set):
        return listed
    paths = sorted(listed, key=natural_order)
    if sort is None and paths != listed and isinstance(location, list | tuple):
        warn(
            "The sources are joined in the order of their names, which is not the list's: "
            f"{listing((path.name for path in paths), 4)}. Give open_dataset or convert sort=False "
            "to keep the list's order, or sort=True to keep this one."
        )
    return paths


def _in_context(source: Source, path: AnyPath, open_whole: Callable[[AnyPath], Source]) -> Source:
    """A part of a Zarr store depends on the rest as it does when the whole is joined."""
    top, inside = path.resolve(), ""
    with suppress(DeniedError, SourceError):  # the rest may not be ours to read
        is_file = any(isinstance(handle, SourceFile) for handle in source.handles)
        parents: Iterable[AnyPath] = () if is_file else top.parents
        for parent in takewhile(is_zarr_node, parents):
            top, inside = parent, f"{top.name}/{inside}".rstrip("/")
        if inside and inside in (whole := open_whole(top)).nodes:
            is_array = inside in whole.arrays
            homes = {own: inside if is_array else child(inside, own) for own in source.arrays}
            return with_context(whole, source, homes)
    return source


def _matches(item: object, access: AccessOptions) -> Sequence[AnyPath]:
    path = access.locate(item)
    if not looks_like_glob(path, item) or exists(path):
        return [path]
    paths = [access.locate(found) for found in glob_matches(path)]
    if not paths:
        raise SourceError(f"{path} does not exist, and as a glob it matches nothing. Check it.")
    if (folders := [each for each in paths if not each.is_file()]) and len(folders) < len(paths):
        raise UsageError(
            f"{path} matches files, and also {listing(folders)}, which may hold the same rows. "
            "Narrow the glob, or list the sources."
        )
    return paths


def _open_one(path: AnyPath, access: AccessOptions, lazy: bool) -> Source:
    try:
        return _open(path, access, lazy)
    except FileNotFoundError as error:
        raise missing_source(path) from error
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror or error}.") from error


def missing_source(path: AnyPath) -> SourceError:
    if not isinstance(path, Path):
        return SourceError(f"{path} is neither a file nor a Zarr store. Check the path.")
    for store in (real := path.resolve(), *real.parents):
        # `Path.is_dir` raises for a name that has become too long.
        if not store.exists() and os.path.isdir(old := stand_ins(store)[1]):  # noqa: PTH112
            return SourceError(
                f"{path} does not exist: a run that replaces it was stopped, or is just ending. "
                f"The old store is whole in {old}. Rename that to {store.name}, or run it again."
            )
    return SourceError(f"{path} does not exist. Check the path.")


def _open(path: AnyPath, access: AccessOptions, lazy: bool) -> Source:
    # Each library is imported only for a source that needs it.
    document = fetch_ahead(path, METADATA)
    if document or is_folder(path):
        from chunkflow.store.read.source import open_zarr

        return open_zarr(path.resolve(), document, unpack=not lazy)
    if is_stream(path):
        raise SourceError(f"{path} is a pipe or device. Save the data to a file first.")
    with (file := open_file(path)).stream() as stream:
        start = stream.read(64)
    if start.startswith((b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")):
        from chunkflow.formats.numpy_files import open_npy, open_npz

        return open_npz(file) if start.startswith(b"PK") else open_npy(file)
    if has_hdf5_signature(file):
        from chunkflow.formats.hdf5.file import hdf5_file
        from chunkflow.formats.hdf5.links import ListingScope
        from chunkflow.formats.hdf5.source import open_hdf5

        scope = ListingScope("", deep=False) if lazy else None
        return open_hdf5(hdf5_file(path), scope, allows_outside=access.allows_outside)
    is_named_as_data = PurePath(path.name).suffix.lower() in _DATA_SUFFIXES
    is_other = not is_named_as_data and not start.startswith(_OTHER_DATA)
    raise (_NoDataError if is_other else SourceError)(f"{path} is {_describe(start)}.")


def has_hdf5_signature(file: SourceFile) -> bool:
    """Look at the start, and after a user block of each possible size."""
    with file.stream() as stream:
        for offset in (0, *(2**power for power in range(9, file.size.bit_length()))):
            stream.seek(offset)
            if stream.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
                return True
    return False


def _describe(start: bytes) -> str:
    if not start:
        return "empty. Copy or download it again"
    for signature, description in _OTHER_FORMATS.items():
        if start.lstrip().lower().startswith(signature.lower()):
            return description
    return f"{_NO_DATA}. Check the path"
