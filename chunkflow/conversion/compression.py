"""Choosing each array's codec from a sample of its values."""

import math
from collections.abc import Iterator

import numpy as np

from chunkflow.base.errors import DamageError, UsageError
from chunkflow.base.sizes import KiB, MiB
from chunkflow.model.arrays import Array
from chunkflow.model.assigned import ComputedArray
from chunkflow.model.fields import first_field
from chunkflow.model.forms import Values
from chunkflow.plans.regions import clip, grow
from chunkflow.store.spec.codecs import Codec

COMPRESSIONS = ("auto", "lz4", "zstd", "none")

_SAMPLE_NBYTES = 64 * KiB
_LARGEST_SAMPLED_GRAIN = 16 * MiB
_MOST_SAMPLED_CHUNKS = 256
_TOO_SMALL_TO_COMPRESS = KiB // 4
# Less than this saving is not worth decoding in every epoch.
_WORTHWHILE_RATIO = 1.15


def check_compression(compression: object) -> str:
    name = "none" if compression is None else str(compression).strip().lower()
    if name not in COMPRESSIONS:
        raise UsageError(
            f"compression must be one of {', '.join(COMPRESSIONS)}, not {compression!r}."
        )
    return name


def choose_codec(array: Array, compression: str, budget: int) -> Codec:
    if compression == "zstd":
        return Codec("zstd")
    if compression == "none" or (compression == "auto" and array.nbytes < _TOO_SMALL_TO_COMPRESS):
        return Codec()
    candidates = [Codec("blosc", shuffle=True), Codec("blosc")]
    grain_nbytes = math.prod(array.grain) * array.sizes.item_nbytes
    is_cheap = grain_nbytes <= _LARGEST_SAMPLED_GRAIN and array.scratch_nbytes <= budget
    is_cheap &= not isinstance(array, ComputedArray)  # a sample would be computed twice
    if array.nbytes < _SAMPLE_NBYTES or array.dtype.hasobject or not (is_cheap or array.is_stream):
        return candidates[0]
    items = max(1, _SAMPLE_NBYTES // array.sizes.item_nbytes)
    items = min(items, _MOST_SAMPLED_CHUNKS * math.prod(array.chunks or array.shape))
    places = 16 if array.nbytes > 256 * max(MiB, grain_nbytes) else 3
    if field := first_field(array):  # all fields take their sample from one band of records
        items, places = min(items, math.prod(field.band)), 1
    try:
        samples = _samples(array, items, places)
        values = np.concatenate([sample.reshape(-1) for sample in samples])
    except DamageError:  # copying will find it again, and report it
        return candidates[0]
    sizes = {codec: sum(map(len, codec.encode(values))) for codec in (*candidates, Codec())}
    best = min(candidates, key=sizes.__getitem__)
    gains = sizes[Codec()] >= _WORTHWHILE_RATIO * sizes[best]
    return best if gains or compression == "lz4" else Codec()


def _samples(array: Array, items: int, places: int) -> Iterator[Values]:
    """Read about `items` items at evenly spread places, decoding little else."""
    grain = clip(array.grain, array.shape)
    span = grow(grain, array.shape, items)
    box = grow((1,) * len(span), clip(span, array.shape), items)
    corners = {
        tuple(
            (n - 1) * place // max(1, places - 1) // step * step
            for n, step in zip(array.shape, span, strict=True)
        )
        for place in range(places)
    }
    for corner in sorted(corners):
        yield array.values(tuple(map(_bounded, corner, box, array.shape)))


def _bounded(start: int, count: int, length: int) -> slice:
    return slice(start, min(start + count, length))
