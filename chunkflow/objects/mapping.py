"""The `open_mapping` function."""

import os
import weakref
from collections import Counter
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from itertools import islice
from typing import Any

from chunkflow.base.arguments import whole_number
from chunkflow.base.errors import UnknownNameError, counted, listing
from chunkflow.base.text import one_line
from chunkflow.batches.ranks import detect_rank, given_rank
from chunkflow.io.locations import DEFAULT_CACHE_SIZE, AccessOptions, StorageOptions
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.memory.cache import CachePriority
from chunkflow.memory.ledger import Ledger
from chunkflow.objects.lazy_source import LazySource
from chunkflow.objects.places import RootPlace, find_place
from chunkflow.objects.reads import RecordReads
from chunkflow.plans.permutation import derive_key, permutation
from chunkflow.reading.stats import ReadCounter, Stats
from chunkflow.sources import Locations


def open_mapping(
    source: "Locations",
    root: str | None = None,
    memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
    *,
    allow_outside: bool = False,
    storage_options: StorageOptions = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str = DEFAULT_CACHE_SIZE,
) -> "Records":
    """Open a saved dict or object, or a group of any source, and read none of its values.

    Parameters
    ----------
    source
        Anything that `open_dataset` opens.
    root
        As for `load`.
    memory_budget
        The most to keep of records that have been read.
    allow_outside, storage_options, cache_dir, cache_size
        As for `open_dataset`.

    Returns
    -------
    Records
        A read-only mapping, which reads each value as it is asked for.

    Raises
    ------
    SourceError
        The source is missing or cannot be read.
    UnknownNameError
        The root names nothing.

    Examples
    --------
    >>> root = chunkflow.save({"step": 3, "rate": 0.5}, "run.zarr")
    >>> chunkflow.open_mapping("run.zarr")["step"]
    3
    """
    access = AccessOptions.of(storage_options, cache_dir, cache_size, allow_outside=allow_outside)
    ledger, parts = ledger_of(memory_budget), LazySource(source, access)
    return Records(find_place(parts, root, RecordReads(ledger, Counter())), ledger)


class Records(Mapping[Any, Any]):
    """A read-only mapping whose values are read as they are asked for, and belong to the caller.

    Attributes
    ----------
    attrs
        The attributes of the group or saved root.
    """

    def __init__(self, place: RootPlace, ledger: Ledger) -> None:
        self._place, self._ledger, self._counter = place, ledger, ReadCounter()
        self._members = place.members(RecordReads(ledger, self._counter.mine()))
        self._numbers = {key: number for number, key in enumerate(self._members)}
        self.attrs, self._owner = place.attributes, object()
        weakref.finalize(self, ledger.forget, self._owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._place, self._ledger)

    def __len__(self) -> int:
        """Count the keys.

        Examples
        --------
        >>> len(chunkflow.open_mapping("data.h5"))
        2
        """
        return len(self._members)

    def __iter__(self) -> Iterator[Any]:
        """Give the keys, and read no value.

        Examples
        --------
        >>> list(chunkflow.open_mapping("data.h5"))
        ['id', 'x']
        """
        return iter(self._members)

    def __contains__(self, key: object) -> bool:
        """Say whether there is such a key, and read no value.

        Parameters
        ----------
        key
            A key of the saved dict, or the name of a group's member.

        Examples
        --------
        >>> "x" in chunkflow.open_mapping("data.h5")
        True
        """
        return key in self._members

    def __repr__(self) -> str:
        return one_line(f"<chunkflow mapping: {counted(len(self), 'record')} in {self._place}>")

    @property
    def stats(self) -> Stats:
        """As for a dataset, with hits and misses counted in records."""
        return self._counter.stats(self._ledger.peak)

    def __getitem__(self, key: Any) -> Any:
        """Read one value.

        Parameters
        ----------
        key
            A key of the saved dict, or the name of a group's member.

        Raises
        ------
        UnknownNameError
            There is no such key.

        Examples
        --------
        >>> chunkflow.open_mapping("data.h5")["id"]
        array([0, 1, 2, 3, 4, 5])
        """
        if key not in self._members:
            some = listing(map(repr, islice(self, 5)))
            raise UnknownNameError(f"{self._place} has no {key!r}. Its keys begin with: {some}.")
        return self._read(key, CachePriority.RECENT)

    def items(self) -> ItemsView[Any, Any]:
        """Give all keys with their values, on every rank.

        Returns
        -------
        ItemsView
            A loop over it reads one value at a time.

        Examples
        --------
        >>> mapping = chunkflow.open_mapping("data.h5")
        >>> {key: value.shape for key, value in mapping.items()}
        {'id': (6,), 'x': (6, 2)}
        """
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        """Give all values, on every rank.

        Returns
        -------
        ValuesView
            A loop over it reads one at a time.

        Examples
        --------
        >>> mapping = chunkflow.open_mapping("data.h5")
        >>> [value.shape for value in mapping.values()]
        [(6,), (6, 2)]
        """
        return _Values(self)

    def records(
        self,
        shuffle: bool = False,
        seed: int = 0,
        *,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> Iterator[tuple[Any, Any]]:
        """Give this rank's keys with their values.

        Parameters
        ----------
        shuffle, seed
            Give them in a random order. Each seed has its own.
        rank, world_size
            Give only this rank's records, which are the same for every seed. By default these are
            detected, as for `batches`. Shares differ by one record at most.

        Returns
        -------
        Iterator
            Pairs of a key and its value, read one at a time.

        Examples
        --------
        >>> mapping = chunkflow.open_mapping("data.h5")
        >>> [key for key, value in mapping.records(rank=1, world_size=2)]
        ['x']
        """
        number, count = given_rank(rank, world_size) or detect_rank()
        keys = list(self._members)[number::count]
        if shuffle:
            order = permutation(
                len(keys), derive_key("records", whole_number("seed", seed, 0), number)
            )
            keys = [keys[place] for place in order.tolist()]
        return ((key, self._read(key, CachePriority.EACH_PASS)) for key in keys)

    def _read(self, key: Any, priority: CachePriority) -> Any:
        number, counts = self._numbers[key], self._counter.mine()
        (kept,) = self._ledger.get(self._owner, [number], priority)
        is_cached = isinstance(kept, dict)
        counts["hits" if is_cached else "misses"] += 1
        reads = RecordReads(
            self._ledger,
            counts,
            None if is_cached else priority,
            kept if isinstance(kept, dict) else None,
        )
        with self._counter.waiting():
            value = self._place.member(self._members[key], reads)
        if reads.nbytes:
            self._ledger.put(self._owner, [(number, reads.kept, reads.nbytes)], priority)
        return value


class _Items(ItemsView[Any, Any]):
    """A pass keeps a fixed set in the cache, where single reads keep the latest."""

    _mapping: Records

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._mapping.records(rank=0, world_size=1)


class _Values(ValuesView[Any]):
    """A mapping's values, read as one pass over its items."""

    _mapping: Records

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.items())
