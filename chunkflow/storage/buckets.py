"""Temporary files that collect, in any order, the rows that belong in each box of an array."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numcodecs import VLenBytes

from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Index, Region, shape_of
from chunkflow.storage.arrays import Array
from chunkflow.storage.forms import Values
from chunkflow.storage.raw import as_bytes


class Piece(NamedTuple):
    rows: Integers
    across: Region
    """Its part of each row."""
    values: Values


class Buckets:
    def __init__(self, array: Array, folder: Path) -> None:
        self._dtype, self._axes, self._folder = array.dtype, len(array.shape), folder
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        """Another process only reads them."""
        return {**vars(self), "_lock": None}

    def add(self, bucket: Index, piece: Piece) -> None:
        rows, across, values = piece
        content = (
            VLenBytes().encode(values.reshape(-1)) if self._dtype.hasobject else as_bytes(values)
        )
        bounds = [bound for axis in across for bound in (axis.start, axis.stop)]
        with self._lock, self._path(bucket).open("ab") as file:
            file.write(as_bytes(np.concatenate([[len(rows), len(content), *bounds], rows])))
            file.write(content)

    def pieces(self, bucket: Index) -> Iterator[Piece]:
        if not self._path(bucket).exists():
            return
        with self._path(bucket).open("rb") as file:
            while header := file.read(16 * self._axes):
                count, nbytes, *bounds = np.frombuffer(header, np.int64).tolist()
                rows = np.frombuffer(file.read(8 * count), np.int64)
                across = tuple(map(slice, bounds[::2], bounds[1::2]))
                values = self._decode(file.read(nbytes))
                yield Piece(rows, across, values.reshape(count, *shape_of(across)))

    def _decode(self, content: bytes) -> Values:
        if self._dtype.hasobject:
            return np.asarray(VLenBytes().decode(content))
        return np.frombuffer(content, self._dtype)

    def _path(self, bucket: Index) -> Path:
        return self._folder / "-".join(map(str, ("bucket", *bucket)))
