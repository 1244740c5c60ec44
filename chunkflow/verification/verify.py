"""The `verify` function."""

import time
import warnings
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain

from chunkflow.base.errors import ChunkflowWarning, SourceError, UsageError, counted, listing
from chunkflow.base.patterns import lineage
from chunkflow.base.text import as_lines
from chunkflow.cluster.connection import ClientChoice, connection_of
from chunkflow.conversion.omissions import omissions
from chunkflow.conversion.selection import dataset_of, find_unreadable, selected, without
from chunkflow.conversion.shuffling import unshuffled
from chunkflow.conversion.storing import storable
from chunkflow.io.locations import AccessOptions, Location, StorageOptions
from chunkflow.io.paths import AnyPath, exists, is_folder
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.model.tree import Source, parent_of
from chunkflow.sources import Locations, expand, missing_source, open_source, open_to_convert
from chunkflow.store.read.source import OUR_KIND
from chunkflow.transforms.joining.join import names_apart
from chunkflow.transforms.joining.options import JoinOptions, Reading
from chunkflow.transforms.pruning import with_replaced
from chunkflow.verification.integrity import check_files, check_metadata
from chunkflow.verification.metadata import comparable_arrays, compare_metadata
from chunkflow.verification.resources import Resources
from chunkflow.verification.values import compare_values

_PROBLEMS_SHOWN = 20


@dataclass(frozen=True, repr=False)
class VerificationReport:
    """What `verify` found. It is true if nothing is wrong, and prints as a summary or problems."""

    store: AnyPath
    source: str | None
    problems: list[str]
    omissions: list[str] = field(default_factory=list)
    """A sentence for each thing that the store is known to lack. It is sound without them."""
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            outcome = f"matches {self.source}" if self.source else "is intact"
            lines = [f"{self.store} {outcome} (checked in {self.seconds:.1f} s)."]
        else:
            lines = [f"{self.store} has {counted(len(self.problems), 'problem')}:"]
            lines += [f"  {problem}" for problem in self.problems[:_PROBLEMS_SHOWN]]
        if len(self.problems) > _PROBLEMS_SHOWN:
            lines.append(f"  and {len(self.problems) - _PROBLEMS_SHOWN:,} more")
        return as_lines([*lines, *self.omissions])


def verify(
    store: "Location",
    source: "Locations | None" = None,
    *,
    memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
    progress: bool | None = None,
    client: "ClientChoice" = None,
    allow_outside: bool = False,
    storage_options: StorageOptions = None,
) -> VerificationReport:
    """Test that a store has all its files, and that every checksum holds.

    Parameters
    ----------
    store
        The Zarr store to test.
    source
        Also compare every value and all metadata with this. Its own format's library reads it, and
        zarr-python reads the store. What the conversion left out is listed, and not compared.
    memory_budget
        The most memory to hold.
    progress
        Show a progress bar; by default, only on a terminal.
    client
        A Dask client, or a scheduler's address, whose workers read the values.
    allow_outside
        Let an HDF5 file's links and virtual or external data lead outside its folder.
    storage_options
        For a store or source that is a URL, as fsspec takes it.

    Returns
    -------
    VerificationReport
        True if nothing is wrong. Damage is listed in its `problems`, and is not raised.

    Raises
    ------
    SourceError
        The store or the source is missing, or a store by another program comes with no source.
    BudgetError
        The budget is too small. The message has the smallest that works.

    Examples
    --------
    >>> report = chunkflow.convert("data.h5", "data.zarr")
    >>> chunkflow.verify("data.zarr", "data.h5").problems
    []
    """
    started, access = (
        time.perf_counter(),
        AccessOptions.of(storage_options, allow_outside=allow_outside),
    )
    resources, path = (
        Resources(ledger_of(memory_budget), progress, connection_of(client)),
        access.locate(store),
    )
    if not is_folder(path):
        if not exists(path):
            raise missing_source(path)
        raise SourceError(f"{path} is a file. Name the Zarr store first, and its source second.")
    paths = [] if source is None else expand(source, access, sort=False)
    try:
        stored = open_source(path)
    except SourceError as error:
        if missing := [each for each in paths if not exists(each)]:
            raise missing_source(missing[0]) from None
        return VerificationReport(path, listing(paths) or None, [str(error)])
    with closing(_open_as_joined(paths, access, stored)) if paths else nullcontext() as original:
        location = original.location if original else None
        if original and path.resolve() in original.files:
            raise UsageError(f"{path} is given as its own source. Name the original, or none.")
        if stored.kind != OUR_KIND and not original:
            raise SourceError(
                f"{path} was not written by chunkflow, so it does not say which files it should "
                "have. Name its source too, to compare the two."
            )
        problems = list(_problems(stored, original, resources))
    seconds = time.perf_counter() - started
    return VerificationReport(path, location, problems, list(omissions(stored)), seconds)


