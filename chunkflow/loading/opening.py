"""Opening a source as a dataset or a tree."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

from chunkflow.errors import SourceError, UsageError, counted, listing
from chunkflow.loading.dataset import Dataset
from chunkflow.loading.table import Table
from chunkflow.loading.views import to_datatree
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.patterns import as_patterns, select, unknown_name
from chunkflow.storage.arrays import Array, Source
from chunkflow.storage.sources import open_source

if TYPE_CHECKING:
    import xarray

T = TypeVar("T")

_SETS_SHOWN = 12


def open_dataset(
    source: str | os.PathLike[str],
    group: str | None = None,
    columns: str | Iterable[str] | None = None,
    memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
) -> Dataset:
    """Open arrays that share their first axis, without reading their values.

    Parameters
    ----------
    source
        A Zarr store, an HDF5 file, or a `.npy` or `.npz` file.
    group
        The group to open. A column's name is its path from there.
    columns
        Names of arrays or groups, or globs such as "*_train". By default, every array that has
        rows; their lengths must then agree.
    memory_budget
        The most to hold for the cache, shuffle windows and prefetch together.
    """
    ledger = ledger_of(memory_budget)
    opened = open_source(source)
    path = _find_group(opened, group)
    arrays = _choose_columns(opened, path, columns)
    _check_lengths(opened, arrays)
    table = Table(opened.location, arrays, ledger)
    return Dataset(table, range(table.length), opened.read_attributes(path))


def open_datatree(source: str | os.PathLike[str]) -> "xarray.DataTree":
    """Open a whole hierarchy as lazy Dask arrays, with their values as they are stored."""
    opened = open_source(source)
    _check_readable(opened, opened.refused, "Convert it with exclude= to leave them out.")
    return to_datatree(opened)


def _find_group(source: Source, group: str | None) -> str:
    if group is not None and not isinstance(group, str):
        raise UsageError(f"group must be a path, not {group!r}. Did you mean columns=?")
    path = (group or "").strip("/")
    if path in source.arrays:
        raise UsageError(f"{group!r} is an array, not a group. Open it with columns=[{path!r}].")
    if path in source.refused:
        _check_readable(source, {path: source.refused[path]}, "Choose another group.")
    if path not in source.groups:
        raise unknown_name(group, source.groups, "group")
    return path


def _below(group: str, members: Mapping[str, T]) -> dict[str, T]:
    prefix = f"{group}/" if group else ""
    return {p.removeprefix(prefix): member for p, member in members.items() if p.startswith(prefix)}


def _choose_columns(
    source: Source, group: str, columns: str | Iterable[str] | None
) -> dict[str, Array]:
    arrays, refused = _below(group, source.arrays), _below(group, source.refused)
    names = [*arrays, *refused]
    if columns is not None:
        patterns = as_patterns(columns, "columns")
        for name in (pattern.strip("/") for pattern in patterns):
            if name in arrays and not arrays[name].shape:
                raise UsageError(
                    f"{name!r} is a scalar, so it has no rows. Read it with open_datatree."
                )
        names = [name for pattern in patterns for name in select(names, pattern, "column")]
    unreadable = {name: refused[name] for name in names if name in refused}
    _check_readable(source, unreadable, "Choose the other arrays with columns= or group=.")
    return {name: arrays[name] for name in names if arrays[name].shape}


def _check_readable(source: Source, refused: Mapping[str, str], remedy: str) -> None:
    if refused:
        found = listing(f"{path!r} ({reason})" for path, reason in refused.items())
        raise SourceError(
            f"{source.location} holds things that chunkflow cannot read: {found}. {remedy}"
        )


def _check_lengths(source: Source, arrays: Mapping[str, Array]) -> None:
    by_length: dict[int, list[str]] = defaultdict(list)
    for name, array in arrays.items():
        by_length[array.shape[0]].append(name)
    if not by_length:
        raise UsageError(
            f"No array with rows was chosen in {source.location}. See what it holds with "
            "`chunkflow info`."
        )
    if len(by_length) > 1:
        sets = sorted(by_length.items(), reverse=True)
        lines = [
            f"  {counted(length, 'row')}: {listing(names)}" for length, names in sets[:_SETS_SHOWN]
        ]
        if len(sets) > _SETS_SHOWN:
            lines.append(f"  and {counted(len(sets) - _SETS_SHOWN, 'other length')}")
        raise UsageError(
            f"The columns of a dataset need one length, and those in {source.location} differ. "
            "These line up:\n" + "\n".join(lines) + "\n"
            f"Choose a set, as in columns={sets[0][1][:_SETS_SHOWN]}, or a group with group=."
        )
