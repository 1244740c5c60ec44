"""The `add_columns` function."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from chunkflow.base.errors import TargetError, UsageError, counted, listing
from chunkflow.base.patterns import lineage
from chunkflow.base.sizes import KiB, MiB
from chunkflow.cluster.connection import ClientChoice, connection_of
from chunkflow.conversion.compression import check_compression
from chunkflow.conversion.convert import Settings, readable_part
from chunkflow.conversion.plan import plan_conversion
from chunkflow.conversion.selection import dataset_of
from chunkflow.conversion.storing import for_matrices
from chunkflow.formats import anndata, netcdf
from chunkflow.formats.meaning.axes import Axes, dimensions_of
from chunkflow.io.locations import AccessOptions, Location, StorageOptions
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.model.arrays import Array
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import objects
from chunkflow.model.tree import Group, Leaf, Source, child, name_of, parent_of
from chunkflow.plans.layout import Wish
from chunkflow.sources import open_source
from chunkflow.store.spec.names import quoted, unquoted
from chunkflow.store.write.amendment import require_our_store
from chunkflow.store.write.target import undo_broken_swap
from chunkflow.transforms.decoding.frames import as_text
from chunkflow.transforms.matrices import with_matrices_as_groups
from chunkflow.writing.batches import flattened
from chunkflow.writing.computing import (
    in_parts,
    is_known,
    lazy_arrays,
    needs_parts,
    scratch_parts,
    with_default_client,
)
from chunkflow.writing.editor import Editor
from chunkflow.writing.given import leaf_of, source_of

_LEAST_CHUNK_NBYTES, _MOST_CHUNK_NBYTES = 16 * KiB, 4 * MiB
_OF_CELLS = {"obs": "obs", "obsm": "obs", "layers": "obs", "var": "var", "varm": "var"}
"""The frame whose rows each part of an AnnData has."""


def add_columns(
    store: "Location",
    columns: Mapping[str, Any],
    overwrite: bool = False,
    client: "ClientChoice" = None,
    *,
    memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
    compression: str | None = "auto",
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Add arrays to a finished store: all of them or, whatever stops it, none.

    Parameters
    ----------
    store
        A store that chunkflow wrote.
    columns
        By name, a Dask, NumPy or xarray array or a list, with a value for each row in the store's
        order. What several Dask arrays share is computed once.
    overwrite
        Replace a column of the same name.
    client
        A Dask client, or a scheduler's address, whose workers compute and write. By default, Dask's
        own default client if there is one, and else threads.
    memory_budget, compression, progress, storage_options
        As for `convert`.

    Raises
    ------
    UsageError
        An array has another length than the store's rows, or cannot be stored.
    TargetError
        A name is taken, or the store cannot be changed.
    ChunkflowError
        Computing has raised an error, which is the cause of this one.

    Examples
    --------
    >>> report = chunkflow.convert("data.h5", "data.zarr")
    >>> ds = chunkflow.open_dataset("data.zarr")
    >>> chunkflow.add_columns("data.zarr", {"total": ds["x"].sum(axis=1) + ds["id"]})
    >>> chunkflow.open_dataset("data.zarr").take([0, 5])["total"]
    array([2., 7.])
    """
    ledger, path = (
        ledger_of(memory_budget),
        AccessOptions.of(storage_options).locate(store).resolve(),
    )
    given = source_of({n: leaf_of(n, own) for n, own in flattened(columns, "columns").items()}, {})
    settings = Settings(
        ledger, connection_of(client), progress, compression=check_compression(compression)
    )
    settings = with_default_client(settings, given)
    undo_broken_swap(path)
    if not require_our_store(path):
        raise TargetError(
            f"{path} is no finished store. Check the path, or convert the data first."
        )
    with ExitStack() as held:
        editor = held.enter_context(Editor(path, extends=True))
        stored = held.enter_context(closing(open_source(path)))
        replaced = _replaced(editor, stored, given, overwrite)
        known = {
            p: a
            for p, a in given.arrays.items()
            if p not in lazy_arrays(given) or is_known(lazy_arrays(given)[p])
        }
        chunks = _chunks(stored, known)  # which refuses a wrong length before anything is computed
        if needs_parts(
            given,
            lambda: plan_conversion(given, chunks, {}, "none", ledger, uploads=False),
            settings,
        ):
            writer = held.enter_context(scratch_parts(editor.site_with_scratch, [], settings))
            given = in_parts(given, writer, settings)
        given = readable_part(given, settings)
        chunks = for_matrices(given, _chunks(stored, given.arrays), are_chunks=True)
        leaves = {p: _fitted(stored, p, n) for p, n in given.nodes.items() if isinstance(n, Leaf)}
        ready = with_matrices_as_groups(replace(given, nodes=given.nodes | leaves), ledger.limit)
        nodes = {p: ready.nodes[p] for top in leaves for p in ready.below(top)}
        editor.is_netcdf = netcdf.has_dimensions(stored.nodes)
        editor.write(nodes, settings, chunks, replaced)
        _note(editor, stored, leaves)
        editor.commit()


