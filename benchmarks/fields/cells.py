"""Batches of sparse cells, which are sorted by their label."""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse
import zarr

import chunkflow
from benchmarks.contenders import BUDGET
from benchmarks.fields import Batch

CELLS, GENES, VALUES, LABELS, BATCH = 500_000, 20_000, 1000, 50, 1024
_WRITTEN_AT_ONCE = 20_000
_ZARRS = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}


def write_source(path: Path, cells: int, genes: int = GENES, values: int = VALUES) -> None:
    random, step = np.random.default_rng(0), genes // values

    def rows(count: int) -> scipy.sparse.csr_matrix:
        indices = random.integers(0, step, (count, values), np.int32)
        indices += np.arange(0, genes, step, np.int32)
        data = np.floor(random.standard_exponential(count * values, np.float32) * 2) + 1
        offsets = np.arange(count + 1) * values
        return scipy.sparse.csr_matrix((data, indices.ravel(), offsets), (count, genes))

    labels = pd.Categorical.from_codes(
        np.arange(cells) * LABELS // cells, list(map(str, range(LABELS)))
    )
    obs = pd.DataFrame({"label": labels}, pd.Index(list(map(str, range(cells))), object))
    var = pd.DataFrame(index=pd.Index([f"gene{n}" for n in range(genes)], object))
    anndata.AnnData(obs=obs, var=var).write_h5ad(path)
    first, *others = np.diff(np.arange(0, cells, _WRITTEN_AT_ONCE), append=cells)
    with h5py.File(path, "a") as file:
        anndata.io.write_elem(file, "X", rows(first), dataset_kwargs={"indptr_dtype": "int64"})
        for count in others:
            anndata.io.sparse_dataset(file["X"]).append(rows(count))


def write(folder: Path, scale: float) -> None:
    write_source(source := folder / "cells.h5ad", int(CELLS * scale))
    chunkflow.convert(source, folder / "cells.zarr", decode=True)


def count(folder: Path) -> int:
    return len(chunkflow.open_dataset(folder / "cells.zarr", columns="obs/label", decode=True))


def _ours(name: str, folder: Path, *, dense: bool = False) -> Iterable[Batch]:
    ds = chunkflow.open_dataset(
        folder / name, columns=["X", "obs/label"], memory_budget=BUDGET, decode=True
    )
    return ds.batches(BATCH, shuffle=True, row_index="at", dense=dense)


def _annbatch(rows: int, runs: int, folder: Path, *, dense: bool = False) -> Iterator[Batch]:
    """It reads a store of its own making, with the labels in memory."""
    import annbatch

    with zarr.config.set(_ZARRS):
        if not (store := folder / "annbatch.zarr").exists():
            cells = anndata.read_h5ad(folder / "cells.h5ad")
            with warnings.catch_warnings(action="ignore"):
                annbatch.write_sharded(zarr.open_group(store), cells, n_obs_per_chunk=128)
        group = zarr.open_group(store, mode="r")
        labels = pd.DataFrame({"label": anndata.io.read_elem(group["obs/label"])})
        options = {"chunk_size": rows, "preload_nchunks": runs, "return_index": True, "to": None}
        loader = annbatch.Loader(batch_size=BATCH, shuffle=True, **options)
        for batch in loader.add_datasets([anndata.io.sparse_dataset(group["X"])], [labels]):
            matrix, codes = batch["X"], batch["obs"]["label"].cat.codes
            yield {
                "X": matrix.toarray() if dense else matrix,
                "obs/label": codes,
                "at": batch["index"],
            }


def _backed(folder: Path) -> Iterator[Batch]:
    cells = anndata.read_h5ad(folder / "cells.h5ad", backed="r")
    order, codes = (
        np.random.default_rng(0).permutation(len(cells)),
        cells.obs["label"].cat.codes.to_numpy(),
    )
    for start in range(0, len(order), BATCH):
        rows = np.sort(order[start : start + BATCH])
        yield {"X": cells.X[rows], "obs/label": codes[rows], "at": rows}


def check(folder: Path, batches: Iterable[Batch]) -> str:
    """Return the entropy of a batch's labels."""
    cells, entropies = anndata.read_h5ad(folder / "cells.h5ad", backed="r"), []
    for batch in batches:
        rows, found = np.asarray(batch["at"])[:32], batch["X"][:32]
        found = found.toarray() if scipy.sparse.issparse(found) else found
        np.testing.assert_array_equal(found, cells.X[rows].toarray())
        np.testing.assert_array_equal(
            batch["obs/label"], cells.obs["label"].cat.codes.to_numpy()[batch["at"]]
        )
        shares = np.unique(batch["obs/label"], return_counts=True)[1] / len(batch["at"])
        entropies.append(-(shares * np.log2(shares)).sum())
    return f"{np.mean(entropies):.2f}"


CONTENDERS = {
    "chunkflow": partial(_ours, "cells.zarr"),
    "chunkflow, from the source": partial(_ours, "cells.h5ad"),
    "annbatch, runs of 128": partial(_annbatch, 128, 64),
    "annbatch, runs of 64": partial(_annbatch, 64, 128),
    "annbatch, runs of 32": partial(_annbatch, 32, 256),
    "backed AnnData": _backed,
}
DENSE = {
    "chunkflow": partial(_ours, "cells.zarr", dense=True),
    "annbatch, runs of 128": partial(_annbatch, 128, 64, dense=True),
}
CONTENDERS |= {f"{name}, dense": epoch for name, epoch in DENSE.items()}
NEEDS = {name: "annbatch" for name in CONTENDERS if name.startswith("annbatch")}
