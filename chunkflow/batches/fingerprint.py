"""Telling one dataset from another, wherever each lies and without reading it all."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from chunkflow.base.sizes import KiB
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Values
from chunkflow.model.sampled import sampled_pieces
from chunkflow.plans.regions import clip, grow, strips
from chunkflow.plans.rows import Rows, as_array
from chunkflow.plans.weighting import Weights
from chunkflow.reading.table import Table

_SAMPLE_NBYTES = 256 * KiB


def fingerprint(
    table: Table, rows: Rows, weights: Weights | None, settings: Mapping[str, object]
) -> str:
    """Hash what an order depends on, and the start, middle and end of each column."""
    digest = hashlib.blake2b(digest_size=16)

    def add(*parts: bytes) -> None:
        for part in parts:
            digest.update(len(part).to_bytes(8, "little"))
            digest.update(part)

    def add_numbers(numbers: Iterable[Values]) -> None:
        """Add one part, of 8 bytes for each row."""
        digest.update((8 * len(rows)).to_bytes(8, "little"))
        for strip in numbers:
            digest.update(_as_bytes(strip))

    add(repr((table.chunk_rows, table.span)).encode())
    if isinstance(rows, range):
        add(repr((rows.start, len(rows), rows.step)).encode())
    else:
        add_numbers(as_array(rows[strip]) for strip in strips(len(rows)))
    if weights is not None:
        add_numbers(weights[strip] for strip in strips(len(rows)))
    for name, array in sorted(table.arrays.items()):
        add(repr((name, array.shape, array.form.name)).encode(), *_samples(array))
        add(*(repr(piece.recipe).encode() for piece in sampled_pieces(array)))
    if settings:
        add(repr(sorted(settings.items())).encode())
    return digest.hexdigest()


def _samples(array: Array) -> list[bytes]:
    # Items of variable size may be huge, and a stream would be decoded up to each sample.
    items = 1 if array.dtype.hasobject else _SAMPLE_NBYTES // array.dtype.itemsize
    rows, *box = clip(grow((1,) * len(array.shape), array.shape, items), array.shape)
    last = array.shape[0] - rows
    starts = [0] if array.is_stream else sorted({0, last // 2, last})
    # The edges of large rows, such as images, are often blank.
    middle = [slice((n - k) // 2, (n + k) // 2) for n, k in zip(array.shape[1:], box, strict=True)]
    regions = [(slice(start, start + rows), *middle) for start in starts]
    return [_as_bytes(array.values(region)) for region in regions] if all(array.shape) else []


def _as_bytes(values: Values) -> bytes:
    if values.dtype.hasobject:
        return b"".join(values.flat)
    return np.asarray(values, values.dtype.newbyteorder("<")).tobytes()
