"""Attributes as JSON that reads naturally, with a note of what JSON alone would lose."""

import base64
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from chunkflow.base.text import printable
from chunkflow.model.forms import (
    Form,
    Json,
    LongDouble,
    Ragged,
    Text,
    Values,
    encode,
    form_from_json,
    form_of,
    objects,
)
from chunkflow.plans.regions import Shape

T = TypeVar("T")

Names = tuple[str, ...]
"""The way to a field of a compound type. A type that is no compound has the one field `()`."""

_NON_FINITE = {math.inf: "Infinity", -math.inf: "-Infinity"}
_IMPLIED_FORMS = {
    str: Text(),
    bool: form_of(np.dtype(bool)),
    int: form_of(np.dtype(np.int64)),
    float: form_of(np.dtype(np.float64)),
}
# What reading JSON as a form raises when it has another shape or type.
_MISFITS = (TypeError, ValueError, OverflowError, AttributeError, KeyError)


class TypedValues(NamedTuple):
    """Values as they are stored, with the form that says what they mean."""

    form: Form
    values: Values


@dataclass(frozen=True)
class Attribute:
    """A value as plain JSON, and the note from which its exact type comes back."""

    plain: Any
    note: Json = field(default_factory=dict)

    @classmethod
    def of(cls, form: Form, values: Values) -> Self:
        if form == Text() and not values.shape and values.item().isascii():
            return cls(values.item().decode())  # the most common kind, by far
        plain = natural_json(form.present(values.copy()))
        note: Json = {"dtype": form.to_json()}
        if values.shape:
            note["shape"] = list(values.shape)
        exact = Ragged(element=form).pack
        try:
            is_exact = _is_json(values) or exact(_from_json(form, plain, values.shape)) == exact(
                values
            )
        except _MISFITS:
            is_exact = False
        if not is_exact:
            return cls(plain, {**note, "base64": base64.b64encode(exact(values)).decode()})
        return cls(plain, {} if _IMPLIED_FORMS.get(type(plain)) == form else note)

    @classmethod
    def of_fields(cls, fields: Mapping[Names, TypedValues], shape: Shape) -> Self:
        """A compound value reads as an object with all the values of each field."""
        if () in fields:
            return cls.of(*fields[()])
        members = {name: cls.of_fields(own, shape) for name, own in by_first_name(fields).items()}
        notes = {name: member.note for name, member in members.items()}
        plain = {printable(name): member.plain for name, member in members.items()}
        return cls(plain, {"shape": list(shape), "fields": notes})

    @classmethod
    def null(cls, form: Form) -> Self:
        """An attribute with a type and no value, which is how netCDF and PyTables write ""."""
        plain = "" if form.dtype.kind == "S" else None
        return cls(plain, {"dtype": form.to_json(), "shape": None})

    @classmethod
    def of_json(cls, value: Any) -> Self:
        """Take one from another program's store, which may hold a bare NaN or a lone surrogate."""
        plain = natural_json(value)
        return cls(plain, {} if plain == value else {"python_json": json.dumps(value)})

    @classmethod
    def from_json(cls, spelled: Json) -> Self:
        return cls(spelled["value"], {key: item for key, item in spelled.items() if key != "value"})

    def to_json(self) -> Json:
        """Spell the value and the note as one object."""
        return {"value": self.plain, **self.note}

    @property
    def is_null(self) -> bool:
        return self.note.get("shape", ()) is None

    def fields(self) -> dict[Names, TypedValues] | None:
        """Return the exact values, or None if this is only JSON, or another tool has changed it."""
        try:
            return dict(self._fields(()))
        except _MISFITS:
            return None

    def _fields(self, names: Names) -> Iterator[tuple[Names, TypedValues]]:
        note = self.note
        if "fields" in note:
            for name, member in note["fields"].items():
                yield from Attribute(self.plain[printable(name)], member)._fields((*names, name))
            return
        is_typed, shape = "dtype" in note, tuple(note.get("shape", ()))
        form = form_from_json(note["dtype"]) if is_typed else _IMPLIED_FORMS[type(self.plain)]
        if "base64" in note:
            values = Ragged(element=form).unpack(base64.b64decode(note["base64"])).reshape(shape)
        else:
            values = _from_json(form, self.plain, shape)
        shown = natural_json(form.present(values.copy()))
        # Another machine may show long doubles as bytes.
        if "python_json" in note or (shown != self.plain and not isinstance(form, LongDouble)):
            raise ValueError
        yield names, TypedValues(form, values)

    @property
    def value(self) -> Any:
        """The value as h5py would give it, but in native byte order."""
        if "python_json" in self.note:
            return json.loads(self.note["python_json"])
        if self.is_null:
            from h5py import Empty

            return Empty(form_from_json(self.note["dtype"]).shown_dtype)
        if not self.note.keys() & {"dtype", "fields"} or not (fields := self.fields()):
            return json.loads(json.dumps(self.plain))
        shown = {names: form.present(values) for names, (form, values) in fields.items()}
        return structured(shown, tuple(self.note.get("shape", ())))[()]


