"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

Advance = Callable[[int], None]
"""Told of each number of bytes that is done."""


@contextmanager
def progress_bar(title: str, total_nbytes: int, show: bool | None) -> Iterator[Advance]:
    """Yield the function that advances the bar. With `show` None, only a terminal gets one."""
    if show is None:
        show = sys.stderr is not None and sys.stderr.isatty()
    if not show:
        yield lambda nbytes: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        title,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        yield partial(bar.advance, bar.add_task("", total=total_nbytes))
