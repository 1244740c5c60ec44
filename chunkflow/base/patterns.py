"""Choosing paths by name, by group or by glob."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import chain, count

from chunkflow.base.errors import UnknownNameError, UsageError, listing


def as_patterns(patterns: str | Iterable[str], argument: str) -> list[str]:
    """Accept one pattern or several."""
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    items = list(patterns) if several else [patterns]
    names = [item for item in items if isinstance(item, str)]
    if len(names) < len(items):
        raise UsageError(f"{argument} takes a name or a list of names, not {patterns!r}.")
    return names


def lineage(path: str) -> list[str]:
    """Return the path and the groups above it: "a/b" gives "", "a" and "a/b"."""
    parts = path.split("/") if path else []
    return ["/".join(parts[:depth]) for depth in range(len(parts) + 1)]


def select(paths: Collection[str], pattern: str, noun: str) -> list[str]:
    """Return the paths at or below those that `pattern` names, of which there must be one.

    A pattern that is itself a path is never read as a glob.
    """
    name = pattern.strip("/")
    found = [path for path in paths if not name or f"{path}/".startswith(f"{name}/")]
    found = found or [p for p in paths if any(fnmatchcase(step, name) for step in lineage(p)[1:])]
    if not found:
        raise unknown_name(pattern, paths, noun)
    return found


def natural_order(name: object) -> tuple[list[tuple[int, str]], str]:
    """Put "part2" before "part10"."""
    pieces = re.split(r"0*([0-9]+)", str(name))
    return [(len(piece) * (odd % 2), piece) for odd, piece in enumerate(pieces)], str(name)


def free_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, or if that is taken `name_2`, `name_3` and so on."""
    candidates = chain([name], (f"{name}_{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def unknown_name(name: object, known: Collection[str], noun: str) -> UnknownNameError:
    """Build the error for a name that matches nothing, with the nearest one that would."""
    by_spelling = {path.lower(): path for path in known if path}
    near = get_close_matches(str(name).lower(), by_spelling, n=1)
    guess = f" Did you mean {by_spelling[near[0]]!r}?" if near else ""
    choices = (
        f"Choose from: {listing(filter(None, known), 20)}." if by_spelling else "There is none."
    )
    return UnknownNameError(f"No {noun} matches {name!r}.{guess} {choices}")
