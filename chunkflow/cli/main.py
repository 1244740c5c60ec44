"""The commands and their flags. Libraries are imported only once a command runs."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import chunkflow
from chunkflow.errors import ChunkflowError, UsageError
from chunkflow.text import printable


class _Command(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        """Turn the errors that users cause into a message and an exit code."""
        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(printable(str(error)), ctx) from None
        except ChunkflowError as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(chunkflow.__version__, prog_name="chunkflow")
def main() -> None:
    """Convert HDF5 to Zarr, and train from it inside a memory budget."""


def _by_pattern(
    _: click.Context, __: click.Parameter, flags: tuple[str, ...]
) -> dict[str, str] | None:
    """Read flags like `64` and `images=8,32,32`. The one without a pattern is the default."""
    pairs = sorted((flag.rpartition("=")[::2] for flag in flags), key=lambda pair: bool(pair[0]))
    return dict(pairs) or None


def _unless_empty(
    _: click.Context, __: click.Parameter, flags: tuple[str, ...]
) -> tuple[str, ...] | None:
    return flags or None


def _a_number(_: click.Context, __: click.Parameter, number: float) -> float:
    if math.isnan(number):
        raise click.BadParameter("Give a number.")
    return number


def _as_json(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, Any] | None:
    with suppress(ValueError):
        if text is None or isinstance(options := json.loads(text), dict):
            return None if text is None else options
    # It is not shown, as it may hold credentials.
    raise click.BadParameter("""Write it as a JSON object, like '{"anon": true}'.""")


_storage_options = click.option(
    "--storage-options",
    callback=_as_json,
    metavar="JSON",
    help="""For URLs, as fsspec takes it, such as '{"anon": true}'.""",
)
_memory_budget = click.option(
    "--memory-budget",
    default="1GiB",
    show_default=True,
    metavar="SIZE",
    help="The most memory to hold, such as 512MiB, 2GB or 25%.",
)
_scheduler = click.option(
    "--scheduler",
    "--client",
    "client",
    metavar="ADDRESS",
    help="Run on the Dask cluster of this scheduler, such as tcp://10.0.0.1:8786.",
)
_progress = click.option(
    "--progress/--no-progress", default=None, help="Show a bar. [default: on a terminal]"
)


@main.command(cls=_Command)
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.argument("target")
@click.option(
    "--concat",
    is_flag=True,
    help="Join several sources along their rows. A quoted glob needs no flag.",
)
@_memory_budget
@click.option("--overwrite", is_flag=True, help="Replace a Zarr store at TARGET.")
@click.option("--skip-unreadable", is_flag=True, help="Leave out, and list, what cannot be read.")
@click.option(
    "--chunks",
    multiple=True,
    callback=_by_pattern,
    metavar="[PATH=]EXTENT",
    help="Rows (256), a shape (8,32,32) or a size (4MiB) for each chunk. Repeatable.",
)
@click.option(
    "--shards",
    multiple=True,
    callback=_by_pattern,
    metavar="[PATH=]EXTENT",
    help="The same for each shard, which is one file.",
)
@click.option(
    "--compression",
    default="auto",
    show_default=True,
    metavar="NAME",
    help="lz4, zstd (smaller and slower), none, or auto: lz4 where it gains.",
)
@click.option(
    "--include",
    multiple=True,
    callback=_unless_empty,
    metavar="PATH",
    help="Convert only this path or glob. Repeatable.",
)
@click.option(
    "--exclude", multiple=True, metavar="PATH", help="Leave out this path or glob. Repeatable."
)
@click.option("--shuffle", is_flag=True, help="Store the rows in a random order.")
@click.option("--seed", default=0, show_default=True, help="The seed of that order.")
@click.option(
    "--shuffle-columns",
    multiple=True,
    callback=_unless_empty,
    metavar="PATH",
    help="Shuffle this array and all as long, where lengths differ. Repeatable.",
)
@click.option("--pack", is_flag=True, help="Keep small arrays together in a few files.")
@click.option("--gather", metavar="GLOB", help="Make columns of sibling groups, such as 'demo_*'.")
@click.option(
    "--gather-as",
    default="rows",
    show_default=True,
    metavar="HOW",
    help="rows: one for each group; or episodes: joined along their first axis.",
)
@click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
@_scheduler
@_storage_options
@_progress
def convert(sources: tuple[str, ...], target: str, concat: bool, **options: Any) -> None:
    """Convert SOURCE (HDF5, .npy, .npz or Zarr) into the Zarr store TARGET.

    If it is stopped, the same command goes on from where it was.
    """
    if len(sources) > 1 and not concat:
        raise UsageError(
            f"There are {len(sources)} sources before the target. Add --concat to join "
            "them along their rows, or convert them one at a time."
        )
    click.echo(chunkflow.convert(sources, target, **options))


@main.command(cls=_Command)
@click.argument("store")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@click.option("--source", "flagged", multiple=True, hidden=True)  # as the keyword is named
@click.option("--concat", is_flag=True, hidden=True, expose_value=False)  # as `convert` was called
@_memory_budget
@_scheduler
@_storage_options
@_progress
def verify(store: str, sources: tuple[str, ...], flagged: tuple[str, ...], **options: Any) -> None:
    """Test every file and checksum of STORE, and compare it with SOURCE if that is given."""
    report = chunkflow.verify(store, sources + flagged or None, **options)
    click.echo(report)
    click.get_current_context().exit(0 if report.ok else 1)


@main.command(cls=_Command)
@click.argument("store")
@click.argument("target")
@click.option("--overwrite", is_flag=True, help="Replace an HDF5 file at TARGET.")
@_memory_budget
@_storage_options
@_progress
def export(store: str, target: str, **options: Any) -> None:
    """Write STORE back to the HDF5 file TARGET."""
    click.echo(chunkflow.export(store, target, **options))


@main.command(cls=_Command)
@click.argument("source")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with attributes too.")
@_storage_options
def info(source: str, as_json: bool, storage_options: dict[str, Any] | None) -> None:
    """Show the groups and arrays of SOURCE, with their layout and sizes."""
    from chunkflow.cli.info import describe, render

    facts = describe(source, storage_options)
    click.echo(
        json.dumps(facts, indent=2, allow_nan=False) if as_json else printable(render(facts))
    )


@main.command(cls=_Command)
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("--group", metavar="PATH", help="The group to open.")
@click.option(
    "--columns",
    multiple=True,
    callback=_unless_empty,
    metavar="PATH",
    help="Read only this column, group or glob. Repeatable.",
)
@_memory_budget
@click.option("--batch-size", default=256, show_default=True, help="The rows in a batch.")
@click.option("--shuffle/--no-shuffle", default=True, show_default=True, help="Shuffle each epoch.")
@click.option("--shuffle-window", type=int, help="The chunks that are mixed at a time.")
@click.option("--epochs", type=click.IntRange(2), default=3, show_default=True, help="How many.")
@click.option(
    "--step-ms",
    type=click.FloatRange(0, 60_000),
    callback=_a_number,
    default=0,
    help="Pause this long after each batch, as your training step would.",
)
@click.option("--label", metavar="COLUMN", help="Score how well batches mix this column.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Try several budgets, and draw them in this .png, .svg or .pdf file.",
)
@_storage_options
@_progress
def bench(sources: tuple[str, ...], step_ms: float, **options: Any) -> None:
    """Time a few epochs of SOURCE, and say what bounds them."""
    from chunkflow.cli.bench.report import bench
    from chunkflow.cli.bench.trials import Setup

    opening = {name: options[name] for name in ("group", "columns", "storage_options")}
    batching = ("batch_size", "shuffle", "shuffle_window", "progress")
    setup = Setup(opening | {"source": sources}, {n: options[n] for n in batching}, step_ms / 1000)
    choices = (options[name] for name in ("memory_budget", "epochs", "label", "plot"))
    for line in bench(setup, *choices):
        click.echo(line)
