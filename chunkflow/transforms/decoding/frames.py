"""The columns of AnnData's frames, in any of its formats, and making several files' alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from chunkflow.base.errors import DamageError
from chunkflow.base.patterns import natural_order
from chunkflow.formats.anndata import encoding_of, marked, marks
from chunkflow.model.arrays import Array, Composite, KnowsRowSizes, independent
from chunkflow.model.assigned import ConstantArray
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Codes, MaybeText, Text, Values, encode, form_of, objects
from chunkflow.model.in_memory import MemoryArray
from chunkflow.model.mapped import ItemwiseArray
from chunkflow.model.tree import (
    Group,
    Leaf,
    Node,
    Source,
    child,
    name_of,
    parent_of,
    plain_attribute,
)
from chunkflow.plans.regions import Region, Shape, whole
from chunkflow.plans.row_sizes import RowSizes

_BOOL, _DOUBLE = form_of(np.dtype(bool)), form_of(np.dtype(np.float64))
_NULLABLE = {"O": "nullable-string-array", "b": "nullable-boolean"}
_EXACT_IN_A_DOUBLE = 2**53


class FrameColumn(NamedTuple):
    """A plain array, a nullable one, or a categorical."""

    values: Array
    mask: Array | None = None
    """True where a value is missing."""
    categories: Array | None = None
    """What the values are the codes of."""
    is_ordered: bool = False
    is_shuffled: bool = False

    @property
    def names(self) -> Values:
        assert self.categories
        return self.categories.form.present(self.categories.values(whole(self.categories.shape)))

    def nodes(self, path: str) -> dict[str, Node]:
        """Spell it as AnnData does today."""

        def leaf(array: Array, has_rows: bool = True) -> Leaf:
            return marked(Leaf(array=array, is_shuffled=self.is_shuffled and has_rows))

        if self.categories:
            ordered = {"ordered": Attribute(self.is_ordered)}
            members = {"codes": leaf(self.values), "categories": leaf(self.categories, False)}
            group = Group(attributes=marks("categorical") | ordered)
        elif self.mask:
            members = {"values": leaf(self.values), "mask": leaf(self.mask)}
            group = Group(
                attributes=marks(_NULLABLE.get(self.values.dtype.kind, "nullable-integer"))
            )
        else:
            return {path: leaf(self.values)}
        return {path: group, **{child(path, name): node for name, node in members.items()}}

    def as_one_array(self, path: str) -> Array:
        """Codes, or values with NaN or None for those that are missing."""
        if self.categories:
            form = Codes(self.values.dtype, names := self.names)
            return ItemwiseArray.of(self.values, form, partial(_checked_codes, path, len(names)))
        if not self.mask:
            return self.values
        shown = MaybeText() if self.values.dtype.hasobject else _DOUBLE
        return _Masked(
            path=path, shape=self.mask.shape, form=shown, own=self.values, mask=self.mask
        )


def column_at(source: Source, path: str) -> FrameColumn | None:
    node, arrays = source.nodes[path], source.arrays
    if isinstance(node, Leaf):
        frame, name = parent_of(path), name_of(path)
        # Where AnnData 0.7 and 0.6 keep categories.
        homes = f"{frame}/__categories/{name}", child(parent_of(frame), f"uns/{name}_categories")
        home = next((home for home in homes if home in arrays), None)
        if home is None or node.array.dtype.kind != "i":
            return FrameColumn(as_text(node.array), is_shuffled=node.is_shuffled)
        is_ordered = bool(plain_attribute(source.nodes[home], "ordered"))
        return FrameColumn(node.array, None, as_text(arrays[home]), is_ordered, node.is_shuffled)
    encoding = encoding_of(node)
    names = ("codes", "categories") if encoding == "categorical" else ("values", "mask")
    first, second = source.nodes.get(child(path, names[0])), child(path, names[1])
    second = second if second in arrays else child(second, "values")  # no category is missing
    if not isinstance(first, Leaf) or second not in arrays:
        return None
    if encoding == "categorical":
        is_ordered = bool(plain_attribute(node, "ordered"))
        return FrameColumn(
            first.array, None, as_text(arrays[second]), is_ordered, first.is_shuffled
        )
    if encoding.startswith("nullable-") and arrays[second].shape == first.array.shape:
        return FrameColumn(as_text(first.array), arrays[second], is_shuffled=first.is_shuffled)
    return None


def as_text(array: Array) -> Array:
    """AnnData takes any string for text."""
    if array.dtype.kind in "SU" or array.form.name == "bytes":
        return ItemwiseArray.of(array, Text(), partial(_as_items, array.form.present))
    return array


def _as_items(present: Any, stored: Values) -> Values:
    items = present(stored).tolist()
    return objects((encode(i) if isinstance(i, str) else i for i in items), stored.shape)


def united(columns: Sequence[FrameColumn], path: str) -> Sequence[FrameColumn]:
    """Give the columns of several files one kind, and one list of categories."""
    if all(column.categories for column in columns):
        names, is_ordered = [column.names for column in columns], True
        if not all(
            c.is_ordered and n.tolist() == names[0].tolist()
            for c, n in zip(columns, names, strict=True)
        ):
            names[0], is_ordered = united_names(names), False
        return [_recoded(column, names[0], is_ordered, path) for column in columns]
    columns = [_spelled_out(column, path) for column in columns]
    if any(column.values.dtype.kind == "f" for column in columns):
        return [FrameColumn(c.as_one_array(path), is_shuffled=c.is_shuffled) for c in columns]
    if not any(column.mask for column in columns):
        return columns
    return [
        column._replace(
            mask=column.mask or ConstantArray(path=path, shape=column.values.shape, form=_BOOL)
        )
        for column in columns
    ]


def united_names(lists: Sequence[Values]) -> Values:
    """Sort all categories as `anndata.concat` does."""
    filled = [names for names in lists if len(names)] or lists
    if not any(names.dtype.hasobject for names in filled):
        return np.unique(np.concatenate(filled))
    texts = sorted({str(name) for names in filled for name in names.tolist()}, key=natural_order)
    return objects(texts, (len(texts),))


def codes_among(codes: Array, own: Values, names: Values, path: str) -> Array:
    """Return the codes that stand for the same among more names."""
    places = {name: place for place, name in enumerate(names.tolist())}
    own = own.astype(str) if names.dtype.hasobject and not own.dtype.hasobject else own
    table = np.array(
        [*map(places.__getitem__, own.tolist()), -1], np.min_scalar_type(-len(names) - 1)
    )
    return ItemwiseArray.of(codes, form_of(table.dtype), partial(_looked_up, path, table))


def _recoded(column: FrameColumn, names: Values, is_ordered: bool, path: str) -> FrameColumn:
    codes = codes_among(column.values, column.names, names, path)
    categories = MemoryArray.of(path, names)
    if names.dtype.hasobject:
        categories = MemoryArray.of(path, objects(map(encode, names), names.shape), Text())
    return column._replace(values=codes, categories=categories, is_ordered=is_ordered)


def _spelled_out(column: FrameColumn, path: str) -> FrameColumn:
    if not (categories := column.categories):
        return column
    table = np.append(categories.values(whole(categories.shape)), categories.form.blank((1,)))
    values = ItemwiseArray.of(column.values, categories.form, partial(_looked_up, path, table))
    mask = ItemwiseArray.of(column.values, _BOOL, np.signbit)
    return FrameColumn(values, mask, is_shuffled=column.is_shuffled)


def _looked_up(path: str, table: Values, codes: Values) -> Values:
    """The table ends with what -1 stands for."""
    return np.asarray(table[_checked_codes(path, len(table) - 1, codes)])


def _checked_codes(path: str, count: int, codes: Values) -> Values:
    if len(wrong := codes[(codes < -1) | (codes >= count)]):
        raise DamageError(
            f"{path!r} has the code {wrong[0]}, and {count:,} categories. Write it again, or leave "
            "it out."
        )
    return codes


@dataclass(eq=False, kw_only=True)
class _Masked(Composite, KnowsRowSizes):
    """What is stored under a mask is any value, which must not pass for a real one."""

    own: Array
    mask: Array

    @property
    def inputs(self) -> Sequence[Array]:
        return [self.own, self.mask]

    def through_library(self) -> Array:
        return replace(self, own=independent(self.own), mask=independent(self.mask))

    def read(self, region: Region, out: Values) -> int:
        values, is_missing = self.own.values(region), self.mask.values(region).astype(bool)
        there = values[~is_missing] if values.dtype.kind in "iu" else np.zeros(0, int)
        if max(int(there.max(initial=0)), -int(there.min(initial=0))) > _EXACT_IN_A_DOUBLE:
            raise DamageError(
                f"{self.path!r} has integers that are too large for a float with NaN. Read "
                f"{self.path + '/values'!r} and {self.path + '/mask'!r} without decode."
            )
        out[...] = values
        out[is_missing] = MaybeText.missing if out.dtype.hasobject else np.nan
        return values.nbytes

    def find_row_sizes(self) -> RowSizes:
        return self.own.sizes.by_row or RowSizes.even(self.shape[0], 0)

    @property
    def grain(self) -> Shape:
        return self.own.grain
