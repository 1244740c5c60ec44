"""The commands and their flags. Libraries are imported only once a command runs."""

import json
import warnings
from pathlib import Path
from typing import Any

import click

import chunkflow
from chunkflow.base.errors import ChunkflowError, ChunkflowWarning, UsageError, listing
from chunkflow.cli import flags


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"Warning: {flags.in_flags(str(message))}", err=True)


class _Command(click.Command):
    """A subcommand that shows chunkflow's errors and warnings with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        """Turn the errors that users cause into a message and an exit code."""
        try:
            with warnings.catch_warnings(action="default", category=ChunkflowWarning):
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(str(error), ctx) from None
        except ChunkflowError as error:
            raise click.ClickException(flags.in_flags(str(error))) from None


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(chunkflow.__version__, prog_name="chunkflow")
def main() -> None:
    """Convert HDF5 to Zarr, and train from it inside a memory budget."""


@main.command(cls=_Command)
@click.argument("sources", nargs=-1, metavar="SOURCE...")
@click.argument("target")
@click.option(
    "--concat",
    is_flag=True,
    help="Join several sources along their rows. A quoted glob needs no flag.",
)
@flags.memory_budget
@click.option("--overwrite", is_flag=True, help="Replace a Zarr store at TARGET.")
@click.option(
    "--append", is_flag=True, help="Add the rows to the store at TARGET, if there is one."
)
@click.option("--skip-unreadable", is_flag=True, help="Leave out, and list, what cannot be read.")
@click.option(
    "--chunks",
    multiple=True,
    callback=flags.by_pattern,
    metavar="[PATH=]EXTENT",
    help="Rows (256), a shape (8,32,32) or a size (4MiB) for each chunk; or for a dimension, its "
    "length (time=24) or all of it (lat=-1). Repeatable.",
)
@click.option(
    "--shards",
    multiple=True,
    callback=flags.by_pattern,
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
    callback=flags.unless_empty,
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
    callback=flags.unless_empty,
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
@click.option(
    "--sort",
    metavar="COLUMN",
    help="Join sources by their first value of this column, or by their names: natural.",
)
@click.option("--no-sort", is_flag=True, help="Join sources in the order given.")
@click.option("--stack", is_flag=True, help="Make each source one row.")
@click.option("--source-index", metavar="NAME", help="Add a column that numbers the sources.")
@click.option("--decode", is_flag=True, help="Follow the conventions of CF, AnnData and 10x.")
@click.option(
    "--row-axis",
    multiple=True,
    callback=flags.axis_by_pattern,
    metavar="[PATH=]AXIS",
    help="The axis or dimension of the samples, such as -1 for MATLAB. Repeatable with paths.",
)
@click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
@flags.scheduler
@flags.allow_outside
@flags.storage_options
@flags.progress
def convert(
    sources: tuple[str, ...], target: str, concat: bool, no_sort: bool, **options: Any
) -> None:
    """Convert SOURCE (HDF5, .npy, .npz, Zarr, or a folder of those) into the Zarr store TARGET.

    If it is stopped, the same command goes on from where it was.
    """
    if not sources:  # click would give a lone path to TARGET, and ask for a source
        raise UsageError(f"Name the store to write after {target}.")
    if target.lower().endswith((".h5", ".hdf5")) and not Path(target).exists():
        raise UsageError(
            f"{target} would be a Zarr store. Give it another name, or write HDF5 with "
            "`chunkflow export`."
        )
    if no_sort and options["sort"]:
        raise UsageError("Give --sort or --no-sort, not both.")
    options["sort"] = False if no_sort else options["sort"] == "natural" or options["sort"]
    if len(sources) > 1 and not (concat or options["stack"] or options["append"]):
        raise UsageError(
            f"There are {len(sources)} sources before the target. Add --concat to join "
            "them along their rows, or convert them one at a time."
        )
    click.echo(chunkflow.convert(sources, target, **options))


@main.command(cls=_Command)
@click.argument("store")
@click.argument("source")
@click.option(
    "--columns",
    multiple=True,
    callback=flags.unless_empty,
    metavar="PATH",
    help="Add only this column, group or glob. Repeatable.",
)
@click.option("--name", help="Another name for the one column, as for a .npy file's.")
@click.option("--overwrite", is_flag=True, help="Replace a column of the same name.")
@flags.memory_budget
@flags.scheduler
@flags.storage_options
@flags.progress
def add_columns(
    store: str, source: str, columns: tuple[str, ...] | None, name: str | None, **options: Any
) -> None:
    """Add the columns of SOURCE to STORE. Their rows have to be in the store's order."""
    budget = options["memory_budget"] = chunkflow.MemoryBudget(options["memory_budget"])
    access = {"storage_options": options["storage_options"]}
    with chunkflow.open_dataset(source, None, columns, budget, **access) as ds:
        view = ds.to_xarray()
        # A coordinate that was not asked for only says where the others' rows belong.
        wanted = [own for own in ds.columns if own in view.data_vars or own in (columns or ())]
        if name and len(wanted) > 1:
            raise UsageError(f"{source} has several columns. Choose one for --name with --columns.")
        arrays = {name or column: view[column] for column in wanted}
        chunkflow.add_columns(store, arrays, **options)
    click.echo(f"Added {listing(arrays)} to {store}.")


