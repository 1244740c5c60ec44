"""From what a user appends to values as they are stored. Nothing is changed but by rounding."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from chunkflow.base.casting import cast
from chunkflow.base.errors import UsageError, counted, listing
from chunkflow.base.limits import path_refusal
from chunkflow.base.patterns import lineage
from chunkflow.model.forms import Bytes, Form, Ragged, Text, Values, encode, form_of, objects
from chunkflow.model.in_memory import as_array, is_tensor
from chunkflow.plans.regions import Shape
from chunkflow.writing import series

_NUMBERS = "biufc"
_USER_DEFINED = 2


class ColumnType(NamedTuple):
    """What a column holds."""

    form: Form
    row_shape: Shape | None
    """None until the first batch tells."""


def flattened(tree: Any, argument: str) -> dict[str, Any]:
    """Name what is in nested dicts by its path."""
    if hasattr(tree, "iloc") and hasattr(tree, "columns"):  # a DataFrame
        if not tree.columns.is_unique:
            raise UsageError(f"{argument} must name each column once.")
        if others := [label for label in tree.columns if not isinstance(label, str)]:
            raise UsageError(
                f"{others[0]!r} is no name for an array. Give frame.rename(columns=str) in place "
                "of the frame."
            )
        tree = dict(tree.items())
    if not isinstance(tree, Mapping) or not tree:
        raise UsageError(
            f"{argument} must be a dict with an entry for each column, not {tree!r:.60}."
        )
    pairs = list(_leaves(tree, ""))
    found, groups = dict(pairs), {above for path, _ in pairs for above in lineage(path)[:-1]}
    if len(found) < len(pairs) or groups & found.keys() or not found:
        raise UsageError(f"{argument} must name each column once, and none like a group of others.")
    return found


def _leaves(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        path = checked_path(prefix + checked_path(name))
        yield from _leaves(value, f"{path}/") if isinstance(value, Mapping) else [(path, value)]


def checked_path(name: object) -> str:
    if not isinstance(name, str) or not all(name.strip("/").split("/")):
        raise UsageError(f"{name!r} is no name for an array. Write it like 'x' or 'boxes/data'.")
    if reason := name_refusal(name) or path_refusal(name.strip("/")):
        raise UsageError(f"Cannot write {name!r:.60}: {reason}. Choose another name.")
    return name.strip("/")


def name_refusal(name: str) -> str | None:
    try:
        encode(name)
    except UnicodeEncodeError:
        return "its name has a lone surrogate, which UTF-8 cannot hold"
    return None


def declared_kind(name: str, entry: Any) -> ColumnType:
    """Read a type, or a type and the shape of a row, whose first axis is None if it is ragged."""
    dtype, shape = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, None)
    try:
        axes = None if shape is None else (shape,) if isinstance(shape, int) else tuple(shape)
        is_ragged = bool(axes) and axes is not None and axes[0] is None
        fixed = axes and np.empty((0, *axes[is_ragged:])).shape[1:]
        form = _form(np.dtype(str(dtype).removeprefix("torch.") if _is_torch(dtype) else dtype))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The schema gives {entry!r} for {name!r} ({error}). Give a type, such as 'int64' or "
            "str, or a type and a row's shape: ('float32', (9, 2048)), or ('int32', (None,))."
        ) from None
    return (
        ColumnType(Ragged(element=form, shape=fixed or ()), ())
        if is_ragged
        else ColumnType(form, fixed)
    )


def _is_torch(dtype: object) -> bool:
    return type(dtype).__module__ == "torch"


def dtype_refusal(dtype: np.dtype[Any]) -> str | None:
    """NumPy spells a type that another package defines, such as bfloat16, as mere bytes."""
    if dtype.base.isbuiltin == _USER_DEFINED:
        return f"{dtype.base} is no type of NumPy's own; convert it, as with astype('float32')"
    fields = (dtype.base[name] for name in dtype.base.names or ())
    return next(filter(None, map(dtype_refusal, fields)), None)


def _form(dtype: np.dtype[Any]) -> Form:
    if reason := dtype_refusal(dtype):
        raise ValueError(reason)
    if dtype.kind in "OV":
        raise ValueError(f"{dtype} is no type for a column; give each field a column of its own")
    return {"U": Text(), "T": Text(), "S": Bytes()}.get(dtype.kind) or form_of(dtype)


def prepare(
    batch: object, kinds: Mapping[str, ColumnType]
) -> tuple[dict[str, Values], dict[str, ColumnType]]:
    """Return a batch's stored values and their kinds. With no `kinds`, the batch decides them."""
    given = flattened(batch, "A batch")
    if kinds and given.keys() != kinds.keys():
        faults = {
            "lacks": kinds.keys() - given.keys(),
            "has the unknown": given.keys() - kinds.keys(),
        }
        said = " and ".join(
            f"{verb} {listing(map(repr, sorted(n)))}" for verb, n in faults.items() if n
        )
        raise UsageError(f"The batch {said}. Give just these columns: {listing(kinds, 30)}.")
    values, found = {}, {}
    for name, column in given.items():
        try:
            values[name], found[name] = _column(column, kinds.get(name))
        except (TypeError, ValueError, OverflowError) as error:
            remedy = "Mend the batch, or declare another type in the schema"
            raise UsageError(
                f"Cannot append to {name!r}: {error}. No row of this batch was written. "
                f"{error.remedy if isinstance(error, series.ColumnError) else remedy}."
            ) from None
    if len({len(column) for column in values.values()}) > 1:
        lengths = listing(f"{name!r} has {counted(len(v), 'row')}" for name, v in values.items())
        raise UsageError(f"The columns of a batch need one length, but {lengths}.")
    return values, found


