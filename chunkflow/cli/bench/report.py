"""What `chunkflow bench` prints, a line as soon as it is known."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from chunkflow.base.errors import UsageError
from chunkflow.base.sizes import format_size
from chunkflow.cli.bench.advice import find_bottleneck, remedies
from chunkflow.cli.bench.mixing import open_labels, score_mixing
from chunkflow.cli.bench.trials import Epoch, Setup
from chunkflow.memory.budget import MemoryBudget

_ROW = "{:>10}{:>14}{:>10}{:>10}{:>12}{:>9}"
_HEADING = ("rows/s", "seconds", "hit rate", "read", "waiting")


def bench(
    setup: Setup, memory_budget: str, count: int, label: str | None, picture: Path | None
) -> Iterator[str]:
    if picture:
        from chunkflow.cli.bench import plot

        plot.check_picture(picture)
    budget = MemoryBudget(memory_budget).nbytes
    if not len(dataset := setup.open(budget)):
        raise UsageError("The dataset has no rows, so there is nothing to time.")
    labels = None if label is None else open_labels(setup, dataset, label, budget)
    yield f"{dataset}\n{setup.loader(dataset).explain()}\n\n{_ROW.format('epoch', *_HEADING)}"
    for number, last in enumerate(islice(setup.epochs(dataset), count)):
        yield _row(str(number), last)
    yield (
        f"\nPeak memory: {format_size(dataset.stats.peak_bytes)} of the budget. The process grew "
        f"by {format_size(last.growth)}."
    )
    if label and labels:
        mixing = score_mixing(setup, dataset, labels)
        yield from mixing.lines(label, shuffles=setup.batching["shuffle"])
    nbytes = dataset.nbytes
    del dataset  # what follows has the budget to itself
    bottleneck = find_bottleneck(last, partial(setup.rate_without_storage, budget))
    yield f"The bottleneck of the last epoch is {bottleneck.value}."
    yield from (f"  {remedy}" for remedy in remedies(bottleneck, setup, budget))
    if not setup.step_seconds:
        yield f"  A training step of over {_batch_time(setup, last)} would hide it. Try --step-ms."
    if picture:
        yield "\n" + _ROW.format("budget", *_HEADING)
        epochs = {}
        for size, epoch in plot.sweep(setup, budget, nbytes):
            epochs[size] = epoch
            yield _row(format_size(size), epoch)
        plot.draw(epochs, picture)
        yield f"Drew {picture}."


def _row(title: str, epoch: Epoch) -> str:
    speed = f"{epoch.rate:,.0f}", f"{epoch.seconds:.2f}"
    cache = f"{epoch.hit_rate:.0%}", format_size(epoch.bytes_read)
    return _ROW.format(title, *speed, *cache, f"{epoch.wait_seconds / epoch.seconds:.0%}")


def _batch_time(setup: Setup, epoch: Epoch) -> str:
    return f"{1000 * min(setup.batching['batch_size'], epoch.rows) / epoch.rate:,.2f} ms"
