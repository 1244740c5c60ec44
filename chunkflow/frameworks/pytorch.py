"""PyTorch datasets: one of a loader's batches, and one of a dataset's rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any

import numpy as np

from chunkflow.base.errors import UsageError, needing

with needing("to_torch()", "torch"):
    import torch
    from torch.utils.data import Dataset, IterableDataset, get_worker_info

from chunkflow.batches.casts import Casts, apply_casts
from chunkflow.batches.resumable import Resumable
from chunkflow.batches.schedule import Delivery
from chunkflow.batches.source import Batches, BatchSource
from chunkflow.batches.state import Bookmark
from chunkflow.frameworks.arrays import as_numbers, map_leaves
from chunkflow.frameworks.callers import find_caller
from chunkflow.frameworks.pass_registry import PassEntry
from chunkflow.frameworks.torch_devices import Placement, pinned, pinned_memory
from chunkflow.frameworks.torch_workers import SharedPositionTracker
from chunkflow.memory.cache import CachePriority
from chunkflow.model.forms import is_sparse_matrix
from chunkflow.plans.epoch import Position
from chunkflow.plans.rows import Rows, as_array, describe_rows, pick, positions_of
from chunkflow.reading.reader import read_rows
from chunkflow.reading.table import Batch, Table


class TorchBatches(Resumable, IterableDataset):
    """Loop over it, or give it to a `DataLoader` with `batch_size=None`."""

    # With `dataset`, what Hugging Face's Trainer asks of a DataLoader that it resumes.
    batch_size, drop_last, prefetch_factor = None, False, None

    def __init__(self, source: BatchSource, device: Any, pin_memory: bool) -> None:
        self._placement = Placement.checked(device, pin_memory)
        if not isinstance(source.progress, SharedPositionTracker):
            source.progress = SharedPositionTracker(
                source.progress, source.schedule, source.given_rank
            )
        self._source, self._progress = source, source.progress

    def __len__(self) -> int:
        """Count the batches of a whole epoch, exactly. Every rank has as many.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4).to_torch()
        >>> len(loader)
        2
        """
        return len(self._source)

    def __repr__(self) -> str:
        return f"{self._source!r}.to_torch()"

    @property
    def dataset(self) -> IterableDataset:
        """The same batches, for a trainer that takes this for a `DataLoader`."""
        return _Batches(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch, in persistent workers too.

        Parameters
        ----------
        epoch
            Its number, from 0. With the seed, it decides a shuffled order.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4).to_torch()
        >>> loader.set_epoch(3)
        >>> loader.epoch
        3
        """
        find_caller().require_whole_batches(self._source.rank)  # accelerate calls this on each rank
        self._source.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        # This is no generator, as a StatefulDataLoader asks for the state before any batch.
        """Give the next epoch's batches, or in a `DataLoader`'s worker its share of them.

        Raises
        ------
        SourceError
            The values cannot be read, or their file has changed.
        BudgetError
            Other reads leave too little of the budget.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4).to_torch()
        >>> [batch["id"] for batch in loader]
        [tensor([0, 1, 2, 3]), tensor([4, 5])]
        """
        if get_worker_info() is None:
            self._progress.reach(Bookmark(self._progress.upcoming))
            return self._own_batches()
        if self._placement != Placement():
            raise UsageError(
                "A DataLoader's workers cannot use device or pin_memory of to_torch(). Use "
                "to_dataloader(num_workers, pin_memory=True), and move each batch in the loop."
            )
        rank = self._progress.rank
        self._progress.caller.require_whole_batches(rank)
        return self._worker_batches(self._progress.join_pass(), rank.number)

    def _own_batches(self) -> Iterator[Any]:
        (caller := find_caller()).require_whole_batches(self._source.rank)
        self._source.set_epoch(caller.start_of_pass(self._progress.upcoming).epoch)
        yield from self._source.follow(self._placed)

    def _placed(self, position: Position) -> Batches:
        delivery = _AS_PINNED_TENSORS if self._placement.pins else AS_TENSORS
        batches = self._source.batches_from(position, self._source.rank.number, 0, delivery)
        return self._placement.deliver(batches)

    def _worker_batches(self, entry: PassEntry, rank: int) -> Iterator[Any]:
        worker = get_worker_info()
        (position, next_worker), count = self._progress.start_of(entry), worker.num_workers
        turn = (worker.id - next_worker) % count
        try:
            with closing(self._source.batches_from(position, rank, turn, AS_TENSORS)) as batches:
                for number, batch in enumerate(batches):
                    reached = position.after(turn + number * count + 1)
                    self._progress.reach(Bookmark(reached, (worker.id + 1) % count))
                    yield batch
        finally:
            self._progress.leave_pass(entry)


