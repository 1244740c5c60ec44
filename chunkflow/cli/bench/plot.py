"""Drawing throughput and hit rate against the budget."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

from chunkflow.base.errors import BudgetError, UsageError, needing
from chunkflow.base.sizes import MiB, format_size
from chunkflow.cli.bench.trials import Epoch, Setup
from chunkflow.io.durability import explaining_errors

with needing("--plot", "matplotlib"):
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

_SUFFIXES = (".png", ".svg", ".pdf")
_POINTS = 6


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES or not path.parent.is_dir():
        raise UsageError(
            f"--plot takes a {', '.join(_SUFFIXES)} file in a folder that exists, not {path}."
        )


def sweep(setup: Setup, budget: int, nbytes: int) -> Iterator[tuple[int, Epoch]]:
    """Yield a second epoch for budgets that double, up to one that holds all or is too large."""
    free = psutil.virtual_memory().available
    largest = min(max(budget, min(4 * budget, free // 2)), max(3 * nbytes, 8 * MiB))
    for halvings in reversed(range(_POINTS)):
        with suppress(BudgetError):
            size = max(1, largest >> halvings)
            _, later = islice(setup.epochs(setup.open(size)), 2)
            yield size, later


def draw(epochs: dict[int, Epoch], path: Path) -> None:
    figure = Figure(figsize=(7, 5), layout="constrained")
    speed, hits = figure.subplots(2, sharex=True)
    places = range(len(epochs))
    speed.plot(places, [epoch.rate for epoch in epochs.values()], "o-")
    speed.set(title="An epoch after the first", ylabel="Rows a second")
    speed.set_ylim(0, 1.1 * speed.get_ylim()[1])
    speed.yaxis.set_major_formatter(EngFormatter())
    hits.plot(places, [epoch.hit_rate for epoch in epochs.values()], "o-", clip_on=False)
    hits.set(xlabel="Memory budget", ylabel="Hit rate", ylim=(0, 1.05))
    hits.set_xticks(places, list(map(format_size, epochs)))
    hits.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (speed, hits):
        axes.grid(alpha=0.3)
    with explaining_errors(path):
        figure.savefig(path, dpi=120)
