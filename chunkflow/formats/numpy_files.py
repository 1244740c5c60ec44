"""`.npy` and `.npz` files as sources. Pickled arrays are never loaded."""

import io
import math
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from chunkflow.base.errors import DamageError, SourceError
from chunkflow.base.patterns import lineage
from chunkflow.base.workers import stop_if_closed
from chunkflow.io.files import ByteSource, SourceFile
from chunkflow.io.paths import AnyPath, is_remote
from chunkflow.model.arrays import Array, Checksummed, KnowsStoredSize, Shortcut, view
from chunkflow.model.fields import field_names, field_type, numpy_nodes
from chunkflow.model.forms import Values, form_of
from chunkflow.model.raw import SCRATCH_NBYTES, raw_grain, read_raw
from chunkflow.model.raw_array import RawArray
from chunkflow.model.tree import Group, Node, Source, Unreadable
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Region, Shape, clip

NPY_COLUMN = "data"
_LOCAL_HEADER = struct.Struct("<26xHH")
_MOST_HEADER_CHARACTERS = 10_000  # as in NumPy


@dataclass(eq=False, kw_only=True)
class NumpyArray(Checksummed, Shortcut, KnowsStoredSize, RawArray):
    """The values of an `.npy` file or of a member of an `.npz`, read by their offsets."""

    file: SourceFile
    content: ByteSource
    offset: int
    stored_dtype: np.dtype[Any]
    stored_nbytes: int
    member: str | None = None
    """Its name in a zip file."""

    def read(self, region: Region, out: Values) -> int:
        shape = self.shape
        if self.fortran_order:
            shape, region, out = shape[::-1], region[::-1], out.T
        try:
            return read_raw(self.content, self.offset, shape, self.stored_dtype, region, out)
        finally:  # a zip file that is rewritten would pass for damaged
            self.file.check_unchanged()

    @property
    def has_whole_rows(self) -> bool:
        return bool(self.shape) and not (self.fortran_order or self.is_stream or self.is_remote)

    def offsets_of(self, rows: Integers) -> Integers:
        return self.offset + rows * self.sizes.row_nbytes

    def check(self) -> None:
        if self.member is None or self.is_stream:
            return  # zipfile tests the checksum when a stream reaches its end
        with _archive(self.file) as archive, archive.open(self.member) as stream:
            while stream.read(SCRATCH_NBYTES):
                stop_if_closed()

    def through_library(self) -> Array:
        return self if self.is_stream or self.is_remote else self._read_by(_MappedArray)

    @property
    def is_remote(self) -> bool:
        return is_remote(self.file.path)

    def measure_stored(self) -> int:
        return self.stored_nbytes

    @property
    def grain(self) -> Shape:
        if self.is_stream:
            return clip(self.shape, self.shape)
        ones = (1,) * len(self.shape)
        if self.fortran_order and len(self.shape) > 1:
            return raw_grain((max(1, self.shape[0]), *ones[1:]), self.sizes.item_nbytes)
        return ones

    @property
    def scratch_nbytes(self) -> int:
        return min(self.nbytes, SCRATCH_NBYTES) * (4 if self.is_stream else 1)


class _MappedArray(NumpyArray):
    """The same values through NumPy's own memory map, to verify against."""

    @property
    def has_whole_rows(self) -> bool:
        return False

    def read(self, region: Region, out: Values) -> int:
        if out.size:
            # A new map for each read, as the pages of one count as memory until it is closed.
            order: Any = "F" if self.fortran_order else "C"
            with self.file.stream() as stream:
                values = np.memmap(stream, self.stored_dtype, "r", self.offset, self.shape, order)
            out[...] = view(values, region)
            self.file.check_unchanged()
        return out.nbytes


class _CompressedMember:
    """A member of a zip file. Reading forwards is fast; going back starts it again."""

    def __init__(self, file: SourceFile, name: str, size: int) -> None:
        self._file, self._name, self._size = file, name, size
        self._streams: dict[int, IO[bytes]] = {}
        self._open: dict[int, ExitStack] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._file, self._name, self._size)

    def __del__(self) -> None:
        for files in self._open.values():
            files.close()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        # A forked child would share the position of its parent's stream.
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()), _zip_errors(self._file.path):
            if (stream := self._streams.get(process)) is None:
                files = self._open.setdefault(process, ExitStack())
                archive = zipfile.ZipFile(files.enter_context(self._file.stream()))
                stream = self._streams[process] = files.enter_context(archive.open(self._name))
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
                del self._streams[process]
                self._open.pop(process).close()


