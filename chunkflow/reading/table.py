"""Columns that share their rows, with the budget and counters that their subsets share too."""

import logging
import uuid
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from chunkflow.base.patterns import unknown_name
from chunkflow.base.sizes import KiB, MiB
from chunkflow.base.workers import core_count
from chunkflow.io.paths import AnyPath
from chunkflow.memory.ledger import ENTRY_OVERHEAD_NBYTES, Ledger
from chunkflow.model.arrays import Array, footprint
from chunkflow.model.chunked import ChunkedArray, has_compressed_chunks
from chunkflow.model.forms import Sparse, Values
from chunkflow.model.patches import better_chunks, patching_of
from chunkflow.model.sampled import SampledArray, sampled_pieces
from chunkflow.model.stacked import pieces
from chunkflow.model.tiles import Tiles, tiles_of
from chunkflow.plans.chunking import CHUNK_NBYTES, ColumnGrain, choose_chunk_rows
from chunkflow.plans.patches import Patching
from chunkflow.plans.regions import Region, Shape, ceil_div, cell_count, whole
from chunkflow.plans.rows import Rows, is_run
from chunkflow.plans.samples import Samples, Sequences
from chunkflow.plans.tiling import MOST_PATCHES_AT_ONCE
from chunkflow.plans.working_set import ReadCosts
from chunkflow.reading.stats import ReadCounter

_log = logging.getLogger(__name__)

Batch = dict[str, Values]

_NARROW_SHARE, _MOST_MULTIPLE = 64, 8
_SOURCE_BLOCK_NBYTES = 64 * KiB


