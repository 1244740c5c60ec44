"""Scalar coordinates that tell sources apart, such as the day of an image."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from chunkflow.formats.meaning.axes import Axes
from chunkflow.formats.meaning.units import counted_together, differing_scale, scales_of
from chunkflow.model.arrays import DerivedArray
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Values
from chunkflow.model.in_memory import MemoryArray
from chunkflow.model.tree import Leaf, Source
from chunkflow.plans.regions import Region, whole


def with_one_origin(sources: Sequence[Source], paths: Iterable[str]) -> Sequence[Source]:
    """xarray counts a file's only time from itself, so all are 0. Count them from one origin."""
    for path in paths:
        leaves = [leaf for source in sources if isinstance(leaf := source.nodes.get(path), Leaf)]
        scales = [scales_of(leaf) for leaf in leaves]
        if not any(differing_scale(scales[0], own) for own in scales):
            continue
        with suppress(ValueError, TypeError, ImportError):  # the join then names the difference
            values = [leaf.array.values(whole(leaf.array.shape)) for leaf in leaves]
            numbers, shared = counted_together(values, scales)
            sources = [
                _with(source, path, _recounted(leaf, own, shared))
                for source, leaf, own in zip(sources, leaves, numbers, strict=True)
            ]
    return sources


def _recounted(leaf: Leaf, numbers: Values, scales: dict[str, str]) -> Leaf:
    array = MemoryArray.of(leaf.array.path, numbers.reshape(leaf.array.shape))
    array.dimension_names = leaf.array.dimension_names
    kept = {n: a for n, a in leaf.attributes.items() if n not in {*scales_of(leaf), "_FillValue"}}
    return Leaf(array=array, attributes=kept | {n: Attribute(text) for n, text in scales.items()})


def for_each_row(source: Source, paths: Iterable[str], dimension: str) -> Source:
    """Repeat scalars along a dimension, as xarray does with coordinates that differ."""
    for length in [source.arrays[p].shape[0] for p in Axes(source).along[dimension][:1]]:
        for path in paths:
            if isinstance(leaf := source.nodes.get(path), Leaf) and not leaf.array.shape:
                inner, names = leaf.array, (dimension,)
                array = _Repeated(
                    path=path, shape=(length,), form=inner.form, dimension_names=names, inner=inner
                )
                source = _with(source, path, replace(leaf, array=array))
    return source


def _with(source: Source, path: str, leaf: Leaf) -> Source:
    return replace(source, nodes=source.nodes | {path: leaf})


@dataclass(eq=False, kw_only=True)
class _Repeated(DerivedArray):
    """A scalar, once for each row."""

    def read(self, region: Region, out: Values) -> int:
        out[...] = self.inner.values(())
        return self.inner.nbytes
