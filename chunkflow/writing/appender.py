"""Columns that grow together, inside a memory budget."""

from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple, Self

from chunkflow.conversion.options import ExtentChoice, wishes
from chunkflow.memory.ledger import Ledger
from chunkflow.plans.layout import Footprint, Layout, choose_layouts
from chunkflow.sizes import MiB
from chunkflow.storage.arrays import Array
from chunkflow.storage.durability import explaining_errors
from chunkflow.storage.forms import Text, Values
from chunkflow.storage.in_memory import MemoryArray
from chunkflow.storage.remote.paths import RemotePath
from chunkflow.storage.tree import Leaf
from chunkflow.storage.zarr.attributes import RECORD
from chunkflow.storage.zarr.codecs import Codec
from chunkflow.storage.zarr.direct import DirectArray
from chunkflow.storage.zarr.documents import Storage
from chunkflow.storage.zarr.format import key_separator
from chunkflow.workers import Workers, core_count
from chunkflow.writing.batches import Kind
from chunkflow.writing.columns import GrowingColumn, Sent
from chunkflow.writing.editor import Editor

# The layout is that of a conversion of more rows than anyone has.
_ENDLESS = 2**40
_QUEUE_NBYTES_PER_THREAD = 16 * MiB


class _Memory(NamedTuple):
    queue_nbytes: int
    nbytes: int


class Appender:
    def __init__(
        self, editor: Editor, columns: dict[str, GrowingColumn], memory: _Memory, held: ExitStack
    ) -> None:
        self._editor, self._columns, self._memory, self._held = editor, columns, memory, held
        self._workers = Workers(core_count(), patient=True)
        self._queue: deque[Sent] = deque()
        self._queued_nbytes = 0

    @classmethod
    def new(
        cls,
        editor: Editor,
        kinds: Mapping[str, Kind],
        sample: Mapping[str, Values],
        ledger: Ledger,
        layout: tuple[ExtentChoice, ExtentChoice],
        compression: str,
    ) -> Self:
        """Begin columns, laid out for rows like those of the sample."""
        samples: dict[str, Array] = {n: MemoryArray.of(n, sample[n], kinds[n].form) for n in kinds}
        footprints = {
            name: Footprint(
                (_ENDLESS, *(max(1, n) for n in array.shape[1:])), array.item_nbytes, array.grain
            )
            for name, array in samples.items()
        }
        chunks, shards = wishes(layout[0], samples, "chunks"), wishes(layout[1], samples, "shards")
        layouts, separator = choose_layouts(footprints, chunks, shards), key_separator(len(kinds))
        editor.require_free(kinds)
        memory, held = _reserve(editor, ledger, {n: (samples[n], layouts[n]) for n in kinds})
        columns = {}
        for name, (form, row_shape) in kinds.items():
            empty = MemoryArray.of(name, form.blank((0, *(row_shape or ()))), form)
            key = editor.claim(name)
            columns[name] = GrowingColumn(
                empty, editor.path, key, separator, layouts[name], compression, editor.stamper(name)
            )
        return cls(editor, columns, memory, held)

    @classmethod
    def resumed(cls, editor: Editor, arrays: Mapping[str, DirectArray], ledger: Ledger) -> Self:
        layouts = {name: Layout(a.chunks, a.shards or a.chunks) for name, a in arrays.items()}
        for name in arrays:
            editor.trim(name)
        memory, held = _reserve(editor, ledger, {n: (arrays[n], layouts[n]) for n in arrays})
        columns = {
            name: GrowingColumn(
                a,
                editor.path,
                editor.keys[name],
                a.key_separator,
                layouts[name],
                a.codec,
                editor.stamper(name, a.history) if a.history else None,
            )
            for name, a in arrays.items()
        }
        return cls(editor, columns, memory, held)

    def __len__(self) -> int:
        return next(iter(self._columns.values())).length

    def append(self, batch: Mapping[str, Values]) -> None:
        destination = self._editor.destination
        with explaining_errors(self._editor.path):
            for name, column in self._columns.items():
                for sent in column.add(batch[name], destination, self._workers):
                    self._queue.append(sent)
                    self._queued_nbytes += sent[1]
                    self._drain(self._memory.queue_nbytes)

    def _drain(self, most_nbytes: int) -> None:
        while self._queue and (self._queued_nbytes > most_nbytes or self._queue[0][0].done()):
            written, nbytes = self._queue.popleft()
            written.result()
            self._queued_nbytes -= nbytes

    def settle(self) -> None:
        """Store all rows, and have the editor's next commit include them."""
        editor, destination = self._editor, self._editor.destination
        with explaining_errors(self._editor.path):
            self._drain(-1)
            for column in self._columns.values():
                column.settle(destination, self._workers).result()
        for name, column in self._columns.items():
            if isinstance(column.array, MemoryArray) and not _has_rows(editor, name):
                codec = column.codec if isinstance(column.codec, Codec) else Codec()
                is_text = isinstance(column.array.form, Text)
                storage = Storage(column.separator, column.layout, codec, None, is_text, {})
                editor.describe(name, Leaf(array=column.array), storage)
            _lengthen(editor, name, column)

    def close(self) -> None:
        with self._held:
            self._workers.close()
            for column in self._columns.values():
                column.abandon()


def _has_rows(editor: Editor, name: str) -> bool:
    """Until a column has some, its codec is not settled."""
    return bool(editor.documents.get(editor.keys[name], {}).get("shape", [0])[0])


def _lengthen(editor: Editor, name: str, column: GrowingColumn) -> None:
    document = editor.documents[editor.keys[name]]
    document["shape"] = [column.length, *document["shape"][1:]]
    if column.stamper:
        editor.record(name)["stamps"] = column.stamper.history(column.length).to_json()
    if sizes := column.sizes:
        editor.record(name)["sizes"] = {
            "rows": sizes.rows.tolist(),
            "totals": sizes.totals.tolist(),
        }
    limits = document["attributes"].get(RECORD, {}).get("hdf5", {}).get("maxshape")
    if limits and limits[0] is not None:
        limits[0] = max(limits[0], column.length)


def _reserve(
    editor: Editor, ledger: Ledger, columns: Mapping[str, tuple[Array, Layout]]
) -> tuple[_Memory, ExitStack]:
    """Each column holds a band, and one more is encoded. A remote one holds its last shards too."""
    rows = [(array.row_nbytes, layout) for array, layout in columns.values()]
    bands = [nbytes * layout.chunks[0] for nbytes, layout in rows]
    shards = [nbytes * layout.shards[0] for nbytes, layout in rows]
    uploads = sum(shards) + 2 * max(shards) if isinstance(editor.path, RemotePath) else 0
    least = sum(bands) + 2 * max(bands) + uploads
    ledger.require(least, f"writing {editor.path}", " Or choose smaller chunks and shards.")

    def fit(room: int) -> _Memory:
        queue = max(0, min(room - least, _QUEUE_NBYTES_PER_THREAD * core_count()))
        return _Memory(queue, least + queue)

    held = ExitStack()
    return held.enter_context(ledger.reserve(fit)), held
