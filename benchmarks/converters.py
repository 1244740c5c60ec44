"""The converters that are compared. `model` is chunkflow's store of the same source."""

import json
import os
from collections import deque
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import chunkflow
from benchmarks.contenders import BUDGET
from benchmarks.workloads import opened

_IN_FLIGHT = 3


def chunkflow_convert(source: Path, target: Path, model: Path | None, **options: bool) -> None:
    chunkflow.convert(source, target, memory_budget=BUDGET, progress=False, **options)


def dask_convert(source: Path, target: Path, model: Path) -> None:
    import dask.array

    with opened(source) as columns:
        for name, column in columns.items():
            dask.array.from_array(column).to_zarr(str(target), component=name)


def tensorstore_convert(source: Path, target: Path, model: Path) -> None:
    """Read a shard and write it, with the model's layout and codecs. It flushes by default."""
    import tensorstore

    writes: deque[tensorstore.WriteFutures] = deque()
    with opened(source) as columns:
        for name, column in columns.items():
            metadata = json.loads((model / name / "zarr.json").read_text())
            place = {"driver": "file", "path": str(target / name)}
            spec = {"driver": "zarr3", "kvstore": place, "metadata": metadata}
            array = tensorstore.open(spec, create=True).result()
            step = array.chunk_layout.write_chunk.shape[0]
            for start in range(0, len(column), step):
                rows = slice(start, min(start + step, len(column)))
                values = column[rows]
                if len(writes) == _IN_FLIGHT:
                    writes.popleft().result()
                writes.append(
                    array[rows].write(values, can_reference_source_data_indefinitely=True)
                )
        for write in writes:
            write.result()


def copy_model(source: Path, target: Path, model: Path) -> None:
    """Only copy the finished store and flush it, which shows what the disk allows."""
    for file in filter(Path.is_file, model.rglob("*")):
        copy = target / file.relative_to(model)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as old, copy.open("wb") as new:
            os.sendfile(new.fileno(), old.fileno(), 0, file.stat().st_size)
            os.posix_fadvise(new.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # starts the writing
    os.sync()


CONVERTERS = {
    "chunkflow": chunkflow_convert,
    "Dask": dask_convert,
    "tensorstore": tensorstore_convert,
    "disk alone": copy_model,
    "packed": partial(chunkflow_convert, pack=True),
    "shuffled": partial(chunkflow_convert, shuffle=True),
}
_IMPORTS = {
    "Dask": ["dask.array", "distributed", "zarr", "zarrs"],
    "tensorstore": ["tensorstore"],
    "disk alone": [],
}
_OUR_IMPORTS = [
    "chunkflow.conversion.convert",
    "chunkflow.writing.convert",
    "chunkflow.formats.hdf5.source",
    "chunkflow.formats.numpy_files",
    "chunkflow.store.read.source",
]


def prepared(name: str) -> Callable[[Path, Path, Path | None], None]:
    """Import what a converter needs, so that none is timed importing."""
    for module in filter(find_spec, _IMPORTS.get(name, _OUR_IMPORTS)):
        import_module(module)
    return CONVERTERS[name]


def convert_copies(source: Path, target: Path, copies: int) -> None:
    """Make a store for the loaders, with the defaults."""
    with TemporaryDirectory(dir=source.parent) as folder:
        links = [Path(folder, f"{number}{source.suffix}") for number in range(1, copies)]
        for link in links:
            link.hardlink_to(source)
        chunkflow.convert([source, *links] if links else source, target, progress=False)
