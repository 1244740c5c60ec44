"""Where the rows of a column go as its blocks are decoded."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkflow import kernel
from chunkflow.kernel.arguments import Memory, Target
from chunkflow.memory.recycling import Recycler
from chunkflow.model.arrays import Buffer
from chunkflow.model.forms import Values
from chunkflow.model.items import HEAP, NBYTES, START, Items, as_bytes_objects
from chunkflow.plans.moves import Moves
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Shape, ceil_div
from chunkflow.plans.windows import BatchCuts


class Tray:
    """One array. It takes a line of rows between `open` and `close`, and may then take another."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self._target = Target.of(values)
        self._places: Integers | None = None

    def open(self, places: Integers | None, cuts: BatchCuts | None = None) -> None:
        """`places` has the place of each row of the line. None keeps them in order."""
        self._places = places

    def put(self, blocks: Sequence[Any], moves: Moves) -> int:
        """Take rows from blocks, on any thread. Count those before a chunk that is not sound."""
        return kernel.scatter(self._target, tuple(blocks), moves.runs, moves.rows, self._places)

    def close(self) -> None:
        self._places = None


class Batches:
    """One column of a pass's batches, each in memory of its own, until it is handed over."""

    def __init__(self, recycler: Recycler) -> None:
        self.rows, self._recycler = recycler.shape[0], recycler
        self._by_step: dict[int, Values] = {}
        self._lock = threading.Lock()

    def at(self, positions: range) -> tuple[Values, ...]:
        """Return those with some positions of the pass. Two windows may share one."""
        steps = range(positions.start // self.rows, ceil_div(positions.stop, self.rows))
        with self._lock:
            for step in steps:
                if step not in self._by_step:
                    self._by_step[step] = self._recycler.empty(self.rows)
            return tuple(map(self._by_step.__getitem__, steps))

    def hand_over(self, position: int, rows: int) -> Values:
        step, offset = divmod(position, self.rows)
        if rows == self.rows:
            return self._by_step.pop(step)
        if not offset:
            return self._by_step[step][:rows]
        # A pass may end with two short batches.
        first, *rest = self.at(range(position, position + rows))
        head = first[offset:][:rows]
        return np.concatenate([head, *(values[: rows - len(head)] for values in rest)])


class BatchTray(Tray):
    """The batches themselves, so that no row is copied twice."""

    def __init__(self, batches: Batches, no_rows: Values) -> None:
        super().__init__(no_rows)
        self._batches = batches
        self.lead = 0
        """Of a row's position in the pass over its place in the window."""

    def open(self, places: Integers | None, cuts: BatchCuts | None = None) -> None:
        assert cuts is not None
        super().open(places)
        offset, self.lead = cuts.done % self._batches.rows, cuts.done - cuts.used.start
        pieces = self._batches.at(range(cuts.done, cuts.done + len(cuts.used)))
        self._target = Target(pieces, offset - cuts.used.start, offset + len(cuts.used))

    def close(self) -> None:
        super().close()
        self._target = Target.of(self.values)


class PatchTray(Tray):
    """Patches, which take what they share with each tile."""

    def __init__(self, patches: Values, tile: Shape) -> None:
        super().__init__(patches)
        self._tile = tile

    def put(self, blocks: Sequence[Any], moves: Moves) -> int:
        if self.values.dtype.hasobject:
            blocks = [
                as_bytes_objects([b.heap], b.spans) if isinstance(b, Items) else b for b in blocks
            ]
        return kernel.paste(self.values, self._tile, tuple(blocks), moves.runs)


class SpanTray(Tray):
    """The spans of ragged rows. Their bytes stay in a heap for each block."""

    def __init__(self, spans: Integers) -> None:
        super().__init__(spans)
        self.heaps: list[Memory] = []
        self._lock = threading.Lock()

    def open(self, places: Integers | None, cuts: BatchCuts | None = None) -> None:
        super().open(places)
        self.heaps = []

    def put(self, blocks: Sequence[Items], moves: Moves) -> int:
        parts = list(moves.split(1))
        wanted = list(map(_wanted_of, blocks, parts))
        # Blocks may share a heap, and there is no room for rows that are not wanted.
        wasteful = {id(b.heap) for b, own in zip(blocks, wanted, strict=True) if own is not None}
        for block, own, rows in zip(blocks, parts, wanted, strict=True):
            heap, spans = block.heap, block.spans.copy()
            if id(heap) in wasteful:
                heap = _compacted(heap, spans, slice(None) if rows is None else rows)
            with self._lock:
                spans[..., HEAP] = len(self.heaps)
                self.heaps.append(heap)
            super().put([spans], own)
        return len(blocks)


def _wanted_of(block: Items, moves: Moves) -> Values | None:
    """Say of each row whether it is moved, unless all are."""
    is_wanted = np.zeros(len(block.spans), bool)
    for _, origin, start, stop in moves.runs.tolist():
        if moves.rows is None:
            is_wanted[start - origin : stop - origin] = True
        else:
            is_wanted[moves.rows[start:stop] - origin] = True
    return None if is_wanted.all() else is_wanted


def _compacted(heap: Buffer, spans: Integers, rows: Values | slice) -> Buffer:
    """Return a heap of some rows alone, and make their spans point into it."""
    compact, sizes = kernel.join_items((heap,), spans[rows]), spans[rows, ..., NBYTES]
    spans[rows, ..., START] = np.cumsum(sizes).reshape(sizes.shape) - sizes
    return compact.data
