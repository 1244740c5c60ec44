"""Arrays of records, as one array for each field, and blocks in which to read those together."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from chunkflow.base.sizes import MiB
from chunkflow.model.arrays import (
    Array,
    Composite,
    KnowsStoredSize,
    PartlyAllocated,
    allocated_boxes,
    independent,
    nbytes_on_disk,
    view,
    view_of_last_axes,
)
from chunkflow.model.attributes import Names
from chunkflow.model.forms import Form, Values, form_of
from chunkflow.model.stacked import pieces, with_pieces
from chunkflow.model.tree import Compound, Group, Leaf, Node, Unreadable
from chunkflow.plans.coverage import Boxes
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    cell_region,
    clip,
    grow,
    overlaps,
    round_up,
    shape_of,
    whole,
    within,
)

_BAND_NBYTES = 2 * MiB
# The bands of joined files do not line up, so one read may span two.
_SHARED_BANDS = 2

BLOCK_NBYTES = 16 * MiB
BLOCK_COPIES = 4
"""A block is held as read, as converted, and about twice more as it is compared or compressed."""


@dataclass(eq=False, kw_only=True)
class FieldArray(Composite, PartlyAllocated, KnowsStoredSize):
    """One field of `records`. A field that is an array adds its axes to theirs."""

    records: Array
    layout: np.dtype[Any]
    """That of the records, with this field alone."""
    has_one_fill: bool
    shared: "deque[tuple[tuple[Array, Index], Values]] | None" = None

    def read(self, region: Region, out: Values) -> int:
        rank, nbytes = len(self.records.shape), 0
        for index, in_band, in_region in overlaps(region[:rank], self.band):
            if self.shared is None:
                records = np.empty(shape_of(in_region), self.records.dtype)
                nbytes += self.records.read(within(region[:rank], in_region), records)
            else:
                records = view(self._shared_band(self.shared, index), in_band)
            values = _pick(records, self.layout, self.form)
            view(out, in_region)[...] = view_of_last_axes(values, region[rank:])
        return nbytes

    def _shared_band(self, shared: deque[Any], index: Index) -> Values:
        key = (self.records, index)
        band: Values | None = next((values for held, values in shared if held == key), None)
        if band is None:
            band = self.records.values(cell_region(index, self.band, self.records.shape))
            shared.append((key, band))
        return band

    @cached_property
    def band(self) -> Shape:
        """The box of records that is decoded at once."""
        records = self.records
        grain = clip(records.grain, (1,) * len(records.shape) if self.is_stream else records.shape)
        return grow(grain, records.shape, _BAND_NBYTES // records.sizes.item_nbytes)

    @property
    def inputs(self) -> Sequence[Array]:
        return [self.records]

    @property
    def grain(self) -> Shape:
        return (*self.records.grain, *self.shape[len(self.records.shape) :])

    @property
    def scratch_nbytes(self) -> int:
        band = self.records.sizes.box_nbytes(self.band)
        return self.records.scratch_nbytes + (_SHARED_BANDS + 1) * band

    @property
    def index_nbytes(self) -> int:
        return self._share_of(self.records.index_nbytes)

    def measure_stored(self) -> int:
        return self._share_of(nbytes_on_disk(self.records))

    def _share_of(self, nbytes: int) -> int:
        return nbytes * self.nbytes // max(1, self.records.nbytes)

    def find_allocated(self) -> Boxes:
        if not self.has_one_fill or (boxes := allocated_boxes(self.records)) is None:
            return None
        return [(*box, *whole(self.shape[len(box) :])) for box in boxes]

    def through_library(self) -> Array:
        return replace(self, records=independent(self.records))


def first_field(array: Array) -> FieldArray | None:
    """Return the field that an array is, or begins with."""
    return next((part for part in pieces(array) if isinstance(part, FieldArray)), None)


def families(arrays: Mapping[str, Array]) -> list[list[str]]:
    """Group the paths of the fields of the same records. Every other array is alone."""
    found: dict[object, list[str]] = {}
    for path, array in arrays.items():
        field = first_field(array)
        found.setdefault(field.records if field else path, []).append(path)
    return list(found.values())


def sharing(arrays: Iterable[Array], band: Shape | None = None) -> list[Array]:
    """Return copies for one thread, which decode records once if they are read side by side."""
    shared: deque[Any] = deque(maxlen=_SHARED_BANDS)

    def share(piece: Array) -> Array:
        if isinstance(piece, FieldArray):
            piece = replace(piece, shared=shared)
            piece.band = band or piece.band
        return piece

    return [with_pieces(array, share) if first_field(array) else array for array in arrays]


def field_array(
    records: Array, layout: np.dtype[Any], names: Names, form: Form | None = None
) -> FieldArray:
    """View a field of records, whose bytes have the given layout."""
    dtype, axes = field_type(layout, names)
    form = form or form_of(dtype)
    layout = np.dtype([("record", _only(layout, names))])
    fills = _pick(records.fill, layout, form).astype(form.dtype).reshape(-1)
    return FieldArray(
        path=field_path(records.path, names),
        shape=(*records.shape, *axes),
        form=form,
        chunks=(*records.chunks, *axes) if records.chunks else None,
        compression=records.compression,
        dimension_names=records.dimension_names and (*records.dimension_names, *[None] * len(axes)),
        fill_value=fills[0],
        fortran_order=records.fortran_order,
        is_stream=records.is_stream,
        records=records,
        layout=layout,
        has_one_fill=fills.tobytes() == fills[:1].tobytes() * len(fills),
    )


def _only(layout: np.dtype[Any], names: Names) -> np.dtype[Any]:
    """Drop the other fields, as NumPy goes through all of them to make a view."""
    if layout.subdtype:
        return np.dtype((_only(layout.base, names), layout.shape))
    if not names or not layout.fields:
        return layout
    member, offset = layout.fields[names[0]][:2]
    formats = [_only(member, names[1:])]
    return np.dtype(
        {"names": ["field"], "formats": formats, "offsets": [offset], "itemsize": layout.itemsize}
    )


def _pick(records: Values, layout: np.dtype[Any], form: Form) -> Values:
    values = records.view(layout)
    while values.dtype.names:
        values = values[values.dtype.names[0]]
    return values.view(form.dtype) if form.dtype.kind == "V" else values


def field_type(layout: np.dtype[Any], names: Names) -> tuple[np.dtype[Any], Shape]:
    values = np.empty(0, layout)
    for name in names:
        values = values[name]
    return values.dtype, values.shape[1:]


def field_path(path: str, names: Names) -> str:
    """A field's name may have a slash, unlike any other."""
    return "/".join([path, *(name.replace("/", "%2F") for name in names)])


