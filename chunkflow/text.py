"""Plain text for the terminal."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each row, with its cells in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def format_shape(shape: Sequence[int] | None) -> str:
    return " x ".join(map(str, shape)) if shape else "-"


def printable(text: str) -> str:
    """Spell the bytes of a name that are not UTF-8 as in \\xe9."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
