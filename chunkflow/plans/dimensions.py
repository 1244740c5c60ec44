"""Names for axes that xarray accepts, in a group and over a whole tree."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from chunkflow.base.patterns import lineage
from chunkflow.plans.regions import Shape

ROW_DIMENSION = "row"


def is_given_name(name: str | None, axis: int = 0, array: str = "") -> bool:
    """Whether an axis has its name from the data, and not from `name_dimensions`."""
    stem = f"{array}_{axis}" if axis else ROW_DIMENSION
    if not name or not name.startswith(stem):
        return bool(name)
    return not re.fullmatch(r"(_\d+)*", name.removeprefix(stem))


def name_dimensions(
    shapes: Mapping[str, Shape],
    declared: Mapping[str, Sequence[str | None] | None],
    groups: Collection[str] = (),
    *,
    as_tree: bool = False,
) -> dict[str, tuple[str, ...]]:
    """Name every axis, keeping the declared names where they can stand.

    First axes are "row", or "row_100" where lengths differ; axis 1 of "x" is "x_1". xarray needs a
    name to have one length in a group, and not to be that of a scalar or a group. A tree of xarray
    also needs the one length, and the one coordinate, in all below the group. Declared names give
    way to that only `as_tree`, since netCDF lets each group have its own.
    """
    unnamed = (p for p in shapes if shapes[p] and not is_given_name((declared.get(p) or [None])[0]))
    one_length = len({shapes[path][0] for path in unnamed}) == 1
    taken = {path.rpartition("/")[2] for path in [*groups, *shapes]}
    taken |= {
        name for names in declared.values() for name in (names or ())[1:] if name == ROW_DIMENSION
    }
    group_paths = set(groups)
    lengths: dict[str, dict[str, int]] = defaultdict(dict)

    def is_free(name: str, length: int, group: str, is_declared: bool) -> bool:
        scopes = lineage(group) if as_tree or not is_declared else [group]
        if any(lengths[scope].get(name, length) != length for scope in scopes):
            return False
        if not is_declared:
            return name not in taken
        namesakes = [f"{scope}/{name}".lstrip("/") for scope in scopes]
        if as_tree and namesakes[-1] in shapes and any(name in lengths[s] for s in scopes[:-1]):
            return False
        return not any(shapes.get(p) == () or (as_tree and p in group_paths) for p in namesakes)

    named = {}
    for path in sorted(shapes, key=lambda path: (path.count("/"), not declared.get(path))):
        group, _, base = path.rpartition("/")
        names: list[str] = []
        for axis, length in enumerate(shapes[path]):
            given = (declared.get(path) or [None] * (axis + 1))[axis]
            first = ROW_DIMENSION if one_length else f"{ROW_DIMENSION}_{length}"
            name = given or (f"{base}_{axis}" if axis else first)
            while name in names or not is_free(name, length, group, name == given):
                name = f"{name}_{length}"
            lengths[group][name] = length
            names.append(name)
        named[path] = tuple(names)
    return named
