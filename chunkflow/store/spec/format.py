"""The keys of a chunkflow store, and the mark at its root. docs/format.md specifies them."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeGuard

from chunkflow.base.errors import SourceError
from chunkflow.io.paths import AnyPath
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Json
from chunkflow.store.spec.attributes import FORMAT_1_RECORD, RECORD, RECORD_NAMES
from chunkflow.store.spec.names import is_key

FORMAT_VERSION = 2
METADATA = "zarr.json"
BEGUN = "begun"
"""In a root's record: the keys below which a writer has left files that the store does not use."""
_MANY_ARRAYS = 256
NODE_NAMES = frozenset({METADATA, ".zarray", ".zgroup"})
METADATA_NAMES = NODE_NAMES | {".zattrs", ".zmetadata"}
CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")
LITTER = (".DS_Store", "Thumbs.db")
"""What desktops leave in any folder."""


def shard_key(key: str, separator: str, array: Array, index: Sequence[int]) -> str:
    is_variable_scalar = array.dtype.hasobject and not array.shape
    steps = (*index, *[0 for _ in byte_axis(array)])
    return f"{key}/" + separator.join(["0" if is_variable_scalar else "c", *map(str, steps)])


def key_separator(array_count: int) -> str:
    """With "/", each axis costs a folder, which doubles the time and space of a small array."""
    return "." if array_count > _MANY_ARRAYS else "/"


def byte_axis(array: Array) -> tuple[int, ...]:
    """Raw items are stored as uint8 along a last axis, as no other form suits every reader."""
    return (array.dtype.itemsize,) if array.dtype.kind == "V" else ()


def has_zarr_fill(array: Array) -> bool:
    """Whether Zarr can say the fill value, without which every chunk has to be written."""
    return not byte_axis(array) or len(set(array.fill.tobytes())) == 1


def group_document(attributes: Json) -> Json:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def record_name(document: Json) -> str:
    names = document.get("attributes", {}).keys()
    return FORMAT_1_RECORD if FORMAT_1_RECORD in names and RECORD not in names else RECORD


def record_in(attributes: Mapping[str, object], name: str) -> Json | None:
    """Return a node's record, unless it has none or that is no JSON object."""
    record = attributes.get(name)
    if name == RECORD and isinstance(record, str):
        with suppress(ValueError, RecursionError):
            record = json.loads(record)
    return record if isinstance(record, dict) else None


def as_stored(documents: Mapping[str, Json], name: str = RECORD) -> dict[str, Json]:
    """Name the records. An array's becomes text, as xarray could not save an object again."""

    def stored(document: Json) -> Json:
        attributes = dict(document["attributes"])
        if (record := attributes.pop(RECORD, None)) is not None:
            is_text = name == RECORD and document.get("node_type") == "array"
            attributes[name] = serialize(record).decode() if is_text else record
        return document | {"attributes": attributes}

    return {key: stored(document) for key, document in documents.items()}


def documents_in(root: Json) -> dict[str, Json]:
    """Return those of a finished store by key, as they were before `as_stored`."""
    name, own = record_name(root), dict(root)

    def parsed(document: Json) -> Json:
        attributes = dict(document.get("attributes", {}))
        if (record := record_in(attributes, name)) is not None:
            del attributes[name]
            attributes[RECORD] = record
        return document | {"attributes": attributes}

    copies = own.pop("consolidated_metadata")["metadata"]
    return {key: parsed(document) for key, document in {"": own, **copies}.items()}


def root_document(documents: Mapping[str, Json], mark: Json) -> Json:
    """Return the root's document, with the store's mark and a copy of every other document."""
    attributes, name = documents[""]["attributes"], record_name(documents[""])
    record = {"version": FORMAT_VERSION, **attributes.get(name, {}), **mark}
    document = group_document({**attributes, name: record})
    if mark["finished"]:
        # zarr-python loses members unless those of one group stand together.
        keys = sorted(filter(None, documents), key=lambda key: (key.count("/"), key.split("/")))
        copies = {key: documents[key] for key in keys}
        listed = {"kind": "inline", "must_understand": False, "metadata": copies}
        document["consolidated_metadata"] = listed
        record["checksum"] = metadata_checksum(document)
    return document


