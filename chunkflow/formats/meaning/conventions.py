"""The relations between arrays that a file format lays down. Finding them reads no values."""

from collections.abc import Collection, Iterable

import numpy as np

from chunkflow.formats.anndata import MATRICES, OF_GENES, index_of
from chunkflow.formats.meaning.axes import Axes
from chunkflow.formats.meaning.relations import Need, Relations, digest_below, digest_of_text
from chunkflow.formats.meaning.units import scales_of, unit_of
from chunkflow.formats.pandas import CATEGORIES, SEARCH_INDEXES, is_pandas_table, table_facts
from chunkflow.model.tree import Source, child, name_of, parent_of, plain_attribute, text_attribute
from chunkflow.plans.regions import whole

# Of SciPy and all who follow it (AnnData, 10x Genomics, BIOM), of MATLAB, and of Julia.
_SPARSE_MARKS = ({"indptr", "indices"}, {"row", "col", "shape"}, {"ir", "jc"}, {"colptr", "rowval"})
_SPARSE_PARTS = {"data", "shape", "nzval"}.union(*_SPARSE_MARKS)
_SPARSE_ENCODINGS = ("csr_matrix", "csc_matrix", "coo_matrix")
# Of AnnData, and of Seurat.
_CATEGORICALS = (("codes", "categories"), ("values", "levels"))


def add_conventions(relations: Relations, source: Source) -> None:
    for path in source.groups:
        group = _Group(source, path)
        for add in (_sparse, _categorical, _anndata, _contacts, _loom, _nwb, _pandas):
            add(relations, group)


class _Group:
    """A group, with its members by name."""

    def __init__(self, source: Source, path: str) -> None:
        self.source, self.path = source, path
        self.names = set(map(name_of, source.members[path]))
        self.encoding = text_attribute(source.nodes[path], "encoding-type")

    def arrays(self, *names: str) -> list[str]:
        """Return those at and below some members."""
        tops = (top for name in names if (top := child(self.path, name)) in self.source.nodes)
        return [
            path for top in tops for path in self.source.below(top) if path in self.source.arrays
        ]

    def lengths(self, paths: Iterable[str]) -> set[int]:
        return {length for path in paths for length in self.source.arrays[path].shape[:1]}

    def need(self, label: str, name: str) -> Need:
        return Need(label, child(self.path, name))


def _sparse(relations: Relations, group: _Group) -> None:
    if group.encoding in _SPARSE_ENCODINGS or any(marks <= group.names for marks in _SPARSE_MARKS):
        parts = group.arrays(*_SPARSE_PARTS & group.names)
        offsets = group.lengths(group.arrays("indptr", "jc", "colptr"))
        shape = np.ravel(plain_attribute(group.source.nodes[group.path], "shape") or [])
        # Of a matrix in coordinates, only the values of `shape` have the lengths.
        others = () if offsets else group.lengths(group.source.arrays)
        lengths = {*group.lengths(parts), *(count - 1 for count in offsets), *shape[:1], *others}
        relations.add_tie(parts, "a part of a sparse matrix", lengths)
        relations.tables.update(group.arrays("features", "genes", "gene_names"))
    elif group.encoding == "awkward-array":
        parts = group.arrays(*group.names)
        rows = plain_attribute(group.source.nodes[group.path], "length")
        relations.add_tie(parts, "a part of a nested array", {*group.lengths(parts), rows})


def _categorical(relations: Relations, group: _Group) -> None:
    for codes, names in _CATEGORICALS:
        if {codes, names} <= group.names or (group.encoding, names) == (
            "categorical",
            "categories",
        ):
            relations.tables.update(group.arrays(names))
            relations.add_need(group.arrays(codes), Need("the categories", group.path, _categories))
    if name_of(group.path) == "__categories":  # AnnData 0.7
        for name in group.names:
            relations.tables.update(group.arrays(name))
            codes = child(parent_of(group.path), name)
            relations.add_need([codes], group.need("the categories", name))


def _categories(source: Source, group: str) -> str | None:
    digests = (digest_below(source, child(group, names)) for _, names in _CATEGORICALS)
    digest = next(filter(None, digests), None)
    return digest and digest + " ordered" * bool(plain_attribute(source.nodes[group], "ordered"))


def _anndata(relations: Relations, group: _Group) -> None:
    if group.encoding not in ("anndata", "MuData") and not _has_cells_and_genes(group):
        return
    relations.tables.update(group.arrays(*OF_GENES, "uns"))
    for genes, matrices in MATRICES.items():
        need = Need(f"the genes in {genes}", child(group.path, genes), _index_of_frame)
        relations.add_need(group.arrays(*matrices), need)
    pairs = group.arrays("obsp", "obsmap")
    relations.add_tie(pairs, "a relation between the cells of one file", group.lengths(pairs))
    for path in group.arrays("obs"):  # up to AnnData 0.6
        if group.arrays(name := f"uns/{name_of(path)}_categories"):
            relations.add_need([path], group.need("the categories", name))


def _has_cells_and_genes(group: _Group) -> bool:
    """Before 0.8, AnnData did not mark its root."""
    return {"obs", "var"} <= group.names and child(group.path, "var") in group.source.groups


