"""What a conversion takes from its source, and what it has to leave."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from chunkflow.errors import DamageError, SourceError, UsageError
from chunkflow.patterns import as_patterns, lineage, select
from chunkflow.storage.forms import Json
from chunkflow.storage.joining import misaligned
from chunkflow.storage.pruning import pruned
from chunkflow.storage.tree import Compound, Link, Source

Patterns = str | Iterable[str] | None


def choose(source: Source, include: Patterns, exclude: Patterns) -> Source:
    """Return the part of a source that the user wants. Its record says how it was chosen."""
    choice: Json = {
        argument: patterns
        for argument, given in (("include", include), ("exclude", exclude))
        if given is not None
        and ((patterns := as_patterns(given, argument)) or argument == "include")
    }
    record = {
        key: value for key, value in source.record.items() if key not in ("include", "exclude")
    }
    if not choice:
        return replace(source, record=record)
    kept = _named(source, choice.get("include", [""]))
    dropped = _named(source, choice.get("exclude", []))
    if not kept - dropped - {""}:
        raise UsageError("include and exclude leave nothing to convert.")
    kept = {step for path in kept - dropped for step in lineage(path)}
    return replace(source, nodes=pruned(source, kept, dropped), record=record | choice)


def _named(source: Source, patterns: list[str]) -> set[str]:
    return set().union(*(select(source.nodes, pattern, "path") for pattern in patterns))


def find_unreadable(source: Source) -> dict[str, str]:
    """Return all that is known to be unreadable before any copying, each with the reason."""
    reasons = source.unreadable
    reasons |= {f"/{path}": why for path, why in misaligned(source.arrays).items()}
    for path, array in source.arrays.items():
        try:
            array.nbytes, array.allocated  # noqa: B018  (both read from the source)
        except DamageError as error:
            reasons[f"/{dataset_of(source, path)}"] = str(error)
    return reasons


def dataset_of(source: Source, path: str) -> str:
    """Return the compound dataset that an array is a field of, or else the array."""
    return next((p for p in lineage(path) if isinstance(source.nodes[p], Compound)), path)


def without(source: Source, reasons: Mapping[str, str]) -> Source:
    """Leave out each "/path" or "/path@attribute", and record that."""
    tops = [label[1:] for label in reasons if label[1:] in source.nodes]
    gone = {path for top in tops for path in source.below(top)}
    skipped = {**source.record.get("skipped", {}), **reasons}
    nodes = {}
    for path, node in source.nodes.items():
        if isinstance(node, Link) and node.kind == "hard" and node.target[1:] in gone:
            skipped[f"/{path}"] = f"it is a {node}"
        elif path not in gone:
            lost = {
                n: why for n, why in node.lost_attributes.items() if f"/{path}@{n}" not in reasons
            }
            nodes[path] = replace(node, lost_attributes=lost) if node.lost_attributes else node
    return replace(
        source, nodes=nodes, record=source.record | ({"skipped": skipped} if skipped else {})
    )


def refusal(source: Source, reasons: Mapping[str, str]) -> SourceError:
    lines = "".join(f"  {label}: {reason}\n" for label, reason in reasons.items())
    return SourceError(
        f"These parts of {source.location} cannot be converted:\n{lines}"
        "To convert the rest, use skip_unreadable=True or --skip-unreadable."
    )


def omissions(store: Source) -> list[str]:
    """Say what the conversion that made a store left out."""
    record = store.record
    lines = [f"Left out {label}: {why}" for label, why in record.get("skipped", {}).items()]
    chosen = [f"{key}={record[key]}" for key in ("include", "exclude") if key in record]
    return lines + [
        f"The store has only a part of its source, chosen by {' and '.join(chosen)}."
    ] * bool(chosen)