def _open_as_joined(paths: list[AnyPath], access: AccessOptions, stored: Source) -> Source:
    """Join sources as the store's were, however they are listed now."""
    joined, records = stored.record.get("join", {}), stored.record.get("sources", [])
    readings = _readings(paths[0], access, stored)
    if len(paths) == 1:
        original = open_to_convert(paths, access, JoinOptions(readings=readings), stored.files[0])
        is_copy = original.record.get("sources") == records
        if len(records) != 1 or is_copy or not joined.get("stack"):
            return original
        original.close()
    ranks = {record.get("name"): rank for rank, record in enumerate(records)}
    names = dict(zip(paths, names_apart(list(map(str, paths))), strict=True))
    sort = True if joined.get("sort") is None else joined["sort"]
    if ranks.keys() == set(names.values()) and sort is not True:
        paths, sort = sorted(paths, key=lambda path: ranks[names[path]]), False
    with warnings.catch_warnings(action="ignore", category=ChunkflowWarning):
        return open_source(
            paths, access, JoinOptions(sort, joined.get("stack", False), "", readings)
        )


def _readings(first: AnyPath, access: AccessOptions, stored: Source) -> tuple[Reading, ...]:
    """Return those of the store, less any that its source has from an earlier conversion."""
    if not (readings := stored.record.get("readings")):
        return ()
    with closing(open_to_convert(first, access, JoinOptions(), stored.files[0])) as original:
        return tuple(Reading(**own) for own in readings[len(original.record.get("readings", ())) :])


def _problems(stored: Source, original: Source | None, resources: Resources) -> Iterator[str]:
    damaged: dict[str, list[str]] = {}
    if stored.kind == OUR_KIND:
        yield from check_metadata(stored)
        damaged = check_files(stored.twin or stored, resources)
        yield from chain.from_iterable(damaged.values())
    if not original:
        return
    expected = _expected(original, stored)
    if added := set(stored.record.get("added", ())) - set(original.record.get("added", ())):
        expected, stored = _less(expected, stored, added)
    if damaged.keys() & stored.source_rows:
        return  # no row can be found in the source
    expected, stored = (
        unshuffled(each, resources.ledger.limit, damaged) for each in (expected, stored)
    )
    unreadable = find_unreadable(expected)
    yield from (f"{label} cannot be read in the source: {why}" for label, why in unreadable.items())
    yield from compare_metadata(expected, stored)
    paths = [
        path
        for path in comparable_arrays(expected, stored)
        if path not in damaged and f"/{dataset_of(expected, path)}" not in unreadable
    ]
    yield from compare_values(expected, stored, paths, resources)


def _expected(original: Source, stored: Source) -> Source:
    """Return what the conversion should have made of the source."""
    steps = stored.record.get("selections", [])[len(original.record.get("selections", [])) :]
    chosen = reduce(selected, steps, original)
    chosen = without(chosen, stored.record.get("skipped", {}))
    return storable(chosen)


def _less(expected: Source, stored: Source, added: set[str]) -> tuple[Source, Source]:
    """Leave out what the store has of its own, with the groups that were made for it."""
    tops = {next((p for p in lineage(own) if p not in expected.nodes), own) for own in added}
    frames = {path for path in map(parent_of, added) if path in expected.nodes}
    found = []
    for source in (expected, stored):
        nodes = with_replaced(source, {top: {} for top in tops & source.nodes.keys()}).nodes
        for path in frames & nodes.keys():  # AnnData lists a frame's columns
            kept = {n: own for n, own in nodes[path].attributes.items() if n != "column-order"}
            nodes = nodes | {path: replace(nodes[path], attributes=kept)}
        found.append(replace(source, nodes=nodes))
    return found[0], found[1]
