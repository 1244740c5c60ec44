"""Which paths may take a new store. Nothing is ever deleted there but a Zarr store."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from chunkflow.base.errors import SourceError, TargetError, listing
from chunkflow.io.remote.paths import AnyPath, lies_in
from chunkflow.model.forms import Json
from chunkflow.store.spec import format
from chunkflow.store.spec.shards import PARTIAL_SUFFIX

SCRATCH_NAME = "zarr.json.scratch"
CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")
LITTER = (".DS_Store", "Thumbs.db")


def check_apart(path: AnyPath, sources: Sequence[AnyPath], leftovers: Sequence[Path]) -> None:
    """Refuse a target whose writing could touch a source."""
    for source in (spelling for each in sources for spelling in (each, each.resolve())):
        if lies_in(source, path) or lies_in(path, source):
            relation = (
                "is" if path == source else "lies in" if lies_in(path, source) else "contains"
            )
            raise TargetError(
                f"The target {path} {relation} the source {source}. Choose another target."
            )
        if any(lies_in(source, leftover) for leftover in leftovers):
            raise TargetError(f"{source} is left from replacing {path}. Rename it first.")


def holds_whole_store(path: Path, *, overwrite: bool) -> bool:
    """Refuse a path that must not be written, and say whether a finished store is there."""
    if is_in_a_store(path):
        raise inside_a_store(path)
    if not path.exists():
        return False
    if not path.is_dir():
        raise taken_by_a_file(path)
    if all(entry.name in (*LITTER, format.METADATA + PARTIAL_SUFFIX) for entry in path.iterdir()):
        return False
    if not format.is_zarr_node(path):
        raise taken_by_a_folder(path)
    is_begun = is_unfinished(path, overwrite=overwrite)
    refuse_strangers(
        path, [each.relative_to(path) for each in strangers_in(path, in_array=is_begun)]
    )
    return not is_begun


def inside_a_store(path: AnyPath) -> TargetError:
    return TargetError(f"{path} lies inside a Zarr store. Choose a target outside it.")


def taken_by_a_file(path: AnyPath) -> TargetError:
    return TargetError(
        f"{path} is a file, and only a Zarr store is ever replaced. Choose another target."
    )


def taken_by_a_folder(path: AnyPath) -> TargetError:
    return TargetError(
        f"{path} is a folder that holds other things, and only a Zarr store is ever replaced. "
        f"Choose a new path, such as {path / 'data.zarr'}."
    )


def is_unfinished(store: AnyPath, *, overwrite: bool) -> bool:
    """Refuse a finished store, unless it may be replaced."""
    is_begun = (mark_of(store) or {}).get("finished") is False
    if not is_begun and not overwrite:
        raise TargetError(f"{store} already exists. Replace it with overwrite=True or --overwrite.")
    return is_begun


def refuse_strangers(store: AnyPath, strangers: Sequence[object]) -> None:
    if strangers:
        raise TargetError(
            f"{store} holds files that are no part of the store: {listing(strangers)}. "
            "Move them out, or choose another target. If it has lost a zarr.json, they may be its "
            "own: then delete it."
        )


def is_in_a_store(path: Path) -> bool:
    """A store's root lists all that it holds, so nothing can be added to it or replaced in it."""
    return format.is_zarr_node(next(parent for parent in path.parents if parent.exists()))


def mark_of(folder: AnyPath) -> Json | None:
    try:
        return format.read_root_mark(folder)
    except SourceError:  # a damaged store, which only `overwrite` replaces
        return None


def strangers_in(folder: Path, *, in_array: bool) -> Iterator[Path]:
    """Yield the files that are neither metadata nor chunks of an array."""
    in_array = in_array or is_array(folder)
    for entry in folder.iterdir():
        name = entry.name.removesuffix(PARTIAL_SUFFIX)
        if name == SCRATCH_NAME:
            continue
        if entry.is_dir() and not entry.is_symlink():
            if _is_another_store(entry, in_array=in_array):
                yield entry
            else:
                yield from strangers_in(entry, in_array=in_array)
        elif name not in (*format.METADATA_NAMES, *LITTER) and not (
            in_array and CHUNK_NAME.fullmatch(name)
        ):
            yield entry


def _is_another_store(folder: Path, *, in_array: bool) -> bool:
    if not format.is_zarr_node(folder):
        return False
    is_member = in_array or format.is_zarr_node(folder.parent)
    return not is_member or mark_of(folder) is not None


def is_array(folder: AnyPath) -> bool:
    try:
        document = format.read_document(folder) or {}
    except SourceError:
        return True
    return document.get("node_type") == "array" or (folder / ".zarray").is_file()
