"""A set of columns that share their rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from chunkflow.base.arguments import whole_number
from chunkflow.base.errors import UsageError
from chunkflow.base.hints import deferred
from chunkflow.batches.casts import resolve_casts
from chunkflow.batches.fixed_epochs import FixedEpochs
from chunkflow.batches.options import Augment, BatchOptions
from chunkflow.batches.ranks import given_rank
from chunkflow.batches.schedule import Schedule
from chunkflow.cluster.connection import ClientChoice, connection_of
from chunkflow.dataset import dataframe_view, dividing, xarray_views
from chunkflow.dataset.assigning import with_columns
from chunkflow.dataset.lifetime import Lifetime
from chunkflow.dataset.loader import ClosableBatchSource, Loader
from chunkflow.dataset.mapping import map_partitions
from chunkflow.dataset.neighbouring import checked_offsets, with_neighbours
from chunkflow.dataset.origins import Origin, SourceRows
from chunkflow.dataset.partitions import Partitions
from chunkflow.dataset.patching import Extents, Volume, patches_of
from chunkflow.dataset.row_values import RowValues, weights_of
from chunkflow.dataset.summary import Summary
from chunkflow.dataset.views import View, to_dask
from chunkflow.io.locations import AccessOptions, Location, StorageOptions
from chunkflow.memory.cache import CachePriority
from chunkflow.memory.ledger import Ledger
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Codes, Values
from chunkflow.model.tree import Source
from chunkflow.plans.rows import Rows, pick, positions_of
from chunkflow.plans.weighting import Mixture
from chunkflow.reading.reader import read_rows
from chunkflow.reading.stats import Stats
from chunkflow.reading.table import Batch, Table
from chunkflow.reading.travelling import count_travels

if TYPE_CHECKING:
    from dask.array import Array as DaskArray
    from dask.dataframe import DataFrame as DaskFrame
    from xarray import Dataset as XarrayDataset

    from chunkflow.conversion.report import ConversionReport
    from chunkflow.frameworks.pytorch import TorchRows
else:
    ConversionReport = deferred("chunkflow.conversion.report:ConversionReport")
    DaskArray, XarrayDataset = deferred("dask.array:Array"), deferred("xarray:Dataset")
    DaskFrame = deferred("dask.dataframe:DataFrame")
    TorchRows = deferred("chunkflow.frameworks.pytorch:TorchRows")

R = TypeVar("R")


class Dataset:
    """Arrays that share their first axis, as `open_dataset` returns them. Do not construct one.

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
        lifetime: Lifetime,
        origins: Sequence[Origin],
        mixture: Mixture | None = None,
    ) -> None:
        self._lifetime, self._origins, self._mixture = lifetime, origins, mixture
        self._table, self._rows, self.attrs, self._labels = table, rows, attrs, labels
        self.sources, self._is_shuffled, self._episodes = sources, is_shuffled, episodes

    def close(self) -> None:
        """Free the source's files, and the dataset's share of the cache and the budget.

        This closes all the subsets, splits, partitions and loaders that share the source, and ends
        their loops. Reading from one is then a `UsageError`. Closing again does no harm.

        Examples
        --------
        >>> ds = chunkflow.open_dataset("data.h5")
        >>> ds.close()
        >>> h5py.File("data.h5", "r+").close()
        """
        self._lifetime.close(self._table)

    def __enter__(self) -> Self:
        """Give the dataset to a `with` block, whose end closes it.

        Examples
        --------
        >>> with chunkflow.open_dataset("data.h5") as ds:
        ...     rows = ds.take([0, 1])
        """
        self._lifetime.require_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """Count the rows.

        Examples
        --------
        >>> len(chunkflow.open_dataset("data.h5"))
        6
        """
        return len(self._rows)

    @property
    def columns(self) -> list[str]:
        """The names of the columns, which are their paths from the group that was opened."""
        return list(self._table.columns)

    @property
    def categories(self) -> dict[str, Values]:
        """For each categorical column of AnnData, the names that its codes stand for."""
        forms = {name: array.form for name, array in self._table.arrays.items()}
        return {n: form.names.copy() for n, form in forms.items() if isinstance(form, Codes)}

    @property
    def nbytes(self) -> int:
        """The size of all rows in memory."""
        return self._table.nbytes_of(self._rows)

    @property
    def stats(self) -> Stats:
        """What reading has cost so far, for this dataset and all that share its source."""
        count_travels(self._table.counter)
        return self._table.counter.stats(self._table.ledger.peak)

    def __repr__(self) -> str:
        return self._summary.as_text()

    def _repr_html_(self) -> str:
        return self._summary.as_html(self.attrs)

    @property
    def _summary(self) -> Summary:
        encoded = (name for origin in self._origins for name in origin.encoded & origin.columns)
        return Summary.of(self._table, self._rows, set(encoded))

    def __contains__(self, column: object) -> bool:
        """Say whether there is a column of this name.

        Parameters
        ----------
        column
            A column's name.

        Examples
        --------
        >>> "x" in chunkflow.open_dataset("data.h5")
        True
        """
        return column in self._table.columns

    def __iter__(self) -> Iterator[Any]:
        """Refuse a loop, which could mean one over rows, batches or columns.

        Raises
        ------
        TypeError
            Always.

        Examples
        --------
        >>> iter(chunkflow.open_dataset("data.h5"))
        Traceback (most recent call last):
        TypeError: A dataset is not iterable. Use .batches(), .partitions() or .columns.
        """
        raise TypeError("A dataset is not iterable. Use .batches(), .partitions() or .columns.")

    def __getitem__(self, column: str) -> "DaskArray":
        """Return a column as a lazy Dask array.

        Parameters
        ----------
        column
            A column's name.

        Returns
        -------
        dask.array.Array
            Its blocks are read through the cache, and a slice reads only the chunks that it needs.

        Raises
        ------
        UnknownNameError
            There is no such column.

        Examples
        --------
        >>> ds = chunkflow.open_dataset("data.h5")
        >>> int(ds["id"].sum().compute())
        15
        """
        if not isinstance(column, str):
            raise UsageError(
                f"A dataset is indexed by a column's name, not by {column!r}. For rows, use "
                ".take(), .subset() or .to_torch(); for several columns, open_dataset(columns=...)."
            )
        with self._lifetime.in_use():
            return to_dask(View.of(self._table, column, self._rows, self._lifetime.handles))

    def to_xarray(self) -> "XarrayDataset":
        """Return the columns and their coordinates, Dask-backed, with values as they are stored.

        Returns
        -------
        xarray.Dataset
            A lazy variable for each column.

        Raises
        ------
        UsageError
            If the dataset is closed.

        Examples
        --------
        >>> chunkflow.open_dataset("data.h5").to_xarray()["x"].shape
        (6, 2)
        """
        with self._lifetime.in_use():
            handles = self._lifetime.handles
            variables = xarray_views.variables_of(self._table, self._rows, self._labels, handles)
            return xarray_views.to_xarray(variables, self.attrs, self._labels)

    def to_dask_dataframe(self) -> "DaskFrame":
        """Return the columns as a lazy Dask DataFrame, which reads only those that a query uses.

        Returns
        -------
        dask.dataframe.DataFrame
            Its index is the number of each row in this dataset, with known divisions. A column
            with further axes has an array in each cell.

        Raises
        ------
        MissingPackageError
            pyarrow, which Dask's frames need, is not installed.

        Examples
        --------
        >>> frame = chunkflow.open_dataset("data.h5").to_dask_dataframe()
        >>> int(frame[frame["id"] > 3]["id"].sum().compute())
        9
        """
        with self._lifetime.in_use():
            return dataframe_view.to_dataframe(self._table, self._rows, self._lifetime.handles)

    def take(self, rows: ArrayLike | slice, *, cache: bool = True) -> Batch:
        """Read some rows. No chunk is decoded twice.

        Parameters
        ----------
        rows
            A slice, a mask, or numbers in any order.
        cache
            False adds nothing to the cache.

        Returns
        -------
        dict
            An array for each column, which is yours to keep or change.

        Raises
        ------
        RowError
            A row lies outside the dataset.
        SourceError
            The values cannot be read, or their file has changed.
        BudgetError
            The budget is too small. The message has the smallest that works.

        Examples
        --------
        >>> ds = chunkflow.open_dataset("data.h5")
        >>> ds.take([4, 0])["id"]
        array([4, 0])
        """
        with self._lifetime.in_use():
            return read_rows(
                self._table, self._select(rows), CachePriority.RECENT if cache else None
            )

    def subset(self, rows: ArrayLike | slice) -> "Dataset":
        """Choose some rows, without reading them.

        Parameters
        ----------
        rows
            A slice, a mask, or numbers in any order.

        Returns
        -------
        Dataset
            Those rows, in the order given.

        Raises
        ------
        RowError
            A row lies outside the dataset.

        Examples
        --------
        >>> ds = chunkflow.open_dataset("data.h5")
        >>> ds.subset(slice(2, None)).take([0])["id"]
        array([2])
        """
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

        Parameters
        ----------
        fractions
            The share of each part. They add up to 1.
        by
            "chunk" keeps chunks whole, so that each part reads only its own share of the data.
        seed
            The same seed gives the same parts.
        group
            A column, or an array of a value for each row. Rows of equal value stay together.

        Returns
        -------
        list of Dataset
            One for each fraction.

        Raises
        ------
        UsageError
            The fractions do not add up to 1, or there are too few chunks or groups.

        Examples
        --------
        >>> train, test = chunkflow.open_dataset("data.h5").split([2 / 3, 1 / 3])
        >>> len(train), len(test)
        (4, 2)
        """
        with self._lifetime.in_use():
            parts = dividing.split_rows(self._table, self._rows, fractions, by, seed, group)
        return list(map(self._with_rows, parts))

    def sequences(
        self,
        length: int | None = None,
        step: int = 1,
        *,
        group: RowValues | None = None,
        offsets: Mapping[str, Sequence[int]] | None = None,
        pad: bool = False,
    ) -> "Dataset":
        """Make a dataset of runs of consecutive rows, or of rows with their neighbours.

        None spans a gap in a subset, the end of a gathered episode, or a change in `group`.

        Parameters
        ----------
        length
            The rows in each run.
        step
            The rows from the start of one run to that of the next.
        group
            A column, or an array of a value for each row.
        offsets
            In place of `length`: for each column named, the neighbours that go with a row, such
            as `[-1, 0]`. Other columns have only the row itself.
        pad
            Keep the rows near an end too. A neighbour past it repeats the edge, and is false in
            the new column "NAME_mask".

        Returns
        -------
        Dataset
            A row for each run. Columns gain a second axis, of `length` or of their offsets.

        Raises
        ------
        UsageError
            No run is that long, or the rows were shuffled, or are sequences already.

        Examples
        --------
        >>> runs = chunkflow.open_dataset("data.h5").sequences(3, step=2)
        >>> runs.take(slice(None))["id"].tolist()
        [[0, 1, 2], [2, 3, 4]]
        >>> near = chunkflow.open_dataset("data.h5").sequences(offsets={"id": [-1, 0]}, pad=True)
        >>> first = near.take([0, 1])
        >>> first["id"].tolist(), first["id_mask"].tolist()
        ([[0, 0], [0, 1]], [[False, True], [True, True]])
        """
        table, step = self._table, whole_number("step", step, 1)
        if (length is None) == (offsets is None):
            raise UsageError("sequences takes either a length or offsets. Give one of them.")
        if not isinstance(pad, bool | np.bool_):
            raise UsageError(f"pad is True or False here, as the edge is repeated, not {pad!r}.")
        dividing.require_plain_rows(table, "sequences")
        dividing.require_rows_in_order(table, self._is_shuffled, "sequences")
        if length is not None:
            length = whole_number("length", length, 1)
            dividing.require_dense(table, "sequences")
            offsets = dict.fromkeys(table.columns, range(length))
        with self._lifetime.in_use():
            groups = dividing.groups_of(table, self._rows, self._episodes, group)
            if length and not pad:
                starts = dividing.first_rows_of_sequences(self._rows, length, step, groups)
                return self._with_rows(starts, replace(table, span=length))
            near = checked_offsets(table, offsets)
            table, rows = with_neighbours(table, self._rows, near, step, groups, pad=bool(pad))
        derived = self._with_rows(rows, table)
        derived._labels = self._labels.with_plain(table.columns.keys() - self._table.columns.keys())
        return derived

    def patches(
        self,
        shape: Extents,
        step: Extents | None = None,
        axes: Sequence[int] | Sequence[str] | None = None,
        jitter: bool = False,
    ) -> "Dataset":
        """Make a dataset of boxes that cover a volume, an image or a grid.

        A column is cut along the axes that it has, and so is a coordinate. Other axes come whole.
        No patch spans a gap in a subset, or two datasets of a `concat`.

        Parameters
        ----------
        shape
            The sides of a patch; or a dict of them by the names of dimensions.
        step
            From one patch to the next: by default its shape. A last patch ends at the edge.
        axes
            Those that the sides are along. By default, the leading ones.
        jitter
            In each epoch of a loader, move each patch by a seeded amount of up to half a step.

        Returns
        -------
        Dataset
            A row for each patch, in C order. `row_index` of `batches` gives its corner.

        Raises
        ------
        UsageError
            A patch is larger than the data, or the columns differ along an axis that is cut.
        UnknownNameError
            There is no such dimension.

        Examples
        --------
        >>> patches = chunkflow.open_dataset("data.h5").patches((4, 1))
        >>> batch = next(iter(patches.batches(4, row_index="corner")))
        >>> batch["x"].shape, batch["corner"].tolist()
        ((4, 4, 1), [[0, 0], [0, 1], [2, 0], [2, 1]])
        """
        if self._mixture:
            raise UsageError(
                "This dataset has shares. Make the patches of each part, and join those."
            )
        is_stacked = all(origin.is_stacked for origin in self._origins)
        others, episodes = self._labels.others, self._episodes
        volume = Volume(self._table, self._rows, others, episodes, self._is_shuffled, is_stacked)
        with self._lifetime.in_use():
            table = patches_of(volume, shape, step, axes, bool(jitter))
        derived = self._with_rows(range(table.length), table)
        derived._labels, derived._episodes = self._labels.of_columns(table.columns), ()
        coordinates = table.columns.keys() & others.keys()
        derived._origins = [origin.as_patches(coordinates) for origin in self._origins]
        return derived

    def assign(self, **columns: Any) -> "Dataset":
        """Make a dataset that has further columns. No file or store changes.

        Parameters
        ----------
        columns
            By name, a NumPy or Dask array or a list, with a value for each row of this dataset. It
            replaces a column of the same name.

        Returns
        -------
        Dataset
            It shares this one's budget and `stats`, and holds a copy of each NumPy array.

        Raises
        ------
        UsageError
            An array has another length, or this dataset is of sequences or repeats a row.

        Examples
        --------
        >>> ds = chunkflow.open_dataset("data.h5").subset([1, 4])
        >>> ds.assign(weight=[0.5, 2.0]).take([1])["weight"]
        array([2.])
        """
        with self._lifetime.in_use():
            derived = self._with_rows(self._rows, with_columns(self._table, self._rows, columns))
        derived._labels = self._labels.with_plain(columns)
        derived._origins = [origin.without(columns) for origin in self._origins]
        return derived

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

        Returns
        -------
        Partitions
            A sequence of `Partition`. A loop that loads them reads one ahead.

        Raises
        ------
        UsageError
            More than one of `count`, `rows` and `nbytes` is given.
        BudgetError
            The budget is too small. The message has the smallest that works.

        Examples
        --------
        >>> ds = chunkflow.open_dataset("data.h5")
        >>> [part.load()["id"].tolist() for part in ds.partitions(rows=4)]
        [[0, 1, 2, 3], [4, 5]]
        """
        with self._lifetime.in_use():
            plan = dividing.plan_partitions(
                self._table, len(self), count, rows, nbytes, shuffle=shuffle, seed=seed
            )
        return Partitions(self._table, self._rows, plan, self._lifetime, cache=cache)

    @overload
    def map_partitions(
        self,
        function: Callable[[Batch], R],
        client: "ClientChoice" = ...,
        *,
        count: int | None = ...,
        rows: int | None = ...,
        nbytes: int | str | None = ...,
        cache: bool = ...,
        progress: bool | None = ...,
        target: None = ...,
    ) -> Iterator[R]: ...
    @overload
    def map_partitions(
        self,
        function: Callable[[Batch], Any],
        client: "ClientChoice" = ...,
        *,
        count: int | None = ...,
        rows: int | None = ...,
        nbytes: int | str | None = ...,
        cache: bool = ...,
        progress: bool | None = ...,
        target: "Location",
        overwrite: bool = ...,
        storage_options: StorageOptions = ...,
    ) -> "ConversionReport": ...
    def map_partitions(
        self,
        function: Callable[[Batch], R],
        client: "ClientChoice" = None,
        *,
        count: int | None = None,
        rows: int | None = None,
        nbytes: int | str | None = None,
        cache: bool = True,
        progress: bool | None = None,
        target: "Location | None" = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> "Iterator[R] | ConversionReport":
        """Call a function on each partition, working a few ahead.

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
        target
            Make a store of the results, in order: dicts of arrays, with any number of rows.
        overwrite, storage_options
            For that store, as for `convert`.

        Returns
        -------
        Iterator or ConversionReport
            The function's results, in the order of the partitions; or with a target, what was
            written.

        Raises
        ------
        ChunkflowError
            The function has raised an error, which is the cause of this one.
        ClusterError
            The cluster cannot be reached, or cannot do the job.

        Examples
        --------
        >>> ds = chunkflow.open_dataset("data.h5")
        >>> list(ds.map_partitions(lambda part: int(part["id"].sum()), count=2))
        [3, 12]
        """
        if not callable(function):
            raise UsageError(f"map_partitions takes a function of a partition, not {function!r}.")
        if count is None and rows is None and nbytes is None:
            with self._lifetime.in_use():
                rows = dividing.rows_to_map_at_once(self._table, len(self))
        parts = self.partitions(count, rows=rows, nbytes=nbytes, cache=cache)
        connection = connection_of(client)
        if target is None:
            return self._lifetime.while_open(map_partitions(function, parts, connection, progress))
        from chunkflow.dataset.mapping_to_store import map_to_store

        path = AccessOptions.of(storage_options).locate(target)
        return map_to_store(function, parts, path, connection, progress, overwrite=overwrite)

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
        client: "ClientChoice" = None,
        progress: bool | None = False,
        augment: Augment | None = None,
        pad: float | Mapping[str, float] | None = None,
        bucket: str | None = None,
        steps: int | None = None,
        dense: bool = False,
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
            A key under which to add the number of each row in the file or store,
            or each patch's corner.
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
        augment
            Called with each batch and a `numpy.random.Generator`, after `dtypes` and `pad` and
            before `transform`. The generator follows from the seed, the epoch and the batch's rows.
        pad
            A value, or one for each column named, with which ragged rows become one array. Each
            such column gains a "NAME_mask", which is false for padding.
        bucket
            A ragged column. Within a shuffle window, rows of like length in it share a batch.
        steps
            The length of an epoch. Each goes on through the data from where the last one stopped.
        dense
            Give sparse columns as NumPy arrays, and not as `scipy.sparse.csr_array`.

        Returns
        -------
        Loader
            Each loop over it is the next epoch.

        Raises
        ------
        UsageError
            An argument is wrong, or has no effect without `shuffle`.
        BudgetError
            The budget is too small. The message has the smallest that works.

        Examples
        --------
        >>> ds = chunkflow.open_dataset("data.h5")
        >>> [batch["id"].tolist() for batch in ds.batches(4)]
        [[0, 1, 2, 3], [4, 5]]
        """
        needing = {
            "shuffle_window": shuffle_window,
            "weights": weights,
            "balance": balance,
            "bucket": bucket,
        }
        for name, value in needing.items():
            if value is not None and not shuffle:
                raise UsageError(f"{name} has no effect on rows in order. Add shuffle=True.")
        if shuffle_window is not None:
            shuffle_window = whole_number("shuffle_window", shuffle_window, 1)
        jitters = self._table.patching and self._table.patching.jitters
        seed = whole_number("seed", seed, 0) if shuffle or augment or jitters else 0
        make: Callable[..., Schedule] = Schedule
        if steps is not None:
            make = partial(FixedEpochs, steps=whole_number("steps", steps, 1))
        with self._lifetime.in_use():
            options = BatchOptions.checked(
                self._table,
                dtypes,
                pad,
                bool(dense),
                row_index=row_index,
                augment=augment,
                transform=transform,
                bucket=bucket,
                cache=cache,
                seed=seed,
            )
            schedule = make(
                self._table,
                self._rows,
                whole_number("batch_size", batch_size, 1),
                options,
                shuffles=bool(shuffle),
                shuffle_window=shuffle_window,
                drop_last=bool(drop_last),
                weights=weights_of(self._table, self._rows, weights, balance),
                mixture=self._mixture,
                connection=connection_of(client),
            )
            order = seed if shuffle else None
            return Loader(
                ClosableBatchSource(
                    schedule, order, given_rank(rank, world_size), progress, self._lifetime
                )
            )

    def to_torch(self, *, dtypes: DTypeLike | Mapping[str, DTypeLike] | None = None) -> "TorchRows":
        """Return a map-style PyTorch dataset, for a `DataLoader` with a sampler of your own.

        A batch is read at once, but from as many chunks as it has rows. `batches` is far faster.

        Parameters
        ----------
        dtypes
            As for `batches`.

        Returns
        -------
        torch.utils.data.Dataset
            Each item is a dict of tensors.

        Raises
        ------
        MissingPackageError
            PyTorch is not installed.

        Examples
        --------
        >>> chunkflow.open_dataset("data.h5").to_torch()[3]["id"]
        tensor(3)
        """
        from chunkflow.frameworks.pytorch import TorchRows

        self._lifetime.require_open()
        casts = resolve_casts(dtypes, self._table)
        return TorchRows(self._table, self._rows, casts, self._lifetime.in_use)

    def _as_source(self, ledger: Ledger) -> Source:
        """`convert` asks for this."""
        from chunkflow.dataset.as_source import as_source, with_breaks, with_genes

        with self._lifetime.in_use():
            parts = self._table, self._rows, self._labels, self._lifetime.handles, ledger
            source = as_source(*parts, attributes=self.attrs, is_shuffled=self._is_shuffled)
            source = with_breaks(source, self._table, self._rows, self._episodes)
            return with_genes(source, self._origins[0], len(self))

    def _with_rows(self, rows: Rows, table: Table | None = None) -> "Dataset":
        self._lifetime.require_open()
        derived = copy(self)
        derived._rows, derived._table = rows, table or self._table
        return derived

    def _select(self, rows: ArrayLike | slice) -> Rows:
        return pick(self._rows, positions_of(rows, len(self)))
