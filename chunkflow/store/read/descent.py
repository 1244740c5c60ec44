"""What is left of a store of ours that another program has added to, or of a copy that it has made.

Neither has the root's mark, and the arrays of both have their records.
"""

from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import zarr

from chunkflow.base.errors import DeniedError
from chunkflow.io.paths import is_zarr_node
from chunkflow.model.forms import Json
from chunkflow.model.tree import Leaf, Source, child, name_of, parent_of
from chunkflow.plans.regions import Shape, grid_index, grid_shape
from chunkflow.store.read.folder import Folder
from chunkflow.store.read.members import Member
from chunkflow.store.read.opening import has_recorded_type
from chunkflow.store.spec import records, shards
from chunkflow.store.spec.attributes import FORMAT_1_RECORD, RECORD, note_agrees
from chunkflow.store.spec.codecs import DamagedChunkError
from chunkflow.store.spec.format import METADATA, record_in
from chunkflow.store.spec.names import could_be_key
from chunkflow.store.spec.stamps import CommitHistory

_MOST_TRIES = 3
_OUR_BEGINNING = b'{"zarr_format": 3, "node_type": "array", '
"""Other programs spell an array's document otherwise, and leave it alone as they write values."""
_SOURCE_ROW, _ROWS_LOOKED_AT = "source_row", 4096


class Descent:
    """Says how much of its records still holds in a store without a mark."""

    def __init__(self, folder: Folder, members: dict[str, Member]) -> None:
        self._keys = set(members)
        self.is_amended = any(_was_ours(folder, member) for member in members.values())
        """Whether this is the very store that chunkflow wrote, and no copy."""
        self._is_whole = self.is_amended
        with suppress(DeniedError):  # the credentials may be for this prefix alone
            self._is_whole = self.is_amended and not is_zarr_node(folder.path.parent)

    def lasting(self, key: str, member: Any, shown: Json, record: Json) -> Json:
        """Return what fits. xarray also gives a record to arrays that it computes from its own."""
        kept: Json = {"attributes": record.get("attributes", {})}
        records.check(kept, records.Record)
        is_array = isinstance(member, zarr.Array)
        kept["attributes"] = {
            name: note
            for name, note in kept["attributes"].items()
            if name in shown or self.is_amended
            if note_agrees(name, note, shown, member.dtype if is_array else None)
        }
        names = {"name"} if self._has_name(key, record.get("name")) else set()
        if is_array:
            names |= {"is_shuffled", "is_episodes"}
            with suppress(LookupError, TypeError, ValueError):  # it may hold anything
                names |= {"dtype", "scalar"} if has_recorded_type(member, record) else set()
        elif self._is_whole:  # in a part of a store, links would lead elsewhere
            names |= {"compound", "order"}
            listed = dict(record.get("members", {}))
            kept["members"] = {n: listed[n] for n in listed if child(key, n) not in self._keys}
        return kept | {name: record[name] for name in names & record.keys()}

    def _has_name(self, key: str, name: object) -> bool:
        if not isinstance(name, str) or not could_be_key(name_of(key), name):
            return False
        return child(parent_of(key), name) not in self._keys


def unmark_sorted(source: Source) -> None:
    """Arrays that have been sorted by the rows of their source are no longer shuffled."""
    leaves = [node for node in source.nodes.values() if isinstance(node, Leaf) and node.is_shuffled]
    index = source.arrays.get(_SOURCE_ROW)
    if not leaves or index is None or (index.dtype.kind, len(index.shape)) != ("i", 1):
        return
    if (np.diff(index.values((slice(0, min(*index.shape, _ROWS_LOOKED_AT)),))) > 0).all():
        for leaf in leaves:
            leaf.is_shuffled = leaf.array.shape[:1] != index.shape


def _was_ours(folder: Folder, member: Member) -> bool:
    """Whether chunkflow wrote this very array. In format 1, a copy cannot be told from that."""
    if not isinstance(member, zarr.Array):
        return False
    if record_in(member.attrs, FORMAT_1_RECORD):
        return True
    if not member.shards or not (record := record_in(member.attrs, RECORD)):
        return False
    if (folder.path / child(member.path, METADATA)).read_bytes().startswith(_OUR_BEGINNING):
        return True
    try:
        history = CommitHistory.from_json(record["stamps"])
        if history.last[1] < min(member.shape[0], member.shards[0]):
            return True  # appending has rewritten the only shard that had a stamp
    except (LookupError, TypeError, ValueError, AttributeError):  # it may hold anything
        return False
    grid = grid_shape(member.shards, member.chunks)
    counts = grid_shape(member.shape, member.shards)
    for number in range(min(prod(counts), _MOST_TRIES)):
        key = child(member.path, member.metadata.encode_chunk_key(grid_index(number, counts)))
        # A shard may be lost, and a copy leaves out those of nothing but fill values.
        with suppress(FileNotFoundError):
            return _is_stamped(folder.end_of(key, shards.tail_nbytes(grid, True)), grid, history)
    return False


def _is_stamped(tail: bytes, grid: Shape, history: CommitHistory) -> bool:
    try:
        stamp = shards.parse_tail(tail, grid, is_stamped=True).stamp
    except DamagedChunkError:
        return False
    return stamp is not None and stamp.array == history.array
