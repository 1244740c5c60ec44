"""From a column of pandas to NumPy's types, or to what the user should give in its place."""

import sys
from typing import Any

import numpy as np

from chunkflow.model.forms import Values

# By the kind of a type, or by what pandas infers of objects. Floats and times have NaN and NaT.
_FILLED = {
    "b": "astype('boolean').fillna(False)",
    "i": "astype('Int64').fillna(0)",
    "u": "astype('UInt64').fillna(0)",
    "boolean": "astype('boolean').fillna(False)",
    "integer": "astype('Int64').fillna(0)",
    "string": "astype('string').fillna('')",
    "empty": "astype('string').fillna('')",
    "bytes": "fillna(b'')",
}
_AS_TEXT = "column.astype('string').fillna('')"
_CONVERTED = {
    "period": f"pd.PeriodIndex(column).start_time or {_AS_TEXT}",
    "interval": f"pd.IntervalIndex(column).mid or {_AS_TEXT}",
    "decimal": f"column.astype('float64') or {_AS_TEXT}",
}
_NUMBERS = ("boolean", "integer", "floating", "mixed-integer-float", "complex")


class ColumnError(ValueError):
    """A column has no NumPy type. The message says why, as a clause."""

    def __init__(self, reason: str, substitute: str) -> None:
        super().__init__(reason)
        self.remedy = f"Give {substitute} in its place"


def is_column(value: object) -> bool:
    pd = sys.modules.get("pandas")
    return pd is not None and isinstance(
        value, pd.Series | pd.Index | pd.api.extensions.ExtensionArray
    )


def plain(given: Any) -> Values | list[Any]:
    """Return the values: those of a categorical, and zoned times in UTC."""
    pd = sys.modules["pandas"]
    column = pd.Series(given, dtype=given.dtype, copy=False)
    missing, dtype = np.asarray(column.isna()), column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        # By way of objects, as pandas would go by way of floats.
        _require_whole(dtype.categories.dtype.kind, missing, "column.astype(object)")
        return plain(dtype.categories.array.take(column.array.codes, allow_fill=missing.any()))
    _require_whole(dtype.kind, missing)
    if isinstance(dtype, pd.ArrowDtype):
        if hasattr(dtype.pyarrow_dtype, "index_type"):  # Arrow's categorical
            return plain(column.astype(pd.ArrowDtype(dtype.pyarrow_dtype.value_type)))
        values = _of_arrow(column)
    elif isinstance(dtype, pd.DatetimeTZDtype):
        values = np.asarray(column.dt.tz_convert(None))
    else:
        values = np.asarray(column)
    return _of_objects(values, missing) if values.dtype.hasobject and len(values) else values


def _require_whole(kind: str, missing: Values, column: str = "column") -> None:
    if kind in _FILLED and missing.any():
        raise ColumnError(_lack(missing), f"{column}.{_FILLED[kind]}")


def _lack(missing: Values) -> str:
    return f"it has missing values, first in row {missing.argmax():,}, as only floats and times may"


def _of_arrow(column: Any) -> Values:
    """Arrow makes floats of integers if one is missing, and that would round others."""
    pyarrow = sys.modules["pyarrow"]
    array = inner = column.array.__arrow_array__().combine_chunks()
    while isinstance(
        inner, pyarrow.ListArray | pyarrow.LargeListArray | pyarrow.FixedSizeListArray
    ):
        inner = inner.flatten()
        if inner.null_count and not pyarrow.types.is_floating(inner.type):
            raise ColumnError("one of its lists lacks a value", "lists that lack none")
    return np.asarray(array.to_numpy(zero_copy_only=False))


def _of_objects(values: Values, missing: Values) -> Values | list[Any]:
    pd = sys.modules["pandas"]
    kind = pd.api.types.infer_dtype(present := values[~missing])
    _require_whole(kind, missing)
    if kind in _NUMBERS:  # as a list, in which no number is rounded to suit another
        return list(np.where(missing, np.nan, values))
    if kind in ("datetime", "date") and (moments := _moments(present)) is not None:
        times = np.full(len(values), "NaT", moments.dtype)
        times[~missing] = moments
        return times
    if kind == "timedelta":
        return np.asarray(pd.to_timedelta(values))
    if kind in ("string", "bytes"):
        return values
    if not all(map(_is_row, present)):
        what = " and ".join(sorted({type(item).__name__ for item in present})[:3])
        raise ColumnError(f"NumPy has no type for its {what}", _CONVERTED.get(kind, _AS_TEXT))
    if missing.any():
        raise ColumnError(_lack(missing), "column.map(lambda row: row if np.ndim(row) else [])")
    return values


def _is_row(item: object) -> bool:
    return hasattr(item, "__len__") and not isinstance(item, str | bytes | dict | set)


def _moments(items: Values) -> Values | None:
    """Return None if only some have a zone, or a time of day."""
    zones = {item.tzinfo is not None if hasattr(item, "tzinfo") else None for item in items}
    if len(zones) > 1:
        return None
    if zones == {None}:
        return items.astype("M8[D]")
    return np.asarray(sys.modules["pandas"].to_datetime(items, utc=True).tz_convert(None))
