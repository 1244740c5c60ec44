"""Lazy parts of a dataset, each loaded when asked for."""

import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from chunkflow.base.errors import RowError, counted
from chunkflow.base.hints import deferred
from chunkflow.base.sizes import format_size
from chunkflow.base.workers import Workers, core_count
from chunkflow.dataset.lifetime import Lifetime
from chunkflow.dataset.views import View, to_dask
from chunkflow.memory.cache import CachePriority
from chunkflow.plans.partitions import PartitionPlan
from chunkflow.plans.rows import Rows, pick
from chunkflow.plans.working_set import fit_reads
from chunkflow.reading.reader import Reader, read_rows
from chunkflow.reading.table import Batch, Table

if TYPE_CHECKING:
    from dask.array import Array as DaskArray
else:
    DaskArray = deferred("dask.array:Array")


class Partition:
    """Consecutive rows of a dataset. Nothing is read until `load` or a Dask computation.

    Attributes
    ----------
    rows
        Its range of the dataset's rows.
    """

    def __init__(
        self,
        table: Table,
        rows: range,
        stored_rows: Rows,
        priority: CachePriority | None,
        lifetime: Lifetime,
    ) -> None:
        self.rows, self._lifetime = rows, lifetime
        self._table, self._stored_rows, self._priority = table, stored_rows, priority
        self._prefetched: Callable[[], Batch | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prefetched": None}

    def __len__(self) -> int:
        """Count the rows.

        Examples
        --------
        >>> parts = chunkflow.open_dataset("data.h5").partitions(rows=4)
        >>> len(parts[1])
        2
        """
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<chunkflow partition: {self.rows}, {format_size(self.nbytes)}>"

    @property
    def nbytes(self) -> int:
        """The size of what `load` returns."""
        return self._table.nbytes_of(self._stored_rows)

    def __getitem__(self, column: str) -> "DaskArray":
        """Return these rows of a column as a lazy Dask array.

        Parameters
        ----------
        column
            A column's name.

        Raises
        ------
        UnknownNameError
            There is no such column.

        Examples
        --------
        >>> parts = chunkflow.open_dataset("data.h5").partitions(rows=4)
        >>> parts[1]["id"].compute()
        array([4, 5])
        """
        with self._lifetime.in_use():
            return to_dask(View.of(self._table, column, self._stored_rows, self._lifetime.handles))

    def load(self) -> Batch:
        """Read these rows. In a loop, this starts reading the next partition.

        Returns
        -------
        dict
            An array for each column, which is yours to keep or change.

        Raises
        ------
        SourceError
            The values cannot be read, or their file has changed.
        BudgetError
            The budget is too small. The message has the smallest that works.

        Examples
        --------
        >>> parts = chunkflow.open_dataset("data.h5").partitions(rows=4)
        >>> parts[1].load()["id"]
        array([4, 5])
        """
        with self._lifetime.in_use():
            batch = self._prefetched() if self._prefetched else None
            return batch or read_rows(self._table, self._stored_rows, self._priority)


class Partitions(Sequence[Partition]):
    """What `Dataset.partitions` returns. Each loop over it gives the same order."""

    def __init__(
        self, table: Table, rows: Rows, plan: PartitionPlan, lifetime: Lifetime, *, cache: bool
    ) -> None:
        self._table, self._rows, self._plan, self._lifetime = table, rows, plan, lifetime
        self._priority = CachePriority.EACH_PASS if cache else None

    def __len__(self) -> int:
        """Count the partitions.

        Examples
        --------
        >>> len(chunkflow.open_dataset("data.h5").partitions(rows=4))
        2
        """
        return self._plan.count

    def __repr__(self) -> str:
        largest = f"{counted(self._plan.most_rows, 'row')}, {format_size(self._most_nbytes)}"
        return f"<chunkflow: {counted(len(self), 'partition')} of up to {largest}>"

    @property
    def _most_nbytes(self) -> int:
        return self._plan.most_rows * (self._table.span or 1) * self._table.reserved_row_nbytes

    @overload
    def __getitem__(self, index: int) -> Partition: ...
    @overload
    def __getitem__(self, index: slice) -> list[Partition]: ...
    def __getitem__(self, index: int | slice) -> Partition | list[Partition]:
        """Return a partition, or a list of them, without reading.

        Parameters
        ----------
        index
            A position, or a slice.

        Raises
        ------
        RowError
            There is no partition at that position.

        Examples
        --------
        >>> parts = chunkflow.open_dataset("data.h5").partitions(rows=4)
        >>> parts[-1].rows
        range(4, 6)
        """
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        if not isinstance(index, int | np.integer) or not -len(self) <= index < len(self):
            raise RowError(f"There is no partition {index!r} among {len(self)}.")
        rows = self._plan.part(index % len(self))
        return Partition(self._table, rows, pick(self._rows, rows), self._priority, self._lifetime)

    def __iter__(self) -> Iterator[Partition]:
        """Give each partition. Once one is loaded, the loop reads ahead.

        Examples
        --------
        >>> parts = chunkflow.open_dataset("data.h5").partitions(rows=4)
        >>> [part.rows for part in parts]
        [range(0, 4), range(4, 6)]
        """
        return self._lifetime.while_open(self._loop())

    def _loop(self) -> Generator[Partition, None, None]:
        with ExitStack() as resources:
            prefetcher = _Prefetcher(self, resources)
            for position in range(len(self)):
                partition = self[position]
                partition._prefetched = partial(prefetcher.load, position)
                try:
                    yield partition
                finally:
                    partition._prefetched = None


class _Prefetcher:
    """Reads ahead for one loop, from its first `load` on, so a lazy loop costs nothing."""

    def __init__(self, partitions: Partitions, resources: ExitStack) -> None:
        self._partitions, self._resources = partitions, resources
        self._owner = os.getpid(), threading.get_ident()
        self._start: Callable[[Rows], Callable[[], Batch]] | None = None
        self._reads_ahead = False
        self._ahead: dict[int, Callable[[], Batch]] = {}

    def load(self, position: int) -> Batch | None:
        """Return a partition's arrays, or None to a caller outside the loop's own thread."""
        if self._owner != (os.getpid(), threading.get_ident()):
            return None
        partitions = self._partitions
        start = self._start = self._start or self._open()
        result = self._ahead.pop(position, None) or start(partitions[position]._stored_rows)
        following = position + 1
        self._ahead = {p: read for p, read in self._ahead.items() if p == following}
        if self._reads_ahead and following < len(partitions) and not self._ahead:
            self._ahead[following] = start(partitions[following]._stored_rows)
        return result()

    def _open(self) -> Callable[[Rows], Callable[[], Batch]]:
        partitions, table = self._partitions, self._partitions._table
        part_nbytes = partitions._most_nbytes if len(partitions) > 1 else 0
        fit = partial(fit_reads, table.costs, cores=core_count(), part_nbytes=part_nbytes)
        reads = self._resources.enter_context(table.ledger.reserve(fit))
        workers = self._resources.enter_context(Workers(reads.threads))
        self._reads_ahead = reads.prefetches
        return partial(Reader(table, partitions._priority, reads.costs).start, workers=workers)
