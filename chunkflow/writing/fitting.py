"""Whether a new array goes with those of a store, and what it takes from them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from chunkflow.base.errors import UsageError, counted, listing
from chunkflow.base.patterns import lineage
from chunkflow.base.sizes import KiB, MiB
from chunkflow.formats import anndata, netcdf
from chunkflow.formats.meaning.axes import Axes, dimensions_of
from chunkflow.model.arrays import Array
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import objects
from chunkflow.model.tree import Leaf, Node, Source, child, name_of, parent_of
from chunkflow.plans.layout import Wish
from chunkflow.plans.regions import whole
from chunkflow.sources import read_as
from chunkflow.transforms.decoding.frames import FrameColumn, as_text, column_at
from chunkflow.transforms.joining.options import JoinOptions, Reading
from chunkflow.writing.given import array_in_memory

_LEAST_CHUNK_NBYTES, _MOST_CHUNK_NBYTES = 16 * KiB, 4 * MiB
_OF_CELLS = {"obs": "obs", "obsm": "obs", "layers": "obs", "X": "obs", "var": "var", "varm": "var"}
"""The frame whose rows each part of an AnnData has."""


class Fitting:
    """A store that is to get further arrays."""

    def __init__(self, stored: Source) -> None:
        self._stored, self._roots = stored, anndata.roots(stored)
        nodes = stored.nodes.items()
        self._leaves = {p: node for p, node in nodes if isinstance(node, Leaf) and node.array.shape}

    def root_of(self, path: str) -> str | None:
        """Return the AnnData that a path lies in."""
        return next((p for p in reversed(lineage(path)[:-1]) if p in self._roots), None)

    def beside(self, path: str, array: Array) -> list[Leaf]:
        """Return the arrays whose rows a new one has."""
        first = dimensions_of(array)[:1]
        named = [n for n in self._leaves.values() if dimensions_of(n.array)[:1] == first != (None,)]
        old = [self._leaves[path]] if path in self._leaves else []
        found = self._of_cells(path, array) or old or named or self._with_rows(path)
        fitting = [leaf for leaf in found if leaf.array.shape[:1] == array.shape[:1]]
        if not array.shape or (found and not fitting):
            lengths = sorted({leaf.array.shape[0] for leaf in found})
            said = " or ".join(counted(length, "row") for length in lengths) or "rows"
            raise UsageError(
                f"{path!r} has the shape {array.shape}, and {self._stored.location} has {said}. "
                "Give a value for each. To keep only a subset, convert that to a store of its own."
            )
        moved = {dimensions_of(n.array)[0] for n in self._leaves.values() if n.is_shuffled}
        if later := moved.intersection(dimensions_of(array)[1:]) - {None}:
            raise UsageError(
                f"{path!r} needs the shuffled dimension {listing(later)} first. Transpose it."
            )
        return fitting

    def _with_rows(self, path: str) -> list[Leaf]:
        has_rows = Axes(self._stored).has_rows
        found = (
            [leaf for own, leaf in self._leaves.items() if group in lineage(own) and has_rows(own)]
            for group in reversed(lineage(path)[:-1])
        )
        return next(filter(None, found), [])

    def _index(self, frame: str) -> str:
        return child(frame, anndata.index_of(self._stored.nodes[frame]))

    def _of_cells(self, path: str, array: Array) -> list[Leaf]:
        if (root := self.root_of(path)) is None:
            return []
        slot = (parent_of(path) if name_of(path) != "X" else path)[len(root) :].lstrip("/")
        if slot not in _OF_CELLS:
            raise UsageError(
                f"{self._stored.location} is an AnnData, which has no place for {path!r}. Name it "
                f"{child(root, 'obs/' + name_of(path))!r}, or put it in obsm, layers, var or varm."
            )
        cells, genes = (self._leaves_below(self._index(child(root, n))) for n in ("obs", "var"))
        row, width = (*array.shape[1:], *array.form.shown_axes), genes[0].array.shape[:1]
        wanted = {"obs": (), "var": (), "layers": width, "X": width}.get(slot, row or (1,))
        if row != wanted:
            raise UsageError(
                f"{path!r} has rows of the shape {row}, where AnnData needs {wanted}. Reshape it."
            )
        return cells if _OF_CELLS[slot] == "obs" else genes

    def _leaves_below(self, top: str) -> list[Leaf]:
        return [self._leaves[path] for path in self._stored.below(top) if path in self._leaves]

    def require_same_labels(self, path: str, given: Any) -> None:
        """Values are stored by their position, so labels that say otherwise are refused."""
        if hasattr(given, "dims") and hasattr(given, "indexes"):
            faults = [n for n, own in given.indexes.items() if not self._has(path, str(n), own)]
            if faults:
                raise UsageError(
                    f"{path!r} has another {listing(faults)} than {self._stored.location}. Give it "
                    "the store's, as with reindex_like; or leave its labels out, with .data."
                )
        elif hasattr(given, "iloc") and hasattr(index := given.index, "inferred_type"):
            is_in_order = index.dtype.kind not in "iu" or index.is_monotonic_increasing
            if index.inferred_type == "string" and self.root_of(path) is not None:
                column = column_at(self._stored, self._index(parent_of(path)))
                is_in_order = not column or _values(column.values).tolist() == index.tolist()
            if not is_in_order:
                raise UsageError(
                    f"The index of {path!r} is not in the order of the store's rows. Put it in "
                    "that order, as with sort_index or loc; or leave it out, with .to_numpy()."
                )

    def _has(self, path: str, dimension: str, index: Any) -> bool:
        homes = (child(group, dimension) for group in reversed(lineage(path)[:-1]))
        if (home := next((own for own in homes if own in self._leaves), path)) == path:
            return True
        decoded = read_as(self._stored, JoinOptions(readings=(Reading(decode=True),)))
        arrays = (
            source.arrays[home] for source in (self._stored, decoded) if home in source.arrays
        )
        return any(np.array_equal(_values(array), np.asarray(index)) for array in arrays)

    def chunks(self, arrays: Mapping[str, Array]) -> dict[str, Wish]:
        """Have chunks end where those of the other columns do, if that gives them a fair size."""
        found: dict[str, Wish] = {}
        for path, array in arrays.items():
            widest = max(self.beside(path, array), key=lambda n: n.array.nbytes, default=None)
            rows = widest.array.grain[0] if widest and not array.form.shown_axes else 0
            if 0 < (nbytes := rows * array.sizes.row_nbytes) <= _MOST_CHUNK_NBYTES:
                found[path] = rows * max(1, _LEAST_CHUNK_NBYTES // nbytes)
        return found

    def nodes(self, path: str, leaf: Leaf, given: Any) -> dict[str, Node]:
        """Give a new array the dimensions and marks of those that it goes with."""
        beside, array = self.beside(path, leaf.array), leaf.array
        names, is_plain = dimensions_of(array), not array.dimension_names
        twins = {dimensions_of(n.array) for n in beside if n.array.shape == array.shape}
        if len(twins) == 1 and is_plain:
            (names,) = twins
        firsts = (n.array.dimension_names[0] for n in beside if n.array.dimension_names)
        array.dimension_names = (next(firsts, names[0]), *names[1:])
        attributes = leaf.attributes | self._scale_links(array)
        if old := self._leaves.get(path):
            is_alike = is_plain and (old.array.form, old.array.shape) == (array.form, array.shape)
            of_a_scale = netcdf.bookkeeping(old) if netcdf.is_scale(old) else ()
            kept = old.attributes.keys() if is_alike else of_a_scale
            attributes = {n: old.attributes[n] for n in kept if n in old.attributes} | attributes
        leaf = replace(leaf, attributes=attributes, is_shuffled=any(n.is_shuffled for n in beside))
        if is_categorical(path, given):
            labels = getattr(given, "array", given)
            names_of_codes = as_text(array_in_memory(path, labels.categories.to_numpy()))
            codes = array_in_memory(path, labels.codes)
            return FrameColumn(
                codes, None, names_of_codes, bool(labels.ordered), leaf.is_shuffled
            ).nodes(path)
        if self.root_of(path) is None or array.form.shown_axes:
            return {path: leaf}
        return {path: anndata.marked(replace(leaf, array=as_text(array)))}

    def _scale_links(self, array: Array) -> dict[str, Attribute]:
        """They make it a variable of netCDF's again, once it is exported."""
        name, links = netcdf.SCALE_LINKS[0], dict[tuple[str | None, int], bytes]()
        for leaf in self._leaves.values():
            if netcdf.scales_listed(leaf) and (fields := leaf.attributes[name].fields()):
                form, items = fields[()]
                links |= zip(_axes(leaf.array), items.flat, strict=False)
        axes = _axes(array)
        if name_of(array.path) in dimensions_of(array) or not all(
            a[0] and a in links for a in axes
        ):
            return {}
        return {name: Attribute.of(form, objects(map(links.__getitem__, axes), (len(axes),)))}


def is_categorical(path: str, given: Any) -> bool:
    """Whether it is one for a frame of AnnData's. Any other is stored as its values."""
    is_of_frame = name_of(parent_of(path)) in ("obs", "var")
    return is_of_frame and hasattr(getattr(given, "array", given), "categories")


def _axes(array: Array) -> list[tuple[str | None, int]]:
    return list(zip(dimensions_of(array), array.shape, strict=True))


def _values(array: Array) -> Any:
    return array.form.present(array.values(whole(array.shape)))
