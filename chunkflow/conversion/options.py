"""Reading the user's choice of chunks and shards."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from chunkflow.base.arguments import whole_number
from chunkflow.base.errors import UsageError
from chunkflow.base.patterns import as_patterns, select
from chunkflow.base.sizes import parse_size
from chunkflow.model.arrays import Array
from chunkflow.plans.layout import Nbytes, Wish
from chunkflow.plans.regions import Shape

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
    dimensions = {path: _dimensions(array) for path, array in arrays.items()}
    noun = "array or dimension" if any(map(any, dimensions.values())) else "array"
    found: dict[str, Wish] = {}
    for key in as_patterns(choice, argument):
        having = [path for path, names in dimensions.items() if key in names]
        is_whole = bool(having) and str(choice[key]).strip() in ("-1", "None")
        wish = 0 if is_whole else _wish(choice[key], argument)
        if having and type(wish) is tuple and len(wish) == 1:
            (wish,) = wish
        if having and isinstance(wish, int):
            for path in having:
                found[path] = _along(key, wish, arrays[path], found.get(path))
        else:
            found |= dict.fromkeys(select(arrays, key, noun), wish)
    return found


def _dimensions(array: Array) -> Sequence[str | None]:
    return (array.dimension_names or ())[: len(array.shape)]


def _along(dimension: str, length: int, array: Array, earlier: Wish | None) -> Shape:
    """As in xarray, an axis is whole unless it is named. So it is for a length of 0."""
    box = [max(1, own) for own in array.shape]
    given = (earlier,) if isinstance(earlier, int) else earlier
    if given and not isinstance(given, Nbytes):
        box[: len(given)] = given
    for axis, name in enumerate(_dimensions(array)):
        if name == dimension:
            box[axis] = length or max(1, array.shape[axis])
    return tuple(box)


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
