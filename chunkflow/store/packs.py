"""Small arrays, with the groups and links around them, as the rows of two arrays.

docs/format.md specifies them. A row is one chunk, so it is read without any other.
"""

import base64
import json
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count

import numpy as np

from chunkflow.base.errors import ChunkflowError, DamageError
from chunkflow.base.patterns import free_name, lineage
from chunkflow.base.sizes import KiB, MiB
from chunkflow.model.arrays import Array, KnowsRowSizes, Shortcut, independent, view
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Bytes, Json, Ragged, Text, Values, form_from_json, objects
from chunkflow.model.in_memory import MemoryArray
from chunkflow.model.tree import Bare, Compound, Group, Leaf, Link, Node, Source, child
from chunkflow.plans.regions import Region, whole
from chunkflow.plans.row_sizes import RowSizes

INDEX, VALUES = "index", "values"
SMALL_NBYTES = 256 * KiB
"""An array of up to this size is packed."""

_PACK = "chunkflow.pack"
_ROW_NBYTES, _NODE_NBYTES = 2 * MiB, 512
_BLOBS = Ragged(element=Bytes())


def framed(blobs: Sequence[bytes]) -> bytes:
    return _BLOBS.pack(objects(blobs, (len(blobs),)))


def unframed(row: bytes) -> list[bytes]:
    return list(_BLOBS.unpack(row))


def row_of(array: Array, number: int) -> bytes:
    return bytes(array.values((slice(number, number + 1),))[0])


def small_arrays(source: Source) -> list[str]:
    """Return those that a pack takes. The fields of a compound go together, or not at all."""
    large = set(source.source_rows)
    for path, node in source.nodes.items():
        if isinstance(node, Leaf) and (node.is_shuffled or node.array.nbytes > SMALL_NBYTES):
            compound = (p for p in lineage(path) if isinstance(source.nodes[p], Compound))
            large.update(source.below(next(compound, path)))
    return [path for path in source.arrays if path not in large]


def packed(source: Source) -> Source:
    small = set(small_arrays(source))
    kept = {step for path in source.arrays.keys() - small for step in lineage(path)} | {""}
    rows, members = list[list[str]](), {}
    for top in source.members[""]:
        own = list(_rows_of(source, (path for path in source.below(top) if path not in kept)))
        members[top] = [len(rows), len(rows) + len(own)]
        rows += own
    groups = ((path, source.nodes[path]) for path in sorted(kept))
    orders = {path: node.order for path, node in groups if isinstance(node, Group) and node.order}
    entries = [[[path, _spelled(source.nodes[path])] for path in row] for row in rows]
    texts = [json.dumps(row).encode() for row in [*entries, {"members": members, "orders": orders}]]
    arrays = [[source.arrays[path] for path in row if path in small] for row in [*rows, []]]
    name, shape = free_name(_PACK, source.nodes), (len(texts),)
    nodes = {path: node for path, node in source.nodes.items() if path in kept} | {
        name: Group(),
        child(name, INDEX): Leaf(array=MemoryArray.of(INDEX, objects(texts, shape), Text())),
        child(name, VALUES): Leaf(
            array=_Values(path=VALUES, shape=shape, form=Bytes(), rows=arrays)
        ),
    }
    return replace(source, nodes=nodes, record=source.record | {"pack": name}, twin=source)


def _rows_of(source: Source, paths: Iterable[str]) -> Iterator[list[str]]:
    row, nbytes = list[str](), 0
    for path in paths:
        if nbytes > _ROW_NBYTES:
            yield row
            row, nbytes = [], 0
        row.append(path)
        nbytes += _NODE_NBYTES + (source.arrays[path].nbytes if path in source.arrays else 0)
    if row:
        yield row


def _spelled(node: Node) -> Json:
    attributes = {name: attribute.to_json() for name, attribute in node.attributes.items()}
    entry: Json = {
        "attributes": attributes,
        "hdf5": node.hdf5,
        "parts": node.parts,
        "context": node.context,
    }
    if isinstance(node, Leaf):
        array = node.array
        fill = None if array.fill_value is None else _blob(array, array.fill)
        entry |= {"dtype": array.form.to_json(), "shape": array.shape}
        entry |= {"fill": fill and base64.b64encode(fill).decode(), "axes": array.dimension_names}
        entry["is_episodes"] = node.is_episodes or None
    elif isinstance(node, Link):
        entry |= {"link": node.kind, "target": node.target, "file": node.file}
    elif isinstance(node, Bare):
        entry["kind"] = node.kind
    elif isinstance(node, Group):
        entry |= {"order": node.order, "compound": isinstance(node, Compound) or None}
    return {key: value for key, value in entry.items() if value not in (None, {})}


