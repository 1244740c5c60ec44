"""Checking how a user wants a dataset cut into patches, and making the table of those."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from chunkflow.base.arguments import whole_number
from chunkflow.base.errors import UsageError, counted, warn
from chunkflow.base.patterns import unknown_name
from chunkflow.dataset.dividing import (
    groups_of,
    require_dense,
    require_plain_rows,
    require_rows_in_order,
)
from chunkflow.formats.meaning.axes import dimensions_of
from chunkflow.model.arrays import Array
from chunkflow.model.patches import PatchArray
from chunkflow.model.tiles import tiles_of
from chunkflow.plans.patches import PatchAxis, PatchGrid
from chunkflow.plans.regions import Shape
from chunkflow.plans.rows import Rows, as_array, pick
from chunkflow.plans.sequences import stretches
from chunkflow.plans.tiling import Cut, choose_block
from chunkflow.reading.table import Table

Extents = int | Sequence[int] | Mapping[str, int]
AxisKey = int | str
"""A dimension's name, or an axis of the largest column. The rows are always 0."""
Keys = tuple[AxisKey | None, ...]


class Volume(NamedTuple):
    """What is cut: a dataset's rows, and the variables that go with them."""

    table: Table
    rows: Rows
    others: Mapping[str, Array]
    episodes: Sequence[Array]
    is_shuffled: bool
    is_stacked: bool
    """Whether each row is a whole source."""


def patches_of(volume: Volume, shape: Any, step: Any, axes: Any, jitter: bool) -> Table:
    table = volume.table
    require_plain_rows(table, "patches")
    require_dense(table, "patches")
    named, sizes = _sizes(shape, axes)
    steps = _steps(step, named, sizes)
    wanted, keys = _keys(volume, named)
    arrays = {n: a for n, a in (table.arrays | dict(volume.others)).items() if n in keys}
    order = list(
        dict.fromkeys(k for own in _largest_first(keys, arrays) for k in own if k in wanted)
    )
    order = [0, *(key for key in order if key != 0)]
    given = dict(zip(wanted, zip(named, sizes, steps, strict=True), strict=True))
    grid_axes = [
        _axis(volume, key, arrays, keys, *given[key], jitter) if key in given else _whole(volume)
        for key in order
    ]
    cuts = {
        name: Cut(
            array.shape,
            array.sizes.item_nbytes,
            [order.index(key) if key in order else None for key in keys[name]],
            grid_axes,
        )
        for name, array in arrays.items()
    }
    tiles = {name: cut.tile(_chunks_of(arrays[name])) for name, cut in cuts.items()}
    block = choose_block(list(cuts.values()), list(tiles.values()))
    grid = PatchGrid(grid_axes, list(map(order.index, wanted)), block)
    drops_rows = volume.is_stacked and 0 not in wanted
    columns = {
        name: _column(arrays[name], grid, cut, tiles[name], int(drops_rows and cut.along[0] == 0))
        for name, cut in cuts.items()
    }
    cut_up = Table.of(table.location, columns, table.ledger, files=table.files)
    return replace(cut_up, counter=table.counter)


def _largest_first(keys: Mapping[str, Keys], arrays: Mapping[str, Array]) -> list[Keys]:
    return [keys[name] for name in sorted(keys, key=lambda name: -len(arrays[name].shape))]


def _chunks_of(array: Array) -> Shape | None:
    return array.chunks or (array.grain if math.prod(array.grain) > 1 else None)


def _column(array: Array, grid: PatchGrid, cut: Cut, tile: Shape, dropped: int) -> PatchArray:
    return PatchArray(
        path=array.path,
        shape=(len(grid), *cut.box[dropped:]),
        form=array.form,
        compression=array.compression,
        dimension_names=("patch", *dimensions_of(array)[dropped:]),
        inner=tiles_of(array, tile),
        grid=grid,
        cut=cut,
    )


def _listed(given: Any) -> list[Any]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if is_several else [given]


