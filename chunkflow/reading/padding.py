"""Ragged columns as dense arrays with masks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from chunkflow import kernel
from chunkflow.base.casting import cast
from chunkflow.model.forms import Values
from chunkflow.model.items import HEAP, NBYTES, SPAN, START, elements_of, lengths_of
from chunkflow.model.raw import as_bytes
from chunkflow.plans.permutation import Integers
from chunkflow.reading.kinds import Joined, RaggedKind
from chunkflow.reading.table import Batch

MASK_SUFFIX = "_mask"


class Padding(NamedTuple):
    """What a column is padded with, and the type that it then has."""

    value: Any
    dtype: np.dtype[Any]


@dataclass(eq=False, kw_only=True)
class PaddedKind(RaggedKind):
    """Each row is as long as the longest of its batch. No row is ever a Python object."""

    padding: Padding

    def finish(self, raw: Joined) -> Batch:
        """Raise a ValueError for a value that does not fit the type."""
        joined, sizes = map(np.concatenate, zip(*raw, strict=True)) if raw[1:] else raw[0]
        elements, lengths = elements_of(joined, self.form), lengths_of(sizes, self.form)
        if elements.dtype != self.padding.dtype:
            elements = cast(elements, self.padding.dtype)
        longest = int(lengths.max(initial=0))
        padded = self._padded(elements, lengths.reshape(-1), longest)
        return {
            self.name: padded.reshape(*lengths.shape, longest, *self.form.shape),
            self.name + MASK_SUFFIX: _mask(lengths, longest),
        }

    def _padded(self, elements: Values, lengths: Integers, longest: int) -> Values:
        """Have the kernel join each row with the part of a row of padding that it lacks."""
        filler = np.full((longest, *self.form.shape), self.padding.value, elements.dtype)
        sizes = lengths * filler[:1].nbytes
        spans = np.zeros((len(sizes), 2, len(SPAN)), np.int64)
        spans[:, 0, START], spans[:, 0, NBYTES] = np.cumsum(sizes) - sizes, sizes
        spans[:, 1, HEAP], spans[:, 1, NBYTES] = 1, filler.nbytes - sizes
        return kernel.join_items((as_bytes(elements), as_bytes(filler)), spans).view(filler.dtype)


def _mask(lengths: Integers, longest: int) -> Values:
    small = np.min_scalar_type(longest)  # NumPy compares many of those at once
    return np.asarray(np.arange(longest, dtype=small) < lengths.astype(small)[..., None])
