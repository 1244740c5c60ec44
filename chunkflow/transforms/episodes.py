"""The column that says which episode each row is of, in a store of gathered groups."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

from chunkflow.base.patterns import lineage
from chunkflow.model.arrays import Array, DerivedArray
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Values
from chunkflow.model.tree import Leaf, Node, Source, name_of, parent_of
from chunkflow.plans.regions import Region, Shape

EPISODE_NAMES = "episode_names"
"""The attribute in which such a column has their names."""
GROUP_NUMBER, GROUP_NAMES = "group_number", "group_names"
"""The column and the attribute where each group is one row."""


def is_episode_column(node: Node) -> bool:
    return (
        isinstance(node, Leaf)
        and node.is_episodes
        and (node.array.dtype.kind, len(node.array.shape)) == ("i", 1)
    )


def group_names_of(node: Node) -> str | None:
    """Return the attribute that names the groups which a column numbers, if `gather` made it."""
    if is_episode_column(node):
        return EPISODE_NAMES
    if isinstance(node, Leaf) and (node.array.dtype.kind, len(node.array.shape)) == ("i", 1):
        is_marked = (
            name_of(node.array.path).startswith(GROUP_NUMBER) and GROUP_NAMES in node.attributes
        )
        return GROUP_NAMES if is_marked else None
    return None


def episode_columns(source: Source, paths: Iterable[str]) -> list[str]:
    """Return those that some arrays belong to: as long as they are, and beside or above them."""
    places = {(above, source.arrays[p].shape[:1]) for p in paths for above in lineage(p)}
    return [
        path
        for path, array in source.arrays.items()
        if is_episode_column(source.nodes[path]) and (parent_of(path), array.shape) in places
    ]


def numbered_through(
    leaves: Sequence[Leaf], attribute: str = EPISODE_NAMES
) -> tuple[list[Array], Attribute]:
    """Return the columns of joined stores, each going on from the last, and all their names."""
    listed = (leaf.attributes.get(attribute, Attribute(None)).plain for leaf in leaves)
    names = [each if isinstance(each, list) else [] for each in listed]
    # Episodes that were appended have no names, and the attribute may have been changed.
    counts = (max(len(own), _last(leaf.array) + 1) for own, leaf in zip(names, leaves, strict=True))
    arrays: list[Array] = [
        _Raised(
            path=leaf.array.path,
            shape=leaf.array.shape,
            form=leaf.array.form,
            inner=leaf.array,
            by=by,
        )
        for leaf, by in zip(leaves, accumulate(counts, initial=0), strict=False)
    ]
    return arrays, Attribute.of_json(list(chain.from_iterable(names)))


def _last(column: Array) -> int:
    (rows,) = column.shape
    return int(column.values((slice(rows - 1, rows),))[0]) if rows else -1


@dataclass(eq=False, kw_only=True)
class _Raised(DerivedArray):
    """Numbers of episodes, going on from those of the stores before."""

    by: int

    def read(self, region: Region, out: Values) -> int:
        nbytes = self.inner.read(region, out)
        out += self.by
        return nbytes

    @property
    def grain(self) -> Shape:
        return self.inner.grain