def _index_of_frame(source: Source, frame: str) -> str | None:
    if frame not in source.nodes:
        return None
    index, ids = child(frame, index_of(source.nodes[frame])), child(frame, "gene_ids")
    digest, names = digest_below(source, index), source.arrays.get(index)
    if digest and names and ids in source.nodes:
        listed = names.values(whole(names.shape)).reshape(-1).tolist()
        if len(set(listed)) < len(listed):  # as in the files of 10x Genomics
            return digest_of_text(f"{digest} {digest_below(source, ids)}")
    return digest


def _contacts(relations: Relations, group: _Group) -> None:
    """A cooler file has pairs of bins, in the order that its indexes count on."""
    if {"bins", "chroms", "pixels"} <= group.names:
        pixels = group.arrays("pixels")
        relations.tables.update(group.arrays("bins", "chroms"))
        for name in ("bins/start", "chroms/name"):
            relations.add_need(pixels, group.need(name, name))
        relations.add_tie(group.arrays("indexes"), "an index of the pixels", group.lengths(pixels))


def _loom(relations: Relations, group: _Group) -> None:
    """Its rows are genes, and its columns cells."""
    if {"matrix", "row_attrs", "col_attrs"} <= group.names:
        relations.tables.update(group.arrays("col_attrs", "col_graphs"))
        relations.add_need(group.arrays("matrix", "layers"), group.need("the cells", "col_attrs"))
        rows = group.lengths(group.arrays("matrix"))
        relations.add_tie(group.arrays("row_graphs"), "a relation between rows of one file", rows)


def _nwb(relations: Relations, group: _Group) -> None:
    source = group.source
    for path in source.members[group.path]:
        kind = text_attribute(node := source.nodes[path], "neurodata_type")
        if path in source.arrays and kind in ("VectorIndex", "DynamicTableRegion"):
            target = (text_attribute(node, "target") or text_attribute(node, "table")).lstrip("/")
            targets = _Group(source, "").arrays(target) if target else []
            lengths = group.lengths([*targets, *[path] * (kind == "VectorIndex")])
            relations.add_tie([path], f"an index into /{target}", lengths)


def _pandas(relations: Relations, group: _Group) -> None:
    if is_pandas_table(group.source, group.path):
        relations.tables.update(group.arrays(CATEGORIES, SEARCH_INDEXES))
        need = Need("the types and categories of its frame", group.path, _facts_of_table)
        relations.add_need(group.arrays("table"), need)


def _facts_of_table(source: Source, path: str) -> str | None:
    is_table = path in source.nodes and is_pandas_table(source, path)
    return digest_of_text(repr(table_facts(source, path))) if is_table else None


def add_dimensions(
    relations: Relations, axes: Axes, rows: Collection[str | None], *, is_stacked: bool = False
) -> None:
    """Add what CF says of arrays with named dimensions, given those that are the rows."""
    source = axes.source
    for path, names in axes.dimensions.items():
        node = source.nodes[path]
        for own in axes.coordinates_of(path) if names else ():
            if axes.dimensions[own] and axes.first(own) not in {*rows, *names[: not is_stacked]}:
                name = name_of(own)
                relations.add_need([path], Need(f"the coordinate {name}", own))
                relations.add_need([path], Need(f"the units of {name}", own, _unit))
        bounds = axes.named_by(path, "bounds")
        relations.add_need(bounds, Need(f"the units of {name_of(path)}", path, _unit))
        for own in axes.named_by(path, "grid_mapping"):
            relations.add_need([path], Need(f"the projection {name_of(own)}", own, _projection))
        if instances := axes.along.get(text_attribute(node, "instance_dimension")):
            relations.counts[path].add(source.arrays[instances[0]].shape[0])
            for own in instances:
                relations.add_need([path], Need(f"the order of {name_of(own)}", own))
        if counted := axes.along.get(text_attribute(node, "sample_dimension")):
            relations.counts[path] |= {
                source.arrays[p].shape[0] for p in (path, counted[0]) if names
            }
        if text_attribute(node, "cf_role").endswith("_connectivity"):
            places = (paths[0] for name, paths in axes.along.items() if not axes.is_time(name))
            lengths = (source.arrays[own].shape[0] for own in places)
            relations.add_tie([path], "a list of a mesh's parts by their numbers", lengths)


def _unit(source: Source, path: str) -> str | None:
    unit = path in source.nodes and unit_of(scales_of(source.nodes[path]))
    return digest_of_text(unit) if unit else None


def _projection(source: Source, path: str) -> str | None:
    """Its numbers say it best, as each release of a library words its text in another way."""
    if not (node := source.nodes.get(path)):
        return None
    facts = {name: plain_attribute(node, name) for name in sorted(node.attributes)}
    numbers = {n: float(f) for n, f in facts.items() if type(f) in (int, float) and n[0] != "_"}
    text = facts.get("crs_wkt") or facts.get("spatial_ref")
    return digest_of_text(repr([facts.get("grid_mapping_name"), numbers or text]))
