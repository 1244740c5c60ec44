"""The errors that a user or a file can cause. Each message gives the cause and the remedy."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from chunkflow.base.text import as_lines, one_line


class ChunkflowError(Exception):
    """Base of every error that a user or a file can cause."""

    def __str__(self) -> str:
        """A message may quote names from a stranger's file."""
        return as_lines(Exception.__str__(self).split("\n"))


class UsageError(ChunkflowError, ValueError):
    """An argument is wrong, whatever the data; or a dataset is used after it was closed."""


class UnknownNameError(ChunkflowError, KeyError):
    """A column, group or pattern names nothing in the data."""


class RowError(ChunkflowError, IndexError):
    """A row number lies outside the dataset."""


class BudgetError(ChunkflowError):
    """The job does not fit the memory budget."""


class SourceError(ChunkflowError):
    """A file or store cannot be read, or holds something that cannot be carried."""


class DamageError(SourceError):
    """Some values cannot be read, though the rest of their source may be sound."""


class TargetError(ChunkflowError):
    """A store or file cannot be written where it was asked for."""


class RemoteError(ChunkflowError):
    """Remote storage fails. Unlike a `SourceError`, this says nothing about the data."""


class DeniedError(RemoteError):
    """Remote storage refuses the credentials, or there are none."""


class ClusterError(ChunkflowError):
    """A Dask cluster cannot be reached, or cannot do a job."""


class MissingPackageError(ChunkflowError, ImportError):
    """An optional package is not installed."""


class ChunkflowWarning(UserWarning):
    """The call has worked, and its result may not be what was meant."""


def warn(message: str) -> None:
    """Warn from the user's own line, however deep in chunkflow the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "chunkflow":
        frame, level = frame.f_back, level + 1
    warnings.warn(one_line(message), ChunkflowWarning, stacklevel=level)


@contextmanager
def needing(feature: str, package: str) -> Iterator[None]:
    """Explain the failure of an import in this block."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise MissingPackageError(
            f"{feature} needs {package}, which is not installed. Run `pip install {package}`."
        ) from None


def listing(items: Iterable[object], most: int = 12) -> str:
    """Join items for a message, counting those past the first `most`."""
    words = [one_line(str(item)) for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def counted(number: int, noun: str) -> str:
    """Say "1 row" or "2,000 rows"."""
    ending = "" if number == 1 else "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{ending}"