def _sizes(shape: Any, axes: Any) -> tuple[list[AxisKey], list[int]]:
    if isinstance(shape, Mapping):
        if axes is not None:
            raise UsageError("A shape by the names of dimensions has its axes. Leave out axes=.")
        axes, shape = list(shape), list(shape.values())
    sizes = [whole_number("Each side of a patch", size, 1) for size in _listed(shape)]
    named = list(range(len(sizes))) if axes is None else _listed(axes)
    are_alike = all(isinstance(a, str) for a in named) or all(
        isinstance(a, int | np.integer) and not isinstance(a, bool) for a in named
    )
    if not sizes or len(named) != len(sizes) or not are_alike:
        raise UsageError(
            f"A patch of {tuple(sizes)} cannot have the axes {tuple(named)}. Give some sides, and "
            "for each the number of an axis, or for each the name of a dimension."
        )
    return [axis if isinstance(axis, str) else int(axis) for axis in named], sizes


def _steps(step: Any, named: list[AxisKey], sizes: list[int]) -> list[int]:
    if isinstance(step, Mapping):
        if unknown := [name for name in step if name not in named]:
            raise UsageError(f"step has {unknown[0]!r}, and the patch only {named}. Use those.")
        step = [step.get(name, size) for name, size in zip(named, sizes, strict=True)]
    steps = sizes if step is None else _listed(step)
    steps = steps * len(sizes) if np.ndim(step) == 0 and step is not None else steps
    if len(steps) != len(sizes):
        raise UsageError(
            f"step is {step!r}, for a patch of {tuple(sizes)}. Give one for each side."
        )
    return [whole_number("Each step", own, 1) for own in steps]


def _keys(volume: Volume, named: list[AxisKey]) -> tuple[list[AxisKey], dict[str, Keys]]:
    """Return the axes to cut, and those of each array that is to come."""
    columns = volume.table.arrays
    dimensions = {name: dimensions_of(a) for name, a in (columns | dict(volume.others)).items()}
    firsts = {dimensions[name][0] for name in columns} - {None}
    keys: dict[str, Keys] = {
        name: tuple(0 if own in firsts else own for own in names)
        for name, names in dimensions.items()
    }
    keys |= {name: (0, *keys[name][1:]) for name in columns}
    if isinstance(named[0], str):
        known = {own for name in columns for own in dimensions[name] if own}
        if not known:
            raise UsageError("These columns have no named dimensions. Give the shape as a tuple.")
        if unknown := [name for name in named if name not in known]:
            raise unknown_name(unknown[0], sorted(known), "dimension")
        wanted = [0 if name in firsts else name for name in named]
    else:
        wanted = _by_position(columns, keys, list(map(int, named)))
    if len(set(wanted)) < len(wanted):
        raise UsageError(f"The axes {tuple(named)} name one axis twice. Name each once.")
    is_cut = {name: any(key in wanted for key in own) for name, own in keys.items()}
    return wanted, {name: own for name, own in keys.items() if name in columns or is_cut[name]}


def _by_position(
    columns: Mapping[str, Array], keys: dict[str, Keys], axes: list[int]
) -> list[AxisKey]:
    """Find the axes of the largest column in the others, and note them in `keys`."""
    top = max(columns, key=lambda name: (len(columns[name].shape), columns[name].nbytes))
    shape, rank = columns[top].shape, len(columns[top].shape)
    if not all(-rank <= axis < rank for axis in axes):
        raise UsageError(
            f"A patch over the axes {tuple(axes)} does not fit {top!r}, which has the shape "
            f"{shape} and the most axes. Give fewer sides, or other axes."
        )
    keys[top] = tuple(axis if key is None else key for axis, key in enumerate(keys[top]))
    wanted = [key for axis in axes if (key := keys[top][axis]) is not None]
    from_the_end = [axis % rank - rank for axis in axes]
    beside_the_rows = [axis * (axis > -rank) for axis in from_the_end]
    ways = axes, from_the_end, [axis % rank for axis in axes], beside_the_rows
    inner = sum(map(bool, beside_the_rows))
    for name, array in columns.items():
        is_named = None not in keys[name] and all(isinstance(k, str) or not k for k in wanted)
        if name == top or is_named:
            continue
        own: list[AxisKey | None] = [0, *[None] * (len(array.shape) - 1)]
        if found := next((way for way in ways if _fits(array.shape, way, shape, axes)), None):
            for axis, key in zip(found, wanted, strict=True):
                own[axis] = key
        elif len(array.shape) == rank or len(array.shape) > inner > 1:
            raise UsageError(
                f"{name!r} has the shape {array.shape} and {top!r} has {shape}, so one box cannot "
                "cut both. Leave one out with columns=."
            )
        else:  # it lacks some of the axes, so only a name says that it has any
            own[1:] = keys[name][1:]
        keys[name] = tuple(own)
    return wanted


