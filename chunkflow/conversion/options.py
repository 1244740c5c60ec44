"""Reading the user's choice of chunks and shards."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from chunkflow.arguments import whole_number
from chunkflow.errors import UsageError
from chunkflow.patterns import as_patterns, select
from chunkflow.plans.layout import Nbytes, Wish
from chunkflow.sizes import parse_size
from chunkflow.storage.arrays import Array

Extent = int | str | Sequence[int]
ExtentChoice = Extent | Mapping[str, Extent] | None

_NUMBERS = re.compile(r"\(?\s*(\d{1,18}(\s*[,x]\s*\d{1,18})*)\s*,?\s*\)?")
_THOUSANDS = re.compile(r",\s*0\d")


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
    if isinstance(extent, np.ndarray):
        extent = extent.tolist()
    if isinstance(extent, Sequence):
        return tuple(whole_number(f"Each axis of {argument}", length, 1) for length in extent)
    return whole_number(argument, extent, 1)
