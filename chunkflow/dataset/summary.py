"""How a dataset shows itself, in a terminal and in a notebook."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from html import escape
from itertools import islice
from typing import Any, NamedTuple

from chunkflow.base.errors import counted, listing
from chunkflow.base.sizes import format_size
from chunkflow.base.text import aligned, one_line
from chunkflow.plans.rows import Rows
from chunkflow.reading.table import Table

_MOST_SHOWN = 20


class Summary(NamedTuple):
    """What a dataset shows when it is printed, as text or in a notebook."""

    title: str
    columns: list[list[str]]
    notes: list[str]

    @classmethod
    def of(cls, table: Table, rows: Rows, encoded: Collection[str]) -> "Summary":
        length = counted(len(rows), "row")
        if table.span:
            length = f"{counted(len(rows), 'sequence')} of {counted(table.span, 'row')}"
        elif table.has_samples:
            length = counted(len(rows), "patch" if table.patching else "sequence")
        elif len(rows) != table.length:
            length += f" of {table.length:,}"
        size = format_size(table.nbytes_of(rows))
        columns = [
            [name, array.form.name, str(table.shown_shape(name, len(rows))), array.compression]
            for name, array in islice(table.arrays.items(), _MOST_SHOWN)
        ]
        unit = "patch" if table.patching else "row"
        chunks, budget = counted(table.chunk_rows, unit), format_size(table.ledger.limit)
        notes = [*_more(len(table.columns)), f"chunks of {chunks}; memory budget {budget}"]
        if names := [name for name in table.columns if name in encoded]:
            notes.append(f"as stored, which decode=True would change: {listing(names, 6)}")
        return cls(f"chunkflow dataset: {length}, {size}, in {table.location}", columns, notes)

    def as_text(self) -> str:
        columns = aligned([cells[:-1] for cells in self.columns])
        return "\n  ".join([f"<{one_line(self.title)}>", *columns, *self.notes])

    def as_html(self, attributes: Mapping[str, Any]) -> str:
        parts = [
            f"<p><b>{_as_html(self.title)}</b></p>",
            _html_table(("column", "type", "shape", "compression"), self.columns),
            *(f"<p>{_as_html(note)}</p>" for note in self.notes),
        ]
        if attributes:
            shown = islice(attributes.items(), _MOST_SHOWN)
            rows = [(name, f"{value!s:.200}") for name, value in shown]
            rows += [(note, "") for note in _more(len(attributes))]
            table = _html_table(("name", "value"), rows)
            title = counted(len(attributes), "attribute")
            parts.append(f"<details><summary>{title}</summary>{table}</details>")
        return f"<div>{''.join(parts)}</div>"


def _more(count: int) -> list[str]:
    return [f"and {count - _MOST_SHOWN:,} more"] if count > _MOST_SHOWN else []


def _html_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, texts: Sequence[str]) -> str:
        cells = (f'<{tag} style="text-align:left">{_as_html(text)}</{tag}>' for text in texts)
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', heading)}</thead><tbody>{body}</tbody></table>"


def _as_html(text: str) -> str:
    # Notebooks would typeset what stands between two dollar signs.
    return escape(one_line(text)).replace("$", "<span>$</span>")
