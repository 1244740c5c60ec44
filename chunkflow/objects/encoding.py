"""From Python objects to specs: JSON with `bytes` in it, as docs/format.md specifies."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Protocol

import numpy as np

from chunkflow.base.errors import UsageError
from chunkflow.base.limits import MOST_NESTING
from chunkflow.base.sizes import KiB, MiB
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Values
from chunkflow.model.in_memory import MemoryArray, is_tensor
from chunkflow.objects import scalars, sparse, state, tensors
from chunkflow.objects.scalars import Spec, UnsupportedError
from chunkflow.store.packs import SMALL_NBYTES

Way = tuple[Any, ...]
"""The keys that lead from the root to a value."""

MAPPINGS: dict[Any, str] = {dict: "dict", OrderedDict: "OrderedDict", Counter: "Counter"}
COLLECTIONS: dict[Any, str] = {list: "list", tuple: "tuple", set: "set", frozenset: "frozenset"}
FACTORIES = {kind.__name__: kind for kind in (dict, float, int, list, set, str)}

# Past the first size, a container's members that have the second get rows of their own.
_ROW_NBYTES, _OWN_ROW_NBYTES = 2 * MiB, KiB
_SPEC_NBYTES = 16
_PACKAGES = ("torch", "pandas", "scipy")
# h5py puts these on the type of any text or ragged array that it reads.
_MERE_NOTES = {"h5py_encoding", "vlen"}


class Sink(Protocol):
    """Takes the rows and arrays that an object is encoded into."""

    def add_row(self, spec: Spec) -> int:
        """Return its number."""

    def add_array(self, way: Way, array: Array) -> str:
        """Return its path from the root."""


class Encoder:
    """Makes the specs of one root. `skipped` has the reason for each path that is left out."""

    def __init__(self, sink: Sink, *, skips: bool) -> None:
        self._sink, self._skips = sink, skips
        self.skipped: dict[str, str] = {}
        self._way: list[Any] = []
        self._labels: list[str] = []
        self._open: set[int] = set()
        self._named: set[tuple[type, str]] = set()
        self._nbytes = 0

    def root(self, value: object) -> Spec:
        try:
            return self.encode(value)
        except UnsupportedError as error:
            raise UsageError(
                f"Cannot save this: {error}. Save something else in its place."
            ) from None

    def encode(self, value: Any) -> Spec:
        self._nbytes += _SPEC_NBYTES + (len(value) if type(value) is str else 0)
        if scalars.is_json(value):
            return value
        if id(value) in self._open:
            raise UnsupportedError("it contains itself")
        if len(self._way) >= MOST_NESTING:
            raise UnsupportedError(f"it is nested over {MOST_NESTING} deep")
        self._open.add(id(value))
        try:
            return self._encode(value)
        finally:
            self._open.remove(id(value))

    def _encode(self, value: Any) -> Spec:
        kind, package = type(value), _package_of(value.__class__)
        if kind in (np.ndarray, np.memmap, np.recarray):
            return self.array(value)
        if kind in MAPPINGS:
            self.leave_out(value, state.added_attributes(value))
            return [MAPPINGS[kind], *self._entries(value.items())]
        if kind in COLLECTIONS:
            return [COLLECTIONS[kind], self.items(value, is_set=kind in (set, frozenset))]
        if kind in (bytes, bytearray):
            return [kind.__name__, self.array(np.frombuffer(value, np.uint8))]
        if package == "pandas":
            from chunkflow.objects import frames

            return frames.encode(value, self)
        if package == "torch" and (spec := tensors.encode(value, self)):
            return spec
        if package == "scipy" and sparse.is_sparse(value):
            return sparse.encode(value, self)
        if isinstance(value, PurePath):
            self._name_what_is_left(value, dict(enumerate(value.parts)))
        return scalars.encode(value) or self._encode_other(value)

    def _encode_other(self, value: Any) -> Spec:
        kind = type(value)
        if kind is np.ma.MaskedArray:
            return self._masked(value)
        if kind is deque:
            return ["deque", self.items(value), value.maxlen]
        if isinstance(value, dict | list | tuple | set):
            return self._as_its_base(value)
        self._name_what_is_left(value, dict(fields := state.fields(value)))
        return self.object(fields)

    def _masked(self, value: Any) -> Spec:
        self.leave_out(value, state.added_attributes(value))
        mask = self.member("mask", np.ma.getmaskarray(value))
        tag = "hard-masked" if value.hardmask else "masked"
        return [tag, self.member("data", value.data), mask, self.encode(value.fill_value)]

    def _as_its_base(self, value: Any) -> Spec:
        """Its class cannot be imported, so it becomes the nearest that is built in."""
        kind, entries = type(value), dict(value if isinstance(value, dict) else enumerate(value))
        is_named_tuple = isinstance(value, tuple) and hasattr(kind, "_fields")
        extra = [name for name, _ in state.public(value) if name not in entries]
        if extra and not is_named_tuple:
            raise UnsupportedError(f"a {kind.__name__} would lose its attribute {extra[0]!r}")
        self._name_what_is_left(value, entries)
        if is_named_tuple:
            return ["namedtuple", self.items(value), kind.__name__, list(kind._fields)]
        if isinstance(value, defaultdict):
            factory = value.default_factory
            name = next((name for name in FACTORIES if FACTORIES[name] is factory), None)
            self.leave_out(value, ["default_factory"] if factory and not name else [])
            return ["defaultdict", *self._entries(value.items()), name]
        base = next(b for b in (*reversed(MAPPINGS), *COLLECTIONS) if isinstance(value, b))
        return self._encode(base(value))

    def _name_what_is_left(self, value: Any, saved: dict[Any, Any]) -> None:
        is_plain = not isinstance(value, dict | list | tuple | set | PurePath)
        remedy = "; list the attributes to save in the class's __extra_attr__" * is_plain
        self.leave_out(value, state.left_behind(value, saved), remedy)

    def leave_out(self, value: object, names: Iterable[str], remedy: str = "") -> None:
        """Name parts that a value is saved without. A tree may have a million of its class."""
        for name in names:
            if (kind := type(value), name) not in self._named:
                self._named.add((kind, name))
                reason = f"every {kind.__name__} is saved without its {name}{remedy}"
                self.skipped[f"{self._path}.{name}"] = reason

    @property
    def _path(self) -> str:
        return "".join(map(str.format, self._labels, self._way))

    def object(self, fields: Iterable[tuple[str, Any]]) -> Spec:
        return ["object", *self._entries(fields, ".{}")]

    def array(self, values: Values) -> Spec:
        dtype = values.dtype
        if hasattr(dtype, "na_object"):
            raise UnsupportedError(f"{dtype} has missing values; make it an array of objects")
        if dtype.metadata and dtype.metadata.keys() - _MERE_NOTES:
            self.leave_out(values, ["dtype.metadata"])
        if dtype.kind in "OT":
            return ["objects", self.items(values.reshape(-1).tolist()), values.shape, dtype.kind]
        spelled = scalars.spell_dtype(dtype)
        if values.nbytes > SMALL_NBYTES:
            return ["stored", self.large(MemoryArray.of("", np.asarray(values))), spelled]
        self._nbytes += values.nbytes
        return ["array", values.tobytes(), spelled, values.shape]

    def large(self, array: Array) -> str:
        return self._sink.add_array(tuple(self._way), array)

    def items(self, values: Iterable[Any], *, is_set: bool = False) -> list[Spec]:
        """What is skipped becomes None, so that the rest keep their places."""
        values = list(values)
        if all(map(scalars.is_json, values)):
            self._nbytes += sum(len(v) if type(v) is str else _SPEC_NBYTES for v in values)
            return values
        encode = self._set_member if is_set else self.encode
        specs = self._members(enumerate(values), "[{!r}]", encode, are_records=False)
        return [
            None if spec is _SKIPPED else spec
            for spec in specs
            if not is_set or spec is not _SKIPPED
        ]

    def _entries(self, pairs: Iterable[tuple[Any, Any]], form: str = "[{!r}]") -> list[list[Spec]]:
        pairs = list(pairs)
        keys = [self._guarded(key, form, self._key, key) for key, _ in pairs]
        kept = [(key, pair) for key, pair in zip(keys, pairs, strict=True) if key is not _SKIPPED]
        specs = self._members(
            (pair for _, pair in kept), form, self.encode, are_records=not self._way
        )
        both = [
            (key, spec) for (key, _), spec in zip(kept, specs, strict=True) if spec is not _SKIPPED
        ]
        return [[key for key, _ in both], [spec for _, spec in both]]

    def _key(self, key: Any) -> Spec:
        if type(key) is not str and not _is_plain_key(key):
            raise UnsupportedError(f"a {type(key).__name__} is no plain key")
        return self.encode(key)

    def _set_member(self, value: Any) -> Spec:
        is_torch_value = is_tensor(value) or type(value).__module__ == "torch"
        if not (is_torch_value or _is_plain_key(value)):
            raise UnsupportedError(
                f"this {type(value).__name__} would load as something that no set can hold; put it "
                "in a list"
            )
        return self.encode(value)

    def _members(
        self,
        pairs: Iterable[tuple[Any, Any]],
        form: str,
        encode: Callable[[Any], Spec],
        *,
        are_records: bool,
    ) -> list[Spec]:
        specs, start = list[Spec](), self._nbytes
        sizes, is_large = dict[int, int](), are_records
        for key, value in pairs:
            before = self._nbytes
            specs.append(spec := self._guarded(key, form, encode, value))
            if (size := self._nbytes - before) >= _OWN_ROW_NBYTES or (
                are_records and type(spec) is list
            ):
                sizes[len(specs) - 1] = size
            is_large = is_large or self._nbytes - start > _ROW_NBYTES
            for place in list(sizes) if is_large else ():
                self._nbytes -= sizes.pop(place)
                if specs[place] is not _SKIPPED:
                    specs[place] = ["row", self._sink.add_row(specs[place])]
        return specs

    def member(self, key: Any, value: Any, encode: Callable[[Any], Spec] | None = None) -> Spec:
        """Encode a part without which the whole means nothing."""
        self._way.append(key)
        self._labels.append("[{!r}]")
        try:
            return (encode or self.encode)(value)
        finally:
            self._way.pop()
            self._labels.pop()

    def _guarded(self, key: Any, form: str, encode: Callable[[Any], Spec], value: Any) -> Spec:
        self._way.append(key)
        self._labels.append(form)
        try:
            return encode(value)
        except UnsupportedError as error:
            if not self._skips:
                raise UsageError(
                    f"Cannot save {self._path}: {error}. Leave it out, or give "
                    "skip_unsupported=True."
                ) from None
            self.skipped[self._path] = str(error)
            return _SKIPPED
        finally:
            self._way.pop()
            self._labels.pop()


_SKIPPED = object()


@lru_cache(256)
def _package_of(kind: type) -> str:
    """Return the package that a class or one of its bases is from, if that has specs of its own."""
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((package for package in packages if package in _PACKAGES), "")


def _is_plain_key(key: Any) -> bool:
    if isinstance(key, tuple | frozenset):
        return all(map(_is_plain_key, key))
    is_scalar = scalars.is_json(key) or type(key) is bytes or scalars.encode(key) is not None
    return is_scalar or _package_of(key.__class__) == "pandas"
