"""Opening a source as a dataset or a tree."""

import glob
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import TYPE_CHECKING

from chunkflow.base.errors import UsageError, warn
from chunkflow.base.hints import deferred
from chunkflow.base.patterns import unknown_name
from chunkflow.conversion.gathering import matching_groups
from chunkflow.conversion.selection import gather_groups
from chunkflow.dataset.choosing import check_readable, choose_columns, reachable
from chunkflow.dataset.dataset import Dataset
from chunkflow.dataset.lifetime import Lifetime
from chunkflow.dataset.origins import Origin, sources_of
from chunkflow.dataset.xarray_views import labels_of, to_datatree
from chunkflow.formats.anndata import MATRIX_PARTS, has_cells
from chunkflow.formats.meaning.units import would_change
from chunkflow.io.locations import DEFAULT_CACHE_SIZE, AccessOptions, StorageOptions
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.model.attributes import values_of
from chunkflow.model.tree import Group, Leaf, Source, Unreadable, name_of, parent_of
from chunkflow.reading.table import Table
from chunkflow.sources import Locations, expand, open_source
from chunkflow.transforms.decoding.cells import as_columns
from chunkflow.transforms.episodes import episode_columns
from chunkflow.transforms.joining.options import JoinOptions
from chunkflow.transforms.row_axis import RowAxis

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
    source_index: str | None = None,
    decode: bool = False,
    row_axis: RowAxis = 0,
) -> Dataset:
    """Open arrays that share their first axis, without reading their values.

    Parameters
    ----------
    source
        A Zarr store, an HDF5 file, or a `.npy` or `.npz` file: a path, a URL or a zarr `Store`. A
        list or glob of them is joined along the rows.
    group
        The group to open. A column's name is its path from there. A glob such as "data/demo_*"
        joins sibling groups as episodes.
    columns
        Names of arrays or groups, or globs such as "*_train". By default, every array that has
        rows, but for coordinates of other dimensions; their lengths must then agree. "@label" and
        "x@gain" make a column of an attribute, which each source or episode has its own value of.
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
    source_index
        A name for a column that holds the number of each row's source.
    decode
        Follow the file's conventions. With CF's, values are those that xarray gives. AnnData and
        10x Genomics files have a row for each cell, and sparse matrices as columns.
    row_axis
        The axis of the samples, which is moved to the front: a number, a dimension's name, or a
        dict of those by column. It is -1 for MATLAB and Julia.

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
    joining = JoinOptions.of(sort, stack, group, decode, row_axis)
    paths = expand(source, access, joining.sort)
    opened = open_source(paths, access, joining)
    gather = joining.group if _names_episodes(opened, joining.group) else None
    if gather:
        opened, group = (
            gather_groups(opened, gather, "episodes"),
            _parent_of_matches(opened, gather),
        )
    opened = as_columns(opened) if decode else opened
    path = find_group(opened, group)
    leaves, model = choose_columns(opened, path, columns, source_index, is_decoded=bool(decode))
    arrays = {name: leaf.array for name, leaf in leaves.items()}
    table = Table.of(opened.location, arrays, ledger, files=opened.files)
    attrs = values_of(opened.nodes[path].attributes)
    for name, reason in opened.nodes[path].lost_attributes.items():
        warn(f"attrs lacks {name!r} of {opened.location}: {reason}.")
    own = {model, *leaves.values()}
    is_shuffled = any(leaf.is_shuffled for leaf in own)
    chosen = [path for path, node in opened.nodes.items() if node in own]
    episodes = [opened.arrays[path] for path in episode_columns(opened, chosen)]
    episodes += [
        leaf.array for leaf in opened.outer_episodes if leaf.array.shape == (table.length,)
    ]
    labels = labels_of(
        opened, reachable(opened, path), leaves, is_whole=columns is None, is_decoded=bool(decode)
    )
    sources = sources_of(opened, path, model)
    rows, lifetime = range(table.length), Lifetime(opened.location, opened.handles)
    encoded = frozenset(() if decode else _encoded(opened, leaves))
    is_stacked = _has_whole_sources_as_rows(opened)
    origin = Origin(paths, access, joining, path, frozenset(arrays), encoded, is_stacked, gather)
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
    memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
) -> "DataTree":
    """Open a whole hierarchy as lazy Dask arrays, with their values as they are stored.

    Parameters
    ----------
    source, allow_outside, storage_options, cache_dir, cache_size, sort, stack, memory_budget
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
    ledger = ledger_of(memory_budget)
    opened = open_source(source, access, JoinOptions.of(sort, stack))
    nodes = {path: node for path, node in opened.nodes.items() if isinstance(node, Unreadable)}
    check_readable(opened, nodes, "Convert it with skip_unreadable=True to leave them out.")
    return to_datatree(opened, ledger)


def _names_episodes(source: Source, group: str) -> bool:
    return glob.has_magic(group) and source.resolve(group) is None


def _parent_of_matches(source: Source, pattern: str) -> str:
    return parent_of(matching_groups(source, pattern)[0])


def _encoded(source: Source, columns: Mapping[str, Leaf]) -> Iterator[str]:
    """Yield the columns that are packed, or are a part of one of AnnData's."""
    parts = (name_of(name) in ("codes", "values", "mask", *MATRIX_PARTS) for name in columns)
    is_of_cells = has_cells(source)
    for (name, leaf), is_part in zip(columns.items(), parts, strict=True):
        if would_change(leaf) or (is_part and is_of_cells):
            yield name


def _has_whole_sources_as_rows(source: Source) -> bool:
    ways = [selection.get("gather_as") for selection in source.record.get("selections", ())]
    return bool(source.record.get("join", {}).get("stack")) or ["rows"] in ways


def find_group(source: Source, group: str | None) -> str:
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
