"""Run the benchmarks and print their tables: python -m benchmarks --help."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError

import click

from benchmarks import tables
from benchmarks.cases import Case
from benchmarks.processes import code_of
from benchmarks.suites import dask_ways, elsewhere, fields, growing, loading, stamps, writing
from benchmarks.summary import summarise
from benchmarks.workloads import WORKLOADS
from chunkflow import kernel

SUITES = {
    suite.__name__: suite
    for suite in (
        loading.epoch,
        loading.tokens,
        loading.padding,
        fields.volume,
        fields.cells,
        fields.weather,
        loading.gil,
        loading.later,
        loading.ordered,
        loading.take,
        loading.scale,
        loading.waiting,
        loading.pytorch,
        loading.mixing,
        loading.memory,
        writing.conversion,
        writing.shuffling,
        writing.objects,
        writing.writing,
        writing.records,
        dask_ways.reductions,
        dask_ways.slices,
        dask_ways.computed,
        dask_ways.appends,
        stamps.stamps,
        stamps.commits,
        growing.tenfold,
        elsewhere.remote,
        elsewhere.cluster,
        elsewhere.tasks,
        elsewhere.startup,
    )
}


@click.command(context_settings={"show_default": True})
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--workload", "names", multiple=True, type=click.Choice(list(WORKLOADS)))
@click.option("--scale", default=1.0, help="1 makes each workload about 0.9 GB.")
@click.option("--runs", default=5, help="Peers that take over a second run three times at most.")
@click.option("--against", default="6d282a6", help="A commit to race as well, or '' for none.")
@click.option("--folder", default="build/benchmarks", type=Path, help="Where the data is kept.")
@click.option(
    "--publish", is_flag=True, help="Rewrite docs/performance.md's tables, and the chart."
)
def main(
    suites: tuple[str, ...],
    names: tuple[str, ...],
    folder: Path,
    publish: bool,
    against: str,
    **size: float,
) -> None:
    """Run the suites named, or all. Memory is read from /proc, so this needs Linux."""
    if publish and (names or size["scale"] != 1):
        raise click.UsageError("The page has all workloads at a scale of 1.")
    if not kernel.is_compiled:
        if publish:
            raise click.UsageError("The page needs the compiled kernel: install with a compiler.")
        click.echo("The compiled kernel is not in use, so chunkflow runs as its NumPy twin.")
    (folder := folder.resolve()).mkdir(parents=True, exist_ok=True)
    try:
        if against:
            code_of(against, folder / "commits")
    except (CalledProcessError, FileNotFoundError) as error:
        raise click.UsageError(f"git lacks {against}: pass --against ''.") from error
    cases = [Case(name, folder=folder, against=against, **size) for name in names or WORKLOADS]
    printed = {
        suite: _run(suite, partial(SUITES[suite], cases), publish) for suite in suites or SUITES
    }
    rows_of = tables.published if publish else lambda suite: tables.parsed(printed.get(suite, []))
    _run("summary", partial(summarise, rows_of), publish)
    if publish:
        from benchmarks import chart

        chart.draw(tables.PAGE.with_suffix(".svg"))


def _run(name: str, print_table: Callable[[], None], publish: bool) -> list[str]:
    click.echo(f"\n## {name}")
    tables.said.clear()
    started = time.perf_counter()
    print_table()
    click.echo(f"\n({time.perf_counter() - started:.0f} s)")
    if publish and tables.said:
        tables.publish(name)
    return tables.said.copy()


if __name__ == "__main__":
    main()
