"""Shuffling the rows of a source as it is converted, and putting those of a store back."""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

import numpy as np

from chunkflow.conversion.selection import Patterns, dataset_of
from chunkflow.errors import UsageError
from chunkflow.patterns import as_patterns, free_name, select
from chunkflow.plans.dimensions import is_given_name
from chunkflow.plans.permutation import derive_key, permute
from chunkflow.plans.regions import Region
from chunkflow.storage.alignment import by_length, describe_lengths
from chunkflow.storage.arrays import Array
from chunkflow.storage.forms import Values, form_of
from chunkflow.storage.packs import is_saved_root
from chunkflow.storage.pandas import CATEGORIES, SEARCH_INDEXES, is_of_pandas, is_pandas_table
from chunkflow.storage.reordered import ReorderedArray
from chunkflow.storage.tree import Leaf, Source, name_of, parent_of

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
    for length, paths in _families(source, columns).items():
        _check_dimensions(source, paths)
        _check_frames(source, paths)
        index = next((path for path in paths if path in seeds), None)
        if index is None:
            index = free_name(SOURCE_ROW, {name.lower() for name in nodes})
            nodes[index], paths = Leaf(array=_RowNumbers.of(index, length)), [*paths, index]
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
            if path not in damaged:  # planning measures strings
                share = array.nbytes / record_nbytes[dataset_of(store, path)]
                array = ReorderedArray.of(array, places).planned(
                    (1,) * len(array.shape), budget, share
                )
            nodes[path] = replace(leaf, array=array, is_shuffled=False)
    record = {key: value for key, value in store.record.items() if key != "shuffled"}
    return replace(store, nodes=nodes, record=record)


def _families(source: Source, columns: Patterns) -> dict[int, list[str]]:
    kept = {path for top in _kept_in_order(source) for path in source.below(top)}
    arrays = {path: array for path, array in source.arrays.items() if path not in kept}
    families = {length: paths for length, paths in by_length(arrays).items() if length > 1}
    if columns is not None:
        patterns = as_patterns(columns, "shuffle_columns")
        named = {path for pattern in patterns for path in select(source.arrays, pattern, "array")}
        families = {length: paths for length, paths in families.items() if named & set(paths)}
        if not families:
            raise UsageError(
                "shuffle_columns names no array that has several rows, outside saved objects and "
                "the categories of pandas, which keep their order. Name one."
            )
    elif len(families) > 1:
        raise UsageError(
            f"The arrays of {source.location} differ in length, and some may be tables whose order "
            f"matters. These line up:\n{describe_lengths(families)}\nName an array of each set to "
            f"shuffle, as in shuffle_columns={families[max(families)][0]!r} or --shuffle-columns."
        )
    return families


def _kept_in_order(source: Source) -> Iterator[str]:
    """Yield the groups whose rows are found by their numbers."""
    for path in source.groups:
        if is_saved_root(source, path):
            yield path
        elif is_pandas_table(source, path):
            yield from (
                m for m in source.members[path] if name_of(m) in (CATEGORIES, SEARCH_INDEXES)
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
    firsts = {(source.arrays[path].dimension_names or [None])[0] for path in paths}
    for path, array in source.arrays.items():
        for name in (array.dimension_names or ())[1:]:
            if is_given_name(name) and name in firsts:
                raise UsageError(
                    f"The dimension {name!r} is a later axis of {path!r}, which would not move "
                    f"with the rows of {paths[0]!r}. Exclude that array, or shuffle other columns."
                )
