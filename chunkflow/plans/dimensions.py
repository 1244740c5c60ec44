"""Names for axes that xarray accepts, in a group and over a whole tree."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from chunkflow.plans.regions import Shape

ROW_DIMENSION = "row"


def name_dimensions(
    shapes: Mapping[str, Shape],
    declared: Mapping[str, Sequence[str | None] | None],
    groups: Collection[str] = (),
) -> dict[str, tuple[str, ...]]:
    """Name every axis, keeping the declared names where they can stand.

    First axes are "row", or "row_100" where lengths differ; axis 1 of "x" is "x_1". xarray needs a
    name to have one length in a group and all below it, and to be no other array's name.
    """
    one_length = len({shape[0] for shape in shapes.values() if shape}) == 1
    nodes: dict[str, set[Shape]] = defaultdict(set)
    for path in [*groups, *shapes]:
        nodes[path.rpartition("/")[2]].add(shapes.get(path, ()))
    lengths: dict[tuple[str, str], int] = {}

    def is_free(name: str, length: int, group: str, is_declared: bool) -> bool:
        parts = group.split("/") if group else []
        scopes = ("/".join(parts[:depth]) for depth in range(len(parts) + 1))
        if any(lengths.get((scope, name), length) != length for scope in scopes):
            return False
        return name not in nodes or (is_declared and () not in nodes[name])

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
            lengths[group, name] = length
            names.append(name)
        named[path] = tuple(names)
    return named
