"""What HDF5 datasets and attributes a source's nodes become, whether they came from HDF5 or not."""

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from h5py import h5t

from chunkflow.base.sizes import MiB
from chunkflow.formats.hdf5.types import Fields, parse
from chunkflow.formats.hdf5.usual_types import usual_type, with_axes
from chunkflow.model.arrays import Array, same_values
from chunkflow.model.attributes import Attribute, Names, TypedValues, by_first_name
from chunkflow.model.fields import (
    BLOCK_NBYTES,
    allocated_records,
    field_path,
    fitting_block,
    records_nbytes,
)
from chunkflow.model.forms import (
    Form,
    Json,
    Text,
    Values,
    encode,
    form_from_json,
    form_of,
    objects,
)
from chunkflow.model.tree import Bare, Compound, Leaf, Node, Source
from chunkflow.plans.coverage import Boxes
from chunkflow.plans.regions import Shape, clip


@dataclass
class DatasetOutline:
    """A dataset that is yet to be written: its type, its shape and the arrays that fill it."""

    node: Node
    stored: Any
    shape: Shape | None
    arrays: dict[Names, Array] = field(default_factory=dict)
    chunks: Shape | None = None
    block: Shape = ()
    """The box in which it is copied."""
    boxes: Boxes = ()
    fill: Fields = field(default_factory=dict)
    is_filled: bool = True

    @property
    def is_padded(self) -> bool:
        """Whether the store has it longer, as a netCDF variable with an unlimited dimension."""
        return isinstance(self.node, Leaf) and "shape" in self.node.hdf5

    @property
    def block_nbytes(self) -> int:
        return records_nbytes(list(self.arrays.values()), self.block)


def objects_of(source: Source) -> Iterator[str]:
    """Yield the paths of HDF5's objects and links, which the fields of a compound are not."""
    stack = [""]
    while stack:
        yield (path := stack.pop())
        stack += [] if isinstance(source.nodes[path], Compound) else source.members[path][::-1]


def outline_of(source: Source, path: str, room: int) -> DatasetOutline | None:
    """Outline a dataset, to be copied in blocks that fit `room`. Other nodes give None."""
    node = source.nodes[path]
    record = node.hdf5
    if isinstance(node, Bare) and node.kind != "named type":
        stored = recorded_type(record) or usual_type(form_from_json(record["dtype"]))
        outline = DatasetOutline(
            node, stored, tuple(record["shape"]) if "shape" in record else None
        )
        outline.chunks = tuple(record.get("chunks", ())) or None
    elif isinstance(node, Leaf | Compound) and (arrays := _arrays(source, path)):
        rank = len(record["shape"]) if isinstance(node, Compound) else None
        stored, shape = fitting_type(
            record, {n: (a.form, a.shape) for n, a in arrays.items()}, rank
        )
        outline = DatasetOutline(node, stored, tuple(record.get("shape", shape)), arrays)
        _choose_blocks(outline, len(shape), room)
    else:
        return None
    _choose_fill(outline)
    return outline


def _arrays(source: Source, path: str) -> dict[Names, Array]:
    stored = recorded_type(source.nodes[path].hdf5)
    known = {field_path(path, n): n for n in (parse(stored.encode()).fields if stored else ())}
    return {
        known.get(member, tuple(member[len(path) :].split("/")[1:])): source.arrays[member]
        for member in source.below(path)
        if member in source.arrays
    }


def _choose_blocks(outline: DatasetOutline, rank: int, room: int) -> None:
    """Keep the chunks that the dataset had, unless they cross those of the store."""
    arrays, record = list(outline.arrays.values()), outline.node.hdf5
    grain = max(arrays, key=lambda array: array.nbytes).grain[:rank]
    most = min(BLOCK_NBYTES, room // 4)
    outline.boxes = allocated_records(arrays, rank)
    if "chunks" in record:
        outline.chunks = tuple(record["chunks"])
        outline.block = fitting_block(arrays, (outline.chunks, grain), most)
        if outline.block_nbytes <= room:
            return
    outline.block = fitting_block(arrays, (grain,), most)
    if outline.shape and (outline.boxes or record.keys() & {"chunks", "maxshape"}):
        rows = fitting_block(arrays, (grain,), min(MiB, most))
        outline.chunks = clip(rows, outline.shape)
        outline.block = fitting_block(arrays, (outline.chunks, grain), most)


def _choose_fill(outline: DatasetOutline) -> None:
    record = outline.node.hdf5
    outline.is_filled = "never_filled" not in record
    wanted = parse(outline.stored.encode()).fields
    if "fill" in record and (typed := Attribute.from_json(record["fill"]).fields()):
        outline.fill = {names: typed[names].values for names in wanted if names in typed}
    fills = {names: array.fill for names, array in outline.arrays.items()}
    is_blank = all(same_values(a.fill, a.form.blank(())) for a in outline.arrays.values())
    # What is not written must read as it does in the store.
    if not outline.is_padded and not is_blank and not (outline.fill and outline.is_filled):
        outline.fill = {n: np.broadcast_to(fill, wanted[n].axes) for n, fill in fills.items()}
        outline.is_filled = True


def recorded_type(record: Json) -> Any | None:
    return h5t.decode(base64.b64decode(record["type"])) if "type" in record else None


def fitting_type(
    record: Json, fields: Mapping[Names, tuple[Form, Shape]], rank: int | None
) -> tuple[Any, Shape]:
    """Return the type and shape for some fields: the recorded type, as far as it has them."""
    names, (_, shape) = next(iter(fields.items()))
    if stored := recorded_type(record):
        known = parse(stored.encode()).fields
        if all(n in known and known[n].form == form for n, (form, _) in fields.items()):
            whole = len(known) == len(fields)
            stored = stored if whole else parse(stored.encode(), frozenset(fields)).memory
            return stored, shape[: len(shape) - len(known[names].axes)]
    shape = shape[:rank]
    return _usual_type(fields, len(shape)), shape


def _usual_type(fields: Mapping[Names, tuple[Form, Shape]], rank: int) -> Any:
    if () in fields:
        form, shape = fields[()]
        return with_axes(usual_type(Text() if form.dtype.kind == "U" else form), shape[rank:])
    members = {name: _usual_type(inner, rank) for name, inner in by_first_name(fields).items()}
    compound, offset = h5t.create(h5t.COMPOUND, sum(m.get_size() for m in members.values())), 0
    for name, member in members.items():
        compound.insert(encode(name), offset, member)
        offset += member.get_size()
    return compound


def for_hdf5(values: Values) -> Values:
    """HDF5 has no type for NumPy's Unicode strings, which become UTF-8."""
    if values.dtype.kind != "U":
        return values
    return objects(map(encode, values.reshape(-1).tolist()), values.shape)


def fields_of(attribute: Attribute) -> dict[Names, TypedValues]:
    """An attribute that is only JSON becomes an array if it can, and else the text of that JSON."""
    if fields := attribute.fields():
        return fields
    value = attribute.value
    items = np.array(value, object)
    kinds = set(map(type, items.flat))
    if kinds == {str} and not any("\0" in item for item in items.flat):
        return {(): TypedValues(Text(), objects(map(encode, items.flat), items.shape))}
    if kinds in ({bool}, {int}, {float}, {int, float}, set()):
        numbers = np.array(value)
        is_exact = all(
            a == b or a != a for a, b in zip(items.flat, numbers.ravel().tolist(), strict=True)
        )
        if is_exact and not numbers.dtype.hasobject:
            return {(): TypedValues(form_of(numbers.dtype), numbers)}
    return {(): TypedValues(Text(), objects([json.dumps(value).encode()], ()))}
