"""The epochs and states that a loader has, and so does each of its forms for PyTorch."""

from collections.abc import Mapping
from typing import Any

from chunkflow.batches.source import BatchSource
from chunkflow.batches.state import State


class Resumable:
    """All that front one batch source share its position."""

    _source: BatchSource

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
