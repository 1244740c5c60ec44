"""Opening a source as a dataset or a tree."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import TYPE_CHECKING

from chunkflow.errors import SourceError, UsageError, listing, warn
from chunkflow.loading.dataset import Dataset
from chunkflow.loading.table import Table
from chunkflow.loading.views import to_datatree, variable_attributes
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.patterns import as_patterns, select, unknown_name
from chunkflow.storage.alignment import by_length, describe_lengths, misaligned
from chunkflow.storage.arrays import Array
from chunkflow.storage.attributes import values_of
from chunkflow.storage.episodes import episode_columns
from chunkflow.storage.locations import DEFAULT_CACHE_SIZE, Access, StorageOptions
from chunkflow.storage.pandas import is_of_pandas
from chunkflow.storage.sources import Locations, open_source
from chunkflow.storage.tree import Group, Leaf, Link, Node, Source, Unreadable, child, name_of

if TYPE_CHECKING:
    import xarray

_NAMES_SHOWN = 12


def open_dataset(
    source: Locations,
    group: str | None = None,
    columns: str | Iterable[str] | None = None,
    memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
    *,
    allow_outside: bool = False,
    storage_options: StorageOptions = None,
    cache_dir: str | PathLike[str] | None = None,
    cache_size: int | str = DEFAULT_CACHE_SIZE,
) -> Dataset:
    """Open arrays that share their first axis, without reading their values.

    Parameters
    ----------
    source
        A Zarr store, an HDF5 file, or a `.npy` or `.npz` file: a path, a URL or a zarr `Store`. A
        list or glob of them is joined along the rows.
    group
        The group to open. A column's name is its path from there.
    columns
        Names of arrays or groups, or globs such as "*_train". By default, every array that has
        rows; their lengths must then agree.
    memory_budget
        The most to hold for the cache, shuffle windows and prefetch together.
    allow_outside
        Let an HDF5 file's links and virtual or external data lead outside its folder.
    storage_options
        For a source that is a URL, as fsspec takes it.
    cache_dir, cache_size
        A local folder that keeps chunks of remote sources for all runs, and the most to keep there.
    """
    ledger = ledger_of(memory_budget)
    access = Access.of(storage_options, cache_dir, cache_size, allow_outside=allow_outside)
    opened = open_source(source, access)
    path = _find_group(opened, group)
    leaves = _frame_columns(opened, path, columns) or _choose_columns(opened, path, columns)
    arrays = {name: leaf.array for name, leaf in leaves.items()}
    mismatches = {name: Unreadable(reason=why) for name, why in misaligned(arrays).items()}
    _check_readable(opened, mismatches, "Mend that source, or choose other arrays with columns=.")
    _check_lengths(opened, arrays)
    table = Table.of(opened.location, arrays, ledger, files=opened.files)
    column_attrs = {name: variable_attributes(leaf) for name, leaf in leaves.items()}
    attrs = values_of(opened.nodes[path].attributes)
    for name, reason in opened.nodes[path].lost_attributes.items():
        warn(f"attrs lacks {name!r} of {opened.location}: {reason}.")
    is_shuffled = any(leaf.is_shuffled for leaf in leaves.values())
    own = set(leaves.values())
    chosen = [path for path, node in opened.nodes.items() if node in own]
    episodes = [opened.arrays[path] for path in episode_columns(opened, chosen)]
    episodes += [
        leaf.array for leaf in opened.outer_episodes if leaf.array.shape == (table.length,)
    ]
    return Dataset(table, range(table.length), attrs, column_attrs, is_shuffled, episodes)


def open_datatree(
    source: Locations,
    *,
    allow_outside: bool = False,
    storage_options: StorageOptions = None,
    cache_dir: str | PathLike[str] | None = None,
    cache_size: int | str = DEFAULT_CACHE_SIZE,
) -> "xarray.DataTree":
    """Open a whole hierarchy as lazy Dask arrays, with their values as they are stored."""
    access = Access.of(storage_options, cache_dir, cache_size, allow_outside=allow_outside)
    opened = open_source(source, access)
    nodes = {path: node for path, node in opened.nodes.items() if isinstance(node, Unreadable)}
    _check_readable(opened, nodes, "Convert it with skip_unreadable=True to leave them out.")
    return to_datatree(opened)


def _find_group(source: Source, group: str | None) -> str:
    if group is not None and not isinstance(group, str):
        raise UsageError(f"group must be a path, not {group!r}. Did you mean columns=?")
    name = (group or "").strip("/")
    path = source.resolve(name)
    if path in source.arrays:
        raise UsageError(f"{group!r} is an array, not a group. Open it with columns=[{name!r}].")
    if node := source.nodes.get(name if path is None else path):
        _check_readable(source, {name: node}, "Choose another group.")
    if path is None or not isinstance(source.nodes[path], Group):
        raise unknown_name(group, source.groups, "group")
    return path


def _frame_columns(
    source: Source, group: str, columns: str | Iterable[str] | None
) -> dict[str, Leaf]:
    """Return those of a pandas frame, if the group is one or holds nothing else."""
    while not is_of_pandas(source.nodes[group]) and len(source.members[group]) == 1:
        (group,) = source.members[group]
    if not is_of_pandas(source.nodes[group]):
        frames = [path for path in source.below(group) if is_of_pandas(source.nodes[path])]
        if frames and columns is None:
            raise UsageError(
                f"{source.location} holds objects of pandas. Choose one with group=: "
                f"{listing(frames)}."
            )
        return {}
    from chunkflow.storage.pandas.columns import frame_columns

    below = {path: source.nodes[path] for path in source.below(group)}
    _check_readable(source, below, "Choose another group.")
    arrays = frame_columns(source, group)
    patterns = [""] if columns is None else as_patterns(columns, "columns")
    is_shuffled = any(isinstance(node, Leaf) and node.is_shuffled for node in below.values())
    return {
        name: Leaf(array=arrays[name], is_shuffled=is_shuffled)
        for pattern in patterns
        for name in select(arrays, pattern, "column")
    }


def _reachable(source: Source, group: str, prefix: str = "") -> dict[str, Node]:
    """Return what is under a group, by its name there. Each object comes once, links or not."""
    found: dict[str, Node] = {}
    seen: set[str] = set()
    tops = [(prefix, group)]
    for name, top in tops:  # grows as links are found
        stack = [(name, top)]
        while stack:
            name, path = stack.pop()
            if path in seen:
                continue
            seen.add(path)
            node = source.nodes[path]
            if isinstance(node, Link) and (target := source.resolve(path)) is not None:
                tops.append((name, target))
            elif isinstance(node, Leaf | Unreadable) or (isinstance(node, Link) and node.file):
                found[name] = node
            stack += [(child(name, name_of(m)), m) for m in reversed(source.members[path])]
    return found


def _choose_columns(
    source: Source, group: str, columns: str | Iterable[str] | None
) -> dict[str, Leaf]:
    # The old rows of a shuffled store are a column only for those who name them.
    unasked = [source.nodes[path] for path in source.source_rows]
    nodes = everything = {n: v for n, v in _reachable(source, group).items() if v not in unasked}
    if columns is not None:
        nodes = {}
        for pattern in as_patterns(columns, "columns"):
            name = pattern.strip("/")
            path = source.resolve(whole := child(group, name))
            if path is None and whole not in source.nodes:
                nodes |= {name: everything[name] for name in select(everything, pattern, "column")}
            elif path is None:
                nodes[name] = source.nodes[whole]
            elif path in source.arrays and not source.arrays[path].shape:
                raise UsageError(
                    f"{name!r} is a scalar, so it has no rows. Read it with open_datatree."
                )
            else:
                nodes |= _reachable(source, path, name)
    _check_readable(source, nodes, "Choose the other arrays with columns= or group=.")
    return {n: node for n, node in nodes.items() if isinstance(node, Leaf) and node.array.shape}


def _check_readable(source: Source, nodes: Mapping[str, Node], remedy: str) -> None:
    reasons = [
        f"{name!r} ({node.reason if isinstance(node, Unreadable) else f'its {node} leads nowhere'})"
        for name, node in nodes.items()
        if isinstance(node, Unreadable | Link)
    ]
    if reasons:
        raise SourceError(
            f"These parts of {source.location} cannot be read: {listing(reasons)}. {remedy}"
        )


def _check_lengths(source: Source, arrays: Mapping[str, Array]) -> None:
    sets = by_length(arrays)
    if not sets:
        raise UsageError(
            f"No array with rows was chosen in {source.location}. See what it holds with "
            "`chunkflow info`."
        )
    if len(sets) > 1:
        raise UsageError(
            f"The columns of a dataset need one length, and those in {source.location} differ. "
            f"These line up:\n{describe_lengths(sets)}\nChoose a set, as in "
            f"columns={sets[max(sets)][:_NAMES_SHOWN]}, or a group with group=."
        )
