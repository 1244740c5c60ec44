"""The commands and their flags. Libraries are imported only once a command runs."""

import json
from typing import Any

import click

import chunkflow
from chunkflow.errors import ChunkflowError, UsageError


class _Command(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        """Turn the errors that users cause into a message and an exit code."""
        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(str(error), ctx) from None
        except ChunkflowError as error:
            raise click.ClickException(str(error)) from None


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


@main.command(cls=_Command)
@click.argument("source")
@click.argument("target")
@click.option(
    "--memory-budget",
    default="1GiB",
    show_default=True,
    metavar="SIZE",
    help="The most memory to hold, such as 512MiB, 2GB or 25%.",
)
@click.option("--overwrite", is_flag=True, help="Replace a Zarr store at TARGET.")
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
    "--include", multiple=True, metavar="PATH", help="Convert only this path or glob. Repeatable."
)
@click.option(
    "--exclude", multiple=True, metavar="PATH", help="Leave out this path or glob. Repeatable."
)
@click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
@click.option("--progress/--no-progress", default=None, help="Show a bar. [default: on a terminal]")
def convert(source: str, target: str, include: tuple[str, ...], **options: Any) -> None:
    """Convert SOURCE (HDF5, .npy, .npz or Zarr) into the Zarr store TARGET."""
    click.echo(chunkflow.convert(source, target, include=include or None, **options))


@main.command(cls=_Command)
@click.argument("source")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with attributes too.")
def info(source: str, as_json: bool) -> None:
    """Show the groups and arrays of SOURCE, with their layout and sizes."""
    from chunkflow.cli.info import describe, render

    facts = describe(source)
    click.echo(json.dumps(facts, indent=2, allow_nan=False) if as_json else render(facts))
