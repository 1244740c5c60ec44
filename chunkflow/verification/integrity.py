"""Checks of a store against itself."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

from chunkflow.base.errors import SourceError
from chunkflow.model.tree import Source
from chunkflow.plans.regions import Index
from chunkflow.plans.working_set import ReadCosts
from chunkflow.store.read.direct import DirectArray
from chunkflow.store.spec import format
from chunkflow.store.write.amendment import SETTLING
from chunkflow.verification.resources import Resources


def check_metadata(store: Source) -> Iterator[str]:
    """The root's checksum covers its copy of every document, and each must equal that copy."""
    (folder,) = store.files
    root = format.read_document(folder) or {}
    if "checksum" not in (mark := format.root_mark(root) or {}):  # opening has tested it
        yield f"{folder / format.METADATA} was damaged or edited: it has lost its checksum."
        return
    if SETTLING in mark:
        return  # a writer was stopped in a commit, and the next one will complete it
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


def check_files(store: Source, resources: Resources) -> dict[str, list[str]]:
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
        max((array.check_nbytes for array in arrays.values()), default=0),
    )
    work = sum(
        array.file_count * array.sizes.box_nbytes(array.shards or ()) for array in arrays.values()
    )
    files = [(path, file) for path, array in arrays.items() for file in array.files()]
    with (
        resources.running(f"verifying {store.location}", costs, store.files, "Checking", work) as (
            _,
            executor,
            advance,
        ),
        closing(executor.map(_check_file, arrays, files)) as faults,
    ):
        for (path, file), fault in zip(files, faults, strict=True):
            if fault and resources.connection:  # it may be that of a worker, and not of the store
                fault = _check_file(arrays, (path, file))
            if fault:
                problems[path].append((file, fault))
            advance(arrays[path].sizes.box_nbytes(arrays[path].shards or ()))
    return {path: [text for _, text in sorted(problems[path])] for path in sorted(problems)}


def _check_file(arrays: dict[str, DirectArray], task: tuple[str, Index]) -> str | None:
    try:
        arrays[task[0]].check_file(task[1])
    except SourceError as error:
        return str(error)
    return None
