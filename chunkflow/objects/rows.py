"""A saved root in a store: its specs as the rows of two arrays, the root's own last."""

import json
from typing import Any

from chunkflow.model.tree import OBJECTS
from chunkflow.objects.scalars import Spec
from chunkflow.store.packs import INDEX, VALUES, framed, unframed

COLUMNS = (f"{OBJECTS}/{INDEX}", f"{OBJECTS}/{VALUES}")
DEFAULT_ROOT = "data"


def to_row(spec: Spec) -> tuple[bytes, bytes]:
    blobs: list[bytes] = []

    def numbered(blob: bytes) -> dict[str, int]:
        blobs.append(blob)
        return {"blob": len(blobs) - 1}

    return json.dumps(spec, default=numbered, separators=(",", ":")).encode(), framed(blobs)


def from_row(text: bytes, values: bytes) -> Spec:
    # Each blob has four bytes for its length, and room for all would be made at once.
    if 4 * int.from_bytes(values[:4], "little") > len(values):
        raise ValueError("a row has fewer blobs than it counts")
    blobs = dict(enumerate(unframed(values)))

    def blob(mark: dict[str, Any]) -> bytes:
        if len(mark) != 1 or type(mark["blob"]) is not int:
            raise ValueError(f"{mark!r:.40} names no blob")
        return blobs.pop(mark["blob"])

    return json.loads(text, object_hook=blob)