def by_first_name(fields: Mapping[Names, T]) -> dict[str, dict[Names, T]]:
    """Sort the fields of a compound by its members."""
    members: dict[str, dict[Names, T]] = {}
    for names, item in fields.items():
        members.setdefault(names[0], {})[names[1:]] = item
    return members


def values_of(attributes: Mapping[str, Attribute]) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in attributes.items()}


def structured(fields: Mapping[Names, Values], shape: Shape) -> Values:
    if () in fields:
        return fields[()]
    members = {name: structured(own, shape) for name, own in by_first_name(fields).items()}
    layout = [(name, values.dtype, values.shape[len(shape) :]) for name, values in members.items()]
    records = np.empty(shape, layout)
    for name, values in members.items():
        records[name][...] = values
    return records


def natural_json(value: Any) -> Any:
    """Spell a value as valid JSON: arrays as lists, and numbers as Zarr spells fill values."""
    if isinstance(value, np.ndarray | np.generic):
        return _natural_array(np.asarray(value))
    if isinstance(value, Mapping):
        return {natural_json(name): natural_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [natural_json(item) for item in value]
    if isinstance(value, complex):
        return natural_json([value.real, value.imag])
    if isinstance(value, float) and not math.isfinite(value):
        return _NON_FINITE.get(value, "NaN")
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _natural_array(values: Values) -> Any:
    if values.dtype.char in "gG":
        with np.errstate(all="ignore"):
            values = values.astype(float if values.dtype.kind == "f" else complex)
    elif values.dtype.kind == "V":
        values = objects((item.tobytes().hex() for item in values.flat), values.shape)
    elif values.dtype.kind in "mM":
        values = values.astype(str)
    return values.tolist() if _is_json(values) else natural_json(values.tolist())


def _is_json(values: Values) -> bool:
    kind = values.dtype.kind
    return kind in "iu" or (kind == "f" and bool(np.isfinite(values).all()))


def _from_json(form: Form, plain: Any, shape: Shape) -> Values:
    items = [plain]
    for _ in shape:
        items = [item for row in items for item in row]
    if isinstance(form, Ragged):
        elements = (_from_json(form.element, item, (len(item), *form.shape)) for item in items)
        return objects(map(form.pack, elements), shape)
    if form.dtype.kind in "OS":
        items = [encode(item) for item in items]
    elif form.dtype.kind == "V":
        items = [bytes.fromhex(item) for item in items]
    elif form.dtype.kind == "c":
        items = [complex(float(real), float(imaginary)) for real, imaginary in items]
    elif form.dtype.kind == "f":
        items = [float(item) for item in items]
    with np.errstate(all="ignore"):
        return np.array(items, form.dtype).reshape(shape)
