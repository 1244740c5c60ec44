"""Columns that grow together, inside a memory budget."""

import pickle
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from tempfile import TemporaryFile
from typing import NamedTuple, Self

import numpy as np

from chunkflow.base.errors import BudgetError
from chunkflow.base.sizes import MiB
from chunkflow.base.workers import Workers, core_count
from chunkflow.conversion.options import ExtentChoice, wishes
from chunkflow.io.durability import explaining_errors
from chunkflow.io.paths import is_remote
from chunkflow.memory.ledger import Ledger
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Text, Values
from chunkflow.model.in_memory import MemoryArray
from chunkflow.model.tree import Leaf
from chunkflow.plans.layout import Footprint, Layout, choose_layouts
from chunkflow.store.read.direct import DirectArray
from chunkflow.store.spec.attributes import RECORD
from chunkflow.store.spec.codecs import Codec
from chunkflow.store.spec.documents import ArrayStorage
from chunkflow.store.spec.format import key_separator
from chunkflow.writing.batches import ColumnType
from chunkflow.writing.columns import GrowingColumn, Sent
from chunkflow.writing.editor import Editor
from chunkflow.writing.growth import ColumnMemory, finer_layout, has_swollen, least_nbytes

# The layout is that of a conversion of more rows than anyone has.
_ENDLESS = 2**40
_QUEUE_NBYTES_PER_THREAD = 16 * MiB


class _Memory(NamedTuple):
    """What an appender reserves, and how much of that is for its queue."""

    queue_nbytes: int
    nbytes: int


class _Reservation:
    """A writer's share of the budget: what its columns need, and a queue if there is room."""

    def __init__(self, editor: Editor, ledger: Ledger, loads: Mapping[str, ColumnMemory]) -> None:
        self._path, self._ledger, self.loads = editor.path, ledger, loads
        self.limit, self._held = ledger.limit, ExitStack()
        least = self.least(loads)
        ledger.require(least, f"writing {self._path}", " Or choose smaller chunks and shards.")
        self._hold(least)

    def least(self, loads: Mapping[str, ColumnMemory]) -> int:
        return least_nbytes(loads.values(), uploads=is_remote(self._path))

    def change(self, loads: Mapping[str, ColumnMemory]) -> None:
        if (least := self.least(loads)) != (before := self.least(self.loads)):
            job = f"these rows of {self._path}, whose chunks were chosen for shorter ones"
            remedy = " Or write the rest to another store, and open the two as a list."
            self._ledger.require(least, job, remedy)
            try:
                self._hold(least)
            except BudgetError:
                self._hold(before)
                raise
        self.loads = loads

    def _hold(self, least: int) -> None:
        def fit(room: int) -> _Memory:
            queue = max(0, min(room - least, _QUEUE_NBYTES_PER_THREAD * core_count()))
            return _Memory(queue, least + queue)

        self.close()
        self.queue_nbytes = self._held.enter_context(self._ledger.reserve(fit)).queue_nbytes

    def close(self) -> None:
        self._held.close()


