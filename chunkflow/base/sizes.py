"""Numbers of bytes, as people type and read them."""

import math
import re
from contextlib import suppress
from fractions import Fraction
from numbers import Real

from chunkflow.base.errors import UsageError

KiB, MiB, GiB = 2**10, 2**20, 2**30

_MOST_NBYTES = 2**60
_PREFIXES = "kmgtp"
_SIZE = re.compile(
    r"(?P<number>(\d+(_\d+)*\.?\d*|\.\d+)(e\+?\d\d?)?)\s*"
    rf"((?P<prefix>[{_PREFIXES}])(?P<binary>i)?)?(b|bytes?)?"
)


def parse_size(size: object, name: str) -> int:
    """Read 1000, "2GB", "2 gib" or "512m" as bytes. As in Dask, only a unit with an i is binary."""
    nbytes = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        power = _PREFIXES.index(match["prefix"]) + 1 if match["prefix"] else 0
        with suppress(ValueError):  # it has thousands of digits
            nbytes = int(Fraction(match["number"]) * (1024 if match["binary"] else 1000) ** power)
    elif isinstance(size, Real) and not isinstance(size, bool):
        with suppress(OverflowError, ValueError):
            nbytes = int(float(size))
    if not 1 <= nbytes <= _MOST_NBYTES:
        comma = " Use a point for decimals, and no commas." if "," in str(size) else ""
        raise UsageError(
            f"{name} is {size!r:.40}, which is not a positive size that a machine could have. "
            f"Write it like 512MiB or 1.5GB, or as a number of bytes.{comma}"
        )
    return nbytes


def format_size(nbytes: float, *, round_up: bool = False) -> str:
    """Write a size that `parse_size` reads. With `round_up`, it reads back as no less."""
    power = sum(nbytes >= 1024**step for step in range(1, len(_PREFIXES) + 1))
    if power == 0:
        return f"{math.ceil(nbytes)} B"
    tenths = Fraction(nbytes) * 10 / 1024**power
    shown = (math.ceil(tenths) if round_up else round(tenths)) / 10
    return f"{shown:g} {_PREFIXES[power - 1].upper()}iB"
