"""What a store makes of decoded values, for which Zarr has no type."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from chunkflow.base.sizes import KiB
from chunkflow.formats import anndata
from chunkflow.model.forms import Dates, Sparse, form_of
from chunkflow.model.mapped import ItemwiseArray
from chunkflow.model.tree import Leaf, Source, child
from chunkflow.plans.layout import Nbytes, Wish
from chunkflow.transforms.decoding.cells import frames_of

# Rows do not end with chunks, so a read wastes about one. Offsets are read with each run of rows.
_ENTRIES_NBYTES, _OFFSETS_IN_CHUNK = 128 * KiB, 4096


def storable(source: Source) -> Source:
    """Dates of cftime become their numbers, and a frame lists the columns that it is left with."""
    if not source.is_decoded:
        return source
    nodes = dict(source.nodes)
    for path, node in source.nodes.items():
        if isinstance(node, Leaf) and isinstance(node.array.form, Dates):
            numbers = ItemwiseArray.of(node.array, form_of(node.array.dtype), np.asarray)
            nodes[path] = replace(node, array=numbers)
    for frame in (path for root in anndata.roots(source) for path in frames_of(source, root)):
        marks = anndata.frame_marks(
            anndata.index_of(nodes[frame]), anndata.columns_of(source, frame)
        )
        nodes[frame] = replace(nodes[frame], attributes=nodes[frame].attributes | marks)
    return replace(source, nodes=nodes)


def for_matrices(
    source: Source, wishes: Mapping[str, Wish], *, are_chunks: bool
) -> dict[str, Wish]:
    """Turn a wish for the rows of a sparse matrix into those for its three arrays."""
    found = dict(wishes)
    for path, array in source.arrays.items():
        if not isinstance(form := array.form, Sparse):
            continue
        wish = found.pop(path, Nbytes(_ENTRIES_NBYTES) if are_chunks else None)
        if isinstance(wish, Nbytes):
            entries = wish.value // form.entry_nbytes
        elif wish is not None:
            rows, nbytes = wish if isinstance(wish, int) else wish[0], array.sizes.row_nbytes
            entries = rows * (nbytes - form.fixed_nbytes) // form.entry_nbytes
        if wish is not None:
            found |= {child(path, name): max(1, entries) for name in ("data", "indices")}
        found |= {child(path, "indptr"): _OFFSETS_IN_CHUNK} if are_chunks else {}
    return found
