"""What a conversion takes from its source, and what it has to leave."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from chunkflow.base.errors import DamageError, SourceError, UnknownNameError, UsageError
from chunkflow.base.limits import path_refusal
from chunkflow.base.patterns import as_patterns, lineage, select
from chunkflow.base.text import as_lines
from chunkflow.conversion.gathering import gathered
from chunkflow.formats.meaning.context import with_context
from chunkflow.model.arrays import allocated_boxes, check_whole
from chunkflow.model.tree import Compound, Link, Source, Unreadable, parent_of
from chunkflow.plans.regions import whole
from chunkflow.store.packs import small_arrays
from chunkflow.transforms.episodes import episode_columns
from chunkflow.transforms.joining.alignment import misaligned
from chunkflow.transforms.joining.join import Unjoined
from chunkflow.transforms.pruning import pruned
from chunkflow.transforms.source_columns import require_free_name, with_source_index

Patterns = str | Iterable[str] | None
Selection = Mapping[str, list[str]]
"""The patterns under "include" and "exclude"; or "gather" and "gather_as"; or "source_index"."""


def choose(source: Source, include: Patterns, exclude: Patterns) -> Source:
    """Return the part of a source that the user wants. Its record says how it was chosen."""
    selection = {} if include is None else {"include": as_patterns(include, "include")}
    if exclude is not None and (excluded := as_patterns(exclude, "exclude")):
        selection["exclude"] = excluded
    if not selection:
        return source
    for patterns in selection.values():
        for pattern in patterns:
            select(source.nodes, pattern, "path")
    chosen = selected(source, selection)
    if len(chosen.nodes) == 1:
        raise UsageError("include and exclude leave nothing to convert.")
    return _noting(chosen, selection)


def gather_groups(source: Source, pattern: object, gather_as: object) -> Source:
    if gather_as not in ("rows", "episodes") or not isinstance(pattern, str | None):
        raise UsageError(
            "gather takes a glob like 'data/demo_*', and gather_as 'rows' or 'episodes'."
        )
    if pattern is None:
        if gather_as != "rows":
            raise UsageError("gather_as needs the groups to gather, as in gather='data/demo_*'.")
        return source
    if "sources" in source.record:  # groups of one name in two files have become one
        raise UsageError("gather takes one source. Convert each, and open the stores as a list.")
    selection = {"gather": [pattern], "gather_as": [str(gather_as)]}
    return _noting(selected(source, selection), selection)


def number_sources(source: Source, name: object) -> Source:
    if name is None:
        return source
    selection = {"source_index": [require_free_name(name, ())]}
    return _noting(selected(source, selection), selection)


def _noting(chosen: Source, selection: Selection) -> Source:
    selections = [*chosen.record.get("selections", []), selection]
    return replace(chosen, record=chosen.record | {"selections": selections})


def selected(source: Source, selection: Selection) -> Source:
    """Apply a selection, in which a pattern may match nothing."""
    if "source_index" in selection:
        return with_source_index(source, selection["source_index"][0])
    if "gather" in selection:
        return gathered(source, *selection["gather"], *selection["gather_as"])
    dropped = _named(source, selection.get("exclude", []))
    wanted = _named(source, selection.get("include", [""])) - dropped
    lengths = {source.arrays[path].shape[:1] for path in wanted & source.arrays.keys()}
    # Shuffled rows cannot be put back without these.
    wanted |= {path for path in source.source_rows if source.arrays[path].shape in lengths}
    wanted |= set(episode_columns(source, wanted & source.arrays.keys()))
    kept = {step for path in wanted | {""} for step in lineage(path)}
    part = replace(source, nodes=pruned(source, kept, dropped))
    return with_context(source, part, {path: path for path in part.arrays})


def _named(source: Source, patterns: list[str]) -> set[str]:
    paths: set[str] = set()
    for pattern in patterns:
        with suppress(UnknownNameError):
            paths.update(select(source.nodes, pattern, "path"))
    return paths


def without_optional(source: Source) -> Source:
    """Leave out, and record, what a join can do without."""
    nodes = {path: node for path, node in source.nodes.items() if isinstance(node, Unjoined)}
    reasons = {f"/{path}": node.reason for path, node in nodes.items() if node.is_optional}
    return without(source, reasons) if reasons else source


def find_unreadable(source: Source, *, packs: bool = False) -> dict[str, str]:
    """Return all that is known to be unreadable before any copying, each with the reason."""
    reasons = source.unreadable
    reasons |= {f"/{path}": why for path, why in misaligned(source.arrays).items()}
    for path in source.nodes:
        if (reason := path_refusal(path)) and not path_refusal(parent_of(path)):
            reasons[f"/{path}"] = reason
    for path, array in source.arrays.items():
        try:
            _ = allocated_boxes(array), array.sizes  # finding them may show damage
        except DamageError as error:
            reasons[f"/{dataset_of(source, path)}"] = str(error)
    return reasons | (_damage_in_small_arrays(source, reasons) if packs else {})


def _damage_in_small_arrays(source: Source, known: Mapping[str, str]) -> dict[str, str]:
    """Found while a pack is written, it would take the whole pack with it."""
    readable, reasons = without(source, known), {}
    for path in small_arrays(readable):
        try:
            check_whole(array := readable.arrays[path])
            array.values(whole(array.shape))
        except DamageError as error:
            reasons[f"/{dataset_of(source, path)}"] = str(error)
    return reasons


def dataset_of(source: Source, path: str) -> str:
    """Return the compound dataset that an array is a field of, or else the array."""
    return next((p for p in lineage(path) if isinstance(source.nodes[p], Compound)), path)


def without(source: Source, reasons: Mapping[str, str]) -> Source:
    """Leave out each "/path" or "/path@attribute", and record that."""
    attributes = {f"/{p}@{name}" for p, n in source.nodes.items() for name in n.lost_attributes}
    gone = {
        path
        for label in reasons
        if (node := source.nodes.get(label[1:]))
        if label not in attributes or isinstance(node, Unreadable)  # a name may have an "@"
        for path in source.below(label[1:])
    }
    skipped = {**source.record.get("skipped", {}), **reasons}
    nodes = {}
    for path, node in source.nodes.items():
        if isinstance(node, Link) and node.kind == "hard" and node.target[1:] in gone:
            skipped[f"/{path}"] = f"it is a {node}"
        elif path not in gone:
            lost = {n: w for n, w in node.lost_attributes.items() if f"/{path}@{n}" not in reasons}
            nodes[path] = replace(node, lost_attributes=lost) if node.lost_attributes else node
    found = {"skipped": skipped, "unlinked": source.record.get("unlinked") or len(source.unlinked)}
    record = source.record | {key: value for key, value in found.items() if value}
    return replace(source, nodes=nodes, record=record)


def refusal(source: Source, reasons: Mapping[str, str]) -> SourceError:
    lines = as_lines(f"  {label}: {reason}" for label, reason in reasons.items())
    return SourceError(
        f"These parts of {source.location} cannot be converted:\n{lines}\n"
        "To convert the rest, use skip_unreadable=True or --skip-unreadable."
    )
