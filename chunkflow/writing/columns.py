"""One array that grows: its rows are cut into chunks, and those are written in the background."""

import math
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import partial
from operator import floordiv, mod
from typing import Any

import numpy as np

from chunkflow.base.errors import DamageError
from chunkflow.base.workers import Workers
from chunkflow.conversion.compression import choose_codec
from chunkflow.conversion.shard_tasks import padded
from chunkflow.io.paths import AnyPath
from chunkflow.model.arrays import Array, Buffer
from chunkflow.model.forms import Values
from chunkflow.model.in_memory import MemoryArray
from chunkflow.plans.layout import Layout
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Index, cell_count, cells, grid_shape
from chunkflow.plans.row_sizes import RowSizes
from chunkflow.store.read.opening import unrecorded_array
from chunkflow.store.spec.codecs import Codec, DamagedChunkError, checksum
from chunkflow.store.spec.format import shard_key
from chunkflow.store.spec.shards import ShardWriter
from chunkflow.store.spec.stamps import Stamper
from chunkflow.store.write.destinations import Destination

Encoded = list[tuple[Index, list[Buffer]]]
Sent = tuple[Future[None], int]
"""A band on its way to storage, and the memory that it holds."""


class GrowingColumn:
    """`array` has the rows that are stored already. A band is the chunks of one run of rows."""

    def __init__(
        self,
        array: Array,
        store: AnyPath,
        key: str,
        separator: str,
        layout: Layout,
        codec: Codec | str,
        stamper: Stamper | None,
    ) -> None:
        """`codec` may be the name of a compression, for the first band to choose by."""
        self.array, self.separator, self.layout, self.codec = array, separator, layout, codec
        self.length, self.sizes = array.shape[0], array.sizes.by_row
        self._stored_length, self._band_rows = self.length, layout.chunks[0]
        self.stamper, self._store, self._key = stamper, store, key
        self._shards = _Shards(array, store, key, separator, layout, stamper)
        self._band: Values | None = None
        self._last: Future[None] | None = None

    def add(self, values: Values, destination: Destination, workers: Workers) -> Iterator[Sent]:
        if self.sizes and len(values):
            row_sizes = _content_sizes(values)
            marks = RowSizes(np.arange(len(values) + 1), np.append(0, np.cumsum(row_sizes)))
            self.sizes = self.sizes.followed_by(marks)
        while len(values):
            held = self.length % self._band_rows
            band = self._band = self._new_band(held) if self._band is None else self._band
            part, values = np.split(values, [self._band_rows - held])
            band[held : held + len(part)] = part
            self.length += len(part)
            if not self.length % self._band_rows:
                self._band = None
                yield self._send(band, destination, workers)

    def measure(self, values: Values) -> Integers:
        """Return the memory that each of some rows of strings or ragged items takes."""
        return _content_sizes(values) + self.array.form.overhead_nbytes * math.prod(
            values.shape[1:]
        )

    @property
    def unsent(self) -> Values:
        """The rows of the band that is being filled."""
        held = self.length % self._band_rows
        return self._new_band(held)[:held] if self._band is None else self._band[:held]

    def stored_bands(self, destination: Destination) -> Iterator[Values]:
        """Read back the rows of a column that has been settled, but never committed."""
        if isinstance(self.codec, str):
            return
        shape = (self.length, *self.array.shape[1:])
        stored = unrecorded_array(
            destination.folder,
            path=self.array.path,
            key=f"{self._key}/",
            shape=shape,
            form=self.array.form,
            chunks=self.layout.chunks,
            shards=self.layout.shards,
            codec=self.codec,
            key_separator=self.separator,
            written=[(0, cell_count(shape, self.layout.shards))],
            history=self.stamper.history(self.length) if self.stamper else None,
        )
        yield from map(stored.values, cells(shape, (self._band_rows, *shape[1:])))

    def begun_again(self, layout: Layout) -> "GrowingColumn":
        place = self._store, self._key, self.separator
        return GrowingColumn(self.array, *place, layout, self.codec, self.stamper)

    def _new_band(self, held: int) -> Values:
        band = self.array.form.blank((self._band_rows, *self.array.shape[1:]))
        if held:  # of the last chunk of an earlier writer
            across = map(slice, [0] * len(band.shape), band.shape[1:])
            self.array.read((slice(self.length - held, self.length), *across), band[:held])
        return band

    def _send(self, band: Values, destination: Destination, workers: Workers) -> Sent:
        number, rows = divmod(self.length - 1, self._band_rows)
        if isinstance(self.codec, str):
            # Whatever follows the rows of a short band compresses.
            name = "lz4" if self.codec == "auto" and rows + 1 < len(band) else self.codec
            sample = MemoryArray.of("", band[: rows + 1], self.array.form)
            self.codec = choose_codec(sample, name, sample.scratch_nbytes)
        encoded = workers.submit(partial(self._encode, self.codec, number, band))
        after: list[Future[Any]] = [encoded, *filter(None, [self._last])]
        length = self.length
        write = lambda: self._shards.write(encoded.result(), length, destination)  # noqa: E731
        self._last = workers.submit(write, after=after, urgent=True)
        return self._last, 2 * self.array.form.true_nbytes(band)

    def _encode(self, codec: Codec, number: int, band: Values) -> Encoded:
        chunks = self.layout.chunks
        return [
            (
                (number, *(axis.start // n for axis, n in zip(part[1:], chunks[1:], strict=True))),
                codec.encode(padded(band[part], chunks, self.array)),
            )
            for part in cells(band.shape, chunks)
        ]

    def settle(self, destination: Destination, workers: Workers) -> Future[None]:
        """Have all rows stored. More may be added once that is done."""
        if self._band is not None and self.length > self._stored_length:
            self._send(self._band, destination, workers)
        self._stored_length = self.length
        return workers.submit(self._shards.seal, after=list(filter(None, [self._last])))

    def abandon(self) -> None:
        self._shards.abandon()


def _content_sizes(values: Values) -> Integers:
    lengths = np.fromiter(map(len, values.flat), np.int64, values.size)
    return lengths.reshape(len(values), math.prod(values.shape[1:])).sum(1)


class _Shards:
    """The last shards of an array, open for more bands. One thread at a time uses them."""

    def __init__(
        self,
        array: Array,
        store: AnyPath,
        key: str,
        separator: str,
        layout: Layout,
        stamper: Stamper | None,
    ) -> None:
        self._store, self._stamper = store, stamper
        self._band_rows, self._length = layout.chunks[0], array.shape[0]
        self._key_of = partial(shard_key, key, separator, array)
        self._grid = grid_shape(layout.shards, layout.chunks)
        self._files = ExitStack()
        self._writers: dict[Index, ShardWriter] = {}

    def write(self, band: Encoded, length: int, destination: Destination) -> None:
        """`length` is the row at which the band's values end."""
        self._length = length
        places = [tuple(map(floordiv, index, self._grid)) for index, _ in band]
        inners = [tuple(map(mod, index, self._grid)) for index, _ in band]
        for shard in dict.fromkeys(places).keys() - self._writers.keys():
            own = [inner for place, inner in zip(places, inners, strict=True) if place == shard]
            self._open(shard, own, destination)
        for shard, inner, (_, pieces) in zip(places, inners, band, strict=True):
            self._writers[shard].add(inner, pieces)
        if inners and inners[0][0] + 1 == self._grid[0]:
            self.seal()

    def _open(self, shard: Index, first: list[Index], destination: Destination) -> None:
        """Begin a shard, with the bands that it has from before the chunks that come `first`."""
        key = self._key_of(shard)
        writer = ShardWriter(self._files.enter_context(destination.create(key)), self._grid)
        self._writers[shard] = writer
        earlier = [(band, *inner[1:]) for band in range(first[0][0]) for inner in first]
        if not earlier:
            return
        rows = (shard[0] * self._grid[0] + first[0][0]) * self._band_rows
        check = self._stamper.check(shard, rows) if self._stamper else None
        try:
            with closing(destination.chunks(key, self._grid, check)) as chunks:
                for inner in earlier:
                    if (chunk := next(chunks, None)) is None:
                        raise DamagedChunkError("a chunk is missing from it")
                    writer.add(inner, [chunk, checksum(chunk)])
        except (DamagedChunkError, FileNotFoundError) as error:
            fault = f"damaged: {error}" if isinstance(error, DamagedChunkError) else "missing"
            raise DamageError(
                f"{self._store / key} is {fault}. New rows go into that file, so restore it."
            ) from error

    def seal(self) -> None:
        with self._files:
            while self._writers:
                shard, writer = self._writers.popitem()
                writer.finish(self._stamper.stamp(shard, self._length) if self._stamper else None)

    def abandon(self) -> None:
        with suppress(_AbandonedError), self._files:
            raise _AbandonedError


class _AbandonedError(Exception):
    """Raised inside open files, so that they end as after a failure and are not kept."""
