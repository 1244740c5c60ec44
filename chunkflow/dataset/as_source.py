"""A dataset as the source of a conversion: Dask arrays of its values as a store has them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkflow.base.patterns import free_name
from chunkflow.dataset.dividing import groups_of
from chunkflow.dataset.origins import Origin
from chunkflow.dataset.row_values import episodes_of
from chunkflow.dataset.views import to_dask
from chunkflow.dataset.xarray_views import ViewMetadata, variables_of
from chunkflow.formats import anndata, netcdf
from chunkflow.memory.ledger import Ledger
from chunkflow.model.arrays import Array
from chunkflow.model.assigned import ComputedArray, PartNumbers
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import (
    Bytes,
    Codes,
    Form,
    MaybeText,
    Sparse,
    Text,
    Values,
    form_of,
    objects,
)
from chunkflow.model.stacked import StackedArray
from chunkflow.model.tree import Group, Handle, Leaf, Node, Source, Unreadable
from chunkflow.plans.rows import Rows, is_ascending
from chunkflow.plans.sequences import stretches
from chunkflow.reading.boxes import block_nbytes
from chunkflow.reading.table import Table
from chunkflow.transforms.decoding.cells import with_cells_decoded
from chunkflow.transforms.decoding.frames import FrameColumn
from chunkflow.transforms.episodes import EPISODE_NAMES, is_episode_column
from chunkflow.writing.given import (
    array_in_memory,
    described,
    lazy_array,
    source_of,
    with_plain_dates,
)

_NUMBERS_AT_ONCE = 2**16


def as_source(
    table: Table,
    rows: Rows,
    labels: ViewMetadata,
    handles: Sequence[Handle],
    ledger: Ledger,
    *,
    attributes: Mapping[str, Any],
    is_shuffled: bool,
) -> Source:
    forms = {n: array.form for n, array in (table.arrays | labels.others).items()}
    if (arrays := {n: _as_stored(array) for n, array in table.arrays.items()}) != table.arrays:
        plain = Table.of(table.location, arrays, table.ledger, table.span, table.files)
        table = replace(plain, counter=table.counter)
    labels = labels._replace(others={name: _as_stored(own) for name, own in labels.others.items()})
    most_nbytes = block_nbytes(min(ledger.limit, table.ledger.limit))
    returns_to_chunks = table.has_samples or not is_ascending(rows)
    nodes: dict[str, Node] = {}
    for name, (dimensions, view, own) in variables_of(table, rows, labels, handles).items():
        form = forms.get(name) or forms[netcdf.NON_COORDINATE_PREFIX + name]
        lazy = to_dask(
            replace(view, scan_nbytes=0 if returns_to_chunks else None, block_rows=None),
            most_nbytes,
        )
        array, is_column = lazy_array(name, lazy, form), name in table.columns
        array.dimension_names = dimensions[: len(array.shape)]
        leaf = Leaf(array=array, is_shuffled=is_shuffled and is_column)
        leaf.is_episodes = EPISODE_NAMES in own and len(array.shape) == 1
        described(leaf, own)
        nodes |= _spelled_out(name, array, leaf) or {name: with_plain_dates(leaf)}
    source = source_of(nodes, netcdf.shown(dict(attributes), labels.is_netcdf))
    return replace(source, location=table.location, files=list(table.files))


def _as_stored(array: Array) -> Array:
    """Return one whose values reach Dask as a store has them, and not as the user gets them."""
    if type(array.form) in (Form, Sparse):
        return array
    stacked = StackedArray.of([array], array.shape)
    stacked.form = Bytes() if array.dtype.hasobject else Form(array.dtype)
    return stacked


def _spelled_out(path: str, array: ComputedArray, leaf: Leaf) -> dict[str, Node]:
    """Return a categorical or a nullable column as AnnData stores it, and else nothing."""
    if isinstance(form := array.form, Codes):
        codes, names = replace(array, form=form_of(form.dtype)), array_in_memory(path, form.names)
        return FrameColumn(codes, None, names, is_shuffled=leaf.is_shuffled).nodes(path)
    if not isinstance(form, MaybeText):
        return {}
    mask = array.lazy.map_blocks(_is_missing, dtype=bool)
    values = lazy_array(path, array.lazy.map_blocks(_blanked, dtype=object), Text())
    column = FrameColumn(values, lazy_array(path, mask, form_of(mask.dtype)))
    return column._replace(is_shuffled=leaf.is_shuffled).nodes(path)


def _is_missing(items: Values) -> Values:
    return np.reshape([item == MaybeText.missing for item in items.flat], items.shape).astype(bool)


def _blanked(items: Values) -> Values:
    return objects((b"" if item == MaybeText.missing else item for item in items.flat), items.shape)


def with_breaks(source: Source, table: Table, rows: Rows, episodes: Sequence[Array]) -> Source:
    """Add a column of stretches, where the numbers of episodes no longer show each end."""
    columns = [name for name, node in source.nodes.items() if is_episode_column(node)]
    if not columns or table.span or table.has_samples:
        return source
    starts, _ = stretches(rows, groups_of(table, rows, episodes, None))
    shown = [episodes_of(table.columns[name].array, rows) for name in columns]
    if len(starts) == len(stretches(range(len(rows)), shown)[0]):
        return source
    name = free_name("stretch", source.nodes)
    numbers = PartNumbers.of(name, [*starts.tolist(), len(rows)])
    return replace(source, nodes=source.nodes | {name: Leaf(array=numbers, is_episodes=True)})


def with_genes(source: Source, origin: Origin, count: int) -> Source:
    """Make cells a whole AnnData again, with the genes and notes of their first source."""
    if anndata.encoding_of(source.nodes[""]) != "anndata" or not origin.joining.decodes:
        return source
    import dask.array

    first, nodes = origin.reopen(as_root=True), dict(source.nodes)
    tops = (top for top in (*anndata.OF_GENES, "uns") if top in first.nodes)
    for top in (top for top in tops if not top.startswith("raw") or "raw" in nodes):
        paths = (path for path in first.below(top) if path not in first.source_rows)
        nodes |= {p: first.nodes[p] for p in paths if not isinstance(first.nodes[p], Unreadable)}
    index = anndata.index_of(first.nodes["obs"])
    nodes["obs"] = Group(attributes={"_index": Attribute(index)})
    if f"obs/{index}" not in nodes:
        numbers = dask.array.arange(count, chunks=_NUMBERS_AT_ONCE).map_blocks(
            _as_text, dtype=object
        )
        nodes[f"obs/{index}"] = Leaf(array=lazy_array(index, numbers, Text()))
    record = {"readings": [{"decode": True, "row_axis": 0}]}
    whole = replace(source, nodes=nodes, handles=first.handles, record=record)
    return with_cells_decoded(whole, may_lift=False)


def _as_text(numbers: Values) -> Values:
    return objects((b"%d" % number for number in numbers.tolist()), numbers.shape)
