"""Which of an object's state is saved, and which would be left behind."""

import dataclasses
import inspect
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from chunkflow.objects.scalars import UnsupportedError, extra_attributes

_IS_HEAP_TYPE, _IS_IMMUTABLE_TYPE = 1 << 9, 1 << 8
_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")
_SHOWING = ("__array__", "__call__", "__getattr__", "__getitem__", "__iter__", "__len__")
# What pickle keeps of these is what is saved of them.
_PLAIN_CLASSES = (object, SimpleNamespace, Counter, OrderedDict, defaultdict, set, tuple, PurePath)
_BOOKKEEPING = ("__orig_class__", "__pydantic_fields_set__")


def fields(value: Any) -> list[tuple[str, Any]]:
    """Return the public state of a plain object, and refuse one that has its state elsewhere."""
    kind: type = type(value)
    is_plain = isinstance(value, SimpleNamespace) or (
        _is_python(kind) and not isinstance(value, Enum)
    )
    found = list(public(value)) if is_plain else []
    may_be_empty = (
        isinstance(value, SimpleNamespace)
        or dataclasses.is_dataclass(value)
        or (getattr(value, "__dict__", None) == {} and not any(left_behind(value, {})))
    )
    is_hidden_array = hasattr(kind, "__array__") and any(left_behind(value, dict(found)))
    if not is_plain or not (found or may_be_empty) or is_hidden_array:
        raise UnsupportedError(f"a {kind.__name__} is not among the types that can be saved")
    return found


def public(value: Any) -> Iterator[tuple[str, Any]]:
    slots = (getattr(kind, "__slots__", ()) for kind in type(value).__mro__)
    names = [
        *getattr(value, "__dict__", ()),
        *(n for s in slots for n in ([s] if isinstance(s, str) else s)),
    ]
    names = [name for name in names if not name.startswith("_") and hasattr(value, name)]
    yield from ((name, getattr(value, name)) for name in names)
    yield from extra_attributes(value, names)


def left_behind(value: Any, saved: dict[Any, Any]) -> Iterator[str]:
    """Name the state that is not among the saved attributes or items.

    A private attribute is left out by convention. But it may be the very value, where the class
    shows more than its attributes and has no `__extra_attr__` to say which of them count.
    """
    kind: Any = type(value)
    if hasattr(kind, "__extra_attr__") or "__extra_attr__" in getattr(value, "__dict__", ()):
        return
    own = [*getattr(value, "__dict__", ())] if _shows_more(kind) or not saved else []
    others = {n: getattr(value, n, None) for n in (*own, *_slots(kind)) if n not in saved}
    pickled = _pickled(value) if _pickles_itself(kind) else None
    if pickled is not None:  # the class itself says what its state is
        known = {*map(id, (*saved, *saved.values(), *others.values()))}
        kept = {id(part): part for part in _taken_apart(pickled, known)}
        if all(key in known for key in kept):
            others = {name: part for name, part in others.items() if id(part) in kept}
        elif all(part is None for part in others.values()):
            others = {"__reduce__()": pickled}
    yield from (n for n, part in others.items() if part is not None and n not in _BOOKKEEPING)


def _pickled(value: Any) -> list[Any] | None:
    """Return the arguments and the state that pickle would keep."""
    with suppress(Exception):  # a class may refuse
        return list(value.__reduce_ex__(4)[1:3])
    return None


def _taken_apart(part: Any, known: set[int]) -> Iterator[Any]:
    if id(part) not in known and type(part) in (dict, list, tuple):
        for member in part.values() if type(part) is dict else part:
            yield from _taken_apart(member, known)
    elif part is not None and not isinstance(part, type):
        yield part


def added_attributes(value: Any, usual: Container[str] = ()) -> list[str]:
    """Return the public ones that have been set on an object whose class knows nothing of them."""
    names = getattr(value, "__dict__", ())
    return [n for n in names if not (n.startswith("_") or n in usual or hasattr(type(value), n))]


@lru_cache(256)
def _is_python(kind: type) -> bool:
    """A class that is written in C has a `__new__` of that kind, and may hide its state."""
    return all(
        k.__flags__ & (_IS_HEAP_TYPE | _IS_IMMUTABLE_TYPE) == _IS_HEAP_TYPE
        and not inspect.isbuiltin(vars(k).get("__new__"))
        for k in kind.__mro__[:-1]
    )


@lru_cache(256)
def _slots(kind: type) -> list[str]:
    owners = (k for k in kind.__mro__ if k not in _PLAIN_CLASSES and "__slots__" in vars(k))
    return [n for k in owners for n, v in vars(k).items() if isinstance(v, MemberDescriptorType)]


@lru_cache(256)
def _pickles_itself(kind: type) -> bool:
    owners = (k for k in kind.__mro__ if k not in _PLAIN_CLASSES)
    return any(name in vars(k) for k in owners for name in _PICKLING)


@lru_cache(256)
def _shows_more(kind: type) -> bool:
    return _pickles_itself(kind) or any(
        name in _SHOWING or (name[:1] != "_" and _is_property(member))
        for k in kind.__mro__
        for name, member in vars(k).items()
    )


def _is_property(member: object) -> bool:
    return inspect.isdatadescriptor(member) and not isinstance(member, MemberDescriptorType)
