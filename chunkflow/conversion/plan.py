"""Everything that a conversion will do, settled before anything is written."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from chunkflow.base.workers import core_count
from chunkflow.conversion.array_plan import ArrayPlan, plan_array
from chunkflow.conversion.bundles import Bundle, bundles_of
from chunkflow.conversion.compression import choose_codec
from chunkflow.io.paths import canonical_name, fingerprint
from chunkflow.memory.ledger import Ledger
from chunkflow.model.arrays import Array, allocated_boxes, footprint
from chunkflow.model.fields import families, sharing
from chunkflow.model.tree import Source
from chunkflow.plans.coverage import is_scattered
from chunkflow.plans.layout import Footprint, Layout, Wish, choose_layouts
from chunkflow.plans.working_set import most_threads
from chunkflow.store.spec.codecs import Codec
from chunkflow.store.spec.format import FORMAT_VERSION, digest, key_separator
from chunkflow.store.spec.names import store_keys
from chunkflow.store.spec.stamps import CommitHistory
from chunkflow.store.write.target import ConversionIdentity
from chunkflow.transforms.reordered import SpilledArray


class Settled(NamedTuple):
    """What is no longer open to choice, for an array at a key that a store has already."""

    separator: str
    layout: Layout | None = None
    codec: Codec | None = None
    first_row: int = 0
    history: CommitHistory | None = None


@dataclass(frozen=True)
class ConversionPlan:
    """The arrays to write, in bundles, with the threads and memory that this takes."""

    source: Source
    keys: dict[str, str]
    bundles: list[Bundle]
    threads: int
    nbytes: int
    """The most memory that the conversion holds."""
    task_nbytes: int

    @cached_property
    def arrays(self) -> list[ArrayPlan]:
        by_path = {each.path: each for bundle in self.bundles for each in bundle.arrays}
        return [by_path[path] for path in self.source.arrays]

    def job(self) -> ConversionIdentity:
        files, order = self.source.files, self.source.record.get("shuffled")
        options: list[object] = [
            (each.path, each.key, each.layout, each.codec.compressor, each.codec.shuffle)
            for each in self.arrays
        ]
        options += self.source.record.get("readings", [])  # a square array keeps its layout
        return ConversionIdentity(
            sources=digest(list(map(canonical_name, files))),
            contents=digest([FORMAT_VERSION, *map(fingerprint, files)]),
            options=digest([self.source.location, list(self.keys.values()), options, order]),
        )


def plan_conversion(
    source: Source,
    chunks: Mapping[str, Wish],
    shards: Mapping[str, Wish],
    compression: str,
    ledger: Ledger,
    *,
    uploads: bool,
    keys: dict[str, str] | None = None,
    settled: Mapping[str, Settled] | None = None,
) -> ConversionPlan:
    arrays, keys = source.arrays, keys or store_keys(source)
    layouts = choose_layouts({path: _for_layout(a) for path, a in arrays.items()}, chunks, shards)
    indexes = sum(array.index_nbytes for array in arrays.values())
    room, separator = ledger.limit - indexes, key_separator(len(arrays))

    def plan(paths: list[str]) -> Iterator[ArrayPlan]:
        for path, sampled in zip(paths, sharing(arrays[path] for path in paths), strict=True):
            own = (settled or {}).get(path, Settled(separator))
            codec = own.codec or choose_codec(_as_stored(sampled), compression, room)
            layout = own.layout or layouts[path]
            made = plan_array(path, keys[path], own.separator, arrays[path], layout, codec, room)
            yield replace(made, first_row=own.first_row, history=own.history)

    bundles = [
        bundle for paths in families(arrays) for bundle in bundles_of(list(plan(paths)), room)
    ]

    def nbytes_of(bundle: Bundle) -> int:
        return bundle.task_nbytes + bundle.download_nbytes + uploads * bundle.upload_nbytes

    largest = max(bundles, key=nbytes_of, default=None)
    task_nbytes = nbytes_of(largest) if largest else 0
    if largest:
        remedy = " Or choose smaller shards, as each is uploaded whole." * uploads
        ledger.require(indexes + task_nbytes, f"converting {largest.arrays[0].path!r}", remedy)
    is_remote = uploads or any(array.is_remote for array in arrays.values())
    threads = min(most_threads(core_count(), is_remote), room // max(1, task_nbytes))
    return ConversionPlan(
        source, keys, bundles, threads, indexes + threads * task_nbytes, task_nbytes
    )


def _as_stored(array: Array) -> Array:
    return array.sample if isinstance(array, SpilledArray) else array


def _for_layout(array: Array) -> Footprint:
    if not is_scattered(allocated_boxes(array), array.shape):
        return footprint(array)
    return replace(footprint(array), grain=array.chunks or array.grain, is_scattered=True)
