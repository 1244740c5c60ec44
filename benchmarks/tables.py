"""The tables that suites print, and their places in docs/performance.md."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path

import click

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
MiB = 2**20

Rows = list[dict[str, str]]

said: list[str] = []
"""The lines of the suite that is running."""


def say(line: str) -> None:
    said.append(line)
    click.echo(line)


def row(*cells: object) -> None:
    say("| " + " | ".join(map(str, cells)) + " |")


def heading(*columns: str) -> None:
    say("")
    row(*columns)
    say("|---" * len(columns) + "|")


def with_range(figures: Sequence[float], form: str) -> str:
    return f"{statistics.median(figures):{form}} ({min(figures):{form}}-{max(figures):{form}})"


def _place(suite: str) -> re.Match[str]:
    if found := re.search(rf"<!-- {suite} -->(.*?)<!-- end -->", PAGE.read_text(), re.DOTALL):
        return found
    raise click.ClickException(f"{PAGE} has no place for the table of {suite}.")


def publish(suite: str) -> None:
    """Put what the suite has said in place of its table."""
    place = _place(suite)
    before, after = place.string[: place.start(1)], place.string[place.end(1) :]
    PAGE.write_text(before + "\n" + "\n".join(said) + "\n\n" + after)


def published(suite: str) -> Rows:
    return parsed(_place(suite)[1].splitlines())


def parsed(lines: list[str]) -> Rows:
    cells = [[c.strip() for c in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]
    return [dict(zip(cells[0], own, strict=True)) for own in cells[1:]]
