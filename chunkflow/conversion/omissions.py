"""Sentences for all that a store is known to lack of its source."""

from collections.abc import Iterator

from chunkflow.base.errors import counted, listing
from chunkflow.model.tree import Link, Source


def omissions(store: Source) -> Iterator[str]:
    for selection in store.record.get("selections", []):
        if "source_index" in selection:
            continue
        if "gather" in selection:
            yield f"The groups {selection['gather'][0]} of its source were gathered into columns."
            continue
        options = " and ".join(f"{key}={patterns}" for key, patterns in selection.items())
        yield f"The store has only a part of its source, chosen by {options}."
    if store.is_decoded:
        yield "The store has the decoded values of its source, and not those that it stored."
    if added := store.record.get("added"):
        yield f"The store has {listing(f'/{path}' for path in added)} of its own, from no source."
    yield from losses(store)


def losses(store: Source) -> Iterator[str]:
    """Name what the user did not choose to leave out."""
    for label, reason in store.record.get("skipped", {}).items():
        yield f"Left out {label}: {reason}"
    for path, node in store.nodes.items():
        if isinstance(node, Link) and node.file:
            yield f"/{path} is kept as a link, since {node.target} in {node.file} was not found."
    if count := store.record.get("unlinked"):
        objects = counted(count, "object")
        yield f"References to {objects} that no link leads to, as after a deletion, are null."
    if labels := list(dict.fromkeys(_differing_in_parts(store))):
        yield (
            f"The joined sources or groups differ in {listing(labels)}. The first one's values are "
            "shown; the others are only in the store's record, and are not exported."
        )


def _differing_in_parts(store: Source) -> Iterator[str]:
    for path, node in store.nodes.items():
        for part in node.parts.values():
            if "value" in part:
                yield f"/{path}"
            yield from (f"/{path}@{name}" for name in part.get("attributes", {}))
