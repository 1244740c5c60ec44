"""The CF conventions of netCDF. xarray's coders give every value."""

import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from chunkflow.base.errors import DamageError
from chunkflow.formats import netcdf
from chunkflow.formats.meaning.axes import Axes
from chunkflow.formats.meaning.units import CODING, is_encoded
from chunkflow.model.arrays import Array
from chunkflow.model.attributes import Attribute
from chunkflow.model.forms import Dates, Form, Text, Values, encode, form_of, objects
from chunkflow.model.mapped import ItemwiseArray, MappedArray
from chunkflow.model.tree import Leaf, Node, Source, Unreadable, name_of, text_attribute
from chunkflow.plans.regions import Region, Shape

MOST_TABLES = 64

_FILLS = ("_FillValue", "missing_value")
_OF_THE_STORED_TYPE = ("type", "dtype", "fill", "enum", "named_type", "filters")
_warning_turn = threading.Lock()


def with_cf_decoded(source: Source) -> Source:
    is_netcdf, axes = netcdf.has_dimensions(source.nodes), Axes(source)
    nodes, letters = dict(source.nodes), _dimensions_of_letters(axes)
    times = {own: path for path in source.arrays for own in axes.named_by(path, "bounds")}
    for path, leaf in source.nodes.items():
        if not isinstance(leaf, Leaf) or type(leaf.array.form) is Dates:
            continue
        if path in times:  # bounds count as their coordinate does
            leaf = _with_clock_of(source.nodes[times[path]], leaf)
        try:
            if leaf.array.dtype.kind == "S":
                nodes[path] = _as_strings(leaf, axes.dimensions[path][-1:] in letters)
            elif leaf.array.dtype.kind in "iuf" and is_encoded(leaf):
                nodes[path] = _decoded(leaf, netcdf.as_xarray_reads(leaf, is_netcdf))
        except ImportError:
            reason = "NumPy has no such dates, so they need `pip install cftime`"
            nodes[path] = Unreadable(reason=reason)
        except (ValueError, TypeError, OverflowError, LookupError) as error:
            cause = str(error).partition(". Try")[0].rstrip(".")
            nodes[path] = Unreadable(reason=f"xarray cannot decode it: {cause}")
    return replace(source, nodes=nodes)


def _with_clock_of(time: Node, bounds: Leaf) -> Leaf:
    if " since " not in text_attribute(time, "units"):
        return bounds
    clock = {name: own for name, own in time.attributes.items() if name in ("units", "calendar")}
    return replace(bounds, attributes=clock | bounds.attributes)


@dataclass(frozen=True, eq=False)
class _Coder:
    """Decodes the items of one variable."""

    name: str
    attributes: Mapping[str, Any]
    dtype: np.dtype[Any] | None = None
    """What they have to come out as."""
    warns: bool = False

    def variable(self, stored: Values, **options: Any) -> Any:
        import xarray

        variables = {self.name: ("item", stored, dict(self.attributes))}
        with ExitStack() as stack:
            if self.warns:  # opening has passed on what matters
                stack.enter_context(_warning_turn)
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            decoded = xarray.decode_cf(xarray.Dataset(variables), decode_coords=False, **options)
            return decoded.variables[self.name].load()

    def __call__(self, stored: Values) -> Values:
        values: Values = self.variable(stored).values
        if values.dtype != self.dtype:
            raise DamageError(
                f"{self.name!r} has times that NumPy cannot hold, unlike its first and last. Leave "
                "it out, or open it without decode."
            )
        return values

    def by_table(self, stored: Values) -> Values:
        codes = stored.view(f"u{stored.itemsize}")
        decoded: Values = _table(self, stored.dtype).take(codes, mode="wrap")
        return decoded

    def as_dates(self, form: Dates, stored: Values) -> Values:
        import xarray

        plain = {name: own for name, own in self.attributes.items() if name in _FILLS}
        is_there = replace(self, attributes=plain).variable(stored).notnull().values
        numbers = np.full(stored.shape, form.missing)
        if is_there.any():
            times = xarray.coders.CFDatetimeCoder(use_cftime=True)
            numbers[is_there] = form.count(
                self.variable(stored[is_there], decode_times=times).values
            )
        return numbers


@lru_cache(MOST_TABLES)
def _table(coder: _Coder, dtype: np.dtype[Any]) -> Values:
    """Decode each value that a small integer can have. Looking one up is several times as fast."""
    return coder(np.arange(2 ** (8 * dtype.itemsize), dtype=f"u{dtype.itemsize}").view(dtype))


@dataclass(eq=False, kw_only=True)
class TabledArray(ItemwiseArray):
    """Small integers, which are looked up."""

    share: float = 1
    """Of its table that it counts, as only so many are kept in all."""

    @property
    def index_nbytes(self) -> int:
        table = self.dtype.itemsize * 2 ** (8 * self.inner.dtype.itemsize)
        return self.inner.index_nbytes + int(self.share * table)


