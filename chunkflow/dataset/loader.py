"""Batches of a dataset, an epoch at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from chunkflow.base.arguments import whole_number
from chunkflow.base.hints import deferred
from chunkflow.batches.forecast import Forecast
from chunkflow.batches.ranks import Rank
from chunkflow.batches.resumable import Resumable
from chunkflow.batches.schedule import Delivery, Schedule
from chunkflow.batches.source import Batches, BatchSource
from chunkflow.batches.state import State
from chunkflow.dataset.lifetime import Lifetime
from chunkflow.plans.epoch import Position

if TYPE_CHECKING:
    from chunkflow.frameworks.pytorch import TorchBatches
    from chunkflow.frameworks.torch_loader import TorchLoader
else:
    TorchLoader = deferred("chunkflow.frameworks.torch_loader:TorchLoader")
    TorchBatches = deferred("chunkflow.frameworks.pytorch:TorchBatches")


class Loader(Resumable):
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
        >>> chunkflow.open_dataset("data.h5").batches(4)[0]  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        TypeError: A loader is for looping over. Use .to_dataloader(), ...
        """
        raise TypeError(
            "A loader is for looping over. Use .to_dataloader(), or .to_torch() for a DataLoader "
            "of your own. Hugging Face's Trainer takes it with chunkflow.HuggingFaceMixin."
        )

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

    def to_torch(self, device: Any = None, pin_memory: bool = False) -> "TorchBatches":
        """Give these batches to PyTorch, as tensors.

        Parameters
        ----------
        device
            Copy them to this device, a batch ahead.
        pin_memory
            Write them into pinned memory, from which a CUDA device copies faster.

        Returns
        -------
        torch.utils.data.IterableDataset
            It shares this loader's position, and has its methods for epochs and states.

        Raises
        ------
        UsageError
            There is no such device.
        MissingPackageError
            PyTorch is not installed.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4)
        >>> next(iter(loader.to_torch()))["id"]
        tensor([0, 1, 2, 3])
        """
        from chunkflow.frameworks.pytorch import TorchBatches

        return TorchBatches(self._source, device, pin_memory)

    def to_dataloader(self, num_workers: int = 0, **options: Any) -> "TorchLoader":
        """Give these batches to Lightning, accelerate or any loop that wants a `DataLoader`.

        Parameters
        ----------
        num_workers
            Processes that make the batches. They pay only where a transform is slow Python.
        options
            Those of a `DataLoader`, such as `pin_memory` and `persistent_workers`.

        Returns
        -------
        torch.utils.data.DataLoader
            It shares this loader's position, and has its methods for epochs and states.

        Raises
        ------
        UsageError
            An option, such as `batch_size` or `sampler`, is the loader's own to decide.
        MissingPackageError
            PyTorch is not installed.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4)
        >>> next(iter(loader.to_dataloader()))["id"]
        tensor([0, 1, 2, 3])
        """
        from chunkflow.frameworks.torch_loader import to_dataloader

        workers = whole_number("num_workers", num_workers, 0)
        return to_dataloader(self._source, {**options, "num_workers": workers})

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

    def follow(self, run: Callable[[Position], Batches], workers: int = 1) -> Batches:
        return self._lifetime.while_open(super().follow(run, workers))

    def batches_from(self, position: Position, rank: int, turn: int, delivery: Delivery) -> Batches:
        return self._lifetime.while_open(super().batches_from(position, rank, turn, delivery))

    def forecast(self) -> Forecast:
        with self._lifetime.in_use():
            return super().forecast()

    def state(self) -> State:
        with self._lifetime.in_use():  # a state has a fingerprint of the data
            return super().state()

    def load_state(self, state: Mapping[str, Any]) -> None:
        with self._lifetime.in_use():
            super().load_state(state)