def _replaced(editor: Editor, stored: Source, given: Source, overwrite: bool) -> list[str]:
    taken = [path for path in given.arrays if path in stored.arrays]
    editor.require_free(path for path in given.arrays if path not in taken)
    if taken and not overwrite:
        raise TargetError(
            f"{stored.location} has {listing(map(repr, taken))} already. Choose another name, or "
            "replace it with overwrite=True or --overwrite."
        )
    for path in taken:
        is_part = dataset_of(stored, path) != path or not stored.arrays[path].shape
        if is_part or path in stored.source_rows or given.arrays[path].form.shown_axes:
            raise TargetError(
                f"{path!r} of {stored.location} cannot be replaced: only a dense column can, and "
                "not the one of the source's row numbers. Choose another name."
            )
    return taken


def _beside(stored: Source, path: str, array: Array) -> list[Leaf]:
    """Return the arrays whose rows a new one has."""
    named = [
        node
        for node in _leaves(stored, "")
        if dimensions_of(node.array)[:1] == dimensions_of(array)[:1] != (None,)
    ]
    found = _of_cells(stored, path) or named or _with_rows(stored, path)
    fitting = [leaf for leaf in found if leaf.array.shape[:1] == array.shape[:1]]
    if not array.shape or (found and not fitting):
        lengths = " or ".join(counted(n, "row") for n in sorted({n.array.shape[0] for n in found}))
        raise UsageError(
            f"{path!r} has the shape {array.shape}, and {stored.location} has {lengths or 'rows'}. "
            "Give a value for each. To keep only a subset, convert that to a store of its own."
        )
    moved = {dimensions_of(leaf.array)[0] for leaf in _leaves(stored, "") if leaf.is_shuffled}
    if later := moved.intersection(dimensions_of(array)[1:]) - {None}:
        raise UsageError(
            f"{path!r} needs the shuffled dimension {listing(later)} first. Transpose it."
        )
    return fitting


def _leaves(source: Source, top: str) -> Iterator[Leaf]:
    nodes = map(source.nodes.__getitem__, source.below(top) if top in source.nodes else ())
    return (node for node in nodes if isinstance(node, Leaf) and node.array.shape)


def _with_rows(stored: Source, path: str) -> list[Leaf]:
    axes, paths = Axes(stored), {node: path for path, node in stored.nodes.items()}
    groups = reversed(lineage(path)[:-1])
    found = ([n for n in _leaves(stored, group) if axes.has_rows(paths[n])] for group in groups)
    return next(filter(None, found), [])


def _of_cells(stored: Source, path: str) -> list[Leaf]:
    if "" not in anndata.roots(stored):
        return []
    if not (frame := _OF_CELLS.get(parent_of(path), "obs" * (path == "X"))):
        raise UsageError(
            f"{stored.location} is an AnnData, which has no place for {path!r}. Name it "
            f"'obs/{name_of(path)}', or put it in {listing(list(_OF_CELLS)[1:])}."
        )
    return list(_leaves(stored, child(frame, anndata.index_of(stored.nodes[frame]))))