def _decoded(leaf: Leaf, attributes: dict[str, Any]) -> Leaf:
    array, coding = leaf.array, {n: own for n, own in attributes.items() if n in CODING}
    coder = _Coder(name_of(array.path).replace("item", "item_"), coding)
    # xarray too tells the type of times by the first and the last.
    ends = [tuple(slice(n - 1, n) if last else slice(0, 1) for n in array.shape) for last in (0, 1)]
    sample = [array.values(end).reshape(-1) for end in ends if all(array.shape)]
    with warnings.catch_warnings(record=True, action="always") as said:
        probe = coder.variable(np.concatenate(sample) if sample else np.zeros(1, array.dtype))
    coder = replace(coder, dtype=probe.dtype, warns=bool(said) or probe.dtype.kind in "mM")
    used = coding.keys() - probe.attrs.keys()
    kept = {name: own for name, own in leaf.attributes.items() if name not in used}
    if probe.dtype.kind == "O":
        dates = Dates(np.dtype(np.int64), probe.values[0].calendar)
        return as_dates(replace(leaf, attributes=kept), dates, partial(coder.as_dates, dates))
    is_nan = (
        np.asarray(coding[name]).dtype.kind == "f" and np.isnan(coding[name]).all() for name in used
    )
    if probe.dtype == array.dtype and used.issubset(_FILLS) and all(is_nan):
        return replace(leaf, attributes=kept)
    is_tabled = array.dtype.itemsize <= 2 and math.prod(array.shape) >> 8 * array.dtype.itemsize
    if is_tabled and probe.dtype.kind not in "mM":
        return _holding(leaf, TabledArray.of(array, form_of(probe.dtype), coder.by_table), kept)
    return _holding(leaf, ItemwiseArray.of(array, form_of(probe.dtype), coder), kept)


def as_dates(leaf: Leaf, form: Dates, count: Any) -> Leaf:
    """Its attributes say what the numbers are, as a store then has them."""
    clock = {"units": Attribute(form.units), "calendar": Attribute(form.calendar)}
    return _holding(leaf, ItemwiseArray.of(leaf.array, form, count), leaf.attributes | clock)


def _holding(leaf: Leaf, array: Array, attributes: dict[str, Attribute]) -> Leaf:
    return replace(retyped(leaf, array), attributes=attributes)


def retyped(leaf: Leaf, array: Array) -> Leaf:
    """Give a node an array of another type, and drop what `export` knew of the old one."""
    record = {key: value for key, value in leaf.hdf5.items() if key not in _OF_THE_STORED_TYPE}
    return replace(leaf, array=array, hdf5=record)


def _dimensions_of_letters(axes: Axes) -> set[tuple[str | None, ...]]:
    """Return those that only ever count the letters of strings."""
    is_of_letters = defaultdict[str | None, list[bool]](list)
    for path, names in axes.dimensions.items():
        for axis, name in enumerate(names, 1):
            is_last = axis == len(names) and name != name_of(path)
            is_of_letters[name].append(is_last and axes.source.arrays[path].dtype == "S1")
    return {(name,) for name, own in is_of_letters.items() if name and all(own)}


def _as_strings(leaf: Leaf, has_letters: bool) -> Leaf:
    array, attributes = leaf.array, dict(leaf.attributes)
    if has_letters and array.shape[-1]:
        array = _Words(
            path=array.path,
            shape=array.shape[:-1],
            form=Form(np.dtype(f"S{array.shape[-1]}")),
            dimension_names=array.dimension_names and array.dimension_names[:-1],
            inner=array,
        )
        attributes = {n: own for n, own in attributes.items() if n not in netcdf.SCALE_LINKS}
        leaf = replace(leaf, hdf5={})
    if encoding := text_attribute(leaf, "_Encoding"):
        array = ItemwiseArray.of(array, Text(), partial(_recoded, encoding))
        del attributes["_Encoding"]
    return leaf if array is leaf.array else _holding(leaf, array, attributes)


def _recoded(encoding: str, stored: Values) -> Values:
    texts = (item.decode(encoding, "surrogateescape") for item in stored.tolist())
    return objects(map(encode, texts), stored.shape)


@dataclass(eq=False, kw_only=True)
class _Words(MappedArray):
    """Strings that are stored with a last axis of letters."""

    def inner_region(self, region: Region) -> Region:
        return (*region, slice(0, self.inner.shape[-1]))

    def convert(self, region: Region, stored: Values, out: Values) -> None:
        out[...] = stored.view(self.dtype)[..., 0]

    @cached_property
    def grain(self) -> Shape:
        return self.inner.grain[:-1]
