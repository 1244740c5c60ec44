"""Train a recommender in PyTorch, on any number of ranks, with a checkpoint that resumes exactly.

    python examples/sample.py reviews.h5 && chunkflow convert reviews.h5 reviews.zarr
    torchrun --standalone --nproc-per-node 2 examples/train_recommender.py reviews.zarr run.pt

Stop it at any time. The same command goes on from the checkpoint, also with other numbers of ranks.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import chunkflow


class Recommender(nn.Module):
    """A rating from the texts of a review, a user and an item, and from their ids."""

    def __init__(self, ids=50_001, width=8):
        super().__init__()
        self.words = nn.EmbeddingBag(ids, width, padding_idx=0)
        self.ids = nn.EmbeddingBag(ids, width)
        self.rating = nn.Sequential(nn.Linear(7 * width, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, a, b, c, d, e, f, g):
        features = [*map(self.words, (a, d, e)), *map(self.ids, (b, c, f[:, None], g[:, None]))]
        return self.rating(torch.cat(features, 1)).squeeze(1)


def inputs_and_target(batch):
    return [batch[name] for name in "abcdefg"], batch["h"]


def train(store, checkpoint, epochs, stop_after):
    ds = chunkflow.open_dataset(store, memory_budget="256MiB")
    loader = ds.batches(128, shuffle=True, dtypes={"h": "float32"}, transform=inputs_and_target)
    batches = loader.to_torch()
    torch.manual_seed(0)
    model = Recommender()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts = {"model": model, "optimizer": optimizer, "batches": batches}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    together = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    is_first = not dist.is_initialized() or dist.get_rank() == 0

    def save():
        if is_first:  # any rank's state serves them all
            draft = checkpoint.with_suffix(".new")
            torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
            draft.replace(checkpoint)

    steps = 0
    for epoch in range(batches.epoch, epochs):
        for inputs, target in batches:
            loss = nn.functional.mse_loss(together(*inputs), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps += 1
            if is_first:
                print(f"epoch {epoch}: loss {loss.item():.4f}")
            if steps % 5 == 0:
                save()
            if steps == stop_after:
                return
        save()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--stop-after", type=int, metavar="STEPS", help="as if it were killed")
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    train(**vars(parser.parse_args()))
    if dist.is_initialized():
        dist.destroy_process_group()
