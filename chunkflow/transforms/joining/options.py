"""The user's choice of how sources are joined."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from chunkflow.base.errors import UsageError
from chunkflow.model.tree import child


class Reading(NamedTuple):
    """A store records each that changed anything, so that `verify` can read its source alike."""

    decode: bool = False
    row_axis: Any = 0

    @classmethod
    def of(cls, decode: object, row_axis: Any, group: str) -> Self:
        if not isinstance(decode, bool | np.bool_):
            raise UsageError(f"decode takes True or False, not {decode!r}.")
        if isinstance(row_axis, Mapping) and all(isinstance(name, str) for name in row_axis):
            axes = {child(group, name.strip("/")): _axis(own) for name, own in row_axis.items()}
            return cls(bool(decode), axes)
        return cls(bool(decode), _axis(row_axis))


def _axis(axis: object) -> int | str:
    if isinstance(axis, str) or (isinstance(axis, int | np.integer) and not isinstance(axis, bool)):
        return axis if isinstance(axis, str) else int(axis)
    raise UsageError(
        f"row_axis takes an axis, a dimension's name, or a dict of those, not {axis!r:.60}."
    )


@dataclass(frozen=True)
class JoinOptions:
    """The keywords `sort` and `stack`, and how each source is read before that."""

    sort: bool | str | None = None
    stack: bool = False
    group: str = ""
    """Where the name of a column is counted from."""
    readings: tuple[Reading, ...] = ()

    @property
    def decodes(self) -> bool:
        return any(reading.decode for reading in self.readings)

    @classmethod
    def of(
        cls,
        sort: object,
        stack: object,
        group: object = None,
        decode: object = False,
        row_axis: object = 0,
    ) -> "JoinOptions":
        sort, stack = (bool(x) if isinstance(x, np.bool_) else x for x in (sort, stack))
        if not isinstance(sort, bool | str | None):
            raise UsageError(f"sort takes True, False or the name of one column, not {sort!r}.")
        if not isinstance(stack, bool):
            raise UsageError(f"stack takes True or False, not {stack!r}.")
        group = group.strip("/") if isinstance(group, str) else ""
        reading = Reading.of(decode, row_axis, group)
        return cls(sort, stack, group, (reading,) if any(reading) else ())
