"""The column that says which episode each row is of, in a store of gathered groups."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

from chunkflow.patterns import lineage
from chunkflow.plans.regions import Region, Shape
from chunkflow.storage.arrays import Array, DerivedArray
from chunkflow.storage.attributes import Attribute
from chunkflow.storage.forms import Values
from chunkflow.storage.tree import Leaf, Source, parent_of

EPISODE_NAMES = "episode_names"
"""The attribute by which such a column is known."""


def episode_columns(source: Source, paths: Iterable[str]) -> list[str]:
    """Return those that some arrays belong to: as long as they are, and beside or above them."""
    places = {(above, source.arrays[p].shape[:1]) for p in paths for above in lineage(p)}
    return [
        path
        for path, array in source.arrays.items()
        if EPISODE_NAMES in source.nodes[path].attributes and array.dtype.kind == "i"
        if (parent_of(path), array.shape) in places
    ]


def numbered_through(leaves: Sequence[Leaf]) -> tuple[list[Array], Attribute]:
    """Return the columns of joined stores, each going on from the last, and all their names."""
    names = [list(leaf.attributes[EPISODE_NAMES].plain) for leaf in leaves]
    arrays: list[Array] = [
        _Raised(
            path=leaf.array.path,
            shape=leaf.array.shape,
            form=leaf.array.form,
            inner=leaf.array,
            by=by,
        )
        for leaf, by in zip(leaves, accumulate(map(len, names), initial=0), strict=False)
    ]
    return arrays, Attribute.of_json(list(chain.from_iterable(names)))


@dataclass(eq=False, kw_only=True)
class _Raised(DerivedArray):
    by: int

    def read(self, region: Region, out: Values) -> int:
        nbytes = self.inner.read(region, out)
        out += self.by
        return nbytes

    @property
    def grain(self) -> Shape:
        return self.inner.grain
