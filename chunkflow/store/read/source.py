"""Listing what a Zarr store holds, and refusing one that is not whole."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from chunkflow.base.errors import ChunkflowError, DeniedError, SourceError, warn
from chunkflow.base.limits import chunk_refusal, nesting_refusal
from chunkflow.base.patterns import lineage
from chunkflow.formats.numpy_files import NPY_COLUMN
from chunkflow.io.paths import AnyPath, is_zarr_node
from chunkflow.io.remote.service import Answer
from chunkflow.model.attributes import Attribute
from chunkflow.model.fields import numpy_nodes
from chunkflow.model.forms import Json, form_of
from chunkflow.model.tree import (
    Bare,
    Compound,
    Group,
    Leaf,
    Link,
    Node,
    Source,
    Unreadable,
    child,
    name_of,
    parent_of,
)
from chunkflow.store.packs import INDEX, Pack
from chunkflow.store.read.descent import Descent, unmark_sorted
from chunkflow.store.read.folder import Folder, LocalFolder
from chunkflow.store.read.members import Doubt, Member, find_members
from chunkflow.store.read.opening import open_array
from chunkflow.store.read.remote_folder import RemoteFolder
from chunkflow.store.spec import records
from chunkflow.store.spec.attributes import RECORD, decode_attributes
from chunkflow.store.spec.format import (
    METADATA,
    damaged_document,
    parse_document,
    read_document,
    record_in,
    record_name,
    sound_mark,
    unmarking,
)
from chunkflow.store.spec.names import unquoted
from chunkflow.transforms.episodes import episode_columns
from chunkflow.transforms.pruning import rooted_at

OUR_KIND = "chunkflow store"
_SOURCE_RECORD = (
    *("user_block", "selections", "skipped", "unlinked", "shuffled", "pack"),
    *("sources", "join", "readings", "rows", "added"),
)
_GONE_WITH_THE_ROOT = (
    "xarray drops this record as it adds to a store. Gone with it are the links in the root, the "
    "exact HDF5 types, and the arrays of a pack, which shows as its raw index and values"
)


def open_zarr(path: AnyPath, document: Answer | None = None, *, unpack: bool = True) -> Source:
    """Open a store, or a group or array inside one. A lone array is named like a `.npy` file's.

    `document` is that of a remote path, if it has just been read.
    """
    own_mark = document and sound_mark(path, parse_document(document.content, path))
    root, mark = (path, own_mark) if own_mark else _find_root(path)
    if not (mark and root == path) and not is_zarr_node(path):
        raise SourceError(
            f"{path} is a folder, but no Zarr store: it has no {METADATA}, .zgroup or .zarray. "
            "Name a file or store in it."
        )
    store_id = mark.get("id")
    if isinstance(root, Path):
        folder: Folder = LocalFolder(root, store_id)
    else:
        folder = RemoteFolder(root, store_id, document if own_mark else None)
    folder.pin()
    try:
        with warnings.catch_warnings():
            # zarr-python warns of types outside its specification and of stray files.
            warnings.simplefilter("ignore")
            members = find_members(folder)
            doubts = {k: each.reason for k, each in members.items() if isinstance(each, Doubt)}
            members = {key: each for key, each in members.items() if key not in doubts}
            descent = None if mark else Descent(folder, members)
            source = _list(folder, members, path, mark, unpack, descent)
    except ChunkflowError:
        raise
    except Exception as error:  # zarr-python has no one error for metadata that it cannot read
        raise SourceError(
            f"zarr-python cannot read the metadata of {path} ({error!r}). It is damaged, or needs "
            "a codec or a release of zarr that is not installed."
        ) from error
    skipped = {f"/{key}": reason for key, reason in doubts.items()}
    for label, reason in skipped.items():
        warn(f"Left out {label} of {path}: {reason}.")
    if descent and descent.is_amended:
        skipped[f"/@{RECORD}"] = _GONE_WITH_THE_ROOT
        warn(
            f"{path} has arrays that chunkflow wrote, but not the record of their store's root: "
            f"{_GONE_WITH_THE_ROOT}. It is read as ordinary Zarr, so a lost or misplaced file goes "
            "unnoticed. Convert it to a new store to have those checks again."
        )
    if descent:
        unmark_sorted(source)
        source.record |= {"skipped": skipped} if skipped else {}
    return source


def _find_root(path: AnyPath) -> tuple[AnyPath, Json]:
    """Return the chunkflow store around a path and its mark; for other stores, the path alone."""
    with suppress(DeniedError):  # the credentials may be for this prefix alone
        for folder in (path, *path.parents):
            if mark := sound_mark(folder, read_document(folder)):
                return folder, mark
            if folder != path and not is_zarr_node(folder):
                break
    return path, {}


def _list(
    folder: Folder,
    members: dict[str, Member],
    path: AnyPath,
    mark: Json,
    unpack: bool,
    descent: Descent | None,
) -> Source:
    top: Any = members[""]
    nodes: dict[str, Node] = {"": Group()}
    members = members if isinstance(top, zarr.Group) else {NPY_COLUMN: top}
    paths, own_name = {"": ""}, record_name({"attributes": dict(top.attrs)})
    remedy = unmarking(own_name) if mark and "checksum" not in mark else ""
    for key, member in sorted(members.items()):
        if isinstance(member, Node):
            paths[key] = child(paths[parent_of(key)], name_of(key))
            nodes[paths[key]] = member
            continue
        assert not isinstance(member, Doubt)
        shown = dict(member.attrs)
        name = own_name if mark else record_name({"attributes": shown})
        if (record := unquoted(record_in(shown, name))) is not None:
            del shown[name]
        elif mark and name in shown:
            raise damaged_document(folder.path)
        record = record or {}
        with records.refusing_malformed(folder.path, key, remedy):
            if descent and record:
                record = descent.lasting(key, member, shown, record)
            if record:
                records.check(record, records.Mark if mark and not key else records.Record)
            paths[key] = key and child(paths[parent_of(key)], record.get("name", name_of(key)))
            nodes |= _nodes(folder, paths[key], member, shown, record)
    source = Source(
        location=str(path),
        kind=OUR_KIND if mark else f"Zarr v{top.metadata.zarr_format}",
        nodes=nodes,
        files=[folder.path],
        handles=[folder],
        record={key: unquoted(mark[key]) for key in _SOURCE_RECORD if key in mark},
    )
    if "pack" in source.record and child(source.record["pack"], INDEX) not in source.arrays:
        raise damaged_document(folder.path)
    if "pack" in source.record and (unpack or path != folder.path):
        source = Pack(source).unpacked()
    if path == folder.path:
        return source
    inside = paths[_key_of(path, folder.path)]
    columns = episode_columns(source, source.arrays.keys() & source.below(inside))
    outer = [
        n for p in columns if inside not in lineage(p) and isinstance(n := source.nodes[p], Leaf)
    ]
    source = replace(source, outer_episodes=outer)
    if inside in source.arrays:
        return replace(source, nodes={"": Group(), NPY_COLUMN: source.nodes[inside]}, record={})
    return replace(source, nodes=rooted_at(source, inside), record={})


def _key_of(path: AnyPath, root: AnyPath) -> str:
    return "" if path == root else child(_key_of(path.parent, root), path.name)


def _nodes(folder: Folder, path: str, item: Any, shown: Json, record: Json) -> dict[str, Node]:
    nodes: dict[str, Node]
    if isinstance(item, zarr.Group):
        nodes = {path: (Compound if record.get("compound") else Group)(order=record.get("order"))}
        for name, entry in record.get("members", {}).items():
            nodes[child(path, name)] = _member(entry)
        _describe(nodes[path], shown, record, None)
        return nodes
    if reason := chunk_refusal(math.prod(item.chunks) * item.dtype.itemsize):
        return {path: Unreadable(reason=reason)}
    nodes = numpy_nodes(path, open_array(folder, path, item, record), item.dtype)
    if isinstance(leaf := nodes[path], Leaf):
        leaf.is_shuffled, leaf.is_episodes = "is_shuffled" in record, "is_episodes" in record
    is_from_xarray = not folder.store_id and shown.pop("_ARRAY_DIMENSIONS", None) is not None
    _describe(nodes[path], shown, record, item.dtype)
    is_masked = is_from_xarray and item.metadata.zarr_format == 2 and item.fill_value is not None
    if is_masked and item.dtype.kind in "iuf":  # that is what xarray means by a fill value there
        mask = Attribute.of(
            form_of(item.dtype), np.array(item.fill_value, form_of(item.dtype).dtype)
        )
        nodes[path].attributes.setdefault("_FillValue", mask)
    return nodes


def _member(entry: Json) -> Node:
    if "link" in entry:
        return Link(kind=entry["link"], target=entry["target"], file=entry.get("file"))
    _describe(bare := Bare(kind=entry["kind"]), entry["shown"], entry, None)
    return bare


def _describe(
    node: Node, shown: Mapping[str, Any], record: Json, dtype: np.dtype[Any] | None
) -> None:
    node.lost_attributes = {n: why for n in shown if (why := nesting_refusal(shown[n]))}
    shown = {name: shown[name] for name in shown if name not in node.lost_attributes}
    node.attributes = decode_attributes(shown, record.get("attributes", {}), dtype)
    node.hdf5 |= record.get("hdf5", {})
    node.parts, node.context = record.get("parts", {}), record.get("context", {})