def _blob(array: Array, values: Values) -> bytes:
    return Ragged(element=array.form).pack(values)


@dataclass(eq=False, kw_only=True)
class _Values(KnowsRowSizes):
    """The column of a pack that holds the values, made from the small arrays as it is read."""

    rows: list[list[Array]]

    def read(self, region: Region, out: Values) -> int:
        for place, arrays in enumerate(self.rows[region[0]]):
            out[place] = framed([_blob(a, a.values(whole(a.shape))) for a in arrays])
        return sum(map(len, out))

    @property
    def is_remote(self) -> bool:
        return any(array.is_remote for arrays in self.rows for array in arrays[:1])

    def find_row_sizes(self) -> RowSizes:
        sizes = np.array([sum(array.nbytes + 4 for array in arrays) for arrays in self.rows])
        return RowSizes.of_bands(len(sizes), [(0, sizes)])


@contextmanager
def _refusing_malformed(location: str) -> Iterator[None]:
    try:
        yield
    except ChunkflowError:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DamageError(
            f"{location} is damaged: a row of its pack is malformed ({error}). Restore it, or "
            "convert the source again."
        ) from error


class Pack:
    """Reads the pack of a store, which is given as it is stored."""

    def __init__(self, store: Source) -> None:
        self._store, self._name = store, store.record["pack"]
        self._index, self._values = (store.arrays[child(self._name, n)] for n in (INDEX, VALUES))
        with _refusing_malformed(store.location):
            directory = json.loads(row_of(self._index, self._index.shape[0] - 1))
            self.members: dict[str, list[int]] = dict(directory["members"])
            self._orders = dict(directory["orders"])

    def unpacked(self, members: Iterable[str] | None = None) -> Source:
        """Return the store as its source was. Other members of the root are left incomplete."""
        store, own = self._store, set(self._store.below(self._name))
        nodes: dict[str, Node] = {name: Group() for name in self.members}
        nodes |= {path: node for path, node in store.nodes.items() if path not in own}
        for path, order in self._orders.items():
            if isinstance(group := nodes.get(path), Group):
                nodes[path] = replace(group, order=order)
        record = {key: value for key, value in store.record.items() if key != "pack"}
        with _refusing_malformed(store.location):
            for member in self.members if members is None else members:
                for row in range(*self.members[member]):
                    nodes |= self._nodes_of(row)
            return replace(store, nodes=nodes, record=record, twin=store)

    def _nodes_of(self, row: int) -> dict[str, Node]:
        nodes: dict[str, Node] = {}
        numbers = count()
        for path, entry in json.loads(row_of(self._index, row)):
            node: Node
            if "dtype" in entry:
                array = self._array(path, entry, row, next(numbers))
                node = Leaf(array=array, is_episodes="is_episodes" in entry)
            elif "link" in entry:
                node = Link(kind=entry["link"], target=entry["target"], file=entry.get("file"))
            elif "kind" in entry:
                node = Bare(kind=entry["kind"])
            else:
                node = (Compound if "compound" in entry else Group)(order=entry.get("order"))
            spelled = entry.get("attributes", {})
            node.attributes = {name: Attribute.from_json(spelled[name]) for name in spelled}
            node.hdf5, node.parts = entry.get("hdf5", {}), entry.get("parts", {})
            node.context = entry.get("context", {})
            nodes[path] = node
        return nodes

    def _array(self, path: str, entry: Json, row: int, number: int) -> Array:
        form, fill = form_from_json(entry["dtype"]), entry.get("fill")
        return PackedArray(
            path=path,
            shape=tuple(map(operator.index, entry["shape"])),
            form=form,
            compression="packed",
            dimension_names=tuple(entry["axes"]) if "axes" in entry else None,
            fill_value=fill and Ragged(element=form).unpack(base64.b64decode(fill))[0],
            location=self._store.location,
            pack=self._values,
            row=row,
            number=number,
        )


@dataclass(eq=False, kw_only=True)
class PackedArray(Shortcut):
    """A small array that lies in one row of a pack."""

    location: str
    pack: Array
    row: int
    number: int

    def read(self, region: Region, out: Values) -> int:
        with _refusing_malformed(self.location):
            blob = _blobs(weakref.ref(self.pack), self.row)[self.number]
            values = Ragged(element=self.form).unpack(blob).reshape(self.shape)
        out[...] = view(values, region)
        return len(blob)

    def through_library(self) -> Array:
        return replace(self, pack=independent(self.pack))


@lru_cache(2)
def _blobs(pack: "weakref.ref[Array]", row: int) -> list[bytes]:
    """The arrays of a row are mostly read one after another."""
    array = pack()
    assert array
    return unframed(row_of(array, row))
