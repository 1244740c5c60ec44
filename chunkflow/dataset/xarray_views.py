"""Datasets and trees as xarray would open their source, before it decodes them."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from chunkflow.base.patterns import free_name
from chunkflow.dataset.views import BLOCK_NBYTES, DaskSource, to_dask
from chunkflow.formats import netcdf
from chunkflow.formats.meaning.axes import Axes
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Dates, Sparse
from chunkflow.model.tree import Group, Leaf, Link, Node, Source, child, name_of, parent_of
from chunkflow.plans.dimensions import name_dimensions
from chunkflow.plans.regions import Shape
from chunkflow.plans.rows import Rows, as_array, is_run
from chunkflow.reading.table import Table

if TYPE_CHECKING:
    import xarray

Attributes = dict[str, Any]
Dimensions = list[str | None]


class ViewMetadata(NamedTuple):
    """What a dataset's view has beside the columns' values."""

    attributes: dict[str, Attributes]
    """Those of each column, and of each of the others."""
    others: dict[str, Array]
    """The variables that are no columns."""
    dimensions: dict[str, tuple[str | None, ...]]
    """The names that the axes of those have from the data."""
    coordinates: list[str]
    is_netcdf: bool
    is_decoded: bool

    def with_plain(self, columns: Collection[str]) -> "ViewMetadata":
        """Add columns that have no attributes, in place of any variables of their names."""
        others = {name: array for name, array in self.others.items() if name not in columns}
        return self._replace(attributes=self.attributes | {n: {} for n in columns}, others=others)

    def of_columns(self, columns: Collection[str]) -> "ViewMetadata":
        """Keep only what columns have. Other variables belong to one source's rows."""
        attributes = {name: self.attributes.get(name, {}) for name in columns}
        return ViewMetadata(attributes, {}, {}, [], self.is_netcdf, self.is_decoded)


def labels_of(
    source: Source,
    group: Mapping[str, Node],
    columns: Mapping[str, Leaf],
    *,
    is_whole: bool,
    is_decoded: bool,
) -> ViewMetadata:
    """Chosen columns keep their coordinates, as in xarray. A whole group keeps every variable."""
    axes, homes = Axes(source), {node: path for path, node in source.nodes.items()}
    paths = [homes[leaf] for leaf in columns.values() if leaf in homes]
    names = {name for path in paths for name in axes.dimensions[path]} - {None}
    own = {own for path in paths for own in axes.coordinates_of(path)}
    own |= {p for p in axes.coordinates if names.issuperset(axes.dimensions[p])}
    others = {
        name: node
        for name, node in group.items()
        if isinstance(node, Leaf) and name not in columns and homes[node] not in source.source_rows
        if homes[node] in own or (is_whole and names)
    }
    is_netcdf = netcdf.has_dimensions(source.nodes)
    return ViewMetadata(
        {name: _attributes(leaf, is_netcdf) for name, leaf in {**columns, **others}.items()},
        {name: leaf.array for name, leaf in others.items()},
        {name: axes.dimensions[homes[leaf]] for name, leaf in others.items()},
        [name for name, leaf in others.items() if homes[leaf] in own and not is_whole],
        is_netcdf,
        is_decoded,
    )


def _attributes(node: Node, is_netcdf: bool) -> Attributes:
    attributes = netcdf.as_xarray_reads(node, is_netcdf)
    is_dates = isinstance(node, Leaf) and isinstance(node.array.form, Dates)
    return {n: v for n, v in attributes.items() if not (is_dates and n in ("units", "calendar"))}


