"""From specs to Python objects. No name in a store is ever imported or called."""

from collections import defaultdict, deque, namedtuple
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from chunkflow.errors import ChunkflowError, SourceError
from chunkflow.objects import scalars, tensors
from chunkflow.objects.encoding import COLLECTIONS, FACTORIES, MAPPINGS
from chunkflow.objects.reads import Reads
from chunkflow.objects.rows import COLUMNS, from_row
from chunkflow.objects.scalars import Spec
from chunkflow.storage.forms import objects
from chunkflow.storage.tree import Source, child

KEYED = {*MAPPINGS.values(), "defaultdict", "object"}
"""The tags of specs that have keys and values."""

_LEAVES: dict[str, Callable[..., Any]] = scalars.DECODERS | tensors.DECODERS
_MAPPINGS: dict[str, Any] = {tag: kind for kind, tag in MAPPINGS.items()}
_COLLECTIONS = {tag: kind for kind, tag in COLLECTIONS.items()}


class Decoder:
    def __init__(self, source: Source, root: str, reads: Reads) -> None:
        self._source, self._root, self._reads = source, root, reads

    def root_spec(self) -> Spec:
        with self._explaining_errors():
            return self._row(self._source.arrays[child(self._root, COLUMNS[0])].shape[0] - 1)

    def opened(self, spec: Spec) -> Spec:
        """Return a spec that is not just the number of a row."""
        with self._explaining_errors():
            return self._row(spec[1]) if type(spec) is list and spec[0] == "row" else spec

    def value(self, spec: Spec) -> Any:
        with self._explaining_errors():
            return self._decode(spec)

    def _row(self, number: int) -> Spec:
        arrays = (self._source.arrays[child(self._root, column)] for column in COLUMNS)
        return from_row(*(self._reads.row(array, number) for array in arrays))

    def _decode(self, spec: Spec) -> Any:
        if type(spec) is not list:
            return spec
        (tag, *parts), decode = spec, self._decode
        if tag in _LEAVES:
            return _LEAVES[tag](*parts)
        if tag.startswith("pd."):
            from chunkflow.objects import frames

            return frames.decode(decode, *spec)
        if tag in KEYED:
            return _keyed(
                tag,
                dict(zip(map(decode, parts[0]), map(decode, parts[1]), strict=True)),
                *parts[2:],
            )
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](map(decode, parts[0]))
        match spec:
            case "row", number:
                return decode(self._row(number))
            case "stored", path, spelled:
                values = self._reads.values(self._source.arrays[child(self._root, path)])
                dtype = scalars.read_dtype(spelled)
                return values.view(dtype) if dtype.kind == "V" else values.astype(dtype, copy=False)
            case "tensor", values, *details:
                return tensors.decode(decode(values), *details)
            case "bytes", values:
                return decode(values).tobytes()
            case "bytearray", values:
                return bytearray(decode(values))
            case "objects", items, shape, kind:
                return objects(map(decode, items), shape).astype(
                    {"O": "O", "T": "T"}[kind], copy=False
                )
            case "masked", values, mask, fill:
                return np.ma.MaskedArray(decode(values), decode(mask), fill_value=decode(fill))
            case "deque", items, most:
                return deque(map(decode, items), most)
            case "namedtuple", items, name, fields:
                return _named_tuple(name, *fields)(*map(decode, items))
        raise ValueError(f"{tag!r} is no known tag")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except ChunkflowError:
            raise
        except (
            AttributeError,
            LookupError,
            RecursionError,
            SyntaxError,
            TypeError,
            ValueError,
        ) as error:
            raise SourceError(
                f"Cannot load /{self._root} of {self._source.location} ({error!r}). It was edited, "
                "or needs newer releases of the libraries whose objects it holds."
            ) from error


def _keyed(tag: str, entries: dict[Any, Any], factory: str | None = None) -> Any:
    if tag == "object":
        return SimpleNamespace(**entries)
    if tag == "defaultdict":
        return defaultdict(FACTORIES[factory] if factory else None, entries)
    return entries if tag == "dict" else _MAPPINGS[tag](entries)


@lru_cache(64)
def _named_tuple(name: str, *fields: str) -> Any:
    return namedtuple(name, fields, rename=True)
