"""Closing a source that a dataset shares with its subsets, partitions and loaders."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakSet

from chunkflow.base.errors import UsageError
from chunkflow.model.tree import Handle
from chunkflow.reading.table import Table

T = TypeVar("T")


class Lifetime:
    """Says whether a source is still open, and frees what it holds once it is not.

    Closing waits for nothing. If another thread is reading, that one does the freeing as it ends.
    """

    def __init__(
        self,
        location: str,
        files: Sequence[Handle],
        is_closed: bool = False,
        parts: Sequence["Lifetime"] = (),
    ) -> None:
        self._parts = parts
        """Those of the datasets that were joined. Closing any of them closes this."""
        self._wholes: WeakSet[Lifetime] = WeakSet()
        self._closed_part = next((part for part in parts if part._has_ended), None)
        for part in parts:
            part._wholes.add(self)
        self._location, self._files, self._is_closed = location, files, is_closed
        self._uses: set[object] = set()
        self._passes: WeakSet[Generator[Any, None, None]] = WeakSet()
        self._closed_tables: list[Table] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._location, self._files, self._is_closed, self._parts)

    @property
    def handles(self) -> list[Handle]:
        return [*self._files, *(handle for part in self._parts for handle in part.handles)]

    @property
    def _has_ended(self) -> bool:
        return self._is_closed or self._closed_part is not None

    def _tell_wholes(self) -> None:
        for whole in list(self._wholes):
            whole._closed_part = self
            whole._tell_wholes()

    def require_open(self) -> None:
        if self._closed_part:
            self._closed_part.require_open()
        if self._is_closed:
            raise UsageError(
                f"The dataset of {self._location} is closed, and so are its subsets, partitions "
                "and loaders. Open it again, or close it later."
            )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the source from being freed during a block."""
        use = object()
        try:
            self._begin(use)
            yield
        finally:
            self._end(use)

    def while_open(self, items: Generator[T, None, None]) -> Generator[T, None, None]:
        """Yield the items of a pass, which closing ends: the next one is then an error."""
        use = object()
        self._passes.add(items)
        try:
            self._begin(use)
            for item in items:
                self._end(use)
                yield item
                del item  # it is the caller's to free
                self._begin(use)
        finally:
            self._end(use)
            self._end_pass(items)

    def close(self, table: Table) -> None:
        self._closed_tables.append(table)
        self._is_closed = True
        self._tell_wholes()
        self._free_if_idle()

    def _begin(self, use: object) -> None:
        self._uses.add(use)  # before the test, so that either it or `close` sees the other
        self.require_open()

    def _end(self, use: object) -> None:
        self._uses.discard(use)
        self._free_if_idle()

    def _end_pass(self, items: Generator[Any, None, None]) -> None:
        try:
            self._passes.remove(items)
        except KeyError:
            return  # whoever has removed it closes it
        items.close()

    def _free_if_idle(self) -> None:
        if not self._is_closed or self._uses:
            return
        # Passes end first, or their threads would open the files and fill the cache again.
        with suppress(KeyError):
            while True:
                self._passes.pop().close()
        for file in self._files:
            file.release()
        with suppress(IndexError):
            while table := self._closed_tables.pop():
                table.placed.clear()
                columns = [*table.cached_columns, *table.tiled.values()]
                table.ledger.forget_now(column.cache_owner for column in columns)
