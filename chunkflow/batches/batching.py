"""From a window of rows to the batches that the caller gets, on whichever thread or machine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from chunkflow.base.errors import ChunkflowError, listing
from chunkflow.batches.casts import Casts, apply_casts
from chunkflow.memory.cache import CachePriority
from chunkflow.memory.recycling import Recycler
from chunkflow.model.forms import form_of
from chunkflow.plans.moves import Line
from chunkflow.plans.permutation import Integers
from chunkflow.plans.rows import describe_rows
from chunkflow.plans.samples import Sequences
from chunkflow.plans.windows import Arrangement, BatchCut, BatchCuts, Window
from chunkflow.reading.kinds import PlainKind, kind_of
from chunkflow.reading.table import Batch, Table
from chunkflow.reading.trays import Tray


@dataclass(frozen=True)
class BatchOptions:
    """What the user has asked to be done to each batch, and whether its blocks are cached."""

    casts: Casts
    transform: Callable[[Batch], Any] | None
    row_index: str | None
    cache: bool
    reads_gaps: bool = False
    """Whether a window has the rows between its sequences too, which spares their numbers."""

    @property
    def priority(self) -> CachePriority | None:
        return CachePriority.EACH_PASS if self.cache else None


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
        shape, recycler = self._samples.shape, (recyclers or {}).get
        self._kinds = {
            name: kind_of(name, array, shape, recycler(name), fills_batches=fills_batches)
            for name, array in table.arrays.items()
        }
        self._numbers = PlainKind(options.row_index or "", form_of(np.dtype(np.int64)), (), ())
        self._all_kinds = self._kinds | (
            {self._numbers.name: self._numbers} if options.row_index else {}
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
        numbers = window.rows(arrangement) if self.options.row_index else None
        return Loaded(trays, arrangement.starts, numbers)

    def give(self, loaded: Loaded, cut: BatchCut, raw: RawBatch) -> None:
        (trays, starts, numbers), columns = loaded, raw.columns
        run = slice(cut.start, cut.stop)
        picked = run if starts is None else starts[run]
        for name, kind in self._kinds.items():
            columns[name] = kind.give(trays[name], picked, cut, columns.get(name))
        if (name := self._numbers.name) and numbers is not None:
            columns[name] = self._numbers.give(Tray(numbers), run, cut, columns.get(name))

    def join(self, parts: list[RawBatch]) -> RawBatch:
        if len(parts) == 1:
            return parts[0]
        kinds = self._all_kinds.items()
        columns = {name: kind.join([part.columns[name] for part in parts]) for name, kind in kinds}
        return RawBatch(columns, [origin for part in parts for origin in part.origins])

    def complete(self, raw: RawBatch) -> Any:
        batch: Batch = {}
        for name, kind in self._all_kinds.items():
            batch |= kind.finish(raw.columns.pop(name))
        batch = apply_casts(batch, self.options.casts, raw.describe_rows)
        try:
            return self.options.transform(batch) if self.options.transform else batch
        except Exception as error:
            raise ChunkflowError(
                f"The transform raised {error!r} on {raw.describe_rows()} of columns "
                f"{listing(map(repr, self.table.columns))}."
            ) from error
