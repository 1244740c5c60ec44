"""Noticing that another program has written its array anew since it was opened."""

import warnings
from typing import Any

import zarr

from chunkflow.base.errors import RemoteError, SourceError
from chunkflow.io.remote.paths import RemotePath
from chunkflow.store.read.folder import Folder
from chunkflow.store.spec.format import METADATA


class Watch:
    """Such a store has no id, so an array's metadata stands for it. It may gain rows or attributes.

    On a disk, each read looks at that file. In remote storage, where that takes a request, only the
    first read after unpickling does.
    """

    def __init__(self, folder: Folder, key: str, array: "zarr.Array[Any]") -> None:
        self._folder, self._key, self._format = folder, key, array.metadata.zarr_format
        self._document = key + (METADATA if self._format == 3 else ".zarray")
        self._first_file = key + array.metadata.encode_chunk_key((0,) * array.ndim)
        self._encoding, self._shape = _encoding(array), array.shape
        self._version = folder.version_of(self._document)
        self._first_version = folder.version_of(self._first_file)

    def __getstate__(self) -> dict[str, Any]:
        is_remote = isinstance(self._folder.path, RemotePath)
        return vars(self) | ({"_version": "unknown"} if is_remote else {})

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
        self._version, self._shape = version, array.shape
        self._first_version = self._folder.version_of(self._first_file)

    def _is_the_same(self, array: "zarr.Array[Any]") -> bool:
        if _encoding(array) != self._encoding or any(map(int.__lt__, array.shape, self._shape)):
            return False
        # Growing rewrites the first file only if that had room, and starting over always does.
        file = array.shards or array.chunks
        axes = zip(self._shape, array.shape, file, strict=True)
        has_filled_it = any(old < min(new, room) for old, new, room in axes)
        return has_filled_it or self._folder.version_of(self._first_file) == self._first_version

    def _rewritten(self) -> SourceError:
        return SourceError(
            f"{self._folder.path / self._key} was replaced or removed after it was opened. Open "
            "it again."
        )


def _encoding(array: "zarr.Array[Any]") -> str:
    """Return all that says how its files are read."""
    document = array.metadata.to_dict()
    names = sorted(document.keys() - {"attributes", "dimension_names", "shape"})
    return repr([array.ndim, *(document[name] for name in names)])
