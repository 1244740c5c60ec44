"""The `add_columns` function."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from chunkflow.base.errors import TargetError, listing
from chunkflow.cluster.connection import ClientChoice, connection_of
from chunkflow.conversion.compression import check_compression
from chunkflow.conversion.convert import Settings, readable_part
from chunkflow.conversion.plan import plan_conversion
from chunkflow.conversion.selection import dataset_of
from chunkflow.conversion.storing import for_matrices
from chunkflow.formats import anndata, netcdf
from chunkflow.io.locations import AccessOptions, Location, StorageOptions
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.model.tree import Group, Leaf, Source, name_of, parent_of
from chunkflow.sources import open_source
from chunkflow.store.spec.names import quoted, unquoted
from chunkflow.store.write.amendment import require_our_store
from chunkflow.store.write.target import undo_broken_swap
from chunkflow.transforms.matrices import with_matrices_as_groups
from chunkflow.transforms.pruning import with_replaced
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
from chunkflow.writing.fitting import Fitting, is_categorical
from chunkflow.writing.given import leaf_of, source_of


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
    ledger, compression = ledger_of(memory_budget), check_compression(compression)
    columns = flattened(columns, "columns")
    given = source_of({name: leaf_of(name, _plain(name, own)) for name, own in columns.items()}, {})
    settings = Settings(ledger, connection_of(client), progress, compression=compression)
    settings = with_default_client(settings, given)
    undo_broken_swap(path := AccessOptions.of(storage_options).locate(store).resolve())
    if not require_our_store(path):
        raise TargetError(f"{path} is no finished store. Check the path, or convert the data.")
    with ExitStack() as held:
        editor = held.enter_context(Editor(path, extends=True))
        stored = held.enter_context(closing(open_source(path)))
        fitting, taken = Fitting(stored), _taken(editor, stored, columns, overwrite)
        unknown = {name for name, array in lazy_arrays(given).items() if not is_known(array)}
        # This refuses a wrong length before anything is computed.
        chunks = fitting.chunks({n: own for n, own in given.arrays.items() if n not in unknown})
        for name, own in columns.items():
            fitting.require_same_labels(name, own)
        plan = partial(plan_conversion, given, chunks, {}, "none", ledger, uploads=False)
        if needs_parts(given, plan, settings):
            writer = held.enter_context(scratch_parts(editor.site_with_scratch, [], settings))
            given = in_parts(given, writer, settings)
        given = readable_part(given, settings)
        chunks = for_matrices(given, fitting.chunks(given.arrays), are_chunks=True)
        leaves = {name: node for name, node in given.nodes.items() if isinstance(node, Leaf)}
        fitted = {name: fitting.nodes(name, leaf, columns[name]) for name, leaf in leaves.items()}
        ready = with_matrices_as_groups(with_replaced(given, fitted), ledger.limit)
        editor.is_netcdf = netcdf.has_dimensions(stored.nodes)
        nodes = {path: ready.nodes[path] for name in columns for path in ready.below(name)}
        editor.write(nodes, settings, chunks, _replaced(stored, ready, taken))
        _note(editor, stored, fitting, leaves)
        editor.commit()


def _plain(name: str, given: Any) -> Any:
    """Its codes stand for a categorical until it is fitted."""
    return getattr(given, "array", given).codes if is_categorical(name, given) else given


def _taken(editor: Editor, stored: Source, names: Collection[str], overwrite: bool) -> list[str]:
    """Return the columns that the store has. AnnData spells some of those as groups."""
    nodes = {name: stored.nodes[name] for name in names if name in stored.nodes}
    taken = [n for n, node in nodes.items() if isinstance(node, Leaf) or anndata.encoding_of(node)]
    editor.require_free(name for name in names if name not in taken)
    if taken and not overwrite:
        raise TargetError(
            f"{stored.location} has {listing(map(repr, taken))} already. Choose another name, or "
            "replace it with overwrite=True or --overwrite."
        )
    return taken


def _replaced(stored: Source, ready: Source, taken: list[str]) -> list[str]:
    for name in taken:
        is_alike = set(stored.below(name)) == set(ready.below(name))
        is_scalar = name in stored.arrays and not stored.arrays[name].shape
        if (
            not is_alike
            or is_scalar
            or dataset_of(stored, name) != name
            or name in stored.source_rows
        ):
            raise TargetError(
                f"{name!r} of {stored.location} cannot be replaced by that. A column takes one of "
                "its kind: dense, sparse or categorical. A scalar, a field of a compound and the "
                "source's row numbers take none. Choose another name."
            )
    return [path for name in taken for path in stored.below(name)]


def _note(editor: Editor, stored: Source, fitting: Fitting, leaves: Mapping[str, Leaf]) -> None:
    """Have `verify`, a `Writer` and AnnData know of the new columns."""
    record = editor.record()
    record["added"] = quoted(list(dict.fromkeys([*stored.record.get("added", ()), *leaves])))
    if growing := [path for path in unquoted(record.get("columns", [])) if path in stored.arrays]:
        rows = stored.arrays[growing[0]].shape[:1]
        alike = (path for path, leaf in leaves.items() if leaf.array.shape[:1] == rows)
        record["columns"] = quoted(list(dict.fromkeys([*growing, *alike])))
    new = [
        path for path in leaves if path not in stored.nodes and fitting.root_of(path) is not None
    ]
    for frame in {parent_of(path) for path in new if name_of(parent_of(path)) in ("obs", "var")}:
        names = anndata.columns_of(stored, frame) + [
            name_of(p) for p in new if parent_of(p) == frame
        ]
        order = {"column-order": anndata.frame_marks("", names)["column-order"]}
        editor.set_attributes(frame, Group(attributes=order), order)
