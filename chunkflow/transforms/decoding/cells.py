"""AnnData and 10x Genomics files as today's AnnData, with each sparse matrix one array."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from chunkflow.base.errors import SourceError
from chunkflow.base.patterns import lineage
from chunkflow.formats import anndata
from chunkflow.formats.anndata import encoding_of
from chunkflow.model.sparse import SparseArray
from chunkflow.model.stacked import pieces
from chunkflow.model.tree import Group, Leaf, Node, Source, Unreadable, child, parent_of
from chunkflow.transforms.decoding.cf import retyped
from chunkflow.transforms.decoding.frames import as_text, column_at
from chunkflow.transforms.matrices import with_matrices
from chunkflow.transforms.pruning import rooted_at, with_replaced


def with_cells_decoded(source: Source, *, may_lift: bool) -> Source:
    """`may_lift` makes the only matrix of a 10x file its root."""
    groups = anndata.tenx_groups(source)
    source = with_replaced(source, {p: anndata.tenx_as_anndata(source, p) for p in groups})
    if may_lift and len(groups) == 1 and source.members[""] == groups:
        nodes = rooted_at(source, groups[0])
        nodes[""] = replace(
            nodes[""], attributes=source.nodes[""].attributes | nodes[""].attributes
        )
        source = replace(source, nodes=nodes)
    refused = {p: why for p, node in source.nodes.items() if (why := anndata.version_refusal(node))}
    if "" in refused:
        raise SourceError(f"Cannot decode {source.location}: {refused['']}.")
    source = with_replaced(source, {p: {p: Unreadable(reason=why)} for p, why in refused.items()})
    roots = anndata.roots(source)
    members = (path for root in roots for path in source.members[root])
    absent = [path for path in members if encoding_of(source.nodes[path]) == "null"]
    source = with_replaced(source, {path: {} for path in absent})
    of_genes = {child(root, name) for root in roots for name in (*anndata.OF_GENES, "uns")}
    source = with_matrices(source, [p for p in source.groups if of_genes.isdisjoint(lineage(p))])
    frames = (path for root in roots for path in frames_of(source, root))
    source = with_replaced(source, {path: _modern_frame(source, path) for path in frames})
    return replace(source, nodes=source.nodes | dict(_marks(source, roots)))


def frames_of(source: Source, root: str) -> list[str]:
    paths = [child(root, name) for name in ("obs", *anndata.MATRICES)]
    paths += [
        path
        for name in ("obsm", "varm", "raw/varm")
        for path in source.members.get(child(root, name), ())
        if encoding_of(source.nodes[path]) == "dataframe"
    ]
    return [path for path in paths if isinstance(source.nodes.get(path), Group)]


def _modern_frame(source: Source, frame: str) -> dict[str, Node]:
    node, names = source.nodes[frame], anndata.columns_of(source, frame)
    index = anndata.index_of(node)
    nodes: dict[str, Node] = {
        frame: Group(attributes=node.attributes | anndata.frame_marks(index, names))
    }
    for path in (path for name in (index, *names) if (path := child(frame, name)) in source.nodes):
        column = column_at(source, path)
        nodes |= column.nodes(path) if column else {p: source.nodes[p] for p in source.below(path)}
    return nodes


def _marks(source: Source, roots: list[str]) -> Iterator[tuple[str, Node]]:
    """Yield what older releases left unmarked. A shuffle keeps its order in `uns`."""
    for root in roots:
        if (uns := child(root, "uns")) not in source.nodes:
            yield uns, Group(attributes=anndata.marks("dict"))
        for path in source.below(root):
            node, name = source.nodes[path], path[len(root) :].lstrip("/")
            if encoding_of(node):
                continue
            if type(node) is Group:
                encoding = {"": "anndata", "raw": "raw"}.get(name, "dict")
                yield path, replace(node, attributes=node.attributes | anndata.marks(encoding))
            elif isinstance(node, Leaf) and node.array.shape and not node.array.form.shown_axes:
                text = as_text(node.array)
                yield path, anndata.marked(node if text is node.array else retyped(node, text))


def as_columns(source: Source) -> Source:
    """Make one array of each categorical and nullable column, as a dataset has them."""
    found: dict[str, Mapping[str, Node]] = {}
    for path, node in source.nodes.items():
        is_inside = parent_of(path) in found  # as the nullable categories of a categorical
        if isinstance(node, Group) and not is_inside and (column := column_at(source, path)):
            leaf = Leaf(array=column.as_one_array(path), is_shuffled=column.is_shuffled)
            found[path] = {path: leaf}
        elif isinstance(node, Leaf) and any(map(_is_by_column, pieces(node.array))):
            found[path] = {path: Unreadable(reason=_BY_COLUMN)}
    return with_replaced(source, found)


_BY_COLUMN = (
    "it is compressed by columns (CSC), so no row can be read alone; convert it with decode=True, "
    "which transposes it"
)


def _is_by_column(array: object) -> bool:
    return isinstance(array, SparseArray) and array.is_by_column
