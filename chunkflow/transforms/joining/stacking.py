"""A whole source, or a group, as one row."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from chunkflow.formats import netcdf
from chunkflow.formats.meaning.axes import Axes
from chunkflow.model.arrays import DerivedArray
from chunkflow.model.forms import Values
from chunkflow.model.tree import Bare, Compound, Leaf, Node, Source
from chunkflow.plans.regions import Region, Shape

_OF_THE_OLD_SHAPE = ("chunks", "filters", "maxshape", "shape")


def without_scales(source: Source) -> Source:
    """Drop HDF5's own account of the axes, which a new one would falsify. Their names stay."""

    def plain(node: Node) -> Node:
        stale = {"DIMENSION_LABELS", *netcdf.bookkeeping(node)} - netcdf.FILE_MARKS
        return replace(
            node, attributes={n: a for n, a in node.attributes.items() if n not in stale}
        )

    nodes = {
        path: plain(node)
        for path, node in source.nodes.items()
        if not (isinstance(node, Bare) and node.kind == "dimension")
    }
    return replace(source, nodes=nodes)


def as_one_row(source: Source, kept: Collection[str], dimension: str | None) -> Source:
    """Give every array a first axis of one, but those that are `kept`."""
    own = Axes(source).dimensions
    nodes = {
        path: node if path in kept else _as_row(node, (dimension, *own.get(path, ())))
        for path, node in source.nodes.items()
    }
    return replace(source, nodes=nodes)


def _as_row(node: Node, names: tuple[str | None, ...]) -> Node:
    if not isinstance(node, Leaf | Compound):
        return node
    hdf5 = {key: value for key, value in node.hdf5.items() if key not in _OF_THE_OLD_SHAPE}
    if isinstance(node, Compound):
        shape = {"shape": [1, *node.hdf5["shape"]]} if "shape" in node.hdf5 else {}
        return replace(node, hdf5=hdf5 | shape)
    inner = node.array
    array = _OneRow(
        path=inner.path,
        shape=(1, *inner.shape),
        form=inner.form,
        fill_value=inner.fill_value,
        dimension_names=names if any(names) else None,
        inner=inner,
    )
    return replace(node, array=array, hdf5=hdf5)


@dataclass(eq=False, kw_only=True)
class _OneRow(DerivedArray):
    """An array with one more axis in front."""

    def read(self, region: Region, out: Values) -> int:
        return self.inner.read(region[1:], out[0, ...]) if out.size else 0

    @property
    def grain(self) -> Shape:
        return (1, *self.inner.grain)
