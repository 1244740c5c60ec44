"""HDF5 types, taken apart into fields that NumPy and Zarr can hold, and put together again."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import h5py
import numpy as np
from h5py import h5t

from chunkflow.model.attributes import Names
from chunkflow.model.forms import (
    Form,
    Ragged,
    Reference,
    Terminated,
    Text,
    Values,
    decode,
    encode,
    form_of,
    objects,
)
from chunkflow.plans.regions import Shape

Fields = Mapping[Names, Values]

_POINTER = np.dtype(np.uintp)
_SEQUENCE = np.dtype([("length", _POINTER), ("pointer", _POINTER)])


class Field(NamedTuple):
    """A part of a type that becomes one array."""

    form: Form
    axes: Shape = ()
    """Those that array types add."""
    enum: dict[str, int] | None = None


class ReadContext(Protocol):
    """What reading items needs of their file: the text for a reference."""

    def spell(self, reference: bytes) -> bytes: ...


class WriteContext(Protocol):
    """What writing items needs of their file: references, and memory that stays alive."""

    def make(self, text: bytes, size: int) -> bytes: ...

    def hold(self, memory: object) -> None:
        """Keep memory alive until HDF5 has written what points to it."""


@dataclass
class Hdf5Type(ABC):
    """A type as it lies in memory, described to both HDF5 and NumPy."""

    memory: Any
    layout: np.dtype[Any]
    fields: dict[Names, Field]

    @property
    def has_pointers(self) -> bool:
        return any(field.form.dtype.hasobject for field in self.fields.values())

    def split(self, items: Values, reading: ReadContext) -> Fields:
        """Return the values of each field, given items with this layout."""
        return {(): self._read(items, reading)}

    def _read(self, items: Values, reading: ReadContext) -> Values:
        raise NotImplementedError

    @abstractmethod
    def join(self, fields: Fields, items: Values, writing: WriteContext) -> None:
        """Fill items that have this layout."""


class _Atom(Hdf5Type):
    """Items of a fixed size that NumPy holds as they are."""

    def _read(self, items: Values, reading: ReadContext) -> Values:
        return items.astype(self.fields[()].form.dtype)

    def join(self, fields: Fields, items: Values, writing: WriteContext) -> None:
        items[...] = fields[()]


class _SpacePadded(_Atom):
    """Strings of a fixed size that are filled up with spaces."""

    def join(self, fields: Fields, items: Values, writing: WriteContext) -> None:
        items[...] = np.strings.ljust(fields[()], items.itemsize)


class _String(Hdf5Type):
    """Strings of variable length, which HDF5 hands over as pointers."""

    def _read(self, items: Values, reading: ReadContext) -> Values:
        strings = (ctypes.c_char_p * items.size).from_buffer_copy(items.tobytes())
        return objects((string or b"" for string in strings[:]), items.shape)

    def join(self, fields: Fields, items: Values, writing: WriteContext) -> None:
        texts = fields[()].reshape(-1).tolist()
        if any(b"\0" in text for text in texts):
            raise ValueError("HDF5 cannot hold a NUL in a string of variable length")
        strings = (ctypes.c_char_p * len(texts))(*texts)
        writing.hold(strings)
        items[...] = np.frombuffer(bytes(strings), _POINTER).reshape(items.shape)


class _Reference(Hdf5Type):
    """Pointers to objects, regions or attributes, which are kept as text."""

    def _read(self, items: Values, reading: ReadContext) -> Values:
        references = items.reshape(-1).tolist()
        spelled = {each: reading.spell(each) for each in dict.fromkeys(references)}
        return objects(map(spelled.__getitem__, references), items.shape)

    def join(self, fields: Fields, items: Values, writing: WriteContext) -> None:
        made = b"".join(writing.make(text, items.itemsize) for text in fields[()].flat)
        items[...] = np.frombuffer(made, items.dtype).reshape(items.shape)


@dataclass
class _Block(Hdf5Type):
    """An array type. NumPy makes its axes those of the items, so there is nothing to do."""

    element: Hdf5Type

    def split(self, items: Values, reading: ReadContext) -> Fields:
        return self.element.split(items, reading)

    def join(self, fields: Fields, items: Values, writing: WriteContext) -> None:
        self.element.join(fields, items, writing)


@dataclass
class _Compound(Hdf5Type):
    """Records, whose fields are those of their members."""

    members: dict[str, Hdf5Type] = field(default_factory=dict)

    def split(self, items: Values, reading: ReadContext) -> Fields:
        return {
            (name, *names): values
            for name, member in self.members.items()
            for names, values in member.split(items[name], reading).items()
        }

    def join(self, fields: Fields, items: Values, writing: WriteContext) -> None:
        for name, member in self.members.items():
            own = {names: fields[(name, *names)] for names in member.fields}
            member.join(own, items[name], writing)


@dataclass
class _Sequence(Hdf5Type):
    """A ragged type. One of compounds has a ragged field for each of theirs."""

    element: Hdf5Type

    def split(self, items: Values, reading: ReadContext) -> Fields:
        lengths, size = items["length"].reshape(-1).tolist(), self.element.layout.itemsize
        pointers = items["pointer"].reshape(-1).tolist()
        raw = b"".join(map(ctypes.string_at, pointers, (size * length for length in lengths)))
        elements = np.ndarray(sum(lengths), self.element.layout, raw)
        bounds = list(pairwise([0, *np.cumsum(lengths).tolist()]))
        fields = {}
        for names, values in self.element.split(elements, reading).items():
            pack = self._form(names).pack
            fields[names] = objects((pack(values[a:b]) for a, b in bounds), items.shape)
        return fields

    def join(self, fields: Fields, items: Values, writing: WriteContext) -> None:
        unpacked = {
            names: [self._form(names).unpack(item) for item in fields[names].flat]
            for names in self.fields
        }
        if not items.size:
            return
        lengths = np.array([len(item) for item in next(iter(unpacked.values()))])
        elements = np.zeros(lengths.sum(), self.element.layout)
        joined = {names: np.concatenate(parts) for names, parts in unpacked.items()}
        self.element.join(joined, elements, writing)
        writing.hold(elements)
        offsets = (np.cumsum(lengths) - lengths) * self.element.layout.itemsize
        items["length"] = lengths.reshape(items.shape)
        items["pointer"] = (elements.ctypes.data + offsets).reshape(items.shape)

    def _form(self, names: Names) -> Ragged:
        form = self.fields[names].form
        assert isinstance(form, Ragged)
        return form


@lru_cache(256)
def parse(
    encoded: bytes, only: frozenset[Names] | None = None, *, writing: bool = False
) -> Hdf5Type:
    """Describe a type as H5Tencode spells it, or `only` some of its fields."""
    return _parse(h5t.decode(encoded), only, writing)


def _parse(stored: Any, only: Collection[Names] | None, writing: bool) -> Hdf5Type:
    kind = stored.get_class()
    if kind == h5t.ARRAY:
        element, axes = _parse(stored.get_super(), only, writing), stored.get_array_dims()
        fields = {n: f._replace(axes=(*axes, *f.axes)) for n, f in element.fields.items()}
        layout = np.dtype((element.layout, axes))
        return _Block(h5t.array_create(element.memory, axes), layout, fields, element)
    if kind == h5t.VLEN:
        element = _parse(stored.get_super(), only, writing)
        fields = {
            names: Field(Ragged(element=field.form, shape=field.axes), enum=field.enum)
            for names, field in element.fields.items()
        }
        return _Sequence(h5t.vlen_create(element.memory), _SEQUENCE, fields, element)
    if kind == h5t.COMPOUND and not _is_complex(stored):
        return _parse_compound(stored, only, writing)
    if kind == h5t.REFERENCE:
        return _Reference(stored, _raw(stored), {(): Field(Reference())})
    if kind == h5t.STRING:
        return _parse_string(stored, writing)
    return _parse_atom(stored)


def _parse_compound(stored: Any, only: Collection[Names] | None, writing: bool) -> Hdf5Type:
    members, offsets, is_as_stored = {}, [], True
    for number in range(stored.get_nmembers()):
        name, member = decode(stored.get_member_name(number)), stored.get_member_type(number)
        inside = None if only is None else [names[1:] for names in only if names[0] == name]
        if inside != []:
            members[name] = _parse(member, inside, writing)
            offsets.append(stored.get_member_offset(number))
        is_as_stored &= inside != [] and bool(members[name].memory == member)
    size = stored.get_size()
    if not is_as_stored:
        *offsets, size = np.cumsum([0, *(m.layout.itemsize for m in members.values())]).tolist()
    memory = h5t.create(h5t.COMPOUND, size)
    for (name, member), offset in zip(members.items(), offsets, strict=True):
        memory.insert(encode(name), offset, member.memory)
    formats = [member.layout for member in members.values()]
    layout = np.dtype(
        {"names": list(members), "formats": formats, "offsets": offsets, "itemsize": size}
    )
    fields = {(name, *n): f for name, member in members.items() for n, f in member.fields.items()}
    return _Compound(memory, layout, fields, members)


def _parse_string(stored: Any, writing: bool) -> Hdf5Type:
    if stored.is_variable_str():
        return _String(stored, _POINTER, {(): Field(Text())})
    dtype, padding = np.dtype(f"S{stored.get_size()}"), stored.get_strpad()
    if padding == h5t.STR_NULLTERM:
        return _Atom(stored, dtype, {(): Field(Terminated(dtype))})
    if padding == h5t.STR_SPACEPAD and writing:  # HDF5 would stop at a NUL in the string
        return _SpacePadded(stored, dtype, {(): Field(Form(dtype))})
    memory = stored.copy()
    memory.set_strpad(h5t.STR_NULLPAD)
    return _Atom(memory, dtype, {(): Field(Form(dtype))})


def _parse_atom(stored: Any) -> Hdf5Type:
    """HDF5 converts numbers such as 12-bit integers to NumPy's. The rest is copied as it is."""
    dtype = _numpy_type(stored)
    if dtype.char in "gG":
        dtype = dtype.newbyteorder("=")
    is_copied = _is_copied(stored, dtype)
    memory = stored if is_copied else h5t.py_create(np.dtype(dtype.str), logical=True)
    names = h5py.check_enum_dtype(dtype)
    enum = names and {n if isinstance(n, str) else decode(n): int(v) for n, v in names.items()}
    form = form_of(dtype)
    layout = form.dtype if form.dtype.kind == "V" else np.dtype(dtype.str)
    return _Atom(memory, layout, {(): Field(form, enum=enum or None)})


