"""What a `root` argument names: a node of a source, or a value inside a saved root."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from chunkflow.base.errors import UsageError
from chunkflow.base.patterns import lineage, unknown_name
from chunkflow.base.sizes import KiB
from chunkflow.formats.pandas import is_of_pandas
from chunkflow.model.attributes import values_of
from chunkflow.model.tree import Group, Source, child, is_saved_root, name_of
from chunkflow.objects.decoding import KEYED, Decoder
from chunkflow.objects.grammar import DEFAULT_ROOT
from chunkflow.objects.lazy_source import LazySource
from chunkflow.objects.reads import RecordReads
from chunkflow.objects.scalars import Spec
from chunkflow.objects.trees import TreeReader

_NODE_NBYTES = 8 * KiB


@dataclass(frozen=True)
class NodePlace:
    """Where `root=` leads when it names a plain group or array."""

    parts: LazySource
    path: str

    def __str__(self) -> str:
        return f"/{self.path} of {self.parts.location}" if self.path else self.parts.location

    @property
    def attributes(self) -> dict[str, Any]:
        source = self.parts.around(self.path, deep=False)
        return values_of(source.nodes[source.resolve(self.path) or ""].attributes)

    def value(self, reads: RecordReads, group: Callable[[Any], Any]) -> Any:
        return TreeReader(self.parts.around(self.path, deep=True), reads, group).value(self.path)

    def members(self, reads: RecordReads) -> dict[Any, Any]:
        """Return what `member` needs for each key."""
        source = self.parts.around(self.path, deep=False)
        path = source.resolve(self.path)
        if (
            path is None
            or type(source.nodes[path]) is not Group
            or is_of_pandas(source.nodes[path])
        ):
            raise _no_mapping(self)
        return {name: child(self.path, name) for name in map(name_of, source.members[path])}

    def member(self, path: str, reads: RecordReads) -> Any:
        if (source := reads.kept.get(Source)) is None:
            source = self.parts.around(path, deep=True)
            reads.keep(Source, source, _NODE_NBYTES * len(source.nodes) * self.parts.are_separate)
        return TreeReader(source, reads).value(path)


@dataclass(frozen=True)
class SavedPlace:
    """Where `root=` leads when it names a saved root, or a value inside one."""

    source: Source
    root: str
    spec: Spec
    path: str

    def __str__(self) -> str:
        return f"/{self.path} of {self.source.location}"

    @property
    def attributes(self) -> dict[str, Any]:
        return values_of(self.source.nodes[self.root].attributes) if self.path == self.root else {}

    def value(self, reads: RecordReads, group: Callable[[Any], Any]) -> Any:
        return self.member(self.spec, reads)

    def members(self, reads: RecordReads) -> dict[Any, Any]:
        spec = (decoder := Decoder(self.source, self.root, reads)).opened(self.spec)
        if type(spec) is not list or spec[0] not in KEYED:
            raise _no_mapping(self)
        return dict(zip(decoder.value(["list", spec[1]]), spec[2], strict=True))

    def member(self, spec: Spec, reads: RecordReads) -> Any:
        return Decoder(self.source, self.root, reads).value(spec)


RootPlace = NodePlace | SavedPlace


def _no_mapping(place: RootPlace) -> UsageError:
    return UsageError(f"{place} is no group, dict or object, so it has no members. Use load.")


def find_place(parts: LazySource, root: object, reads: RecordReads) -> RootPlace:
    if root is not None and not isinstance(root, str):
        raise UsageError(f"root must be a name, not {root!r:.40}. Did you mean into=?")
    parts.reach(name := (root or "").strip("/"))
    place = _place_at(parts, "", reads)
    if isinstance(place, NodePlace) and DEFAULT_ROOT in (tops := _names_in(place)):
        is_inside = root is None or (name and name.partition("/")[0] not in tops)
        if is_inside and is_saved_root(parts.around(DEFAULT_ROOT, deep=False), DEFAULT_ROOT):
            name = child(DEFAULT_ROOT, name).rstrip("/")
    for path in lineage(name)[1:]:
        found = place.members(reads) if isinstance(place, SavedPlace) else _names_in(place)
        # A key that is text comes before one that only prints as that.
        members = {str(key): found[key] for key in found} | found
        if name_of(path) not in members:
            raise unknown_name(name_of(path), list(map(str, found)), "root")
        if isinstance(place, SavedPlace):
            place = replace(place, spec=members[name_of(path)], path=path)
        else:
            place = _place_at(parts, path, reads)
    return place


def _names_in(place: NodePlace) -> dict[str, Any]:
    source = place.parts.around(place.path, deep=False)
    path = source.resolve(place.path)
    return dict.fromkeys(map(name_of, [] if path is None else source.members[path]))


def _place_at(parts: LazySource, path: str, reads: RecordReads) -> RootPlace:
    if not is_saved_root(parts.around(path, deep=False), path):
        return NodePlace(parts, path)
    source = parts.around(path, deep=True)
    return SavedPlace(source, path, Decoder(source, path, reads).root_spec(), path)
