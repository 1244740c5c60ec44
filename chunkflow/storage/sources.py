"""Recognising a source by its content, whatever its name."""

from pathlib import Path

from chunkflow.errors import SourceError
from chunkflow.storage.arrays import Source
from chunkflow.storage.files import local_path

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
    """Open an HDF5 file, a `.npy` or `.npz` file, or a Zarr store."""
    path = local_path(location)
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

        return open_zarr(path)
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
