"""Sequences that are given by offsets, or padded: a sample for each row, with its neighbours."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkflow.base.errors import UsageError, counted
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Sparse, form_of
from chunkflow.model.neighbours import NeighbourArray, NeighbourMask
from chunkflow.plans.permutation import Integers, Labels
from chunkflow.plans.rows import Rows, as_array, pick, runs_of
from chunkflow.plans.sequences import Neighbourhood, stretches
from chunkflow.reading.padding import MASK_SUFFIX
from chunkflow.reading.table import Table

_FURTHEST = 2**48


def checked_offsets(table: Table, offsets: Any) -> dict[str, Integers]:
    if not isinstance(offsets, Mapping) or not offsets:
        raise UsageError(
            f"offsets takes a dict by column, such as {{'x': [-1, 0]}}, not {offsets!r:.60}."
        )
    found = {}
    for name, given in offsets.items():
        if isinstance(table.column(name).array.form, Sparse):
            raise UsageError(f"{name!r} is sparse, and can gain no axis. Leave it out of offsets.")
        own = np.asarray(given if isinstance(given, Sequence | np.ndarray) else ())
        if own.ndim != 1 or own.dtype.kind not in "iu" or not len(own) > 0:
            raise UsageError(
                f"The offsets of {name!r} are {given!r:.60}. Give some whole numbers, such as "
                "[-1, 0] or range(16)."
            )
        found[name] = own.astype(np.int64).clip(-_FURTHEST, _FURTHEST)
    return found


def with_neighbours(
    table: Table,
    rows: Rows,
    offsets: Mapping[str, Integers],
    step: int,
    groups: Sequence[Labels],
    *,
    pad: bool,
) -> tuple[Table, Rows]:
    """Return a table of as many rows, and those of them that are samples."""
    positions, lengths = stretches(rows, groups)
    firsts = as_array(pick(rows, positions))
    order = np.argsort(firsts)
    starts, stops = firsts[order], (firsts + lengths)[order]
    if (starts[1:] < stops[:-1]).any():
        raise UsageError(
            "This dataset has a row more than once, which could have other neighbours each time. "
            "Make the sequences first, and take the subset of those."
        )
    every = np.concatenate([[0], *offsets.values()])
    before, after = (0, 0) if pad else (-int(every.min()), int(every.max()))
    counts = np.maximum(0, (lengths - before - after - 1) // step + 1)
    if not counts.any():
        raise UsageError(
            f"None of the dataset's {counted(len(rows), 'row')} has all those neighbours without a "
            "gap or a change of group. Give smaller offsets, or pad=True."
        )
    arrays = table.arrays
    for name, own in offsets.items():
        around = Neighbourhood(own, starts, stops)
        arrays[name] = _neighbours(arrays[name], around)
        if pad:
            arrays[_mask_name(table, name)] = _mask(arrays[name], around)
    wider = Table.of(table.location, arrays, table.ledger, files=table.files)
    return replace(wider, counter=table.counter), runs_of(rows, positions + before, counts, step)


def _mask_name(table: Table, name: str) -> str:
    if (mask := name + MASK_SUFFIX) in table.columns:
        raise UsageError(
            f"The mask of {name!r} would replace the column {mask!r}. Leave that out with "
            "open_dataset(columns=...)."
        )
    return mask


def _neighbours(array: Array, around: Neighbourhood) -> Array:
    names = array.dimension_names
    return NeighbourArray(
        path=array.path,
        shape=(array.shape[0], len(around.offsets), *array.shape[1:]),
        form=array.form,
        compression=array.compression,
        dimension_names=names and (names[0], None, *names[1:]),
        inner=array,
        around=around,
    )


def _mask(array: Array, around: Neighbourhood) -> Array:
    names = array.dimension_names
    return NeighbourMask(
        path=array.path + MASK_SUFFIX,
        shape=array.shape[:2],
        form=form_of(np.dtype(bool)),
        dimension_names=names and names[:2],
        around=around,
    )