def to_xarray(
    table: Table, rows: Rows, attributes: Attributes, labels: ViewMetadata
) -> "xarray.Dataset":
    import xarray

    # Many of xarray's methods need all variables in the same blocks of rows.
    forms = (array.form for array in table.arrays.values())
    filled = sum(f.width * f.shown_dtype.itemsize for f in forms if isinstance(f, Sparse))
    chunks = max(1, BLOCK_NBYTES // max(1, table.chunk_rows * (table.row_nbytes + filled)))
    span = (table.span,) if table.span else ()
    firsts = {(array.dimension_names or [None])[0] for array in table.arrays.values()}
    first = next(iter(firsts)) if len(firsts) == 1 else None
    lazy, declared, with_rows = {}, {}, set()
    for name, array in (table.arrays | labels.others).items():
        given = _declared(name, array)
        across = [
            axis
            for axis, own in enumerate(labels.dimensions.get(name, ()))
            if own and own in firsts
        ]
        if name in table.columns or (across == [0] and array.shape[0] == table.length):
            step = table.columns[name].block_rows if name in table.columns else table.chunk_rows
            source = DaskSource(array, rows, step, span, is_dense=True)
            lazy[name] = to_dask(source, chunks * table.chunk_rows)
            declared[name] = [first, *given[1:]]
            with_rows.add(name)
        elif not across:
            lazy[name], declared[name] = to_dask(DaskSource(array, None, 1, is_dense=True)), given
        elif len(across) == 1 and array.shape[across[0]] == table.length and not span:
            key = slice(rows.start, rows.start + len(rows)) if is_run(rows) else as_array(rows)
            lazy[name] = to_dask(DaskSource(array, None, 1))[(*[slice(None)] * across[0], key)]
            declared[name] = [first if own in firsts else own for own in given]
    shapes = {
        n: (len(rows), *a.shape[1 + len(span) :]) if n in with_rows else a.shape
        for n, a in lazy.items()
    }
    names = _in_one_group(shapes, declared)
    if span:  # the rows of a sequence take the place of the table's
        outer = free_name("sequence", {*lazy, *chain.from_iterable(names.values())})
        names |= {name: (outer, *names[name]) for name in with_rows}
    shown = {name: _without_prefix(name, lazy) for name in lazy}
    variables = {shown[n]: (names[n], lazy[n], labels.attributes[n]) for n in lazy}
    view = xarray.Dataset(variables, attrs=netcdf.shown(attributes, labels.is_netcdf))
    view = xarray.decode_cf(view) if labels.is_decoded else view  # for the coordinates
    return view.set_coords([shown[name] for name in labels.coordinates if name in lazy])


def _declared(name: str, array: Array) -> Dimensions:
    rank = len(array.shape) + len(array.form.shown_axes)
    given = (*(array.dimension_names or ())[: len(array.shape)], *[None] * rank)
    return [own or f"{name}_{axis}" for axis, own in enumerate(given[:rank])]


def _in_one_group(
    shapes: Mapping[str, Shape], declared: Mapping[str, Dimensions]
) -> dict[str, tuple[str, ...]]:
    """Name the axes of arrays from any groups as those of one group."""
    flat = {name: name.replace("/", "\N{DIVISION SLASH}") for name in shapes}
    named = name_dimensions(
        {flat[n]: shapes[n] for n in shapes}, {flat[n]: declared[n] for n in shapes}
    )
    return {name: named[flat[name]] for name in shapes}


def _without_prefix(name: str, taken: Mapping[str, object]) -> str:
    plain = name.removeprefix(netcdf.NON_COORDINATE_PREFIX)
    return name if plain in taken else plain


def to_datatree(source: Source) -> "xarray.DataTree":
    import xarray

    is_netcdf = netcdf.has_dimensions(source.nodes)
    reached = {path: source.resolve(path) for path in source.nodes}
    paths = {_variable_path(source, p): own for p, own in reached.items() if own in source.arrays}
    arrays = {path: source.arrays[own] for path, own in paths.items()}
    shapes = {path: array.shape for path, array in arrays.items()}
    declared = {path: array.dimension_names for path, array in arrays.items()}
    names = name_dimensions(shapes, declared, source.groups, as_tree=True)
    variables: dict[str, dict[str, Any]] = {group: {} for group in source.groups}
    for path, array in arrays.items():
        lazy = to_dask(DaskSource(array, None, 1))
        attributes = _attributes(source.nodes[paths[path]], is_netcdf)
        variables[parent_of(path)][name_of(path)] = (names[path], lazy, attributes)
    trees: dict[str, xarray.DataTree] = {}
    for group in reversed(source.groups):
        members = (path for path in source.members[group] if path in trees)
        children = {_child_name(name_of(path)): trees.pop(path) for path in members}
        attributes = _attributes(source.nodes[group], is_netcdf)
        trees[group] = xarray.DataTree(xarray.Dataset(variables[group], attrs=attributes), children)
    return trees[""]


def _variable_path(source: Source, path: str) -> str:
    plain = child(parent_of(path), name_of(path).removeprefix(netcdf.NON_COORDINATE_PREFIX))
    return path if isinstance(source.nodes.get(plain), Group | Leaf | Link) else plain


def _child_name(name: str) -> str:
    """xarray would take these for steps of a path."""
    return name.replace(".", "%2E") if name in (".", "..") else name
