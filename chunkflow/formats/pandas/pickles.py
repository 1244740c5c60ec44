"""Reading the pickles that pandas writes. Nothing is imported or called but what is listed here.

NumPy's own way to unpickle trusts what it is told of a type, so arrays are rebuilt here.
"""

import datetime
import io
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from chunkflow.base.text import one_line
from chunkflow.formats.pandas.opcodes import check_opcodes
from chunkflow.model.forms import objects

_MOST_ITEMS_PER_BYTE = 64


class RefusedError(Exception):
    """A pickle is damaged, or names something that is not on the list."""


class Refused:
    """Stands in for an object that is not on the list, whatever is done to it."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass

    def __call__(self, *_: object) -> "Refused":
        return self


class _Dtype:
    """Stands for `numpy.dtype` in a pickle, so that NumPy never sees the pickled state."""

    def __init__(self, name: str, *_: object) -> None:
        self.dtype = np.dtype(str(name))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if self.dtype.kind in "mM":
            unit, count = state[8][1][:2]
            unit = unit if isinstance(unit, str) else unit.decode()
            self.dtype = np.dtype(f"{self.dtype.kind}8[{int(count)}{unit}]")
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands for `numpy.ndarray` in a pickle, so that NumPy never sees the pickled state."""

    def __init__(self, *_: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, is_fortran, content = state[-4:]
        if kind.dtype.hasobject:
            self.values = objects(list.copy(content), tuple(shape))
        else:
            self.values = _from_buffer(content, kind, shape, "F" if is_fortran else "C")


def _from_buffer(content: Any, kind: _Dtype, shape: Any = (), order: Any = "C") -> Any:
    content = content.encode("latin-1") if isinstance(content, str) else content
    return np.frombuffer(content, kind.dtype).reshape(shape, order=order).copy()[()]


def _resolved(value: Any, fuel: Iterator[int]) -> Any:
    """Lists that hold each other many times would grow without bound, so each item takes fuel."""
    if next(fuel, None) is None:
        raise ValueError("it unfolds to far more than its size")
    if type(value) in (list, tuple):
        return type(value)([_resolved(item, fuel) for item in value])
    if type(value) is dict:
        return {key: _resolved(item, fuel) for key, item in value.items()}
    if not isinstance(value, _Array):
        return value
    if not value.values.dtype.hasobject:
        return value.values
    return objects([_resolved(item, fuel) for item in value.values.flat], value.values.shape)


def _zone(key: str, *_: object) -> ZoneInfo:
    return ZoneInfo(key)


def _attribute(owner: object, name: str) -> object:
    if name != "_unpickle" or getattr(owner, "func", None) is not _zone:
        raise ValueError(f"it asks for the attribute {name!r}")
    return partial(_zone)


def _pandas(name: str) -> Any:
    import pandas

    return getattr(pandas, name)


_UNITS: dict[int, Any] = {7: "s", 8: "ms", 9: "us", 10: "ns"}
_CALLS: dict[str, Callable[..., Any]] = {
    **{
        f"datetime.{name}": getattr(datetime, name)
        for name in ("date", "datetime", "time", "timedelta", "timezone")
    },
    **{f"builtins.{kind.__name__}": kind for kind in (complex, frozenset, set)},
    "builtins.getattr": _attribute,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray.scalar": lambda kind, content: _from_buffer(content, kind),
    "numpy._core.numeric._frombuffer": _from_buffer,
    "zoneinfo.ZoneInfo": _zone,
    "zoneinfo.ZoneInfo._unpickle": _zone,
    "pytz._p": _zone,
    "pytz._UTC": lambda: datetime.UTC,
    "pytz.FixedOffset": lambda minutes: datetime.timezone(datetime.timedelta(minutes=minutes)),
    "pandas._libs.tslibs.nattype._nat_unpickle": lambda *_: _pandas("NaT"),
    "pandas._libs.tslibs.nattype.__nat_unpickle": lambda *_: _pandas("NaT"),
    "pandas._libs.tslibs.timestamps._unpickle_timestamp": lambda value, _, zone, unit=10: _pandas(
        "Timestamp"
    )(np.datetime64(value, _UNITS[unit]), tz="UTC").tz_convert(zone),
    "pandas._libs.tslibs.timedeltas._timedelta_unpickle": lambda value, unit: _pandas("Timedelta")(
        np.timedelta64(value, _UNITS[unit])
    ),
}
_OLD_NAMES = {"__builtin__": "builtins", "numpy.core": "numpy._core"}


class _Unpickler(pickle.Unpickler):
    """Finds only the listed names, and notes the others that were asked for."""

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content), encoding="latin-1")
        self.refused: list[str] = []

    def find_class(self, module: str, name: str) -> Any:
        for old, new in _OLD_NAMES.items():
            module = module.replace(old, new)
        call = _CALLS.get(f"{module}.{name}")
        if name == "NA" and module in ("pandas", "pandas._libs.missing"):
            return _pandas("NA")
        if module == "pandas._libs.tslibs.offsets" and name in _pandas("offsets").__all__:
            call = getattr(_pandas("offsets"), name)
        if call is None:
            self.refused.append(one_line(f"{module}.{name}"))
            return type("Refused", (Refused,), {})
        return partial(call)  # a pickle can change the object that it gets, so it gets its own


def unpickle(content: bytes, *, in_part: bool = False) -> Any:
    """Return a pickle's value. `in_part`, it may have `Refused` in place of some objects."""
    unpickler = _Unpickler(content)
    try:
        check_opcodes(content)
        value = _resolved(unpickler.load(), iter(range(_MOST_ITEMS_PER_BYTE * len(content))))
    except Exception as error:  # whatever the calls raise
        if not unpickler.refused:
            raise RefusedError(f"a pickle cannot be read ({error!r})") from None
        in_part = False
    if unpickler.refused and not in_part:
        raise RefusedError(f"a pickle needs {unpickler.refused[0]}, which is not known to be safe")
    return value
