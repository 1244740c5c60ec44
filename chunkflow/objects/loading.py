"""The `load` function."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from chunkflow.base.errors import UsageError, listing
from chunkflow.io.locations import AccessOptions, StorageOptions
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.model.tree import is_saved_root
from chunkflow.objects.lazy_source import LazySource
from chunkflow.objects.merging import GroupValue, merge_into
from chunkflow.objects.places import find_place
from chunkflow.objects.reads import RecordReads
from chunkflow.sources import Locations


def load(
    source: "Locations",
    root: str | None = None,
    into: Any = None,
    *,
    memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
    allow_outside: bool = False,
    storage_options: StorageOptions = None,
) -> Any:
    """Return what `save` was given, or any source as dicts of arrays and DataFrames.

    Parameters
    ----------
    source
        Anything that `open_dataset` opens.
    root
        A saved root, or the path of a group or array. It may go on into a saved root's keys. By
        default: the root that was saved without a name, or else all that the source holds.
    into
        An object or dict to load into, which is returned. Parameters and buffers keep their
        identity, device and type.
    memory_budget
        The most to hold beside the result.
    allow_outside, storage_options
        As for `open_dataset`.

    Returns
    -------
    Any
        The objects, or `into`.

    Raises
    ------
    SourceError
        The source is missing or cannot be read.
    UnknownNameError
        The root names nothing.

    Examples
    --------
    >>> root = chunkflow.save({"step": 3, "rate": 0.5}, "run.zarr")
    >>> chunkflow.load("run.zarr")
    {'step': 3, 'rate': 0.5}
    >>> chunkflow.load("data.h5", "id")
    array([0, 1, 2, 3, 4, 5])
    """
    reads = RecordReads(ledger_of(memory_budget), Counter())
    access = AccessOptions.of(storage_options, allow_outside=allow_outside)
    with closing(LazySource(source, access)) as parts:
        value = find_place(parts, root, reads).value(reads, dict if into is None else GroupValue)
        if into is None:
            return value
        if root is None and isinstance(value, GroupValue):
            _require_a_root(parts, list(value), into)
    merge_into(into, value)
    return into


def _require_a_root(parts: LazySource, names: list[str], into: Any) -> None:
    """Refuse to add whole roots to an object, and leave all that it has as it was."""
    own = into if isinstance(into, Mapping) else [n for n in dir(into) if not n.startswith("_")]
    if own and not any(name in own for name in names):
        roots = [name for name in names if is_saved_root(parts.around(name, deep=False), name)]
        if roots:
            raise UsageError(
                f"{parts.location} has the roots {listing(map(repr, roots))}, and into= has "
                'nothing by those names. Choose one with root=, or add them all with root="".'
            )
