"""How arrays index or describe each other."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from chunkflow.base.sizes import MiB
from chunkflow.formats.meaning.units import scales_of
from chunkflow.model.arrays import Array, same_values
from chunkflow.model.forms import encode
from chunkflow.model.tree import Source
from chunkflow.plans.regions import Region, cells, clip, grow

_BLOCK_NBYTES = 8 * MiB
_WIDEST = {"i": np.int64, "u": np.int64, "f": np.float64}


def digest_below(source: Source, top: str) -> str | None:
    """Sum up the values of an array or a group, however wide the types that hold them."""
    paths = (
        [path for path in source.below(top) if path in source.arrays] if top in source.nodes else []
    )
    digest = hashlib.blake2b(digest_size=16)
    for path in paths:
        array, scales = source.arrays[path], scales_of(source.nodes[path])
        packing = [scales.get(name) for name in ("scale_factor", "add_offset")]
        digest.update(json.dumps([array.shape, packing]).encode())
        for region in _blocks(array, (1,) * len(array.shape)):
            values = array.values(region)
            if values.dtype.kind in "OSU":
                items = (encode(item) if isinstance(item, str) else item for item in values.flat)
                digest.update(b"".join(item + b"\0" for item in items))
            else:
                digest.update(values.astype(_WIDEST.get(values.dtype.kind, values.dtype)).tobytes())
    return digest.hexdigest() if paths else None


def digest_of_text(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def are_equal(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    for region in _blocks(first, clip(first.grain, first.shape)):
        one, other = first.values(region), second.values(region)
        if one.dtype.kind == other.dtype.kind in "SU":  # each is as wide as its longest
            is_same = bool((one == other).all())
        else:
            is_same = one.dtype == other.dtype and bool(same_values(one, other).all())
        if not is_same:
            return False
    return True


def _blocks(array: Array, grain: tuple[int, ...]) -> Iterator[Region]:
    yield from cells(
        array.shape, grow(grain, array.shape, _BLOCK_NBYTES // array.sizes.item_nbytes)
    )


class Need(NamedTuple):
    """Something that must be the same in two sources for an array to mean the same in both."""

    label: str
    path: str
    digest: Callable[[Source, str], str | None] = digest_below
    """Sums up what a source has at that path, if it has anything."""


@dataclass
class Relations:
    """What is known of some sources, by the paths of their arrays."""

    tables: set[str] = field(default_factory=set)
    """The arrays that describe all rows, as the names of classes do. They have no rows to move."""
    ties: dict[str, str] = field(default_factory=dict)
    """What each array is that holds only within its own source, as offsets do."""
    needs: dict[str, dict[str, Need]] = field(default_factory=lambda: defaultdict(dict))
    counts: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The lengths of the arrays on whose order each array counts."""

    def add_need(self, paths: Iterable[str], need: Need) -> None:
        for path in paths:
            self.needs[path][need.label] = need

    def add_tie(self, paths: Iterable[str], what: str, lengths: Iterable[int]) -> None:
        lengths = set(lengths)
        for path in paths:
            self.ties.setdefault(path, what)
            self.counts[path] |= lengths
