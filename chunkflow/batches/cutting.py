"""A loader's rows in chunks, and the memory that a chunk and a batch of them take."""

from dataclasses import dataclass, replace
from functools import cached_property

from chunkflow.batches.casts import casts_nbytes
from chunkflow.batches.options import BatchOptions
from chunkflow.model.items import has_spans
from chunkflow.plans.chunking import Chunking
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import ceil_div, round_up
from chunkflow.plans.rows import Rows, block_changes, is_ascending, is_run
from chunkflow.plans.weighting import Weighting, Weights
from chunkflow.plans.working_set import WorkingSet, default_window
from chunkflow.reading.table import Table

_NUMBER_NBYTES = 8
_PICKING_NUMBERS = 3
_PADDED_LENGTHS = 8  # the longest row of a batch, in rows of the mean length

# Rows of up to this size weigh less than the numbers that shuffle their sequences.
_NARROW_NBYTES = 32
_MIXING_CHUNKS = 32
# Each piece decodes its whole chunk. That may go as far as sequences overlap, or else this far.
_TOLERATED_PIECES = 16


@dataclass(frozen=True, eq=False)
class ChunkCutter:
    """Rows that are shuffled are given `in_stored_order`, and so are their weights."""

    table: Table
    rows: Rows
    weights: Weights | None
    batch_rows: int
    options: BatchOptions
    shuffles: bool
    piece_rows: int = 0
    """As in a `Position`."""
    bounds: Integers | None = None
    """Those of blocks of patches, in which the rows then are."""

    @cached_property
    def is_scattered(self) -> bool:
        return self.bounds is None and not is_ascending(self.rows)

    @cached_property
    def returns_to_chunks(self) -> bool:
        """Whether a pass in order would come back to the same stored chunks many times."""
        if not self.is_scattered:
            return False
        length, chunk_rows = self.table.length, self.table.chunk_rows
        least = min(len(self.rows) // 2, 2 * ceil_div(length, chunk_rows))
        return block_changes(self.rows, chunk_rows) > least

    @property
    def whole_chunk_rows(self) -> int:
        # With no chunk shorter than a sequence, a window holds no row more than twice.
        return round_up(self._span, self.table.chunk_rows)

    @property
    def _span(self) -> int:
        return self.table.span or 1

    @cached_property
    def chunking(self) -> Chunking:
        if self.bounds is not None:
            return Chunking(self.rows, self.table.chunk_rows, self.bounds)
        if self.is_scattered:
            return Chunking(self.rows, max(1, self.table.chunk_rows // self._span))
        return Chunking.along_storage(self.rows, self.piece_rows or self.whole_chunk_rows)

    @cached_property
    def chunks(self) -> Chunking | Weighting:
        return self.chunking if self.weights is None else Weighting(self.chunking, self.weights)

    def default_window(self, workers: int) -> int:
        least, mixes = self.least(workers), self.shuffles or self.is_scattered
        return default_window(least, len(self.chunks), self.table.ledger.limit, mixes=mixes)

    @property
    def can_take_pieces(self) -> bool:
        is_narrow = self.table.reserved_row_nbytes <= _NARROW_NBYTES
        return self.shuffles and bool(self.table.span) and is_narrow and len(self.rows) > 0

    def that_mixes(self, workers: int) -> "ChunkCutter":
        """Return these chunks if a window holds enough of them, or else pieces of which it does."""

        def mixes(cutting: ChunkCutter) -> bool:
            return cutting.default_window(workers) >= min(len(cutting.chunks), _MIXING_CHUNKS)

        if not self.can_take_pieces or mixes(self):
            return self
        rows = self.whole_chunk_rows
        overlap = ceil_div(len(self.rows) * self._span, len(self.chunking) * rows)
        shortest = max(self._span, rows // max(_TOLERATED_PIECES, overlap))
        while not mixes(pieces := replace(self, piece_rows=rows)) and rows // 2 >= shortest:
            rows = ceil_div(rows, 2)
        return max(self, pieces, key=lambda cutting: cutting.default_window(workers))

    @property
    def stored_rows_per_chunk(self) -> int:
        if self.piece_rows:  # a piece is read as one run, with any gaps between its sequences
            return self.piece_rows + self._span - 1
        rows = min(self.chunks.most_rows, len(self.rows)) * self._span
        if self._span == 1 or self.is_scattered:
            return rows
        return min(rows, self.chunking.stride + self._span - 1)

    def least(self, workers: int) -> WorkingSet:
        table, options = self.table, self.options
        row_nbytes = table.reserved_row_nbytes + _NUMBER_NBYTES * options.needs_numbers
        takes_turns = workers > 1 and not self.shuffles
        are_picked = takes_turns or self.weights is not None or table.span or not is_run(self.rows)
        # For each row of a window: its place in the order, and for picked rows the way there.
        numbers = self.shuffles + _PICKING_NUMBERS * (bool(are_picked) + bool(options.bucket))
        if self.piece_rows:  # only the first row of each sequence has those
            rows, numbered = self.stored_rows_per_chunk, self._most_sequences
        else:
            most = min(self.chunks.most_rows, len(self.rows))
            rows = numbered = max(self.stored_rows_per_chunk, most)
        # Sequences are gathered, and then copied into their batch.
        batch_rows = min(self.batch_rows, len(self.rows)) * (2 * table.span if table.span else 1)
        return WorkingSet(
            table.costs,
            chunk_nbytes=max(1, rows * row_nbytes + numbered * numbers * _NUMBER_NBYTES),
            batch_nbytes=batch_rows
            * (row_nbytes + casts_nbytes(options.casts, table) + self._padding + self._dense),
        )

    @property
    def _dense(self) -> int:
        sizes = self.options.dense.items()
        return sum(self.table.shown_shape(name, 1)[1] * dtype.itemsize for name, dtype in sizes)

    @property
    def _padding(self) -> int:
        """The bytes of a padded row and its mask. Only the rows themselves would tell for sure."""
        nbytes = 0
        for name, padding in self.options.paddings.items():
            array = self.table.arrays[name]
            assert has_spans(array.form)
            assert array.sizes.by_row
            elements = array.sizes.by_row.total // array.form.element.dtype.itemsize
            nbytes += ceil_div(elements, max(1, array.shape[0])) * (padding.dtype.itemsize + 1)
        return _PADDED_LENGTHS * nbytes

    @property
    def _most_sequences(self) -> int:
        return self.chunking.longest if self.weights is None else self.chunks.most_rows
