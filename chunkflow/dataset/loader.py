"""Batches of a dataset, an epoch at a time."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from chunkflow.base.hints import deferred
from chunkflow.batches.forecast import Forecast
from chunkflow.batches.ranks import Rank
from chunkflow.batches.schedule import Schedule
from chunkflow.batches.source import Batches, BatchSource, Finish
from chunkflow.batches.state import State
from chunkflow.dataset.lifetime import Lifetime
from chunkflow.plans.epoch import Position

if TYPE_CHECKING:
    from chunkflow.frameworks.pytorch import TorchBatches
else:
    TorchBatches = deferred("chunkflow.frameworks.pytorch:TorchBatches")


class Loader:
    """What `Dataset.batches` returns. Each pass over it is the next epoch.

    It holds no memory and no threads between passes.
    """

    def __init__(self, source: BatchSource) -> None:
        self._source = source

    def __len__(self) -> int:
        """Count the batches of a whole epoch, exactly. Every rank has as many.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4)
        >>> len(loader)
        2
        """
        return len(self._source)

    def __repr__(self) -> str:
        return repr(self._source)

    def __iter__(self) -> Iterator[Any]:
        """Give the next epoch's batches, or the rest of those that a loaded state has begun.

        Raises
        ------
        SourceError
            The values cannot be read, or their file has changed.
        BudgetError
            Other reads leave too little of the budget.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4)
        >>> [batch["id"] for batch in loader]
        [array([0, 1, 2, 3]), array([4, 5])]
        """
        return self._source.next_pass()

    def __getitem__(self, index: object) -> NoReturn:
        """Refuse an index, as a `DataLoader` would give one.

        Parameters
        ----------
        index
            Any.

        Raises
        ------
        TypeError
            Always.

        Examples
        --------
        >>> chunkflow.open_dataset("data.h5").batches(4)[0]
        Traceback (most recent call last):
        TypeError: A loader is for looping over. For a DataLoader, use .to_torch().
        """
        raise TypeError("A loader is for looping over. For a DataLoader, use .to_torch().")

    def explain(self) -> Forecast:
        """Say how the budget will divide and what the cache will spare, without reading a row.

        Returns
        -------
        Forecast
            It prints as a table.

        Raises
        ------
        UsageError
            If the dataset is closed.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4)
        >>> loader.explain().hit_rate
        1.0
        """
        return self._source.forecast()

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._source.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A state that was loaded for it still holds.

        Parameters
        ----------
        epoch
            Its number, from 0. With the seed, it decides a shuffled order.

        Raises
        ------
        UsageError
            If that is no whole number from 0.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4)
        >>> loader.set_epoch(3)
        >>> loader.epoch
        3
        """
        self._source.set_epoch(epoch)

    def state_dict(self) -> State:
        """Return the position after the last batch that was received.

        Returns
        -------
        dict
            Small, and fit for JSON.

        Raises
        ------
        UsageError
            The dataset is closed, or a framework reads ahead, so that the position is unknown.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4)
        >>> start = loader.state_dict()
        >>> first = next(iter(loader))
        >>> loader.state_dict() == start
        False
        """
        return self._source.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a state, which may be of any rank and any layout.

        Parameters
        ----------
        state
            What `state_dict` returned.

        Raises
        ------
        UsageError
            It is no state, or is that of other data.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4)
        >>> first = next(iter(loader))
        >>> loader.load_state_dict(loader.state_dict())
        >>> [batch["id"].tolist() for batch in loader]
        [[4, 5]]
        """
        self._source.load_state(state)

    def to_torch(self) -> "TorchBatches":
        """Give these batches to PyTorch, as tensors.

        Returns
        -------
        torch.utils.data.IterableDataset
            It shares this loader's position, and has its methods for epochs and states.

        Raises
        ------
        MissingPackageError
            PyTorch is not installed.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4)
        >>> next(iter(loader.to_torch()))["id"]
        tensor([0, 1, 2, 3])
        """
        from chunkflow.frameworks.pytorch import TorchBatches

        return TorchBatches(self._source)

    def to_tensorflow(self, signature: Any = None) -> Any:
        """Give these batches to TensorFlow.

        Parameters
        ----------
        signature
            The `tf.TensorSpec`s of a batch. They are needed only where a transform gives shapes
            that vary past the first axis.

        Returns
        -------
        tf.data.Dataset
            Each pass over it is the next epoch.

        Raises
        ------
        MissingPackageError
            TensorFlow is not installed.
        UsageError
            A state that was loaded lies within an epoch.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4)
        >>> [batch["id"].numpy().tolist() for batch in loader.to_tensorflow()]
        [[0, 1, 2, 3], [4, 5]]
        """
        from chunkflow.frameworks.tf_data import to_tensorflow

        return to_tensorflow(self._source, signature)


class ClosableBatchSource(BatchSource):
    """A batch source that reads only while its dataset is open."""

    def __init__(
        self,
        schedule: Schedule,
        seed: int | None,
        rank: Rank | None,
        shows_bar: bool | None,
        lifetime: Lifetime,
    ) -> None:
        self._lifetime = lifetime
        super().__init__(schedule, seed, rank, shows_bar)

    def next_pass(self, finish: Finish = None) -> Batches:
        return self._lifetime.while_open(super().next_pass(finish))

    def batches_from(self, position: Position, rank: int, turn: int, finish: Finish) -> Batches:
        return self._lifetime.while_open(super().batches_from(position, rank, turn, finish))

    def forecast(self) -> Forecast:
        with self._lifetime.in_use():
            return super().forecast()

    def state(self) -> State:
        with self._lifetime.in_use():  # a state has a fingerprint of the data
            return super().state()

    def load_state(self, state: Mapping[str, Any]) -> None:
        with self._lifetime.in_use():
            super().load_state(state)
