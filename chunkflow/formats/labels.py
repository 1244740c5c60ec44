"""The names of a Zarr array's axes, as the labels that HDF5 has for them."""

import re
from collections.abc import Iterator
from dataclasses import replace

from chunkflow.formats.netcdf import SCALE_LINKS, is_scale
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Text, encode, objects
from chunkflow.model.tree import Compound, Leaf, Source
from chunkflow.plans.dimensions import is_given_name

LABELS = "DIMENSION_LABELS"

Names = tuple[str | None, ...]


def labelled(source: Source) -> Source:
    """Label the datasets whose axes have names that their attributes do not give."""
    named, nodes = dict(_unlabelled(source)), dict(source.nodes)
    # A name such as "row" is the user's own if it stands beside one that surely is.
    own = {name for names in named.values() if not _are_made_up(names) for name in names if name}
    for path, names in named.items():
        if own.intersection(names):
            labels = objects((encode(name or "") for name in names), (len(names),))
            attributes = nodes[path].attributes | {LABELS: Attribute.of(Text(), labels)}
            nodes[path] = replace(nodes[path], attributes=attributes)
    return replace(source, nodes=nodes)


def _unlabelled(source: Source) -> Iterator[tuple[str, Names]]:
    fields: set[str] = set()
    for path, node in source.nodes.items():
        if path in fields or not isinstance(node, Leaf | Compound):
            continue
        fields.update(below := list(source.below(path)))
        array = next(filter(None, map(source.arrays.get, below)), None)
        is_named = is_scale(node) or node.attributes.keys() & {LABELS, *SCALE_LINKS}
        if array and array.dimension_names and not is_named:
            rank = len(node.hdf5.get("shape", array.shape))
            yield path, array.dimension_names[:rank]


def _are_made_up(names: Names) -> bool:
    """Whether all have the form of those that a store gives to axes without a name."""
    return not any(map(is_given_name, names[:1])) and all(
        not name or re.fullmatch(rf".+_{axis}(_\d+)*", name, re.DOTALL)
        for axis, name in enumerate(names[1:], 1)
    )
