"""The results of a function of partitions, as a store. They go there by way of scratch files."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from chunkflow.base.errors import UsageError, listing
from chunkflow.cluster.connection import Connection
from chunkflow.conversion.convert import Settings
from chunkflow.conversion.report import ConversionReport
from chunkflow.dataset.mapping import map_partitions
from chunkflow.dataset.partitions import Partitions
from chunkflow.io.paths import AnyPath
from chunkflow.model.arrays import Array
from chunkflow.model.tree import Leaf, Source
from chunkflow.reading.table import Batch
from chunkflow.store.write.target import new_target
from chunkflow.writing.batches import flattened
from chunkflow.writing.computing import write_made
from chunkflow.writing.given import array_in_memory, source_of, with_plain_dates
from chunkflow.writing.parts import PartWriter, end_to_end

Part = dict[str, Array]


@dataclass(frozen=True, repr=False)  # Dask logs a task, and it may hold credentials
class PartMaker:
    """Turns what the function has made of a partition into a part, where it was made."""

    writer: PartWriter

    def __call__(self, result: Any, rows: range) -> Part:
        if result is None or (isinstance(result, Mapping) and not result):
            return {}
        which = f"The result for rows {rows.start} to {rows.stop - 1}"
        arrays = {}
        for name, given in flattened(result, which).items():
            try:
                arrays[name] = array_in_memory(name, given)
            except (TypeError, ValueError, OverflowError) as error:
                raise UsageError(
                    f"{which} cannot be written: in {name!r}, {error}. Mend it."
                ) from None
        if len(lengths := {array.shape[:1] for array in arrays.values()}) > 1 or () in lengths:
            shapes = listing(f"{name!r} has the shape {own.shape}" for name, own in arrays.items())
            raise UsageError(f"{which} needs columns of one length, but {shapes}. Mend it.")
        return self.writer.write(rows.start, arrays)


def map_to_store(
    function: Callable[[Batch], Any],
    partitions: Partitions,
    path: AnyPath,
    connection: Connection | None,
    progress: bool | None,
    *,
    overwrite: bool,
) -> ConversionReport:
    def make(writer: PartWriter) -> Source:
        mapped = map_partitions(function, partitions, connection, progress, PartMaker(writer))
        with closing(partitions._lifetime.while_open(mapped)) as results:
            return _joined(results)

    started, table = time.perf_counter(), partitions._table
    store = new_target(path, table.files, overwrite=overwrite)
    report = write_made(make, [], store, Settings(table.ledger, connection, progress))
    return replace(report, seconds=time.perf_counter() - started)


def _joined(results: Iterator[Part]) -> Source:
    parts: list[Part] = []
    for part in filter(None, results):
        if parts and part.keys() != parts[0].keys():
            raise UsageError(
                f"One result has the columns {listing(parts[0])}, and a later one {listing(part)}, "
                "so nothing was written. Return the same for each partition."
            )
        parts.append(part)
    if not parts:
        raise UsageError(
            "The function has returned nothing to write. Have it return a dict of arrays."
        )
    arrays = {name: end_to_end(name, [part[name] for part in parts]) for name in parts[0]}
    return source_of({name: with_plain_dates(Leaf(array=own)) for name, own in arrays.items()}, {})
