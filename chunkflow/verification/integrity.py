"""Checks of a store against itself."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from chunkflow.errors import SourceError
from chunkflow.memory.ledger import Ledger
from chunkflow.plans.regions import Index
from chunkflow.plans.working_set import ReadCosts, fit_reads
from chunkflow.progress import progress_bar
from chunkflow.storage.tree import Source
from chunkflow.storage.zarr import format
from chunkflow.storage.zarr.direct import DirectArray
from chunkflow.workers import Workers, core_count


def check_metadata(store: Source) -> Iterator[str]:
    """The root's checksum covers its copy of every document, and each must equal that copy."""
    (folder,) = store.files
    root = format.read_document(folder) or {}
    if (format.root_mark(root) or {}).get("checksum") != format.metadata_checksum(root):
        yield f"{folder / format.METADATA} was damaged or edited after the conversion."
        return
    for key, copy in root["consolidated_metadata"]["metadata"].items():
        file = folder / key / format.METADATA
        try:
            document = format.read_document(folder / key)
        except SourceError as error:
            yield str(error)
        except OSError as error:
            yield f"Cannot read {file}: {error.strerror}."
        else:
            if document is None:
                yield f"{file} is missing."
            elif document != copy:
                yield f"{file} was damaged or edited after the conversion."


def check_files(store: Source, ledger: Ledger, progress: bool | None) -> dict[str, list[str]]:
    """Return what is wrong with the files of each array that has such a fault."""
    arrays = {path: a for path, a in store.arrays.items() if isinstance(a, DirectArray)}
    problems: dict[str, list[tuple[Index, str]]] = defaultdict(list)
    for path in store.arrays.keys() - arrays.keys():
        problems[path].append(((), f"/{path} has codecs that chunkflow does not write."))
    for path, array in arrays.items():
        try:
            strays = [f"{file} was not written by the conversion." for file in array.stray_files()]
        except SourceError as error:
            strays = [str(error)]
        for stray in strays:
            problems[path].append(((), stray))
    costs = ReadCosts(
        sum(array.index_nbytes for array in arrays.values()),
        max((2 * array.box_nbytes(array.chunks) for array in arrays.values()), default=0),
    )
    ledger.require(costs.total(1), f"verifying {store.location}")
    work = sum(array.file_count * array.box_nbytes(array.shards or ()) for array in arrays.values())
    with (
        ledger.reserve(partial(fit_reads, costs, cores=core_count())) as reads,
        progress_bar("Checking", work, progress) as advance,
        Workers(reads.threads) as workers,
    ):

        def check(path: str, file: Index) -> None:
            try:
                arrays[path].check_file(file)
            except SourceError as error:
                problems[path].append((file, str(error)))
            advance(arrays[path].box_nbytes(arrays[path].shards or ()))

        workers.run(partial(check, path, f) for path, a in arrays.items() for f in a.files())
    return {path: [text for _, text in sorted(problems[path])] for path in sorted(problems)}
