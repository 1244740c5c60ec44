"""Finding every group and array of a store, also those that zarr-python passes over."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import zarr

from chunkflow.base.errors import RemoteError, SourceError
from chunkflow.base.limits import path_refusal
from chunkflow.base.patterns import lineage
from chunkflow.model.tree import Group, Unreadable, child, name_of, parent_of
from chunkflow.store.read.folder import Folder
from chunkflow.store.spec.format import (
    CHUNK_NAME,
    LITTER,
    METADATA,
    METADATA_NAMES,
    NODE_NAMES,
    is_array,
)


class Doubt(NamedTuple):
    """A file that may be a chunk of an array without metadata, or anything else."""

    reason: str


Member: TypeAlias = "zarr.Group | zarr.Array[Any] | Group | Unreadable | Doubt"
"""A `Group` stands for a plain folder that has others below it."""

_NO_MEMBERS = {*METADATA_NAMES, *LITTER, ".git"}
_DOUBT = (
    "it is named like a chunk, but belongs to no array. If an array there has lost its metadata, "
    "restore that; if not, move such files out of the store"
)
_V3_CHUNK_KEY = re.compile(r".*/c([./][0-9]+)+")


def find_members(folder: Folder) -> dict[str, Member]:
    """Return them by key. That of the store's own group or array is empty."""
    store = folder.for_zarr()
    if folder.store_id:
        return _consolidated(zarr.open_group(store, mode="r", zarr_format=3))
    top = zarr.open(store, mode="r")
    if not isinstance(top, zarr.Group):
        return {"": top}
    if folder.can_list:  # another program's list of members may be stale
        top = zarr.open_group(store, mode="r", use_consolidated=False)
        return dict(_from(folder, "", top))
    if top.metadata.consolidated_metadata is None:
        raise SourceError(
            f"The members of {folder.path} cannot be listed. Run zarr.consolidate_metadata on the "
            "store, or name one array in it."
        )
    return _consolidated(top)


def _consolidated(top: zarr.Group) -> dict[str, Member]:
    return {"": top, **dict(top.members(max_depth=None))}


def _from(folder: Folder, key: str, member: Member) -> Iterator[tuple[str, Member]]:
    """Yield a member and all below it."""
    if isinstance(member, zarr.Group) and (reason := path_refusal(key)):
        member = Unreadable(reason=reason)
    yield key, member
    if not isinstance(member, zarr.Group):
        return
    listed = _listed(member)
    for name in sorted({*listed, *set(folder.folders_in(key)) - _NO_MEMBERS}):
        if name in listed:
            yield from _from(folder, child(key, name), listed[name])
        else:
            yield from _unlisted(folder, child(key, name))


def _listed(group: zarr.Group) -> dict[str, Member]:
    """zarr-python fetches these all at once, but gives none if one has damaged metadata."""
    try:
        return dict(group.members(use_consolidated_for_children=False))
    except RemoteError:
        raise
    except Exception:  # each is then opened by itself, and the damaged one is named
        return {}


def _unlisted(folder: Folder, key: str) -> Iterator[tuple[str, Member]]:
    """Yield what a folder is or holds. Files that are not Zarr's, such as notes, are no members."""
    if (member := _opened(folder, key)) is not None:
        yield from _from(folder, key, member)
        return
    files = [child(key, name) for name in folder.keys_below(f"{key}/")]
    nodes = {parent_of(file) for file in files if name_of(file) in NODE_NAMES}
    loose = [file for file in files if nodes.isdisjoint(lineage(file))]
    chunks = sorted(file for file in loose if CHUNK_NAME.fullmatch(name_of(file)))
    described = {parent_of(file) for file in loose if name_of(file) == ".zattrs"}
    for chunk in chunks:
        if _V3_CHUNK_KEY.fullmatch(chunk) or not described.isdisjoint(lineage(chunk)):
            reason = f"it has chunks, such as {chunk}, but no metadata; restore it"
            yield key, Unreadable(reason=reason)
            return
    yield from ((chunk, Doubt(_DOUBT)) for chunk in chunks[:1])
    for node in sorted(node for node in nodes if nodes.isdisjoint(lineage(node)[:-1])):
        yield from ((above, Group()) for above in lineage(node)[:-1] if key in lineage(above))
        yield from _from(
            folder, node, Group() if (found := _opened(folder, node)) is None else found
        )


def _opened(folder: Folder, key: str) -> "Member | None":
    """Open a group or array of either format, if the folder has the metadata of one."""
    path, store = folder.path / key, folder.for_zarr()
    if not (names := {name for name in NODE_NAMES if (path / name).is_file()}):
        return None
    options: dict[str, Any] = {"path": key, "mode": "r", "zarr_format": 2 + (METADATA in names)}
    try:
        if is_array(path):
            return zarr.open_array(store, **options)
        return zarr.open_group(store, use_consolidated=False, **options)
    except RemoteError:
        raise
    except Exception as error:  # zarr-python has no one error for metadata that it cannot read
        return Unreadable(
            reason=f"zarr-python cannot read its metadata ({error!r}), which is damaged, or needs "
            "a codec or a release of zarr that is not installed"
        )
