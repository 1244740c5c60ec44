"""Reading whole arrays for one record, and keeping them for the cache if it has room."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from chunkflow.base.errors import BudgetError
from chunkflow.base.sizes import KiB, MiB, format_size
from chunkflow.base.workers import Workers, core_count
from chunkflow.memory.cache import CachePriority
from chunkflow.memory.ledger import Ledger
from chunkflow.model.arrays import Array
from chunkflow.model.fields import fitting_block
from chunkflow.model.forms import Values
from chunkflow.plans.regions import Region, cells, shape_of, whole
from chunkflow.plans.working_set import ReadCosts, fit_reads

_THREAD_NBYTES = 8 * MiB
_ENTRY_NBYTES = KiB // 2


class RecordReads:
    """`priority` is that of the record in the cache; with None, nothing is kept."""

    def __init__(
        self,
        ledger: Ledger,
        counts: Counter[str],
        priority: CachePriority | None = None,
        kept: dict[Any, Any] | None = None,
    ) -> None:
        self._ledger, self._counts, self._priority = ledger, counts, priority
        self.kept: dict[Any, Any] = {} if kept is None else kept
        self.nbytes = 0

    def keep(self, key: object, value: object, nbytes: int) -> bool:
        nbytes += _ENTRY_NBYTES
        if self._priority is None or not self._ledger.would_admit(
            self.nbytes + nbytes, self._priority
        ):
            return False
        self.kept[key] = value
        self.nbytes += nbytes
        return True

    def values(self, array: Array) -> Values:
        """Return all values, as the caller's own."""
        return array.form.present(self._read(array, whole(array.shape), array.scratch_nbytes))

    def row(self, array: Array, number: int) -> bytes:
        # A chunk of one row is the record in hand, which is outside the budget.
        scratch_nbytes = 0 if array.grain == (1,) else array.scratch_nbytes
        return bytes(self._read(array, (slice(number, number + 1),), scratch_nbytes)[0])

    def _read(self, array: Array, region: Region, scratch_nbytes: int) -> Values:
        key = array, *(axis.start for axis in region), *shape_of(region)
        if (values := self.kept.get(key)) is not None:
            return np.array(values)
        self._ledger.require(array.index_nbytes + scratch_nbytes, f"reading {array.path!r}")
        try:
            values = np.empty(shape_of(region), array.dtype)
        except (MemoryError, ValueError):
            raise BudgetError(
                f"{array.path!r} takes {format_size(array.nbytes)}, too much to load at once. Read "
                "it in parts, with open_dataset."
            ) from None
        if values.nbytes <= _THREAD_NBYTES or array.is_stream:
            self._counts["bytes_read"] += array.read(region, values) if values.size else 0
        else:
            self._counts["bytes_read"] += self._read_on_threads(array, values)
        self._counts["decodes"] += 1
        is_kept = self._priority is not None and self.keep(
            key, values, array.form.true_nbytes(values)
        )
        return values.copy() if is_kept else values

    def _read_on_threads(self, array: Array, out: Values) -> int:
        costs = ReadCosts(array.index_nbytes, array.scratch_nbytes, is_remote=array.is_remote)
        regions = cells(array.shape, fitting_block([array], [array.grain], _THREAD_NBYTES))
        with (
            self._ledger.reserve(partial(fit_reads, costs, cores=core_count())) as reads,
            Workers(reads.threads) as workers,
        ):
            return sum(workers.map(lambda _, part: array.read(part, out[part]), None, regions))
