"""What a source holds, whatever its format. A store is this tree, written down without loss."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

from chunkflow.base.errors import SourceError
from chunkflow.base.limits import require_few_objects
from chunkflow.io.paths import AnyPath
from chunkflow.model.arrays import Array
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Json, encode

MOST_LINK_HOPS = 16
"""As in HDF5. A longer chain of links counts as a loop."""
OBJECTS = "chunkflow.objects"
"""The member that makes a group a root that `save` wrote, and has its small values."""
UNLINKED = "#unlinked#"
"""The usual name of the group for the objects of an HDF5 file that only references lead to."""


@dataclass(eq=False, kw_only=True)
class Node:
    """Whatever has a path in a source, with its attributes."""

    attributes: dict[str, Attribute] = field(default_factory=dict)
    lost_attributes: dict[str, str] = field(default_factory=dict)
    """The attributes that cannot be read, each with the reason."""
    hdf5: Json = field(default_factory=dict)
    """What only `export` needs, such as the exact type. docs/format.md lists the keys."""
    parts: Json = field(default_factory=dict)
    """In a join of several sources, what those after the first have here instead."""
    context: Json = field(default_factory=dict)
    """In a part of a source, what a join must know of the arrays that were left behind."""

    @property
    def description(self) -> str:
        return f"{'an' if str(self).startswith('e') else 'a'} {self}"


@dataclass(eq=False, kw_only=True)
class Group(Node):
    """A node that has other nodes as its members."""

    order: list[str] | None = None
    """The names of the members, unless their order is that of the alphabet."""

    def __str__(self) -> str:
        return "group"


@dataclass(eq=False, kw_only=True)
class Compound(Group):
    """A dataset of records, as a group with an array for each field."""

    def __str__(self) -> str:
        return "compound dataset"


@dataclass(eq=False, kw_only=True)
class Leaf(Node):
    """A node that holds an array."""

    array: Array
    is_shuffled: bool = False
    """Whether a conversion has put its rows in a random order."""
    is_episodes: bool = False
    """Whether a conversion made it, to say which episode each row is of."""


@dataclass(eq=False, kw_only=True)
class Bare(Node):
    """An object with attributes and no values."""

    kind: Literal["named type", "null dataset", "dimension"]

    def __str__(self) -> str:
        return self.kind


@dataclass(eq=False, kw_only=True)
class Link(Node):
    """A node that is another name for some path, here or in another file."""

    kind: Literal["hard", "soft", "external"]
    target: str
    file: str | None = None
    """The missing file of an external link. What one leads to in a file that exists is copied."""

    def __str__(self) -> str:
        return f"{self.kind} link to {self.target}" + (f" in {self.file}" if self.file else "")


@dataclass(eq=False, kw_only=True)
class Unreadable(Node):
    """A node that is known to be there, with the reason why it cannot be read."""

    reason: str


def plain_attribute(node: Node, name: str) -> Any:
    """Return an attribute as JSON, where a list of one is its item, as netCDF has it."""
    plain = node.attributes[name].plain if name in node.attributes else None
    return plain[0] if isinstance(plain, list) and len(plain) == 1 else plain


def text_attribute(node: Node, name: str) -> str:
    return text.strip() if isinstance(text := plain_attribute(node, name), str) else ""


def child(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent else name


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


class Handle(Protocol):
    """A file or folder that a source holds open."""

    def release(self) -> None:
        """Close it, once the reads that are under way have ended. Later reads still work."""


@dataclass(eq=False, kw_only=True)
class Source:
    """An opened file or store, or a join of several, as a tree of nodes."""

    location: str
    kind: str
    nodes: dict[str, Node]
    """Each group before its members. Paths have no leading slash, and the root's is empty."""
    files: list[AnyPath]
    """All that the values come from. A store stands for its files."""
    handles: Sequence[Handle] = ()
    unlinked: Collection[object] = ()
    """The deleted objects that references still lead to. It grows as references are read."""
    record: Json = field(default_factory=dict)
    """What is known of the whole: the user block, and what a conversion joined or left out."""
    outer_episodes: Sequence[Leaf] = ()
    """For a part of a store, the columns outside it that number its episodes."""
    joined: "Sequence[Source]" = ()
    """The sources that it has just been joined from."""
    twin: "Source | None" = None
    """The same with its pack unpacked, or as it is stored if this is the unpacked one."""

    def __post_init__(self) -> None:
        require_few_objects(len(self.nodes), self.location)
        self.members: dict[str, list[str]] = {path: [] for path in self.nodes}
        for path in filter(None, self.nodes):
            # Whatever was written below a link would land where that leads.
            if not isinstance(self.nodes.get(parent_of(path)), Group):
                raise SourceError(
                    f"{self.location} is damaged: {path!r} is in no group. Restore it from a copy."
                )
            self.members[parent_of(path)].append(path)
        for path, node in self.nodes.items():
            if isinstance(node, Group):
                ranks = {child(path, name): rank for rank, name in enumerate(node.order or ())}
                self.members[path].sort(key=encode)
                self.members[path].sort(key=lambda member: ranks.get(member, len(ranks)))
        self.nodes = {path: self.nodes[path] for path in self.below("")}

    def close(self) -> None:
        """Free the files for writers now, rather than when the last array is collected."""
        for handle in self.handles:
            handle.release()

    def below(self, top: str) -> Iterator[str]:
        """Yield a path and all under it, following no link."""
        stack = [top]
        while stack:
            yield (path := stack.pop())
            stack += reversed(self.members[path])

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {path: node.array for path, node in self.nodes.items() if isinstance(node, Leaf)}

    @property
    def source_rows(self) -> list[str]:
        """The arrays that say where each row was, before those of their length were shuffled."""
        return [path for path in self.record.get("shuffled", {}) if path in self.arrays]

    @property
    def is_decoded(self) -> bool:
        """Whether its values were decoded, now or before it was stored."""
        return any(reading["decode"] for reading in self.record.get("readings", ()))

    @property
    def unlinked_groups(self) -> list[str]:
        """Those that hold what only references lead to. The source has no such group itself."""
        return [path for path in self.members[""] if self.nodes[path].hdf5.get("unlinked")]

    @cached_property
    def groups(self) -> list[str]:
        return [path for path, node in self.nodes.items() if isinstance(node, Group)]

    @property
    def unreadable(self) -> dict[str, str]:
        """Why each "/path" or "/path@attribute" cannot be read."""
        reasons = {}
        for path, node in self.nodes.items():
            if isinstance(node, Unreadable):
                reasons[f"/{path}"] = node.reason
            reasons |= {f"/{path}@{name}": why for name, why in node.lost_attributes.items()}
        return reasons

    @property
    def dangling(self) -> dict[str, str]:
        """The links that lead nowhere."""
        links = {path: node for path, node in self.nodes.items() if isinstance(node, Link)}
        return {f"/{path}": str(link) for path, link in links.items() if self.resolve(path) is None}

    def resolve(self, path: str) -> str | None:
        """Follow the links in a path, and return the own path of what it names, if anything."""
        here, steps, hops = "", path.split("/")[::-1], 0
        while steps:
            name = steps.pop()
            if name == "" or (name == "." and child(here, name) not in self.nodes):
                continue
            node = self.nodes.get(child(here, name))
            if isinstance(node, Link) and not node.file and hops < MOST_LINK_HOPS:
                here = "" if node.target.startswith("/") else here
                steps += node.target.split("/")[::-1]
                hops += node.kind == "soft"
            elif node is None or isinstance(node, Link):
                return None
            else:
                here = child(here, name)
        return here


def is_saved_root(source: Source, path: str) -> bool:
    return child(path, OBJECTS) in source.nodes