@dataclass(frozen=True, eq=False)
class Column:
    """An array, read and cached in blocks: runs of rows that end where its chunks end."""

    name: str
    array: Array
    block_rows: int
    is_shared: bool
    """Whether a block has rows for several windows."""
    sources: "Mapping[Array, Column]" = field(default_factory=dict)
    """If it has samples, the columns that they are put together from. Only those are cached."""
    cache_owner: str = field(default_factory=lambda: uuid.uuid4().hex)

    def region(self, block: int) -> Region:
        start = block * self.block_rows
        return (slice(start, start + self.rows_in(block)), *self._row_region)

    @cached_property
    def _row_region(self) -> Region:
        return whole(self.array.shape[1:])

    def rows_in(self, block: int) -> int:
        return min(self.block_rows, self.array.shape[0] - block * self.block_rows)

    def empty(self, rows: int) -> Values:
        return np.empty((rows, *self.array.shape[1:]), self.array.dtype)

    @cached_property
    def block_nbytes(self) -> int:
        return self.block_rows * self.array.sizes.row_nbytes

    @cached_property
    def chunks_per_block(self) -> int:
        shape = (self.block_rows, *self.array.shape[1:])
        return cell_count(shape, self.array.chunks or shape)

    @cached_property
    def thread_nbytes(self) -> int:
        """A thread holds a block, and a stored or picked copy of it, beside what decoding takes."""
        if not self.sources:
            return 2 * self.most_block_nbytes + self.array.scratch_nbytes
        return self.assembling_nbytes + max(own.thread_nbytes for own in self.sources.values())

    @cached_property
    def assembling_nbytes(self) -> int:
        """What putting a block of samples together takes."""
        work = (piece.assembling_nbytes(self.block_rows) for piece in sampled_pieces(self.array))
        return self.most_block_nbytes + max(work)

    @property
    def most_block_nbytes(self) -> int:
        return self.array.sizes.box_nbytes((self.block_rows, *self.array.shape[1:]))


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of one length, with the chunks in which their rows are scheduled."""

    location: str
    columns: dict[str, Column]
    chunk_rows: int
    ledger: Ledger
    counter: ReadCounter
    span: int | None = None
    """If set, a row's number stands for the sequence of this many rows that it begins."""
    files: Sequence[AnyPath] = ()
    placed: dict[str, Any] = field(default_factory=dict)
    """The table on the cluster of each Dask client."""
    tiled: dict[str, Column] = field(default_factory=dict)
    """The tiles of each column of which boxes have been read."""
    whole_owner: str = ""
    """The `cache_owner` of the table that this is one column of."""

    @classmethod
    def of(
        cls,
        location: str,
        arrays: Mapping[str, Array],
        ledger: Ledger,
        span: int | None = None,
        files: Sequence[AnyPath] = (),
    ) -> "Table":
        chunk_rows = _chunk_rows(list(arrays.values()))
        row_nbytes = sum(array.sizes.row_nbytes for array in arrays.values())
        columns = {n: _column(n, arrays[n], chunk_rows, row_nbytes, ledger) for n in arrays}
        return cls(location, columns, chunk_rows, ledger, ReadCounter(), span, files)

    def __reduce__(self) -> tuple[Any, ...]:
        return Table.of, (self.location, self.arrays, self.ledger, self.span, self.files)

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: column.array for name, column in self.columns.items()}

    @property
    def length(self) -> int:
        return next(iter(self.columns.values())).array.shape[0]

    @cached_property
    def row_nbytes(self) -> int:
        """The size of a row as it is stored."""
        return sum(array.sizes.row_nbytes for array in self.arrays.values())

    @property
    def samples(self) -> Samples:
        return Sequences(self.span) if self.span else Samples()

    @property
    def cache_owner(self) -> str:
        """That of what the cache keeps for all the columns."""
        return self.whole_owner or next(iter(self.columns.values())).cache_owner

    def only(self, name: str) -> "Table":
        """Return one column, with the same cache and counters."""
        return replace(self, columns={name: self.column(name)}, whole_owner=self.cache_owner)

    def in_tiles(self, name: str, tile: Shape) -> "Table":
        if name not in self.tiled:
            column = Column(name, tiles_of(self.columns[name].array, tile), 1, False)
            weakref.finalize(column, self.ledger.forget, column.cache_owner)
            self.tiled.setdefault(name, column)
        return Table(self.location, {name: self.tiled[name]}, 1, self.ledger, self.counter)

    @property
    def cached_columns(self) -> list[Column]:
        return [own for c in self.columns.values() for own in c.sources.values() or [c]]

    @cached_property
    def patching(self) -> Patching | None:
        return _patching(self.arrays.values())

    @cached_property
    def has_samples(self) -> bool:
        return any(column.sources for column in self.columns.values())

    def keeps_decoded(self, column: Column, *, all_fits: bool) -> bool:
        """Whether the cache has a column's values, or else its chunks as they are stored."""
        return all_fits or not has_compressed_chunks(column.array) or column.is_shared

    def log_caching(self) -> None:
        all_fits = self.ledger.has_room_for_decoded
        for column in self.cached_columns:
            if not self.keeps_decoded(column, all_fits=all_fits):
                choice = "compressed: the budget has no room for all the values"
            elif all_fits:
                choice = "decoded: the budget has room for all the values"
            elif column.is_shared:
                choice = "decoded: each of its blocks serves several windows"
            else:
                choice = "decoded: it has no compressed chunks that can be fetched"
            _log.debug("The cache keeps %r of %s %s.", column.name, self.location, choice)

    def column(self, name: object) -> Column:
        if not isinstance(name, str) or name not in self.columns:
            raise unknown_name(name, self.columns, "column")
        return self.columns[name]

    def shown_shape(self, name: str, rows: int) -> Shape:
        """Return the shape in which the user gets some rows of a column."""
        array, span = self.columns[name].array, [self.span] if self.span else []
        return (rows, *span, *array.shape[1:], *array.form.shown_axes)

    def nbytes_of(self, rows: Rows) -> int:
        if self.span or not is_run(rows):
            return len(rows) * (self.span or 1) * self.row_nbytes
        stop = rows.start + len(rows)
        return sum(
            column.array.sizes.rows_nbytes(rows.start, stop) for column in self.columns.values()
        )

    @cached_property
    def _chunk_bounds(self) -> list[tuple[int, int]]:
        return [
            column.array.sizes.chunks_nbytes(self.chunk_rows) for column in self.columns.values()
        ]

    @cached_property
    def reserved_row_nbytes(self) -> int:
        """The size of a row in all but the few largest chunks, whose excess is in `costs`."""
        return ceil_div(sum(typical for typical, _ in self._chunk_bounds), self.chunk_rows)

    @cached_property
    def costs(self) -> ReadCosts:
        columns = self.columns.values()
        thread = max(column.thread_nbytes for column in columns)
        indexes = sum(column.array.index_nbytes for column in columns)
        fixed = indexes + sum(excess for _, excess in self._chunk_bounds)
        costs = ReadCosts(fixed, thread, is_remote=any(c.array.is_remote for c in columns))
        if costs.is_remote and all(isinstance(column.array, ChunkedArray) for column in columns):
            block = max(column.most_block_nbytes for column in columns)
            return costs._replace(decoders=core_count(), block=block)
        return costs

    def require(self, nbytes: int, job: str, remedy: str = "") -> None:
        """Refuse a job that cannot fit the budget, pointing at the layout if that is to blame."""
        if nbytes > self.ledger.limit and (advice := better_chunks(self.arrays.values())):
            self.ledger.require(nbytes, job, f"{remedy} Or convert the data with chunks={advice}.")
        has_large_chunks = self.chunk_rows > 1 and self.chunk_rows * self.row_nbytes > 4 * MiB
        remedy += " Or convert the data, which gives it smaller chunks." if has_large_chunks else ""
        self.ledger.require(nbytes, job, remedy)


