"""Loading into an existing object. All is checked before anything is changed."""

import dataclasses
import sys
from collections.abc import Callable, MutableMapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from chunkflow.base.errors import UsageError
from chunkflow.model.in_memory import is_tensor
from chunkflow.objects.sparse import is_sparse
from chunkflow.objects.tensors import EXTRA_STATE


class GroupValue(dict[str, Any]):
    """A group of a file, which may stand for a dict or for an object."""


def merge_into(target: Any, loaded: Any) -> None:
    merger = _Merger()
    if isinstance(target, MutableMapping) and isinstance(loaded, SimpleNamespace):
        merger.merged(target, vars(loaded), "")
    elif isinstance(target, list) and isinstance(loaded, list):
        merger.changes.append(
            partial(target.__setitem__, slice(None), merger.merged(target, loaded, ""))
        )
    elif merger.merged(target, loaded, "", keeps_place=True) is not target:
        raise UsageError(
            f"A {type(loaded).__name__} cannot be loaded into a {type(target).__name__}. Leave out "
            "into=, or name another root."
        )
    for change in (*merger.states, *merger.changes):
        change()


class _Merger:
    """Works out the changes that `into=` needs, without making any."""

    def __init__(self) -> None:
        self.states: list[Callable[[], object]] = []
        self.changes: list[Callable[[], object]] = []

    def merged(self, old: Any, new: Any, path: str, *, keeps_place: bool = False) -> Any:
        """Return what is to stand where `old` does, which is `old` if that is changed in place."""
        if is_sparse(new) and not is_tensor(old):  # one format is a dict, and must not be merged
            return new
        if is_tensor(old) and (
            is_tensor(new) or isinstance(new, np.ndarray | np.number | np.bool_)
        ):
            return self._tensor(old, new, path, keeps_place)
        if _is_state_of(old, new):
            # Only the object can check its state, so that comes before the changes that are safe.
            self.states.append(partial(_load_state, old, new, path))
            return old
        if isinstance(new, dict | SimpleNamespace) and _takes_attributes(old):
            self._attributes(old, _entries(new), path)
            return old
        if is_tensor(old) and keeps_place:
            raise _misfit(path, "a tensor", f"a {type(new).__name__}")
        if isinstance(new, dict) and isinstance(old, MutableMapping):
            for key, value in new.items():
                merged = self.merged(old.get(key), value, f"{path}[{key!r}]")
                self.changes.append(partial(old.__setitem__, key, merged))
            return old
        if isinstance(new, GroupValue):
            return SimpleNamespace(**{name: self.merged(None, new[name], path) for name in new})
        if isinstance(new, list | tuple) and isinstance(old, list | tuple):
            labels = (f"{path}[{place}]" for place in range(len(new)))
            items = [*map(self.merged, old, new, labels), *new[len(old) :]]
            if getattr(new, "_fields", None):
                return type(old if getattr(old, "_fields", None) == new._fields else new)(*items)  # type: ignore[union-attr]
            return type(new)(items)
        return new

    def _tensor(self, old: Any, new: Any, path: str, keeps_place: bool) -> Any:
        torch = sys.modules["torch"]
        values = new if is_tensor(new) else torch.from_numpy(np.array(new))
        if torch.nn.parameter.is_lazy(old):
            raise _misfit(path, "lazy, with no shape yet", "a tensor")
        is_alike = (values.shape, values.dtype) == (old.shape, old.dtype) and old.is_contiguous()
        if not (keeps_place or is_alike or isinstance(old, torch.nn.Parameter)):
            return values.detach().to(old.device).requires_grad_(values.requires_grad)
        if values.shape != old.shape or not torch.can_cast(values.dtype, old.dtype):
            raise _misfit(path, *(f"{t.dtype} of shape {tuple(t.shape)}" for t in (old, values)))
        self.changes.append(partial(old.detach().copy_, values.detach()))
        return old

    def _attributes(self, target: Any, entries: dict[Any, Any], path: str) -> None:
        is_module = _is_module(target)
        for name, value in entries.items():
            if not isinstance(name, str) or name.startswith("__"):
                raise UsageError(f"{name!r} cannot be an attribute of {path or 'into'}.")
            if is_module and name == EXTRA_STATE:
                self.changes.append(partial(target.set_extra_state, value))
                continue
            if isinstance(known := getattr(type(target), name, None), property) and not known.fset:
                continue  # it is computed from the rest
            old = getattr(target, name, None)
            is_state = is_module and name in (*target._parameters, *target._buffers)
            if is_module and "." in name and old is None:  # a key of a state_dict
                first, _, rest = name.partition(".")
                value, name, old = {rest: value}, first, getattr(target, first, None)
            if not hasattr(target, "__dict__") and not hasattr(type(target), name):
                raise _misfit(f"{path}.{name}", "not among its __slots__", "an attribute")
            if is_module and old is None and value is not None and name in target._parameters:
                raise _misfit(f"{path}.{name}", "None", "a tensor")
            new = self.merged(old, value, f"{path}.{name}", keeps_place=is_state)
            if new is not old or not hasattr(target, name):
                assign = object.__setattr__ if dataclasses.is_dataclass(target) else setattr
                self.changes.append(partial(assign, target, name, new))


def _is_module(value: object) -> bool:
    return hasattr(value, "_buffers") and hasattr(value, "load_state_dict")


def _is_state_of(old: object, new: object) -> bool:
    """The state of an optimizer, say, is not its attributes: it has numbers for its parameters."""
    is_saved_dict = isinstance(new, dict) and not isinstance(new, GroupValue)
    return is_saved_dict and hasattr(old, "load_state_dict") and not _is_module(old)


def _load_state(target: Any, state: dict[Any, Any], path: str) -> None:
    try:
        target.load_state_dict(state)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(
            f"The load_state_dict of {path or 'into'} refuses what was saved ({error!r}). Build "
            "the object as it was then, and save its state_dict()."
        ) from error


def _misfit(path: str, found: str, saved: str) -> UsageError:
    return UsageError(
        f"{path or 'into'} is {found}, and was saved as {saved}. Nothing was loaded. Build the "
        "object as it was then."
    )


def _entries(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else vars(value)


def _takes_attributes(value: object) -> bool:
    has_room = hasattr(value, "__dict__") or bool(getattr(type(value), "__slots__", ()))
    return has_room and not isinstance(value, MutableMapping | type) and not is_tensor(value)
