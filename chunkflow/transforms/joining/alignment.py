"""Which arrays line up, and whether the columns of joined sources still pair the right rows."""

from collections import defaultdict
from collections.abc import Mapping

from chunkflow.base.errors import counted, listing
from chunkflow.model.arrays import Array
from chunkflow.model.stacked import StackedArray

Lengths = tuple[int, ...]
"""The rows of an array in each source."""


_SETS_SHOWN = 12


def by_length(arrays: Mapping[str, Array]) -> dict[int, list[str]]:
    """Group the names of the arrays that have rows."""
    names = defaultdict(list)
    for name, array in arrays.items():
        if array.shape:
            names[array.shape[0]].append(name)
    return dict(names)


def describe_lengths(names: Mapping[int, list[str]]) -> str:
    lengths = sorted(names, reverse=True)
    lines = [f"  {counted(n, 'row')}: {listing(names[n])}" for n in lengths[:_SETS_SHOWN]]
    if len(lengths) > _SETS_SHOWN:
        lines.append(f"  and {counted(len(lengths) - _SETS_SHOWN, 'other length')}")
    return "\n".join(lines)


def misaligned(arrays: Mapping[str, Array]) -> dict[str, str]:
    """Find the joined arrays that seem to be columns of a table, and are out of step with it."""
    tables: dict[Lengths, list[StackedArray]] = defaultdict(list)
    names = {}
    for path, array in arrays.items():
        if isinstance(array, StackedArray) and array.origins:
            tables[tuple(part.shape[0] for part in array.parts)].append(array)
            names[array] = path
    widest_first = sorted(tables, key=lambda lengths: -len(tables[lengths]))
    by_total: dict[int, Lengths] = {}
    reasons = {}
    for lengths in widest_first:
        # With the same total, two would open as one dataset and nothing would look wrong.
        model = by_total.setdefault(sum(lengths), lengths)
        if model == lengths and len(tables[lengths]) == 1 and _resemble(lengths, widest_first[0]):
            model = widest_first[0]
        if model == lengths:
            continue
        number = next(n for n, length in enumerate(lengths) if length != model[n])
        for array in tables[lengths]:
            reasons[names[array]] = (
                f"it has {counted(lengths[number], 'row')} in {array.origins[number]}, where "
                f"{names[tables[model][0]]!r} has {model[number]:,}, so their rows would not line "
                "up (if they need not, take them one at a time)"
            )
    return reasons


def _resemble(first: Lengths, second: Lengths) -> bool:
    """Whether two arrays have as many rows in the first source, or in half of all."""
    agree = [a == b for a, b in zip(first, second, strict=True) if a or b]
    return any(agree[:1]) or 2 * sum(agree) >= len(agree)
