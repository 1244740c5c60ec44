"""Telling one dataset from another, wherever each lies and without reading it all."""

import hashlib

import numpy as np

from chunkflow.loading.table import Table
from chunkflow.plans.regions import clip, grow
from chunkflow.plans.rows import Rows
from chunkflow.plans.weighting import Weights
from chunkflow.storage.arrays import Array
from chunkflow.storage.forms import Values

_SAMPLE_ITEMS = 4096


def fingerprint(table: Table, rows: Rows, weights: Weights | None) -> str:
    """Hash what an order depends on, and the start, middle and end of each column."""
    parts = [repr((table.chunk_rows, table.span)).encode(), _spelled(rows)]
    parts += [] if weights is None else [_as_bytes(weights)]
    for name, array in sorted(table.arrays.items()):
        parts += [repr((name, array.shape, array.form.name)).encode(), *_samples(array)]
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.hexdigest()


def _spelled(rows: Rows) -> bytes:
    if isinstance(rows, range):
        return repr((rows.start, len(rows), rows.step)).encode()
    return _as_bytes(rows)


def _samples(array: Array) -> list[bytes]:
    # Items of variable size may be huge, and a stream would be decoded up to each sample.
    items = 1 if array.dtype.hasobject else _SAMPLE_ITEMS
    box = clip(grow((1,) * len(array.shape), array.shape, items), array.shape)
    last = array.shape[0] - box[0]
    starts = [0] if array.is_stream else sorted({0, last // 2, last})
    regions = [
        (slice(start, start + box[0]), *map(slice, [0] * len(box), box[1:])) for start in starts
    ]
    return [_as_bytes(array.values(region)) for region in regions] if all(array.shape) else []


def _as_bytes(values: Values) -> bytes:
    if values.dtype.hasobject:
        return b"".join(values.flat)
    return np.asarray(values, values.dtype.newbyteorder("<")).tobytes()
