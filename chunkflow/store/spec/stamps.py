"""How a shard proves its store, array, position and commit. docs/format.md specifies it."""

import hashlib
import struct
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Self

from chunkflow.model.arrays import Buffer
from chunkflow.model.forms import Json
from chunkflow.plans.regions import Index
from chunkflow.store.spec.codecs import DamagedChunkError

_FIELDS = struct.Struct("<6Q")
STAMP_NBYTES = _FIELDS.size


class Stamp(NamedTuple):
    """What a shard says of itself. Each opening of a store for writing has a random token."""

    array: int
    position: int
    token: int
    rows: int
    """The row of the array at which the shard's values end."""
    base_token: int
    base_rows: int
    """With `base_token`, the array's last commit before that opening."""

    @classmethod
    def unpack(cls, stored: Buffer) -> Self:
        return cls(*_FIELDS.unpack(stored))

    def pack(self) -> bytes:
        return _FIELDS.pack(*self)


StampCheck = Callable[[Stamp], None]
"""Raises a `DamagedChunkError` for a stamp that does not belong."""


class CommitHistory(NamedTuple):
    """What an array's record says of its shards."""

    array: int
    rows: Mapping[int, int]
    """By token, the length at which each opening that added rows has left the array."""

    @classmethod
    def from_json(cls, stamps: Json) -> Self:
        rows = {int(token, 16): rows for token, rows in stamps["rows"].items()}
        return cls(int(stamps["array"], 16), rows)

    def to_json(self) -> Json:
        rows = {f"{token:016x}": rows for token, rows in self.rows.items()}
        return {"array": f"{self.array:016x}", "rows": rows}

    @property
    def last(self) -> tuple[int, int]:
        """The token and the rows of the last commit."""
        return max(self.rows.items(), key=lambda commit: commit[1], default=(0, 0))

    def leads_to(self, later: "CommitHistory") -> bool:
        """Two copies of a store may each have taken other rows."""
        token, rows = self.last
        return later.array == self.array and later.rows.get(token, 0) >= rows

    def admits(self, stamp: Stamp, rows: int) -> bool:
        """Whether a shard has the committed values up to a row, whatever follows them."""
        commits = (stamp.token, stamp.rows), (stamp.base_token, min(stamp.base_rows, stamp.rows))
        return any(min(held, self.rows.get(token, 0)) >= rows for token, held in commits)

    def require(self, position: Index, rows: int, stamp: Stamp) -> None:
        if stamp.array != self.array:
            raise DamagedChunkError("it belongs to another store or array")
        if stamp.position != _position(position):
            raise DamagedChunkError("it belongs at another position in its array")
        if not self.admits(stamp, rows):
            raise DamagedChunkError("it is from an earlier commit, or another copy of the store")


class Stamper(NamedTuple):
    """Stamps the shards that one opening writes for one array."""

    base: CommitHistory
    token: int

    def history(self, rows: int) -> CommitHistory:
        """Return the array's, once it has so many rows."""
        added = {self.token: rows} if rows > self.base.last[1] else {}
        return CommitHistory(self.base.array, {**self.base.rows, **added})

    def stamp(self, position: Index, rows: int) -> Stamp:
        return Stamp(self.base.array, _position(position), self.token, rows, *self.base.last)

    def check(self, position: Index, rows: int) -> StampCheck:
        return partial(self.history(rows).require, position, rows)


class WriterOpening(NamedTuple):
    """A conversion with its resumptions, or the life of one writer."""

    store_id: str
    name: str

    def stamper(self, key: str, base: CommitHistory | None = None) -> Stamper:
        """`base` is the history of an array that is there already."""
        return Stamper(
            base or CommitHistory(_hashed(f"{self.store_id}/{key}"), {}), _hashed(self.name)
        )


def _position(index: Index) -> int:
    return _hashed("/".join(map(str, index)))


def _hashed(text: str) -> int:
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], "little")
