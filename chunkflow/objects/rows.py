"""A saved root in a store: its specs as the rows of two arrays, the root's own last."""

import json

from chunkflow.objects.scalars import Spec
from chunkflow.storage.packs import INDEX, OBJECTS, VALUES, framed, unframed

COLUMNS = (f"{OBJECTS}/{INDEX}", f"{OBJECTS}/{VALUES}")
DEFAULT_ROOT = "data"


def to_row(spec: Spec) -> tuple[bytes, bytes]:
    blobs: list[bytes] = []

    def numbered(blob: bytes) -> dict[str, int]:
        blobs.append(blob)
        return {"blob": len(blobs) - 1}

    return json.dumps(spec, default=numbered, separators=(",", ":")).encode(), framed(blobs)


def from_row(text: bytes, values: bytes) -> Spec:
    blobs = unframed(values)
    return json.loads(text, object_hook=lambda mark: blobs[mark["blob"]])
