"""Listing what an HDF5 file holds."""

import base64

from h5py import h5d, h5t

from chunkflow.errors import SourceError
from chunkflow.limits import require_few_objects
from chunkflow.storage.hdf5.attributes import read_attributes
from chunkflow.storage.hdf5.binding import UnboundError
from chunkflow.storage.hdf5.datasets import Dataset
from chunkflow.storage.hdf5.elsewhere import missing_data
from chunkflow.storage.hdf5.file import Hdf5File, damaged_file
from chunkflow.storage.hdf5.library import H5PY_ERRORS
from chunkflow.storage.hdf5.links import Files, OutsideError, Place, Scope, Walk
from chunkflow.storage.netcdf import apply_dimension_scales
from chunkflow.storage.tree import Bare, Node, Source, Unreadable


def open_hdf5(file: Hdf5File, scope: Scope | None, *, allows_outside: bool) -> Source:
    path = file.path
    try:
        walk = Walk(Files(file, allows_outside=allows_outside), scope)
    except H5PY_ERRORS as error:
        raise damaged_file(path, error) from error
    nodes = dict(walk.nodes)
    for name, place in walk.places.items():
        try:
            nodes |= _describe(walk, name, place)
        except (OutsideError, UnboundError) as error:
            nodes[name] = Unreadable(reason=str(error))
        except (SourceError, *H5PY_ERRORS) as error:
            if name in walk.nodes:  # a group, whose members can be read all the same
                nodes[name].lost_attributes["*"] = f"HDF5 cannot list them ({error})"
            else:
                nodes[name] = Unreadable(reason=f"HDF5 cannot read it ({error})")
        require_few_objects(len(nodes), path)  # each field of a compound is one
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
        walk.files.used.clear()
        if reason := dataset.refusal() or (
            dataset.lies_elsewhere and missing_data(place, walk.files)
        ):
            return {path: Unreadable(reason=reason)}
        dataset.draws_on += walk.files.used - {place.file}
        nodes = dataset.nodes()
    elif isinstance(item, h5t.TypeID):
        encoded = base64.b64encode(item.encode()).decode()
        nodes = {path: Bare(kind="named type", hdf5={"type": encoded})}
    else:
        nodes = {path: walk.nodes[path]}
    read_attributes(nodes[path], item, references)
    return nodes
