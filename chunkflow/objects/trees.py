"""Any source as Python objects: groups as dicts, and what was saved as it was."""

import warnings
from collections.abc import Callable
from typing import Any

from chunkflow.errors import SourceError
from chunkflow.objects.decoding import Decoder
from chunkflow.objects.reads import Reads
from chunkflow.objects.rows import is_saved_root
from chunkflow.storage.attributes import structured
from chunkflow.storage.pandas import is_of_pandas
from chunkflow.storage.tree import Bare, Compound, Group, Leaf, Source, Unreadable, child, name_of
from chunkflow.storage.zarr.records import refusing_malformed
from chunkflow.text import one_line


class TreeReader:
    def __init__(self, source: Source, reads: Reads, group: Callable[[Any], Any] = dict) -> None:
        self._source, self._reads, self._group = source, reads, group

    def value(self, name: str, above: tuple[str, ...] = ()) -> Any:
        source = self._source
        path = source.resolve(name)
        node = source.nodes[name if path is None else path]
        if path is None or path in above or isinstance(node, Unreadable):
            reason = getattr(node, "reason", None) or (
                "it is a link to a group around it"
                if path in above
                else f"its {node} leads nowhere"
            )
            raise SourceError(
                f"Cannot load /{name} of {source.location}: {reason}. Take the rest with root= or "
                "open_mapping."
            )
        if isinstance(node, Leaf):
            return self._reads.values(node.array)[()]
        if isinstance(node, Bare):
            return None
        if isinstance(node, Compound):
            return self._records(path, node)
        if is_saved_root(source, path):
            return (decoder := Decoder(source, path, self._reads)).value(decoder.root_spec())
        if is_of_pandas(node):
            return self._of_pandas(path, above)
        return self._members(path, above)

    def _members(self, path: str, above: tuple[str, ...]) -> Any:
        members = self._source.members[path]
        return self._group(
            {name_of(member): self.value(member, (*above, path)) for member in members}
        )

    def _records(self, path: str, node: Compound) -> Any:
        arrays = self._source.arrays
        fields = {
            tuple(
                name.replace("%2F", "/") for name in below[len(path) + 1 :].split("/")
            ): self._reads.values(arrays[below])
            for below in self._source.below(path)
            if below in arrays
        }
        shape = tuple(node.hdf5.get("shape", ()))
        with refusing_malformed(self._source.location, path):
            if any(values.shape[: len(shape)] != shape for values in fields.values()):
                raise ValueError("it gives another shape than its fields have")
            return structured(fields, shape)[()]

    def _of_pandas(self, path: str, above: tuple[str, ...]) -> Any:
        from chunkflow.storage.pandas.formats import refusing_damage, stored_at
        from chunkflow.storage.pandas.pickles import RefusedError

        source = self._source
        for below in source.below(path):
            if isinstance(source.nodes[below], Unreadable):
                self.value(below)  # raises, with the reason
        try:
            with refusing_damage():
                stored = stored_at(source, path, self._reads.values)
                value = stored.value()
        except RefusedError as error:
            warnings.warn(
                one_line(
                    f"/{path} in {source.location} is given as its stored arrays, with pickles "
                    f"as bytes, as {error}."
                ),
                stacklevel=1,
            )
            parts = self._members(path, above)
            pickled = (
                p for p in source.members[path] if "PSEUDOATOM" in source.nodes[p].attributes
            )
            parts.update({name: parts[name][0].tobytes() for name in map(name_of, pickled)})
            return parts
        # pandas lets "run" be a frame, and "run/more" another.
        own = ("meta",) if child(path, "table") in source.nodes else ()
        inner = [
            p
            for p in source.members[path]
            if type(source.nodes[p]) is Group and name_of(p) not in (*own, "_i_table")
        ]
        if not inner:
            return value
        return self._group({"": value} | {name_of(p): self.value(p, (*above, path)) for p in inner})
