"""The kinds of column: how each makes room for rows, gives them to a batch, and finishes that."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from chunkflow import kernel
from chunkflow.base.sizes import MiB
from chunkflow.memory.pages import mapped
from chunkflow.memory.recycling import Heaps, Recycler
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Form, Ragged, Sparse, Values
from chunkflow.model.items import HEAP, NBYTES, SPAN, has_spans, split
from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Shape
from chunkflow.plans.windows import BatchCut
from chunkflow.reading.table import Batch
from chunkflow.reading.trays import Batches, BatchTray, SpanTray, Tray

T = TypeVar("T", bound=Tray)
Raw = TypeVar("Raw")
Picked = slice | Integers
"""A run of a tray's rows, or the places in it at which some samples begin."""

_STRIP_NBYTES = 4 * MiB
_MOST_SPARSE_PARTS = 16


@dataclass(eq=False)
class ColumnKind(ABC, Generic[T, Raw]):
    """`Raw` is a batch's column before it is finished. It may be sent from a Dask worker."""

    name: str
    form: Form
    sample_shape: Shape
    row_shape: Shape

    @abstractmethod
    def tray(self, rows: int, *, is_for_the_caller: bool = False) -> T: ...

    @abstractmethod
    def give(self, tray: T, picked: Picked, cut: BatchCut, begun: Raw | None) -> Raw | None:
        """Add samples to a batch, which an earlier window may have begun."""

    @abstractmethod
    def join(self, parts: Sequence[Raw]) -> Raw: ...

    @abstractmethod
    def finish(self, raw: Raw) -> Batch:
        """Return the arrays that the caller gets for this column."""

    @abstractmethod
    def finish_tray(self, tray: T, starts: Integers | None) -> Batch:
        """Use up a tray as one batch: of its rows, or of the samples that begin at some."""

    def _samples(self, values: Values, picked: Picked) -> Values:
        if isinstance(picked, slice):
            return values[picked]
        out = np.empty((len(picked), *self.sample_shape, *values.shape[1:]), values.dtype)
        kernel.gather(values, picked, out)
        return out


@dataclass(eq=False)
class PlainKind(ColumnKind[Tray, Values]):
    """Items of one size, or objects such as text. A batch is copied out of its tray."""

    recycler: Recycler | None = None

    def tray(self, rows: int, *, is_for_the_caller: bool = False) -> Tray:
        return Tray(
            (np.empty if is_for_the_caller else mapped)((rows, *self.row_shape), self.form.dtype)
        )

    def give(self, tray: Any, picked: Picked, cut: BatchCut, begun: Values | None) -> Values | None:
        batch = self._empty(cut.batch_rows) if begun is None else begun
        out = batch[cut.offset : cut.offset + cut.stop - cut.start]
        if isinstance(picked, slice):
            out[...] = tray.values[picked]
        else:
            kernel.gather(tray.values, picked, out)
        return batch

    def _empty(self, rows: int) -> Values:
        if self.recycler:
            return self.recycler.empty(rows)
        return np.empty((rows, *self.sample_shape, *self.row_shape), self.form.dtype)

    def join(self, parts: Sequence[Values]) -> Values:
        return np.concatenate(parts)

    def finish(self, raw: Values) -> Batch:
        return {self.name: self.form.present(raw)}

    def finish_tray(self, tray: Tray, starts: Integers | None) -> Batch:
        return self.finish(tray.values if starts is None else self._samples(tray.values, starts))


@dataclass(eq=False, kw_only=True)
class WideKind(PlainKind):
    """A column that is large enough in a batch for its trays to be made of the batches."""

    batches: Batches

    def tray(self, rows: int, *, is_for_the_caller: bool = False) -> BatchTray:
        return BatchTray(self.batches, self._empty(0))

    def give(self, tray: Any, picked: Picked, cut: BatchCut, begun: Values | None) -> Values | None:
        position = tray.lead + cut.start - cut.offset
        return self.batches.hand_over(position, cut.batch_rows) if cut.ends_batch else None


Joined = list[tuple[Values, Integers]]
"""Parts of a batch: the bytes of their items one after another, and the size of each."""


