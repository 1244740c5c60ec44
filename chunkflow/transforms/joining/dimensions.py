"""Along which named dimensions one source goes on where another ends."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from chunkflow.formats.meaning.axes import Axes
from chunkflow.formats.meaning.relations import are_equal
from chunkflow.formats.meaning.units import is_time, scales_of
from chunkflow.model.tree import Leaf, Source, name_of

_SAMPLES = re.compile(
    r"(.*_)?(n|i|idx|index|ids?|obs\w*|(sample|example|event|record|batch|item|frame|step)(e?s)?)",
    re.IGNORECASE,
)
_PARTS = re.compile(r"(n_?)?(xyz|ax[ie]s|dim|comp|coord|feat|chan|var|class)\w*", re.IGNORECASE)
_MAPS = re.compile(r"(y|lat|latitude) (x|lon|longitude)", re.IGNORECASE)
_COUNTED = 16


class SharedAxes:
    """The dimensions of several sources. Those that are not the rows describe all of them."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self.first = Axes(sources[0])

    @cached_property
    def rows(self) -> set[str]:
        """It is empty if the sources lie side by side, as the images of one grid do."""
        axes = self.first
        if chosen := self._sources[0].record.get("rows"):
            return set(chosen)
        if axes.unlimited or axes.ragged:
            return axes.with_companions(axes.unlimited | axes.ragged)
        leading = axes.along.keys() - axes.later
        times = {
            name
            for name in axes.times
            if any(
                map(
                    self.differs,
                    axes.along[name] if name in leading else axes.own_coordinates(name),
                )
            )
        }
        others = {name for name in leading if not axes.is_time(name)}
        possible = {name for name in others if not self._describes_all(name, bool(times))}
        if not times and len(leading) == 1:
            return possible | axes.times & leading
        changing = times | {n for n in possible if any(map(self.differs, axes.along[n]))}
        return axes.with_companions(changing or (possible | axes.times) & axes.rows or possible)

    @cached_property
    def scalar_coordinates(self) -> list[str]:
        """Those that tell the sources apart, with times first."""
        axes = self.first
        scalars = [path for path, names in axes.dimensions.items() if not names and axes.along]
        found = [p for p in scalars if p in axes.coordinates or self.is_time(p) if self.differs(p)]
        return sorted(found, key=lambda path: not self.is_time(path))

    def is_time(self, path: str) -> bool:
        leaf = self._sources[0].nodes[path]
        return isinstance(leaf, Leaf) and is_time(name_of(path), leaf)

    def differs(self, path: str) -> bool:
        first, *others = (source.nodes.get(path) for source in self._sources)
        assert isinstance(first, Leaf)
        return any(
            not are_equal(first.array, other.array)
            # xarray counts each file's scalar time from itself, so all are 0.
            or (not first.array.shape and scales_of(first) != scales_of(other))
            for other in others
            if isinstance(other, Leaf)
        )

    def _describes_all(self, dimension: str, has_time: bool) -> bool:
        axes = self.first
        if _SAMPLES.fullmatch(dimension):
            return False
        is_place, scalars = axes.is_place(dimension), self.scalar_coordinates
        is_dated = any(map(self.is_time, scalars))
        if is_place and (has_time or is_dated):
            return True
        paths = axes.along[dimension]
        if len({s.arrays[paths[0]].shape[:1] for s in self._sources if paths[0] in s.arrays}) > 1:
            return False
        seconds = {name for path in paths for name in axes.dimensions[path][1:2]}
        is_table = not is_place and all(name and _PARTS.fullmatch(name) for name in seconds)
        if not (coordinates := [path for path in paths if path in axes.coordinates]):
            is_map = any(_MAPS.fullmatch(f"{dimension} {name}") for name in seconds)
            return is_map or (is_dated and not is_table)
        if any(map(self.differs, coordinates)) or (is_table and not seconds and not has_time):
            return False
        return is_place or bool(scalars) or not all(map(self._only_counts, coordinates))

    def _only_counts(self, path: str) -> bool:
        """Whether a coordinate is 0, 1, 2 or 1, 2, 3, which each file may start anew."""
        array = self._sources[0].arrays[path]
        if len(array.shape) > 1 or array.dtype.kind not in "iuf":
            return False
        values = array.values((slice(0, min(_COUNTED, *array.shape)),))
        return any(np.array_equal(values, np.arange(len(values)) + start) for start in (0, 1))
