"""Noticing that another program has written its array anew since it was opened."""

import hashlib
import math
import re
import warnings
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import zarr

from chunkflow.base.errors import RemoteError, SourceError
from chunkflow.base.sizes import MiB
from chunkflow.formats.netcdf import SINGLE_NUMBERS, TEXT_ONLY
from chunkflow.io.paths import is_remote
from chunkflow.plans.regions import Index, grid_shape
from chunkflow.store.read.folder import Folder
from chunkflow.store.spec.format import METADATA

_MOST_LISTED = 16
_SAMPLE_NBYTES, _SAMPLE_CHUNKS, _LARGEST_SAMPLED_CHUNK = MiB, 64, 8 * MiB


class Watch:
    """Such a store has no id, so an array's metadata stands for it. It may gain rows or attributes.

    On a disk, each read looks at that file, and a `_Witness` tells what a change of it means. In
    remote storage, where that takes a request, only the first read after unpickling does.
    """

    def __init__(self, folder: Folder, key: str, array: "zarr.Array[Any]") -> None:
        self._folder, self._key, self._format = folder, key, array.metadata.zarr_format
        self._document = key + (METADATA if self._format == 3 else ".zarray")
        self._encoding, self._meaning, self._shape = _encoding(array), _meaning(array), array.shape
        self._version = folder.version_of(self._document)
        self._witness = _Witness(folder, key, array) if self._version else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_version": "unknown"} if is_remote(self._folder.path) else {})

    def confirm(self) -> None:
        """Make sure that what has been read until now was of the array that was opened."""
        if (version := self._folder.version_of(self._document)) == self._version:
            return
        try:
            with warnings.catch_warnings(action="ignore"):
                store = self._folder.for_zarr()
                array = zarr.open_array(store, path=self._key, mode="r", zarr_format=self._format)
        except RemoteError:
            raise
        except Exception as error:  # it is gone, or half written
            raise self._rewritten() from error
        if not self._is_the_same(array):
            raise self._rewritten()
        self._version = version

    def _is_the_same(self, array: "zarr.Array[Any]") -> bool:
        if _encoding(array) != self._encoding or any(map(int.__lt__, array.shape, self._shape)):
            return False
        if self._witness and self._witness.is_untouched():
            return True
        is_kept = not self._witness or self._witness.has_only_grown(array)
        return is_kept and _meaning(array) == self._meaning

    def _rewritten(self) -> SourceError:
        return SourceError(
            f"{self._folder.path / self._key} was replaced or removed after it was opened. Open "
            "it again."
        )


class _Witness:
    """One file of an array. Starting over always rewrites it, and growing only if it has room."""

    def __init__(self, folder: Folder, key: str, array: "zarr.Array[Any]") -> None:
        index, cell = _some_file(folder, key, array), array.shards or array.chunks
        self._folder, self._file = folder, key + array.metadata.encode_chunk_key(index)
        self._version, self._shape = folder.version_of(self._file), array.shape
        axes = zip(index, cell, array.shape, strict=True)
        self._region = tuple(slice(i * n, min(i * n + n, length)) for i, n, length in axes)
        self._roomy = [a for a, part in enumerate(self._region) if part.stop - part.start < cell[a]]
        self._sample = self._sample_of(array) if self._roomy else None

    def is_untouched(self) -> bool:
        return bool(self._version) and self._folder.version_of(self._file) == self._version

    def has_only_grown(self, array: "zarr.Array[Any]") -> bool:
        if not self._version and not self._folder.version_of(self._file):
            return True  # the array had no files, so nothing can tell
        has_grown = any(array.shape[axis] > self._shape[axis] for axis in self._roomy)
        return has_grown and self._sample is not None and self._sample == self._sample_of(array)

    def _sample_of(self, array: "zarr.Array[Any]") -> bytes | None:
        """Digest its values, or the last chunk of many."""
        region, nbytes = self._region, math.prod(array.chunks) * array.dtype.itemsize
        if not 0 < nbytes <= _LARGEST_SAMPLED_CHUNK:
            return None
        lengths = tuple(part.stop - part.start for part in region)
        count = math.prod(grid_shape(lengths, array.chunks))
        if count > min(_SAMPLE_CHUNKS, _SAMPLE_NBYTES // nbytes):
            ends = zip((part.stop for part in region), array.chunks, strict=True)
            region = tuple(slice(max(0, end - 1) // n * n, end) for end, n in ends)
        with suppress(Exception):  # each codec has errors of its own, which a read will report
            values = np.asarray(array[region])
            is_variable = values.dtype.kind in "OT"
            content = ascii(values.tolist()).encode() if is_variable else values.tobytes()
            return hashlib.sha256(content).digest()
        return None


def _some_file(folder: Folder, key: str, array: "zarr.Array[Any]") -> Index:
    """Return the position of an early one, as those of nothing but fill values are left out."""
    first, spell = (0,) * array.ndim, array.metadata.encode_chunk_key
    if not array.size or folder.version_of(key + spell(first)):
        return first
    grid = grid_shape(array.shape, array.shards or array.chunks)
    found = []
    with suppress(SourceError):  # a read will report it
        for name in islice(folder.keys_below(key), _MOST_LISTED):
            index = tuple(map(int, re.findall("[0-9]+", name)))
            if len(index) == len(grid) and spell(index) == name:
                found += [index] if all(map(int.__lt__, index, grid)) else []
    return min(found, default=first)


def _meaning(array: "zarr.Array[Any]") -> str:
    """Return the attributes by which xarray decodes its values."""
    return repr([array.attrs.get(name) for name in (*SINGLE_NUMBERS, *TEXT_ONLY)])


def _encoding(array: "zarr.Array[Any]") -> str:
    """Return all that says how its files are read."""
    document = array.metadata.to_dict()
    names = sorted(document.keys() - {"attributes", "dimension_names", "shape"})
    return repr([array.ndim, *(document[name] for name in names)])
