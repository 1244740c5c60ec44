"""Zarr arrays with common codecs on a local disk."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from chunkflow import kernel
from chunkflow.base.errors import SourceError
from chunkflow.base.sizes import KiB
from chunkflow.io.files import identity
from chunkflow.kernel.arguments import Chunk, Target
from chunkflow.model.arrays import AddressedArray, Buffer
from chunkflow.model.forms import Values
from chunkflow.model.raw import as_bytes
from chunkflow.plans.moves import Line
from chunkflow.plans.regions import Index, Region, grid_shape
from chunkflow.store.read.direct import DirectArray
from chunkflow.store.read.folder import LocalFolder
from chunkflow.store.spec import shards
from chunkflow.store.spec.codecs import CHECKSUM, DamagedChunkError
from chunkflow.store.spec.format import read_document

# For smaller chunks, the calls cost more than the disk makes the threads wait.
_WORTH_READING_AHEAD_NBYTES = 16 * KiB


@dataclass(eq=False, kw_only=True)
class LocalArray(DirectArray, AddressedArray):
    """Chunks read by position from files on a disk, with the indexes of shards kept."""

    folder: LocalFolder
    _indexes: dict[Index, shards.Places] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_indexes": {}}

    def read(self, region: Region, out: Values) -> int:
        is_plain = not self.codec.compressor and not self.dtype.hasobject and out.flags.c_contiguous
        if not is_plain or not (index := self.exact_chunk(region)):
            is_long = region and len(out) > self.chunks[0]
            nbytes = is_long and self._scatter([range(region[0].start, region[0].stop)], out)
            return nbytes or super().read(region, out)
        (stored,) = self.fetch_chunks([index], into=as_bytes(out))
        if stored is None:
            out[...] = self.fill
        return len(stored or b"")

    def read_runs(self, runs: Sequence[range], out: Values) -> int:
        return self._scatter(runs, out) or super().read_runs(runs, out)

    def _scatter(self, runs: Sequence[range], out: Values) -> int:
        """Have the kernel read chunks of whole rows, and return 0 if it cannot."""
        is_rows = out.shape[1:] == self.shape[1:] == self.chunks[1:] and out.flags.c_contiguous
        if not (is_rows and out.dtype == self.dtype and out.size):
            return 0
        if self.decoded_nbytes is None or not kernel.takes_chunks():
            return 0
        nbytes = 0
        for moves in Line(list(runs)).moves(self.chunks[0]).split(self.most_blocks_held):
            with self.chunks_at(moves.blocks, self.chunks[0]) as found:
                chunks = tuple(found.values())
                if len(chunks) < len(moves.blocks):
                    return 0
                if kernel.scatter(Target.of(out), chunks, moves.runs, None, None) < len(chunks):
                    return 0
            nbytes += sum(chunk.content_nbytes for chunk in chunks)
        return nbytes

    def fetch_chunks(
        self, indices: Sequence[Index], into: memoryview | None = None
    ) -> list[Buffer | None]:
        """Fetch chunks; or one that is not compressed, `into` the memory of its values."""
        chunks: list[Buffer | None] = []
        for file, places in groupby(map(self._locate, indices), key=itemgetter(0)):
            key = self._file_key(file)
            try:
                chunks += self._fetch_from(file, key, [inner for _, inner in places], into)
            except (DamagedChunkError, OSError) as error:
                raise self._explain(key, error) from error
        self._check_not_rewritten()
        return chunks

    @contextmanager
    def chunks_at(self, blocks: list[int], block_rows: int) -> Iterator[dict[int, Chunk]]:
        assert block_rows == self.chunks[0]
        with ExitStack() as files:
            chunks = self._chunks_at(blocks, files)
            _read_ahead(list(chunks.values()))
            yield chunks
        self._check_not_rewritten()

    def _chunks_at(self, numbers: list[int], files: ExitStack) -> dict[int, Chunk]:
        """Chunks are numbered in C order."""
        chunks, grid = {}, grid_shape(self.shape, self.chunks)
        places = np.divmod(np.column_stack(np.unravel_index(numbers, grid)), self._shard_grid)
        by_file = defaultdict[Index, list[tuple[int, Index]]](list)
        for number, file, inner in zip(numbers, *(own.tolist() for own in places), strict=True):
            by_file[tuple(file)].append((number, tuple(inner) if self.shards else ()))
        decoded, is_checksummed = self.decoded_nbytes or 0, self.codec.checksummed
        # The kernel would take a plain chunk of any size.
        plain_nbytes = self._chunk_nbytes + CHECKSUM.size * is_checksummed
        for file, own in by_file.items():
            with suppress(SourceError, DamagedChunkError, OSError):  # `read` will report it
                if (descriptor := self.folder.open(self._file_key(file))) is None:
                    continue
                files.callback(os.close, descriptor)
                self._check_presence(file, is_there=True)
                table = self._index_of(file, descriptor)
                for number, inner in own:
                    offset, size, listed = table.item(inner)
                    if offset != shards.ABSENT and (self.codec.compressor or size == plain_nbytes):
                        checks = is_checksummed, listed if self._lists_checksums else -1
                        chunks[number] = Chunk(None, decoded, descriptor, offset, size, *checks)
        return dict(sorted(chunks.items()))

    @contextmanager
    def _opened(self, file: Index) -> Iterator[int]:
        if (descriptor := self.folder.open(key := self._file_key(file))) is None:
            raise self._missing(key)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _held(self, file: Index) -> Values:
        try:
            with self._opened(file) as descriptor:
                return np.asarray(self._read_index(file, descriptor)["offset"] != shards.ABSENT)
        except (DamagedChunkError, OSError) as error:
            raise self._explain(self._file_key(file), error) from error

    def _explain(self, key: str, error: DamagedChunkError | OSError) -> SourceError:
        if isinstance(error, OSError):
            return SourceError(f"Cannot read {self.folder.path / key}: {error.strerror}.")
        self._check_still_there()
        return self._damaged(self.folder.path / key, error)

    def _fetch_from(
        self, file: Index, key: str, inners: list[Index], into: memoryview | None
    ) -> list[Buffer | None]:
        if (descriptor := self.folder.open(key)) is None:
            self._check_presence(file, is_there=False)
            return [None] * len(inners)
        try:
            self._check_presence(file, is_there=True)
            try:
                return self._read_chunks(file, descriptor, inners, into)
            except DamagedChunkError:
                if not self.history:
                    raise
            self._indexes.pop(file, None)  # it may be that of a file that this one has replaced
            return self._read_chunks(file, descriptor, inners, into)
        finally:
            os.close(descriptor)

    def _read_chunks(
        self, file: Index, descriptor: int, inners: list[Index], into: memoryview | None
    ) -> list[Buffer | None]:
        table, chunks = self._index_of(file, descriptor), list[Buffer | None]()
        for inner in inners:
            offset, size, listed = table.item(inner)
            if offset == shards.ABSENT:
                self._require_sparse(file)
                chunks.append(None)
            elif into is None:
                chunks.append(self._verified(shards.read_part(descriptor, offset, size), listed))
            else:
                checks = self.codec.checksummed, listed if self._lists_checksums else None
                chunks.append(shards.read_values(descriptor, offset, size, into, *checks))
        return chunks

    def _index_of(self, file: Index, descriptor: int) -> shards.Places:
        if not self.shards:
            return self._read_index(file, descriptor)
        key = file
        if not self.history:  # with a stamp, each chunk shows whether the index is its own
            status = os.fstat(descriptor)
            key = (*file, status.st_ino, *identity(status))
        if (table := self._indexes.get(key)) is None:
            if len(self._indexes) >= self._most_indexes:
                self._indexes.clear()
            table = self._indexes[key] = self._read_index(file, descriptor)
        return table

    def _read_index(self, file: Index, descriptor: int) -> shards.Places:
        if self.folder.store_id and not self._lists_checksums:
            self.folder.check_still_there()
        if not self.shards:
            return shards.one_chunk(os.fstat(descriptor).st_size, self.checksum)
        places, stamp = shards.read_tail(descriptor, self._shard_grid, bool(self.history))
        root = read_document(self.folder.path) if self._is_unforeseen(file, stamp) else None
        self._require_stamp(file, stamp, root)
        return places


def _read_ahead(chunks: list[Chunk]) -> None:
    """Have the system read them while the first are decoded, unless it has them."""
    if len(chunks) < 2 or chunks[0].nbytes < _WORTH_READING_AHEAD_NBYTES:
        return
    with suppress(AttributeError, OSError):  # not each system takes advice
        for chunk in [] if _is_in_memory(chunks[-1]) else chunks:
            os.posix_fadvise(chunk.descriptor, chunk.offset, chunk.nbytes, os.POSIX_FADV_WILLNEED)


def _is_in_memory(chunk: Chunk) -> bool:
    with suppress(AttributeError, OSError):  # not each system or disk can tell
        middle = chunk.offset + chunk.nbytes // 2
        return bool(os.preadv(chunk.descriptor, [bytearray(1)], middle, os.RWF_NOWAIT))
    return False
