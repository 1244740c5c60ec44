"""Plain text for the terminal."""

import re
from collections.abc import Iterable, Sequence

# Those that move a terminal's cursor, begin its commands, or turn text around.
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each row, with its cells in columns."""
    rows = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def format_shape(shape: Sequence[int] | None) -> str:
    return " x ".join(map(str, shape)) if shape else "-"


def printable(text: str) -> str:
    """Spell the bytes of a name that are not UTF-8 as in \\xe9."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def one_line(text: str) -> str:
    """Spell out all that is not plain text, so that no file can command a terminal."""
    return _CONTROLS.sub(_spelled, text)


def as_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(one_line, lines))


def _spelled(match: re.Match[str]) -> str:
    is_stray_byte = "\udc80" <= match[0] <= "\udcff"
    return printable(match[0]) if is_stray_byte else match[0].encode("unicode_escape").decode()