class _Batches(IterableDataset):
    """It has no `dataset` itself, as trainers follow those to the end."""

    def __init__(self, batches: TorchBatches) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


class TorchRows(Dataset):
    """Each item is a dict of tensors. A list of numbers gives a batch."""

    def __init__(
        self,
        table: Table,
        rows: Rows,
        casts: Casts,
        in_use: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._table, self._rows, self._casts, self._in_use = table, rows, casts, in_use

    def __len__(self) -> int:
        """Count the rows.

        Examples
        --------
        >>> len(chunkflow.open_dataset("data.h5").to_torch())
        6
        """
        return len(self._rows)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        """Read one row, or a batch, as a dict of tensors.

        Parameters
        ----------
        index
            A row's number; or a list of them or a slice, for a batch.

        Raises
        ------
        RowError
            A row lies outside the dataset.

        Examples
        --------
        >>> rows = chunkflow.open_dataset("data.h5").to_torch()
        >>> rows[3]["id"], rows[[4, 0]]["id"]
        (tensor(3), tensor([4, 0]))
        """
        if not isinstance(index, slice) and np.ndim(index) == 0:
            return self.__getitems__([index])[0]
        return dict(to_tensors(self._read(index)))

    def _read(self, index: Any) -> Batch:
        if worker := get_worker_info():
            self._table.ledger.divide_among(worker.num_workers)
        rows = pick(self._rows, positions_of(index, len(self)))
        with self._in_use():
            batch = read_rows(self._table, rows, CachePriority.RECENT)
        return apply_casts(batch, self._casts, lambda: describe_rows(as_array(rows)))

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Read all the rows of a `DataLoader`'s batch at once, into a dict for each.

        Parameters
        ----------
        indices
            Their numbers.

        Raises
        ------
        RowError
            A row lies outside the dataset.

        Examples
        --------
        >>> rows = chunkflow.open_dataset("data.h5").to_torch()
        >>> [row["id"] for row in rows.__getitems__([4, 0])]
        [tensor(4), tensor(0)]
        """
        # PyTorch cannot stack sparse rows into a batch.
        stored: dict[str, Any] = self._read(indices)
        batch = to_tensors(
            {n: v.toarray() if is_sparse_matrix(v) else v for n, v in stored.items()}
        )
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def to_tensors(batch: Any) -> Any:
    return map_leaves(_to_tensor, batch)


def _to_tensor(values: Any) -> Any:
    """Share an array's memory where PyTorch can. Strings become lists, as in its own batches."""
    if is_sparse_matrix(values):
        return _to_sparse_tensor(values.tocsr())
    if not isinstance(values, np.ndarray):
        return values
    kind = values.dtype.kind
    if kind in "OSUT":
        return to_tensors(values.tolist()) if kind == "O" else values.tolist()
    values = as_numbers(values, "PyTorch")
    if not (
        values.flags.writeable and values.dtype.isnative and min(values.strides, default=0) >= 0
    ):
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(values)


def _to_sparse_tensor(matrix: Any) -> Any:
    matrix.sum_duplicates()  # PyTorch counts on sorted columns, each once
    parts = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(*parts, size=matrix.shape, check_invariants=False)


AS_TENSORS = Delivery(to_tensors)
_AS_PINNED_TENSORS = Delivery(lambda batch: pinned(to_tensors(batch)), pinned_memory)
