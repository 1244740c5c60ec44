"""From specs to Python objects. No name in a store is ever imported or called."""

import math
from collections import defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from chunkflow.base.errors import ChunkflowError, SourceError
from chunkflow.model.forms import Values, objects
from chunkflow.model.tree import Source, child
from chunkflow.objects import scalars, sparse, tensors
from chunkflow.objects.encoding import COLLECTIONS, FACTORIES, MAPPINGS
from chunkflow.objects.grammar import COLUMNS, check, from_row
from chunkflow.objects.reads import RecordReads
from chunkflow.objects.scalars import Spec

KEYED = {*MAPPINGS.values(), "defaultdict", "object"}
"""The tags of specs that have keys and values."""

_LEAVES: dict[str, Callable[..., Any]] = scalars.DECODERS | tensors.DECODERS
_MAPPINGS: dict[str, Any] = {tag: kind for kind, tag in MAPPINGS.items()}
_COLLECTIONS = {tag: kind for kind, tag in COLLECTIONS.items()}


class Decoder:
    """Reads one value of a saved root."""

    def __init__(self, source: Source, root: str, reads: RecordReads) -> None:
        self._source, self._root, self._reads = source, root, reads
        self._rows_read: set[int] = set()

    def root_spec(self) -> Spec:
        with self._explaining_errors():
            return self._row(self._source.arrays[child(self._root, COLUMNS[0])].shape[0] - 1)

    def opened(self, spec: Spec) -> Spec:
        """Return a spec that is not just the number of a row."""
        with self._explaining_errors():
            spec = self._row(spec[1]) if check(spec) == "row" else spec
            if check(spec) in KEYED:
                # By a decoder of their own, as the caller will read them again.
                keys = Decoder(self._source, self._root, self._reads).value(["list", spec[1]])
                _entries(keys, spec[2])
            return spec

    def value(self, spec: Spec) -> Any:
        with self._explaining_errors():
            return self._decode(spec)

    def _row(self, number: int) -> Spec:
        arrays = [self._source.arrays[child(self._root, column)] for column in COLUMNS]
        if not all(
            a.dtype.hasobject and 0 <= number < a.shape[0] and not a.shape[1:] for a in arrays
        ):
            raise ValueError(f"it has no row {number}")
        if number in self._rows_read:  # sixty rows could else make a value without end
            raise ValueError(f"row {number} is used twice")
        self._rows_read.add(number)
        return from_row(*(self._reads.row(array, number) for array in arrays))

    def _decode(self, spec: Spec) -> Any:
        if (tag := check(spec)) is None:
            return spec
        parts, decode = spec[1:], self._decode
        if tag in _LEAVES:
            return _LEAVES[tag](*parts)
        if tag.startswith("pd."):
            from chunkflow.objects import frames

            return frames.decode(decode, *spec)
        if tag in KEYED:
            return _keyed(
                tag, _entries(map(decode, parts[0]), [*map(decode, parts[1])]), *parts[2:]
            )
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](map(decode, parts[0]))
        match spec:
            case "row", number:
                return decode(self._row(number))
            case "stored", path, spelled:
                values = self._reads.values(self._source.arrays[child(self._root, path)])
                return _as_saved(values, scalars.read_dtype(spelled))
            case "tensor", values, *details:
                return tensors.decode(decode(values), *details)
            case "sparse", name, shape, arrays:
                return sparse.decode(name, shape, list(map(decode, arrays)))
            case "bytes" | "bytearray", values:
                if (values := decode(values)).dtype != np.uint8 or values.ndim != 1:
                    raise ValueError(
                        f"values of {values.dtype} and shape {values.shape} are no bytes"
                    )
                return values.tobytes() if tag == "bytes" else bytearray(values)
            case "objects", items, shape, kind:
                return _objects(list(map(decode, items)), shape, kind)
            case "masked" | "hard-masked", values, mask, fill:
                return _masked(decode(values), decode(mask), decode(fill), tag != "masked")
            case "deque", items, most:
                if most is not None and len(items) > most:
                    raise ValueError("a deque has more items than it takes")
                return deque(map(decode, items), most)
            case "namedtuple", items, name, fields:
                return _named_tuple(name, *fields)(*map(decode, items))
        raise AssertionError(tag)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except ChunkflowError:
            raise
        except Exception as error:  # each library has its own for parts that do not fit
            raise SourceError(
                f"Cannot load /{self._root} of {self._source.location} ({error!r:.200}). It was "
                "edited, or needs newer releases of the libraries whose objects it holds."
            ) from error


def _entries(keys: Iterable[Any], values: list[Any]) -> dict[Any, Any]:
    if len(entries := dict(zip(keys, values, strict=True))) < len(values):
        raise ValueError("a key is there twice")
    return entries


def _as_saved(values: Values, dtype: np.dtype[Any]) -> Values:
    """A store has the machine's byte order, and records as raw bytes."""
    if values.dtype.kind == dtype.kind == "V" and values.itemsize == dtype.itemsize:
        return values.view(dtype)
    return values.astype(dtype, casting="equiv", copy=False)


def _objects(items: list[Any], shape: list[int], kind: str) -> Values:
    if len(items) != math.prod(shape) or (kind == "T" and set(map(type, items)) - {str}):
        raise ValueError(f"the items are no array of kind {kind!r} and shape {shape}")
    return objects(items, tuple(shape)).astype({"O": "O", "T": "T"}[kind], copy=False)


def _masked(values: Values, mask: Values, fill: Any, is_hard: bool) -> Values:
    if (mask.shape, mask.dtype) != (values.shape, np.ma.make_mask_descr(values.dtype)):
        raise ValueError("a mask does not fit its values")
    masked: Any = np.ma.MaskedArray(values, mask, hard_mask=is_hard)
    # The default need not fit the type: it is 999999 for any integers.
    if repr(fill) != repr(masked.view().fill_value):
        masked.fill_value = fill
    return cast(Values, masked)


def _keyed(tag: str, entries: dict[Any, Any], factory: str | None = None) -> Any:
    if tag == "object":
        return SimpleNamespace(**entries)
    if tag == "defaultdict":
        return defaultdict(None if factory is None else FACTORIES[factory], entries)
    return entries if tag == "dict" else _MAPPINGS[tag](entries)


@lru_cache(64)
def _named_tuple(name: str, *fields: str) -> Any:
    return namedtuple(name, fields, rename=True)
