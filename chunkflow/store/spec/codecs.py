"""The codec chains that chunkflow writes, and decodes without zarr-python."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from fastcrc import crc32
from numcodecs import VLenBytes, VLenUTF8, blosc, zstd

from chunkflow.base.sizes import KiB
from chunkflow.model.arrays import Buffer
from chunkflow.model.forms import Json, Ragged, Values
from chunkflow.model.items import Items
from chunkflow.model.raw import as_bytes
from chunkflow.plans.regions import Shape

CHECKSUM = struct.Struct("<I")
LITTLE_ENDIAN: Json = {"name": "bytes", "configuration": {"endian": "little"}}
CRC32C: Json = {"name": "crc32c"}

# What the crc32c of any bytes comes to, if they end with their own.
_RESIDUE = 0x48674BC7
_BLOSC_HEADER = struct.Struct("<4xI4xI")
_BLOSC_LEVEL, _ZSTD_LEVEL = 5, 3
# Each call of Blosc allocates three blocks. At its default size, those fit none of the holes that
# chunks leave in the heap, which then grows as the cache fills.
_BLOSC_BLOCK_NBYTES = 64 * KiB


class DamagedChunkError(Exception):
    """Stored bytes are not what was written. The caller knows the file, and names it."""


def checksum(data: Buffer) -> bytes:
    return CHECKSUM.pack(crc32.iscsi(data))


def check(data: Buffer, expected: Buffer) -> None:
    if checksum(data) != expected:
        raise DamagedChunkError("its checksum does not match")


def verified(stored: Buffer) -> memoryview:
    """Return the bytes before the trailing crc32c, if they match it."""
    if crc32.iscsi(stored) != _RESIDUE:
        raise DamagedChunkError("its checksum does not match")
    return memoryview(stored)[: -CHECKSUM.size]


@dataclass(frozen=True)
class Codec:
    """Little-endian or variable-size items, then perhaps a compressor, then perhaps a checksum."""

    compressor: str | None = None
    """"blosc" or "zstd". chunkflow writes Blosc with LZ4, and reads it with anything inside."""
    shuffle: bool = False
    checksummed: bool = True

    @classmethod
    def from_chain(cls, chain: Sequence[Mapping[str, Any]]) -> Self | None:
        """Recognise a list of Zarr v3 codecs, or return None if it needs zarr-python."""
        serializer, *names = (codec["name"] for codec in chain)
        endian = chain[0].get("configuration", {}).get("endian", "little")
        if serializer not in ("bytes", "vlen-bytes", "vlen-utf8") or endian != "little":
            return None
        checksummed = names[-1:] == [CRC32C["name"]]
        compressors = names[:-1] if checksummed else names
        if compressors not in ([], ["blosc"], ["zstd"]):
            return None
        shuffle = (
            bool(compressors) and chain[1].get("configuration", {}).get("shuffle") == "shuffle"
        )
        return cls(compressors[0] if compressors else None, shuffle, checksummed)

    def chain(self, dtype: np.dtype[Any], *, is_utf8: bool) -> list[Json]:
        # The two write the same bytes, so the choice can wait until the chunks are written.
        variable: Json = {"name": "vlen-utf8" if is_utf8 else "vlen-bytes", "configuration": {}}
        codecs = [variable if dtype.hasobject else LITTLE_ENDIAN]
        if self.compressor == "blosc":
            settings = {
                "cname": "lz4",
                "clevel": _BLOSC_LEVEL,
                "shuffle": "shuffle" if self.shuffle else "noshuffle",
                "typesize": _typesize(dtype),
                "blocksize": _BLOSC_BLOCK_NBYTES // _typesize(dtype),
            }
            codecs.append({"name": "blosc", "configuration": settings})
        if self.compressor == "zstd":
            codecs.append(
                {"name": "zstd", "configuration": {"level": _ZSTD_LEVEL, "checksum": False}}
            )
        return [*codecs, CRC32C] if self.checksummed else codecs

    @property
    def name(self) -> str:
        return {"blosc": "lz4", "zstd": "zstd", None: "none"}[self.compressor]

    def encode(self, values: Values) -> list[Buffer]:
        """Return the pieces of a stored chunk, which may share memory with `values`."""
        data: Buffer
        if values.dtype.hasobject:
            data = VLenBytes().encode(values.reshape(-1))
        else:
            data = as_bytes(np.ascontiguousarray(values, values.dtype.newbyteorder("<")))
        if self.compressor == "blosc":
            shuffle = blosc.SHUFFLE if self.shuffle else blosc.NOSHUFFLE
            size = _typesize(values.dtype)
            items = _BLOSC_BLOCK_NBYTES // size  # Blosc multiplies it by the size again
            data = blosc.compress(data, b"lz4", _BLOSC_LEVEL, shuffle, items, typesize=size)
        elif self.compressor == "zstd":
            data = zstd.compress(data, _ZSTD_LEVEL)
        return [data, checksum(data)] if self.checksummed else [data]

    def decode(self, data: Buffer, out: Values) -> None:
        """Decode a chunk, less its checksum, into a contiguous array."""
        try:
            if out.dtype.hasobject:
                out[...] = VLenBytes().decode(self._decompress(data)).reshape(out.shape)
            elif self.compressor == "blosc":
                # Blosc would leave the rest of a longer buffer as it was, without a word.
                if _BLOSC_HEADER.unpack_from(data) != (out.nbytes, len(data)):
                    _expect_size(_blosc_size(data), out)
                blosc.decompress(data, out)
            else:
                plain = np.frombuffer(self._decompress(data), np.uint8)
                _expect_size(len(plain), out)
                np.asarray(as_bytes(out))[:] = plain
        except (RuntimeError, ValueError, struct.error) as error:
            raise DamagedChunkError(str(error)) from error

    def decode_items(self, data: Buffer, form: Ragged, shape: Shape) -> Items:
        try:
            return Items.parse(self._decompress(data), form, shape)
        except (RuntimeError, ValueError, struct.error) as error:
            raise DamagedChunkError(str(error)) from error

    def is_utf8(self, data: Buffer) -> bool:
        """Whether all the items of a chunk are valid text."""
        try:
            VLenUTF8().decode(self._decompress(data))
        except UnicodeDecodeError:
            return False
        return True

    def _decompress(self, data: Buffer) -> Buffer:
        plain: Buffer = data
        if self.compressor == "blosc":
            _blosc_size(data)
            plain = blosc.decompress(data)
        elif self.compressor == "zstd":
            plain = zstd.decompress(data)
        return plain


def _typesize(dtype: np.dtype[Any]) -> int:
    return dtype.itemsize if dtype.kind in "iufcmM" else 1


def _blosc_size(data: Buffer) -> int:
    """Return the decoded size. Blosc trusts its header, and would read past a short buffer."""
    decoded, stored = _BLOSC_HEADER.unpack_from(data)
    if stored != len(data):
        raise ValueError(f"it has {len(data):,} bytes instead of {stored:,}")
    return int(decoded)


def _expect_size(nbytes: int, out: Values) -> None:
    if nbytes != out.nbytes:
        raise ValueError(f"it holds {nbytes:,} bytes instead of {out.nbytes:,}")
