"""The progress bar."""

import sys
import threading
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

    console = Console(stderr=True)
    if not (console.is_interactive or console.is_jupyter):
        yield _in_lines(title, total)
        return
    amounts: list[str | progress.ProgressColumn] = [progress.MofNCompleteColumn(), unit]
    if unit == "bytes":
        amounts = [progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()]
    with progress.Progress(
        title,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        *amounts,
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        # What the user prints goes above the bar, unless it is meant for a file.
        redirect_stdout=_is_terminal(sys.stdout),
    ) as bar:
        yield partial(bar.advance, bar.add_task("", total=total))


def _in_lines(title: str, total: int) -> Advance:
    """A log cannot be redrawn, so it gets a line for each tenth."""
    lock, done = threading.Lock(), 0

    def advance(amount: int) -> None:
        nonlocal done
        with lock:
            before, done = done, min(total, done + amount)
            if total and 10 * done // total > 10 * before // total:
                print(f"{title}: {100 * done // total}%", file=sys.stderr, flush=True)

    return advance


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()
