"""All the relations in some sources, and what a part keeps of those of its whole."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from chunkflow.base.errors import DamageError
from chunkflow.formats.meaning.axes import Axes
from chunkflow.formats.meaning.conventions import add_conventions, add_dimensions
from chunkflow.formats.meaning.relations import Need, Relations
from chunkflow.formats.meaning.unmarked import add_guesses
from chunkflow.model.tree import Node, Source


def relations_of(
    sources: Sequence[Source], rows: Collection[str], *, shares_coordinates: bool = True
) -> Relations:
    """`rows` are the dimensions that count samples."""
    relations = Relations()
    for source in sources:
        add_conventions(relations, source)
        if shares_coordinates:
            add_dimensions(relations, Axes(source), {None, *rows})
    add_guesses(relations, sources)
    return relations


class Digests:
    """Reads each thing that is needed once, however many arrays need it."""

    def __init__(self) -> None:
        self._known: dict[tuple[Source, Need], str | None] = {}

    def of(self, source: Source, node: Node, needs: Collection[Need]) -> dict[str, str]:
        """Sum up what a node depends on, by label: from the source, or else from its context."""
        for need in needs:
            if (source, need) not in self._known:
                self._known[source, need] = need.digest(source, need.path)
        found = {need.label: digest for need in needs if (digest := self._known[source, need])}
        return {**node.context.get("needs", {}), **found}


def with_context(whole: Source, part: Source, homes: dict[str, str]) -> Source:
    """Let the arrays of a part remember what they depend on, for when the part is joined.

    `homes` has the path in the whole of each array in the part.
    """
    relations, digests = relations_of([whole], Axes(whole).rows), Digests()
    nodes = dict(part.nodes)
    for path, home in homes.items():
        needs = relations.needs.get(home, {}).values()
        lost = [need for need in needs if not _is_whole_in(part, whole, need.path, path == home)]
        with suppress(DamageError):  # that may be why it was left out
            found = {"needs": digests.of(whole, nodes[path], lost), "tie": relations.ties.get(home)}
            if context := {key: value for key, value in found.items() if value}:
                nodes[path] = replace(nodes[path], context=nodes[path].context | context)
    return replace(part, nodes=nodes)


def _is_whole_in(part: Source, whole: Source, top: str, has_same_root: bool) -> bool:
    return top not in whole.nodes or (
        has_same_root and all(p in part.nodes for p in whole.below(top))
    )
