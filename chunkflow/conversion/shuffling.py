"""Shuffling the rows of a source as it is converted, and putting those of a store back."""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from chunkflow.base.errors import UsageError, listing, warn
from chunkflow.base.patterns import as_patterns, free_name, select
from chunkflow.conversion.selection import Patterns, dataset_of
from chunkflow.formats import anndata
from chunkflow.formats.meaning.axes import Axes
from chunkflow.formats.meaning.context import relations_of
from chunkflow.formats.meaning.references import region_references
from chunkflow.formats.meaning.relations import Relations
from chunkflow.formats.pandas import is_of_pandas
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Sparse, Values, form_of
from chunkflow.model.tree import Leaf, Source, child, is_saved_root, parent_of
from chunkflow.plans.permutation import derive_key, permute
from chunkflow.plans.regions import Region
from chunkflow.transforms.joining.alignment import by_length, describe_lengths
from chunkflow.transforms.matrices import (
    relates_rows,
    shuffled_matrices,
    with_matrices,
    with_matrices_as_groups,
)
from chunkflow.transforms.reordered import ReorderedArray

SOURCE_ROW = "source_row"

# Small enough for the CPU's cache to hold all that a permutation works with.
_STRIP_ROWS = 2**13


@dataclass(eq=False, kw_only=True)
class _RowNumbers(Array):
    """0, 1, 2 and so on; or with a key, those in a random order."""

    key: int | None

    @classmethod
    def of(cls, path: str, length: int, key: int | None = None) -> "_RowNumbers":
        return cls(path=path, shape=(length,), form=form_of(np.dtype(np.int64)), key=key)

    def read(self, region: Region, out: Values) -> int:
        out[:] = np.arange(region[0].start, region[0].stop)
        if self.key is not None:
            for strip in np.split(out, range(_STRIP_ROWS, len(out), _STRIP_ROWS)):
                strip[:] = permute(strip, self.shape[0], np.array([self.key], np.uint64))
        return 0


def shuffled(source: Source, seed: int, columns: Patterns) -> Source:
    """Give the arrays of each chosen length one random order, and an array of their old rows.

    The record has the path of that array, with the seed. A store that has one keeps it, as it is
    shuffled along with the rest, and so still leads to the first source.
    """
    nodes, seeds = dict(source.nodes), dict(source.record.get("shuffled", {}))
    relations = relations_of([source], Axes(source).rows)
    for path, array in source.arrays.items():  # the genes keep their order, and `obsp` follows
        if path in relations.tables or (isinstance(array.form, Sparse) and relates_rows(path)):
            relations.counts.pop(path, None)
    families = _families(source, columns, relations)
    _check_relations(source, relations, families)
    moved = set(chain.from_iterable(families.values()))
    if holders := {holder for holder, target in region_references(source) if target in moved}:
        warn(
            f"The references in {listing(sorted(holders))} keep the row numbers of the source. "
            f"Look those up in {SOURCE_ROW}."
        )
    for length, paths in families.items():
        _check_dimensions(source, paths)
        _check_frames(source, paths)
        earlier = (path for path in source.source_rows if source.arrays[path].shape == (length,))
        if index := next(earlier, None):
            paths = list(dict.fromkeys([*paths, index]))
            _check_earlier_shuffle(source, length, paths)
        else:
            # AnnData refuses a root that has anything of another's.
            is_of_cells = source.is_decoded and "" in anndata.roots(source) and "uns" in nodes
            index = free_name(child("uns" * is_of_cells, SOURCE_ROW), {n.lower() for n in nodes})
            numbers, paths = Leaf(array=_RowNumbers.of(index, length)), [*paths, index]
            nodes[index] = anndata.marked(numbers) if is_of_cells else numbers
        seeds[index] = seed
        places = _RowNumbers.of(index, length, derive_key("convert", seed, length))
        for path in paths:
            leaf = nodes[path]
            assert isinstance(leaf, Leaf)
            if leaf.array.nbytes:
                array = ReorderedArray.of(leaf.array, places)
                nodes[path] = replace(leaf, array=array, is_shuffled=True)
    return replace(source, nodes=nodes, record=source.record | {"shuffled": seeds})


