"""What the user has asked to be done to each batch, checked against the columns."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from chunkflow.base.casting import cast
from chunkflow.base.errors import UsageError, listing
from chunkflow.batches.casts import Casts, Dtypes, resolve_casts
from chunkflow.memory.cache import CachePriority
from chunkflow.model.forms import Sparse
from chunkflow.model.items import has_spans
from chunkflow.plans.permutation import Integers, derive_key
from chunkflow.reading.padding import MASK_SUFFIX, Padding
from chunkflow.reading.table import Batch, Table

Augment = Callable[[Batch, np.random.Generator], Batch]


@dataclass(frozen=True)
class BatchOptions:
    """The steps come in the order of the fields."""

    casts: Casts = field(default_factory=dict)
    paddings: Mapping[str, Padding] = field(default_factory=dict)
    dense: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    """The sparse columns that become NumPy arrays, with their types."""
    row_index: str | None = None
    augment: Augment | None = None
    transform: Callable[[Batch], Any] | None = None
    bucket: str | None = None
    cache: bool = True
    seed: int = 0
    epoch: int = 0
    """With the seed and a batch's rows, it decides the generator that `augment` gets."""
    reads_gaps: bool = False
    """Whether a window has the rows between its sequences too, which spares their numbers."""

    @classmethod
    def checked(cls, table: Table, dtypes: Dtypes, pad: Any, dense: bool, **given: Any) -> Self:
        for name, what in {"transform": "a batch", "augment": "a batch and a generator"}.items():
            if given[name] is not None and not callable(given[name]):
                raise UsageError(f"{name} must be a function of {what}, not {given[name]!r}.")
        values = _pad_values(table, pad)
        casts = resolve_casts(dtypes, table, padded=values)
        paddings = {name: _padding(table, name, values[name], casts) for name in values}
        taken, index = [*table.columns, *(n + MASK_SUFFIX for n in paddings)], given["row_index"]
        if index is not None and (not isinstance(index, str) or not index or index in taken):
            raise UsageError(f"row_index must be a name that no column has, not {index!r}.")
        if given["bucket"] is not None:
            _require_lengths(table, given["bucket"])
        sparse = {n: a.form for n, a in table.arrays.items() if isinstance(a.form, Sparse)}
        filled = {n: casts.get(n, form.shown_dtype) for n, form in sparse.items() if dense}
        casts = {name: dtype for name, dtype in casts.items() if name not in paddings}
        return cls(casts, paddings, filled, **given)

    @property
    def priority(self) -> CachePriority | None:
        return CachePriority.EACH_PASS if self.cache else None

    @property
    def calls_the_user(self) -> bool:
        return self.transform is not None or self.augment is not None

    @property
    def needs_numbers(self) -> bool:
        return self.row_index is not None or self.augment is not None

    @property
    def jitter_key(self) -> int:
        return derive_key("jitter", self.seed, self.epoch)

    def generator_for(self, rows: Integers) -> np.random.Generator:
        digest = hashlib.blake2b(f"{self.seed}/{self.epoch}/".encode(), digest_size=16)
        digest.update(rows.astype("<i8").data)
        return np.random.Generator(np.random.PCG64(int.from_bytes(digest.digest(), "little")))


def _pad_values(table: Table, pad: Any) -> dict[str, Any]:
    if pad is None:
        return {}
    forms = {name: array.form for name, array in table.arrays.items()}
    ragged = [n for n, form in forms.items() if has_spans(form) and not isinstance(form, Sparse)]
    if not isinstance(pad, Mapping):
        if not ragged:
            raise UsageError("pad has no effect, as no column has ragged rows. Leave it out.")
        return dict.fromkeys(ragged, pad)
    for name in pad:
        if name not in ragged:
            raise UsageError(
                f"pad names {name!r}, which is {table.column(name).array.form.name}. Only ragged "
                f"arrays can be padded: {listing(map(repr, ragged)) or 'there are none'}."
            )
    return dict(pad)


def _padding(table: Table, name: str, value: Any, casts: Casts) -> Padding:
    form = table.columns[name].array.form
    assert has_spans(form)
    if name + MASK_SUFFIX in table.columns:
        raise UsageError(
            f"The mask of {name!r} would replace the column {name + MASK_SUFFIX!r}. Leave that out "
            "with open_dataset(columns=...)."
        )
    dtype, given = casts.get(name, form.element.shown_dtype), np.asarray(value)
    if given.shape or given.dtype.kind not in "biuf" + "c" * (dtype.kind == "c"):
        raise UsageError(f"pad gives {value!r} for {name!r}. Give a number, such as 0.")
    if dtype.kind not in "biufc":
        raise UsageError(
            f"{name!r} is {form.name}, and no numbers. Leave it out of a dict for pad."
        )
    try:
        return Padding(cast(given.reshape(1), dtype)[0], dtype)
    except ValueError as error:
        raise UsageError(
            f"Cannot pad {name!r}: {error}. Give another value, or a wider type with dtypes=."
        ) from None


def _require_lengths(table: Table, name: str) -> None:
    if not (array := table.column(name).array).dtype.hasobject:
        raise UsageError(
            f"bucket names {name!r}, whose rows of {array.form.name} all have one length. Name a "
            "column of ragged arrays or strings."
        )
    if table.span:
        raise UsageError(
            "bucket cannot sort sequences, whose rows each have a length. Leave it out."
        )
