"""Datasets and trees as xarray would open their source, before it decodes them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from chunkflow.base.patterns import free_name
from chunkflow.dataset.views import View, to_dask
from chunkflow.formats import netcdf
from chunkflow.formats.meaning.axes import Axes
from chunkflow.memory.ledger import Ledger
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Dates, Sparse
from chunkflow.model.tree import Group, Handle, Leaf, Link, Node, Source, child, name_of, parent_of
from chunkflow.plans.dimensions import name_dimensions
from chunkflow.plans.regions import Shape
from chunkflow.plans.rows import Rows, spelled_out
from chunkflow.reading.boxes import block_rows_for_all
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


class Variable(NamedTuple):
    """One that xarray has yet to decode."""

    dimensions: tuple[str, ...]
    view: View
    attributes: Attributes


def variables_of(
    table: Table, rows: Rows, labels: ViewMetadata, handles: Sequence[Handle]
) -> dict[str, Variable]:
    """Return a view of each column, and of what goes with them."""
    firsts = {(array.dimension_names or [None])[0] for array in table.arrays.values()}
    first = next(iter(firsts)) if len(firsts) == 1 else None
    views, declared, with_rows = {}, {}, set(table.columns)
    for name, array in (table.arrays | labels.others).items():
        given = declared[name] = _declared(name, array)
        dimensions = enumerate(labels.dimensions.get(name, ()))
        across = [axis for axis, own in dimensions if own and own in firsts]
        if name in table.columns:
            views[name], given[0] = View.of(table, name, rows, handles), first
        elif across == [0] and array.shape[0] == table.length:
            beside = Table.of(table.location, {name: array}, table.ledger, table.span)
            views[name] = View.of(replace(beside, counter=table.counter), name, rows, handles)
            given[0] = first
            with_rows.add(name)
        elif not across:
            views[name] = View.of_array(table.location, array, table.ledger, handles, table.counter)
        elif len(across) == 1 and array.shape[across[0]] == table.length and not table.span:
            view = View.of_array(table.location, array, table.ledger, handles, table.counter)
            views[name] = view.narrowed((*[slice(None)] * across[0], spelled_out(rows)))
            declared[name] = [first if own in firsts else own for own in given]
    shapes = {
        n: (len(rows), *v.shape[1 + bool(table.span) :]) if n in with_rows else v.shape
        for n, v in views.items()
    }
    names = _in_one_group(shapes, declared)
    if table.span:  # the rows of a sequence take the place of the table's
        outer = free_name("sequence", {*views, *chain.from_iterable(names.values())})
        names |= {name: (outer, *names[name]) for name in with_rows}
    # Many of xarray's methods need all variables in the same blocks of rows.
    forms = (array.form for array in table.arrays.values())
    filled = sum(f.width * f.shown_dtype.itemsize for f in forms if isinstance(f, Sparse))
    block_rows = block_rows_for_all(table, filled)
    views |= {name: replace(views[name], block_rows=block_rows) for name in with_rows}
    return {
        _without_prefix(name, views): Variable(names[name], view, labels.attributes[name])
        for name, view in views.items()
    }


def to_xarray(
    variables: Mapping[str, Variable], attributes: Attributes, labels: ViewMetadata
) -> "xarray.Dataset":
    import xarray

    view = xarray.Dataset(_lazy(variables), attrs=netcdf.shown(attributes, labels.is_netcdf))
    view = xarray.decode_cf(view) if labels.is_decoded else view  # for the coordinates
    shown = (_without_prefix(name, labels.attributes) for name in labels.coordinates)
    return view.set_coords([name for name in shown if name in variables])


def _lazy(variables: Mapping[str, Variable]) -> dict[str, tuple[Any, ...]]:
    return {
        name: (dimensions, to_dask(replace(view, is_dense=True)), attributes)
        for name, (dimensions, view, attributes) in variables.items()
    }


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


def groups_of(
    source: Source, ledger: Ledger, groups: Collection[str], *, as_tree: bool
) -> dict[str, tuple[dict[str, Variable], Attributes]]:
    """Return the variables and attributes of some groups. A tree needs names that agree in all."""
    is_netcdf = netcdf.has_dimensions(source.nodes)
    reached = {path: source.resolve(path) for path in source.nodes}
    paths = {_variable_path(source, p): own for p, own in reached.items() if own in source.arrays}
    arrays = {path: source.arrays[own] for path, own in paths.items()}
    shapes = {path: array.shape for path, array in arrays.items()}
    declared = {path: array.dimension_names for path, array in arrays.items()}
    names = name_dimensions(shapes, declared, source.groups, as_tree=as_tree)
    variables: dict[str, dict[str, Variable]] = {group: {} for group in groups}
    for path in (path for path in arrays if parent_of(path) in variables):
        view = View.of_array(source.location, arrays[path], ledger, source.handles)
        attributes = _attributes(source.nodes[paths[path]], is_netcdf)
        variables[parent_of(path)][name_of(path)] = Variable(names[path], view, attributes)
    return {g: (variables[g], _attributes(source.nodes[g], is_netcdf)) for g in groups}


def to_datatree(source: Source, ledger: Ledger) -> "xarray.DataTree":
    import xarray

    trees: dict[str, xarray.DataTree] = {}
    groups = groups_of(source, ledger, source.groups, as_tree=True)
    for group, (variables, attributes) in reversed(groups.items()):
        members = (path for path in source.members[group] if path in trees)
        children = {child_name(name_of(path)): trees.pop(path) for path in members}
        trees[group] = xarray.DataTree(xarray.Dataset(_lazy(variables), attrs=attributes), children)
    return trees[""]


def _variable_path(source: Source, path: str) -> str:
    plain = child(parent_of(path), name_of(path).removeprefix(netcdf.NON_COORDINATE_PREFIX))
    return path if isinstance(source.nodes.get(plain), Group | Leaf | Link) else plain


def child_name(name: str) -> str:
    """xarray would take these for steps of a path."""
    return name.replace(".", "%2E") if name in (".", "..") else name
