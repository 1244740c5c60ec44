"""Run the benchmarks and print their tables: python -m benchmarks --help."""

from pathlib import Path

import click

from benchmarks import tables
from benchmarks.cases import Case
from benchmarks.suites import elsewhere, growing, loading, stamps, writing
from benchmarks.workloads import WORKLOADS

SUITES = {
    suite.__name__: suite
    for suite in (
        loading.epoch,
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
        stamps.stamps,
        stamps.commits,
        growing.tenfold,
        elsewhere.remote,
        elsewhere.cluster,
        elsewhere.startup,
    )
}


@click.command(context_settings={"show_default": True})
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--workload", "names", multiple=True, type=click.Choice(list(WORKLOADS)))
@click.option("--scale", default=1.0, help="1 makes each workload about 0.9 GB.")
@click.option("--runs", default=5)
@click.option("--folder", default="build/benchmarks", type=Path, help="Where the data is kept.")
@click.option(
    "--publish", is_flag=True, help="Rewrite docs/performance.md's tables, and the chart."
)
def main(
    suites: tuple[str, ...], names: tuple[str, ...], folder: Path, publish: bool, **size: float
) -> None:
    """Run the suites named, or all. Memory is read from /proc, so this needs Linux."""
    if publish and (names or size["scale"] != 1):
        raise click.UsageError("The page has all workloads at a scale of 1.")
    folder.mkdir(parents=True, exist_ok=True)
    cases = [Case(name, folder=folder.resolve(), **size) for name in names or WORKLOADS]
    for suite in suites or SUITES:
        click.echo(f"\n## {suite}")
        tables.said.clear()
        SUITES[suite](cases)
        if publish and tables.said:
            tables.publish(suite)
    if publish:
        from benchmarks import chart

        chart.draw(tables.PAGE.with_suffix(".svg"))


if __name__ == "__main__":
    main()
