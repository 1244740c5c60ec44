"""Several datasets as one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from chunkflow.base.errors import SourceError, UsageError, counted, listing
from chunkflow.dataset.dataset import Dataset
from chunkflow.dataset.lifetime import Lifetime
from chunkflow.dataset.origins import Origin
from chunkflow.formats.anndata import has_cells
from chunkflow.formats.meaning.context import relations_of
from chunkflow.model.arrays import Array
from chunkflow.model.assigned import PartNumbers
from chunkflow.model.forms import Codes, MaybeText
from chunkflow.model.stacked import StackedArray
from chunkflow.plans.rows import end_to_end
from chunkflow.plans.weighting import Mixture
from chunkflow.reading.table import Table
from chunkflow.transforms.decoding.frames import codes_among, united_names
from chunkflow.transforms.joining.checks import JoinChecks, MismatchError, describe_rows_of
from chunkflow.transforms.source_columns import require_free_name

_LEAVE_OUT = "Open the datasets with columns=[...] to leave it out"
_AS_A_LIST = f"{_LEAVE_OUT}, or their files as a list with decode=True, which orders the genes"


def concat(
    datasets: Iterable[Dataset],
    shares: Sequence[float] | None = None,
    source_index: str | None = None,
) -> Dataset:
    """Make one dataset of several, without reading them. It reads under the first one's budget.

    Parameters
    ----------
    datasets
        They have the same columns, and may be subsets, splits, or like sequences or patches.
    shares
        Each one's part of a shuffled epoch, such as `[0.7, 0.3]`. A small dataset then repeats
        evenly. Without them, and without a shuffle, every row comes once.
    source_index
        A name for a column that holds the number of each row's dataset.

    Returns
    -------
    Dataset
        The rows of each in turn.

    Raises
    ------
    UsageError
        The columns differ in their names, types or shapes, or an argument is wrong.
    SourceError
        A column means something else in one of them, as with other units or categories.

    Examples
    --------
    >>> ds = chunkflow.open_dataset("data.h5")
    >>> both = chunkflow.concat([ds.subset([4, 5]), ds.subset([0])], source_index="part")
    >>> batch = both.take(slice(None))
    >>> batch["id"].tolist(), batch["part"].tolist()
    ([4, 5, 0], [0, 0, 1])
    """
    parts = _checked(datasets)
    first, tables = parts[0], [part._table for part in parts]
    columns = _with_united_categories([table.arrays for table in tables])
    _require_same_columns(tables, columns)
    origins = [origin for part in parts for origin in part._origins]
    _require_same_meaning(origins, first.columns)
    starts = [0, *accumulate(table.length for table in tables)]
    arrays = {name: _stacked([own[name] for own in columns]) for name in first.columns}
    numbers = PartNumbers.of(str(source_index), starts)
    if source_index is not None:
        arrays[require_free_name(source_index, arrays)] = numbers
    location = listing(dict.fromkeys(table.location for table in tables), 3)
    files = [file for table in tables for file in table.files]
    sources = [
        replace(source, rows=range(start + source.rows.start, start + source.rows.stop))
        for part, start in zip(parts, starts, strict=False)
        for source in part.sources
    ]
    return Dataset(
        Table.of(location, arrays, tables[0].ledger, tables[0].span, files),
        end_to_end([part._rows for part in parts], starts),
        dict(first.attrs),
        first._labels.of_columns(arrays),
        sources,
        any(part._is_shuffled for part in parts),
        [numbers, *_episodes(parts)],
        Lifetime(location, (), parts=[part._lifetime for part in parts]),
        origins,
        _mixture(parts, starts, shares),
    )


def _checked(datasets: Any) -> list[Dataset]:
    is_listed = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset)
    parts = list(datasets) if is_listed else []
    if not parts or not all(isinstance(part, Dataset) for part in parts):
        raise UsageError(
            f"concat takes a list of datasets, not {datasets!r:.60}. To join files, give their "
            "names to open_dataset."
        )
    for part in parts:
        part._lifetime.require_open()
    return parts


def _with_united_categories(columns: list[dict[str, Array]]) -> list[dict[str, Array]]:
    for name in columns[0]:
        forms = [own[name].form for own in columns if name in own]
        lists = [form.names for form in forms if isinstance(form, Codes)]
        if len(lists) == len(columns) and not all(map(forms[0].is_like, forms)):
            names = united_names(lists)
            for own, old in zip(columns, lists, strict=True):
                codes = codes_among(own[name], old, names, name)
                own[name] = replace(codes, form=Codes(codes.dtype, names))
    return columns


def _kind_of_samples(table: Table) -> str:
    if table.patching:
        return f"patches along {counted(len(table.patching.grids[0].shown), 'side')}"
    return f"sequences of {table.span}" if table.span else "rows"


def _require_same_columns(tables: list[Table], columns: list[dict[str, Array]]) -> None:
    first = tables[0]
    for number, table in enumerate(tables):
        which = f"dataset {number} ({table.location})"
        if len(set(spans := list(map(_kind_of_samples, (table, first))))) > 1:
            raise UsageError(f"Cannot join {which}, of {spans[0]}, to {spans[1]}. Make them alike.")
        faults = {
            "lacks": [name for name in first.columns if name not in table.columns],
            "also has": [name for name in table.columns if name not in first.columns],
        }
        if said := [
            f"{verb} {listing(map(repr, names))}" for verb, names in faults.items() if names
        ]:
            raise UsageError(
                f"Against the first, {which} {' and '.join(said)}. Open all with the same "
                "columns=, or assign what is missing."
            )
        kinds = {n: [describe_rows_of(columns[t][n]) for t in (number, 0)] for n in first.columns}
        if said := [
            f"{n!r} is {own}, not {other}" for n, (own, other) in kinds.items() if own != other
        ]:
            is_volume = any(len(array.shape) > 2 for array in first.arrays.values())
            advice = " For volumes of several shapes, join their patches." * is_volume
            raise UsageError(
                f"Against the first, in {which} {listing(said, 4)}. {_LEAVE_OUT}.{advice}"
            )
        for name, array in columns[number].items():
            forms = array.form, columns[0][name].form
            is_alike = forms[0].is_like(forms[1]) or forms[1].is_like(forms[0])
            if any(isinstance(form, Codes) for form in forms) and not forms[0].is_like(forms[1]):
                raise SourceError(
                    f"Only some of the datasets have {name!r} as a categorical. {_LEAVE_OUT}."
                )
            if array.dtype.kind not in "SU" and not is_alike:
                raise SourceError(
                    f"Cannot join {name!r}: what is stored stands for other values in {which}, as "
                    "with other categories. Give each dataset its own values first, with "
                    f"ds.assign({name}=ds.take(slice(None))[{name!r}])."
                )


def _require_same_meaning(origins: list[Origin], names: list[str]) -> None:
    """Compare each column among the sources that it comes from. It may be assigned in others."""
    by_place = {origin.place: origin for origin in origins}
    by_places = defaultdict[tuple[Any, ...], list[str]](list)
    for name in names:
        by_places[tuple({o.place: None for o in origins if name in o.columns})].append(name)
    for places, own in by_places.items():
        if len(places) > 1:
            _check_as_a_join([by_place[place] for place in places], own)


def _check_as_a_join(origins: list[Origin], names: list[str]) -> None:
    with ExitStack() as opened:
        as_roots = len({origin.group for origin in origins}) > 1
        sources = [opened.enter_context(closing(origin.reopen(as_roots))) for origin in origins]
        group = "" if as_roots else origins[0].group
        found = {name: sources[0].resolve(f"{group}/{name}".strip("/")) for name in names}
        # The column of a pandas frame is no node. Its form says what it means.
        paths = {name: path for name, path in found.items() if path}
        arrays = [source.arrays.get(path) for source in sources for path in paths.values()]
        rows = {
            row for array in arrays if array for row in (array.dimension_names or ())[:1] if row
        }
        is_cut = origins[0].is_cut
        relations = relations_of(sources, rows, shares_coordinates=not is_cut)
        checks = JoinChecks(sources, relations)
        for name, path in paths.items():
            try:
                if path in relations.ties:
                    raise MismatchError(f"it is {relations.ties[path]}")
                checks.nodes_at(path, any_shape=is_cut)
            except MismatchError as error:
                remedy = _AS_A_LIST if has_cells(sources[0]) else _LEAVE_OUT
                cause = str(error).removesuffix("; open each source by itself")
                raise SourceError(f"Cannot join {name!r}: {cause}. {remedy}.") from None


def _stacked(arrays: list[Array]) -> Array:
    stacked = StackedArray.of(arrays, (sum(a.shape[0] for a in arrays), *arrays[0].shape[1:]))
    stacked.form = next((a.form for a in arrays if isinstance(a.form, MaybeText)), stacked.form)
    return stacked


def _episodes(parts: list[Dataset]) -> list[Array]:
    """Return arrays that change wherever those of a part do."""

    def nth(part: Dataset, number: int) -> Array:
        has_it = number < len(part._episodes)
        return part._episodes[number] if has_it else PartNumbers.of("", [0, part._table.length])

    count = max(len(part._episodes) for part in parts)
    return [_stacked([nth(part, number) for part in parts]) for number in range(count)]


def _mixture(parts: list[Dataset], starts: list[int], shares: Any) -> Mixture | None:
    if shares is None:
        if any(part._mixture for part in parts):
            raise UsageError("One of these datasets has shares of its own. Give shares for all.")
        return None
    given = np.asarray(shares)
    is_numbers = given.dtype.kind in "iuf" and given.shape == (len(parts),)
    if not (is_numbers and np.isfinite(given).all() and given.min() >= 0 and given.max() > 0):
        raise UsageError(
            f"shares needs a number from 0 for each of {counted(len(parts), 'dataset')}, such as "
            f"[0.7, 0.3] for two, not {shares!r:.60}."
        )
    inner = [part._mixture or Mixture(np.zeros(1, np.int64), np.ones(1)) for part in parts]
    return Mixture(
        np.concatenate([own.starts + start for own, start in zip(inner, starts, strict=False)]),
        np.concatenate([own.shares * s for own, s in zip(inner, given / given.sum(), strict=True)]),
    )
