"""The loaders that are compared, each with the same memory. Each imports only what it needs."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import chunkflow
from benchmarks.workloads import Columns, column_names, opened

BUDGET = 256 * 2**20
WINDOW_NBYTES = 64 * 2**20
_RUN_NBYTES = 2**20
_PARTS = 8
DIRECT = "chunkflow, from the source"


def open_with_tensorstore(store: Path, names: list[str]) -> dict[str, Any]:
    import tensorstore

    def spec(name: str) -> dict:
        return {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(store / name)}}

    opening = {name: tensorstore.open(spec(name), recheck_cached=False) for name in names}
    return {name: future.result() for name, future in opening.items()}


def chunkflow_epoch(store: Path, source: Path, names: list[str], size: int) -> Iterable[Columns]:
    return chunkflow.open_dataset(store, memory_budget=BUDGET).batches(size, shuffle=True)


def ordered_epoch(store: Path, source: Path, names: list[str], size: int) -> Iterable[Columns]:
    return chunkflow.open_dataset(source, memory_budget=BUDGET).batches(size)


def tensorstore_epoch(store: Path, source: Path, names: list[str], size: int) -> Iterator[Columns]:
    yield from tensorstore_windows(open_with_tensorstore(store, names), size)


def tensorstore_windows(arrays: dict[str, Any], size: int) -> Iterator[Columns]:
    """One concatenated read for each window of shuffled chunks, with the next one in flight."""
    import tensorstore

    names = list(arrays)
    length = arrays[names[0]].shape[0]
    chunk_rows = min(array.chunk_layout.read_chunk.shape[0] for array in arrays.values())
    row_nbytes = sum(a.size // length * a.dtype.numpy_dtype.itemsize for a in arrays.values())
    random = np.random.default_rng(0)
    starts = random.permutation(np.arange(0, length, chunk_rows))
    windows = np.array_split(starts, -(-length * row_nbytes // WINDOW_NBYTES))

    def begin(window: np.ndarray) -> dict[str, tensorstore.Future]:
        pieces = [slice(start, min(start + chunk_rows, length)) for start in sorted(window)]
        return {
            name: tensorstore.concat([array[piece] for piece in pieces], axis=0).read()
            for name, array in arrays.items()
        }

    reading = begin(windows[0])
    for following in [*windows[1:], None]:
        window = {name: future.result() for name, future in reading.items()}
        reading = {} if following is None else begin(following)
        order = random.permutation(len(window[names[0]]))
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            yield {name: values.take(rows, axis=0) for name, values in window.items()}


def windows_epoch(store: Path, source: Path, names: list[str], size: int) -> Iterator[Columns]:
    """Read shuffled runs of the source's own chunks into a window, and shuffle that."""
    with opened(source) as columns:
        length, random = len(columns[names[0]]), np.random.default_rng(0)
        row_nbytes = sum(column.nbytes // length for column in columns.values())
        widest = max(columns.values(), key=lambda column: column.nbytes)
        grain = (getattr(widest, "chunks", None) or (1,))[0]
        run = grain * max(1, _RUN_NBYTES // (grain * row_nbytes))
        starts, count = (
            random.permutation(range(0, length, run)),
            WINDOW_NBYTES // (run * row_nbytes),
        )
        window = {n: np.empty((count * run, *c.shape[1:]), c.dtype) for n, c in columns.items()}
        for first in range(0, len(starts), count):
            held = 0
            for start in sorted(starts[first : first + count]):
                rows = min(run, length - start)
                for name, column in columns.items():
                    _read_into(window[name][held : held + rows], column, start)
                held += rows
            order = random.permutation(held)
            for start in range(0, held, size):
                yield {name: window[name].take(order[start : start + size], 0) for name in names}


def _read_into(out: np.ndarray, column: object, start: int) -> None:
    if isinstance(column, np.ndarray):
        out[...] = column[start : start + len(out)]
    else:
        column.read_direct(out, np.s_[start : start + len(out)])


def parts_epoch(store: Path, source: Path, names: list[str], size: int) -> Iterator[Columns]:
    """What people write by hand: read the source in parts and slice those, with no shuffle."""
    with opened(source) as columns:
        length = len(columns[names[0]])
        for number in range(_PARTS):
            rows = slice(number * length // _PARTS, (number + 1) * length // _PARTS)
            part = {name: np.require(columns[name][rows], requirements="OE") for name in names}
            for start in range(0, rows.stop - rows.start, size):
                yield {name: values[start : start + size] for name, values in part.items()}


def insitubatch_epoch(store: Path, source: Path, names: list[str], size: int) -> Iterator[Columns]:
    import insitubatch

    opened_store = insitubatch.obstore_store(store.as_uri())
    shapes = insitubatch.open_geometries(opened_store, variables=names)
    finest = min(shapes.values(), key=lambda shape: shape.chunks[0])
    # It reads and shuffles whole shards, and holds two blocks of them.
    shard_nbytes = sum(math.prod(shape.chunks) * shape.dtype.itemsize for shape in shapes.values())
    dataset = insitubatch.InSituDataset(
        opened_store,
        insitubatch.split_by_chunk(finest, fractions=(1.0, 0.0, 0.0)),
        geometries=dict(sorted(shapes.items(), key=lambda item: item[1].chunks[0])),
        batch_size=size,
        block_chunks=max(1, BUDGET // 2 // shard_nbytes),
    )
    return (batch.arrays for batch in dataset.train)


def annbatch_epoch(store: Path, source: Path, names: list[str], size: int) -> Iterator[Columns]:
    """It takes one matrix, with the labels in memory. Its makers advise the zarrs pipeline."""
    import annbatch
    import pandas as pd
    import zarr

    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        x, y = (zarr.open_array(store, path=name, mode="r") for name in names)
        # A window must hold whole batches.
        count = WINDOW_NBYTES // _RUN_NBYTES
        chunks = {
            "chunk_size": x.chunks[0] - x.chunks[0] % (size // count),
            "preload_nchunks": count,
        }
        loader = annbatch.Loader(batch_size=size, shuffle=True, to=None, **chunks)
        for batch in loader.add_datasets([x], [pd.DataFrame({"y": y[:]})]):
            yield {names[0]: batch["X"], names[1]: batch["obs"]["y"].to_numpy()}


LOADERS = {
    "chunkflow": chunkflow_epoch,
    DIRECT: ordered_epoch,
    "tensorstore": tensorstore_epoch,
    "h5py windows": windows_epoch,
    "memory map windows": windows_epoch,
    "insitubatch": insitubatch_epoch,
    "annbatch": annbatch_epoch,
    "parts": parts_epoch,
}


_IMPORTS = {
    "tensorstore": ["tensorstore"],
    "insitubatch": ["insitubatch", "obstore", "zarrs"],
    "annbatch": ["annbatch", "pandas", "zarrs"],
}


def prepared(name: str, store: Path, source: Path, size: int) -> Callable[[], Iterable[Columns]]:
    """Import what a loader needs, so that none is timed importing. Return what opens an epoch."""
    for module in _IMPORTS.get(name, ()):
        import_module(module)
    if name in ("chunkflow", DIRECT):  # each commit has its own modules, which opening imports
        chunkflow.open_dataset(source if name == DIRECT else store)
    return partial(LOADERS[name], store, source, column_names(source), size)


def shuffling_loaders(source: Path) -> list[str]:
    """Return the peers that are installed, and that can read this source's columns."""
    with opened(source) as columns:
        is_matrix = [column.ndim for column in columns.values()] == [2, 1]
    windows = "memory map windows" if source.suffix == ".npy" else "h5py windows"
    peers = ["annbatch"] if is_matrix else ["insitubatch"]
    return ["tensorstore", windows, *filter(find_spec, peers)]