@dataclass(eq=False)
class RaggedKind(ColumnKind[SpanTray, Joined]):
    """Arrays of any length. They are Python objects only once they are finished."""

    form: Ragged

    def tray(self, rows: int, *, is_for_the_caller: bool = False) -> SpanTray:
        return SpanTray(mapped((rows, *self.row_shape, len(SPAN)), np.dtype(np.int64)))

    def give(self, tray: SpanTray, picked: Picked, cut: BatchCut, begun: Joined | None) -> Joined:
        return [*(begun or ()), _joined(tray, self._samples(tray.values, picked))]

    def join(self, parts: Sequence[Joined]) -> Joined:
        return [each for part in parts for each in part]

    def finish(self, raw: Joined) -> Batch:
        parts = [split(joined, sizes, self.form) for joined, sizes in raw]
        return {self.name: np.concatenate(parts) if parts[1:] else parts[0]}

    def finish_tray(self, tray: SpanTray, starts: Integers | None) -> Batch:
        """Go heap by heap, and free each, as there is no room for all the rows twice."""
        spans = tray.values if starts is None else self._samples(tray.values, starts)
        out, spans = np.empty(spans.shape[:-1], object), spans.reshape(-1, len(SPAN))
        order = np.argsort(spans[:, HEAP], kind="stable")
        strips = np.cumsum(spans[order, NBYTES]) // _STRIP_NBYTES
        for places in filter(len, np.split(order, np.flatnonzero(np.diff(strips)) + 1)):
            done = spans[places[0], HEAP]
            tray.heaps[:done] = [b""] * done
            out.reshape(-1)[places] = split(*_joined(tray, spans[places]), self.form)
        return {self.name: out}


SparseParts = list[tuple[Values, Values, Integers]]
"""Parts of a batch: the bytes of their values and of their columns, and how many each row has."""


@dataclass(eq=False)
class SparseKind(ColumnKind[SpanTray, SparseParts]):
    """Rows of a sparse matrix, which become one `scipy.sparse.csr_array`."""

    form: Sparse
    heaps: Heaps = field(default_factory=lambda: Heaps(_MOST_SPARSE_PARTS))

    def tray(self, rows: int, *, is_for_the_caller: bool = False) -> SpanTray:
        return SpanTray(mapped((rows, 2, len(SPAN)), np.dtype(np.int64)))

    def give(
        self, tray: SpanTray, picked: Picked, cut: BatchCut | None, begun: SparseParts | None
    ) -> SparseParts:
        spans = self._samples(tray.values, picked)
        (data, sizes), (indices, _) = (
            _joined(tray, spans[:, part].copy(), self.heaps) for part in range(2)
        )
        return [*(begun or ()), (data, indices, sizes // self.form.element.dtype.itemsize)]

    def join(self, parts: Sequence[SparseParts]) -> SparseParts:
        return [each for part in parts for each in part]

    def finish(self, raw: SparseParts) -> Batch:
        parts = map(np.concatenate, zip(*raw, strict=True)) if raw[1:] else raw[0]
        return {self.name: self.form.matrix(*parts)}

    def finish_tray(self, tray: SpanTray, starts: Integers | None) -> Batch:
        return self.finish(self.give(tray, slice(None), None, None))


def _joined(tray: SpanTray, spans: Integers, heaps: Heaps | None = None) -> tuple[Values, Integers]:
    joined = kernel.join_items(tuple(tray.heaps), spans, heaps.empty if heaps else None)
    return joined, spans[..., NBYTES].copy()


def kind_of(
    name: str,
    array: Array,
    sample_shape: Shape,
    recycler: Recycler | None = None,
    *,
    fills_batches: bool = False,
) -> ColumnKind[Any, Any]:
    """With `fills_batches`, rows go straight into the arrays of a recycler, if there is one."""
    form, shapes = array.form, (sample_shape, array.shape[1:])
    if isinstance(form, Sparse):
        return SparseKind(name, form, *shapes)
    if has_spans(form):
        return RaggedKind(name, form, *shapes)
    if recycler and fills_batches:
        return WideKind(name, form, *shapes, recycler, batches=Batches(recycler))
    return PlainKind(name, form, *shapes, recycler)
