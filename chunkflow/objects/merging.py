"""Loading into an existing object. All is checked before anything is changed."""

import dataclasses
import sys
from collections.abc import Callable, MutableMapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from chunkflow.errors import UsageError
from chunkflow.objects.tensors import EXTRA_STATE
from chunkflow.storage.in_memory import is_tensor


class GroupValue(dict[str, Any]):
    """A group of a file, which may stand for a dict or for an object."""


def merge_into(target: Any, loaded: Any) -> None:
    merger = _Merger()
    if isinstance(target, MutableMapping) and isinstance(loaded, dict | SimpleNamespace):
        for key, value in _entries(loaded).items():
            merged = merger.merged(target.get(key), value, f"[{key!r}]")
            merger.changes.append(partial(target.__setitem__, key, merged))
    elif isinstance(target, list) and isinstance(loaded, list):
        merger.changes.append(
            partial(target.__setitem__, slice(None), merger.merged(target, loaded, ""))
        )
    elif merger.merged(target, loaded, "", keeps_place=True) is not target:
        raise UsageError(
            f"A {type(loaded).__name__} cannot be loaded into a {type(target).__name__}. Leave out "
            "into=, or name another root."
        )
    for change in merger.changes:
        change()


class _Merger:
    def __init__(self) -> None:
        self.changes: list[Callable[[], object]] = []

    def merged(self, old: Any, new: Any, path: str, *, keeps_place: bool = False) -> Any:
        """Return what is to stand where `old` does, which is `old` if that is changed in place."""
        if is_tensor(old) and (
            is_tensor(new) or isinstance(new, np.ndarray | np.number | np.bool_)
        ):
            return self._tensor(old, new, path, keeps_place)
        if isinstance(new, dict | SimpleNamespace) and _takes_attributes(old):
            self._attributes(old, _entries(new), path)
            return old
        if is_tensor(old) and keeps_place and new is not None:
            raise UsageError(
                f"{path or 'into'} is a tensor, and a {type(new).__name__} was saved for it."
            )
        if isinstance(new, dict):
            known = old if isinstance(old, dict) else {}
            new.update(
                {
                    k: self.merged(known.get(k), v, f"{path}[{k!r}]")
                    for k, v in new.items()
                    if not isinstance(v, int)
                }
            )
            if isinstance(new, GroupValue):
                return dict(new) if isinstance(old, dict) else SimpleNamespace(**new)
        elif type(new) in (list, tuple) and isinstance(old, list | tuple) and len(old) == len(new):
            labels = (f"{path}[{place}]" for place in range(len(new)))
            return type(new)(map(self.merged, old, new, labels))
        return new

    def _tensor(self, old: Any, new: Any, path: str, keeps_place: bool) -> Any:
        torch = sys.modules["torch"]
        values = new if is_tensor(new) else torch.from_numpy(np.array(new))
        if not keeps_place and not isinstance(old, torch.nn.Parameter):
            return values.detach().to(old.device).requires_grad_(values.requires_grad)
        if values.shape != old.shape or not torch.can_cast(values.dtype, old.dtype):
            raise UsageError(
                f"{path or 'into'} is {old.dtype} of shape {tuple(old.shape)}, and was saved as "
                f"{values.dtype} of shape {tuple(values.shape)}. Nothing was loaded. Build the "
                "object as it was then."
            )
        self.changes.append(partial(old.detach().copy_, values.detach()))
        return old

    def _attributes(self, target: Any, entries: dict[Any, Any], path: str) -> None:
        is_module = hasattr(target, "_buffers") and hasattr(target, "load_state_dict")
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
            new = self.merged(old, value, f"{path}.{name}", keeps_place=is_state)
            if new is not old or not hasattr(target, name):
                assign = object.__setattr__ if dataclasses.is_dataclass(target) else setattr
                self.changes.append(partial(assign, target, name, new))


def _entries(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else vars(value)


def _takes_attributes(value: object) -> bool:
    has_room = hasattr(value, "__dict__") or bool(getattr(type(value), "__slots__", ()))
    return has_room and not isinstance(value, MutableMapping | type) and not is_tensor(value)
