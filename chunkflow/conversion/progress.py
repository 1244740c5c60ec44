"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def progress_bar(total_nbytes: int, show: bool | None) -> Iterator[Callable[[int], None]]:
    """Yield the function that advances the bar. With `show` None, only a terminal gets one."""
    if show is None:
        show = sys.stderr is not None and sys.stderr.isatty()
    if not show:
        yield lambda nbytes: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        "Converting",
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        yield partial(bar.advance, bar.add_task("", total=total_nbytes))
