"""Recognising a source by its content, whatever its name."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

from chunkflow.errors import SourceError, UsageError, listing
from chunkflow.storage.files import local_path
from chunkflow.storage.joining import join
from chunkflow.storage.tree import Source

Location = str | os.PathLike[str]
Locations = Location | Iterable[Location]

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


def open_source(location: object) -> Source:
    """Open an HDF5, `.npy` or `.npz` file or a Zarr store; or join a list or glob of them."""
    paths = _expand(location)
    if len(paths) == 1:
        return _open_one(paths[0])
    return join(map(_open_one, paths))


def _expand(location: object) -> list[Path]:
    items = list(location) if isinstance(location, list | tuple | Set | Iterator) else [location]
    if not items:
        raise UsageError("The list of sources is empty. Name at least one file or store.")
    paths = sorted((path for item in items for path in _matches(item)), key=_natural_order)
    counts = Counter(path.resolve() for path in paths)
    if repeated := [path for path, count in counts.items() if count > 1]:
        raise UsageError(f"{listing(repeated)} would be joined more than once. Name each once.")
    return paths


def _matches(item: object) -> list[Path]:
    path = local_path(item)
    if os.path.lexists(path) or not any(sign in str(item) for sign in "*?["):
        return [path]
    # Only the parts that name nothing are patterns: a folder may have brackets in its name.
    folder = next(parent for parent in path.parents if parent.exists())
    found = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    if not found:
        raise SourceError(f"{path} does not exist, and as a glob it matches nothing. Check it.")
    paths = [local_path(folder / name) for name in found]
    if (folders := list(filter(Path.is_dir, paths))) and len(folders) < len(paths):
        raise UsageError(
            f"{path} matches files, and also {listing(folders)}, which may hold the same rows. "
            "Narrow the glob, or list the sources."
        )
    return paths


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """Put "part2" before "part10"."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], str(path)


def _open_one(path: Path) -> Source:
    try:
        return _open(path)
    except FileNotFoundError as error:
        raise SourceError(f"{path} does not exist. Check the path.") from error
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror or error}.") from error


def _open(path: Path) -> Source:
    # Each library is imported only for a source that needs it.
    if path.is_dir():
        from chunkflow.storage.zarr.source import open_zarr

        return open_zarr(path.resolve())
    if path.exists() and not path.is_file():
        raise SourceError(f"{path} is a pipe or device. Save the data to a file first.")
    with path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith((b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")):
        from chunkflow.storage.numpy_files import open_npy, open_npz

        return open_npz(path) if start.startswith(b"PK") else open_npy(path)
    if _has_hdf5_signature(path):
        from chunkflow.storage.hdf5.source import open_hdf5

        return open_hdf5(path)
    raise SourceError(f"{path} is {_describe(start)}.")


def _has_hdf5_signature(path: Path) -> bool:
    """Look at the start, and after a user block of each possible size."""
    with path.open("rb") as stream:
        for offset in (0, *(2**power for power in range(9, path.stat().st_size.bit_length()))):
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
    return "not an HDF5, .npy or .npz file, nor a Zarr store. Check the path"
