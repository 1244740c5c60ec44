"""The relations that hand-written files have without a mark, told by names, shapes and values.

A guess never changes a value. At most it refuses an array, or keeps one copy of equal ones.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from chunkflow.base.errors import DamageError
from chunkflow.base.patterns import lineage
from chunkflow.formats.meaning.axes import dimensions_of
from chunkflow.formats.meaning.relations import Need, Relations, are_equal, digest_of_text
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Values
from chunkflow.model.tree import Source, name_of, parent_of, plain_attribute
from chunkflow.plans.regions import clip, grow, whole

_SAMPLED_ITEMS = 4096
_MOST_LENGTHS = 64


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|[_.\s-])(?:{pattern})(?:$|[_.\s-])", re.IGNORECASE)


_OFFSETS = _words(r"\w*offsets?|\w*ptr|splits")
_BOUNDS = _words(r"starts?|ends?|stops?|bound\w*|cum?|cumsum|index|idx")
_POINTERS = _words(r"idxs?|inds?|index|indexes|indices")
_GRAPHS = _words(r"edges|edge_index|faces|triangles|tetra\w*|connectivity|neighbou?rs|bonds")
_LABELS = _words(r"y|labels?|targets?|class|category")
_SHAPES = _words(r"shape|dims")
_CLASSES = _words(
    r"classes|categories|vocab\w*|levels|(?:class|label|category|target)[_\s]?(?:names|map|list)"
)
_NAMES = _words(r"\w*names|labels")
_AXES = _words(
    r"\w*names|labels|columns|features|genes?|channels|variables|bands|symbols|classes"
    r"|lat\w*|lon\w*|wavelengths?|wavenumbers?|freq\w*|levels|depths"
)


def add_guesses(relations: Relations, sources: Sequence[Source]) -> None:
    """Add to what conventions have settled."""
    first = sources[0]
    for scope, paths in _by_scope(first).items():
        guesser = _Guesser(relations, sources, scope)
        # So many lengths are those of separate samples, and one would fit by chance.
        lengths = {first.arrays[path].shape[:1] for path in paths if path in first.arrays}
        for path in paths:
            for name in first.nodes[path].attributes:
                guesser.consider_attribute(path, name)
            is_open = path not in relations.ties and path not in relations.tables
            if is_open and len(lengths) <= _MOST_LENGTHS:
                with suppress(DamageError):  # whoever reads that array will hear of it
                    guesser.consider(path)


def _by_scope(source: Source) -> dict[str, list[str]]:
    """Sort nodes by the group that they can refer to: their own, among groups that are alike."""

    def places(path: str) -> Iterator[tuple[str, tuple[str, str]]]:
        for group in reversed(lineage(path)[1:-1]):
            yield group, (parent_of(group), path[len(group) :])

    twins = Counter(place for path in source.nodes for _, place in places(path))
    scopes = defaultdict(list)
    for path in source.nodes:
        scopes[next((group for group, place in places(path) if twins[place] > 1), "")].append(path)
    return scopes


def start_of(array: Array) -> Values:
    """Read the first few thousand items."""
    box = clip(grow((1,) * len(array.shape), array.shape, _SAMPLED_ITEMS), array.shape)
    return array.values(whole(box)) if all(array.shape) else np.empty(0, array.dtype)


class _Guesser:
    """Looks at the arrays that all sources have in a group, but for dimensions' coordinates."""

    def __init__(self, relations: Relations, sources: Sequence[Source], scope: str) -> None:
        self._relations, self._sources = relations, sources
        self._shapes = {
            path: [source.arrays[path].shape for source in sources]
            for path in sources[0].below(scope)
            if path not in relations.tables
            if all(path in source.arrays and source.arrays[path].shape for source in sources)
        }
        arrays = sources[0].arrays
        self._plain = {p for p in self._shapes if dimensions_of(arrays[p])[0] != name_of(p)}
        self._lengths = {p: tuple(shape[0] for shape in own) for p, own in self._shapes.items()}
        self._families: dict[tuple[int, ...], list[str]] = defaultdict(list)
        self._with_axis: dict[int, list[str]] = defaultdict(list)
        for path, lengths in self._lengths.items():
            self._families[lengths].append(path)
            for length in set(self._shapes[path][0][1:]):
                self._with_axis[length].append(path)

    def consider(self, path: str) -> None:
        if len(self._families) == 1 or path not in self._plain or not any(self._lengths[path]):
            return
        name, is_flat = name_of(path), len(self._shapes[path][0]) == 1
        if self._kind(path) in "iu":
            is_pairs = self._shapes[path][0][1:] == (2,) and bool(_OFFSETS.search(name))
            if (is_flat or is_pairs) and (target := self._offsets_into(path)):
                count = self._lengths[path][0]
                lengths = {count, count - 1, self._lengths[target][0]}
                self._relations.add_tie([path], f"a list of offsets into /{target}", lengths)
            elif targets := self._pointed_at(path):
                lengths = {self._lengths[target][0] for target in targets}
                if len(targets) == 1 and self._kind(targets[0]) in "OSU":  # they are names
                    self._add_table(targets[0], [path])
                else:
                    self._relations.add_tie([path], "a list of row numbers", lengths)
            elif is_flat and _SHAPES.search(name) and self._stands_alone(path, _SHAPES):
                self._consider_shape(path)
        if is_flat and path not in self._relations.ties:
            self._consider_names_of_codes(path)
            self._consider_names_of_axis(path)

    def consider_attribute(self, path: str, name: str) -> None:
        """Names of classes or of columns are as often an attribute, of the array or of a group."""
        if not (_CLASSES.search(name) or _AXES.search(name)) or name.isupper():
            return
        names = plain_attribute(self._sources[0].nodes[path], name)
        is_own = path in self._shapes
        if isinstance(names, list) or (isinstance(names, str | dict) and _CLASSES.search(name)):
            below = [own for own in self._sources[0].below(path) if own in self._shapes]
            length = len(names) if isinstance(names, list) else None
            paths = [own for own in below if length in self._shapes[own][0][1:]]
            if _CLASSES.search(name):
                paths += [path] if is_own else self._codes(below, length or -1)
            need = Need(f"the attribute {name}", path, partial(_digest_of_attribute, name=name))
            self._relations.add_need(paths, need)

    def _offsets_into(self, path: str) -> str | None:
        """Return the array, if any, whose rows this one marks off in every source that is tried."""
        filled = [number for number, length in enumerate(self._lengths[path]) if length]
        targets = [lengths for lengths in self._families if lengths != self._lengths[path]]
        is_sure = bool(_OFFSETS.search(name_of(path)))
        is_named = is_sure or bool(_BOUNDS.search(name_of(path)))
        for number in dict.fromkeys([filled[0], filled[-1]]):
            count = self._lengths[path][number]
            least = 0 if is_sure else count
            if not (targets := [t for t in targets if t[number] >= least if is_named or count > 2]):
                return None
            array, size = self._sources[number].arrays[path], min(count, _SAMPLED_ITEMS)
            across = whole(array.shape[1:])
            head, tail = (array.values((slice(n, n + size), *across)) for n in (0, count - size))
            head, tail = head.ravel(), tail.ravel()
            if (head[1:] < head[:-1]).any() or (tail[1:] < tail[:-1]).any():
                return None
            first, last = int(head[0]), int(tail[-1])
            ends = [t for t in targets if last == t[number] and (is_named or first == 0)]
            base = first if is_sure and first == 1 else 0  # as in MATLAB, Julia and Fortran
            starts = [t for t in targets if first == base and count <= last < t[number] + 2 * base]
            targets = ends or starts * is_named
        return self._families[targets[0]][0] if targets else None

    def _pointed_at(self, path: str) -> list[str]:
        """Return the arrays whose rows an array may hold the numbers of."""
        name, shape = name_of(path), self._shapes[path][0]
        is_pointer = bool(_POINTERS.search(name))
        is_graph = bool(_GRAPHS.search(name)) and len(shape) == 2
        if not is_pointer and not is_graph:
            return []
        others = [p for p in self._shapes if self._lengths[p] != self._lengths[path]]
        if not is_graph and not self._stands_alone(path, _POINTERS):
            # In a table, only one that is named after its target: "image_idx" for "images".
            stem = _POINTERS.sub("", name).lower()
            others = [
                p for p in others if stem and any(s.startswith(stem) for s in p.lower().split("/"))
            ]
        most = self._sample(path).max(initial=0) if others else 0
        return [p for p in others if max(self._lengths[p]) > most]

    def _consider_shape(self, path: str) -> None:
        rows = {lengths[0] for lengths in self._families if lengths != self._lengths[path]}
        if int(self._sample(path)[0]) in rows and not self._is_repeated_row_shape(path):
            self._relations.add_tie([path], "the shape of an array in one file", ())
        elif self._is_repeated(path):
            self._relations.tables.add(path)

    def _is_repeated_row_shape(self, path: str) -> bool:
        shape = tuple(self._sample(path).tolist())
        return any(shapes[0][1:] == shape for shapes in self._shapes.values())

    def _consider_names_of_codes(self, path: str) -> None:
        name = name_of(path)
        is_of_classes = bool(_CLASSES.search(name))
        if not (is_of_classes or _NAMES.search(name)) or not self._stands_alone(
            path, _CLASSES, _NAMES
        ):
            return
        if not is_of_classes and self._kind(path) not in "OSU":
            return
        stem = re.sub(r"(?i)[_\s]?(names|labels)$", "", name).lower()
        codes = [
            own
            for own in self._codes(self._shapes, max(self._lengths[path]))
            if self._lengths[own] != self._lengths[path]
            if is_of_classes or (stem and stem in name_of(own).lower())
        ]
        self._add_table(path, codes)

    def _consider_names_of_axis(self, path: str) -> None:
        length, *others = self._lengths[path]
        described = self._with_axis.get(length, []) if length > 1 and {*others} <= {length} else []
        if not described or any(len(self._shapes[p][0]) > 1 for p in self._family(path)):
            return
        if _AXES.search(name_of(path)):
            self._add_table(path, described)

    def _add_table(self, path: str, users: list[str]) -> None:
        """Those that lie nearest to a table are its users."""
        for group in reversed(lineage(parent_of(path))):
            if near := [own for own in users if group in lineage(own)]:
                self._relations.tables.add(path)
                self._relations.add_need(near, Need(f"the list {name_of(path)}", path))
                return

    def _codes(self, paths: Iterable[str], count: int) -> Iterator[str]:
        """Yield the arrays of integers that may choose among so many names, from 0 or from 1."""
        for path in self._plain.intersection(paths):
            with suppress(DamageError):
                is_label = bool(_LABELS.search(name_of(path)))  # perhaps with a mark for "ignore"
                if is_label or (
                    self._kind(path) in "iu" and self._sample(path).max(initial=0) <= count
                ):
                    yield path

    def _stands_alone(self, path: str, *kinds: re.Pattern[str]) -> bool:
        """Whether an array is no column of a table: only its like have its lengths."""
        return all(any(kind.search(name_of(p)) for kind in kinds) for p in self._family(path))

    def _family(self, path: str) -> list[str]:
        return self._families[self._lengths[path]]

    def _is_repeated(self, path: str) -> bool:
        first, *others = (source.arrays[path] for source in self._sources)
        return all(are_equal(first, other) for other in others)

    def _kind(self, path: str) -> str:
        return self._sources[0].arrays[path].dtype.kind

    def _sample(self, path: str) -> Values:
        arrays = (source.arrays[path] for source in self._sources)
        return start_of(max(arrays, key=lambda array: all(array.shape)))


def _digest_of_attribute(source: Source, path: str, name: str) -> str | None:
    names = plain_attribute(source.nodes[path], name) if path in source.nodes else None
    return None if names is None else digest_of_text(repr(names))