@contextmanager
def _archive(file: SourceFile) -> Iterator[zipfile.ZipFile]:
    with _zip_errors(file.path), file.stream() as stream, zipfile.ZipFile(stream) as archive:
        yield archive


@contextmanager
def _zip_errors(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise DamageError(
            f"{path} is a damaged or truncated zip file ({error}). Copy or download it again."
        ) from error


def open_npy(file: SourceFile) -> Source:
    path = file.path
    with file.stream() as stream:
        nodes = _describe(NPY_COLUMN, stream, file.size, file=file, content=file)
    return Source(
        location=str(path),
        kind="NumPy array",
        nodes={"": Group(), **nodes},
        files=[path],
        handles=[file],
    )


def open_npz(file: SourceFile) -> Source:
    path = file.path
    nodes: dict[str, Node] = {"": Group()}
    with _archive(file) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        if members and not any(member.filename.endswith(".npy") for member in members):
            raise SourceError(f"{path} is a zip file with no .npy arrays in it. Unpack it first.")
        names = [member.filename.removesuffix(".npy") for member in members]
        usable = [name for name in names if all(name.split("/"))]
        nodes |= {folder: Group() for name in usable for folder in lineage(name)[:-1]}
        for name, member in zip(names, members, strict=True):
            if name in nodes or not all(name.split("/")):
                reason = "a name that is repeated, is that of a folder, or has an empty part"
                nodes[member.filename.replace("/", "%2F")] = Unreadable(reason=reason)
            elif name == member.filename:
                nodes[name] = Unreadable(reason="a member of the archive that is not a .npy array")
            else:
                with archive.open(member) as stream:
                    nodes |= _describe_member(name, stream, file, member)
    return Source(
        location=str(path), kind="NumPy archive", nodes=nodes, files=[path], handles=[file]
    )


def _describe_member(
    name: str, stream: IO[bytes], file: SourceFile, member: zipfile.ZipInfo
) -> dict[str, Node]:
    size, where = member.file_size, {"file": file, "member": member.filename}
    if member.compress_type == zipfile.ZIP_STORED:
        header = file.read(member.header_offset, _LOCAL_HEADER.size)
        start = member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
        return _describe(name, stream, size, start, content=file, **where)
    content = _CompressedMember(file, member.filename, size)
    packing = {"compression": "zip", "is_stream": True, "stored_nbytes": member.compress_size}
    return _describe(name, stream, size, 0, content=content, **where, **packing)


def _describe(
    name: str, stream: IO[bytes], size: int, start: int = 0, /, **where: Any
) -> dict[str, Node]:
    path = where["file"].path
    try:
        shape, fortran_order, dtype = _read_header(stream)
    except (ValueError, SyntaxError, TokenError) as error:
        raise SourceError(
            f"{path} has a damaged .npy header ({error}). Copy or download it again."
        ) from error
    if reason := _refusal(dtype):
        return {name: Unreadable(reason=reason)}
    nbytes = dtype.itemsize * math.prod(shape)
    if stream.tell() + nbytes > size:
        raise SourceError(
            f"{path} is truncated: {name!r} needs {nbytes:,} bytes, and "
            f"{size - stream.tell():,} are there. Copy or download it again."
        )
    form = form_of(dtype)
    array = NumpyArray(
        path=name,
        shape=shape,
        form=form,
        offset=start + stream.tell(),
        stored_dtype=form.dtype if form.dtype.kind == "V" else dtype,
        fortran_order=fortran_order,
        **{"stored_nbytes": nbytes, **where},
    )
    return numpy_nodes(name, array, dtype)


def _read_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    version = npy.read_magic(stream)
    if version == (1, 0):
        return npy.read_array_header_1_0(stream)
    if version == (2, 0):
        return npy.read_array_header_2_0(stream)
    # NumPy has no public reader for version 3, which is version 2 in UTF-8 instead of Latin-1.
    text = stream.read(int.from_bytes(stream.read(4), "little")).decode()
    escaped = text.encode("ascii", "backslashreplace")
    header = io.BytesIO(len(escaped).to_bytes(4, "little") + escaped)
    return npy.read_array_header_2_0(header, _MOST_HEADER_CHARACTERS + len(escaped) - len(text))


def _refusal(dtype: np.dtype[Any]) -> str | None:
    if dtype.hasobject:
        return "pickled Python objects, which are unsafe to load"
    for names in field_names(dtype):
        field, _ = field_type(dtype, names)
        if not field.itemsize or (field.char in "gG" and not field.isnative):
            return f"the type {field}, which NumPy itself cannot use"
    return None
