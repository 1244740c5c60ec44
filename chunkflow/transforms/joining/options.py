"""The user's choice of how sources are joined."""

from dataclasses import dataclass

import numpy as np

from chunkflow.base.errors import UsageError


@dataclass(frozen=True)
class JoinOptions:
    """The keywords `sort` and `stack`."""

    sort: bool | str | None = None
    stack: bool = False
    group: str = ""
    """Where the name of a column is counted from."""

    @classmethod
    def of(cls, sort: object, stack: object, group: object = None) -> "JoinOptions":
        sort, stack = (bool(x) if isinstance(x, np.bool_) else x for x in (sort, stack))
        if not isinstance(sort, bool | str | None):
            raise UsageError(f"sort takes True, False or the name of one column, not {sort!r}.")
        if not isinstance(stack, bool):
            raise UsageError(f"stack takes True or False, not {stack!r}.")
        return cls(sort, stack, group.strip("/") if isinstance(group, str) else "")
