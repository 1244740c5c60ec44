"""What the compiled kernel and its twin both take."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CHECKSUM_NBYTES = 4

Integers = NDArray[np.int64]
Memory = bytes | bytearray | memoryview | NDArray[Any]


class Target(NamedTuple):
    """Contiguous arrays of one shape, whose rows are numbered as one line of places."""

    pieces: tuple[NDArray[Any], ...]
    shift: int
    """It is added to each place."""
    limit: int
    """A row is left out unless its place is then from 0 up to this."""

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Target":
        return cls((values,), 0, len(values))


class Chunk(NamedTuple):
    """A block as it is stored: in `memory`, or else in a file, from which it is read into that."""

    memory: Memory | None
    """None reads it into a buffer of the kernel's own."""
    decoded_nbytes: int
    """What Blosc makes of it, or 0 if it is not compressed."""
    descriptor: int = -1
    offset: int = 0
    nbytes: int = 0
    is_checksummed: bool = False
    """Whether those bytes of the file end with their crc32c."""
    checksum: int = -1
    """What that has to be, if it is known."""

    @property
    def content_nbytes(self) -> int:
        return self.nbytes - CHECKSUM_NBYTES * self.is_checksummed


Block = NDArray[Any] | Chunk
