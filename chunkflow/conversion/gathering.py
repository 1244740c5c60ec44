"""Sibling groups, one for each sample or episode, as columns."""

from collections import Counter
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from chunkflow.errors import SourceError, UsageError, listing
from chunkflow.patterns import free_name, natural_order, unknown_name
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Region, Shape
from chunkflow.storage.arrays import Array, DerivedArray
from chunkflow.storage.attributes import Attribute
from chunkflow.storage.episodes import EPISODE_NAMES
from chunkflow.storage.forms import Values, form_of
from chunkflow.storage.joining import join
from chunkflow.storage.pruning import pruned, rooted_at
from chunkflow.storage.stacked import StackedArray
from chunkflow.storage.tree import (
    Compound,
    Group,
    Leaf,
    Link,
    Node,
    Source,
    Unreadable,
    child,
    name_of,
    parent_of,
)

_COLUMNS = {"rows": ("group_number", "group_names"), "episodes": ("episode", EPISODE_NAMES)}
_OF_THE_OLD_SHAPE = ("chunks", "filters", "maxshape")


def gathered(source: Source, pattern: str, gather_as: str) -> Source:
    """Put the columns where the groups were, beside one that says which group each row is of."""
    groups = _matching(source, pattern)
    parent, as_rows = parent_of(groups[0]), gather_as == "rows"
    joined = join(_part(source, group, as_rows) for group in groups)
    gone = {path for group in groups for path in source.below(group)}
    nodes = pruned(source, source.nodes.keys() - gone, ())
    if clashes := [path for path in joined.members[""] if child(parent, path) in nodes]:
        raise UsageError(
            f"The groups have {listing(clashes)}, and so has the group around them. Leave one of "
            "the two out with exclude."
        )
    for path, node in joined.nodes.items():
        if isinstance(node, Link) and not node.file and joined.resolve(path) is not None:
            node = replace(node, target=f"/{child(parent, joined.resolve(path) or '')}")
        elif isinstance(node, Unreadable) and as_rows and "rows of shape" in node.reason:
            node = Unreadable(reason=f"{node.reason} (for several lengths, gather as episodes)")
        nodes |= {child(parent, path): node} if path else {}
    column, attribute = _COLUMNS[gather_as]
    names = {attribute: Attribute.of_json(list(map(name_of, groups)))}
    stacks = (array for array in joined.arrays.values() if isinstance(array, StackedArray))
    for starts, _ in Counter(tuple(stack.starts) for stack in stacks).most_common():
        path, root = free_name(child(parent, column), nodes), joined.nodes[""]
        array = _Numbers(
            path=path, shape=starts[-1:], form=form_of(np.dtype("i8")), starts=np.array(starts)
        )
        attributes = root.attributes | names
        nodes[path] = Leaf(
            array=array,
            is_episodes=not as_rows,
            attributes=attributes,
            lost_attributes=root.lost_attributes,
            parts=root.parts,
        )
    if not any(
        path not in source.nodes for path in nodes if isinstance(nodes[path], Leaf | Unreadable)
    ):
        raise UsageError(f"The groups of {pattern!r} have no array with rows. Gather them as rows.")
    return replace(source, nodes=nodes)


def _matching(source: Source, pattern: str) -> list[str]:
    steps = pattern.strip("/").split("/")
    groups = [
        path
        for path in source.nodes
        if path and path.count("/") + 1 == len(steps)
        if all(
            name == step or fnmatchcase(name, step)
            for name, step in zip(path.split("/"), steps, strict=True)
        )
    ]
    if lost := [
        path
        for path in groups
        if source.resolve(path) is None or isinstance(source.nodes[path], Unreadable)
    ]:
        raise SourceError(f"{listing(lost)} cannot be read. Leave them out with exclude.")
    groups = [path for path in groups if type(source.nodes[source.resolve(path) or ""]) is Group]
    if not groups:
        raise unknown_name(pattern, source.groups, "group")
    if len(parents := set(map(parent_of, groups))) > 1:
        raise UsageError(
            f"gather takes the members of one group, and {pattern!r} matches some in "
            f"{listing(sorted(parents))}. Narrow it."
        )
    return sorted(groups, key=natural_order)


def _part(source: Source, group: str, as_row: bool) -> Source:
    nodes = rooted_at(source, source.resolve(group) or group)
    nodes = {path: _as_row(node) for path, node in nodes.items()} if as_row else nodes
    return Source(location=f"/{group}", kind="", nodes=nodes, files=[])


def _as_row(node: Node) -> Node:
    hdf5 = {key: value for key, value in node.hdf5.items() if key not in _OF_THE_OLD_SHAPE}
    if isinstance(node, Compound):
        return replace(node, hdf5=hdf5 | {"shape": [1, *hdf5["shape"]]})
    if not isinstance(node, Leaf):
        return node
    inner = node.array
    array = _OneRow(
        path=inner.path,
        shape=(1, *inner.shape),
        form=inner.form,
        fill_value=inner.fill_value,
        inner=inner,
    )
    return replace(node, array=array, hdf5={key: hdf5[key] for key in hdf5 if key != "shape"})


@dataclass(eq=False, kw_only=True)
class _OneRow(DerivedArray):
    def read(self, region: Region, out: Values) -> int:
        return self.inner.read(region[1:], out[0, ...]) if out.size else 0

    @property
    def grain(self) -> Shape:
        return (1, *self.inner.grain)


@dataclass(eq=False, kw_only=True)
class _Numbers(Array):
    starts: Integers

    def read(self, region: Region, out: Values) -> int:
        out[:] = (
            np.searchsorted(self.starts, np.arange(region[0].start, region[0].stop), "right") - 1
        )
        return out.nbytes
