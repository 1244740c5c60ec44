"""Which paths may take a new store. Nothing is ever deleted there but a Zarr store."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from chunkflow.errors import SourceError, TargetError, listing
from chunkflow.storage.forms import Json
from chunkflow.storage.zarr import format
from chunkflow.storage.zarr.shards import PARTIAL_SUFFIX

SCRATCH_NAME = "zarr.json.scratch"
CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")
_LITTER = (".DS_Store", "Thumbs.db")


def check_apart(path: Path, sources: Sequence[Path], leftovers: Sequence[Path]) -> None:
    """Refuse a target whose writing could touch a source."""
    for source in (spelling for each in sources for spelling in (each, each.resolve())):
        if source.is_relative_to(path) or path.is_relative_to(source):
            relation = (
                "is" if path == source else "lies in" if source in path.parents else "contains"
            )
            raise TargetError(
                f"The target {path} {relation} the source {source}. Choose another target."
            )
        if any(map(source.is_relative_to, leftovers)):
            raise TargetError(f"{source} is left from replacing {path}. Rename it first.")


def holds_whole_store(path: Path, *, overwrite: bool) -> bool:
    """Refuse a path that must not be written, and say whether a finished store is there."""
    if is_in_a_store(path):
        raise TargetError(f"{path} lies inside a Zarr store. Choose a target outside it.")
    if not path.exists():
        return False
    if not path.is_dir():
        raise TargetError(
            f"{path} is a file, and only a Zarr store is ever replaced. Choose another target."
        )
    if all(entry.name in (*_LITTER, format.METADATA + PARTIAL_SUFFIX) for entry in path.iterdir()):
        return False
    if not format.is_zarr_node(path):
        raise TargetError(
            f"{path} is a folder that holds other things, and only a Zarr store is ever "
            f"replaced. Choose a new path, such as {path / 'data.zarr'}."
        )
    is_unfinished = (mark_of(path) or {}).get("finished") is False
    if not is_unfinished and not overwrite:
        raise TargetError(f"{path} already exists. Replace it with overwrite=True or --overwrite.")
    if strangers := list(_strangers(path, in_array=is_unfinished)):
        raise TargetError(
            f"{path} holds files that are no part of the store: "
            f"{listing(stranger.relative_to(path) for stranger in strangers)}. "
            "Move them out, or choose another target."
        )
    return not is_unfinished


def is_in_a_store(path: Path) -> bool:
    """A store's root lists all that it holds, so nothing can be added to it or replaced in it."""
    return format.is_zarr_node(next(parent for parent in path.parents if parent.exists()))


def mark_of(folder: Path) -> Json | None:
    try:
        return format.read_root_mark(folder)
    except SourceError:  # a damaged store, which only `overwrite` replaces
        return None


def _strangers(folder: Path, *, in_array: bool) -> Iterator[Path]:
    """Yield the files that are neither metadata nor chunks of an array."""
    in_array = in_array or _is_array(folder)
    for entry in folder.iterdir():
        name = entry.name.removesuffix(PARTIAL_SUFFIX)
        if name == SCRATCH_NAME:
            continue
        if entry.is_dir() and not entry.is_symlink():
            if _is_another_store(entry, in_array=in_array):
                yield entry
            else:
                yield from _strangers(entry, in_array=in_array)
        elif name not in (*format.METADATA_NAMES, *_LITTER) and not (
            in_array and CHUNK_NAME.fullmatch(name)
        ):
            yield entry


def _is_another_store(folder: Path, *, in_array: bool) -> bool:
    if not format.is_zarr_node(folder):
        return False
    is_member = in_array or format.is_zarr_node(folder.parent)
    return not is_member or mark_of(folder) is not None


def _is_array(folder: Path) -> bool:
    try:
        document = format.read_document(folder) or {}
    except SourceError:
        return True
    return document.get("node_type") == "array" or (folder / ".zarray").exists()
