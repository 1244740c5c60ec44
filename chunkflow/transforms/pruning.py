"""Taking a part of a source, with whatever its links lead to."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from chunkflow.model.tree import Link, Node, Source, child, name_of


def pruned(source: Source, kept: Collection[str], barred: Collection[str]) -> dict[str, Node]:
    """Keep some paths. A soft link to one that is `barred` is left dangling."""
    return _gather(source, {path: path for path in source.nodes if path in kept}, barred)


def rooted_at(source: Source, group: str) -> dict[str, Node]:
    """Make a group the root."""
    return _gather(source, {path: path[len(group) + 1 :] for path in source.below(group)}, ())


def with_replaced(source: Source, changes: Mapping[str, Mapping[str, Node]]) -> Source:
    """Put other nodes in the place of each path and all that is below it."""
    if not changes:
        return source
    gone = {path for top in changes for path in source.below(top)}
    inner = {path for top in changes for path in source.below(top) if path != top}
    nodes = {path: node for path, node in source.nodes.items() if path not in gone}
    for top in changes.keys() - inner:
        nodes |= changes[top]
    return replace(source, nodes=nodes)


def _gather(source: Source, homes: dict[str, str], barred: Collection[str]) -> dict[str, Node]:
    """Move nodes to their new paths. An object left behind moves to the first link to it."""
    nodes = {home: source.nodes[path] for path, home in homes.items()}
    links = [path for path in homes if isinstance(source.nodes[path], Link)]
    is_whole = all(homes.get(path) == path for path in source.nodes)
    for path in [] if is_whole else links:  # grows as objects move in
        link, target = source.nodes[path], source.resolve(path)
        assert isinstance(link, Link)
        if target is None or (link.kind == "soft" and target in barred):
            continue
        if target in homes:
            nodes[homes[path]] = replace(link, target=f"/{homes[target]}")
            continue
        moving = [(target, homes[path])]
        for old, new in moving:
            if old in homes:
                nodes[new] = Link(kind="hard", target=f"/{homes[old]}")
                continue
            homes[old], nodes[new] = new, source.nodes[old]
            links += [old] if isinstance(nodes[new], Link) else []
            members = (m for m in source.members[old] if m not in barred or target in barred)
            moving += [(member, child(new, name_of(member))) for member in members]
    return nodes
