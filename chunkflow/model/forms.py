"""What the items of an array are, and how they are given to the user.

Inside chunkflow, an item of variable size is always `bytes`: that is how a store holds it, its size
is known, and nobody can change it in the cache. `present` makes text or an array of it at the end.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numcodecs import VLenBytes
from numpy.typing import NDArray

from chunkflow.base.errors import needing
from chunkflow.plans.regions import Shape

Values = NDArray[Any]
Json = dict[str, Any]

_OBJECT = np.dtype(object)
_ITEMS_AT_ONCE = 1024


def objects(items: Iterable[object], shape: Shape) -> Values:
    """Make an array of the items, even if they are arrays themselves."""
    return np.fromiter(items, _OBJECT).reshape(shape)


@dataclass(frozen=True)
class Form:
    """Items of a fixed size, which are given as they are read."""

    dtype: np.dtype[Any]
    """The type of the values that are read and stored, in native byte order."""
    overhead_nbytes: ClassVar[int] = 0
    """What Python takes for an item of variable size, beside its content."""

    @property
    def name(self) -> str:
        return str(self.shown_dtype).lstrip("|<")

    @property
    def shown_dtype(self) -> np.dtype[Any]:
        return self.dtype

    @property
    def shown_axes(self) -> Shape:
        """Those that an item has for the user."""
        return ()

    def present(self, values: Values) -> Values:
        """Return the user's view of values, using up `values` in doing so."""
        return values

    def is_like(self, other: "Form") -> bool:
        """Whether `present` makes the same of the same values."""
        return self == other

    def to_json(self) -> str | Json:
        return self.dtype.newbyteorder("<").str

    @property
    def fixed_nbytes(self) -> int:
        return self.overhead_nbytes or max(1, self.dtype.itemsize)

    def true_nbytes(self, values: Values) -> int:
        """Return the memory that some values take, with the content of their items."""
        content = sum(map(len, values.flat)) if values.dtype.hasobject else 0
        return self.fixed_nbytes * values.size + content

    def blank(self, shape: Shape) -> Values:
        return np.full(shape, b"", _OBJECT) if self.dtype.hasobject else np.zeros(shape, self.dtype)


@dataclass(frozen=True)
class Terminated(Form):
    """Strings of a fixed size that end at their first NUL. What follows it is kept, but unseen."""

    def present(self, values: Values) -> Values:
        letters = np.ascontiguousarray(values)[..., None].view(np.uint8)
        letters *= np.logical_and.accumulate(letters != 0, axis=-1)
        return letters.view(self.dtype).reshape(values.shape)

    def to_json(self) -> Json:
        return {"terminated": self.dtype.str}


@dataclass(frozen=True)
class LongDouble(Form):
    """Raw bytes, which are numbers on a machine with the same kind of long double."""

    kind: str
    mantissa_bits: int

    @property
    def shown_dtype(self) -> np.dtype[Any]:
        native = np.dtype(np.longdouble if self.kind == "f" else np.clongdouble)
        is_ours = np.finfo(np.longdouble).nmant == self.mantissa_bits
        return native if is_ours and native.itemsize == self.dtype.itemsize else self.dtype

    def present(self, values: Values) -> Values:
        return values.view(self.shown_dtype)

    def to_json(self) -> Json:
        spelling = f"<{self.kind}{self.dtype.itemsize}"
        return {"long_double": spelling, "mantissa_bits": self.mantissa_bits}


@dataclass(frozen=True, eq=False)
class Codes(Form):
    """The numbers of some names, with -1 for none. They are given as they are."""

    names: Values

    def is_like(self, other: Form) -> bool:
        return isinstance(other, Codes) and self.names.tolist() == other.names.tolist()


@dataclass(frozen=True)
class Dates(Form):
    """Those that NumPy cannot hold, which are given as objects of cftime."""

    calendar: str
    units: ClassVar[str] = "microseconds since 1970-01-01"
    missing: ClassVar[int] = np.iinfo(np.int64).min

    @property
    def name(self) -> str:
        return f"{self.calendar} dates"

    @property
    def shown_dtype(self) -> np.dtype[Any]:
        return _OBJECT

    def count(self, dates: Values) -> Values:
        import cftime

        return np.asarray(cftime.date2num(dates, self.units, self.calendar), np.int64)

    def present(self, values: Values) -> Values:
        import cftime

        dates, is_there = np.full(values.shape, None), values != self.missing
        dates[is_there] = cftime.num2date(values[is_there], self.units, self.calendar)
        return dates


@dataclass(frozen=True)
class Bytes(Form):
    """Byte strings of any length."""

    dtype: np.dtype[Any] = _OBJECT
    overhead_nbytes: ClassVar[int] = 64

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def to_json(self) -> str | Json:
        return self.name


@dataclass(frozen=True)
class Text(Bytes):
    """Strings of any length. Bytes that are not UTF-8 become surrogates, as in `os.fsdecode`."""

    def present(self, values: Values) -> Values:
        return _replace_each(values, decode)


