"""The attributes that say what an array's numbers stand for."""

import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from chunkflow.formats.netcdf import SINGLE_NUMBERS
from chunkflow.model.forms import Values
from chunkflow.model.tree import Leaf, Node, plain_attribute, text_attribute

# With another value of one of these, the same number means something else.
_SCALES = re.compile(
    r"units?|calendar|scale_factor|add_offset|_FillValue|missing_value|_Unsigned|conversion"
    r"|flag_(values|masks|meanings)"
    r"|values_block_\d+_kind"  # the names of the columns in a pandas table
)
CODING = (*SINGLE_NUMBERS, "_Unsigned", "units", "calendar", "dtype")
"""The attributes by which xarray decodes numbers."""
_TIMES = re.compile(r"(.*_)?(t|x?times?|timestamps?|dates?|datetime|days?|months?|years?)", re.I)


def is_encoded(node: Node) -> bool:
    """Whether xarray would decode it, if only to take away a fill value of NaN."""
    is_clock = "since" in text_attribute(node, "units")
    is_typed = text_attribute(node, "dtype").startswith(("bool", "timedelta"))
    return is_clock or is_typed or bool(node.attributes.keys() & {*SINGLE_NUMBERS, "_Unsigned"})


def would_change(leaf: Leaf) -> bool:
    """Whether decoding gives it other values."""
    telling = scales_of(leaf).keys() - {"units", "calendar"} or " since " in text_attribute(
        leaf, "units"
    )
    return leaf.array.dtype.kind in "iuf" and is_encoded(leaf) and bool(telling)


def is_time(name: str, *leaves: Leaf) -> bool:
    """Whether a name, or the type or attributes of the arrays that bear it, speak of time."""
    return bool(_TIMES.fullmatch(name)) or any(
        leaf.array.dtype.kind == "M"
        or " since " in text_attribute(leaf, "units").lower()
        or text_attribute(leaf, "axis") == "T"
        for leaf in leaves
    )


def scales_of(node: Node) -> dict[str, Any]:
    """Return those of a node's attributes, as JSON."""
    scales = {
        name: plain_attribute(node, name) for name in node.attributes if _SCALES.fullmatch(name)
    }
    if plain_attribute(node, "dtype") == "bool":  # which xarray stores as int8
        scales["dtype"] = "bool"
    # NaN is missing whether or not an attribute says so.
    return {name: value for name, value in scales.items() if value != "NaN"}


def differing_scale(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    """Return the name of one that gives numbers another meaning. A mere spelling does not."""
    names = [name for name in {**first, **second} if first.get(name) != second.get(name)]
    if (
        {"units", "calendar"} & {*names}
        and (dates := clock_of(first))
        and dates == clock_of(second)
    ):
        names = [name for name in names if name not in ("units", "calendar")]
    return next(iter(names), None)


def unit_of(scales: Mapping[str, Any]) -> str | None:
    """Return one spelling for a unit that has several."""
    if dates := clock_of(scales):
        return repr(dates)
    unit = str(scales.get("units", "")).strip().lower()
    return (
        re.sub(r"^degree.*", "degree", re.sub(r"^met(er|re)s?$", "m", unit)).removesuffix(
            "s" * (len(unit) > 2)
        )
        or None
    )


def clock_of(scales: Mapping[str, Any]) -> list[str] | None:
    return _first_dates(str(scales.get("units")), str(scales.get("calendar", "standard")))


@lru_cache
def _first_dates(units: str, calendar: str) -> list[str] | None:
    """Return the dates that 0 and 1 stand for, which fix an origin, a step and a calendar."""
    if " since " in units:
        with suppress(ValueError, ImportError):
            dates = decoded(np.arange(2), {"units": units, "calendar": calendar.lower()})
            return list(map(repr, dates))
    return None


def decoded(values: Values, scales: Mapping[str, Any]) -> Values:
    """Apply packing and the units of time, as xarray does. It raises a ValueError if it cannot."""
    import xarray

    names = scales.keys() & {"units", "calendar", "scale_factor", "add_offset"}
    variable = xarray.Variable("row", values.reshape(-1), {name: scales[name] for name in names})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of dates that NumPy cannot hold
        return xarray.decode_cf(xarray.Dataset({"v": variable}), decode_timedelta=False)["v"].values


def counted_together(
    times: Sequence[Values], scales: Sequence[Mapping[str, Any]]
) -> tuple[Values, dict[str, str]]:
    """Return single times as numbers from one origin, with its units and calendar."""
    import xarray

    dates = np.concatenate([decoded(*pair) for pair in zip(times, scales, strict=True)])
    if dates.dtype.kind not in "MO" or len(dates) != len(times) or (dates != dates).any():
        raise ValueError("these are no single times")
    numbers = xarray.coders.CFDatetimeCoder().encode(xarray.Variable("row", dates))
    return numbers.values, {name: numbers.attrs[name] for name in ("units", "calendar")}
