"""Listing what an HDF5 file holds."""

import base64

from h5py import h5d, h5t

from chunkflow.errors import SourceError
from chunkflow.storage.hdf5.attributes import read_attributes
from chunkflow.storage.hdf5.datasets import Dataset
from chunkflow.storage.hdf5.elsewhere import missing_data
from chunkflow.storage.hdf5.file import Hdf5File, damaged_file
from chunkflow.storage.hdf5.library import H5PY_ERRORS
from chunkflow.storage.hdf5.links import Files, Place, Scope, Walk
from chunkflow.storage.netcdf import apply_dimension_scales
from chunkflow.storage.remote.paths import AnyPath
from chunkflow.storage.tree import Bare, Node, Source, Unreadable


def open_part(top: Source, path: str, *, deep: bool) -> Source:
    """List a part of a file that is open, as long as that stays as it was."""
    files, (main, *_) = Files(), top.handles
    assert isinstance(main, Hdf5File)
    main.check_unchanged()
    files.hdf5[main.path.resolve()] = main
    return open_hdf5(main.path, Scope(path, deep), files)


def open_hdf5(path: AnyPath, scope: Scope | None = None, files: Files | None = None) -> Source:
    try:
        walk = Walk(path, scope, files)
    except H5PY_ERRORS as error:
        raise damaged_file(path, error) from error
    nodes = dict(walk.nodes)
    for name, place in walk.places.items():
        try:
            nodes |= _describe(walk, name, place)
        except (SourceError, *H5PY_ERRORS) as error:
            if name in walk.nodes:  # a group, whose members can be read all the same
                nodes[name].lost_attributes["*"] = f"HDF5 cannot list them ({error})"
            else:
                nodes[name] = Unreadable(reason=f"HDF5 cannot read it ({error})")
    if scope is None or scope == ("", True):  # they may lie anywhere in the file
        apply_dimension_scales(nodes)
    user_block = walk.main.read(0, walk.main.root.userblock_size)
    return Source(
        location=str(path),
        kind="HDF5",
        nodes=nodes,
        files=[*walk.files.hdf5, *sorted(walk.files.raw)],
        handles=list(walk.files.hdf5.values()),
        unlinked=walk.unlinked,
        record={"user_block": base64.b64encode(user_block).decode()} if user_block else {},
    )


def _describe(walk: Walk, path: str, place: Place) -> dict[str, Node]:
    item, references = place.open(), walk.references(place.file)
    nodes: dict[str, Node]
    if isinstance(item, h5d.DatasetID):
        dataset = Dataset(path, place.name, item, references)
        if reason := dataset.refusal() or (
            dataset.lies_elsewhere and missing_data(place, walk.files)
        ):
            return {path: Unreadable(reason=reason)}
        nodes = dataset.nodes()
    elif isinstance(item, h5t.TypeID):
        encoded = base64.b64encode(item.encode()).decode()
        nodes = {path: Bare(kind="named type", hdf5={"type": encoded})}
    else:
        nodes = {path: walk.nodes[path]}
    read_attributes(nodes[path], item, references)
    return nodes
