"""Listing what a Zarr store holds, and refusing one that is not whole."""

import base64
import copy
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import zarr
from zarr.storage import LocalStore

from chunkflow.errors import SourceError
from chunkflow.storage.arrays import Attributes, Source
from chunkflow.storage.numpy_files import NPY_COLUMN
from chunkflow.storage.zarr.arrays import open_array
from chunkflow.storage.zarr.attributes import decode_attributes
from chunkflow.storage.zarr.codecs import Json
from chunkflow.storage.zarr.folder import StoreFolder
from chunkflow.storage.zarr.format import FORMAT_VERSION, METADATA, is_zarr_node, read_root_mark


@dataclass(eq=False, kw_only=True)
class ZarrSource(Source):
    attributes: dict[str, Attributes] = field(default_factory=dict)

    def read_attributes(self, group: str) -> Attributes:
        return copy.deepcopy(self.attributes.get(group, {}))


def open_zarr(path: Path) -> Source:
    """Open a store, or a group or array inside one. A lone array is named like a `.npy` file's."""
    root, mark = _find_root(path)
    if not is_zarr_node(path):
        raise SourceError(
            f"{path} is a folder, but no Zarr store: it has no {METADATA}, .zgroup or .zarray. "
            "Name a file or store in it."
        )
    folder = StoreFolder(root, mark.get("id"))
    folder.pin()
    try:
        with warnings.catch_warnings():
            # zarr-python warns of types outside its specification and of stray files.
            warnings.simplefilter("ignore")
            return _list(folder, path, mark)
    except SourceError:
        raise
    except Exception as error:  # zarr-python has no one error for metadata that it cannot read
        raise SourceError(
            f"zarr-python cannot read the metadata of {path} ({error!r}). It is damaged, or needs "
            "a codec or a release of zarr that is not installed."
        ) from error


def _find_root(path: Path) -> tuple[Path, Json]:
    """Return the chunkflow store around a path and its mark; for other stores, the path alone."""
    for folder in (path, *path.parents):
        if mark := read_root_mark(folder):
            _check_mark(folder, mark)
            return folder, mark
        if folder != path and not is_zarr_node(folder):
            break
    return path, {}


def _check_mark(root: Path, mark: Json) -> None:
    if mark["version"] != FORMAT_VERSION:
        raise SourceError(
            f"{root} has store format {mark['version']}, and this chunkflow reads format "
            f"{FORMAT_VERSION}. Upgrade chunkflow."
        )
    if mark.get("finished") is not True:
        raise SourceError(
            f"{root} is unfinished: its conversion is still running, or was stopped. "
            "Wait for it, or run it again."
        )


def _list(folder: StoreFolder, path: Path, mark: Json) -> Source:
    inside = "/".join(path.relative_to(folder.path).parts)
    # A string would be read as a URL, and cut at a "#".
    store = LocalStore(folder.path, read_only=True)
    top = zarr.open(store, mode="r")
    if isinstance(top, zarr.Group) and not mark:  # another program's list of members may be stale
        top = zarr.open_group(store, mode="r", use_consolidated=False)
    top = top[inside] if isinstance(top, zarr.Group) and inside else top
    source = ZarrSource(
        location=str(path),
        kind="chunkflow store" if mark else f"Zarr v{top.metadata.zarr_format}",
        groups=[] if isinstance(top, zarr.Group) else [""],
        user_block=base64.b64decode("" if inside else mark.get("user_block", "")),
    )
    if isinstance(top, zarr.Group):
        nodes = {"": top, **dict(top.members(max_depth=None))}
    else:
        nodes = {NPY_COLUMN: top}
    for name in sorted(nodes):
        node = nodes[name]
        if isinstance(node, zarr.Group):
            source.groups.append(name)
            source.attributes[name] = decode_attributes(node.attrs)
        else:
            source.arrays[name] = open_array(folder, name, node)
    return source
