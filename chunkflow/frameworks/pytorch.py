"""PyTorch datasets: one of a loader's batches, and one of a dataset's rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any

import numpy as np

from chunkflow.base.errors import needing

with needing("to_torch()", "torch"):
    import torch
    from torch.utils.data import Dataset, IterableDataset, get_worker_info

from chunkflow.batches.casts import Casts, apply_casts
from chunkflow.batches.source import BatchSource
from chunkflow.batches.state import Bookmark, State
from chunkflow.frameworks.arrays import as_numbers, map_leaves
from chunkflow.frameworks.pass_registry import PassEntry
from chunkflow.frameworks.torch_workers import SharedPositionTracker
from chunkflow.memory.cache import CachePriority
from chunkflow.plans.epoch import Position
from chunkflow.plans.rows import Rows, as_array, describe_rows, pick, positions_of
from chunkflow.reading.reader import read_rows
from chunkflow.reading.table import Table


class TorchBatches(IterableDataset):
    """Loop over it, or give it to a `DataLoader` with `batch_size=None`."""

    def __init__(self, source: BatchSource) -> None:
        if not isinstance(source.progress, SharedPositionTracker):
            source.progress = SharedPositionTracker(source.progress)
        self._source, self._progress = source, source.progress

    def __len__(self) -> int:
        return len(self._source)

    def __repr__(self) -> str:
        return f"{self._source!r}.to_torch()"

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._source.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch, in persistent workers too."""
        self._source.set_epoch(epoch)

    def state_dict(self) -> State:
        return self._source.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._source.load_state(state)

    def __iter__(self) -> Iterator[Any]:
        # This is no generator, as a StatefulDataLoader asks for the state before any batch.
        if (worker := get_worker_info()) is None:
            self._progress.reach(Bookmark(self._progress.upcoming))
            return self._source.next_pass(to_tensors)
        self._source.share_budget(worker.num_workers)
        rank = self._source.given_rank or self._progress.rank
        lay_out = partial(self._source.laid_out, ranks=rank.world_size, workers=worker.num_workers)
        return self._worker_batches(self._progress.join_pass(lay_out), lay_out, rank.number)

    def _worker_batches(
        self, note: PassEntry, lay_out: Callable[[Position], Position], rank: int
    ) -> Iterator[Any]:
        worker = get_worker_info()
        start, count = self._progress.start_of(note, lay_out), worker.num_workers
        position, turn = lay_out(start.position), (worker.id - start.next_worker) % count
        try:
            with closing(self._source.batches_from(position, rank, turn, to_tensors)) as batches:
                for number, batch in enumerate(batches):
                    reached = position.after(turn + number * count + 1)
                    self._progress.reach(Bookmark(reached, (worker.id + 1) % count))
                    yield batch
        finally:
            self._progress.leave_pass(note)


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
        return len(self._rows)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        if not isinstance(index, slice) and np.ndim(index) == 0:
            return self.__getitems__([index])[0]
        if worker := get_worker_info():
            self._table.ledger.divide_among(worker.num_workers)
        rows = pick(self._rows, positions_of(index, len(self)))
        with self._in_use():
            batch = read_rows(self._table, rows, CachePriority.RECENT)
        apply_casts(batch, self._casts, lambda: describe_rows(as_array(rows)))
        return {name: _to_tensor(values) for name, values in batch.items()}

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Read all the rows of a DataLoader's batch at once."""
        batch = self[indices]
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def to_tensors(batch: Any) -> Any:
    return map_leaves(_to_tensor, batch)


def _to_tensor(values: Any) -> Any:
    """Share an array's memory where PyTorch can. Strings become lists, as in its own batches."""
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