def metadata_checksum(root: Json) -> str:
    name = record_name(root)
    record = {**root["attributes"][name], "checksum": ""}
    return digest({**root, "attributes": {**root["attributes"], name: record}})


def digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def serialize(document: Json) -> bytes:
    return json.dumps(document, allow_nan=False, ensure_ascii=False).encode()


def read_document(folder: AnyPath) -> Json | None:
    """Return the Zarr v3 document of a folder, or None if it has none."""
    try:
        return parse_document((folder / METADATA).read_bytes(), folder)
    except (FileNotFoundError, NotADirectoryError):
        return None


def parse_document(content: bytes, folder: AnyPath) -> Json:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        document = None
    if not _is_document(document):
        raise damaged_document(folder)
    return document


def _is_document(value: object) -> TypeGuard[Json]:
    return isinstance(value, dict) and isinstance(value.get("attributes", {}), dict)


def root_mark(document: Json | None) -> Json | None:
    """Return the record that marks the root of a chunkflow store, if this is one."""
    record = (document or {}).get("attributes", {}).get(record_name(document or {}))
    return record if isinstance(record, dict) and "version" in record else None


def sound_mark(folder: AnyPath, document: Json | None) -> Json | None:
    """Return that record, and refuse a root that is damaged, unfinished or of a later format."""
    file, mark = folder / METADATA, root_mark(document)
    if document is None or mark is None:
        # A flipped bit must not make it pass for another program's store, which has no checks.
        if _has_a_torn_mark(document or {}):
            raise damaged_document(folder)
        return None
    require_our_format(folder, mark)
    if mark.get("finished") is False:
        raise SourceError(
            f"{folder} is unfinished: it is still being written, or that was stopped. "
            "Wait for it, or run it again."
        )
    if not document.get("consolidated_metadata"):
        raise SourceError(f"{damaged_document(folder)} {unmarking(record_name(document))}")
    if not _is_well_formed(document, mark):
        raise damaged_document(folder)
    if "checksum" in mark and mark["checksum"] != metadata_checksum(document):
        raise SourceError(
            f"{file} was damaged or edited after it was written. Restore it. If the edit is "
            f'yours, delete "checksum" from its {record_name(document)} attribute; or that whole '
            "attribute, if another program has copied, lengthened or written arrays."
        )
    return mark


def unmarking(name: str) -> str:
    return (
        f"If another program has copied, lengthened or written its arrays, delete {name} from the "
        "store's own attributes."
    )


def require_our_format(folder: AnyPath, mark: Json) -> None:
    if mark["version"] not in range(1, FORMAT_VERSION + 1):
        raise SourceError(
            f"{folder / METADATA} says store format {mark['version']!r:.20}, and this chunkflow "
            f"reads formats up to {FORMAT_VERSION}. Upgrade chunkflow."
        )


def _has_a_torn_mark(document: Json) -> bool:
    values = [*document.values(), *document.get("attributes", {}).values()]
    records = [*values, *(v.get(n) for v in values if isinstance(v, dict) for n in RECORD_NAMES)]
    return any(isinstance(r, dict) and r.keys() >= {"id", "finished", "job"} for r in records)


def _is_well_formed(root: Json, mark: Json) -> bool:
    """Files are written and deleted by these keys, so none may lead out of the store."""
    match root.get("consolidated_metadata"), mark.get(BEGUN, []), mark.get("id"):
        case {"metadata": dict(copies)}, list(begun), str():
            return (
                mark.get("finished") is True
                and all(map(is_key, [*copies, *begun]))
                and all(map(_is_document, copies.values()))
            )
    return False


def damaged_document(folder: AnyPath) -> SourceError:
    return SourceError(f"{folder / METADATA} is damaged. Restore it, or convert the source again.")


def read_root_mark(folder: AnyPath) -> Json | None:
    return root_mark(read_document(folder))


def stand_ins(path: Path) -> tuple[Path, Path]:
    """Return where a store's replacement is built, and where the store goes as they are swapped."""
    return path.parent / f".{path.name}.chunkflow-new", path.parent / f".{path.name}.chunkflow-old"


def is_array(folder: AnyPath) -> bool:
    try:
        document = read_document(folder) or {}
    except SourceError:
        return True
    return document.get("node_type") == "array" or (folder / ".zarray").is_file()
