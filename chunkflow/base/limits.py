"""The most that chunkflow takes of a source. docs/limits.md states them."""

from chunkflow.base.errors import SourceError
from chunkflow.base.sizes import GiB, MiB, format_size

# Python's own functions for folders recurse, and Linux takes paths of up to 4,096 bytes.
MOST_NAMES, MOST_PATH_NBYTES = 200, 3000
MOST_NESTING = 100
MOST_OBJECTS = 5_000_000
MOST_ATTRIBUTE_NBYTES = 16 * MiB
MOST_CHUNK_NBYTES = 4 * GiB
# Blosc takes less than 2 GiB at once.
MOST_WRITTEN_CHUNK_NBYTES = GiB


def path_refusal(path: str) -> str | None:
    names = path.encode(errors="surrogateescape").split(b"/")
    nbytes = sum(1 + min(255, len(name)) for name in names)  # a longer name is cut short
    if len(names) <= MOST_NAMES and nbytes <= MOST_PATH_NBYTES:
        return None
    return (
        f"its path has over {MOST_NAMES} names or {MOST_PATH_NBYTES:,} bytes, too many for a file "
        "system"
    )


def chunk_refusal(nbytes: int) -> str | None:
    if nbytes <= MOST_CHUNK_NBYTES:
        return None
    return (
        f"each of its chunks takes {format_size(nbytes)}, and the limit is "
        f"{format_size(MOST_CHUNK_NBYTES)}; write it again in smaller ones"
    )


def attribute_refusal(nbytes: int) -> str | None:
    if nbytes <= MOST_ATTRIBUTE_NBYTES:
        return None
    return (
        f"it takes {format_size(nbytes)}, and the limit for an attribute is "
        f"{format_size(MOST_ATTRIBUTE_NBYTES)}; make it a dataset"
    )


def nesting_refusal(value: object) -> str | None:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        holders = [item for item in level if isinstance(item, list | tuple | dict)]
        if not holders:
            return None
        level = [x for item in holders for x in (item.values() if isinstance(item, dict) else item)]
    return f"it is nested over {MOST_NESTING} deep"


def require_few_objects(count: int, location: object) -> None:
    if count > MOST_OBJECTS:
        raise SourceError(
            f"{location} has over {MOST_OBJECTS:,} groups, arrays and links, which is the limit. "
            "Divide it, or read it a group at a time with open_mapping."
        )