def field_names(layout: np.dtype[Any]) -> Iterator[Names]:
    while layout.subdtype:
        layout = layout.base
    if not layout.names:
        yield ()
    for name in layout.names or ():
        yield from ((name, *rest) for rest in field_names(layout[name]))


def field_nodes(path: str, shape: Shape, arrays: Mapping[Names, Array]) -> dict[str, Node]:
    """Return the node of a dataset, and for a compound one those of its fields."""
    if () in arrays:
        return {path: Leaf(array=arrays[()])}
    if len({field_path(path, names) for names in arrays}) < len(arrays):
        return {path: Unreadable(reason='two fields whose names differ only in "/" and "%2F"')}
    orders: dict[str, list[str]] = {}
    leaves: dict[str, Node] = {}
    for names, array in arrays.items():
        leaves[field_path(path, names)] = Leaf(array=array)
        for depth in range(len(names)):
            group, _, name = field_path(path, names[: depth + 1]).rpartition("/")
            orders.setdefault(group, []).append(name)
    orders = {group: list(dict.fromkeys(order)) for group, order in orders.items()}
    compound = Compound(order=orders.pop(path), hdf5={"shape": list(shape)})
    return {path: compound, **{group: Group(order=o) for group, o in orders.items()}, **leaves}


def numpy_nodes(path: str, array: Array, layout: np.dtype[Any]) -> dict[str, Node]:
    """Return the nodes of an array whose type in NumPy is `layout`, which may be structured."""
    if not layout.names:
        return {path: Leaf(array=array)}
    arrays = {names: field_array(array, layout, names) for names in field_names(layout)}
    return field_nodes(path, array.shape, arrays)


def records_nbytes(fields: Sequence[Array], block: Shape) -> int:
    """Return the most that a block takes, with all of any further axes that fields have."""
    return sum(field.sizes.box_nbytes((*block, *field.shape[len(block) :])) for field in fields)


def fitting_block(fields: Sequence[Array], grains: Sequence[Shape], most_nbytes: int) -> Shape:
    """Return whole cells of the first grain, as large as any other, and more up to a size."""
    shape = fields[0].shape[: len(grains[0])]
    axes = zip(*(clip(grain, shape) for grain in grains), strict=True)
    least = clip(tuple(round_up(max(steps), steps[0]) for steps in axes), shape)
    items = most_nbytes * math.prod(shape) // max(1, sum(field.nbytes for field in fields))
    block = grow(least, shape, items)
    while block != least and records_nbytes(fields, block) > 2 * most_nbytes:
        items //= 2  # long strings lie together here
        block = grow(least, shape, items)
    return block


def allocated_records(fields: Sequence[Array], rank: int) -> Boxes:
    """Return the parts in which any field has data."""
    found = [allocated_boxes(field) for field in fields]
    return None if None in found else [box[:rank] for boxes in found for box in boxes or ()]
