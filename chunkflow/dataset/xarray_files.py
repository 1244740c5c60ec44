"""A source as xarray's backend has it: lazily indexed variables, which xarray then decodes."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any
from weakref import WeakValueDictionary

import xarray
from xarray.backends import AbstractDataStore, BackendArray, StoreBackendEntrypoint
from xarray.core import indexing

from chunkflow.dataset.choosing import check_readable
from chunkflow.dataset.opening import find_group
from chunkflow.dataset.views import View
from chunkflow.dataset.xarray_views import Attributes, Variable, child_name, groups_of
from chunkflow.io.locations import DEFAULT_CACHE_SIZE, AccessOptions, StorageOptions
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.memory.ledger import Ledger
from chunkflow.model.tree import Group, Handle, Unreadable, name_of
from chunkflow.sources import open_source

# open_mfdataset opens each file by itself, and must not have a budget for each.
_ledgers: WeakValueDictionary[int, Ledger] = WeakValueDictionary()


class OpenedFile:
    """What one call of xarray's has opened."""

    def __init__(
        self,
        location: Any,
        *,
        group: str | None = None,
        drop_variables: str | Iterable[str] | None = None,
        memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
        allow_outside: bool = False,
        storage_options: StorageOptions = None,
        cache_dir: str | PathLike[str] | None = None,
        cache_size: int | str = DEFAULT_CACHE_SIZE,
        **decoding: Any,
    ) -> None:
        self._ledger = ledger = ledger_of(memory_budget)
        if not isinstance(memory_budget, MemoryBudget):
            self._ledger = _ledgers.setdefault(ledger.limit, ledger)
        access = AccessOptions.of(
            storage_options, cache_dir, cache_size, allow_outside=allow_outside
        )
        self._source, self._decoding = open_source(location, access), decoding
        self._top, self.close = find_group(self._source, group), self._source.close
        is_one = isinstance(drop_variables, str)
        self._dropped = [str(drop_variables)] if is_one else list(drop_variables or ())

    def groups(self, *, below: bool, as_tree: bool) -> dict[str, xarray.Dataset]:
        source, top = self._source, self._top
        paths = [p for p in source.below(top) if isinstance(source.nodes[p], Group)]
        paths = paths if below else [top]
        members = (p for group in paths for p in source.members[group])
        nodes = {p: source.nodes[p] for p in members if name_of(p) not in self._dropped}
        unreadable = {path: node for path, node in nodes.items() if isinstance(node, Unreadable)}
        check_readable(source, unreadable, "Leave them out with drop_variables.")
        return {
            _in_a_tree(path[len(top) :]): self._decoded(*own)
            for path, own in groups_of(source, self._ledger, paths, as_tree=as_tree).items()
        }

    def _decoded(self, variables: Mapping[str, Variable], attributes: Attributes) -> xarray.Dataset:
        store = _Group(variables, attributes, self._source.handles)
        return StoreBackendEntrypoint().open_dataset(
            store, drop_variables=self._dropped, **self._decoding
        )


def _in_a_tree(path: str) -> str:
    return "/" + "/".join(map(child_name, path.lstrip("/").split("/")))


class _Group(AbstractDataStore):
    """What xarray decodes. A dataset keeps it for its `close`, and pickles it."""

    def __init__(
        self, variables: Mapping[str, Variable], attributes: Attributes, handles: Sequence[Handle]
    ) -> None:
        self._variables, self._attributes, self._handles = variables, attributes, handles

    def get_variables(self) -> dict[str, Any]:
        return {name: _variable(*own) for name, own in self._variables.items()}

    def get_attrs(self) -> Attributes:
        return self._attributes

    def close(self) -> None:
        for handle in self._handles:
            handle.release()


def _variable(dimensions: tuple[str, ...], view: View, attributes: Attributes) -> Any:
    (array,) = view.column.table.arrays.values()
    chunks = dict(zip(dimensions, array.chunks or (), strict=False))
    lazy = indexing.LazilyIndexedArray(_Indexed(view))
    return xarray.Variable(dimensions, lazy, attributes, {"preferred_chunks": chunks})


class _Indexed(BackendArray):
    """A view, for xarray's own kinds of index."""

    def __init__(self, view: View) -> None:
        self._view, self.shape, self.dtype = view, view.shape, view.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        outer = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, outer, self._view.__getitem__)
