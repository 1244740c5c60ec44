"""What a conversion takes from its source, and what it has to refuse."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from chunkflow.errors import SourceError, UsageError
from chunkflow.patterns import as_patterns, lineage, select
from chunkflow.storage.arrays import Source
from chunkflow.storage.zarr import format

Patterns = str | Iterable[str] | None


def choose(source: Source, include: Patterns, exclude: Patterns) -> tuple[Source, dict[str, str]]:
    """Return the part of a source to convert, and why each thing left out could not be carried.

    Anything else that cannot be carried is an error.
    """
    paths = [*source.groups, *source.arrays, *source.refused]
    refusals = dict(_refusals(source))
    attributes = [f"{path}@{name}" for path, name in refusals if name is not None]
    kept = set(paths) if include is None else _named(paths, include, "include")
    dropped = set() if exclude is None else _named([*paths, *attributes], exclude, "exclude")
    kept -= dropped
    if not kept - {""} and len(paths) > 1:
        raise UsageError("include and exclude leave nothing to convert.")
    kept = {step for path in kept | {""} for step in lineage(path)}

    skipped, blocking = {}, []
    for (path, name), reason in refusals.items():
        label = path if name is None else f"{path}@{name}"
        skipped[f"/{label}"] = reason
        if path in kept and (name is None or label not in dropped):
            blocking.append(f"  /{label}: {reason}\n")
    if blocking:
        raise SourceError(
            f"{source.location} holds things that chunkflow cannot carry:\n{''.join(blocking)}"
            "Nothing was written. To convert the rest, leave these out with exclude= or --exclude."
        )
    groups = [path for path in source.groups if path in kept]
    arrays = {path: array for path, array in source.arrays.items() if path in kept}
    return replace(source, groups=groups, arrays=arrays, refused={}), skipped


def _named(paths: list[str], patterns: str | Iterable[str], argument: str) -> set[str]:
    found = (select(paths, pattern, "path") for pattern in as_patterns(patterns, argument))
    return set().union(*found)


def _refusals(source: Source) -> Iterator[tuple[tuple[str, str | None], str]]:
    """Yield the path, the attribute's name if it is one, and the reason."""
    yield from (((path, None), reason) for path, reason in source.refused.items())
    for path in (*source.groups, *source.arrays):
        reason = format.name_refusal(path.rpartition("/")[2])
        if path in source.arrays:
            reason = reason or format.type_refusal(source.arrays[path])
        if reason:
            yield (path, None), reason
        yield from (((path, name), why) for name, why in source.refused_attributes(path).items())
