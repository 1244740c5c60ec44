"""The flags that commands share, and reading those that click cannot."""

import json
import math
import re
from contextlib import suppress
from typing import Any

import click

_SPELLINGS = {
    "open_dataset or convert sort=": "sort=",
    "sort=False": "--no-sort",
    "sort=True": "--sort natural",
    "sort='": "--sort '",
    "gather_as='episodes'": "--gather-as episodes",
    "stack=True": "--stack",
    "decode=True": "--decode",
}


def in_flags(message: str) -> str:
    """Spell the keywords that a message advises as their flags."""
    for keyword, flag in _SPELLINGS.items():
        message = message.replace(keyword, flag)
    return message


def by_pattern(
    _: click.Context, __: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str] | None:
    """Read flags like `64` and `images=8,32,32`. The one without a pattern is the default."""
    pairs = sorted((text.rpartition("=")[::2] for text in texts), key=lambda pair: bool(pair[0]))
    return dict(pairs) or None


def axis_by_pattern(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> int | str | dict[str, int | str]:
    axes: dict[str, int | str] = {
        pattern: int(text) if re.fullmatch(r"\s*[-+]?\d{1,9}\s*", text) else text.strip()
        for pattern, text in (by_pattern(context, parameter, texts) or {"": "0"}).items()
    }
    return axes[""] if list(axes) == [""] else axes


def unless_empty(
    _: click.Context, __: click.Parameter, texts: tuple[str, ...]
) -> tuple[str, ...] | None:
    return texts or None


def a_number(_: click.Context, __: click.Parameter, number: float) -> float:
    if math.isnan(number):
        raise click.BadParameter("Give a number.")
    return number


def _as_json(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, Any] | None:
    with suppress(ValueError):
        if text is None or isinstance(options := json.loads(text), dict):
            return None if text is None else options
    # It is not shown, as it may hold credentials.
    raise click.BadParameter("""Write it as a JSON object, like '{"anon": true}'.""")


storage_options = click.option(
    "--storage-options",
    callback=_as_json,
    metavar="JSON",
    help="""For URLs, as fsspec takes it, such as '{"anon": true}'.""",
)
memory_budget = click.option(
    "--memory-budget",
    default="1GiB",
    show_default=True,
    metavar="SIZE",
    help="The most memory to hold, such as 512MiB, 2GB or 25%.",
)
scheduler = click.option(
    "--scheduler",
    "--client",
    "client",
    metavar="ADDRESS",
    help="Run on the Dask cluster of this scheduler, such as tcp://10.0.0.1:8786.",
)
progress = click.option(
    "--progress/--no-progress", default=None, help="Show a bar. [default: on a terminal]"
)
allow_outside = click.option(
    "--allow-outside",
    is_flag=True,
    help="Let an HDF5 file's links and virtual or external data lead outside its folder.",
)
