"""A column inside a user's Dask graph. Wherever that takes it, it has that process's cache."""

import pickle
import sys
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from chunkflow.cluster.connection import open_clients
from chunkflow.memory.ledger import Ledger
from chunkflow.model.tree import Handle
from chunkflow.reading.stats import ReadCounter
from chunkflow.reading.table import Table

# An open HDF5 file keeps writers out, where a cache only gives way.
_OPEN_SECONDS, _CACHED_SECONDS = 3, 3600

_at_home: WeakValueDictionary[str, Table] = WeakValueDictionary()


class TravellingTable:
    """A table of one column, and the files that it holds open."""

    def __init__(self, table: Table, handles: Sequence[Handle]) -> None:
        self._home: Table | None = table
        self._handles, self._span = handles, table.span
        self._name, self._key = uuid.uuid4().hex, next(iter(table.columns.values())).cache_owner

    def __getstate__(self) -> dict[str, Any]:
        if self._home:
            _at_home[self._name], self._home.counter.has_travelled = self._home, True
        return {name: getattr(self, name) for name in ("_name", "_key", "_span", "_content")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _home=_at_home.get(state["_name"]))

    @cached_property
    def _content(self) -> bytes:
        """The scheduler passes it on unopened, and a worker opens it once."""
        import cloudpickle

        table = self.table
        facts = table.location, table.arrays, table.ledger, table.counter.name, self._handles
        return bytes(cloudpickle.dumps(facts))

    @property
    def table(self) -> Table:
        if self._home:
            return self._home
        if not _is_in_a_worker():
            return self._visitor.table(self._span)
        from chunkflow.cluster.worker_state import worker_state

        state = worker_state()
        if (visitor := state.guests.get(self._key)) is None:
            own = _Visitor(self._content, state.ledger)
            state.allow(visitor := state.guests.setdefault(self._key, own), own.budget)
        assert isinstance(visitor, _Visitor)
        return visitor.table(self._span)

    @cached_property
    def _visitor(self) -> "_Visitor":
        return _Visitor(self._content, None)


class _Visitor:
    """The table in another process."""

    def __init__(self, content: bytes, ledger: Ledger | None) -> None:
        location, arrays, own, self.counter_name, self._handles = pickle.loads(content)
        self.budget: int = own.limit
        self._table = Table.of(location, arrays, ledger or own)
        self._last_use, self._reported = time.monotonic(), Counter[str]()

    def table(self, span: int | None) -> Table:
        self._last_use = time.monotonic()
        return replace(self._table, span=span) if span else self._table

    def stays(self) -> bool:
        idle = time.monotonic() - self._last_use
        for handle in self._handles if idle > _OPEN_SECONDS else ():
            handle.release()
        return idle < _CACHED_SECONDS

    def news(self) -> Counter[str]:
        before, self._reported = self._reported, self._table.counter.totals()
        return self._reported - before


def _is_in_a_worker() -> bool:
    with suppress(KeyError, ValueError):
        return bool(sys.modules["distributed"].get_worker())
    return False


def count_travels(counter: ReadCounter) -> None:
    """Add what the workers of this process's clients have read since they were last asked."""
    for client in open_clients() if counter.has_travelled else ():
        with suppress(OSError):  # it has lost its scheduler
            for worker, news in client.run(_news, counter.name, on_error="ignore").items():
                if news:
                    counter.add_worker(worker, *news)


def _news(name: str, dask_worker: Any) -> tuple[Counter[str], int] | None:
    from chunkflow.cluster.worker_state import worker_state

    state = worker_state(dask_worker)
    visitors = (guest for guest in state.guests.copy().values() if isinstance(guest, _Visitor))
    news = [visitor.news() for visitor in visitors if visitor.counter_name == name]
    return (sum(news, Counter[str]()), state.ledger.peak) if news else None
