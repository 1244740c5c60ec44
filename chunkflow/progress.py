"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TextIO

Advance = Callable[[int], None]
"""Told of each amount of work that is done."""


@contextmanager
def progress_bar(
    title: str, total: int, show: bool | None, unit: str = "bytes"
) -> Iterator[Advance]:
    """Yield the function that advances the bar. With `show` None, only a terminal gets one."""
    if not (_is_terminal(sys.stderr) if show is None else show):
        yield lambda amount: None
        return
    from rich import progress
    from rich.console import Console

    amounts: list[str | progress.ProgressColumn] = [progress.MofNCompleteColumn(), unit]
    if unit == "bytes":
        amounts = [progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()]
    with progress.Progress(
        title,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        *amounts,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        # What the user prints goes above the bar, unless it is meant for a file.
        redirect_stdout=_is_terminal(sys.stdout),
    ) as bar:
        yield partial(bar.advance, bar.add_task("", total=total))


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()
