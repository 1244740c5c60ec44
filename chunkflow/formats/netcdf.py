"""Dimension scales, and the conventions that netCDF-4 builds on them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from chunkflow.model.arrays import Array, allocated_boxes
from chunkflow.model.attributes import Attribute, values_of
from chunkflow.model.stacked import StackedArray
from chunkflow.model.tree import Bare, Compound, Leaf, Node, name_of, parent_of

NON_COORDINATE_PREFIX = "_nc4_non_coord_"
"""Marks a variable that has the name of a dimension, and is not its coordinate."""

SCALE_LINKS = ("DIMENSION_LIST", "_Netcdf4Coordinates")
"""The attributes that tie an array to its dimensions."""

FILE_MARKS = {"_NCProperties", "_nc3_strict"}

CHUNKFLOW_RECORD = "_nc_chunkflow"
SINGLE_NUMBERS = ("_FillValue", "missing_value", "scale_factor", "add_offset")
"""xarray needs these as single numbers, where netCDF stores arrays of one."""
TEXT_ONLY = ("_Encoding", "_Unsigned", "bounds", "calendar", "coordinates", "dtype", "units")
"""xarray takes these for text."""

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_NETCDF_MARKS = {*FILE_MARKS, "_Netcdf4Coordinates", "_Netcdf4Dimid"}
_SCALE_MARKS = {"CLASS", "NAME", "REFERENCE_LIST"}
_LARGEST_CHECKED_DIMENSION = 2**22
# What netCDF reads past the end of a variable that has no fill value.
_DEFAULT_FILLS = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


def is_scale(node: Node) -> bool:
    return bool(_plain(node, "CLASS") == "DIMENSION_SCALE")


def has_dimensions(nodes: Mapping[str, Node]) -> bool:
    """Whether xarray's conventions are likely to be meant."""
    return any(is_scale(node) or _is_netcdf(node) for node in nodes.values())


def bookkeeping(node: Node) -> set[str]:
    """Return the attributes that netCDF keeps from its users."""
    return {*SCALE_LINKS, *_NETCDF_MARKS, *(_SCALE_MARKS if is_scale(node) else ())}


def as_xarray_reads(node: Node, is_netcdf: bool) -> dict[str, Any]:
    # xarray takes this for a wish to round the values again.
    hidden = bookkeeping(node) | ({"least_significant_digit"} if is_netcdf else set())
    kept = {name: value for name, value in node.attributes.items() if name not in hidden}
    return shown(values_of(kept), is_netcdf)


def shown(attributes: dict[str, Any], is_netcdf: bool) -> dict[str, Any]:
    """netCDF shows text for bytes, and a number for an array of one. xarray counts on both."""
    found = {}
    hidden = {*FILE_MARKS, CHUNKFLOW_RECORD}  # xarray copies the record of an array to netCDF
    for name in (name for name in attributes if name not in hidden):
        value = attributes[name]
        if type(value).__name__ == "Empty":  # h5py's, which is imported only if there is one
            value = "" if value.dtype.kind in "SO" else np.empty(0, value.dtype)
        is_boxed = isinstance(value, np.ndarray) and value.shape == (1,)
        if is_boxed and (is_netcdf or name in (*SINGLE_NUMBERS, *TEXT_ONLY)):
            value = value[0]
        is_fill = name in ("_FillValue", "missing_value")
        found[name] = value if is_fill else _as_text(value, is_netcdf)
    return found


def _as_text(value: Any, is_netcdf: bool) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "SUO" and value.ndim:
        items = [_as_text(item, is_netcdf) for item in value.flat]
        if all(isinstance(item, str) for item in items):
            texts = np.array(items, str).reshape(value.shape)
            return texts.tolist() if is_netcdf else texts
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # outside netCDF, that is binary data
            return value.decode(errors="replace" if is_netcdf else "strict")
    return value


def _is_netcdf(node: Node) -> bool:
    return bool(_NETCDF_MARKS & node.attributes.keys()) or _is_bare_dimension(node)


def _is_bare_dimension(node: Node) -> bool:
    return is_scale(node) and str(_plain(node, "NAME")).startswith(_BARE_DIMENSION)


def _plain(node: Node, name: str) -> Any:
    return node.attributes.get(name, Attribute(None)).plain


