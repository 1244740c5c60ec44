"""A set of columns that share their rows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from chunkflow.base.arguments import whole_number
from chunkflow.base.errors import UsageError, counted
from chunkflow.base.sizes import MiB, parse_size
from chunkflow.batches.batching import BatchOptions
from chunkflow.batches.casts import resolve_casts
from chunkflow.batches.ranks import given_rank
from chunkflow.batches.schedule import Schedule
from chunkflow.batches.source import BatchSource
from chunkflow.cluster.connection import ClientChoice, connection_of
from chunkflow.dataset import views, xarray_views
from chunkflow.dataset.loader import Loader
from chunkflow.dataset.mapping import map_partitions
from chunkflow.dataset.origins import SourceRows
from chunkflow.dataset.partitions import Partitions
from chunkflow.dataset.row_values import RowValues, episodes_of, labels_of, weights_of
from chunkflow.dataset.summary import Summary
from chunkflow.memory.cache import CachePriority
from chunkflow.model.arrays import Array
from chunkflow.plans.partitions import PartitionPlan
from chunkflow.plans.regions import ceil_div, round_up
from chunkflow.plans.rows import Rows, pick, positions_of
from chunkflow.plans.sequences import sequence_starts
from chunkflow.plans.splits import split_by_chunk, split_by_group, split_by_row
from chunkflow.plans.working_set import default_partition_nbytes
from chunkflow.reading.reader import read_rows
from chunkflow.reading.stats import Stats
from chunkflow.reading.table import Batch, Table

if TYPE_CHECKING:
    import dask.array
    import xarray

    from chunkflow.frameworks.pytorch import TorchRows

R = TypeVar("R")

# Enough to share among many workers, and small enough for any.
_MAPPED_PARTS, _MAPPED_NBYTES = 32, 32 * MiB


class Dataset:
    """Arrays that share their first axis, as `open_dataset` returns them.

    Subsets and splits share its budget, cache and `stats`. It pickles without its data.

    Attributes
    ----------
    attrs
        The attributes of the group that was opened.
    sources
        The files or stores in the order used, each with its `name`, `rows` and `attrs`.
    """

    def __init__(
        self,
        table: Table,
        rows: Rows,
        attrs: dict[str, Any],
        labels: xarray_views.ViewMetadata,
        sources: list[SourceRows],
        is_shuffled: bool,
        episodes: Sequence[Array],
    ) -> None:
        self._table, self._rows, self.attrs, self._labels = table, rows, attrs, labels
        self.sources, self._is_shuffled, self._episodes = sources, is_shuffled, episodes

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def columns(self) -> list[str]:
        return list(self._table.columns)

    @property
    def nbytes(self) -> int:
        """The size of all rows in memory."""
        return self._table.nbytes_of(self._rows)

    @property
    def stats(self) -> Stats:
        return self._table.counter.stats(self._table.ledger.peak)

    def __repr__(self) -> str:
        return Summary.of(self._table, self._rows).as_text()

    def _repr_html_(self) -> str:
        return Summary.of(self._table, self._rows).as_html(self.attrs)

    def __contains__(self, column: object) -> bool:
        return column in self._table.columns

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("A dataset is not iterable. Use .batches(), .partitions() or .columns.")

    def __getitem__(self, column: str) -> "dask.array.Array":
        """Return a column as a lazy Dask array."""
        if not isinstance(column, str):
            raise UsageError(
                f"A dataset is indexed by a column's name, not by {column!r}. For rows, use "
                ".take(), .subset() or .to_torch(); for several columns, open_dataset(columns=...)."
            )
        return views.column_array(self._table, column, self._rows)

    def to_xarray(self) -> "xarray.Dataset":
        """Return the columns and their coordinates, Dask-backed, with values as they are stored."""
        return xarray_views.to_xarray(self._table, self._rows, self.attrs, self._labels)

    def take(self, rows: ArrayLike | slice, *, cache: bool = True) -> Batch:
        """Read rows, given as for `subset`, into a dict of arrays. No chunk is decoded twice."""
        return read_rows(self._table, self._select(rows), CachePriority.RECENT if cache else None)

    def subset(self, rows: ArrayLike | slice) -> "Dataset":
        """Return some rows as a dataset. Give a slice, a mask, or numbers in any order."""
        return self._with_rows(self._select(rows))

    def split(
        self,
        fractions: Sequence[float],
        by: Literal["row", "chunk"] = "row",
        seed: int = 0,
        *,
        group: RowValues | None = None,
    ) -> list["Dataset"]:
        """Divide the rows at random into datasets, each in this one's order.

        `by="chunk"` keeps chunks whole, so that each part reads only its own share of the data.
        `group`, a column or an array of a value for each row, keeps rows of equal value together.
        """
        shares = list(fractions) if isinstance(fractions, Sequence | np.ndarray) else []
        are_numbers = all(isinstance(share, Real) and share >= 0 for share in shares)
        if not are_numbers or not math.isclose(sum(shares), 1, abs_tol=1e-6):
            raise UsageError(
                f"split takes fractions that add up to 1, like [0.8, 0.2], not {fractions!r}."
            )
        seed = whole_number("seed", seed, 0)
        if by not in ("row", "chunk"):
            raise UsageError(f"by must be 'row' or 'chunk', not {by!r}.")
        if group is not None:
            if by == "chunk":
                raise UsageError("A split keeps either groups or chunks whole. Leave out by=.")
            groups = labels_of(self._table, self._rows, group, "group")
            parts = split_by_group(self._rows, groups, shares, seed)
            too_few = "There are too few groups to give each part one. Ask for fewer parts."
        elif by == "chunk":
            parts = split_by_chunk(self._rows, self._table.chunk_rows, shares, seed)
            too_few = "There are too few chunks to give each part one. Use by='row'."
        else:
            return list(map(self._with_rows, split_by_row(self._rows, shares, seed)))
        if any(share and not len(part) for share, part in zip(shares, parts, strict=True)):
            raise UsageError(too_few)
        return list(map(self._with_rows, parts))

    def sequences(self, length: int, step: int = 1, *, group: RowValues | None = None) -> "Dataset":
        """Return a dataset of runs of `length` rows, which begin every `step` rows.

        Each column gains a second axis. No run spans a gap in a subset, the end of a gathered
        episode, or a change in `group`: a column, or an array of a value for each row.
        """
        length, step = whole_number("length", length, 1), whole_number("step", step, 1)
        if self._table.span:
            raise UsageError("These are sequences already. Make them from the dataset of rows.")
        if self._is_shuffled:
            raise UsageError(
                f"The rows of {self._table.location} were shuffled as it was converted, so they "
                "form no sequences. Convert the source without shuffle."
            )
        groups = [episodes_of(column, self._rows) for column in self._episodes]
        if group is not None:
            groups.append(labels_of(self._table, self._rows, group, "group"))
        starts = sequence_starts(self._rows, length, step, groups)
        if not len(starts):
            raise UsageError(
                f"No {length:,} of the dataset's {counted(len(self), 'row')} follow each other "
                "without a gap or a change of group. Choose a smaller length."
            )
        return self._with_rows(starts, replace(self._table, span=length))

    def partitions(
        self,
        count: int | None = None,
        *,
        rows: int | None = None,
        nbytes: int | str | None = None,
        shuffle: bool = False,
        seed: int = 0,
        cache: bool = True,
    ) -> Partitions:
        """Cut the dataset into lazy parts that together hold every row once.

        Parameters
        ----------
        count, rows, nbytes
            The number of parts, their length or their largest size: one of these at most. By
            default a loop that loads every part stays inside the budget.
        shuffle, seed
            Give the parts in a random order. The rows in each stay in theirs.
        cache
            False adds nothing to the cache, for a pass that will not be repeated.
        """
        table = self._table
        if sum(choice is not None for choice in (count, rows, nbytes)) > 1:
            raise UsageError("Give only one of count, rows and nbytes.")
        table.require(table.costs.total(1), f"reading {table.location}")
        order = whole_number("seed", seed, 0) if shuffle else None
        if count is not None:
            plan = PartitionPlan(
                len(self), min(whole_number("count", count, 1), len(self)), None, order
            )
        else:
            length = self._partition_rows(nbytes) if rows is None else whole_number("rows", rows, 1)
            plan = PartitionPlan.of_rows(len(self), length, order)
        return Partitions(table, self._rows, plan, cache=cache)

    def map_partitions(
        self,
        function: Callable[[Batch], R],
        client: ClientChoice = None,
        *,
        count: int | None = None,
        rows: int | None = None,
        nbytes: int | str | None = None,
        cache: bool = True,
        progress: bool | None = None,
    ) -> Iterator[R]:
        """Yield a function's result for each partition, in order, working a few ahead.

        Parameters
        ----------
        function
            Gets what a partition's `load` returns.
        client
            A Dask client, or a scheduler's address. Without one, threads do the work.
        count, rows, nbytes, cache
            As for `partitions`. By default there are enough parts to keep many workers busy.
        progress
            Show a progress bar; by default, only on a terminal.
        """
        if not callable(function):
            raise UsageError(f"map_partitions takes a function of a partition, not {function!r}.")
        if count is None and rows is None and nbytes is None:
            few = round_up(max(1, ceil_div(len(self), _MAPPED_PARTS)), self._table.chunk_rows)
            rows = min(few, self._partition_rows(None), self._partition_rows(_MAPPED_NBYTES))
        parts = self.partitions(count, rows=rows, nbytes=nbytes, cache=cache)
        return map_partitions(function, parts, connection_of(client), progress)

    def _partition_rows(self, nbytes: int | str | None) -> int:
        table = self._table
        if nbytes is None:
            most = max(
                table.chunk_rows * table.reserved_row_nbytes,
                default_partition_nbytes(table.costs, table.ledger.limit),
            )
        else:
            most = parse_size(nbytes, "nbytes")
        rows = max(1, most // max(1, table.reserved_row_nbytes * (table.span or 1)))
        return rows - rows % table.chunk_rows or rows

    def batches(
        self,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        *,
        shuffle_window: int | None = None,
        drop_last: bool = False,
        dtypes: DTypeLike | Mapping[str, DTypeLike] | None = None,
        transform: Callable[[Batch], Any] | None = None,
        row_index: str | None = None,
        cache: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        weights: RowValues | None = None,
        balance: RowValues | None = None,
        client: ClientChoice = None,
        progress: bool | None = False,
    ) -> Loader:
        """Return a loader of dicts of NumPy arrays, which are the caller's to keep or change.

        Parameters
        ----------
        batch_size
            The rows in every batch but the last.
        shuffle, seed
            Give each epoch an order of its own.
        shuffle_window
            How many chunks are mixed at a time: by default up to 256, as half the budget allows.
        drop_last
            Leave out a last batch that is short.
        dtypes
            A type for each column named, or one for all columns of numbers. A value that would
            overflow or lose a fraction is an error.
        transform
            Called with each batch, after `dtypes`, on several threads. The loader gives whatever
            it returns.
        row_index
            A key under which to add the number of each row in the file or store.
        cache
            False adds nothing to the cache, for a pass that will not be repeated.
        rank, world_size
            Give only this rank's share of the rows. By default they come from `torch.distributed`
            or torchrun's variables, as each pass starts. 0 and 1 give all rows.
        weights, balance
            Draw an epoch's rows in proportion to these weights, and so that each of these labels
            comes equally often. Each is a column, or an array of a value for each row.
        client
            A Dask client, or a scheduler's address, whose workers make the very same batches.
        progress
            Show a bar for each epoch, on the first rank. None shows one only on a terminal.
        """
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of a batch, not {transform!r}.")
        if row_index is not None and (
            not isinstance(row_index, str) or not row_index or row_index in self
        ):
            raise UsageError(f"row_index must be a name that no column has, not {row_index!r}.")
        needing = {"shuffle_window": shuffle_window, "weights": weights, "balance": balance}
        for name, value in needing.items():
            if value is not None and not shuffle:
                raise UsageError(f"{name} has no effect on rows in order. Add shuffle=True.")
        if shuffle_window is not None:
            shuffle_window = whole_number("shuffle_window", shuffle_window, 1)
        schedule = Schedule(
            self._table,
            self._rows,
            whole_number("batch_size", batch_size, 1),
            BatchOptions(resolve_casts(dtypes, self._table), transform, row_index, cache),
            shuffles=bool(shuffle),
            shuffle_window=shuffle_window,
            drop_last=bool(drop_last),
            weights=weights_of(self._table, self._rows, weights, balance),
            connection=connection_of(client),
        )
        order = whole_number("seed", seed, 0) if shuffle else None
        return Loader(BatchSource(schedule, order, given_rank(rank, world_size), progress))

    def to_torch(self, *, dtypes: DTypeLike | Mapping[str, DTypeLike] | None = None) -> "TorchRows":
        """Return a map-style PyTorch dataset, for a `DataLoader` with a sampler of your own.

        A batch is read at once, but from as many chunks as it has rows. `batches` is far faster.
        """
        from chunkflow.frameworks.pytorch import TorchRows

        return TorchRows(self._table, self._rows, resolve_casts(dtypes, self._table))

    def _with_rows(self, rows: Rows, table: Table | None = None) -> "Dataset":
        table = table or self._table
        return Dataset(
            table, rows, self.attrs, self._labels, self.sources, self._is_shuffled, self._episodes
        )

    def _select(self, rows: ArrayLike | slice) -> Rows:
        return pick(self._rows, positions_of(rows, len(self)))
