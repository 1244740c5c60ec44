"""What must agree in all sources before a node of theirs is joined."""

from collections.abc import Iterable, Sequence

from chunkflow.base.errors import DamageError
from chunkflow.formats.meaning.axes import Axes, dimensions_of
from chunkflow.formats.meaning.context import Digests
from chunkflow.formats.meaning.relations import Relations
from chunkflow.formats.meaning.units import differing_scale, scales_of
from chunkflow.formats.netcdf import SINGLE_NUMBERS
from chunkflow.formats.pandas import is_of_pandas, is_pandas_table, table_facts
from chunkflow.model.arrays import Array
from chunkflow.model.tree import Compound, Group, Leaf, Node, Source, Unreadable, is_saved_root
from chunkflow.transforms.episodes import is_episode_column

_SHOWN_CHARACTERS = 200
_APPEND_IN_PANDAS = "; load each source by itself, and join them with pandas.concat"


class MismatchError(Exception):
    """A node cannot be joined. The message is a clause about "it"."""


class JoinChecks:
    """Compares the sources with the first, one path at a time."""

    def __init__(self, sources: Sequence[Source], relations: Relations) -> None:
        self._sources, self._relations, self._digests = sources, relations, Digests()
        self._axes = Axes(sources[0])

    def nodes_at(self, path: str, *, any_shape: bool = False) -> list[Node]:
        """Return each source's node, if they are of one kind and mean the same."""
        nodes = [self._own(source, path) for source in self._sources]
        first = nodes[0]
        if all(isinstance(node, Leaf) for node in nodes):
            self._require_same_dimensions(nodes)
        if not any_shape:
            self._require_same("is", map(_with_row_shape, nodes))
        if saved := [source.location for source in self._sources if is_saved_root(source, path)]:
            raise MismatchError(
                f"`save` wrote it in {saved[0]}, and saved objects have no rows to join; load "
                "each source by itself"
            )
        if any(map(is_of_pandas, nodes)):
            self._require_same_tables(path)
        self._require_same("has the enum", (node.hdf5.get("enum") for node in nodes))
        if isinstance(first, Compound) or (isinstance(first, Leaf) and first.array.shape):
            self._require_same_scales(nodes)
            self._require_same_needs(path, nodes)
        return nodes

    def _own(self, source: Source, path: str) -> Node:
        if (node := source.nodes.get(path)) is None:
            other = next(other for other in self._sources if path in other.nodes)
            raise MismatchError(f"it is in {other.location}, but not in {source.location}")
        if isinstance(node, Unreadable):
            raise MismatchError(f"in {source.location}, {node.reason}")
        return node

    def _require_same_dimensions(self, nodes: list[Node]) -> None:
        """An axis without a name fits any, and the first may have been renamed."""
        named = [dimensions_of(node.array) for node in nodes if isinstance(node, Leaf)]
        number, expected = max(enumerate(named), key=lambda pair: sum(map(bool, pair[1])))
        for source, found in zip(self._sources, named, strict=True):
            pairs = list(zip(expected, found, strict=False))
            if found and expected and self._is_renaming(expected[0], found[0]):
                pairs = pairs[1:]
            if any(one and other and one != other for one, other in pairs):
                raise MismatchError(
                    f"it has the dimensions {found} in {source.location}, but {expected} in "
                    f"{self._sources[number].location}"
                )

    def _is_renaming(self, old: str | None, new: str | None) -> bool:
        """Whether a first axis has a new name of the same kind, as "valid_time" for "time"."""
        axes = self._axes
        if not old or not new or new in axes.along or new in axes.later:
            return False
        return (axes.is_time(old), axes.is_place(old)) == (axes.is_time(new), axes.is_place(new))

    def _require_same_scales(self, nodes: list[Node]) -> None:
        expected, *others = map(scales_of, nodes)
        for source, found in zip(self._sources[1:], others, strict=True):
            if name := differing_scale(expected, found):
                values = repr(found.get(name)), repr(expected.get(name))
                is_coding = name in SINGLE_NUMBERS or all(" since " in own for own in values)
                remedy = "; decode=True joins what the numbers stand for" * is_coding
                raise self._mismatch(source, f"has the {name}", *values, remedy)

    def _require_same_needs(self, path: str, nodes: list[Node]) -> None:
        needs = self._relations.needs.get(path, {}).values()
        seen: dict[str, tuple[str, Source]] = {}
        for source, node in zip(self._sources, nodes, strict=True):
            try:
                digests = self._digests.of(source, node, needs)
            except DamageError as error:
                raise MismatchError(f"what it depends on cannot be read: {error}") from None
            for label, digest in digests.items():
                expected, other = seen.setdefault(label, (digest, source))
                if digest != expected:
                    raise MismatchError(
                        f"it depends on {label}, and in that {source.location} differs from "
                        f"{other.location}; open each source by itself"
                    )

    def _require_same_tables(self, path: str) -> None:
        tables = [_facts(source, path) for source in self._sources]
        for name in tables[0]:
            facts = (table.get(name) for table in tables)
            self._require_same(f"has, as the {name},", facts, _APPEND_IN_PANDAS)

    def _require_same(self, verb: str, facts: Iterable[object], remedy: str = "") -> None:
        expected, *others = facts
        for source, found in zip(self._sources[1:], others, strict=True):
            if found != expected:
                raise self._mismatch(source, verb, found, expected, remedy)

    def _mismatch(
        self, source: Source, verb: str, found: object, expected: object, remedy: str = ""
    ) -> MismatchError:
        return MismatchError(
            f"it {verb} {_short(found)} in {source.location}, but {_short(expected)} in "
            f"{self._sources[0].location}{remedy}"
        )


def _short(fact: object) -> str:
    text = str(fact)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _facts(source: Source, path: str) -> dict[str, object]:
    if not is_pandas_table(source, path):
        raise MismatchError(
            f"in {source.location} it is not in pandas' table format, the only one that can be "
            f"joined{_APPEND_IN_PANDAS}, or write them with format='table'"
        )
    try:
        return table_facts(source, path)
    except DamageError as error:
        raise MismatchError(f"in {source.location}, {error}") from None


def _with_row_shape(node: Node) -> str:
    """Say all that must be the same for two nodes to be joined."""
    if is_episode_column(node):
        return "a column of gathered episodes"
    if isinstance(node, Leaf):
        return describe_rows_of(node.array)
    return "a group" if isinstance(node, Group) else node.description


def describe_rows_of(array: Array) -> str:
    # Strings of a fixed width are as wide as each file's longest.
    name = {"S": "bytes of fixed size", "U": "Unicode"}.get(array.dtype.kind, array.form.name)
    name += str(getattr(array.form, "shape", "") or "")
    row = (*array.shape[1:], *array.form.shown_axes)
    return f"{name} in rows of shape {row}" if array.shape else f"a scalar {name}"
