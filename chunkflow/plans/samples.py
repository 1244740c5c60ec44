"""What a batch has several of. A sample is known by its first row, and none is ever stored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chunkflow.plans.permutation import Integers
from chunkflow.plans.regions import Shape
from chunkflow.plans.rows import Rows
from chunkflow.plans.sequences import cover, enclose


@dataclass(frozen=True)
class Samples:
    """Each row is a sample. A kind of sample that takes several rows overrides both members."""

    @property
    def shape(self) -> Shape:
        """The axes that a sample has before those of a row. It takes as many rows as they hold."""
        return ()

    def rows_of(self, pieces: Sequence[Rows]) -> tuple[Sequence[Rows], Integers | None]:
        """Return the rows to read for some samples, and where among those each sample begins.

        None says that they are the samples. Each can then go straight to its place in a batch.
        """
        return pieces, None


@dataclass(frozen=True)
class Sequences(Samples):
    """Runs of rows, which may overlap. Those of a piece have their rows read once."""

    length: int
    with_gaps: bool = False
    """Whether to read the rows between a piece's sequences too, which spares their numbers."""

    @property
    def shape(self) -> Shape:
        return (self.length,)

    def rows_of(self, pieces: Sequence[Rows]) -> tuple[Sequence[Rows], Integers]:
        found, starts, offset = [], [], 0
        for piece in pieces:
            rows, own_starts = (enclose if self.with_gaps else cover)(piece, self.length)
            found.append(rows)
            starts.append(own_starts + offset)
            offset += len(rows)
        return found, np.concatenate(starts)