def _is_copied(stored: Any, dtype: np.dtype[Any]) -> bool:
    """Whether a type that NumPy knows by another name has the very same bytes."""
    kind = stored.get_class()
    if dtype.kind == "V" or kind in (h5t.OPAQUE, h5t.BITFIELD):
        return True
    if dtype.kind in "bc":  # an enum, or HDF5's own complex type; a pair of floats may have gaps
        return bool(kind != h5t.COMPOUND and dtype.itemsize == stored.get_size())
    return kind == h5t.ENUM and bool(stored.get_super() == h5t.py_create(np.dtype(dtype.str)))


def _numpy_type(stored: Any) -> np.dtype[Any]:
    size, kind = stored.get_size(), stored.get_class()
    try:
        dtype: np.dtype[Any] = stored.dtype
    except (TypeError, ValueError, RuntimeError):
        if kind != h5t.INTEGER or size > 8:
            return _raw(stored)
        return np.dtype(f"{'i' if stored.get_sign() else 'u'}{1 << size.bit_length()}")
    # h5py keeps dates as opaque data with their type in the tag.
    is_date = dtype.kind in "mM" and dtype.itemsize == size
    return _raw(stored) if kind == h5t.OPAQUE and not is_date else dtype


def _raw(stored: Any) -> np.dtype[Any]:
    return np.dtype(f"V{stored.get_size()}")


def _is_complex(stored: Any) -> bool:
    """Whether this is the pair of floats that h5py writes for a complex number."""
    return stored.get_nmembers() == 2 and _numpy_type(stored).kind == "c"
