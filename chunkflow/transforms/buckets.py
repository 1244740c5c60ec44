"""Temporary files that collect, in any order, the rows that belong in each box of an array."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numcodecs import VLenBytes

from chunkflow.model.arrays import Array
from chunkflow.model.forms import Values
from chunkflow.model.raw import as_bytes
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Index, Region, shape_of


class Piece(NamedTuple):
    """Rows on their way, with the numbers that they will have."""

    rows: Integers
    across: Region
    """Its part of each row."""
    values: Values


class Buckets:
    """A file for each box, all of which are `rows` long."""

    def __init__(self, array: Array, folder: Path, rows: int) -> None:
        self.rows = rows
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
        return self._folder / "-".join(map(str, ("bucket", self.rows, *bucket)))


class Heaps(Buckets):
    """Boxes too large to be read at once, whose rows are dealt out again.

    Each part of the rows has a file of its own, so that a file's pieces can be joined.
    """

    def __init__(self, array: Array, folder: Path, rows: int) -> None:
        super().__init__(array, folder, rows)
        self._nbytes_of = array.form.true_nbytes
        self._filled: set[Index] = set()

    def add(self, bucket: Index, piece: Piece) -> None:
        heap = (bucket[0], *(axis.start for axis in piece.across))
        super().add(heap, piece)
        self._filled.add(heap)

    def filled(self) -> list[Index]:
        return sorted(self._filled)

    def strips(self, heap: Index, most_rows: int, most_nbytes: int) -> Iterator[Piece]:
        """Yield a heap's pieces, joined up to some length and size."""
        held: list[Piece] = []
        rows = nbytes = 0
        for piece in self.pieces(heap):
            own_nbytes = self._nbytes_of(piece.values)
            if held and (rows + len(piece.rows) > most_rows or nbytes + own_nbytes > most_nbytes):
                yield _drained(held)
                rows = nbytes = 0
            held.append(piece)
            rows, nbytes = rows + len(piece.rows), nbytes + own_nbytes
        yield _drained(held)

    def remove(self, heap: Index) -> None:
        self._path(heap).unlink()


def _drained(pieces: list[Piece]) -> Piece:
    """Join pieces, and empty their list so that they are freed."""
    rows, across, values = zip(*pieces, strict=True)
    pieces.clear()
    return Piece(np.concatenate(rows), across[0], np.concatenate(values, dtype=values[0].dtype))
