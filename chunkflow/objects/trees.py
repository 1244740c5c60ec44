"""Any source as Python objects: groups as dicts, and what was saved as it was."""

from collections.abc import Callable
from typing import Any

from chunkflow.base.errors import SourceError, warn
from chunkflow.base.limits import MOST_NAMES, MOST_OBJECTS
from chunkflow.formats.pandas import is_of_pandas
from chunkflow.model.attributes import structured
from chunkflow.model.tree import (
    Bare,
    Compound,
    Group,
    Leaf,
    Link,
    Source,
    Unreadable,
    child,
    is_saved_root,
    name_of,
)
from chunkflow.objects.decoding import Decoder
from chunkflow.objects.reads import RecordReads
from chunkflow.store.spec.records import refusing_malformed

# The first node past the limit on paths has a reason of its own.
_MOST_LEVELS = MOST_NAMES + 1


class TreeReader:
    """Turns a source's groups and arrays into dicts, arrays and DataFrames."""

    def __init__(
        self, source: Source, reads: RecordReads, group: Callable[[Any], Any] = dict
    ) -> None:
        self._source, self._reads, self._group = source, reads, group

    def value(self, name: str) -> Any:
        self._measure(name, self._source.resolve(name), 0, {})
        return self._value(name, ())

    def _measure(
        self, top: str, path: str | None, depth: int, known: dict[str, tuple[int, int]]
    ) -> tuple[int, int]:
        """Count the values and levels below a path. Each link gives a copy, so few make many."""
        source = self._source
        if path is None or not source.members[path]:
            return 0, 0
        if path not in known and depth <= _MOST_LEVELS:
            known[path] = count, levels = 0, 0  # a cycle is reported as it is loaded
            for member in source.members[path]:
                own = source.resolve(member) if isinstance(source.nodes[member], Link) else member
                below = self._measure(top, own, depth + 1, known)
                count, levels = count + 1 + below[0], max(levels, 1 + below[1])
            known[path] = count, levels
        count, levels = known.get(path, (0, 0))
        if count > MOST_OBJECTS:
            raise self._refusal(top, f"its links make over {MOST_OBJECTS:,} values of it")
        if depth + levels > _MOST_LEVELS:
            raise self._refusal(top, f"its links nest it over {MOST_NAMES} deep")
        return count, levels

    def _refusal(self, name: str, reason: str) -> SourceError:
        return SourceError(
            f"Cannot load /{name} of {self._source.location}: {reason}. Take other parts with "
            "root= or open_mapping."
        )

    def _value(self, name: str, above: tuple[str, ...]) -> Any:
        source = self._source
        path = source.resolve(name)
        node = source.nodes[name if path is None else path]
        if path is None or path in above or isinstance(node, Unreadable):
            reason = getattr(node, "reason", None) or (
                "it is a link to a group around it"
                if path in above
                else f"its {node} leads nowhere"
            )
            raise self._refusal(name, reason)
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
            {name_of(member): self._value(member, (*above, path)) for member in members}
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
        from chunkflow.formats.pandas.formats import refusing_damage, stored_at
        from chunkflow.formats.pandas.pickles import RefusedError

        source = self._source
        for below in source.below(path):
            if isinstance(source.nodes[below], Unreadable):
                self._value(below, ())  # raises, with the reason
        try:
            with refusing_damage():
                stored = stored_at(source, path, self._reads.values)
                value = stored.value()
        except RefusedError as error:
            warn(
                f"/{path} in {source.location} is given as its stored arrays, with pickles "
                f"as bytes, as {error}."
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
        return self._group(
            {"": value} | {name_of(p): self._value(p, (*above, path)) for p in inner}
        )
