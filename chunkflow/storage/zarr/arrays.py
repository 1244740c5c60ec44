"""Zarr arrays. Common codecs are read straight from the files; zarr-python reads the rest."""

import copy
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import floordiv, itemgetter, mod
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from chunkflow.errors import SourceError
from chunkflow.plans.regions import (
    Index,
    Region,
    Shape,
    cell_count,
    grid_shape,
    grow,
    overlaps,
    within,
)
from chunkflow.sizes import MiB
from chunkflow.storage.arrays import Array, Attributes, Buffer, ChunkedArray, Values, view
from chunkflow.storage.files import folder_nbytes, identity
from chunkflow.storage.raw import as_bytes
from chunkflow.storage.zarr import shards
from chunkflow.storage.zarr.attributes import decode_attributes
from chunkflow.storage.zarr.codecs import Codec, DamagedChunkError, Json, verified
from chunkflow.storage.zarr.folder import StoreFolder

_MOST_INDEX_NBYTES = 4 * MiB
_INDEX_OVERHEAD_NBYTES = 512
# zarr-python decodes all the chunks of a call at once.
_FALLBACK_CALL_NBYTES = MiB
_FALLBACK_CALL_CHUNKS = 256


@dataclass(eq=False, kw_only=True)
class ZarrArray(Array):
    chunks: Shape
    folder: StoreFolder
    key: str
    """The array's folder inside the store, ending in a slash unless it is the store's own."""
    attributes: Attributes

    def read_attributes(self) -> Attributes:
        return copy.deepcopy(self.attributes)

    def measure_stored(self) -> int:
        return folder_nbytes(self.folder.path / self.key)

    def _damaged(self, file: Path, cause: object) -> SourceError:
        return SourceError(f"{file} is damaged: {cause}. Restore it, or convert the source again.")


