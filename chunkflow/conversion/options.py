"""Reading the user's choices: what to convert, and in what layout."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from chunkflow.arguments import whole_number
from chunkflow.errors import UsageError
from chunkflow.patterns import as_patterns, lineage, select
from chunkflow.plans.layout import Nbytes, Wish
from chunkflow.sizes import parse_size
from chunkflow.storage.arrays import Array, Source

Extent = int | str | Sequence[int]
ExtentChoice = Extent | Mapping[str, Extent] | None
Patterns = str | Iterable[str] | None

_NUMBERS = re.compile(r"\(?\s*(\d+(\s*[,x]\s*\d+)*)\s*,?\s*\)?")
_THOUSANDS = re.compile(r",\s*0\d")


def choose(source: Source, include: Patterns, exclude: Patterns) -> Source:
    """Return the part of a source that is included and not excluded, with the groups above it."""
    paths = [*source.groups, *source.arrays, *source.refused]

    def named(patterns: str | Iterable[str], argument: str) -> set[str]:
        found = (select(paths, pattern, "path") for pattern in as_patterns(patterns, argument))
        return set().union(*found)

    kept = set(paths) if include is None else named(include, "include")
    kept -= set() if exclude is None else named(exclude, "exclude")
    if not kept - {""} and len(paths) > 1:
        raise UsageError("include and exclude leave nothing to convert.")
    kept = {step for path in kept | {""} for step in lineage(path)}
    return replace(
        source,
        groups=[path for path in source.groups if path in kept],
        arrays={path: array for path, array in source.arrays.items() if path in kept},
        refused={path: reason for path, reason in source.refused.items() if path in kept},
    )


def wishes(choice: ExtentChoice, arrays: Mapping[str, Array], argument: str) -> dict[str, Wish]:
    """Return the chunk or shard that the user wants for each array. A later pattern wins."""
    if choice is None:
        return {}
    if not isinstance(choice, Mapping):
        return dict.fromkeys(arrays, _wish(choice, argument))
    return {
        path: _wish(choice[pattern], argument)
        for pattern in as_patterns(choice, argument)
        for path in select(arrays, pattern, "array")
    }


def _wish(extent: object, argument: str) -> Wish:
    if isinstance(extent, str):
        if not (match := _NUMBERS.fullmatch(extent.strip())):
            return Nbytes(parse_size(extent, argument))
        if _THOUSANDS.search(extent):
            raise UsageError(f"{argument} is {extent!r}. A comma separates axes, not thousands.")
        numbers = [int(number) for number in re.findall(r"\d+", match[1])]
        extent = numbers if len(numbers) > 1 else numbers[0]
    if isinstance(extent, Sequence):
        return tuple(whole_number(f"Each axis of {argument}", length, 1) for length in extent)
    return whole_number(argument, extent, 1)