def stored_column(given: object) -> tuple[Values, Form]:
    """Return the values of one column as they are stored, in the form that suits them."""
    values, (form, _) = _column(given, None)
    return values, form


def _column(given: object, kind: ColumnType | None) -> tuple[Values, ColumnType]:
    values = _as_values(given, kind and kind.form)
    if not values.shape:
        raise ValueError("it is a single value, and a batch has a first axis of rows")
    form, row_shape = kind or ColumnType(_form_of_values(values), None)
    if row_shape is not None and values.shape == (0,):  # an empty list has no other axes
        values = np.empty((0, *row_shape), form.dtype)
    if values.dtype.hasobject and not form.dtype.hasobject and values.size:
        raise ValueError(f"its rows differ in shape, or are not {form.name}")
    if row_shape not in (None, values.shape[1:]):
        raise ValueError(f"its rows have the shape {values.shape[1:]}, and not {row_shape}")
    return _stored(values, form), ColumnType(form, values.shape[1:])


def _as_values(given: Any, form: Form | None = None) -> Values:
    """Make an array, of objects if the items are text or differ in shape."""
    if series.is_column(given):
        given = series.plain(given)
    is_list = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    if isinstance(form, Ragged) and (is_list or as_array(given).ndim):
        return objects(given, (len(given),))
    if not is_list:
        return as_array(given)
    items, scalars, arrays = [], defaultdict[Any, list[Any]](list), list[Values]()
    for item in given:
        items.append(as_array(item) if is_tensor(item) else item)
        _sort_out(items[-1], scalars, arrays)
    try:
        values = np.asarray(items)
    except ValueError:
        return objects(items, (len(items),))
    parts = [*arrays, *(_of_one_type(kind, own) for kind, own in scalars.items())]
    if values.dtype.kind in "SU":  # NumPy would make text of any numbers among them
        is_fixed = form and all(part.dtype.kind == form.dtype.kind for part in parts)
        return values if is_fixed else np.array(items, object)
    if scalars.keys() == {int} and not arrays:
        return parts[0].reshape(values.shape)
    # NumPy has chosen one type for all items, and the column may have another.
    wanted = [] if form is None or form.dtype.hasobject else [form.shown_dtype]
    for part, dtype in product(parts, [] if values.dtype.hasobject else [values.dtype, *wanted]):
        _exact(part, dtype)
    return values


def _sort_out(item: object, scalars: dict[Any, list[Any]], arrays: list[Values]) -> None:
    if isinstance(item, list | tuple):
        for member in item:
            _sort_out(member, scalars, arrays)
    elif np.isscalar(item):
        scalars[getattr(item, "dtype", type(item))].append(item)
    else:
        arrays.append(as_array(item))


def _of_one_type(kind: Any, items: list[Any]) -> Values:
    if kind is int:
        return np.array(items, np.uint64 if max(items) >= 2**63 else np.int64)
    return np.array(items)


def _form_of_values(values: Values) -> Form:
    if values.dtype.kind != "O":
        return _form(values.dtype)
    first = next(iter(values.flat), "")
    if isinstance(first, str | bytes):
        return Text() if isinstance(first, str) else Bytes()
    rows = [row for row in map(_as_values, values.flat) if row.shape != (0,)]
    if not rows or not all(row.shape for row in rows):
        raise ValueError(f"it holds {first!r:.40}, and not only numbers, text, bytes or arrays")
    is_text = rows[0].dtype.kind in "OSUT"
    element = (
        _form_of_values(rows[0]) if is_text else _form(np.result_type(*{r.dtype for r in rows}))
    )
    return Ragged(element=element, shape=rows[0].shape[1:])


def _stored(values: Values, form: Form) -> Values:
    if isinstance(form, Ragged):
        return objects((_packed(row, form) for row in values.flat), values.shape)
    if form.dtype.hasobject:
        wanted = str if isinstance(form, Text) else bytes
        items = values.reshape(-1).tolist()
        if wrong := [item for item in items if not isinstance(item, wanted)]:
            raise ValueError(f"{wrong[0]!r:.40} is not {wanted.__name__}")
        return objects(
            (i.encode() if isinstance(i, str) else bytes(i) for i in items), values.shape
        )
    return _exact(values, form.shown_dtype).view(form.dtype)


def _packed(row: object, form: Ragged) -> bytes:
    elements = _as_values(row, form.element)
    if elements.shape == (0,):
        return b""
    if not elements.shape or elements.shape[1:] != form.shape:
        raise ValueError(f"a row has the shape {elements.shape}, and not {(None, *form.shape)}")
    return form.pack(_stored(elements, form.element))


def _exact(values: Values, dtype: np.dtype[Any]) -> Values:
    if values.dtype == dtype or not values.size:
        return values.astype(dtype, copy=False)
    if reason := dtype_refusal(values.dtype):
        raise ValueError(reason)
    kinds = values.dtype.kind + dtype.kind
    are_numbers = set(kinds) <= set(_NUMBERS) and (kinds[0] != "c" or kinds == "cc")
    if not are_numbers and kinds[0] != kinds[1]:
        raise ValueError(f"it is {values.dtype}, which cannot become {dtype}")
    result = cast(values, dtype) if are_numbers else values.astype(dtype)
    if kinds[0] not in "fc":  # only floats are rounded
        with np.errstate(all="ignore"):
            back = (result.real if dtype.kind == "c" else result).astype(values.dtype)
        if len(wrong := values[(back != values) & (values == values)]):
            raise ValueError(f"{wrong[0]} does not fit {dtype}")
    return result
