"""The fixed and the table format of `HDFStore`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from chunkflow.base.errors import ChunkflowError, listing
from chunkflow.formats.pandas.blocks import (
    ColumnBlock,
    PandasType,
    Read,
    label,
    setting,
    with_frequency,
)
from chunkflow.formats.pandas.pickles import RefusedError, unpickle
from chunkflow.model.arrays import Array
from chunkflow.model.fields import field_path
from chunkflow.model.forms import Values
from chunkflow.model.tree import Node, Source, child

_INDEX_KINDS = ("bool", "date", "float", "integer", "object", "string", "timedelta64")


class StoredFrame(ABC):
    """A Series or DataFrame. Any method may raise `RefusedError`."""

    def __init__(self, source: Source, path: str, read: Read) -> None:
        self._source, self._path, self._read = source, path, read
        self._group = source.nodes[path]
        self._is_series = setting(self._group, "pandas_type").startswith("series")
        encoding, errors = (setting(self._group, name) for name in ("encoding", "errors"))
        self._text = PandasType(encoding=encoding or "utf-8", errors=errors or "strict")

    @abstractmethod
    def blocks(self) -> list[ColumnBlock]: ...

    @abstractmethod
    def labels(self) -> Any:
        """Return those of the columns, in their order."""

    @abstractmethod
    def index(self) -> Any: ...

    def levels(self) -> list[Any]:
        """Return the columns that stand for the levels of its index."""
        return levels if isinstance(levels := setting(self._group, "levels"), list) else []

    def _node(self, name: str) -> Node:
        return self._source.nodes[child(self._path, name)]

    def _array(self, name: str) -> Array:
        return self._source.arrays[child(self._path, name)]

    def _values(self, values: Array | Values) -> Values:
        return self._read(values) if isinstance(values, Array) else values

    def value(self) -> Any:
        frame = self._frame()
        return frame.iloc[:, 0] if self._is_series else frame

    def _frame(self) -> Any:
        index, labels, frames = self.index(), self.labels(), []
        for block in self.blocks():
            values = self._values(block.values)
            values = values[:, None] if values.ndim == 1 else values
            if block.meaning.is_plain and values.dtype.kind not in "OS":
                frame = pd.DataFrame(block.meaning.decode(values), copy=False)
            else:
                frame = pd.DataFrame(dict(enumerate(map(block.meaning.decode, values.T))))
            frames.append(frame.set_axis(block.labels, axis=1))
        if not frames:
            return pd.DataFrame(index=index, columns=labels)
        frame = pd.concat(frames, axis=1) if frames[1:] else frames[0]
        if frames[1:] or (labels.is_unique and not frame.columns.equals(labels)):
            frame = frame.iloc[:, frame.columns.get_indexer_for(labels.unique())]
        return frame.set_axis(
            labels if len(labels) == frame.shape[1] and labels.is_unique else frame.columns, axis=1
        ).set_axis(index)


class FixedFrame(StoredFrame):
    """A frame or series of `format="fixed"`: a dataset for each axis and each block."""

    def labels(self) -> Any:
        if self._is_series:
            return pd.Index([label(self._group, "name")], dtype=object, tupleize_cols=False)
        return self._index("axis0")

    def index(self) -> Any:
        return self._index("index" if self._is_series else "axis1")

    def blocks(self) -> list[ColumnBlock]:
        if self._is_series:
            return [self._block("values", self.labels())]
        numbers = range(setting(self._group, "nblocks"))
        return [self._block(f"block{n}_values", self._index(f"block{n}_items")) for n in numbers]

    def _block(self, name: str, labels: Any) -> ColumnBlock:
        node, values = self._node(name), self._stored(name)
        if len(values.shape) == 2 and not setting(node, "transposed"):
            values = self._values(values).T
        kind = setting(node, "value_type") or ""
        is_bitfield = "type" in node.hdf5 and values.dtype == np.uint8
        zone = setting(node, "tz", in_part=True)
        return ColumnBlock(
            labels, values, replace(self._text, kind="bool" if is_bitfield else kind, zone=zone)
        )

    def _stored(self, name: str) -> Array | Values:
        node, array = self._node(name), self._array(name)
        if (shape := setting(node, "shape")) is not None:  # HDF5 has a dummy for an empty array
            kind = setting(node, "value_type")
            dtype = (
                "i8"
                if kind.startswith(("date", "time", "period"))
                else "O"
                if kind.startswith("str")
                else kind
            )
            return np.empty(shape if 0 in shape else (0,), dtype)
        if array.dtype.hasobject:
            return np.asarray(unpickle(self._read(array)[0].tobytes()))
        return array

    def _index(self, name: str) -> Any:
        if setting(self._group, f"{name}_variety") != "multi":
            return self._level(name)
        numbers = range(setting(self._group, f"{name}_nlevels"))
        levels = [self._level(f"{name}_level{number}") for number in numbers]
        codes = [self._values(self._stored(f"{name}_label{number}")) for number in numbers]
        return pd.MultiIndex(levels, codes, names=[level.name for level in levels])

    def _level(self, name: str) -> Any:
        node = self._node(name)
        kind, frequency = setting(node, "kind"), setting(node, "freq", in_part=True)
        meaning = replace(
            self._text,
            kind="str" if kind == "string" else kind,
            zone=setting(node, "tz", in_part=True),
            missing_text=setting(node, "nan_rep") or None,
            period=frequency if setting(node, "index_class") == "period" else None,
        )
        if kind == "category":
            names, is_ordered = self._index(f"{name}_categories"), bool(setting(node, "ordered"))
            meaning = PandasType(categories=pd.CategoricalDtype(names, is_ordered))
        elif not kind.startswith(_INDEX_KINDS):
            raise RefusedError(f"its index is of the unknown kind {kind!r}")
        values = meaning.decode(self._values(self._stored(name)))
        return with_frequency(pd.Index(values, name=label(node, "name")), frequency)


class TableFrame(StoredFrame):
    """A frame or series of `format="table"`: one dataset of records."""

    def __init__(self, source: Source, path: str, read: Read) -> None:
        super().__init__(source, path, read)
        self._table, self._info = (
            self._node("table"),
            setting(self._group, "info", {}, in_part=True),
        )
        if not isinstance(axes := setting(self._group, "non_index_axes"), list) or axes[0][0] != 1:
            raise RefusedError("it is a table of a kind that is not known")
        self._labels = axes[0][1]

    def labels(self) -> Any:
        info = self._info.get(1, {})
        if info.get("type") == "MultiIndex":
            return pd.MultiIndex.from_tuples(self._labels, names=info.get("names"))
        return pd.Index(self._labels, name=info.get("names", [None])[0], tupleize_cols=False)

    def index(self) -> Any:
        field, meaning = self._index_field()
        info = self._info.get(field, {})
        values = meaning.decode(self._read(self._array(f"table/{field}")))
        return with_frequency(pd.Index(values, name=info.get("index_name")), info.get("freq"))

    def _index_field(self) -> tuple[str, PandasType]:
        ((_, field),) = setting(self._group, "index_cols")
        info, kind = self._info.get(field, {}), setting(self._table, f"{field}_kind")
        meaning = self._meaning(field, "str" if kind == "string" else kind)
        if meaning.is_plain and kind == "integer":
            meaning = replace(meaning, period=info.get("freq"))
        missing = setting(self._table, f"{field}_nan_rep") or None
        return field, replace(meaning, missing_text=missing)

    def facts(self) -> dict[str, object]:
        """Return all that gives the stored rows their meaning, by what a message calls it."""
        field, meaning = self._index_field()
        if len(self._array(f"table/{field}").shape) != 1:
            raise RefusedError("a pandas table cannot be one row of another")
        blocks = self.blocks()
        facts: dict[str, object] = {
            "pandas_type": setting(self._group, "pandas_type"),
            "columns": [list(block.labels) for block in blocks],
            "index levels": self.levels(),
        }
        meanings = [(listing(map(str, block.labels)), block.meaning) for block in blocks]
        for name, each in [("the index", meaning), *meanings]:
            facts |= {f"{what} of {name}": fact for what, fact in each.facts().items()}
        return facts

    def blocks(self) -> list[ColumnBlock]:
        return [
            ColumnBlock(
                pd.Index(setting(self._table, f"{field}_kind"), tupleize_cols=False),
                self._source.arrays[field_path(child(self._path, "table"), (field,))],
                self._meaning(field, setting(self._table, f"{field}_dtype") or ""),
            )
            for field in setting(self._group, "values_cols")
        ]

    def _meaning(self, field: str, kind: str) -> PandasType:
        info, meta = self._info.get(field, {}), setting(self._table, f"{field}_meta")
        if meta == "category":
            path, names = child(self._path, f"meta/{field}/meta"), []
            if path in self._source.nodes:
                names = TableFrame(self._source, path, self._read).value()
            names = pd.Index(names, dtype=None if len(names) else float).rename(None)
            return PandasType(categories=pd.CategoricalDtype(names, bool(info.get("ordered"))))
        has_own = setting(self._group, "data_col_nan_rep")
        missing = (
            setting(self._table, f"{field}_nan_rep")
            if has_own
            else setting(self._group, "nan_rep") or "nan"
        )
        kind = meta if meta in ("str", "string") else kind
        return replace(self._text, kind=kind, zone=info.get("tz"), missing_text=missing)

    def value(self) -> Any:
        frame, levels = self._frame(), self.levels()
        if levels:
            frame = frame.set_index(levels)
            unnamed = [None if name == f"level_{n}" else name for n, name in enumerate(levels)]
            frame.index = frame.index.set_names(levels if self._is_series else unnamed)
        if not self._is_series:
            return frame
        series = frame.iloc[:, 0]
        return series.rename(None) if series.name == "values" else series


def stored_at(source: Source, path: str, read: Read) -> StoredFrame:
    kind = setting(source.nodes[path], "pandas_type")
    if kind not in ("series", "frame", "series_table", "frame_table"):
        raise RefusedError(f"pandas itself no longer reads a {kind}")
    return (TableFrame if kind.endswith("_table") else FixedFrame)(source, path, read)


@contextmanager
def refusing_damage() -> Iterator[None]:
    """A write that failed leaves a group that is marked as pandas', and lacks its parts."""
    try:
        yield
    except ChunkflowError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise RefusedError(f"it is not as pandas writes it ({error!r})") from error
