"""What a loader will hold and read, worked out from its plan and the sizes of files."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from itertools import islice
from typing import NamedTuple

import numpy as np

from chunkflow import kernel
from chunkflow.base.errors import counted
from chunkflow.base.sizes import format_size
from chunkflow.base.text import aligned
from chunkflow.memory.ledger import ENTRY_OVERHEAD_NBYTES
from chunkflow.model.arrays import nbytes_on_disk
from chunkflow.model.patches import better_chunks
from chunkflow.model.sampled import SampledArray, pieces_with
from chunkflow.plans.moves import Line
from chunkflow.plans.patches import draws_for
from chunkflow.plans.regions import Shape, ceil_div
from chunkflow.plans.windows import PassPlan
from chunkflow.plans.working_set import WorkingSet
from chunkflow.reading.sample_reader import neighbouring
from chunkflow.reading.table import Column, Table

# A longer epoch is judged by its beginning.
_MOST_CHUNKS_PLANNED = 2**14
_MOST_BLOCKS_OF_SAMPLES_PLANNED = 2**10


@dataclass(frozen=True, repr=False)
class Forecast:
    """What `Loader.explain` returns. It prints as a table."""

    budget_bytes: int
    window_chunks: int
    window_bytes: int
    """The window, and the next one if that is read ahead."""
    queue_bytes: int
    """Batches that are ready, or being made."""
    threads: int
    reading_bytes: int
    """Chunks on their way, and indexes."""
    cache_bytes: int
    hit_rate: float | None
    """That of each epoch after the first. This and the next two are None for a cluster."""
    bytes_read: int | None
    """As stored."""
    decodes: int | None
    chunks: dict[str, Shape] | None = field(default=None, kw_only=True)
    """If the stored chunks suit a dataset's patches badly, those to give `convert`."""

    def __repr__(self) -> str:
        shares = [
            (f"windows of {counted(self.window_chunks, 'chunk')}", self.window_bytes),
            ("queued batches", self.queue_bytes),
            (f"reading on {counted(self.threads, 'thread')}", self.reading_bytes),
            ("cache", self.cache_bytes),
        ]
        lines = aligned([["", purpose, format_size(nbytes)] for purpose, nbytes in shares])
        title = f"The memory budget of {format_size(self.budget_bytes)} goes to:"
        advice = f"The chunks suit these patches badly. Convert with chunks={self.chunks}."
        outlook = [self._outlook, *[advice] * bool(self.chunks)]
        return "\n".join([title, *lines, *outlook, _about_kernel()])

    @property
    def _outlook(self) -> str:
        if self.hit_rate is None:
            return "The cluster's workers do the reading, each with a cache of its own."
        work = "reads nothing" if self.decodes else "neither reads nor decodes"
        if self.bytes_read:
            work = f"reads about {format_size(self.bytes_read)}"
        return f"Each epoch after the first has a hit rate of {self.hit_rate:.0%}, and {work}."


def _about_kernel() -> str:
    if kernel.is_compiled and kernel.takes_chunks():
        return "The kernel is compiled."
    if kernel.is_compiled:
        return (
            "The kernel is compiled, but cannot call this build of numcodecs or google-crc32c, so "
            "chunks are read more slowly. Install their wheels with pip."
        )
    if find_spec("chunkflow.kernel._compiled") and os.environ.get("CHUNKFLOW_KERNEL"):
        remedy = "unset CHUNKFLOW_KERNEL"
    else:
        remedy = "install chunkflow again on Linux or macOS, with a C compiler and Python's headers"
    return f"The kernel is in NumPy. For the faster, compiled one, {remedy}."


@dataclass(frozen=True, repr=False)
class _OfScatteredRows(Forecast):
    """For a pass in order that comes back to its chunks."""

    _times_read: float

    @property
    def _outlook(self) -> str:
        return (
            f"{super()._outlook}\nThat is {self._times_read:,.0f} times the chunks that it needs, "
            "as its rows are out of order: sort them, give shuffle=True, or raise the budget."
        )


class _Demand(NamedTuple):
    """What an epoch wants of one column."""

    lookups: float
    blocks: float
    cache_nbytes: float
    """To hold all of those blocks."""
    stored_nbytes: float
    """Of one block."""
    is_shared: bool
    is_kept_decoded: bool


