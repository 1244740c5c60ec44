"""Telling a store of ours that another program has added to from a copy that it has made.

Neither has the root's mark, and the arrays of both have their records.
"""

from contextlib import suppress
from math import prod

import zarr

from chunkflow.model.tree import child
from chunkflow.plans.regions import Shape, grid_index, grid_shape
from chunkflow.store.read.folder import Folder
from chunkflow.store.read.members import Member
from chunkflow.store.spec import shards
from chunkflow.store.spec.attributes import FORMAT_1_RECORD, RECORD
from chunkflow.store.spec.codecs import DamagedChunkError
from chunkflow.store.spec.format import record_in
from chunkflow.store.spec.stamps import CommitHistory

_MOST_TRIES = 3


def was_ours(folder: Folder, member: Member) -> bool:
    """Whether chunkflow wrote this very array. In format 1, a copy cannot be told from that."""
    if not isinstance(member, zarr.Array):
        return False
    if record_in(member.attrs, FORMAT_1_RECORD):
        return True
    if not member.shards or not (record := record_in(member.attrs, RECORD)):
        return False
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
