"""Sibling groups, one for each sample or episode, as columns."""

from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase

from chunkflow.base.errors import SourceError, UsageError, listing
from chunkflow.base.patterns import free_name, natural_order, unknown_name
from chunkflow.model.assigned import PartNumbers
from chunkflow.model.attributes import Attribute
from chunkflow.model.stacked import StackedArray
from chunkflow.model.tree import (
    Group,
    Leaf,
    Link,
    Source,
    Unreadable,
    child,
    name_of,
    parent_of,
)
from chunkflow.transforms.episodes import EPISODE_NAMES, GROUP_NAMES, GROUP_NUMBER
from chunkflow.transforms.joining.join import as_episodes, as_rows, join
from chunkflow.transforms.pruning import pruned, rooted_at

_COLUMNS = {"rows": (GROUP_NUMBER, GROUP_NAMES), "episodes": ("episode", EPISODE_NAMES)}


def gathered(source: Source, pattern: str, gather_as: str) -> Source:
    """Put the columns where the groups were, beside one that says which group each row is of."""
    groups = matching_groups(source, pattern)
    parent, are_rows = parent_of(groups[0]), gather_as == "rows"
    joined = _joined(source, groups, are_rows)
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
        elif isinstance(node, Unreadable) and are_rows and "rows of shape" in node.reason:
            advice = "for several lengths, give gather_as='episodes'"
            node = Unreadable(reason=f"{node.reason} ({advice})")
        nodes |= {child(parent, path): node} if path else {}
    column, attribute = _COLUMNS[gather_as]
    names = {attribute: Attribute.of_json(list(map(name_of, groups)))}
    stacks = (array for array in joined.arrays.values() if isinstance(array, StackedArray))
    for starts, _ in Counter(tuple(stack.starts) for stack in stacks).most_common():
        path, root = free_name(child(parent, column), nodes), joined.nodes[""]
        attributes = root.attributes | names
        nodes[path] = Leaf(
            array=PartNumbers.of(path, starts),
            is_episodes=not are_rows,
            attributes=attributes,
            lost_attributes=root.lost_attributes,
            parts=root.parts,
        )
    if not any(
        path not in source.nodes for path in nodes if isinstance(nodes[path], Leaf | Unreadable)
    ):
        raise UsageError(f"The groups of {pattern!r} have no array with rows. Gather them as rows.")
    return replace(source, nodes=nodes)


def matching_groups(source: Source, pattern: str) -> list[str]:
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


def _joined(source: Source, groups: list[str], are_rows: bool) -> Source:
    parts = [
        Source(location=f"/{g}", kind="", nodes=rooted_at(source, source.resolve(g) or g), files=[])
        for g in groups
    ]
    if not are_rows:
        return join(as_episodes(parts))
    joined = join(as_rows(parts, shares_coordinates=False))
    for array in joined.arrays.values():
        array.dimension_names = None  # each row has its own coordinates
    return joined
