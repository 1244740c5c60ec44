"""A dataset as a lazy Dask DataFrame."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from chunkflow.base.errors import needing
from chunkflow.dataset.views import View
from chunkflow.model.forms import Codes, Form, Text, objects
from chunkflow.model.tree import Handle
from chunkflow.plans.rows import Rows
from chunkflow.reading.boxes import block_rows_for_all
from chunkflow.reading.table import Table

if TYPE_CHECKING:
    import dask.dataframe
    import pandas as pd


@dataclass(frozen=True, eq=False)
class _Frames:
    """Reads a partition. Dask gives `columns` to a function that has such a parameter."""

    views: dict[str, View]
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token

    def __call__(self, rows: range, columns: Sequence[str] | None = None) -> "pd.DataFrame":
        import pandas as pd

        names, part = self.views if columns is None else columns, slice(rows.start, rows.stop)
        cells = {name: _cells(self.views[name][part], self.views[name].form) for name in names}
        index = pd.RangeIndex(rows.start, rows.stop)
        series = {name: pd.Series(own, index, own.dtype, copy=False) for name, own in cells.items()}
        return pd.DataFrame(series, index, copy=False)


def _cells(values: Any, form: Form) -> Any:
    import pandas as pd

    if values.ndim > 1:
        return objects(values, values.shape[:1])
    if isinstance(form, Codes):
        return pd.Categorical.from_codes(values, form.names)
    if isinstance(form, Text) or values.dtype.kind == "U":
        return pd.array(values, pd.StringDtype("python"))  # Arrow refuses what is not UTF-8
    return objects(values.tolist(), values.shape) if values.dtype.kind in "SV" else values


def to_dataframe(table: Table, rows: Rows, handles: Sequence[Handle]) -> "dask.dataframe.DataFrame":
    with needing("to_dask_dataframe", "pyarrow"):
        import_module("pyarrow")
    import dask.dataframe

    frames = _Frames({name: View.of(table, name, rows, handles) for name in table.columns})
    step = max(1, block_rows_for_all(table) // (table.span or 1))
    parts = [range(len(rows))[start:][:step] for start in range(0, len(rows), step)]
    # Dask would make text of any object, and so of the arrays in cells.
    with dask.config.set({"dataframe.convert-string": False}):
        frame: dask.dataframe.DataFrame = dask.dataframe.from_map(
            frames,
            parts or [range(0)],
            meta=frames(range(0)),
            divisions=(*(part.start for part in parts), len(rows) - 1) if parts else None,
            label="chunkflow",
        )
    return frame
