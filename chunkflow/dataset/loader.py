"""Batches of a dataset, an epoch at a time."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from chunkflow.batches.forecast import Forecast
from chunkflow.batches.ranks import Rank
from chunkflow.batches.schedule import Schedule
from chunkflow.batches.source import Batches, BatchSource, Finish
from chunkflow.batches.state import State
from chunkflow.dataset.lifetime import Lifetime
from chunkflow.plans.epoch import Position

if TYPE_CHECKING:
    from chunkflow.frameworks.pytorch import TorchBatches


class Loader:
    """What `Dataset.batches` returns. Each pass over it is the next epoch.

    It holds no memory and no threads between passes.
    """

    def __init__(self, source: BatchSource) -> None:
        self._source = source

    def __len__(self) -> int:
        """Return the exact number of batches in a whole epoch, which is the same on every rank."""
        return len(self._source)

    def __repr__(self) -> str:
        return repr(self._source)

    def __iter__(self) -> Iterator[Any]:
        return self._source.next_pass()

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError("A loader is for looping over. For a DataLoader, use .to_torch().")

    def explain(self) -> Forecast:
        """Say how the budget will divide and what the cache will spare, without reading a row."""
        return self._source.forecast()

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._source.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A state that was loaded for it still holds."""
        self._source.set_epoch(epoch)

    def state_dict(self) -> State:
        """Return, as small JSON, the position after the last batch that was received."""
        return self._source.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a state, which may be of any rank and any layout."""
        self._source.load_state(state)

    def to_torch(self) -> "TorchBatches":
        """Return an `IterableDataset` of these batches as tensors, which shares this position."""
        from chunkflow.frameworks.pytorch import TorchBatches

        return TorchBatches(self._source)

    def to_tensorflow(self, signature: Any = None) -> Any:
        """Return a `tf.data.Dataset` of these batches. Each pass over it is the next epoch.

        `signature` is needed only where a transform gives shapes that vary past the first axis.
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
