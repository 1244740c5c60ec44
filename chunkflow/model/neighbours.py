"""Each row of an array with some of its neighbours, and which of those are really there."""

from dataclasses import dataclass

import numpy as np

from chunkflow.model.arrays import Array
from chunkflow.model.forms import Values
from chunkflow.model.sampled import SampledArray, Supplier
from chunkflow.plans.permutation import Integers, Keys
from chunkflow.plans.regions import Region, Shape
from chunkflow.plans.sequences import Neighbourhood

_NUMBERS_NBYTES = 48  # for each neighbour: its row, and what sorting those takes


@dataclass(eq=False, kw_only=True)
class NeighbourArray(SampledArray):
    """It has as many rows as `inner`, and a second axis of neighbours."""

    around: Neighbourhood

    def rows_for(self, numbers: Integers, draws: Keys | None) -> Integers:
        return np.unique(self.around.rows(numbers))

    def assemble(
        self, numbers: Integers, draws: Keys | None, supplier: Supplier, out: Values
    ) -> None:
        rows, places = np.unique(self.around.rows(numbers), return_inverse=True)
        # The default mode would gather into a temporary array first.
        supplier.take(self.inner, rows).take(places.reshape(out.shape[:2]), 0, out, "clip")

    def assembling_nbytes(self, count: int) -> int:
        return count * (self.sizes.row_nbytes + _NUMBERS_NBYTES * self.shape[1])

    @property
    def grain(self) -> Shape:
        """So many samples are as large as a chunk of `inner`."""
        return (max(1, self.inner.grain[0] // self.shape[1]), *self.shape[1:])

    @property
    def recipe(self) -> object:
        return self.around.offsets.tolist(), len(self.around.firsts)


@dataclass(eq=False, kw_only=True)
class NeighbourMask(Array):
    """False where a neighbour only repeats the edge."""

    around: Neighbourhood

    def read(self, region: Region, out: Values) -> int:
        numbers = np.arange(region[0].start, region[0].stop)
        is_there = self.around.rows(numbers) == numbers[:, None] + self.around.offsets
        out[...] = is_there[:, region[1]]
        return 0