@dataclass(frozen=True)
class MaybeText(Text):
    """Strings, of which some may be None. No store has these."""

    missing: ClassVar[bytes] = b"\0\xff"  # no string of HDF5 has a NUL, and none of Zarr the other

    @property
    def name(self) -> str:
        return "text"

    def present(self, values: Values) -> Values:
        return _replace_each(values, lambda item: None if item == self.missing else decode(item))

    def is_like(self, other: Form) -> bool:
        return isinstance(other, Text)


@dataclass(frozen=True)
class Reference(Text):
    """HDF5 references, spelled as text."""


@dataclass(frozen=True, kw_only=True)
class Ragged(Bytes):
    """Arrays whose first axis has any length."""

    element: Form
    shape: Shape = ()
    """The axes after the first."""
    overhead_nbytes: ClassVar[int] = 160

    @property
    def name(self) -> str:
        return f"ragged {self.element.name}"

    def pack(self, elements: Values) -> bytes:
        if not elements.dtype.hasobject:
            return elements.astype(self.element.dtype.newbyteorder("<"), copy=False).tobytes()
        return bytes(VLenBytes().encode(elements.reshape(-1))) if elements.size else b""

    def unpack(self, item: bytes) -> Values:
        dtype = self.element.dtype
        if dtype.hasobject:
            elements: Values = VLenBytes().decode(item) if item else np.empty(0, dtype)
        else:
            elements = np.frombuffer(item, dtype.newbyteorder("<")).astype(dtype)
        return elements.reshape(-1, *self.shape).copy() if self.shape else elements

    def present(self, values: Values) -> Values:
        return _replace_each(values, lambda item: self.element.present(self.unpack(item)))

    def to_json(self) -> Json:
        return {"ragged": self.element.to_json(), "shape": list(self.shape)}


@dataclass(frozen=True, kw_only=True)
class Sparse(Ragged):
    """Rows of a sparse matrix: the values of each, and then their columns. No store has these."""

    width: int

    @property
    def name(self) -> str:
        return f"sparse {self.element.name}"

    @property
    def shown_dtype(self) -> np.dtype[Any]:
        return self.element.dtype

    @property
    def shown_axes(self) -> Shape:
        return (self.width,)

    @property
    def part_dtypes(self) -> tuple[np.dtype[Any], np.dtype[Any]]:
        return self.element.dtype, np.dtype(np.int64 if self.width >> 31 else np.int32)

    @property
    def entry_nbytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.part_dtypes)

    def present(self, values: Values) -> Any:
        counts = np.fromiter(map(len, values), np.int64, len(values)) // self.entry_nbytes
        pairs = list(zip(values, (counts * self.element.dtype.itemsize).tolist(), strict=True))
        data = bytearray().join(item[:end] for item, end in pairs)
        return self.matrix(data, bytearray().join(item[end:] for item, end in pairs), counts)

    def matrix(self, data: Any, indices: Any, counts: Values) -> Any:
        """Make a `scipy.sparse.csr_array` that shares the memory of two buffers."""
        with needing("A sparse column", "scipy"):
            from scipy.sparse import csr_array

        # SciPy copies an array whose base has more items, as an array of its bytes would.
        data, indices = map(
            np.frombuffer, (memoryview(data), memoryview(indices)), self.part_dtypes
        )
        indptr = np.zeros(len(counts) + 1, np.int64 if len(data) >> 31 else indices.dtype)
        np.cumsum(counts, out=indptr[1:])
        return csr_array((data, indices, indptr), shape=(len(counts), self.width))


def is_sparse_matrix(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def decode(text: bytes) -> str:
    return text.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _replace_each(values: Values, function: Callable[[bytes], object]) -> Values:
    """Work in place, so that the old items are freed as the new ones are made."""
    flat = values.reshape(-1)
    for start in range(0, len(flat), _ITEMS_AT_ONCE):
        part = flat[start : start + _ITEMS_AT_ONCE]
        part[:] = objects(map(function, part.tolist()), part.shape)
    return flat.reshape(values.shape)


def form_of(dtype: np.dtype[Any]) -> Form:
    """Return the form of a NumPy type of fixed size."""
    if dtype.char in "gG":
        return LongDouble(np.dtype(f"V{dtype.itemsize}"), dtype.kind, np.finfo(dtype).nmant)
    return Form(np.dtype(dtype.str).newbyteorder("="))


def form_from_json(spelling: str | Json) -> Form:
    if isinstance(spelling, str):
        named = {form.name: form for form in (Bytes(), Text(), Reference())}
        return named.get(spelling) or form_of(np.dtype(spelling))
    if "ragged" in spelling:
        return Ragged(element=form_from_json(spelling["ragged"]), shape=tuple(spelling["shape"]))
    if "terminated" in spelling:
        return Terminated(np.dtype(spelling["terminated"]))
    kind, size = spelling["long_double"][1], spelling["long_double"][2:]
    return LongDouble(np.dtype(f"V{size}"), kind, spelling["mantissa_bits"])
