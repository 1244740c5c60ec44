"""How a saved root is written down: its specs as the rows of two arrays, the root's own last.

The parts of each tag are checked, as Python and its libraries would make a value of many others.
"""

import json
from collections.abc import Callable, Iterable
from operator import call
from typing import Any, Protocol

from chunkflow.model.arrays import Array
from chunkflow.model.forms import Values
from chunkflow.model.tree import OBJECTS
from chunkflow.objects.scalars import Spec
from chunkflow.store.packs import INDEX, VALUES, framed, unframed

Rule = Callable[[Any], bool]

COLUMNS = (f"{OBJECTS}/{INDEX}", f"{OBJECTS}/{VALUES}")
DEFAULT_ROOT = "data"


def _of_type(*kinds: type | None) -> Rule:
    allowed = {kind or type(None) for kind in kinds}
    return lambda part: type(part) in allowed


def _tagged(*tags: str) -> Rule:
    return lambda part: type(part) is list and bool(part) and part[0] in tags


def _each(rule: Rule) -> Rule:
    return lambda part: type(part) is list and all(map(rule, part))


def _optional(rule: Rule) -> Rule:
    return lambda part: part is None or rule(part)


_TEXT, _INT, _FLAG, _BLOB, _ITEMS = map(_of_type, (str, int, bool, bytes, list))
_SPEC, _ZONE = _of_type(None, bool, int, float, str, list), _of_type(None, str, int, float)
_SHAPE = _each(lambda length: _INT(length) and length >= 0)
_NUMPY = ("array", "stored", "objects")
_NUMBERS, _ARRAY, _LIST = _tagged("array", "stored"), _tagged(*_NUMPY), _tagged("list")
_INDEX = _tagged("pd.Index", "pd.RangeIndex", "pd.MultiIndex")
_COLUMN = _tagged(
    *_NUMPY, "pd.strings", "pd.masked", "pd.Categorical", "pd.zoned", "pd.periods", "pd.intervals"
)
_ATTRS = _optional(_tagged("dict"))

_PARTS: dict[str, tuple[Rule, ...]] = {
    "row": (_INT,),
    **dict.fromkeys(("dict", "OrderedDict", "Counter", "object"), (_ITEMS, _ITEMS)),
    "defaultdict": (_ITEMS, _ITEMS, _optional(_TEXT)),
    **dict.fromkeys(("list", "tuple", "set", "frozenset"), (_ITEMS,)),
    "deque": (_ITEMS, _optional(_INT)),
    "namedtuple": (_ITEMS, _TEXT, _each(_TEXT)),
    **dict.fromkeys(("int", "float", "complex", "Decimal", "Fraction"), (_TEXT,)),
    **dict.fromkeys(("UUID", "Path", "date", "dtype", "torch.device", "torch.dtype"), (_TEXT,)),
    **dict.fromkeys(("datetime", "time"), (_TEXT, _ZONE, _INT)),
    **dict.fromkeys(("timedelta", "range"), (_INT, _INT, _INT)),
    **dict.fromkeys(("bytes", "bytearray"), (_NUMBERS,)),
    "array": (_BLOB, _TEXT, _SHAPE),
    "scalar": (_BLOB, _TEXT),
    "stored": (_TEXT, _TEXT),
    "objects": (_ITEMS, _SHAPE, _TEXT),
    "masked": (_ARRAY, _NUMBERS, _SPEC),
    "hard-masked": (_ARRAY, _NUMBERS, _SPEC),
    "sparse": (_TEXT, _SHAPE, _each(_NUMBERS)),
    "tensor": (_NUMBERS, _TEXT, _FLAG, _FLAG),
    "torch.Size": (_each(_INT),),
    "pd.Series": (_INDEX, _ATTRS, _SPEC, _COLUMN),
    "pd.DataFrame": (_INDEX, _ATTRS, _INDEX, _optional(_NUMBERS), _optional(_each(_COLUMN))),
    "pd.Index": (_SPEC, _COLUMN, _optional(_TEXT)),
    "pd.RangeIndex": (_SPEC, _INT, _INT, _INT),
    "pd.MultiIndex": (_LIST, _LIST, _LIST),
    "pd.strings": (_ITEMS, _TEXT, _FLAG),
    "pd.masked": (_NUMBERS, _NUMBERS),
    "pd.Categorical": (_NUMBERS, _INDEX, _FLAG),
    "pd.zoned": (_NUMBERS, _of_type(str, int, float)),
    "pd.periods": (_NUMBERS, _TEXT),
    "pd.intervals": (_INDEX, _INDEX, _TEXT),
    **dict.fromkeys(("pd.array", "pd.item"), (_COLUMN,)),
    **dict.fromkeys(("pd.NA", "pd.NaT"), ()),
}


def check(spec: Spec) -> str | None:
    """Return the tag of a spec whose own parts are as they should be; None for a plain value."""
    if type(spec) is not list:
        if type(spec) is bytes:
            raise ValueError("a blob stands for no value")
        return None
    tag, *parts = spec
    if type(tag) is not str or (rules := _PARTS.get(tag)) is None:
        raise ValueError(f"{tag!r:.40} is no known tag")
    if len(parts) != len(rules) or not all(map(call, rules, parts)):
        raise ValueError(f"a {tag!r} has the wrong parts")
    return tag


class MemberEncoder(Protocol):
    """What the spec of a library's object asks of the encoder, for the values inside it."""

    def array(self, values: Values) -> Spec: ...

    def large(self, array: Array) -> str: ...

    def items(self, values: Iterable[Any]) -> list[Spec]: ...

    def object(self, fields: Iterable[tuple[str, Any]]) -> Spec: ...

    def member(self, key: Any, value: Any, encode: Callable[[Any], Spec] | None = None) -> Spec: ...

    def leave_out(self, value: Any, names: Iterable[str], remedy: str = "") -> None: ...


def to_row(spec: Spec) -> tuple[bytes, bytes]:
    blobs: list[bytes] = []

    def numbered(blob: bytes) -> dict[str, int]:
        blobs.append(blob)
        return {"blob": len(blobs) - 1}

    return json.dumps(spec, default=numbered, separators=(",", ":")).encode(), framed(blobs)


def from_row(text: bytes, values: bytes) -> Spec:
    # Each blob has four bytes for its length, and room for all would be made at once.
    if 4 * int.from_bytes(values[:4], "little") > len(values):
        raise ValueError("a row has fewer blobs than it counts")
    blobs = dict(enumerate(unframed(values)))

    def blob(mark: dict[str, Any]) -> bytes:
        if len(mark) != 1 or type(mark["blob"]) is not int:
            raise ValueError(f"{mark!r:.40} names no blob")
        return blobs.pop(mark["blob"])

    return json.loads(text, object_hook=blob)
