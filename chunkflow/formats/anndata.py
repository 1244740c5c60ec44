"""How AnnData marks what it writes, and the files of 10x Genomics as it would have them."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Text, encode, form_of, objects
from chunkflow.model.tree import (
    Group,
    Leaf,
    Node,
    Source,
    child,
    name_of,
    parent_of,
    plain_attribute,
    text_attribute,
)

_VERSIONS = {
    **dict.fromkeys(("anndata", "raw", "dict", "csr_matrix", "csc_matrix"), ("0.1.0",)),
    **dict.fromkeys(("nullable-integer", "nullable-boolean", "nullable-string-array"), ("0.1.0",)),
    **dict.fromkeys(("array", "string-array", "categorical"), ("0.2.0",)),
    "dataframe": ("0.1.0", "0.2.0"),
}
"""Those that can be decoded, with today's last."""

MATRIX_PARTS = ("data", "indices", "indptr")
MATRICES = {"var": ("X", "layers"), "raw/var": ("raw/X",), "raw.var": ("raw.X",)}
"""By the frame of their genes."""
OF_GENES = ("var", "varm", "varp", "varmap", "raw/var", "raw/varm", "raw.var", "raw.varm")

_TENX_PARTS = {*MATRIX_PARTS, "shape", "barcodes"}
# As Scanpy names them.
_TENX_GENES = {
    "features/name": "_index",
    "gene_names": "_index",
    "features/id": "gene_ids",
    "genes": "gene_ids",
    "features/feature_type": "feature_types",
}


def encoding_of(node: Node) -> str:
    if old := text_attribute(node, "h5sparse_format"):  # up to AnnData 0.6
        return f"{old}_matrix"
    return text_attribute(node, "encoding-type")


def version_refusal(node: Node) -> str | None:
    encoding, version = encoding_of(node), text_attribute(node, "encoding-version")
    if not version or version in _VERSIONS.get(encoding, [version]):
        return None
    return (
        f"it is AnnData's {encoding} of version {version}, and only {_VERSIONS[encoding][-1]} can "
        "be decoded; upgrade chunkflow, or write it with an older anndata"
    )


def marks(encoding: str) -> dict[str, Attribute]:
    return {
        "encoding-type": Attribute(encoding),
        "encoding-version": Attribute(_VERSIONS[encoding][-1]),
    }


def marked(leaf: Leaf) -> Leaf:
    encoding = "string-array" if leaf.array.dtype.hasobject else "array"
    return replace(leaf, attributes=leaf.attributes | marks(encoding))


def matrix_marks(encoding: str, shape: Iterable[int]) -> dict[str, Attribute]:
    lengths = np.array(list(shape), np.int64)
    return marks(encoding) | {"shape": Attribute.of(form_of(lengths.dtype), lengths)}


def frame_marks(index: str, columns: list[str]) -> dict[str, Attribute]:
    order = Attribute.of(Text(), objects(map(encode, columns), (len(columns),)))
    return marks("dataframe") | {"_index": Attribute(index), "column-order": order}


def index_of(frame: Node) -> str:
    return text_attribute(frame, "_index") or "index"


def columns_of(source: Source, frame: str) -> list[str]:
    """Return the names of the members but the index, in the frame's order."""
    node = source.nodes[frame]
    names = {name_of(path): None for path in source.members[frame]}
    listed = np.ravel(plain_attribute(node, "column-order") or []).tolist()
    ordered = dict.fromkeys(name for name in listed if name in names) | names
    return [name for name in ordered if name not in (index_of(node), "__categories")]


def roots(source: Source) -> list[str]:
    """Return the groups that are an AnnData. Before 0.8, it did not mark them."""
    return [
        path
        for path in source.groups
        if encoding_of(source.nodes[path]) == "anndata"
        or (
            not encoding_of(source.nodes[path])
            and all(isinstance(source.nodes.get(child(path, n)), Group) for n in ("obs", "var"))
        )
    ]


def tenx_groups(source: Source) -> list[str]:
    def is_matrix(path: str) -> bool:
        has_parts = all(child(path, name) in source.arrays for name in _TENX_PARTS)
        return has_parts and any(child(path, name) in source.arrays for name in _TENX_GENES)

    return list(filter(is_matrix, source.groups))


def has_cells(source: Source) -> bool:
    return bool(roots(source) or tenx_groups(source))


def tenx_as_anndata(source: Source, group: str) -> dict[str, Node]:
    """Its genes by cells, compressed by columns, are the same bytes as cells by genes, by rows."""
    genes, cells = source.arrays[child(group, "shape")].values((slice(0, 2),)).tolist()
    nodes: dict[str, Node] = {
        "X": Group(attributes=matrix_marks("csr_matrix", (cells, genes))),
        **{name: Group(attributes={"_index": Attribute("_index")}) for name in ("obs", "var")},
        "uns": Group(),
    }
    homes = {name: f"X/{name}" for name in MATRIX_PARTS} | {"barcodes": "obs/_index"}
    homes |= {old: f"var/{new}" for old, new in _TENX_GENES.items()}
    for path in source.below(group):
        name, array = path[len(group) :].lstrip("/"), source.arrays.get(path)
        if (
            name not in homes
            and parent_of(name) == "features"
            and array
            and array.shape == (genes,)
        ):
            homes[name] = f"var/{name_of(name)}"
        if name not in ("", "shape"):
            nodes[homes.get(name, f"uns/{name}")] = source.nodes[path]
    root = replace(
        source.nodes[group], attributes=source.nodes[group].attributes | marks("anndata")
    )
    return {group: root, **{child(group, name): node for name, node in nodes.items()}}
