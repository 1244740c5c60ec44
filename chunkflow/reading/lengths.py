"""Reading only how long the rows of a column are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkflow.memory.cache import CachePriority
from chunkflow.model.items import NBYTES, Items
from chunkflow.plans.moves import Line, Moves
from chunkflow.plans.permutation import Integers
from chunkflow.plans.rows import Rows
from chunkflow.reading.reader import Reader
from chunkflow.reading.table import Table
from chunkflow.reading.trays import Tray


class LengthTray(Tray):
    """For each row, the bytes of its longest item."""

    def put(self, blocks: Sequence[Any], moves: Moves) -> int:
        return super().put(list(map(_longest, blocks)), moves)


def _longest(block: Any) -> Integers:
    if isinstance(block, Items):
        sizes = block.spans[..., NBYTES]
    else:
        sizes = np.fromiter(map(len, block.flat), np.int64, block.size).reshape(block.shape)
    return np.asarray(sizes.reshape(len(sizes), -1).max(axis=1, initial=0))


def read_lengths(
    table: Table, name: str, priority: CachePriority | None, pieces: Sequence[Rows]
) -> Integers:
    """Work on this thread, in the memory that a pass has reserved for it."""
    alone, line = replace(table, columns={name: table.columns[name]}), Line.of(pieces)
    costs = alone.costs.fetching_ahead() if alone.costs.is_remote else alone.costs
    tray = LengthTray(np.empty(len(line), np.int64))
    tray.open(line.places)
    for task in Reader(alone, priority, costs).tasks(line, {name: tray}):
        task()
    return tray.values