def forecast(
    table: Table,
    plan: PassPlan,
    memory: WorkingSet,
    *,
    key: int,
    caches: bool,
    on_cluster: bool,
    is_scattered: bool,
) -> Forecast:
    room = max(0, table.ledger.limit - memory.nbytes)
    shares = (
        table.ledger.limit,
        memory.window_chunks,
        memory.windows * memory.window_nbytes,
        memory.queue_nbytes,
        memory.threads,
        memory.reads.total(memory.threads),
        room,
    )
    chunks = better_chunks(table.arrays.values()) or None
    if on_cluster:
        return Forecast(*shares, None, None, None, chunks=chunks)
    demands = list(_demands(table, plan, key, table.ledger.decoded_nbytes <= room * caches))
    hit_rate, nbytes, decodes = _later_epoch(demands, room * caches)
    times = nbytes / max(1, sum(demand.blocks * demand.stored_nbytes for demand in demands))
    if is_scattered and round(times) > 1:
        return _OfScatteredRows(*shares, hit_rate, nbytes, decodes, times, chunks=chunks)
    return Forecast(*shares, hit_rate, nbytes, decodes, chunks=chunks)


def _later_epoch(demands: list[_Demand], room: int) -> tuple[float, int, int]:
    """Fill the cache as a pass does: with the blocks that windows share, and then with the rest."""
    hits = nbytes = decodes = 0.0
    for is_shared in (True, False):
        tier = [demand for demand in demands if demand.is_shared == is_shared]
        wanted = sum(demand.cache_nbytes for demand in tier)
        kept, room = min(1, room / max(1, wanted)), max(0, int(room - wanted))
        for demand in tier:
            hits += demand.lookups * kept
            nbytes += demand.lookups * (1 - kept) * demand.stored_nbytes
            decodes += demand.lookups * (1 - kept * demand.is_kept_decoded)
    return hits / max(1, sum(demand.lookups for demand in demands)), round(nbytes), round(decodes)


def _lookups(table: Table, line: Line, key: int) -> Iterator[tuple[Column, list[int]]]:
    """Yield the blocks that a window asks each cached column for."""
    moves = cache(line.moves)
    for column in table.columns.values():
        if not column.sources:
            yield column, moves(column.block_rows).blocks
            continue
        for positions in neighbouring(table, column.block_rows, samples := line.as_array()):
            for piece, places, rows in pieces_with(column.array, numbers := samples[positions]):
                if isinstance(piece, SampledArray) and piece.nbytes:
                    rows = piece.rows_for(rows, draws_for(numbers[places], key))
                    piece = piece.inner
                if source := column.sources.get(piece):
                    yield source, np.unique(rows // source.block_rows).tolist()


def _demands(table: Table, plan: PassPlan, key: int, all_fits: bool) -> Iterator[_Demand]:
    lookups, blocks, rows = Counter[Column](), defaultdict[Column, set[int]](set), 0
    most = _MOST_BLOCKS_OF_SAMPLES_PLANNED if table.has_samples else _MOST_CHUNKS_PLANNED
    for window, _ in islice(plan.windows(), ceil_div(most, plan.lane.window_chunks)):
        rows += len(window)
        for column, found in _lookups(table, Line.of(window.as_read(table.samples).pieces), key):
            lookups[column] += len(found)
            blocks[column].update(found)
    scale = max(1, plan.given.row_count / max(1, rows))
    for column in table.cached_columns:
        block_count = max(1, ceil_div(column.array.shape[0], column.block_rows))
        stored = nbytes_on_disk(column.array) / block_count
        is_decoded = table.keeps_decoded(column, all_fits=all_fits)
        held = column.array.nbytes / block_count if is_decoded else stored
        held += ENTRY_OVERHEAD_NBYTES * (1 if is_decoded else column.chunks_per_block)
        needed = min(block_count, len(blocks[column]) * scale)
        yield _Demand(
            lookups[column] * scale,
            needed,
            held * needed,
            stored,
            column.is_shared,
            is_decoded,
        )