def unshuffled(store: Source, budget: int, damaged: Container[str] = ()) -> Source:
    """Return a store with its rows in the order of its source, but for those of damaged arrays."""
    store = with_matrices(store, shuffled_matrices(store))
    nodes, indexes = dict(store.nodes), {store.arrays[p].shape: p for p in store.source_rows}
    # The fields of a compound are read side by side.
    record_nbytes: Counter[str] = Counter()
    for path, array in store.arrays.items() if indexes else ():
        record_nbytes[dataset_of(store, path)] += array.nbytes
    for path, leaf in store.nodes.items():
        if path in indexes.values():
            del nodes[path]
        elif isinstance(leaf, Leaf) and leaf.is_shuffled and leaf.array.shape[:1] in indexes:
            array, places = leaf.array, store.arrays[indexes[leaf.array.shape[:1]]]
            if isinstance(array.form, Sparse):
                array = ReorderedArray.of(array, places)
            elif path not in damaged:  # planning measures strings
                share = array.nbytes / record_nbytes[dataset_of(store, path)]
                array = ReorderedArray.of(array, places).planned(
                    (1,) * len(array.shape), budget, share
                )
            nodes[path] = replace(leaf, array=array, is_shuffled=False)
    record = {key: value for key, value in store.record.items() if key != "shuffled"}
    return with_matrices_as_groups(replace(store, nodes=nodes, record=record), budget)


def _families(source: Source, columns: Patterns, relations: Relations) -> dict[int, list[str]]:
    axes = Axes(source)
    saved = (path for path in source.groups if is_saved_root(source, path))
    tops = [*saved, *source.unlinked_groups]
    kept = relations.tables | {path for top in tops for path in source.below(top)}
    movable = {p for p, array in source.arrays.items() if p not in kept and array.shape[:1] > (1,)}
    named = set(filter(axes.has_rows, movable))
    if columns is not None:
        patterns = as_patterns(columns, "shuffle_columns")
        named = movable & {
            p for pattern in patterns for p in select(source.arrays, pattern, "array")
        }
        if not named:
            raise UsageError(
                "shuffle_columns names no array that has several rows, outside saved objects and "
                "tables such as categories, which keep their order. Name one."
            )
    # Arrays move together if they are as long, unless their dimensions say that this is chance.
    sets = {(source.arrays[p].shape[0], axes.has_rows(p) or axes.first(p)) for p in named}
    families = by_length(
        {
            path: array
            for path, array in source.arrays.items()
            if path in movable
            if (array.shape[0], axes.has_rows(path) or axes.first(path)) in sets
        }
    )
    if columns is None and len(families) > 1:
        _check_relations(source, relations, {max(families): families[max(families)]})
        raise UsageError(
            f"The arrays of {source.location} differ in length, and some may be tables whose order "
            f"matters. These line up:\n{describe_lengths(families)}\nName an array of each set to "
            f"shuffle, as in shuffle_columns={families[max(families)][0]!r} or --shuffle-columns."
        )
    return families


def _check_relations(
    source: Source, relations: Relations, families: Mapping[int, list[str]]
) -> None:
    """Refuse to move rows that another array finds by their numbers."""
    for path, lengths in relations.counts.items():
        for length in lengths & families.keys():
            what = relations.ties.get(path, "an index")
            remedy = "Convert without shuffle, and shuffle the batches."
            if not source.is_decoded and anndata.has_cells(source):
                remedy += " Or add decode=True, which moves each cell with its labels."
            raise UsageError(
                f"The rows of {families[length][0]!r} cannot be shuffled: {path!r} is {what}, and "
                f"counts on their order. {remedy}"
            )


def _check_earlier_shuffle(source: Source, length: int, paths: list[str]) -> None:
    """One array of old rows serves all arrays of a length, so they must always move together."""
    moved = {
        path
        for path, leaf in source.nodes.items()
        if isinstance(leaf, Leaf) and leaf.is_shuffled and leaf.array.shape[:1] == (length,)
    }
    if odd := moved ^ {path for path in paths if source.arrays[path].nbytes}:
        raise UsageError(
            f"{listing(sorted(odd))} would not move as they did in an earlier shuffle of "
            f"{source.location}. Shuffle its source instead."
        )


def _check_frames(source: Source, paths: list[str]) -> None:
    """A fixed frame has arrays of labels beside those of rows, and columns that are one pickle."""
    for group in map(parent_of, paths):
        if is_of_pandas(source.nodes[group]):
            raise UsageError(
                f"/{group} is in pandas' fixed format, whose rows cannot be shuffled. Write it "
                "with format='table', or exclude it."
            )


def _check_dimensions(source: Source, paths: list[str]) -> None:
    """Refuse to move the rows of a dimension that is also another axis of some array."""
    axes = Axes(source)
    firsts = {axes.first(path) for path in paths}
    for path, names in axes.dimensions.items():
        for name in names[1:]:
            if name and name in firsts:
                raise UsageError(
                    f"The dimension {name!r} is a later axis of {path!r}, which would not move "
                    f"with the rows of {paths[0]!r}. Exclude that array, or shuffle other columns."
                )
