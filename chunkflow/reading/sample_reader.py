"""Bringing patches, or rows with their neighbours, into a tray."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise

import numpy as np

from chunkflow.model.arrays import Array
from chunkflow.model.forms import Values
from chunkflow.model.items import SPAN, Items, as_bytes_objects, has_spans
from chunkflow.model.sampled import SampledArray, Supplier, pieces_with
from chunkflow.plans.moves import Line, Moves
from chunkflow.plans.patches import draws_for
from chunkflow.plans.permutation import Integers
from chunkflow.plans.working_set import ReadCosts
from chunkflow.reading.column_reader import ColumnReader, ReadTask
from chunkflow.reading.table import Column, Table
from chunkflow.reading.trays import PatchTray, SpanTray, Tray


class SampleReader(Supplier):
    """Serves one column in one pass. `key` is that of the epoch, if its samples move."""

    def __init__(
        self,
        table: Table,
        column: Column,
        reader_of: Callable[..., ColumnReader],
        reads: ReadCosts,
        key: int | None,
    ) -> None:
        self._table, self.column, self._key = table, column, key
        # On a disk, longer tasks save more than fetching ahead does.
        spare = 0 if column.array.is_remote else reads.fetch_ahead
        self._most_samples = column.block_rows * (1 + spare // max(1, column.assembling_nbytes))
        reads = reads._replace(fetch_ahead=reads.fetch_ahead - spare)
        self._reader_of = cache(partial(reader_of, reads=reads))

    def tasks(self, line: Line, tray: Tray) -> Iterator[ReadTask]:
        numbers = line.as_array() if len(line) else np.empty(0, np.int64)
        for positions in neighbouring(self._table, self._most_samples, numbers):
            yield partial(self._copy, numbers[positions], positions, tray)

    def _copy(self, numbers: Integers, positions: Integers, tray: Tray) -> None:
        form = self.column.array.form
        for piece, places, own in pieces_with(self.column.array, numbers):
            values = np.empty((len(own), *piece.shape[1:]), piece.dtype)
            if not isinstance(piece, SampledArray):
                rows, order = np.unique(own, return_inverse=True)
                values = self.take(piece, rows)[order]
            elif values.size:
                piece.assemble(own, draws_for(numbers[places], self._key), self, values)
            values = values.astype(form.dtype, copy=False)  # strings may be wider in another piece
            block = Items.of(values, form) if has_spans(form) else values
            tray.put([block], Moves.to_positions(positions[places]))

    def paste(self, tiles: Array, moves: Moves, patches: Values) -> None:
        reader = self._reader_of(self.column.sources[tiles])
        reader.copy_all(moves, PatchTray(patches, tiles.shape[1:]))

    def take(self, array: Array, rows: Integers) -> Values:
        column, shape = self.column.sources[array], (len(rows), *array.shape[1:])
        moves = Line.of_runs(rows).moves(column.block_rows)
        if has_spans(array.form):
            spans = SpanTray(np.empty((*shape, len(SPAN)), np.int64))
            self._reader_of(column).copy_all(moves, spans)
            return as_bytes_objects(spans.heaps, spans.values)
        self._reader_of(column).copy_all(moves, tray := Tray(np.empty(shape, array.dtype)))
        return tray.values


def neighbouring(table: Table, most: int, numbers: Integers) -> Iterator[Integers]:
    """Yield the positions of samples that are read together: whole blocks, if those fit."""
    if not len(numbers):
        return
    blocks = table.patching.blocks_of(numbers) if table.patching else numbers // table.chunk_rows
    order, first = np.argsort(blocks, kind="stable"), 0
    bounds = [0, *(np.flatnonzero(np.diff(blocks[order])) + 1).tolist(), len(order)]
    for start, stop in pairwise(bounds):
        while stop - first > most:
            end = start if start > first else first + most
            yield order[first:end]
            first = end
    yield order[first:]
