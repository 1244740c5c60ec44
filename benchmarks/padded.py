"""Padded batches of ragged rows, from chunkflow and from Hugging Face's datasets."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

import chunkflow
from benchmarks.contenders import BUDGET
from benchmarks.digests import Digest, digest
from benchmarks.trial import Trial, consume, measure, time_twice
from benchmarks.workloads import Columns

PEER = "Hugging Face datasets"
OURS = {"chunkflow": {}, "chunkflow with `bucket`": {"bucket": "tokens"}}
_WORKERS = 2


def write_arrow(store: Path, target: Path) -> None:
    import datasets
    import pyarrow as pa

    def table(rows: np.ndarray) -> pa.Table:
        return pa.table({"tokens": pa.array(rows, pa.list_(pa.int32()))})

    tables = (table(part.load()["tokens"]) for part in chunkflow.open_dataset(store).partitions())
    datasets.disable_progress_bars()
    datasets.Dataset(pa.concat_tables(tables), fingerprint="tokens").save_to_disk(target)


def _collate(batch: Columns) -> Columns:
    """Vectorised, and so quicker than a tokenizer's or `pad_sequence`."""
    lengths = np.fromiter(map(len, batch["tokens"]), np.int64)
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(mask.shape, np.int32)
    padded[mask] = np.concatenate(batch["tokens"])
    return {"tokens": padded, "tokens_mask": mask}


def _epoch(name: str, place: Path, size: int) -> Iterable[Columns]:
    if name in OURS:
        dataset = chunkflow.open_dataset(place, memory_budget=BUDGET)
        return dataset.batches(size, shuffle=True, pad=0, **OURS[name])
    import datasets
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    rows = datasets.load_from_disk(place).with_format("numpy", dtype=np.int32)
    sampler = BatchSampler(RandomSampler(rows), size, drop_last=False)
    workers = {"num_workers": _WORKERS, "multiprocessing_context": "fork"}
    return DataLoader(rows, batch_size=None, sampler=sampler, collate_fn=_collate, **workers)


def time_epoch(name: str, place: Path, size: int) -> Trial:
    if name in OURS:
        return time_twice(lambda: _epoch(name, place, size))
    _epoch(name, place, size)  # for its imports
    return Trial(measure(lambda: consume(_epoch(name, place, size))).seconds, 0)


def inspect_epoch(name: str, place: Path, size: int) -> tuple[Digest, float]:
    """Return the digest of the rows without their padding, and the share of that."""
    counts = np.zeros(2)

    def unpadded(batch: Columns) -> Columns:
        mask = batch["tokens_mask"]
        counts[:] += mask.sum(), mask.size
        rows = np.split(batch["tokens"][mask], mask.sum(axis=1).cumsum()[:-1])
        return {"tokens": np.fromiter(rows, object, len(rows))}

    return digest(map(unpadded, _epoch(name, place, size))), 1 - counts[0] / counts[1]
