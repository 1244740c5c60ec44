"""A loader as a `DataLoader` that trainers can divide, skip through and resume.

They do all that to a sampler, and none of it to an `IterableDataset`. So the sampler here gives a
ticket for each step, and the dataset turns tickets into batches by keeping a pass running.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from chunkflow.base.errors import UsageError, listing, needing, warn

with needing("to_dataloader()", "torch"):
    import torch
    from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

from chunkflow.batches.resumable import Resumable
from chunkflow.batches.source import Batches, BatchSource
from chunkflow.frameworks.pytorch import AS_TENSORS
from chunkflow.plans.epoch import Position

_OURS = ("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler", "collate_fn")
_MOST_DISCARDED = 16  # beyond that, a new pass costs less than reading on
_READS_AHEAD = (
    "accelerate reads ahead, so the loader does not know which batch the model has reached. Resume "
    "with set_epoch and accelerator.skip_first_batches, which reads nothing that it skips."
)
_NOT_DIVIDED = (
    "This process was given another rank's batch. Pass to_dataloader() through accelerator.prepare "
    "before skipping batches, without dispatch_batches. If several processes share a model, give "
    "batches() the rank and world_size of the data-parallel group."
)


class Ticket(NamedTuple):
    """One of the steps that are left after a position."""

    position: Position
    rank: int
    step: int
    step_count: int


class TicketSampler(DistributedSampler):
    """This rank's tickets. Lightning leaves a sampler of this class alone, and tells it epochs."""

    def __init__(self, source: BatchSource, workers: int) -> None:
        self.source, self.workers = source, workers
        self.position: Position | None = None

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[list[Ticket]]:
        assert self.position is not None
        return self.tickets_from(self.position)

    def tickets_from(self, position: Position) -> Iterator[list[Ticket]]:
        rank, count = self.source.rank.number, self.source.steps_left(position)
        return ([Ticket(position, rank, step, count)] for step in range(count))

    def set_epoch(self, epoch: int) -> None:
        if (loaded := self.source.progress.upcoming).steps and epoch < loaded.epoch:
            warn(
                f"The trainer begins epoch {epoch}, and so drops the loaded state of epoch "
                f"{loaded.epoch}. After accelerator.prepare, call set_epoch({loaded.epoch})."
            )
        self.source.set_epoch(epoch)


class EveryRankSampler(BatchSampler):
    """What accelerate takes to deal out: for each step, a ticket for each rank in turn."""

    sampler: TicketSampler

    def __len__(self) -> int:
        return len(self.sampler) * self.sampler.source.rank.world_size

    def __iter__(self) -> Iterator[list[Ticket | None]]:
        source = self.sampler.source
        position, (own, world_size) = source.hand_out(self.sampler.workers), source.rank
        source.progress.lose_track(_READS_AHEAD)
        for (ticket,) in self.sampler.tickets_from(position):
            yield from ([ticket if rank == own else None] for rank in range(world_size))


class TicketDataset(Dataset):
    """The batch of each ticket. A worker gets one ticket in `workers`, which is a lane's."""

    def __init__(self, source: BatchSource, workers: int) -> None:
        self.source, self._workers = source, workers
        self._batches: Batches | None = None
        self._expected: Ticket | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self._workers)

    def __len__(self) -> int:
        """Count the rows, which trainers report as examples."""
        return self.source.row_count

    @property
    def total_dataset_length(self) -> int:
        """A multiple of the ranks, or accelerate would take gathered rows for its own padding."""
        return len(self.source) * self.source.rank.world_size

    def set_epoch(self, epoch: int) -> None:
        self.source.set_epoch(epoch)

    def __getitem__(self, ticket: Ticket | None) -> Any:
        if not isinstance(ticket, Ticket):
            raise UsageError(_NOT_DIVIDED if ticket is None else "Loop over the DataLoader itself.")
        if torch.utils.data.get_worker_info():
            self.source.share_budget(self._workers)
        gap = self._batches_before(ticket)
        if gap is None or self._batches is None:
            self.end_pass()
            gap, position = 0, ticket.position.after(ticket.step)
            self._batches = self.source.batches_from(position, ticket.rank, 0, AS_TENSORS)
        self._expected = None  # unless the batch comes
        batch = next(islice(self._batches, gap, None))
        self._expected = ticket._replace(step=ticket.step + self._workers)
        if self._expected.step >= ticket.step_count:
            self.end_pass()
        return batch

    def _batches_before(self, ticket: Ticket) -> int | None:
        """Count those of the running pass, or return None if that will not get to it soon."""
        if not self._expected or self._expected._replace(step=ticket.step) != ticket:
            return None
        gap, other_lane = divmod(ticket.step - self._expected.step, self._workers)
        return gap if 0 <= gap <= _MOST_DISCARDED and not other_lane else None

    def end_pass(self) -> None:
        batches, self._batches = self._batches, None
        if batches:
            batches.close()


class TorchLoader(Resumable, DataLoader):
    """What `Loader.to_dataloader` returns. It shares that loader's position."""

    def __init__(self, dataset: TicketDataset, **options: Any) -> None:
        # Lightning makes a copy for predicting, with samplers of its own.
        options = {name: value for name, value in options.items() if name not in _OURS}
        sampler = TicketSampler(dataset.source, max(1, options.get("num_workers", 0)))
        every_rank = EveryRankSampler(sampler, batch_size=1, drop_last=False)
        super().__init__(dataset, batch_sampler=every_rank, collate_fn=_only, **options)
        object.__setattr__(self, "sampler", sampler)  # a DataLoader refuses both kinds at once
        self._source = dataset.source

    @property
    def _index_sampler(self) -> Any:
        return self.sampler

    def __iter__(self) -> Iterator[Any]:
        """Give the next epoch's batches, or the rest of those that a loaded state has begun.

        Examples
        --------
        >>> loader = chunkflow.open_dataset("data.h5").batches(4).to_dataloader()
        >>> [batch["id"] for batch in loader]
        [tensor([0, 1, 2, 3]), tensor([4, 5])]
        """
        # Either begins only with its first batch, as Lightning sets the epoch after this call.
        if self.num_workers or self.pin_memory:
            return self._source.follow(self._through_torch, self.sampler.workers)
        return self._source.next_pass(AS_TENSORS)

    def _through_torch(self, position: Position) -> Batches:
        self.sampler.position = position
        try:
            yield from super().__iter__()
        finally:
            self.dataset.end_pass()


def to_dataloader(source: BatchSource, options: dict[str, Any]) -> TorchLoader:
    if taken := [name for name in _OURS if options.get(name) is not None]:
        raise UsageError(
            f"to_dataloader takes no {listing(taken)}, as the loader makes the batches. Give "
            "batch_size, shuffle, drop_last, weights or a transform to batches()."
        )
    if not options.get("in_order", True):
        raise UsageError("With in_order=False, timing would decide the order. Leave it out.")
    if options.get("generator") is None:
        # Each pass would draw from PyTorch's own, and so change dropout after a resume.
        seed = (torch.initial_seed() + source.rank.number) % 2**63
        options["generator"] = torch.Generator().manual_seed(seed)
    return TorchLoader(TicketDataset(source, max(1, options["num_workers"])), **options)


def _only(batches: list[Any]) -> Any:
    return batches[0]
