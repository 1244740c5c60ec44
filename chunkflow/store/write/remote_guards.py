"""The rules of `guards`, for a place whose files are known from one listing."""

from contextlib import suppress
from posixpath import basename, dirname

from chunkflow.base.errors import DeniedError, TargetError
from chunkflow.base.patterns import lineage
from chunkflow.io.remote.loops import run
from chunkflow.io.remote.paths import RemotePath
from chunkflow.store.spec import format
from chunkflow.store.write import guards


def require_writable(path: RemotePath) -> None:
    if not path.service.can_write:
        raise TargetError(
            f"{path} can only be read. Choose a target where files can be written, listed and "
            "deleted."
        )
    with suppress(DeniedError):  # the credentials may be for this prefix alone
        if any(map(format.is_zarr_node, path.parents)):
            raise guards.inside_a_store(path)


def no_bucket(path: RemotePath) -> TargetError:
    return TargetError(f"Cannot write {path}: its bucket does not exist. Check the URL.")


def holds_whole_store(path: RemotePath, *, overwrite: bool) -> bool:
    if path.is_file():
        raise guards.taken_by_a_file(path)
    keys = {key for key in run(path.files()) if basename(key) not in guards.LITTER}
    if not keys:
        return False
    if not keys & format.NODE_NAMES:
        raise guards.taken_by_a_folder(path)
    is_unfinished = guards.is_unfinished(path, overwrite=overwrite)
    keys = {key for key in keys if not key.startswith(guards.SCRATCH_NAME)}
    nodes = {dirname(key) for key in keys if basename(key) in format.NODE_NAMES}
    arrays = {node for node in nodes if guards.is_array(path / node)}
    others = {
        node
        for node in filter(None, nodes)
        if (dirname(node) not in nodes and not is_unfinished) or guards.mark_of(path / node)
    }

    def belongs(key: str) -> bool:
        name, above = basename(key), set(lineage(key)[:-1])
        is_chunk = (is_unfinished or above & arrays) and guards.CHUNK_NAME.fullmatch(name)
        return not above & others and bool(name in format.METADATA_NAMES or is_chunk)

    guards.refuse_strangers(path, sorted(key for key in keys if not belongs(key)))
    return not is_unfinished
