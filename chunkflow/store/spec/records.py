"""What a record may hold, so that a forged one is refused as it is read. See docs/format.md."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Required, TypedDict

import msgspec

from chunkflow.base.errors import SourceError
from chunkflow.model.forms import Json, form_from_json

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Length = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
Name = Annotated[str, msgspec.Meta(pattern=r"^[^/]+$")]
Token = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}$")]
Patterns = Annotated[list[str], msgspec.Meta(min_length=1)]


class Dtype(TypedDict, total=False):
    """A type that NumPy has no string for."""

    ragged: "str | Dtype"
    shape: list[Count]
    terminated: str
    long_double: str
    mantissa_bits: int


class Note(TypedDict, total=False):
    """What plain JSON would lose of a value: its exact type, shape or bytes."""

    dtype: str | Dtype
    shape: list[Count] | None
    fields: dict[str, "Note"]
    base64: bytes
    # HDF5 decodes a type without being told its size, and reads at least a header.
    type: Annotated[bytes, msgspec.Meta(min_length=10)]
    enum: dict[str, int]
    named_type: str
    python_json: str


class Spelled(Note):
    """A value together with its note."""

    value: Any


class Hdf5(Note, total=False):
    """What `export` needs to make an HDF5 object as it was."""

    maxshape: list[Annotated[int, msgspec.Meta(ge=0)] | None]
    fill: Spelled
    chunks: list[Length]
    filters: list[str]
    comment: str
    axes: list[Count]


class Part(TypedDict, total=False):
    """What a later source of a join has at a path instead of the first one's."""

    attributes: dict[str, Spelled | None]
    value: Spelled


class Context(TypedDict, total=False):
    """The other nodes that give a node its meaning."""

    needs: dict[str, str]
    tie: str


class Described(TypedDict, total=False):
    """The keys that any node may have."""

    attributes: dict[str, Note]
    hdf5: Hdf5
    parts: dict[str, Part]
    context: Context


class Member(Described, total=False):
    """A node that Zarr has no place for, such as a link, as its group records it."""

    link: Literal["hard", "soft", "external"]
    target: str
    file: str
    kind: Literal["named type", "null dataset", "dimension"]
    shown: Json


class Sizes(TypedDict):
    """The bytes of strings or ragged items up to each of some rows."""

    rows: list[Count]
    totals: list[Count]


class Stamps(TypedDict):
    """The commits that an array's shards may come from, each with the rows that it had."""

    array: Token
    rows: dict[Token, Length]


class Record(Described, total=False):
    """What chunkflow keeps of an array or a group beside Zarr's own metadata."""

    name: Name
    dtype: str | Dtype
    written: list[tuple[Count, Count]]
    sizes: Sizes
    stamps: Stamps
    crc32c: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    order: list[str]
    members: dict[Name, Member]


class Join(TypedDict, total=False):
    """How several sources were joined into this store."""

    sort: bool | str | None
    stack: bool
    dimensions: list[str]
    repeated: list[str]
    starts: list[Annotated[list[Count], msgspec.Meta(min_length=2)]]


class Reading(TypedDict):
    """How the sources of a conversion were read."""

    decode: bool
    row_axis: int | str | dict[str, int | str]


class Joined(TypedDict):
    """One source of a join. Its further keys are those of a root."""

    name: str


class Mark(Record, total=False):
    """The record of a store's root, which also says how the store was made."""

    id: Required[str]
    user_block: bytes
    skipped: dict[str, str]
    selections: list[
        dict[Literal["include", "exclude", "gather", "gather_as", "source_index"], Patterns]
    ]
    pack: str
    columns: list[str]
    unlinked: Count
    shuffled: dict[str, int]
    sources: list[Joined]
    join: Join
    readings: list[Reading]
    rows: list[str]
    added: list[str]
    origin: str


def check(record: object, kind: type[Described]) -> None:
    """Raise a ValueError or a TypeError, unless a record has the form of its kind."""
    checked: Json = dict(msgspec.convert(record, kind))
    for selection in checked.get("selections", ()):
        ways = [selection.get("gather_as") == [way] for way in ("rows", "episodes")]
        if "gather" in selection and not (len(selection["gather"]) == 1 and any(ways)):
            raise ValueError("it does not say how groups were gathered")
    for note in _notes(checked):
        if "dtype" in note:
            form_from_json(note["dtype"])
        if sorted(note.get("axes", ())) != list(range(len(note.get("axes", ())))):
            raise ValueError("its axes are in no order")
        # HDF5's lengths are unsigned, and msgspec takes no bound beyond int64.
        if any((limit or 0) >= 2**64 for limit in note.get("maxshape", ())):
            raise ValueError("its maxshape is larger than HDF5 allows")


def _notes(record: Json) -> Iterator[Json]:
    yield from (record, record.get("hdf5", {}), *record.get("attributes", {}).values())
    for member in record.get("members", {}).values():
        yield from _notes(member)


@contextmanager
def refusing_malformed(location: object, path: str = "", remedy: str = "") -> Iterator[None]:
    """For a block that works from a record, and fails if that contradicts itself."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise SourceError(
            f"{location} is damaged: its record of /{path} is malformed ({error}). Restore it, or "
            f"convert the source again. {remedy}".rstrip()
        ) from error
