"""Checking how a user wants rows divided, and planning it: splits, sequences and partitions."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from chunkflow.base.arguments import whole_number
from chunkflow.base.errors import UsageError, counted
from chunkflow.base.sizes import MiB, parse_size
from chunkflow.dataset.row_values import RowValues, episodes_of, labels_of, numbered
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Sparse
from chunkflow.plans.partitions import PartitionPlan
from chunkflow.plans.permutation import Labels
from chunkflow.plans.regions import ceil_div, round_up
from chunkflow.plans.rows import Rows, as_array
from chunkflow.plans.sequences import sequence_starts
from chunkflow.plans.splits import split_by_chunk, split_by_group, split_by_row
from chunkflow.plans.working_set import default_partition_nbytes
from chunkflow.reading.table import Table

# Enough to share among many workers, and small enough for any.
_MAPPED_PARTS, _MAPPED_NBYTES = 32, 32 * MiB


def split_rows(
    table: Table,
    rows: Rows,
    fractions: Sequence[float],
    by: str,
    seed: int,
    group: RowValues | None,
) -> Sequence[Rows]:
    shares = list(fractions) if isinstance(fractions, Sequence | np.ndarray) else []
    are_numbers = all(isinstance(share, Real) and share >= 0 for share in shares)
    if not are_numbers or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise UsageError(
            f"split takes fractions that add up to 1, like [0.8, 0.2], not {fractions!r}."
        )
    seed = whole_number("seed", seed, 0)
    if by not in ("row", "chunk"):
        raise UsageError(f"by must be 'row' or 'chunk', not {by!r}.")
    if group is not None:
        if by == "chunk":
            raise UsageError("A split keeps either groups or chunks whole. Leave out by=.")
        parts = split_by_group(rows, labels_of(table, rows, group, "group"), shares, seed)
        too_few = "There are too few groups to give each part one. Ask for fewer parts."
    elif by == "chunk":
        if table.patching:
            blocks = numbered(table.patching.blocks_of(as_array(rows)), "by")
            parts = split_by_group(rows, blocks, shares, seed)
        else:
            parts = split_by_chunk(rows, table.chunk_rows, shares, seed)
        too_few = "There are too few chunks to give each part one. Use by='row'."
    else:
        return split_by_row(rows, shares, seed)
    if any(share and not len(part) for share, part in zip(shares, parts, strict=True)):
        raise UsageError(too_few)
    return parts


def require_plain_rows(table: Table, wanted: str) -> None:
    if table.span or table.has_samples:
        raise UsageError(
            f"These are {'patches' if table.patching else 'sequences'} already. Make the {wanted} "
            "from the dataset of rows."
        )


def require_rows_in_order(table: Table, is_shuffled: bool, wanted: str) -> None:
    if is_shuffled:
        raise UsageError(
            f"The rows of {table.location} were shuffled as it was converted, so they "
            f"form no {wanted}. Convert the source without shuffle."
        )


def require_dense(table: Table, wanted: str) -> None:
    for name in (name for name, array in table.arrays.items() if isinstance(array.form, Sparse)):
        raise UsageError(f"{name!r} is sparse, and forms no {wanted}. Leave it out with columns=.")


def groups_of(
    table: Table, rows: Rows, episodes: Sequence[Array], group: RowValues | None
) -> list[Labels]:
    """Return labels that change wherever a run of rows has to end."""
    groups = [episodes_of(column, rows) for column in episodes]
    return groups if group is None else [*groups, labels_of(table, rows, group, "group")]


def first_rows_of_sequences(rows: Rows, length: int, step: int, groups: Sequence[Labels]) -> Rows:
    starts = sequence_starts(rows, length, step, groups)
    if not len(starts):
        raise UsageError(
            f"No {length:,} of the dataset's {counted(len(rows), 'row')} follow each other "
            "without a gap or a change of group. Choose a smaller length."
        )
    return starts


def plan_partitions(
    table: Table,
    total: int,
    count: int | None,
    rows: int | None,
    nbytes: int | str | None,
    *,
    shuffle: bool,
    seed: int,
) -> PartitionPlan:
    if sum(choice is not None for choice in (count, rows, nbytes)) > 1:
        raise UsageError("Give only one of count, rows and nbytes.")
    table.require(table.costs.total(1), f"reading {table.location}")
    order = whole_number("seed", seed, 0) if shuffle else None
    if count is not None:
        return PartitionPlan(total, min(whole_number("count", count, 1), total), None, order)
    length = _rows_within(table, nbytes) if rows is None else whole_number("rows", rows, 1)
    return PartitionPlan.of_rows(total, length, order)


def rows_to_map_at_once(table: Table, total: int) -> int:
    few = round_up(max(1, ceil_div(total, _MAPPED_PARTS)), table.chunk_rows)
    return min(few, _rows_within(table, None), _rows_within(table, _MAPPED_NBYTES))


def _rows_within(table: Table, nbytes: int | str | None) -> int:
    if nbytes is None:
        most = max(
            table.chunk_rows * table.reserved_row_nbytes,
            default_partition_nbytes(table.costs, table.ledger.limit),
        )
    else:
        most = parse_size(nbytes, "nbytes")
    rows = max(1, most // max(1, table.reserved_row_nbytes * (table.span or 1)))
    return rows - rows % table.chunk_rows or rows
