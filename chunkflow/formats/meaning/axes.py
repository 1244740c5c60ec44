"""What the named dimensions of a source stand for, and which of them are its rows."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from chunkflow.base.patterns import lineage
from chunkflow.formats.meaning.units import is_time
from chunkflow.formats.netcdf import NON_COORDINATE_PREFIX, SCALE_LINKS, scales_listed
from chunkflow.model.arrays import Array
from chunkflow.model.tree import Bare, Leaf, Source, child, name_of, parent_of, text_attribute
from chunkflow.plans.dimensions import is_given_name

_LABELS = "DIMENSION_LABELS"
_PERIODS = ("t", "day", "days", "month", "months", "year", "years")
_PLACES = re.compile(
    r"[nr]?(x|y|z|lat|lon|latitude|longitude|lev|level|plev|depth|height|altitude|south_north)"
    r"([_\d].*)?",
    re.IGNORECASE,
)


def dimensions_of(array: Array) -> tuple[str | None, ...]:
    """Return the name of each axis, or None where it has none or a store has made one up."""
    names = [*(array.dimension_names or ()), *[None] * len(array.shape)][: len(array.shape)]
    base = name_of(array.path)
    return tuple(
        name if is_given_name(name, axis, base) else None for axis, name in enumerate(names)
    )


def _first_if_own(source: Source, path: str) -> str | None:
    """A store calls an unnamed first axis "row". So does the maker of a raster, on purpose."""
    first, second, *_ = (*(source.arrays[path].dimension_names or ()), None, None)
    is_marked = source.nodes[path].attributes.keys() & {*SCALE_LINKS, _LABELS}
    return first if is_marked or first == name_of(path) or second in ("col", "column") else None


class Axes:
    """The dimensions of one source. Those of one name are one, in whichever group."""

    def __init__(self, source: Source, among: Iterable[str] | None = None) -> None:
        """`among` are the arrays to look at, if not all."""
        self.source = source
        named = {path: dimensions_of(array) for path, array in source.arrays.items()}
        own = {name for names in named.values() for name in names[1:]}
        own.update(name for path in named if (name := _first_if_own(source, path)))
        self.dimensions: dict[str, tuple[str | None, ...]] = {}
        for path in named if among is None else among:
            declared = (source.arrays[path].dimension_names or ())[:1]
            is_own = bool(named[path]) and own.issuperset(declared)
            self.dimensions[path] = (
                (*declared, *named[path][len(declared) :]) if is_own else named[path]
            )
        self.along: dict[str, list[str]] = defaultdict(list)
        """The arrays that have each dimension as their first."""
        for path, names in self.dimensions.items():
            if names and names[0]:
                self.along[names[0]].append(path)
        self.later = {name for names in self.dimensions.values() for name in names[1:] if name}

    def first(self, path: str) -> str | None:
        return next(iter(self.dimensions[path]), None)

    def has_rows(self, path: str) -> bool:
        """Whether an array runs along the rows, as far as dimensions tell."""
        return bool(self.dimensions[path]) and self.first(path) in {None, *self.rows}

    @cached_property
    def rows(self) -> set[str]:
        """The dimensions that count samples. Where several are left, only lengths can decide."""
        if chosen := self.source.record.get("rows"):
            return set(chosen)
        if (joined := self.source.record.get("join", {}).get("dimensions")) is not None:
            return set(joined)
        with_data = {name for name in self.along if set(self.along[name]) - self.coordinates}
        leading = self.along.keys() - self.later
        has_unnamed = any(names and not names[0] for names in self.dimensions.values())
        # In x(sample, time), time is an axis of each sample.
        within = {n for name in leading for p in self.along[name] for n in self.dimensions[p][1:]}
        times = self.times & with_data - within
        others = {name for name in with_data & leading if not self.is_place(name)}
        choices = (
            with_data & self.unlimited,
            times if self._nbytes(times) >= self._nbytes(others - self.times) else set(),
            others,
            with_data & leading,
            leading,
        )
        rows = next(filter(None, choices), set() if has_unnamed else set(self.along))
        return self.with_companions(rows | self.ragged if rows & self.ragged else rows)

    def with_companions(self, rows: set[str]) -> set[str]:
        """Add the dimensions that are as long, and have a mere label where netCDF has a name."""
        lengths = {self._length(name) for name in rows & self.along.keys()}
        return rows | {
            name
            for name, paths in self.along.items()
            if name not in self.later and self._length(name) in lengths and not self.is_place(name)
            if _LABELS in self.source.nodes[paths[0]].attributes or name.startswith("phony_dim")
        }

    @cached_property
    def times(self) -> set[str]:
        """Beside a real time, "month" is that of a climatology."""
        found = set(filter(self.is_time, self.along))
        return {name for name in found if name.lower() not in _PERIODS} or found

    def _length(self, dimension: str) -> int:
        return self.source.arrays[self.along[dimension][0]].shape[0]

    def _nbytes(self, dimensions: set[str]) -> int:
        """Count strings as pointers, which spares reading them."""
        arrays = (self.source.arrays[path] for name in dimensions for path in self.along[name])
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)

    @cached_property
    def unlimited(self) -> set[str]:
        nodes = self.source.nodes
        grows = {
            path for path in nodes if next(iter(nodes[path].hdf5.get("maxshape", ())), 0) is None
        }
        bare = {
            name_of(p) for p in grows if isinstance(n := nodes[p], Bare) and n.kind == "dimension"
        }
        return bare | {name for name, paths in self.along.items() if grows.intersection(paths)}

    @cached_property
    def ragged(self) -> set[str]:
        """The dimensions of CF's counted rows: that of the counts, and that of what they count."""
        return {
            name
            for path in self.dimensions
            if (counted := text_attribute(self.source.nodes[path], "sample_dimension"))
            for name in (counted, self.first(path))
            if name
        }

    @cached_property
    def coordinates(self) -> set[str]:
        """The arrays that say where or when the values of others are, and their bounds."""
        names = {*self.along, *self.later}
        found = {
            p for p in self.dimensions if name_of(p).removeprefix(NON_COORDINATE_PREFIX) in names
        }
        for path in self.source.nodes:
            found.update(self.named_by(path, "coordinates"))
        return found | {bounds for path in found for bounds in self.named_by(path, "bounds")}

    def coordinates_of(self, path: str) -> list[str]:
        """Return those of an array's dimensions, and those that it or its group names."""
        names = self.dimensions[path]
        found = [own for name in names if name and (own := self._coordinate(path, name))]
        shared = self.named_by(parent_of(path), "coordinates")
        found += [own for own in shared if set(self.dimensions[own]) <= set(names)]
        found += self.named_by(path, "coordinates")
        # CF lists the cells of a grid that have data by their numbers in it.
        found += [grid for own in found for grid in self.named_by(own, "compress")]
        return [own for own in dict.fromkeys(found) if own != path]

    def own_coordinates(self, dimension: str) -> list[str]:
        return [path for path in self.along.get(dimension, ()) if name_of(path) == dimension]

    def is_time(self, dimension: str) -> bool:
        return is_time(dimension, *self._leaves(self.own_coordinates(dimension)))

    def is_place(self, dimension: str) -> bool:
        return bool(_PLACES.fullmatch(dimension)) or any(
            text_attribute(leaf, "axis") in ("X", "Y", "Z")
            or text_attribute(leaf, "units").startswith("degree")
            for leaf in self._leaves(self.own_coordinates(dimension))
        )

    def _leaves(self, paths: Iterable[str]) -> list[Leaf]:
        return [node for path in paths if isinstance(node := self.source.nodes[path], Leaf)]

    def _coordinate(self, path: str, dimension: str) -> str | None:
        def candidates() -> Iterator[str]:
            yield from (child(group, dimension) for group in reversed(lineage(parent_of(path))))
            yield from filter(None, scales_listed(self.source.nodes[path]))

        found = (own for own in candidates() if own in self.dimensions)
        return next((own for own in found if self.first(own) == name_of(own) == dimension), None)

    def named_by(self, path: str, attribute: str) -> Iterator[str]:
        """Yield the arrays that an attribute lists. Each is the nearest of its name, as in CF."""
        for name in text_attribute(self.source.nodes[path], attribute).split():
            groups = reversed(lineage(path)) if not name.startswith("/") else [""]
            paths = (child(group, name.lstrip("/")) for group in groups)
            if found := next((own for own in paths if own in self.dimensions), None):
                yield found
