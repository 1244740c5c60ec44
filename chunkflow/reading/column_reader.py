"""Bringing the rows of one column into a tray. The kernel does all that it can in one call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise

import numpy as np

from chunkflow.base.sizes import KiB, MiB
from chunkflow.base.workers import core_count
from chunkflow.kernel.arguments import Chunk
from chunkflow.memory.cache import CachePriority
from chunkflow.model.arrays import Buffer
from chunkflow.model.items import Items
from chunkflow.model.raw_array import RawArray
from chunkflow.model.sparse import SparseArray
from chunkflow.plans.moves import Line, Moves
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import ceil_div
from chunkflow.plans.working_set import ReadCosts
from chunkflow.reading.blocks import BlockSource, Counts
from chunkflow.reading.table import Column, Table
from chunkflow.reading.trays import Tray

ReadTask = Callable[[], None]

_COPIES_OF_A_REGION = 3  # as it arrives, as values, and cut into blocks
# Python is many times slower after decoding has driven it out of the CPU's cache, so tasks are few.
_LEAST_TASK_NBYTES, _MOST_TASK_NBYTES = MiB, 32 * MiB
# A row that is read alone costs a system call, and is not cached, so it has to save most reading.
_PICK_NBYTES, _LEAST_SAVING = KiB, 4


class ColumnReader:
    """Serves one column in one pass."""

    def __init__(
        self,
        table: Table,
        column: Column,
        priority: CachePriority | None,
        reads: ReadCosts,
        decoding: AbstractContextManager[object],
        reads_all: bool,
    ) -> None:
        self.column, self._counter = column, table.counter
        self._decoding, self._cores, array = decoding, core_count(), column.array
        early_nbytes = reads.fetch_ahead if reads_all else 0
        self._source = source = BlockSource(table, column, priority, decoding, early_nbytes)
        self._decoded_nbytes = source.decoded_nbytes
        self._addressed = None if source.reads_for_the_cache else source.addressable
        copies = _COPIES_OF_A_REGION if array.is_remote and not source.chunked else 1
        self._is_local_sparse = isinstance(array, SparseArray) and not array.is_remote
        self._table_row_nbytes = table.row_nbytes
        # Beside a wide column, a narrow one leaves most of a thread's memory unused.
        spare = 0 if table.costs.is_remote else table.costs.thread - column.thread_nbytes
        each = max(1, copies * column.block_nbytes)
        self._blocks_at_once = max(1, (reads.fetch_ahead + spare // _COPIES_OF_A_REGION) // each)
        if self._addressed:  # it holds only their files
            self._blocks_at_once = self._addressed.most_blocks_held
        elif source.addressable:
            self._blocks_at_once = min(self._blocks_at_once, source.addressable.most_blocks_held)

    def tasks(self, line: Line, moves: Moves, tray: Tray) -> Iterator[ReadTask]:
        if isinstance(array := self.column.array, RawArray) and self._picks(array, line, moves):
            rows, blocks = line.as_array(), ceil_div(len(line), self.column.block_rows)
            self.count("misses", len(moves.blocks))
            self.count("decodes", len(moves.blocks))
            step = self._blocks_per_task(blocks) * self.column.block_rows
            for start in range(0, len(rows), step):
                yield partial(self._pick, array, rows, range(len(rows))[start:][:step], tray)
            return
        yield from (partial(self.copy, part, tray) for part in self.divide(moves))

    def divide(self, moves: Moves) -> Iterator[Moves]:
        """Yield the moves of each task. For remote blocks, that is one round of requests."""
        if not self.column.array.is_remote:
            return moves.split(self._blocks_per_task(len(moves.blocks)))
        # Unless it has chunks to fetch, it is read a region at a time.
        gaps = np.flatnonzero(np.diff([] if self._source.chunked else moves.blocks) > 1) + 1
        runs = (moves.part(*run) for run in pairwise([0, *gaps, len(moves.blocks)]))
        return (part for run in runs for part in run.split(self._blocks_at_once))

    def _blocks_per_task(self, blocks: int) -> int:
        """Aim at a task for each core, over all columns."""
        nbytes = blocks * self.column.block_rows * self._table_row_nbytes // self._cores
        nbytes = max(_LEAST_TASK_NBYTES, min(nbytes, _MOST_TASK_NBYTES))
        return ceil_div(blocks, ceil_div(blocks * self.column.block_nbytes, nbytes) or 1) or 1

    def count(self, what: str, count: int) -> None:
        self._counter.mine()[what] += count

    def _picks(self, array: RawArray, line: Line, moves: Moves) -> bool:
        cost = len(line) * (array.sizes.row_nbytes + _PICK_NBYTES)
        is_sparse = _LEAST_SAVING * cost < len(moves.blocks) * self.column.block_nbytes
        return is_sparse and array.has_whole_rows and not self._source.counts_on_cache(moves.blocks)

    def _pick(self, array: RawArray, rows: Integers, positions: range, tray: Tray) -> None:
        values = self.column.empty(min(len(positions), self.column.block_rows))
        for start in range(0, len(positions), len(values)):
            part = positions[start:][: len(values)]
            own = rows[part.start : part.stop]
            with self._source.naming(slice(int(own.min()), int(own.max()) + 1)):
                self.count("bytes_read", array.pick_rows(own, values[: len(own)]))
            tray.put([values], Moves.in_order(part))

    def copy_all(self, moves: Moves, tray: Tray) -> None:
        """Do the work of all the tasks, on this thread."""
        for part in self.divide(moves) if self.column.array.is_remote else [moves]:
            self.copy(part, tray)

    def copy(self, moves: Moves, tray: Tray) -> None:
        counts, source, array = self._counter.mine(), self._source, self._addressed
        # Whole blocks of sparse rows stay in the tray as they are read, so they take no more room.
        is_free = self._is_local_sparse and moves.takes_all(self.column.block_rows)
        for group in moves.split(sys.maxsize if is_free else self._blocks_at_once):
            found = source.find(group.blocks, counts, leaves_chunks=bool(array))
            unread = [n for n, held in zip(group.blocks, found, strict=True) if held is None]
            with self._decoding, source.addressed(array, unread) as chunks:
                self._place(group, found, chunks, tray, counts)

    def _place(
        self,
        moves: Moves,
        found: list[object],
        chunks: dict[int, Chunk],
        tray: Tray,
        counts: Counts,
    ) -> None:
        """A block that is not ready, or that the kernel finds unsound, is left to its array."""
        ready = [
            chunks.get(number) if held is None else self._for_the_kernel(held)
            for number, held in zip(moves.blocks, found, strict=True)
        ]
        done, count = 0, len(ready)
        while done < count:
            stop = next((n for n in range(done, count) if ready[n] is None), count)
            done += tray.put(ready[done:stop], moves.part(done, stop)) if done < stop else 0
            if done < count:
                ready[done] = None
                chunks.pop(number := moves.blocks[done], None)
                # Two decoded blocks at a time would make the allocator map and unmap them.
                own = moves.part(done, done + 1)
                done += tray.put([self._source.values(number, found[done], counts)], own)
        compressed = sum(isinstance(block, Chunk) for block in ready) if self._decoded_nbytes else 0
        counts["decodes"] += compressed or len(chunks)
        counts["bytes_read"] += sum(chunk.content_nbytes for chunk in chunks.values())

    def _for_the_kernel(self, held: object) -> object:
        if isinstance(held, Buffer):
            # The kernel would take a plain chunk of any size.
            is_odd = self._source.chunked and len(held) != self.column.block_nbytes
            if self._decoded_nbytes is None or (is_odd and not self._decoded_nbytes):
                return None
            return Chunk(held, self._decoded_nbytes)
        return held if isinstance(held, np.ndarray | Items) else None
