"""Values as pandas stores them, and what makes arrays of pandas of them."""

import datetime
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from chunkflow.base.errors import warn
from chunkflow.formats.pandas.pickles import Refused, RefusedError, unpickle
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Values, objects
from chunkflow.model.tree import Node

Read = Callable[[Array], Values]
"""Returns all the values of an array."""


def setting(node: Node, name: str, default: Any = None, *, in_part: bool = False) -> Any:
    """Return an attribute as PyTables would, which pickles all but numbers and UTF-8 text."""
    if (attribute := node.attributes.get(name)) is None:
        return default
    if attribute.is_null or not isinstance(value := attribute.value, bytes):
        return "" if attribute.is_null else value
    content = bytes((attribute.fields() or {})[()].values.item())
    if "type" not in attribute.note and content.endswith(b"."):
        return unpickle(content, in_part=in_part)
    return content.decode(errors="surrogateescape")


def label(node: Node, name: str) -> Any:
    try:
        return setting(node, name)
    except RefusedError as error:
        warn(f"The name of a pandas object stays bytes, as {error}.")
        return bytes(node.attributes[name].value)


def is_refused(value: object) -> bool:
    return isinstance(value, Refused) or (isinstance(value, type) and issubclass(value, Refused))


@dataclass(frozen=True)
class PandasType:
    """What stored values stand for. With no `kind`, themselves."""

    kind: str = ""
    zone: Any = None
    categories: Any = None
    encoding: str = "utf-8"
    errors: str = "strict"
    missing_text: str | None = None
    period: Any = None

    @property
    def is_plain(self) -> bool:
        return self.categories is None and not self.kind.startswith(("date", "time", "period"))

    def _require_known(self) -> None:
        if is_refused(self.zone) or is_refused(self.period):
            raise RefusedError("its time zone or period is pickled in a way that is not known")

    def facts(self) -> dict[str, object]:
        """Return what must agree for the same stored value to stand for the same."""
        self._require_known()
        kind = re.sub(r"^(bytes|string)\d+$", r"\1", self.kind)  # the width may differ
        names = None if self.categories is None else self.categories.categories
        return {
            "type": kind,
            "time zone": self.zone and str(self.zone),
            "period": self.period,
            "categories": None if names is None else list(names),
            "order of the categories": None if names is None else self.categories.ordered,
            "encoding": (self.encoding.lower(), self.errors),
            "nan_rep": self.missing_text,
        }

    def decode(self, values: Values) -> Any:
        """Return an array of NumPy or pandas for values along one axis."""
        self._require_known()
        if self.categories is not None:
            return pd.Categorical.from_codes(values, dtype=self.categories)
        if self.period is not None or self.kind.startswith("period"):
            dtype = pd.PeriodDtype(self.kind if self.period is None else self.period)
            return pd.arrays.PeriodArray(values.astype(np.int64), dtype=dtype)
        if self.kind.startswith(("datetime64", "timedelta64")):
            unit = self.kind.partition("[")[2].partition(",")[0].rstrip("]") or "ns"
            times = pd.Index(values.astype(np.int64).view(f"{self.kind.partition('[')[0]}[{unit}]"))
            return (
                times if self.zone is None else times.tz_localize("UTC").tz_convert(self.zone)
            ).array
        if self.kind == "date":
            values = values.view("<i4") if values.dtype.kind == "V" else values  # HDF5's time type
            return objects(map(datetime.date.fromordinal, values.tolist()), values.shape)
        if values.dtype.kind == "S":
            texts = (item.decode(self.encoding, self.errors) for item in values.tolist())
            values = objects((np.nan if t == self.missing_text else t for t in texts), values.shape)
        if self.kind in ("str", "string"):
            return pd.Series(values, dtype=self.kind).array
        return values.astype(bool) if self.kind == "bool" else values


@dataclass(frozen=True)
class ColumnBlock:
    """Columns of one type. `values` has a row for each row, and is in memory if it was pickled."""

    labels: Any
    values: Array | Values
    meaning: PandasType


def with_frequency(index: Any, frequency: Any) -> Any:
    if is_refused(frequency):
        warn("The freq of an index is left out, as its pickle is not known.")
    elif frequency is not None and isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        with suppress(ValueError):  # rows that were appended need not follow it
            return type(index)(index, freq=frequency)
    return index
