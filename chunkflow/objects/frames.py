"""The specs of pandas' objects."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd

from chunkflow.objects.grammar import MemberEncoder, check
from chunkflow.objects.scalars import Spec, UnsupportedError, read_zone, spell_zone
from chunkflow.objects.state import added_attributes

Decode = Callable[[Spec], Any]

_MASKED = {
    "i": pd.arrays.IntegerArray,
    "u": pd.arrays.IntegerArray,
    "f": pd.arrays.FloatingArray,
    "b": pd.arrays.BooleanArray,
}
_FEW_LABELS = 1024


def encode(value: Any, encoder: MemberEncoder) -> Spec:
    if isinstance(value, pd.DataFrame | pd.Series):
        # A subclass lists its own attributes in `_metadata`.
        own = [n for n in value._metadata if n != "_name" and vars(value).get(n) is not None]
        encoder.leave_out(value, [*own, *added_attributes(value)])
        part, index = encoder.member, partial(_index, encoder)
        shared = [part("index", value.index, index), part("attrs", value.attrs or None)]
        if isinstance(value, pd.Series):
            return [
                "pd.Series",
                *shared,
                part("name", value.name),
                part("values", value, partial(_column, encoder)),
            ]
        return [
            "pd.DataFrame",
            *shared,
            part("columns", value.columns, index),
            *_columns(encoder, value),
        ]
    if isinstance(value, pd.Index):
        return _index(encoder, value)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return ["pd.array", _values(encoder, value)]
    if value is pd.NA or value is pd.NaT:
        return ["pd.NA" if value is pd.NA else "pd.NaT"]
    if isinstance(value, pd.Timestamp | pd.Timedelta | pd.Period | pd.Interval):
        return ["pd.item", _values(encoder, pd.array([value]))]
    raise UnsupportedError(f"a {type(value).__name__} is not among the types that can be saved")


def _columns(encoder: MemberEncoder, frame: Any) -> list[Spec]:
    """Columns of one plain type are one array, which is far faster."""
    # `dtypes` makes a Series, which takes a third of the time for a small frame.
    quick = getattr(getattr(frame, "_mgr", None), "get_dtypes", None)
    dtypes = set(quick() if quick else frame.dtypes)
    if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype) and not dtype.hasobject:
        return [encoder.member("values", frame.to_numpy()), None]
    column = partial(_column, encoder)
    return [None, [encoder.member(label, values, column) for label, values in frame.items()]]


def _column(encoder: MemberEncoder, values: Any) -> Spec:
    if isinstance(values.dtype, np.dtype):
        return encoder.array(values.to_numpy())
    return _values(encoder, values.array)


def _values(encoder: MemberEncoder, values: Any) -> Spec:
    dtype, part = values.dtype, encoder.member
    if isinstance(dtype, pd.StringDtype):
        texts = encoder.items(values.to_numpy(object, na_value=None).tolist())
        return ["pd.strings", texts, dtype.storage, dtype.na_value is pd.NA]
    if isinstance(dtype, pd.CategoricalDtype):
        categories = part("categories", dtype.categories)
        return ["pd.Categorical", part("codes", values.codes), categories, bool(dtype.ordered)]
    if isinstance(dtype, pd.DatetimeTZDtype):
        return ["pd.zoned", encoder.array(values.tz_convert(None).to_numpy()), spell_zone(dtype.tz)]
    if isinstance(dtype, pd.PeriodDtype):
        return ["pd.periods", encoder.array(values.asi8), dtype.name]
    if isinstance(dtype, pd.IntervalDtype):
        return [
            "pd.intervals",
            part("left", values.left),
            part("right", values.right),
            dtype.closed,
        ]
    if type(values) in _MASKED.values():
        numbers = values.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return ["pd.masked", part("values", numbers), part("missing", values.isna())]
    if isinstance(dtype, np.dtype) or isinstance(values, pd.arrays.NumpyExtensionArray):
        return encoder.array(values.to_numpy())
    raise UnsupportedError(f"the type {dtype} is not among those that can be saved")


def _index(encoder: MemberEncoder, index: Any) -> Spec:
    if isinstance(index, pd.MultiIndex):
        parts = (list(index.levels), list(map(np.asarray, index.codes)), list(index.names))
        return ["pd.MultiIndex", *map(encoder.member, ("levels", "codes", "names"), parts)]
    name = encoder.member("name", index.name)
    if isinstance(index, pd.RangeIndex):
        return ["pd.RangeIndex", name, index.start, index.stop, index.step]
    frequency = index.freq if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) else None
    return ["pd.Index", name, _column(encoder, index), frequency and _frequency(frequency)]


def _frequency(offset: Any) -> str:
    with suppress(ValueError):
        if pd.tseries.frequencies.to_offset(offset.freqstr) == offset:
            return str(offset.freqstr)
    raise UnsupportedError(f"its freq, {offset!r}, has no name; set that to None")


def decode(decoded: Decode, tag: str, *parts: Any) -> Any:
    return _DECODERS[tag](decoded, *parts)


def _series(decoded: Decode, index: Spec, attrs: Spec, name: Spec, values: Spec) -> Any:
    array = decoded(values)
    series = pd.Series(
        array, _fitting(decoded(index), array), array.dtype, decoded(name), copy=False
    )
    series.attrs = decoded(attrs) or {}
    return series


def _fitting(index: Any, values: Any) -> Any:
    """pandas would repeat or pad values that are too few."""
    if len(index) != len(values):
        raise ValueError(f"an index of {len(index):,} has {len(values):,} values")
    return index


def _frame(
    decoded: Decode, index: Spec, attrs: Spec, labels: Spec, block: Spec, columns: Spec
) -> Any:
    rows = decoded(index)
    if columns is None:
        values = decoded(block)
        frame = pd.DataFrame(values, _fitting(rows, values), decoded(labels), copy=False)
    elif block is not None:
        raise ValueError("a frame has its values twice")
    else:
        series = (
            pd.Series(array, pd.RangeIndex(len(_fitting(rows, array))), array.dtype, copy=False)
            for array in map(decoded, columns)
        )
        frame = pd.DataFrame(dict(enumerate(series)), pd.RangeIndex(len(rows)), copy=False)
        frame.index, frame.columns = rows, decoded(labels)
    frame.attrs = decoded(attrs) or {}
    return frame


def _plain_index(decoded: Decode, name: Spec, values: Spec, frequency: str | None) -> Any:
    check(values)
    if (
        values[0] == "pd.strings"
        and len(values[1]) <= _FEW_LABELS
        and set(map(type, values[1])) <= {str, type(None)}
        and frequency is None
    ):
        return _labels(tuple(values[1]), *values[2:]).copy(name=decoded(name))
    array = decoded(values)
    index = pd.Index(array, array.dtype, copy=False, name=decoded(name), tupleize_cols=False)
    return type(index)(index, freq=frequency) if frequency is not None else index


@lru_cache(64)
def _labels(texts: tuple[str | None, ...], storage: str, has_na: bool) -> Any:
    """Many small frames have the same columns, and making those is most of their cost."""
    return pd.Index(_strings(lambda text: text, list(texts), storage, has_na))


def _strings(decoded: Decode, texts: list[Spec], storage: str, has_na: bool) -> Any:
    storage = "python" if storage.startswith("pyarrow") and not find_spec("pyarrow") else storage
    dtype = pd.StringDtype(storage) if has_na else pd.StringDtype(storage, np.nan)
    texts = list(map(decoded, texts))
    if not all(isinstance(text, str | None) for text in texts):
        raise ValueError("a column of text has other items")
    return pd.array(texts, dtype)


def _item(decoded: Decode, values: Spec) -> Any:
    (item,) = pd.array(decoded(values))
    return item


def _of_kind(kinds: str, values: Any) -> Any:
    """pandas would convert another."""
    if values.dtype.kind not in kinds or values.ndim != 1:
        raise ValueError(f"values of {values.dtype} and shape {values.shape} are out of place")
    return values


def _masked(decoded: Decode, numbers: Spec, missing: Spec) -> Any:
    return _MASKED[(values := decoded(numbers)).dtype.kind](values, decoded(missing))


_DECODERS: dict[str, Callable[..., Any]] = {
    "pd.Series": _series,
    "pd.DataFrame": _frame,
    "pd.Index": _plain_index,
    "pd.RangeIndex": lambda d, name, *bounds: pd.RangeIndex(*bounds, name=d(name)),
    "pd.MultiIndex": lambda d, levels, codes, names: pd.MultiIndex(
        d(levels), d(codes), names=d(names)
    ),
    "pd.array": lambda d, values: pd.array(array := d(values), array.dtype),
    "pd.item": _item,
    "pd.NA": lambda _: pd.NA,
    "pd.NaT": lambda _: pd.NaT,
    "pd.strings": _strings,
    "pd.Categorical": lambda d, codes, names, ordered: pd.Categorical.from_codes(
        d(codes), d(names), ordered
    ),
    "pd.zoned": lambda d, utc, zone: (
        pd.array(_of_kind("M", d(utc))).tz_localize("UTC").tz_convert(read_zone(zone))
    ),
    "pd.periods": lambda d, numbers, name: pd.arrays.PeriodArray(
        _of_kind("i", d(numbers)), pd.PeriodDtype(name)
    ),
    "pd.intervals": lambda d, left, right, closed: pd.arrays.IntervalArray.from_arrays(
        d(left), d(right), closed
    ),
    "pd.masked": _masked,
}
