"""Opening a source as a dataset or a tree."""

from collections.abc import Iterable
from os import PathLike
from typing import TYPE_CHECKING

from chunkflow.base.errors import UsageError, warn
from chunkflow.base.hints import deferred
from chunkflow.base.patterns import unknown_name
from chunkflow.dataset.choosing import check_readable, choose_columns, reachable
from chunkflow.dataset.dataset import Dataset
from chunkflow.dataset.lifetime import Lifetime
from chunkflow.dataset.origins import Origin, sources_of
from chunkflow.dataset.xarray_views import labels_of, to_datatree
from chunkflow.io.locations import DEFAULT_CACHE_SIZE, AccessOptions, StorageOptions
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.model.attributes import values_of
from chunkflow.model.tree import Group, Source, Unreadable
from chunkflow.reading.table import Table
from chunkflow.sources import Locations, expand, open_source
from chunkflow.transforms.episodes import episode_columns
from chunkflow.transforms.joining.options import JoinOptions

if TYPE_CHECKING:
    from xarray import DataTree
else:
    DataTree = deferred("xarray:DataTree")


def open_dataset(
    source: "Locations",
    group: str | None = None,
    columns: str | Iterable[str] | None = None,
    memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
    *,
    allow_outside: bool = False,
    storage_options: StorageOptions = None,
    cache_dir: str | PathLike[str] | None = None,
    cache_size: int | str = DEFAULT_CACHE_SIZE,
    sort: bool | str | None = None,
    stack: bool = False,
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
        rows, but for coordinates of other dimensions; their lengths must then agree.
    memory_budget
        The most to hold for the cache, shuffle windows and prefetch together.
    allow_outside
        Let an HDF5 file's links and virtual or external data lead outside its folder.
    storage_options
        For a source that is a URL, as fsspec takes it.
    cache_dir, cache_size
        A local folder that keeps chunks of remote sources for all runs, and the most to keep there.
    sort
        The order of several sources. By default, the natural order of their paths, with a warning
        if that is not a list's order. True: the same, with no warning. False: the list's order.
        The name of a column: by each source's first value of it.
    stack
        Make each source one row. Its scalars become columns.

    Returns
    -------
    Dataset
        The columns. Close it, or use `with`, to free the files at once.

    Raises
    ------
    SourceError
        The source is missing or cannot be read.
    UnknownNameError
        The group or a column names nothing.

    Examples
    --------
    >>> with chunkflow.open_dataset("data.h5", memory_budget="64MiB") as ds:
    ...     len(ds), ds.columns
    (6, ['id', 'x'])
    """
    ledger = ledger_of(memory_budget)
    access = AccessOptions.of(storage_options, cache_dir, cache_size, allow_outside=allow_outside)
    joining = JoinOptions.of(sort, stack, group)
    paths = expand(source, access, joining.sort)
    opened = open_source(paths, access, joining)
    path = _find_group(opened, group)
    leaves = choose_columns(opened, path, columns)
    arrays = {name: leaf.array for name, leaf in leaves.items()}
    table = Table.of(opened.location, arrays, ledger, files=opened.files)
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
    labels = labels_of(opened, reachable(opened, path), leaves, is_whole=columns is None)
    sources = sources_of(opened, path, next(iter(leaves.values())))
    rows, lifetime = range(table.length), Lifetime(opened.location, opened.handles)
    origin = Origin(paths, access, joining, path, frozenset(arrays))
    return Dataset(table, rows, attrs, labels, sources, is_shuffled, episodes, lifetime, [origin])


def open_datatree(
    source: "Locations",
    *,
    allow_outside: bool = False,
    storage_options: StorageOptions = None,
    cache_dir: str | PathLike[str] | None = None,
    cache_size: int | str = DEFAULT_CACHE_SIZE,
    sort: bool | str | None = None,
    stack: bool = False,
) -> "DataTree":
    """Open a whole hierarchy as lazy Dask arrays, with their values as they are stored.

    Parameters
    ----------
    source, allow_outside, storage_options, cache_dir, cache_size, sort, stack
        As for `open_dataset`.

    Returns
    -------
    xarray.DataTree
        A node for each group, and a variable for each array.

    Raises
    ------
    SourceError
        The source is missing, or some of it cannot be read.

    Examples
    --------
    >>> chunkflow.open_datatree("data.h5")["x"].shape
    (6, 2)
    """
    access = AccessOptions.of(storage_options, cache_dir, cache_size, allow_outside=allow_outside)
    opened = open_source(source, access, JoinOptions.of(sort, stack))
    nodes = {path: node for path, node in opened.nodes.items() if isinstance(node, Unreadable)}
    check_readable(opened, nodes, "Convert it with skip_unreadable=True to leave them out.")
    return to_datatree(opened)


def _find_group(source: Source, group: str | None) -> str:
    if group is not None and not isinstance(group, str):
        raise UsageError(f"group must be a path, not {group!r}. Did you mean columns=?")
    name = (group or "").strip("/")
    path = source.resolve(name)
    if path in source.arrays:
        raise UsageError(f"{group!r} is an array, not a group. Open it with columns=[{name!r}].")
    if node := source.nodes.get(name if path is None else path):
        check_readable(source, {name: node}, "Choose another group.")
    if path is None or not isinstance(source.nodes[path], Group):
        raise unknown_name(group, source.groups, "group")
    return path
