"""Which paths may take a new store. Nothing is ever deleted there but a Zarr store."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from posixpath import basename, dirname
from typing import NamedTuple

from chunkflow.base.errors import DeniedError, SourceError, TargetError, listing
from chunkflow.base.patterns import lineage
from chunkflow.io.paths import (
    AnyPath,
    can_write,
    files_below,
    is_remote,
    is_taken,
    is_zarr_node,
    lies_in,
)
from chunkflow.model.forms import Json
from chunkflow.store.spec import format
from chunkflow.store.spec.shards import PARTIAL_SUFFIX

SCRATCH_NAME = "zarr.json.scratch"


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


def require_writable(path: AnyPath) -> None:
    """A store's root lists all that it holds, so nothing can be added to it or replaced in it."""
    if not can_write(path):
        raise TargetError(
            f"{path} can only be read. Choose a target where files can be written, listed and "
            "deleted."
        )
    parents: Iterable[AnyPath] = path.parents
    if not is_remote(path):  # on a disk, a plain folder in a store is no part of it
        parents = islice(filter(is_taken, parents), 1)
    with suppress(DeniedError):  # the credentials may be for this prefix alone
        if any(map(is_zarr_node, parents)):
            raise TargetError(f"{path} lies inside a Zarr store. Choose a target outside it.")


def holds_whole_store(path: AnyPath, *, overwrite: bool) -> bool:
    """Refuse a path that must not be written, and say whether a finished store is there."""
    require_writable(path)
    found = _look_on_disk(path) if isinstance(path, Path) else _look_in_listing(path)
    if found.is_file:
        raise TargetError(
            f"{path} is a file, and only a Zarr store is ever replaced. Choose another target."
        )
    if found.is_empty:
        return False
    if not found.is_store:
        raise TargetError(
            f"{path} is a folder that holds other things, and only a Zarr store is ever replaced. "
            f"Choose a new path, such as {path / 'data.zarr'}."
        )
    is_begun = (mark_of(path) or {}).get("finished") is False
    if not is_begun and not overwrite:
        raise TargetError(f"{path} already exists. Replace it with overwrite=True or --overwrite.")
    if strangers := list(found.strangers(is_begun)):
        raise TargetError(
            f"{path} holds files that are no part of the store: {listing(strangers)}. "
            "Move them out, or choose another target. If it has lost a zarr.json, they may be its "
            "own: then delete it."
        )
    return not is_begun


class _Occupant(NamedTuple):
    """What is already at the path of a target."""

    is_file: bool = False
    is_empty: bool = False
    is_store: bool = False
    strangers: Callable[[bool], Iterable[object]] = lambda _: ()
    """Finds what is no part of the store, given whether that is unfinished."""


def _look_on_disk(path: Path) -> _Occupant:
    if not path.is_dir():
        return _Occupant(is_file=path.exists(), is_empty=True)
    ignored = (*format.LITTER, format.METADATA + PARTIAL_SUFFIX)
    return _Occupant(
        is_empty=all(entry.name in ignored for entry in path.iterdir()),
        is_store=is_zarr_node(path),
        strangers=lambda begun: (s.relative_to(path) for s in strangers_in(path, in_array=begun)),
    )


def _look_in_listing(path: AnyPath) -> _Occupant:
    """A request for each folder would be slow, so all is judged from one listing."""
    if path.is_file():
        return _Occupant(is_file=True)
    keys = {key for key in files_below(path) if basename(key) not in format.LITTER}
    strangers = partial(_strangers_among, path, keys)
    return _Occupant(False, not keys, bool(keys & format.NODE_NAMES), strangers)


def _strangers_among(path: AnyPath, keys: set[str], is_begun: bool) -> list[str]:
    keys = {key for key in keys if not key.startswith(SCRATCH_NAME)}
    nodes = {dirname(key) for key in keys if basename(key) in format.NODE_NAMES}
    arrays = {node for node in nodes if format.is_array(path / node)}
    others = {
        node
        for node in filter(None, nodes)
        if (dirname(node) not in nodes and not is_begun) or mark_of(path / node)
    }

    def belongs(key: str) -> bool:
        name, above = basename(key), set(lineage(key)[:-1])
        is_chunk = (is_begun or above & arrays) and format.CHUNK_NAME.fullmatch(name)
        return not above & others and bool(name in format.METADATA_NAMES or is_chunk)

    return sorted(key for key in keys if not belongs(key))


def mark_of(folder: AnyPath) -> Json | None:
    try:
        return format.read_root_mark(folder)
    except SourceError:  # a damaged store, which only `overwrite` replaces
        return None


def strangers_in(folder: Path, *, in_array: bool) -> Iterator[Path]:
    """Yield the files that are neither metadata nor chunks of an array."""
    in_array = in_array or format.is_array(folder)
    for entry in folder.iterdir():
        name = entry.name.removesuffix(PARTIAL_SUFFIX)
        if name == SCRATCH_NAME:
            continue
        if entry.is_dir() and not entry.is_symlink():
            if _is_another_store(entry, in_array=in_array):
                yield entry
            else:
                yield from strangers_in(entry, in_array=in_array)
        elif name not in (*format.METADATA_NAMES, *format.LITTER) and not (
            in_array and format.CHUNK_NAME.fullmatch(name)
        ):
            yield entry


def _is_another_store(folder: Path, *, in_array: bool) -> bool:
    if not is_zarr_node(folder):
        return False
    is_member = in_array or is_zarr_node(folder.parent)
    return not is_member or mark_of(folder) is not None


def refuse_symbolic_links(paths: Iterable[Path]) -> None:
    """In a stranger's store, one could lead a write or a deletion to any file."""
    for path in filter(Path.is_symlink, paths):
        raise TargetError(
            f"{path} is a symbolic link, so nothing is written to this store. Replace the link by "
            "what it leads to, or convert the store to a new one."
        )
