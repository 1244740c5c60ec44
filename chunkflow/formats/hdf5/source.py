"""Listing what an HDF5 file holds."""

import base64
from contextlib import suppress
from functools import partial
from itertools import islice

from h5py import h5d, h5t

from chunkflow.base.errors import DamageError, SourceError
from chunkflow.base.limits import require_few_objects
from chunkflow.formats.hdf5.attributes import read_attributes
from chunkflow.formats.hdf5.binding import UnboundError
from chunkflow.formats.hdf5.datasets import Hdf5Dataset
from chunkflow.formats.hdf5.elsewhere import missing_data
from chunkflow.formats.hdf5.file import Hdf5File, damaged_file
from chunkflow.formats.hdf5.library import H5PY_ERRORS
from chunkflow.formats.hdf5.links import (
    LinkedFiles,
    LinkWalk,
    ListingScope,
    ObjectAddress,
    OutsideError,
)
from chunkflow.formats.hdf5.references import ReferenceReader
from chunkflow.formats.hdf5.unlinked import Unlinked, UnlinkedOfPart
from chunkflow.formats.hdf5.variable import VariableArray
from chunkflow.formats.netcdf import apply_dimension_scales
from chunkflow.model.arrays import allocated_boxes
from chunkflow.model.tree import Bare, Leaf, Node, Source, Unreadable
from chunkflow.plans.coverage import blocks
from chunkflow.plans.regions import grow

_REFERENCES_AT_ONCE, _MOST_OPENED = 2**12, 2**16


def open_hdf5(
    file: Hdf5File,
    scope: ListingScope | None,
    *,
    allows_outside: bool,
    unlinked: Unlinked | None = None,
) -> Source:
    """List a file, or a part. `unlinked` is what `unlinked_of_parts` gave for that file."""
    path, is_whole = file.path, scope in (None, ("", True))
    if is_whole or not unlinked:
        unlinked = Unlinked() if is_whole else unlinked_of_parts(file, allows_outside)
    walk, nodes = _list(file, scope, allows_outside, unlinked)
    if is_whole:  # they may lie anywhere in the file
        apply_dimension_scales(nodes)
    user_block = walk.main.read(0, walk.main.root.userblock_size)
    return Source(
        location=str(path),
        kind="HDF5",
        nodes=nodes,
        files=[*walk.files.hdf5, *sorted(walk.files.raw)],
        handles=list(walk.files.hdf5.values()),
        unlinked=unlinked.lost,
        record={"user_block": base64.b64encode(user_block).decode()} if user_block else {},
    )


def unlinked_of_parts(file: Hdf5File, allows_outside: bool) -> Unlinked:
    return UnlinkedOfPart(list_whole=partial(_all_unlinked, file, allows_outside))


def _all_unlinked(file: Hdf5File, allows_outside: bool) -> Unlinked:
    walk, _ = _list(file, None, allows_outside, Unlinked())
    readers = map(walk.references, walk.files.hdf5.values())
    paths = {(r.file.path, address): path for r in readers for address, path in r.paths.items()}
    return Unlinked(paths=paths)


def _list(
    file: Hdf5File, scope: ListingScope | None, allows_outside: bool, unlinked: Unlinked
) -> tuple[LinkWalk, dict[str, Node]]:
    try:
        walk = LinkWalk(LinkedFiles(file, allows_outside=allows_outside), scope, unlinked)
    except H5PY_ERRORS as error:
        raise damaged_file(file.path, error) from error
    nodes: dict[str, Node] = {}
    done = 0
    while places := list(islice(walk.places.items(), done, None)):
        for name, place in places:
            nodes |= _describe_or_refuse(walk, name, place)
            require_few_objects(len(nodes), file.path)  # each field of a compound is one
        done += len(places)
        walk.add_unlinked()
    return walk, walk.nodes | nodes


def _describe_or_refuse(walk: LinkWalk, path: str, place: ObjectAddress) -> dict[str, Node]:
    try:
        with walk.unlinked.adopting(True):
            return _describe(walk, path, place)
    except (OutsideError, UnboundError) as error:
        return {path: Unreadable(reason=str(error))}
    except (SourceError, *H5PY_ERRORS) as error:
        if path not in walk.nodes:
            return {path: Unreadable(reason=f"HDF5 cannot read it ({error})")}
        # A group, whose members can be read all the same.
        walk.nodes[path].lost_attributes["*"] = f"HDF5 cannot list them ({error})"
        return {}


def _follow_references(array: VariableArray, references: ReferenceReader) -> None:
    """Read a dataset of references, as some may be all that leads to an object."""
    block = grow(array.grain, array.shape, _REFERENCES_AT_ONCE)
    opened, found = references.opened, len(references.paths)
    with suppress(DamageError):  # it is reported to whoever wants the values
        for region in blocks(array.shape, block, allocated_boxes(array)):
            array.values(region)
            # Millions of regions would take minutes. What is missed so is counted as lost.
            if references.opened - opened > _MOST_OPENED and len(references.paths) == found:
                return


def _describe(walk: LinkWalk, path: str, place: ObjectAddress) -> dict[str, Node]:
    item, references = place.open(), walk.references(place.file)
    nodes: dict[str, Node]
    if isinstance(item, h5d.DatasetID):
        dataset = Hdf5Dataset(path, place.name, item, references)
        walk.files.used.clear()
        if reason := dataset.refusal() or (
            dataset.lies_elsewhere and missing_data(place, walk.files)
        ):
            return {path: Unreadable(reason=reason)}
        dataset.draws_on += walk.files.used - {place.file}
        nodes = dataset.nodes()
        for node in () if isinstance(walk.unlinked, UnlinkedOfPart) else nodes.values():
            array = node.array if isinstance(node, Leaf) else None
            if isinstance(array, VariableArray) and array.references:
                _follow_references(array, references)
    elif isinstance(item, h5t.TypeID):
        encoded = base64.b64encode(item.encode()).decode()
        nodes = {path: Bare(kind="named type", hdf5={"type": encoded})}
    else:
        nodes = {path: walk.nodes[path]}
    read_attributes(nodes[path], item, references)
    return nodes
