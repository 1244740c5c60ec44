"""Finding the blocks of one column, in the cache or in storage, and copying rows out of them."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from chunkflow.base.errors import ChunkflowError, RemoteError, SourceError
from chunkflow.base.sizes import KiB, MiB
from chunkflow.memory.cache import CachePriority
from chunkflow.memory.ledger import Entry
from chunkflow.model.arrays import Buffer
from chunkflow.model.chunked import ChunkedArray, StoredRegion
from chunkflow.model.forms import Values
from chunkflow.model.stacked import StackedArray, Stored, StoredParts, has_compressed_chunks
from chunkflow.plans.regions import Index, Region, overlaps
from chunkflow.plans.rows import Move
from chunkflow.plans.working_set import ReadCosts
from chunkflow.reading.table import ENTRY_OVERHEAD_NBYTES, Column, Table

Counts = Counter[str]
Fetched = ChunkedArray | StackedArray
BlockMoves = tuple[int, list[Move]]
"""Its number, and where its rows go."""

_COPIES_OF_A_REGION = 3  # as it arrives, as values, and cut into blocks
_SMALL_NBYTES = 128 * KiB  # below this, a request costs more than its bytes
_JOB_NBYTES = 8 * MiB
_CALL_NBYTES = 32 * KiB  # what a block costs in Python, however small it is


class ColumnReader:
    """Serves one column in one pass, from the cache where it can and else from storage."""

    def __init__(
        self,
        table: Table,
        column: Column,
        priority: CachePriority | None,
        reads: ReadCosts,
        decoding: AbstractContextManager[object],
        reads_all: bool,
    ) -> None:
        self._decoding = decoding
        self.column, self._ledger, self._counter = column, table.ledger, table.counter
        is_shared = priority is CachePriority.EACH_PASS and table.is_shared(column)
        self._priority = CachePriority.MANY_TIMES_A_PASS if is_shared else priority
        array = column.array
        self._chunked = array if isinstance(array, ChunkedArray) else None
        all_fits = table.ledger.has_room_for_decoded
        self._keeps_decoded = table.keeps_decoded(column, all_fits=all_fits)
        self._is_remote = array.is_remote
        # Joined sources have no grid of chunks, so they are fetched only to be kept that way.
        self._fetched: Fetched | None = self._chunked if self._is_remote else None
        if has_compressed_chunks(array) and (self._chunked or not self._keeps_decoded):
            self._fetched = array
        # Nearly all blocks of a store are one chunk each, and need no work with regions.
        is_one_chunk = self._chunked and array.chunks == (column.block_rows, *array.shape[1:])
        self._plain_blocks = array.shape[0] // column.block_rows if is_one_chunk else 0
        self._across = (0,) * (len(array.shape) - 1)
        # Python is several times faster in a loop that no decoding drives out of the CPU's cache.
        copies = _COPIES_OF_A_REGION if self._is_remote and not self._chunked else 1
        self._blocks_at_once = max(1, reads.fetch_ahead // max(1, copies * column.block_nbytes))
        self._early_nbytes = reads.fetch_ahead if reads_all and self._is_remote and priority else 0
        # Two windows may need one shared block, and the second should find it cached.
        self._turn = threading.Lock() if is_shared else nullcontext()

    def divide(self, blocks: list[BlockMoves]) -> Iterator[list[BlockMoves]]:
        """Yield the blocks of each job. For remote ones, that is one round of requests."""
        step, runs = max(1, _JOB_NBYTES // (self.column.block_nbytes + _CALL_NBYTES)), [blocks]
        if self._is_remote:
            step, runs = self._blocks_at_once, [ordered := sorted(blocks, key=itemgetter(0))]
            if not self._chunked:  # it is read a region at a time
                neighbours = groupby(enumerate(ordered), lambda each: each[1][0] - each[0])
                runs = [[block for _, block in run] for _, run in neighbours]
        return (run[start : start + step] for run in runs for start in range(0, len(run), step))

    def copy(self, blocks: list[BlockMoves], out: Values) -> None:
        counts, all_rows = self._counter.mine(), slice(0, self.column.block_rows)
        for start in range(0, len(blocks), self._blocks_at_once):
            group = blocks[start : start + self._blocks_at_once]
            with self._turn:
                found = self._find([block for block, _ in group], counts)
            with self._decoding:
                for (block, moves), held in zip(group, found, strict=True):
                    if not isinstance(held, np.ndarray):
                        source, target = moves[0]
                        if len(moves) == 1 and isinstance(source, slice) and source == all_rows:
                            self._decode(block, held, out[target], counts)
                            continue
                        held = self._decode_apart(block, held, counts)
                    for source, target in moves:
                        out[target] = held[source]

    def prefetch(self, blocks: list[BlockMoves]) -> None:
        if self._chunked:
            numbers = [number for number, _ in blocks if number < self._plain_blocks]
            held = self._ledger.get(self.column.cache_owner, numbers, CachePriority.RECENT)
            pairs = zip(numbers, held, strict=True)
            self._chunked.prefetch([(n, *self._across) for n, block in pairs if block is None])

    def count_hits(self, count: int) -> None:
        self._counter.mine()["hits"] += count

    def _find(self, blocks: list[int], counts: Counts) -> list[object]:
        """Return blocks in the form that the cache keeps, or None for those still to be read."""
        held = self._ledger.get(
            self.column.cache_owner, blocks, self._priority or CachePriority.RECENT
        )
        missing = [block for block, values in zip(blocks, held, strict=True) if values is None]
        counts["hits"] += len(blocks) - len(missing)
        counts["misses"] += len(missing)
        if not missing:
            return held
        entries: list[Entry] = []
        if self._chunked and self._early_nbytes:
            missing += self._neighbours(self._chunked, missing)
        if self._fetched:
            entries = self._fetch(self._fetched, missing, counts)
        elif self._is_remote:
            entries = self._read_together(missing, counts)
        fresh = {block: stored for block, stored, _ in entries}
        if self._keeps_decoded and (self._chunked or not self._is_remote):
            with self._decoding:
                wanted = missing if self._is_wanted(self.column.block_nbytes) else []
                entries = [
                    self._entry(block, self._decode_apart(block, fresh.pop(block, None), counts))
                    for block in wanted
                ]
        if self._priority is not None:
            self._ledger.put(self.column.cache_owner, entries, self._priority)
        fresh |= {block: values for block, values, _ in entries}
        return [fresh.get(block, values) for block, values in zip(blocks, held, strict=True)]

    def _neighbours(self, array: ChunkedArray, blocks: list[int]) -> list[int]:
        """Return small blocks that can come in the same requests, while the cache has room."""
        column, found = self.column, list[int]()
        if not self._is_wanted(self._early_nbytes):
            return found
        spare, latest = self._early_nbytes, blocks
        with suppress(SourceError):  # it is reported once its own rows are read
            while latest and (indices := _chunks_of(array, map(column.region, latest))):
                sizes = array.stored_sizes(indices) or [spare + 1]
                if (spare := spare - sum(sizes)) < 0 or max(sizes) > _SMALL_NBYTES:
                    break
                found += [] if latest is blocks else latest
                following = [n + 1 for n in latest if column.rows_in(n + 1) == column.block_rows]
                held = self._ledger.get(column.cache_owner, following, CachePriority.RECENT)
                latest = [
                    n
                    for n, block in zip(following, held, strict=True)
                    if block is None and n not in blocks
                ]
        return found

    def _is_wanted(self, nbytes: int) -> bool:
        return self._priority is not None and self._ledger.would_admit(nbytes, self._priority)

    def _fetch(self, array: Fetched, blocks: list[int], counts: Counts) -> list[Entry]:
        try:
            found = self._stored_forms(array, blocks)
        except Exception as error:
            if len(blocks) == 1 or isinstance(error, RemoteError):
                raise self._failure(self.column.region(blocks[0])[0], error) from error
            # One at a time, to find the rows at fault.
            return [entry for block in blocks for entry in self._fetch(array, [block], counts)]
        sizes = list(map(len, found))
        counts["bytes_read"] += sum(sizes)
        held = [
            size + ENTRY_OVERHEAD_NBYTES * (self.column.chunks_per_block + _seams(stored))
            for size, stored in zip(sizes, found, strict=True)
        ]
        return list(zip(blocks, found, held, strict=True))

    def _stored_forms(self, array: Fetched, blocks: list[int]) -> Sequence[Buffer | Stored]:
        region = self.column.region
        if isinstance(array, StackedArray) or max(blocks) >= self._plain_blocks:
            return array.fetch(list(map(region, blocks)))
        chunks = array.fetch_chunks([(block, *self._across) for block in blocks])
        return [
            chunk or StoredRegion(array, list(overlaps(region(block), array.chunks)), [chunk])
            for block, chunk in zip(blocks, chunks, strict=True)
        ]

    def _read_together(self, blocks: list[int], counts: Counts) -> list[Entry]:
        """Read neighbours as one region."""
        column, first = self.column, blocks[0]
        rows, *across = column.region(first)
        region = (slice(rows.start, column.region(blocks[-1])[0].stop), *across)
        values = column.empty(region[0].stop - rows.start)
        try:
            counts["bytes_read"] += column.array.read(region, values)
        except Exception as error:
            raise self._failure(region[0], error) from error
        counts["decodes"] += len(blocks)
        parts = (
            values[(block - first) * column.block_rows :][: column.block_rows] for block in blocks
        )
        return [self._entry(block, part.copy()) for block, part in zip(blocks, parts, strict=True)]

    def _entry(self, block: int, values: Values) -> Entry:
        return block, values, self.column.array.form.true_nbytes(values) + ENTRY_OVERHEAD_NBYTES

    def _decode_apart(self, block: int, stored: Any, counts: Counts) -> Values:
        values = self.column.empty(self.column.rows_in(block))
        self._decode(block, stored, values, counts)
        return values

    def _decode(self, block: int, stored: Any, out: Values, counts: Counts) -> None:
        counts["decodes"] += 1
        try:
            if isinstance(stored, StoredRegion | StoredParts):
                stored.decode(out)
            elif stored is None or not self._chunked:
                counts["bytes_read"] += self.column.array.read(self.column.region(block), out)
            else:
                self._chunked.decode_chunk((block, *self._across), stored, out)
        except Exception as error:
            raise self._failure(self.column.region(block)[0], error) from error

    def _failure(self, rows: slice, error: Exception) -> ChunkflowError:
        cause = error if isinstance(error, ChunkflowError) else repr(error)
        return (type(error) if isinstance(error, RemoteError) else SourceError)(
            f"Cannot read rows {rows.start} to {rows.stop - 1} of column "
            f"{self.column.name!r}: {cause}"
        )


def _seams(stored: object) -> int:
    """Each source that a block of a join draws on adds a record, and a chunk that it cuts."""
    return 2 * len(stored.parts) if isinstance(stored, StoredParts) else 0


def _chunks_of(array: ChunkedArray, regions: Iterable[Region]) -> list[Index]:
    return [index for region in regions for index, _, _ in overlaps(region, array.chunks)]