@main.command(cls=_Command)
@click.argument("store")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@click.option("--source", "flagged", multiple=True, hidden=True)  # as the keyword is named
@flags.memory_budget
@flags.scheduler
@flags.allow_outside
@flags.storage_options
@flags.progress
def verify(store: str, sources: tuple[str, ...], flagged: tuple[str, ...], **options: Any) -> None:
    """Test every file and checksum of STORE, and compare it with SOURCE if that is given."""
    report = chunkflow.verify(store, sources + flagged or None, **options)
    click.echo(report)
    click.get_current_context().exit(0 if report.ok else 1)


@main.command(cls=_Command)
@click.argument("store")
@click.argument("target")
@click.option("--overwrite", is_flag=True, help="Replace an HDF5 file at TARGET.")
@flags.memory_budget
@flags.storage_options
@flags.progress
def export(store: str, target: str, **options: Any) -> None:
    """Write STORE back to the HDF5 file TARGET."""
    click.echo(chunkflow.export(store, target, **options))


@main.command(cls=_Command)
@click.argument("source")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with attributes too.")
@flags.allow_outside
@flags.storage_options
def info(source: str, as_json: bool, **options: Any) -> None:
    """Show the groups and arrays of SOURCE, with their layout and sizes."""
    from chunkflow.cli.info import describe, render

    facts = describe(source, **options)
    click.echo(json.dumps(facts, indent=2, allow_nan=False) if as_json else render(facts))


@main.command(cls=_Command)
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("--group", metavar="PATH", help="The group to open.")
@click.option(
    "--columns",
    multiple=True,
    callback=flags.unless_empty,
    metavar="PATH",
    help="Read only this column, group or glob. Repeatable.",
)
@flags.memory_budget
@click.option("--batch-size", default=256, show_default=True, help="The rows in a batch.")
@click.option("--shuffle/--no-shuffle", default=True, show_default=True, help="Shuffle each epoch.")
@click.option("--shuffle-window", type=int, help="The chunks that are mixed at a time.")
@click.option("--epochs", type=click.IntRange(2), default=3, show_default=True, help="How many.")
@click.option(
    "--step-ms",
    type=click.FloatRange(0, 60_000),
    callback=flags.a_number,
    default=0,
    help="Pause this long after each batch, as your training step would.",
)
@click.option("--label", metavar="COLUMN", help="Score how well batches mix this column.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Try budgets up to four times yours, and draw them in this .png, .svg or .pdf file.",
)
@flags.allow_outside
@flags.storage_options
@flags.progress
def bench(sources: tuple[str, ...], step_ms: float, **options: Any) -> None:
    """Time a few epochs of SOURCE, and say what bounds them."""
    from chunkflow.cli.bench.report import bench
    from chunkflow.cli.bench.trials import Setup

    opening = {
        name: options[name] for name in ("group", "columns", "allow_outside", "storage_options")
    }
    batching = ("batch_size", "shuffle", "shuffle_window", "progress")
    setup = Setup(opening | {"source": sources}, {n: options[n] for n in batching}, step_ms / 1000)
    choices = (options[name] for name in ("memory_budget", "epochs", "label", "plot"))
    for line in bench(setup, *choices):
        click.echo(line)
