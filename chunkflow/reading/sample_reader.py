"""Bringing patches, or rows with their neighbours, into a tray."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise

import numpy as np

from chunkflow.model.arrays import Array
from chunkflow.model.forms import Values
from chunkflow.model.items import SPAN, Items, as_bytes_objects, has_spans
from chunkflow.model.sampled import SampledArray, pieces_with
from chunkflow.plans.moves import Line, Moves
from chunkflow.plans.patches import draws_for
from chunkflow.plans.permutation import Integers
from chunkflow.reading.column_reader import ColumnReader, ReadTask
from chunkflow.reading.table import Column, Table
from chunkflow.reading.trays import SpanTray, Tray


class SampleReader:
    """Serves one column in one pass. `key` is that of the epoch, if its samples move."""

    def __init__(
        self,
        table: Table,
        column: Column,
        reader_of: Callable[[Column], ColumnReader],
        key: int | None,
    ) -> None:
        self._table, self.column, self._key = table, column, key
        self._reader_of = cache(reader_of)

    def tasks(self, line: Line, tray: Tray) -> Iterator[ReadTask]:
        numbers = line.as_array() if len(line) else np.empty(0, np.int64)
        for positions in neighbouring(self._table, self.column, numbers):
            yield partial(self._copy, numbers[positions], positions, tray)

    def _copy(self, numbers: Integers, positions: Integers, tray: Tray) -> None:
        form = self.column.array.form
        for piece, places, own in pieces_with(self.column.array, numbers):
            values = np.empty((len(own), *piece.shape[1:]), piece.dtype)
            if not isinstance(piece, SampledArray):
                rows, order = np.unique(own, return_inverse=True)
                values = self._take(piece, rows)[order]
            elif values.size:
                piece.assemble(own, draws_for(numbers[places], self._key), self._take, values)
            values = values.astype(form.dtype, copy=False)  # strings may be wider in another piece
            block = Items.of(values, form) if has_spans(form) else values
            tray.put([block], Moves.to_positions(positions[places]))

    def _take(self, array: Array, rows: Integers) -> Values:
        column, shape = self.column.sources[array], (len(rows), *array.shape[1:])
        moves = Line.of_runs(rows).moves(column.block_rows)
        if has_spans(array.form):
            spans = SpanTray(np.empty((*shape, len(SPAN)), np.int64))
            self._reader_of(column).copy(moves, spans)
            return as_bytes_objects(spans.heaps, spans.values)
        self._reader_of(column).copy(moves, tray := Tray(np.empty(shape, array.dtype)))
        return tray.values


def neighbouring(table: Table, column: Column, numbers: Integers) -> Iterator[Integers]:
    """Yield the positions of samples that are read together: whole blocks, if those fit."""
    if not len(numbers):
        return
    blocks = table.patching.blocks_of(numbers) if table.patching else numbers // table.chunk_rows
    order, most, first = np.argsort(blocks, kind="stable"), column.block_rows, 0
    bounds = [0, *(np.flatnonzero(np.diff(blocks[order])) + 1).tolist(), len(order)]
    for start, stop in pairwise(bounds):
        while stop - first > most:
            end = start if start > first else first + most
            yield order[first:end]
            first = end
    yield order[first:]