def apply_dimension_scales(nodes: dict[str, Node]) -> None:
    """Name the axes of arrays, and show netCDF variables as netCDF does."""
    numbered = {
        (parent_of(path), str(_plain(node, "_Netcdf4Dimid"))): path
        for path, node in nodes.items()
        if is_scale(node)
    }
    scales = {
        path: _scales(path, node, numbered)
        for path, node in nodes.items()
        if isinstance(node, Leaf | Compound)
    }
    for path, node in nodes.items():
        if isinstance(node, Leaf):
            owner = path
            while owner and not scales.get(owner):  # a field has the dimensions of its compound
                owner = parent_of(owner)
            node.array.dimension_names = _names(node, scales.get(owner, []))
    if any(map(_is_netcdf, nodes.values())):
        for path, node in nodes.items():
            if isinstance(node, Leaf) and _is_bare_dimension(node) and _is_blank(node.array):
                record = {"dtype": node.array.form.to_json(), "shape": list(node.array.shape)}
                nodes[path] = bare = Bare(kind="dimension", hdf5=node.hdf5 | record)
                bare.attributes, bare.lost_attributes = node.attributes, node.lost_attributes
        _pad_to_unlimited_dimensions(nodes, scales)


def scales_listed(node: Node) -> list[str | None]:
    listed = node.attributes.get(SCALE_LINKS[0])
    if not listed or listed.note.get("dtype") != {"ragged": "reference", "shape": []}:
        return []
    targets = (axis[-1] if len(axis) else "" for axis in np.ravel(listed.value))
    return [target[1:] if target.startswith("/") else None for target in targets]


def _scales(path: str, node: Node, numbered: Mapping[tuple[str, str], str]) -> list[str | None]:
    """Return the path of the scale of each axis."""
    if listed := scales_listed(node):
        return listed
    if not is_scale(node):
        return []
    # No scale can be attached to a scale, so netCDF numbers the further axes of one.
    found: list[str | None] = [path]
    for number in np.ravel(_plain(node, "_Netcdf4Coordinates"))[1:]:
        group = parent_of(path)
        while group and (group, str(number)) not in numbered:
            group = parent_of(group)
        found.append(numbered.get((group, str(number))))
    return found


def _names(node: Leaf, scales: list[str | None]) -> tuple[str | None, ...] | None:
    labels = _plain(node, "DIMENSION_LABELS")
    labels = [x if isinstance(x, str) else "" for x in labels] if isinstance(labels, list) else []
    rank = len(node.array.shape)
    pairs = zip([*scales, *[None] * rank], [*labels, *[""] * rank], strict=False)
    names = tuple(name_of(scale) if scale else label or None for scale, label in pairs)[:rank]
    return names if any(names) else None


def _is_blank(array: Array) -> bool:
    """netCDF writes nothing to a dimension, but parallel writers allocate it."""
    if len(array.shape) != 1 or array.dtype.kind not in "iuf":
        return False
    if not array.shape[0] or allocated_boxes(array) == []:
        return True
    if array.shape[0] > _LARGEST_CHECKED_DIMENSION:
        return False
    return (
        array.values((slice(0, array.shape[0]),)).tobytes() == array.fill.tobytes() * array.shape[0]
    )


def _pad_to_unlimited_dimensions(
    nodes: Mapping[str, Node], scales: Mapping[str, list[str | None]]
) -> None:
    """An unlimited dimension is as long as its longest variable, and the others are filled up."""
    leaves = {path: node for path in scales if isinstance(node := nodes[path], Leaf)}
    lengths: dict[str | None, int] = {}
    for path, leaf in leaves.items():
        for scale, length in zip(scales[path], leaf.array.shape, strict=False):
            if scale and scale in nodes and nodes[scale].hdf5.get("maxshape", [0])[0] is None:
                lengths[scale] = max(length, lengths.get(scale, 0))
    for path, leaf in leaves.items():
        array = leaf.array
        axes = zip([*scales[path], *[None] * len(array.shape)], array.shape, strict=False)
        shape = tuple(lengths.get(scale, length) for scale, length in axes)
        if shape != array.shape:
            leaf.hdf5["shape"] = list(array.shape)
            leaf.array = StackedArray.of([array], shape)
            if "fill" not in leaf.hdf5 or "never_filled" in leaf.hdf5:
                leaf.array.fill_value = _netcdf_fill(leaf)


def _netcdf_fill(leaf: Leaf) -> Any:
    fields = leaf.attributes.get("_FillValue", Attribute(None)).fields() or {}
    if () in fields and fields[()].form == leaf.array.form and fields[()].values.size == 1:
        return fields[()].values.flat[0]
    return _DEFAULT_FILLS.get(leaf.array.dtype.str[1:])
