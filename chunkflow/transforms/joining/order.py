"""The order of joined sources by their values, and a word where time runs backwards."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from chunkflow.base.errors import DamageError, SourceError, UsageError, warn
from chunkflow.base.patterns import lineage, natural_order, unknown_name
from chunkflow.formats.meaning.axes import dimensions_of
from chunkflow.formats.meaning.units import decoded, differing_scale, is_time, scales_of
from chunkflow.formats.pandas import is_pandas_table
from chunkflow.model.tree import Leaf, Source, child, name_of
from chunkflow.plans.regions import whole


def sorted_by(sources: Sequence[Source], column: str, group: str) -> list[Source]:
    """Sort by each source's first value of a column. Those without rows come last."""
    leaves = [_column(source, child(group, column.strip("/"))) for source in sources]
    try:
        firsts = _rows_at(leaves, last=False)
        keys = {s: first for s, first in zip(sources, firsts, strict=True) if first is not None}
        if missing := [
            source for source, key in keys.items() if any(x != x or x is None for x in key)
        ]:
            raise ValueError(f"its first value in {missing[0].location} is missing")
        return sorted(keys, key=keys.__getitem__) + [s for s in sources if s not in keys]
    except (ValueError, TypeError) as error:
        raise SourceError(
            f"The sources cannot be sorted by {column!r}: {error}. List them in order, and give "
            "sort=False."
        ) from None


def _column(source: Source, name: str) -> Leaf:
    if isinstance(leaf := source.nodes.get(source.resolve(name) or ""), Leaf):
        return leaf
    for frame in (path for path in source.groups if is_pandas_table(source, path)):
        from chunkflow.formats.pandas.columns import frame_columns

        for own, array in frame_columns(source, frame).items():
            if name in (own, child(frame, own)):
                return Leaf(array=array)
    raise UsageError(
        f"Cannot sort {source.location}. {unknown_name(name, source.arrays, 'column')}"
    )


def _rows_at(leaves: Sequence[Leaf], *, last: bool) -> list[list[Any] | None]:
    """Return the first or last row of each, as values that compare across the sources."""
    scales = [scales_of(leaf) for leaf in leaves]
    must_decode = any(differing_scale(scales[0], own) for own in scales)
    rows: list[list[Any] | None] = []
    for leaf, own in zip(leaves, scales, strict=True):
        array = leaf.array
        if not all(array.shape):
            rows.append(None)
            continue
        row = [slice(count - 1, count) if last else slice(0, 1) for count in array.shape[:1]]
        values = array.form.present(array.values((*row, *whole(array.shape[1:]))))
        values = decoded(values, own) if must_decode else values
        rows.append([natural_order(x) if isinstance(x, str | bytes) else x for x in values.flat])
    return rows


def warn_of_backward_time(sources: Sequence[Source], rows: Collection[str], group: str) -> None:
    for path, is_coordinate in _times(sources, rows, group):
        leaves = [node for source in sources if isinstance(node := source.nodes[path], Leaf)]
        with suppress(ValueError, TypeError, DamageError):  # such times cannot be compared
            ends = zip(
                sources, _rows_at(leaves, last=False), _rows_at(leaves, last=True), strict=True
            )
            spans = [(first, last, s.location) for s, first, last in ends if first and last]
            if any(last < first for first, last, _ in spans):
                continue  # it is not meant to rise
            in_order = sorted(spans)
            can_be_mended = all(one[1] < other[0] for one, other in pairwise(in_order))
            steps = [(one, other) for one, other in pairwise(spans) if other[0] < one[1]]
            # A plain column may well start anew in each source, as in recordings.
            if steps and (is_coordinate or can_be_mended):
                name = path.removeprefix(f"{group}/")
                remedy = (
                    f"Give sort={name!r} to join them in its order, or sort=True to keep this one."
                    if can_be_mended
                    else "Their times overlap. Give sort=True to join them all the same."
                )
                (_, _, before), (_, _, after) = steps[0]
                warn(f"{name!r} runs backwards from {before} to {after}. {remedy}")
                return


def _times(
    sources: Sequence[Source], rows: Collection[str], group: str
) -> Iterator[tuple[str, bool]]:
    """Yield the arrays that may date the rows, with whether each is a dimension's coordinate."""
    for path, leaf in sources[0].nodes.items():
        if not isinstance(leaf, Leaf) or leaf.is_shuffled or leaf.array.dtype.kind not in "iufM":
            continue
        name, dimensions = name_of(path), dimensions_of(leaf.array)
        is_column = len(dimensions) == 1 and dimensions[0] in {None, *rows}
        is_coordinate = dimensions == (name,)
        # As a plain column, "t" may be a temperature, and "month" goes round.
        spelled = name if is_coordinate or name.lower() not in ("t", "day", "month") else ""
        is_shared = group in lineage(path) and all(path in source.arrays for source in sources)
        if is_column and is_time(spelled, leaf) and is_shared:
            yield path, is_coordinate
