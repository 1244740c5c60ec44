"""`.npy` and `.npz` files as sources. Pickled arrays are never loaded."""

import math
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from chunkflow.errors import SourceError
from chunkflow.plans.regions import Region, Shape, clip
from chunkflow.storage.arrays import Array, Source, Values
from chunkflow.storage.files import ByteSource, SourceFile
from chunkflow.storage.raw import SCRATCH_NBYTES, raw_grain, read_raw

NPY_COLUMN = "data"
_LOCAL_HEADER = struct.Struct("<26xHH")


@dataclass(eq=False, kw_only=True)
class NumpyArray(Array):
    file: SourceFile
    content: ByteSource
    offset: int
    stored_dtype: np.dtype[Any]
    stored_nbytes: int

    def read(self, region: Region, out: Values) -> int:
        shape = self.shape
        if self.fortran_order:
            shape, region, out = shape[::-1], region[::-1], out.T
        nbytes = read_raw(self.content, self.offset, shape, self.stored_dtype, region, out)
        self.file.check_unchanged()
        return nbytes

    def measure_stored(self) -> int:
        return self.stored_nbytes

    @property
    def grain(self) -> Shape:
        if self.is_stream:
            return clip(self.shape, self.shape)
        ones = (1,) * len(self.shape)
        if self.fortran_order and len(self.shape) > 1:
            return raw_grain((max(1, self.shape[0]), *ones[1:]), self.item_nbytes)
        return ones

    @property
    def scratch_nbytes(self) -> int:
        return min(self.nbytes, SCRATCH_NBYTES) * (4 if self.is_stream else 1)


class _CompressedMember:
    """A member of a zip file. Reading forwards is fast; going back starts it again."""

    def __init__(self, path: Path, name: str, size: int) -> None:
        self._path, self._name, self._size = path, name, size
        self._streams: dict[int, IO[bytes]] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._path, self._name, self._size)

    def __del__(self) -> None:
        for stream in self._streams.values():
            stream.close()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        # A forked child would share the position of its parent's stream.
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()), _zip_errors(self._path):
            if (stream := self._streams.get(process)) is None:
                with zipfile.ZipFile(self._path) as archive:
                    stream = self._streams[process] = archive.open(self._name)
            if stream.tell() > offset:
                stream.seek(0)
            # `seek` would skip in steps of 16 MiB.
            while stream.tell() < offset and stream.read(
                min(SCRATCH_NBYTES, offset - stream.tell())
            ):
                pass
            for start in range(0, len(buffer), SCRATCH_NBYTES):
                piece = buffer[start : start + SCRATCH_NBYTES]
                piece[:] = stream.read(len(piece))
            if stream.tell() == self._size:
                self._streams.pop(process).close()


@contextmanager
def _zip_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise SourceError(
            f"{path} is a damaged or truncated zip file ({error}). Copy or download it again."
        ) from error


@dataclass(eq=False, kw_only=True)
class NpzSource(Source):
    def check(self, array: Array) -> None:
        if array.is_stream:
            return  # zipfile tests the checksum when the stream reaches its end
        path = Path(self.location)
        member = f"{array.path}.npy"
        with _zip_errors(path), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            while stream.read(SCRATCH_NBYTES):
                pass


def open_npy(path: Path) -> Source:
    source = Source(location=str(path), kind="NumPy array")
    file = SourceFile(path)
    with path.open("rb") as stream:
        _add_array(source, NPY_COLUMN, stream, file.size, file=file, content=file)
    return source


def open_npz(path: Path) -> Source:
    source = NpzSource(location=str(path), kind="NumPy archive")
    file = SourceFile(path)
    with _zip_errors(path), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        if members and not any(member.filename.endswith(".npy") for member in members):
            raise SourceError(f"{path} is a zip file with no .npy arrays in it. Unpack it first.")
        for member in members:
            name = member.filename.removesuffix(".npy")
            if name == member.filename:
                source.refused[name] = "a member of the archive that is not a .npy array"
            elif not all(name.split("/")) or name in source.arrays:
                source.refused[name] = "a name that is repeated or has an empty part"
            else:
                with archive.open(member) as stream:
                    _add_member(source, name, stream, file, member)
    parents = {name[:end] for name in source.arrays for end, c in enumerate(name) if c == "/"}
    source.groups += sorted(parents)
    for name in parents & source.arrays.keys():
        del source.arrays[name]
        source.refused[name] = "an array with the name of a folder in the archive"
    return source


def _add_member(
    source: Source, name: str, stream: IO[bytes], file: SourceFile, member: zipfile.ZipInfo
) -> None:
    if member.compress_type == zipfile.ZIP_STORED:
        header = bytearray(_LOCAL_HEADER.size)
        file.read_into(member.header_offset, memoryview(header))
        start = member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
        _add_array(source, name, stream, member.file_size, file=file, content=file, start=start)
        return
    content = _CompressedMember(file.path, member.filename, member.file_size)
    if array := _add_array(source, name, stream, member.file_size, file=file, content=content):
        array.compression, array.is_stream, array.stored_nbytes = "zip", True, member.compress_size


def _add_array(
    source: Source,
    name: str,
    stream: IO[bytes],
    size: int,
    *,
    file: SourceFile,
    content: ByteSource,
    start: int = 0,
) -> NumpyArray | None:
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
    except (ValueError, SyntaxError, TokenError) as error:
        raise SourceError(
            f"{file.path} has a damaged .npy header ({error}). Copy or download it again."
        ) from error
    if reason := _refusal(dtype):
        source.refused[name] = reason
        return None
    nbytes = dtype.itemsize * math.prod(shape)
    if stream.tell() + nbytes > size:
        raise SourceError(
            f"{file.path} is truncated: {name!r} needs {nbytes:,} bytes, and "
            f"{size - stream.tell():,} are there. Copy or download it again."
        )
    source.arrays[name] = array = NumpyArray(
        path=name,
        shape=shape,
        dtype=dtype.newbyteorder("="),
        file=file,
        content=content,
        offset=start + stream.tell(),
        stored_dtype=dtype,
        stored_nbytes=nbytes,
        fortran_order=fortran_order,
    )
    return array


def _refusal(dtype: np.dtype[Any]) -> str | None:
    if dtype.hasobject:
        return "pickled Python objects, which are unsafe to load"
    if dtype.names:
        return "a structured type"
    if dtype.char in "gGV" or not dtype.itemsize:
        return f"the type {dtype}"
    return None
