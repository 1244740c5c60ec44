"""Where a dataset comes from, and which of its rows from which source."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import PurePath
from typing import Any, NamedTuple

from chunkflow.conversion.selection import gather_groups
from chunkflow.io.locations import AccessOptions
from chunkflow.io.paths import AnyPath
from chunkflow.model.attributes import Attribute, values_of
from chunkflow.model.tree import Leaf, Source
from chunkflow.sources import open_source
from chunkflow.store.spec.records import refusing_malformed
from chunkflow.transforms.joining.options import JoinOptions
from chunkflow.transforms.pruning import rooted_at
from chunkflow.transforms.source_columns import source_starts


@dataclass(frozen=True, eq=False)
class SourceRows:
    """One of a dataset's sources.

    Attributes
    ----------
    name
        Its path, from the folder that all the sources share.
    rows
        Its rows, numbered as `row_index` numbers them.
    attrs
        The attributes that the opened group has in it.
    """

    name: str
    rows: range
    attrs: dict[str, Any]


class Origin(NamedTuple):
    """How a dataset was opened. It keeps no tree, which may be large."""

    paths: list[AnyPath]
    access: AccessOptions
    joining: JoinOptions
    group: str
    columns: frozenset[str]
    encoded: frozenset[str]
    """The columns that `decode=True` would change."""
    is_stacked: bool
    """Whether each row is a whole source, or a whole group."""
    gather: str | None
    """The glob of the groups that are its episodes."""
    is_cut: bool = False
    """Whether the columns are patches, whose volumes may differ in shape and in coordinates."""

    @property
    def place(self) -> tuple[str, ...]:
        return *map(str, self.paths), self.gather or self.group, repr(self.joining.readings)

    def without(self, columns: Iterable[str]) -> "Origin":
        return self._replace(columns=self.columns.difference(columns))

    def as_patches(self, coordinates: Iterable[str]) -> "Origin":
        return self._replace(columns=self.columns.union(coordinates), is_cut=True)

    def reopen(self, as_root: bool) -> Source:
        source = open_source(self.paths, self.access, self.joining)
        source = gather_groups(source, self.gather, "episodes") if self.gather else source
        return (
            replace(source, nodes=rooted_at(source, self.group))
            if as_root and self.group
            else source
        )


def sources_of(source: Source, group: str, column: Leaf) -> list[SourceRows]:
    """A store of joined files knows them still, unless its rows have changed since."""
    node, records = source.nodes[group], source.record.get("sources", [])
    length = column.array.shape[0]
    with refusing_malformed(source.location):
        starts = source_starts(source, column.array)
        if not starts or (column.is_shuffled and not source.joined):
            return [
                SourceRows(
                    PurePath(source.location).name, range(length), values_of(node.attributes)
                )
            ]
        found, shared = [], values_of(node.attributes)
        for number, (record, rows) in enumerate(zip(records, pairwise(starts), strict=True)):
            own = node.parts.get(str(number), {}).get("attributes", {})
            changed = {name: Attribute.from_json(own[name]).value for name in own if own[name]}
            kept = {name: value for name, value in shared.items() if name not in own}
            found.append(SourceRows(record["name"], range(*rows), kept | changed))
        return found