class Appender:
    """Takes batches for some columns, and has their bands encoded and written by threads."""

    def __init__(
        self,
        editor: Editor,
        columns: dict[str, GrowingColumn],
        memory: _Reservation,
        adjustable: Collection[str] = (),
    ) -> None:
        """The `adjustable` columns are new, and the user has no wish for their layout."""
        self._editor, self._columns, self._memory = editor, columns, memory
        self._adjustable = adjustable
        self._workers = Workers(core_count(), patient=True)
        self._queue: deque[Sent] = deque()
        self._queued_nbytes = 0

    @classmethod
    def new(
        cls,
        editor: Editor,
        kinds: Mapping[str, ColumnType],
        sample: Mapping[str, Values],
        ledger: Ledger,
        layout: tuple[ExtentChoice, ExtentChoice],
        compression: str,
    ) -> Self:
        """Begin columns, laid out for rows like those of the sample."""
        samples: dict[str, Array] = {n: MemoryArray.of(n, sample[n], kinds[n].form) for n in kinds}
        footprints = {
            name: Footprint(
                (_ENDLESS, *(max(1, n) for n in array.shape[1:])),
                array.sizes.item_nbytes,
                array.grain,
            )
            for name, array in samples.items()
        }
        chunks, shards = wishes(layout[0], samples, "chunks"), wishes(layout[1], samples, "shards")
        layouts, separator = choose_layouts(footprints, chunks, shards), key_separator(len(kinds))
        editor.require_free(kinds)
        empty = {
            name: MemoryArray.of(name, form.blank((0, *(row_shape or ()))), form)
            for name, (form, row_shape) in kinds.items()
        }
        loads = {name: ColumnMemory.of(layouts[name], empty[name], samples[name]) for name in kinds}
        memory, columns = _Reservation(editor, ledger, loads), {}
        for name in kinds:
            place = editor.path, editor.claim(name), separator
            stamper = editor.stamper(name)
            columns[name] = GrowingColumn(empty[name], *place, layouts[name], compression, stamper)
        return cls(editor, columns, memory, kinds.keys() - {*chunks, *shards})

    @classmethod
    def resumed(cls, editor: Editor, arrays: Mapping[str, DirectArray], ledger: Ledger) -> Self:
        layouts = {name: Layout(a.chunks, a.shards or a.chunks) for name, a in arrays.items()}
        for name in arrays:
            editor.trim(name)
        memory = _Reservation(
            editor, ledger, {n: ColumnMemory.of(layouts[n], a, a) for n, a in arrays.items()}
        )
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
        return cls(editor, columns, memory)

    def __len__(self) -> int:
        return next(iter(self._columns.values())).length

    def make_room(
        self, batch: Mapping[str, Values], at_stake: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Reserve what the batch that comes next will take, or refuse it.

        Long rows after short ones swell a chunk. Until its first commit, a column can be cut
        again, which happens within `at_stake`.
        """
        columns = {name: column for name, column in self._columns.items() if column.sizes}
        if not columns or not len(next(iter(batch.values()))):
            return
        sizes = {name: column.measure(batch[name]) for name, column in columns.items()}
        length, memory = len(self), self._memory
        loads = {**memory.loads, **{n: memory.loads[n].after(length, sizes[n]) for n in columns}}
        for name in sorted(columns, key=lambda name: -loads[name].band.most_nbytes):
            column, fits = columns[name], memory.least(loads) <= memory.limit
            if fits and not has_swollen(memory.loads[name], loads[name]):
                continue
            if name not in self._adjustable or _has_rows(self._editor, name):
                continue
            latest = np.append(column.measure(column.unsent), sizes[name])
            layout = finer_layout(column.layout, length, latest, None if fits else memory.limit)
            if layout != column.layout:
                with at_stake(), explaining_errors(self._editor.path):
                    load = self._cut_again(name, layout)
                    memory.change({**memory.loads, name: load})
                loads[name] = load.after(length, sizes[name])
        memory.change(loads)

    def _cut_again(self, name: str, layout: Layout) -> ColumnMemory:
        old, destination, count = self._columns[name], self._editor.destination, 0
        self._drain(-1)
        old.settle(destination, self._workers).result()
        with TemporaryFile() as spool:  # the new shards take the names of the old
            for band in old.stored_bands(destination):
                pickle.dump(band, spool)
                count += 1
            self._editor.clear(name)
            column = self._columns[name] = old.begun_again(layout)
            load = ColumnMemory.of(layout, column.array, column.array)
            spool.seek(0)
            for band in (pickle.load(spool) for _ in range(count)):
                load = load.after(column.length, column.measure(band))
                self._add(column, band)
        return load

    def append(self, batch: Mapping[str, Values]) -> None:
        with explaining_errors(self._editor.path):
            for name, column in self._columns.items():
                self._add(column, batch[name])

    def _add(self, column: GrowingColumn, values: Values) -> None:
        for sent in column.add(values, self._editor.destination, self._workers):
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
                storage = ArrayStorage(column.separator, column.layout, codec, None, is_text, {})
                editor.describe(name, Leaf(array=column.array), storage)
            _lengthen(editor, name, column)

    def close(self) -> None:
        with closing(self._memory):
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