def _fits(shape: Shape, axes: list[int], largest: Shape, its_axes: list[int]) -> bool:
    if not all(-len(shape) <= axis < len(shape) for axis in axes):
        return False
    pairs = list(zip(axes, its_axes, strict=True))
    # One length alone may agree by chance, so the rows then stay the rows.
    moves_rows = any((a % len(shape) == 0) != (b % len(largest) == 0) for a, b in pairs)
    is_alike = all(shape[a] == largest[b] for a, b in pairs)
    are_apart = len({a % len(shape) for a in axes}) == len({b % len(largest) for b in its_axes})
    return is_alike and are_apart and not (moves_rows and len(axes) == 1)


def _axis(
    volume: Volume,
    key: AxisKey,
    arrays: Mapping[str, Array],
    keys: Mapping[str, Keys],
    name: AxisKey,
    size: int,
    step: int,
    jitter: bool,
) -> PatchAxis:
    found = {n: arrays[n].shape[own.index(key)] for n, own in keys.items() if key in own}
    if len(set(found.values())) > 1:
        raise UsageError(
            f"The dimension {name!r} has several lengths: {found}. Choose with columns=."
        )
    firsts, lengths = np.zeros(1, np.int64), np.array([next(iter(found.values()))])
    if key == 0:
        if size > 1:
            require_rows_in_order(volume.table, volume.is_shuffled, "patches")
        firsts, lengths = _stretches(volume)
    if size > (longest := int(lengths.max(initial=0))):
        advice = "; stack=True has added a first one" * volume.is_stacked
        raise UsageError(
            f"A patch of {size:,} along axis {name!r} is larger than {volume.table.location}, "
            f"which has {longest:,} there{' without a break' * (len(lengths) > 1)}. Choose a "
            f"smaller patch, or other axes{advice}."
        )
    if unused := int(lengths[lengths < size].sum()):
        warn(f"No patch has {counted(unused, 'row')}, which lie in runs of fewer than {size:,}.")
    return PatchAxis(
        size, step, firsts[lengths >= size], lengths[lengths >= size], step // 2 * jitter
    )


def _stretches(volume: Volume) -> tuple[Any, Any]:
    groups = groups_of(volume.table, volume.rows, volume.episodes, None)
    positions, lengths = stretches(volume.rows, groups)
    return as_array(pick(volume.rows, positions)), lengths


def _whole(volume: Volume) -> PatchAxis:
    """The rows come whole: those of each episode, or each one alone if it is a whole source."""
    firsts, lengths = _stretches(volume)
    if volume.is_stacked and len(lengths):
        return PatchAxis(1, 1, firsts, lengths)
    has_gaps = len(stretches(volume.rows, ())[0]) != 1
    if has_gaps or lengths.min() != lengths.max():
        raise UsageError(
            "The rows come whole in these patches, so they have to be one run, or episodes of one "
            "length. Cut them too: a side of 1 gives patches of single rows."
        )
    return PatchAxis(int(lengths[0]), 1, firsts, lengths)