def _patching(arrays: Iterable[Array]) -> Patching | None:
    return next(filter(None, map(patching_of, arrays)), None)


def _chunk_rows(arrays: list[Array]) -> int:
    if patching := _patching(arrays):
        return patching.block_patches
    # The labels of sparse rows are small, however long their chunks, and the cache shares them.
    deciding = [array for array in arrays if isinstance(array.form, Sparse)] or arrays
    return choose_chunk_rows(arrays[0].shape[0], list(map(_grain, deciding)))


def _column(name: str, array: Array, chunk_rows: int, row_nbytes: int, ledger: Ledger) -> Column:
    if array.has_samples:
        return _sampled_column(name, array, chunk_rows, row_nbytes, ledger)
    grain_rows = max(1, min(array.grain[0], array.shape[0]))
    wanted = chunk_rows
    if not isinstance(array, ChunkedArray) and not array.is_remote:
        # A call of a library costs more than reading a narrow column for several chunks.
        wanted *= max(
            1, min(row_nbytes // (_NARROW_SHARE * max(1, array.sizes.row_nbytes)), _MOST_MULTIPLE)
        )
    block_rows = grain_rows * max(1, wanted // grain_rows)
    return _enrolled(Column(name, array, block_rows, block_rows >= 2 * chunk_rows), ledger)


def _sampled_column(
    name: str, array: Array, chunk_rows: int, row_nbytes: int, ledger: Ledger
) -> Column:
    is_narrow, sources = _NARROW_SHARE * array.sizes.row_nbytes <= row_nbytes, {}
    for piece in pieces(array):
        source = piece.inner if isinstance(piece, SampledArray) else piece
        rows = max(1, min(source.grain[0], source.shape[0]))
        if not isinstance(source, ChunkedArray | Tiles):
            rows *= max(1, _SOURCE_BLOCK_NBYTES // max(1, rows * source.sizes.row_nbytes))
        rows = min(rows, max(1, source.shape[0]))
        sources[source] = _enrolled(Column(name, source, rows, is_narrow), ledger)
    together = min(CHUNK_NBYTES // max(1, array.sizes.row_nbytes), MOST_PATCHES_AT_ONCE)
    return Column(name, array, max(chunk_rows, min(together, array.shape[0])), False, sources)


def _enrolled(column: Column, ledger: Ledger) -> Column:
    overhead = ENTRY_OVERHEAD_NBYTES * ceil_div(column.array.shape[0], column.block_rows)
    ledger.enrol(column.cache_owner, column.array.nbytes + overhead)
    weakref.finalize(column, ledger.forget, column.cache_owner)
    return column


def _grain(array: Array) -> ColumnGrain:
    is_free = array.grain[0] == 1 and array.grain != array.chunks
    return ColumnGrain(
        footprint(array).allowing_for_skew().row_nbytes, None if is_free else array.grain[0]
    )