@dataclass(eq=False, kw_only=True)
class FallbackArray(ZarrArray):
    array: "zarr.Array[Any]"

    def read(self, region: Region, out: Values) -> int:
        self.folder.pin()
        for _, _, part in overlaps(region, self._call_shape):
            try:
                view(out, part)[...] = self.array[within(region, part)]
            except Exception as error:  # each codec has errors of its own
                raise self._damaged(self.folder.path / self.key, repr(error)) from error
        self.folder.check_still_there()
        return out.nbytes

    @cached_property
    def _call_shape(self) -> Shape:
        most = _FALLBACK_CALL_CHUNKS * math.prod(self.chunks)
        return grow(
            self.chunks, self.shape, min(most, _FALLBACK_CALL_NBYTES // self.dtype.itemsize)
        )

    @property
    def scratch_nbytes(self) -> int:
        return 4 * math.prod(self._call_shape) * self.item_nbytes


@dataclass(eq=False, kw_only=True)
class DirectArray(ZarrArray, ChunkedArray):
    codec: Codec
    key_prefix: tuple[str, ...]
    key_separator: str
    _indexes: dict[Index, shards.ShardIndex] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_indexes": {}}

    @property
    def index_nbytes(self) -> int:
        if not self.shards:
            return 0
        return min(self._most_indexes, cell_count(self.shape, self.shards)) * self._one_index_nbytes

    def read(self, region: Region, out: Values) -> int:
        is_plain = not self.codec.compressor and not self.dtype.hasobject and out.flags.c_contiguous
        if not is_plain or not (index := self.exact_chunk(region)):
            return super().read(region, out)
        (stored,) = self.fetch_chunks([index], into=as_bytes(out))
        if stored is None:
            out[...] = self.fill_value
        return len(stored or b"")

    def fetch_chunks(
        self, indices: Sequence[Index], into: memoryview | None = None
    ) -> list[Buffer | None]:
        """Fetch chunks; or one that is not compressed, `into` the memory of its values."""
        chunks: list[Buffer | None] = []
        for file, places in groupby(map(self._locate, indices), key=itemgetter(0)):
            key = self._file_key(file)
            try:
                chunks += self._fetch_from(file, key, [inner for _, inner in places], into)
            except DamagedChunkError as error:
                raise self._damaged(self.folder.path / key, error) from None
            except OSError as error:
                raise SourceError(
                    f"Cannot read {self.folder.path / key}: {error.strerror}."
                ) from error
        return chunks

    def decode_chunk(self, index: Index, stored: Buffer, out: Values) -> None:
        try:
            self.codec.decode(stored, out)
        except DamagedChunkError as error:
            file, _ = self._locate(index)
            raise self._damaged(self.folder.path / self._file_key(file), error) from None

    def _locate(self, index: Index) -> tuple[Index, Index]:
        """Return the position of a chunk's file in the array, and of the chunk in the file."""
        if not self.shards:
            return index, ()
        grid = self._shard_grid
        return tuple(map(floordiv, index, grid)), tuple(map(mod, index, grid))

    def _fetch_from(
        self, file: Index, key: str, inners: list[Index], into: memoryview | None
    ) -> list[Buffer | None]:
        if (descriptor := self.folder.open(key)) is None:
            # chunkflow writes every chunk, so an absent one is lost and not a fill value.
            if self.folder.store_id:
                raise SourceError(
                    f"{self.folder.path / key} is missing. Restore it, or convert the source again."
                )
            return [None] * len(inners)
        try:
            table = self._index_of(file, descriptor)
            return [self._fetch(descriptor, into, *table[inner].tolist()) for inner in inners]
        finally:
            os.close(descriptor)

    def _fetch(
        self, descriptor: int, into: memoryview | None, offset: int, size: int
    ) -> Buffer | None:
        if offset == shards.ABSENT:
            if self.folder.store_id:
                raise DamagedChunkError("a chunk is missing from it")
            return None
        if into is not None:
            return shards.read_values(
                descriptor, offset, size, into, checksummed=self.codec.checksummed
            )
        stored = shards.read_part(descriptor, offset, size)
        return verified(stored) if self.codec.checksummed else stored

    def _index_of(self, file: Index, descriptor: int) -> shards.ShardIndex:
        """Return a shard's index. A file that is one chunk is a shard with only that in it."""
        if not self.shards:
            return np.array([0, os.fstat(descriptor).st_size], np.uint64)
        # Another program may write to its own store at any time; ours are only ever replaced.
        key = file if self.folder.store_id else (*file, *identity(os.fstat(descriptor)))
        if (table := self._indexes.get(key)) is None:
            if len(self._indexes) >= self._most_indexes:
                self._indexes.clear()
            table = self._indexes[key] = shards.read_index(descriptor, self._shard_grid)
        return table

    def _file_key(self, file: Index) -> str:
        return self.key + (self.key_separator.join([*self.key_prefix, *map(str, file)]) or "0")

    @cached_property
    def _shard_grid(self) -> Shape:
        return grid_shape(self.shards or self.chunks, self.chunks)

    @property
    def _one_index_nbytes(self) -> int:
        return shards.index_nbytes(self._shard_grid) + _INDEX_OVERHEAD_NBYTES

    @property
    def _most_indexes(self) -> int:
        return max(1, _MOST_INDEX_NBYTES // self._one_index_nbytes)


def open_array(folder: StoreFolder, path: str, array: "zarr.Array[Any]") -> ZarrArray:
    """Choose the fastest way to read an array that is sure to give zarr-python's values."""
    document: Json = array.metadata.to_dict()
    attributes: Json = dict(array.attrs)
    # Format 2 has no place for dimension names, so xarray keeps them in an attribute.
    names = document.get("dimension_names") or attributes.pop("_ARRAY_DIMENSIONS", None)
    is_masked = "_ARRAY_DIMENSIONS" in array.attrs and array.fill_value is not None
    if is_masked and array.metadata.zarr_format == 2 and array.dtype.kind in "iuf":
        attributes.setdefault("_FillValue", array.fill_value)  # that is what xarray means by it
    is_text = array.dtype.kind in "OT"
    common: dict[str, Any] = {
        "path": path,
        "shape": array.shape,
        "dtype": np.dtype(object) if is_text else array.dtype.newbyteorder("="),
        "chunks": tuple(max(1, length) for length in array.chunks),
        "shards": array.shards,
        "compression": _compression(document),
        "dimension_names": tuple(names) if names and len(names) == array.ndim else None,
        "fill_value": _fill_value(array),
        "holds_bytes": array.dtype.kind == "O",
        "folder": folder,
        "key": f"{array.path}/" if array.path else "",
        "attributes": decode_attributes(attributes, array.dtype),
    }
    is_plain = sys.byteorder == "little" and array.dtype.kind in "biufcSUmMT"
    direct = _direct_v3 if array.metadata.zarr_format == 3 else _direct_v2
    if is_plain and (arguments := direct(document)):
        return DirectArray(**common, **arguments)
    return FallbackArray(**common, array=array)


def _fill_value(array: "zarr.Array[Any]") -> Any:
    if array.fill_value is not None:
        return array.fill_value
    return "" if array.dtype.kind in "OT" else np.zeros((), array.dtype)[()]


def _direct_v3(document: Json) -> dict[str, Any] | None:
    chain, keys = document["codecs"], document["chunk_key_encoding"]
    if len(chain) == 1 and chain[0]["name"] == "sharding_indexed":
        sharding = chain[0]["configuration"]
        index_codec = Codec.from_chain(sharding["index_codecs"])
        if index_codec != Codec() or sharding["index_location"] != "end" or not document["shape"]:
            return None
        chain = sharding["codecs"]
    codec = Codec.from_chain(chain)
    if not codec or keys["name"] not in ("default", "v2") or document.get("storage_transformers"):
        return None
    prefix = ("c",) if keys["name"] == "default" else ()
    return {
        "codec": codec,
        "key_prefix": prefix,
        "key_separator": keys["configuration"]["separator"],
    }


def _direct_v2(document: Json) -> dict[str, Any] | None:
    compressor = (document["compressor"] or {}).get("id")
    is_little_endian = str(document["dtype"])[0] in "<|"
    if document["filters"] or document["order"] != "C" or not is_little_endian:
        return None
    if compressor not in (None, "blosc", "zstd"):
        return None
    codec = Codec(compressor, checksummed=False)
    return {"codec": codec, "key_prefix": (), "key_separator": document["dimension_separator"]}


def _compression(document: Json) -> str:
    """Name the compressors, looking inside shards and inside Blosc."""
    names = []
    for codec in document.get("codecs") or filter(None, [document.get("compressor")]):
        settings = codec.get("configuration", codec)
        name = settings.get("cname") or codec.get("name") or codec["id"]
        names.append(_compression(settings) if name == "sharding_indexed" else name)
    plain = ("none", "bytes", "crc32c", "transpose", "vlen-utf8", "vlen-bytes")
    return "+".join(name for name in names if name not in plain) or "none"