def _chunks(stored: Source, arrays: Mapping[str, Array]) -> dict[str, Wish]:
    """Have chunks end where those of the other columns do, if that gives them a fair size."""
    found: dict[str, Wish] = {}
    for path, array in arrays.items():
        widest = max(_beside(stored, path, array), key=lambda n: n.array.nbytes, default=None)
        rows = widest.array.grain[0] if widest else 0
        if 0 < (nbytes := rows * array.sizes.row_nbytes) <= _MOST_CHUNK_NBYTES and all(array.shape):
            found[path] = rows * max(1, _LEAST_CHUNK_NBYTES // nbytes)
    return {path: wish for path, wish in found.items() if not arrays[path].form.shown_axes}


def _fitted(stored: Source, path: str, leaf: Leaf) -> Leaf:
    """Give a new array the dimensions and marks of those that it goes with."""
    beside, array = _beside(stored, path, leaf.array), leaf.array
    names = dimensions_of(array)
    twins = {dimensions_of(n.array) for n in beside if n.array.shape == array.shape}
    if len(twins) == 1 and not array.dimension_names:
        (names,) = twins
    firsts = (n.array.dimension_names[0] for n in beside if n.array.dimension_names)
    array.dimension_names = (next(firsts, names[0]), *names[1:])
    old = stored.nodes.get(path, Leaf(array=array))
    own = {
        n: old.attributes[n]
        for n in netcdf.bookkeeping(old)
        if n in old.attributes and netcdf.is_scale(old)
    }
    leaf = replace(
        leaf,
        attributes=leaf.attributes | (own or _scale_links(stored, array)),
        is_shuffled=any(n.is_shuffled for n in beside),
    )
    if "" in anndata.roots(stored) and not array.form.shown_axes:
        return anndata.marked(replace(leaf, array=as_text(array)))
    return leaf


def _scale_links(stored: Source, array: Array) -> dict[str, Attribute]:
    """They make it a variable of netCDF's again, once it is exported."""
    name, links = netcdf.SCALE_LINKS[0], dict[tuple[str | None, int], bytes]()
    for leaf in _leaves(stored, ""):
        if netcdf.scales_listed(leaf) and (fields := leaf.attributes[name].fields()):
            form, items = fields[()]
            links |= dict(
                zip(
                    zip(dimensions_of(leaf.array), leaf.array.shape, strict=True),
                    items.flat,
                    strict=False,
                )
            )
    axes = list(zip(dimensions_of(array), array.shape, strict=True))
    if not all(axis[0] and axis in links for axis in axes):
        return {}
    return {name: Attribute.of(form, objects(map(links.__getitem__, axes), (len(axes),)))}


def _note(editor: Editor, stored: Source, leaves: Mapping[str, Leaf]) -> None:
    """Have `verify`, a `Writer` and AnnData know of the new columns."""
    record = editor.record()
    record["added"] = quoted(list(dict.fromkeys([*stored.record.get("added", ()), *leaves])))
    if growing := [path for path in unquoted(record.get("columns", [])) if path in stored.arrays]:
        rows = stored.arrays[growing[0]].shape[:1]
        alike = (path for path, leaf in leaves.items() if leaf.array.shape[:1] == rows)
        record["columns"] = quoted(list(dict.fromkeys([*growing, *alike])))
    for frame in {"obs", "var"} if "" in anndata.roots(stored) else ():
        new = (
            name_of(path)
            for path in leaves
            if parent_of(path) == frame and path not in stored.nodes
        )
        index, names = anndata.index_of(stored.nodes[frame]), anndata.columns_of(stored, frame)
        order = {"column-order": anndata.frame_marks(index, [*names, *new])["column-order"]}
        editor.set_attributes(frame, Group(attributes=order), order)
