"""What a trainer is doing to an `IterableDataset`. None tells it, so this looks up the stack."""

from collections.abc import Iterator
from sys import _getframe
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

from chunkflow.base.errors import UsageError
from chunkflow.batches.ranks import Rank
from chunkflow.frameworks.arrays import map_leaves
from chunkflow.plans.epoch import Position

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")
_FETCHING = ("get_batch_samples", "_run_epoch", "_inner_training_loop")  # of Hugging Face's Trainer


class Caller(NamedTuple):
    """The trainer that is asking for batches. The defaults are a plain loop's."""

    divides_batches: bool = False
    epoch: int = 0
    has_lost_its_step: bool = False
    """Whether it resumes within that epoch, and has no state for the loader."""

    def require_whole_batches(self, rank: Rank) -> None:
        if self.divides_batches and rank.world_size > 1:
            raise UsageError(
                "accelerate divides an IterableDataset among its processes, and to_torch() has "
                "only this rank's rows already, so most would be lost. Use "
                "accelerator.prepare(loader.to_dataloader()), or chunkflow.HuggingFaceMixin."
            )

    def start_of_pass(self, position: Position) -> Position:
        """A loader that was made anew, or restored, may be behind the trainer."""
        if position.epoch < self.epoch:
            position = position.at_epoch(self.epoch)
        if self.has_lost_its_step and position.epoch == self.epoch and not position.steps:
            raise UsageError(
                "Lightning resumes within an epoch, and a plain DataLoader has not saved how far "
                "it had come. Train with loader.to_dataloader(), which does. This checkpoint "
                "cannot go on exactly: take one from the end of an epoch."
            )
        return position


def find_caller() -> Caller:
    # With this frame among them they would form a cycle, and keep the caller's workers alive.
    frames = [(frame.f_globals.get("__name__", ""), frame) for frame, _ in walk_stack(_getframe(1))]
    lightning = [frame for module, frame in frames if module.startswith(_LIGHTNING)]
    trainer = [frame for module, frame in frames if module == "transformers.trainer"]
    wrappers = (frame for module, frame in frames if module == "accelerate.data_loader")
    caller = Caller(any(_divides(frame.f_locals.get("self")) for frame in wrappers))
    # A model or a callback may loop over a loader of its own.
    if lightning and lightning[0].f_globals["__name__"].endswith(".combined_loader"):
        return _in_lightning(caller, lightning)
    if trainer and trainer[0].f_code.co_name in _FETCHING:
        epochs = (frame.f_locals["epoch"] for frame in trainer if "epoch" in frame.f_locals)
        return caller._replace(epoch=next(epochs, 0))
    return caller


def _divides(wrapper: Any) -> bool:
    kind = type(wrapper).__name__
    if kind == "DataLoaderShard":
        return _divides(wrapper.dataset)
    if kind == "DataLoaderDispatcher":
        return bool(wrapper.state.num_processes > 1)
    return kind == "IterableDatasetShard" and wrapper.num_processes > 1


def _in_lightning(caller: Caller, frames: list[FrameType]) -> Caller:
    owners: Iterator[Any] = (frame.f_locals.get("self") for frame in frames)
    trainer = next((owner.trainer for owner in owners if hasattr(owner, "trainer")), None)
    if trainer is None or not trainer.training:
        return caller
    epochs = trainer.fit_loop.epoch_progress.current
    batches = trainer.fit_loop.epoch_loop.batch_progress
    if epochs.started == epochs.processed or batches.is_last_batch:
        # After a reload it starts workers twice, and the first count a pass that it never takes.
        is_setting_up = any(frame.f_code.co_name == "setup_data" for frame in frames)
        goes_on = trainer.fit_loop.restarting or getattr(trainer.fit_loop, "is_resuming", False)
        return caller._replace(epoch=epochs.started - (is_setting_up and not goes_on))
    loaders: list[object] = []
    map_leaves(loaders.append, trainer.train_dataloader)
    has_state = any(hasattr(loader, "state_dict") for loader in loaders)
    is_lost = bool(batches.current.ready) and not has_state
    return caller._replace(epoch=epochs.processed, has_lost_its_step=is_lost)
