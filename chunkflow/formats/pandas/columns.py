"""The named columns of a stored DataFrame, as lazy arrays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from chunkflow.base.errors import SourceError
from chunkflow.formats.pandas.blocks import ColumnBlock, PandasType
from chunkflow.formats.pandas.formats import refusing_damage, stored_at
from chunkflow.formats.pandas.pickles import RefusedError
from chunkflow.model.arrays import Array, DerivedArray
from chunkflow.model.forms import Form, Values
from chunkflow.model.in_memory import MemoryArray
from chunkflow.model.tree import Source
from chunkflow.plans.regions import Region, Shape, whole


def frame_columns(source: Source, path: str) -> dict[str, Array]:
    try:
        with refusing_damage():
            stored = stored_at(
                source, path, lambda array: array.form.present(array.values(whole(array.shape)))
            )
            levels = list(map(_name, stored.levels()))
            labels, blocks = stored.labels(), stored.blocks()
            pairs = [
                (_name(n), _column(_name(n), b, place))
                for b in blocks
                for place, n in enumerate(b.labels)
            ]
    except RefusedError as error:
        raise SourceError(
            f"/{path} in {source.location} has no columns, as {error}. Store it again without that."
        ) from None
    if len(columns := dict(pairs)) < len(pairs):
        raise SourceError(f"Columns of /{path} in {source.location} share a name. Rename them.")
    return {name: columns[name] for name in map(_name, labels) if name not in levels}


def _name(label: object) -> str:
    if isinstance(label, tuple):
        return "/".join(map(str, label))
    return "values" if label is None else str(label)


def _column(name: str, block: ColumnBlock, place: int) -> Array:
    values, meaning = block.values, block.meaning
    if not isinstance(values, Array):
        own = values[:, place] if values.ndim == 2 else values
        if own.dtype.hasobject:
            return MemoryArray.of(name, np.arange(len(own)), _Listed(np.dtype(np.int64), own))
        values, place = MemoryArray.of(name, own), 0
    is_plain = meaning.is_plain and meaning.kind != "bool" and values.dtype.kind != "S"
    form = values.form if is_plain else _Decoded(values.dtype, meaning)
    return _Column(
        path=name,
        shape=values.shape[:1],
        form=form,
        chunks=values.chunks and values.chunks[:1],
        inner=values,
        place=place,
    )


@dataclass(frozen=True, eq=False)
class _Listed(Form):
    """The numbers of Python objects, which were pickled."""

    items: Values

    @property
    def shown_dtype(self) -> np.dtype[Any]:
        return np.dtype(object)

    def present(self, values: Values) -> Values:
        return np.asarray(self.items[values])

    def is_like(self, other: Form) -> bool:
        return self is other


@dataclass(frozen=True, eq=False)
class _Decoded(Form):
    """Stored values that are shown as what they mean to pandas, such as dates or categories."""

    meaning: PandasType

    @cached_property
    def shown_dtype(self) -> np.dtype[Any]:
        return self.present(np.empty(0, self.dtype)).dtype

    def is_like(self, other: Form) -> bool:
        return self is other or (
            isinstance(other, _Decoded) and self.meaning.facts() == other.meaning.facts()
        )

    def present(self, values: Values) -> Values:
        decoded = self.meaning.decode(values.reshape(-1))
        if isinstance(decoded.dtype, pd.DatetimeTZDtype):
            decoded = decoded.tz_convert(None)
        # With a missing value, categories of integers would change their type from batch to batch.
        dtype = object if isinstance(decoded, pd.Categorical) else None
        return np.array(decoded.astype(dtype) if dtype else decoded).reshape(values.shape)


@dataclass(eq=False, kw_only=True)
class _Column(DerivedArray):
    """One column of a block, in which pandas keeps all those of one type."""

    place: int

    def read(self, region: Region, out: Values) -> int:
        if len(self.inner.shape) == 1:
            return self.inner.read(region, out)
        return self.inner.read((*region, slice(self.place, self.place + 1)), out[:, None])

    @property
    def grain(self) -> Shape:
        return self.inner.grain[:1]

    @property
    def index_nbytes(self) -> int:
        """The columns of a block share its index."""
        return 0 if self.place else self.inner.index_nbytes
