"""Finding the blocks of one column, in the cache or in storage, and decoding them."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from chunkflow import kernel
from chunkflow.base.errors import ChunkflowError, RemoteError, SourceError
from chunkflow.base.sizes import KiB
from chunkflow.kernel.arguments import Chunk, Target
from chunkflow.memory.cache import CachePriority
from chunkflow.memory.ledger import ENTRY_OVERHEAD_NBYTES, Entry
from chunkflow.memory.recycling import Heaps
from chunkflow.model.arrays import AddressedArray, Buffer
from chunkflow.model.chunked import (
    ChunkedArray,
    Fetchable,
    Stored,
    StoredRegion,
    has_compressed_chunks,
)
from chunkflow.model.forms import Sparse, Values
from chunkflow.model.items import Items, has_spans
from chunkflow.model.raw_array import RawArray
from chunkflow.model.sparse import SparseArray, sparse_items
from chunkflow.model.stacked import StoredParts
from chunkflow.model.tiles import Tiles
from chunkflow.plans.moves import Moves
from chunkflow.plans.regions import Index, Region, ceil_div, overlaps
from chunkflow.reading.table import Column, Table

Counts = Counter[str]
Decoded = Values | Items

_MOST_HEAPS = 1024
_SMALL_NBYTES = 128 * KiB  # below this, a request costs more than its bytes


class BlockSource:
    """Serves one column in one pass, from the cache where it can and else from storage.

    Remote blocks may come with up to `early_nbytes` of their neighbours.
    """

    def __init__(
        self,
        table: Table,
        column: Column,
        priority: CachePriority | None,
        decoding: AbstractContextManager[object],
        early_nbytes: int,
    ) -> None:
        self._decoding, self.column, self._ledger = decoding, column, table.ledger
        self.is_shared = column.is_shared
        takes_turns = priority is CachePriority.EACH_PASS and self.is_shared
        self._priority = CachePriority.MANY_TIMES_A_PASS if takes_turns else priority
        # Two windows may need one shared block, and the second should find it cached.
        self._turn = threading.Lock() if takes_turns else nullcontext()
        array = column.array
        self.chunked = array if isinstance(array, ChunkedArray) else None
        all_fits = table.ledger.has_room_for_decoded
        self._keeps_decoded = table.keeps_decoded(column, all_fits=all_fits)
        self._is_remote = array.is_remote
        self._early_nbytes = early_nbytes if self._is_remote and priority else 0
        # Joined sources have no grid of chunks, so they are fetched only to be kept that way.
        self._fetched: Fetchable | None = None
        if self._is_remote or has_spans(array.form):
            self._fetched = self.chunked
        if has_compressed_chunks(array) and (self.chunked or not self._keeps_decoded):
            self._fetched = array
        # Nearly all blocks of a store are one chunk each, and need no work with regions.
        is_one_chunk = self.chunked and array.chunks == (column.block_rows, *array.shape[1:])
        self._plain_blocks = array.shape[0] // column.block_rows if is_one_chunk else 0
        self.decoded_nbytes: int | None = None
        """What a `Chunk` says of those that `find` gives, if the kernel can decode them."""
        if self.chunked and self._plain_blocks:
            self.decoded_nbytes = self.chunked.decoded_nbytes
        elif isinstance(array, RawArray) and array.is_addressed:
            self.decoded_nbytes, self._plain_blocks = 0, ceil_div(array.shape[0], column.block_rows)
        if not kernel.takes_chunks():
            self.decoded_nbytes = None
        is_addressed = self.decoded_nbytes is not None
        self.addressable = array if isinstance(array, AddressedArray) and is_addressed else None
        self._heaps = Heaps(_MOST_HEAPS)
        self._across = (0,) * (len(array.shape) - 1)

    @property
    def reads_for_the_cache(self) -> bool:
        """Whether `find` has to read what is missing, as the cache takes it in another form."""
        is_decoded = self._keeps_decoded and has_compressed_chunks(self.column.array)
        return self._priority is not None and (is_decoded or self.is_shared)

    def counts_on_cache(self, blocks: list[int]) -> bool:
        """Whether the cache has all these blocks, or else is sure to need them."""
        return bool(self._priority) or all(held is not None for held in self._held(blocks))

    def _held(self, blocks: list[int]) -> list[object]:
        return self._ledger.get(self.column.cache_owner, blocks, CachePriority.RECENT)

    def find(self, blocks: list[int], counts: Counts, *, leaves_chunks: bool) -> list[object]:
        """Return blocks in the form that the cache keeps, or None for those still to be read.

        With `leaves_chunks`, that includes each that is missing and can be `addressed`.
        """
        with self._turn:
            held = self._ledger.get(
                self.column.cache_owner, blocks, self._priority or CachePriority.RECENT
            )
            missing = [block for block, values in zip(blocks, held, strict=True) if values is None]
            counts["hits"] += len(blocks) - len(missing)
            counts["misses"] += len(missing)
            if leaves_chunks:
                missing = [block for block in missing if block >= self._plain_blocks]
            fresh = self._decode_for_the_cache(missing, counts) if missing else {}
            if missing := [block for block in missing if block not in fresh]:
                fresh |= self._read(missing, counts)
        return list(map(fresh.get, blocks, held))

    @contextmanager
    def addressed(
        self, array: AddressedArray | None, blocks: list[int]
    ) -> Iterator[dict[int, Chunk]]:
        """Yield chunks for the kernel to read. The cache keeps some, if they are not taken out."""
        column, plain = self.column, [block for block in blocks if block < self._plain_blocks]
        if not array or not plain:
            yield {}
            return
        with ExitStack() as claim:
            with array.chunks_at(plain, column.block_rows) as chunks:
                sizes, entries = [chunk.nbytes for chunk in chunks.values()], list[Entry]()
                memory: list[memoryview] = []
                if self._priority is not None:
                    filling = self._ledger.filling(
                        column.cache_owner, sizes, self._priority, entries
                    )
                    memory = claim.enter_context(filling)
                kept = dict(zip(chunks, memory, strict=False))
                chunks.update({n: Chunk(own, *chunks[n][1:]) for n, own in kept.items()})
                yield chunks
            entries += [
                (n, own[: chunks[n].content_nbytes], len(own) + ENTRY_OVERHEAD_NBYTES)
                for n, own in kept.items()
                if n in chunks
            ]

    def _decode_for_the_cache(self, missing: list[int], counts: Counts) -> dict[int, object]:
        """Have the kernel decode what it can in one call, if the cache takes values."""
        column, array, rows = self.column, self.addressable, self.column.block_rows
        whole = [n for n in missing if n < self._plain_blocks and column.rows_in(n) == rows]
        if not (array and whole and self._keeps_decoded and self._is_wanted(column.block_nbytes)):
            return {}
        with array.chunks_at(whole, rows) as chunks:
            values = tuple(column.empty(rows) for _ in chunks)
            runs = Moves.of_whole_blocks(list(range(len(values))), rows, len(values) * rows).runs
            target, stored = Target(values, 0, len(values) * rows), tuple(chunks.values())
            done = kernel.scatter(target, stored, runs, None, None) if chunks else 0
        counts["decodes"] += done
        counts["bytes_read"] += sum(chunk.content_nbytes for chunk in stored[:done])
        fresh: dict[int, Any] = dict(zip(chunks, values[:done], strict=False))
        self._keep(list(map(self._entry, fresh, fresh.values())))
        return fresh

    def _keep(self, entries: list[Entry]) -> None:
        if self._priority is not None:
            self._ledger.put(self.column.cache_owner, entries, self._priority)

    def _read(self, missing: list[int], counts: Counts) -> dict[int, object]:
        entries: list[Entry] = []
        if self.chunked and self._early_nbytes:
            missing += self._neighbours(self.chunked, missing)
        if self._fetched:
            entries = self._fetch(self._fetched, missing, counts)
        elif self._is_remote:
            entries = self._read_together(missing, counts)
        fresh = {block: stored for block, stored, _ in entries}
        if self._keeps_decoded and (self.chunked or not self._is_remote):
            with self._decoding:
                wanted = missing if self._is_wanted(self.column.block_nbytes) else []
                entries = [
                    self._entry(block, self.decode(block, fresh.pop(block, None), counts))
                    for block in wanted
                ]
        self._keep(entries)
        if not entries and isinstance(array := self.column.array, SparseArray):
            return self._read_into_one_heap(array, missing, counts)
        return fresh | {block: values for block, values, _ in entries}

    def _read_into_one_heap(
        self, array: SparseArray, blocks: list[int], counts: Counts
    ) -> dict[int, object]:
        """Reading a block of sparse rows by itself would be mostly Python."""
        rows = [range(own.start, own.stop) for (own,) in map(self.column.region, blocks)]
        try:
            with self._decoding:
                items, nbytes = array.items(rows, self._heaps)
        except Exception:  # `values` finds the rows at fault
            return {}
        counts.update(bytes_read=nbytes, decodes=len(blocks))
        step = self.column.block_rows
        return {
            n: Items(items.heap, items.spans[at * step :][:step]) for at, n in enumerate(blocks)
        }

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
                held = self._held(following)
                latest = [
                    n
                    for n, block in zip(following, held, strict=True)
                    if block is None and n not in blocks
                ]
        return found

    def _is_wanted(self, nbytes: int) -> bool:
        return self._priority is not None and self._ledger.would_admit(nbytes, self._priority)

    def _fetch(self, array: Fetchable, blocks: list[int], counts: Counts) -> list[Entry]:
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

    def _stored_forms(self, array: Fetchable, blocks: list[int]) -> Sequence[Buffer | Stored]:
        region = self.column.region
        if not isinstance(array, ChunkedArray) or max(blocks) >= self._plain_blocks:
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
        with self.naming(region[0]):
            counts["bytes_read"] += column.array.read(region, values)
        counts["decodes"] += len(blocks)
        parts = (
            values[(block - first) * column.block_rows :][: column.block_rows] for block in blocks
        )
        pairs = zip(blocks, parts, strict=True)
        return [self._entry(block, self._as_block(part.copy())) for block, part in pairs]

    def _entry(self, block: int, values: Decoded) -> Entry:
        form = self.column.array.form
        nbytes = values.nbytes if isinstance(values, Items) else form.true_nbytes(values)
        return block, values, nbytes + ENTRY_OVERHEAD_NBYTES

    def _as_block(self, values: Values) -> Decoded:
        form = self.column.array.form
        return Items.of(values, form) if has_spans(form) else values

    def values(self, block: int, stored: object, counts: Counts) -> Decoded:
        """Decode a block that the kernel could not take. One that is read only now is cached."""
        values = self.decode(block, stored, counts)
        if stored is None and self._keeps_decoded:
            self._keep([self._entry(block, values)])
        return values

    def decode(self, block: int, stored: Any, counts: Counts) -> Decoded:
        """Decode what `find` gave, with the array's own checks and messages."""
        counts["decodes"] += 1
        column, chunked, index = self.column, self.chunked, (block, *self._across)
        try:
            if chunked and isinstance(stored, Buffer) and has_spans(form := chunked.form):
                return chunked.decode_items(index, stored, form)
            if stored is None and isinstance(column.array.form, Sparse):
                items, nbytes = sparse_items(column.array, column.region(block)[0])
                counts["bytes_read"] += nbytes
                return items
            out = column.empty(column.rows_in(block))
            if isinstance(stored, Stored):
                stored.decode(out)
            elif stored is None or not chunked:
                counts["bytes_read"] += column.array.read(column.region(block), out)
            else:
                chunked.decode_chunk(index, stored, out)
            return self._as_block(out)
        except Exception as error:
            raise self._failure(column.region(block)[0], error) from error

    @contextmanager
    def naming(self, rows: slice) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._failure(rows, error) from error

    def _failure(self, rows: slice, error: Exception) -> ChunkflowError:
        cause = error if isinstance(error, ChunkflowError) else repr(error)
        part = f"rows {rows.start} to {rows.stop - 1}"
        if isinstance(array := self.column.array, Tiles):
            part = f"the box at {tuple(axis.start for axis in array.box_of(rows.start))}"
        return (type(error) if isinstance(error, RemoteError) else SourceError)(
            f"Cannot read {part} of column {self.column.name!r}: {cause}"
        )


def _seams(stored: object) -> int:
    """Each source that a block of a join draws on adds a record, and a chunk that it cuts."""
    return 2 * len(stored.parts) if isinstance(stored, StoredParts) else 0


def _chunks_of(array: ChunkedArray, regions: Iterable[Region]) -> list[Index]:
    return [index for region in regions for index, _, _ in overlaps(region, array.chunks)]
