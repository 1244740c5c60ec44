"""From a window of rows to the batches that the caller gets, on whichever thread or machine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from chunkflow import kernel
from chunkflow.base.errors import ChunkflowError, UsageError, listing
from chunkflow.batches.casts import apply_casts, naming_the_cast
from chunkflow.batches.options import BatchOptions
from chunkflow.memory.recycling import Recycler
from chunkflow.model.forms import form_of
from chunkflow.model.items import has_spans
from chunkflow.plans.bucketing import Lengths
from chunkflow.plans.moves import Line
from chunkflow.plans.permutation import Integers
from chunkflow.plans.rows import describe_rows
from chunkflow.plans.samples import Sequences
from chunkflow.plans.windows import Arrangement, BatchCut, BatchCuts, Window
from chunkflow.reading.kinds import PlainKind, kind_of
from chunkflow.reading.lengths import read_lengths
from chunkflow.reading.padding import PaddedKind
from chunkflow.reading.table import Batch, Table
from chunkflow.reading.trays import Tray


@dataclass(slots=True)
class RawBatch:
    """A batch being filled, and where its rows come from."""

    columns: dict[str, Any] = field(default_factory=dict)
    """Each as its kind has it."""
    origins: list[tuple[Window, BatchCut]] = field(default_factory=list)

    def describe_rows(self) -> str:
        parts = [window.rows()[cut.start : cut.stop] for window, cut in self.origins]
        return describe_rows(np.concatenate(parts))


class Loaded(NamedTuple):
    """Where a window's samples are, once its rows have been read."""

    trays: Mapping[str, Tray]
    starts: Integers | None
    """As in an `Arrangement`."""
    numbers: Integers | None
    """Those of the samples in their order, if the batches have them."""


class Batcher:
    """Brings windows into trays, and makes batches of them.

    With `fills_batches`, the trays of a column that has a recycler are that one's arrays.
    """

    def __init__(
        self,
        table: Table,
        options: BatchOptions,
        recyclers: Mapping[str, Recycler] | None = None,
        *,
        fills_batches: bool = False,
    ) -> None:
        self.table, self.options, self._samples = table, options, table.samples
        if isinstance(self._samples, Sequences):
            self._samples = replace(self._samples, with_gaps=options.reads_gaps)
        self._recyclers = recyclers or {}
        shape, recycler = self._samples.shape, self._recyclers.get
        self._kinds = {
            name: kind_of(name, array, shape, recycler(name), fills_batches=fills_batches)
            for name, array in table.arrays.items()
        }
        for name, padding in options.paddings.items():
            array = table.arrays[name]
            assert has_spans(array.form)
            self._kinds[name] = PaddedKind(
                name, array.form, shape, array.shape[1:], padding=padding
            )
        # No column has an empty name.
        self._numbers = PlainKind(options.row_index or "", form_of(np.dtype(np.int64)), (), ())
        self._all_kinds = self._kinds | (
            {self._numbers.name: self._numbers} if options.needs_numbers else {}
        )

    def trays(self, rows: int) -> dict[str, Tray]:
        return {name: kind.tray(rows) for name, kind in self._kinds.items()}

    def as_read(self, window: Window) -> Window:
        return window.as_read(self._samples)

    def open(
        self,
        trays: Mapping[str, Tray],
        window: Window,
        line: Line,
        arrangement: Arrangement,
        cuts: BatchCuts | None = None,
    ) -> Loaded:
        """Make trays ready for the line of a window `as_read`."""
        places = arrangement.places
        if line.places is not None:
            places = line.places if places is None else places[line.places]
        for tray in trays.values():
            tray.open(places, cuts)
        numbers = window.rows(arrangement) if self.options.needs_numbers else None
        return Loaded(trays, arrangement.starts, numbers)

    def give(self, loaded: Loaded, cut: BatchCut, raw: RawBatch) -> None:
        (trays, starts, numbers), columns = loaded, raw.columns
        run = slice(cut.start, cut.stop)
        picked = run if starts is None else starts[run]
        for name, kind in self._kinds.items():
            columns[name] = kind.give(trays[name], picked, cut, columns.get(name))
        if self.options.needs_numbers and numbers is not None:
            name = self._numbers.name
            columns[name] = self._numbers.give(Tray(numbers), run, cut, columns.get(name))

    def join(self, parts: list[RawBatch]) -> RawBatch:
        if len(parts) == 1:
            return parts[0]
        kinds = self._all_kinds.items()
        columns = {name: kind.join([part.columns[name] for part in parts]) for name, kind in kinds}
        return RawBatch(columns, [origin for part in parts for origin in part.origins])

    def complete(self, raw: RawBatch) -> Any:
        batch, options = Batch(), self.options
        for name, kind in self._all_kinds.items():
            if name in options.paddings:
                with naming_the_cast(name, raw.describe_rows):
                    batch |= kind.finish(raw.columns.pop(name))
            else:
                batch |= kind.finish(raw.columns.pop(name))
        batch = apply_casts(batch, options.casts, raw.describe_rows)
        for name in options.dense:
            batch[name] = _filled_in(batch[name], self._recyclers.get(name))
        rows = batch.pop(self._numbers.name, np.empty(0, np.int64))
        if options.row_index:
            patching = self.table.patching
            batch[options.row_index] = (
                patching.corners(rows, options.jitter_key) if patching else rows
            )
        if options.augment:
            batch = self._call(
                "augment function", options.augment, raw, batch, options.generator_for(rows)
            )
            if batch is None:
                raise UsageError("The augment function returned None. Have it return the batch.")
        return (
            self._call("transform", options.transform, raw, batch) if options.transform else batch
        )

    def _call(self, role: str, function: Callable[..., Any], raw: RawBatch, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise ChunkflowError(
                f"The {role} raised {error!r} on {raw.describe_rows()} of columns "
                f"{listing(map(repr, self.table.columns))}."
            ) from error


def _filled_in(matrix: Any, recycler: Recycler | None) -> Any:
    out = recycler.empty(matrix.shape[0]) if recycler else np.empty(matrix.shape, matrix.dtype)
    if kernel.fill_in(matrix, out):
        return out
    if matrix.dtype == np.float16:  # which SciPy does not compute with
        matrix.data = matrix.data.astype(np.float32)
        return matrix.toarray().astype(np.float16)
    return matrix.toarray(out=out)


def lengths_for(table: Table, options: BatchOptions) -> Lengths | None:
    return (
        partial(read_lengths, table, options.bucket, options.priority) if options.bucket else None
    )
