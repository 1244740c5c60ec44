"""Run the benchmarks and print their tables: python -m benchmarks --help."""

import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import click

import chunkflow
from benchmarks import direct, on_cluster, slow_server, trial
from benchmarks import mixing as sorted_data
from benchmarks.contenders import BUDGET, LOADERS
from benchmarks.trial import Trial, in_new_process
from benchmarks.workloads import WORKLOADS, write_small_datasets
from chunkflow.storage.files import folder_nbytes

MiB = 2**20


@dataclass
class Case:
    name: str
    scale: float
    folder: Path
    runs: int

    @property
    def batch_size(self) -> int:
        return WORKLOADS[self.name].batch_size

    @cached_property
    def source(self) -> Path:
        path = self.folder / f"{self.name}-{self.scale:g}.h5"
        if not path.exists():
            WORKLOADS[self.name].write(path, self.scale)
        return path

    @cached_property
    def store(self) -> Path:
        return chunkflow.convert(
            self.source, self.source.with_suffix(".zarr"), overwrite=True
        ).target

    @cached_property
    def expected(self) -> tuple[int, int]:
        return in_new_process(trial.digest_source, self.source, self.batch_size)

    def check(self, what: str, digest: tuple[int, int]) -> None:
        if digest != self.expected:
            raise click.ClickException(f"{what} differs from {self.source}.")

    def race(self, contenders: Iterable[str], run: Callable[[str], Trial]) -> None:
        """Have the contenders take turns, and print each one's median."""
        rounds = [{name: run(name) for name in contenders} for _ in range(self.runs)]
        times = {name: [trials[name].seconds for trials in rounds] for name in contenders}
        nbytes = chunkflow.open_dataset(self.source).nbytes
        for name, seconds in times.items():
            median = statistics.median(seconds)
            row(
                self.name,
                name,
                with_range(seconds, ".2f"),
                f"{nbytes / median / 1e9:.2f}",
                f"{median / statistics.median(times['chunkflow']):.1f}x",
                max(trials[name].growth for trials in rounds) // MiB,
            )


def row(*cells: object) -> None:
    click.echo("| " + " | ".join(map(str, cells)) + " |")


def with_range(figures: Sequence[float], form: str) -> str:
    return f"{statistics.median(figures):{form}} ({min(figures):{form}}-{max(figures):{form}})"


def heading(title: str, *columns: str) -> None:
    click.echo(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


RACE = ("Workload", "Contender", "Seconds (range)", "GB/s", "Time against chunkflow", "Memory, MiB")


def epoch(cases: list[Case]) -> None:
    heading("First shuffled epoch", *RACE)
    for case in cases:
        inputs = case.store, case.source, case.batch_size
        for name in LOADERS:
            case.check(f"The epoch of {name}", in_new_process(trial.digest_epoch, name, *inputs))
        case.race(
            LOADERS, lambda name, inputs=inputs: in_new_process(trial.time_epoch, name, *inputs)
        )


def conversion(cases: list[Case]) -> None:
    heading("Conversion", *RACE)
    for case in cases:
        case.race(("chunkflow", "dask"), partial(convert_once, case))


def shuffling(cases: list[Case]) -> None:
    heading("Conversion with a shuffle", *RACE)
    for case in cases:
        case.race(("chunkflow", "shuffled"), partial(convert_once, case))


def convert_once(case: Case, contender: str) -> Trial:
    target = case.folder / "converted.zarr"
    result = in_new_process(trial.time_conversion, contender, case.source, target)
    case.check(f"The store of {contender}", in_new_process(trial.digest_store, target, case.source))
    shutil.rmtree(target)
    return result


def memory(cases: list[Case]) -> None:
    columns = ("Converting", "Three epochs", "Partitions", "Stored", "Read in a later epoch")
    heading(
        f"Memory and reads in MiB, at a budget of {BUDGET // MiB}", "Workload", "Scale", *columns
    )
    for case in cases:
        converting = convert_once(case, "chunkflow")
        epochs, reread = in_new_process(trial.three_epochs, case.store, case.batch_size)
        partitions = in_new_process(trial.two_passes_of_partitions, case.store)
        sizes = (
            converting.growth,
            epochs.growth,
            partitions.growth,
            folder_nbytes(case.store),
            reread,
        )
        row(case.name, f"{case.scale:g}", *(round(size / MiB) for size in sizes))


def objects(cases: list[Case]) -> None:
    columns = ("Datasets", "Packed", "Seconds", "Datasets a second", "Memory, MiB")
    heading("Many small datasets", *columns)
    folder, runs = cases[0].folder, cases[0].runs
    for count, contender in product((1000, 16_000), ("chunkflow", "packed")):
        source = write_small_datasets(folder / f"small-{count}.h5", count)
        # A folder of its own for each run, as ext4 is slow to reuse what was just deleted.
        targets = [folder / "small" / f"{contender}-{count}-{run}.zarr" for run in range(runs)]
        trials = [in_new_process(trial.time_conversion, contender, source, t) for t in targets]
        if not (report := chunkflow.verify(targets[0], source)):
            raise click.ClickException(str(report))
        seconds, packed = statistics.median(each.seconds for each in trials), contender == "packed"
        figures = f"{seconds:.1f}", round(count / seconds), trials[0].growth // MiB
        row(f"{count:,}", "yes" if packed else "no", *figures)
    shutil.rmtree(folder / "small")


def writing(cases: list[Case]) -> None:
    heading("Appending batches", *RACE)
    for case in (case for case in cases if case.name == "boxes"):

        def write(name: str, case: Case = case) -> Trial:
            target = case.folder / "written" / name
            result = in_new_process(
                direct.time_appending, name, case.source, target, case.batch_size
            )
            digest = trial.digest_store if name == "chunkflow" else direct.digest_file
            case.check(f"What {name} wrote", in_new_process(digest, target, case.source))
            shutil.rmtree(target.parent)
            return result

        case.race(direct.APPENDERS, write)


def records(cases: list[Case]) -> None:
    folder, count = cases[0].folder / "records", max(20, int(1000 * cases[0].scale))
    heading("Records of 225 pandas objects", "Records", "With", "Saving, s", "Loading, s", "Files")
    for name, size in (("HDFStore", 20), ("chunkflow", 20), ("chunkflow", count)):
        runs = cases[0].runs if size == 20 else 1
        trials = [in_new_process(direct.time_records, name, size, folder) for _ in range(runs)]
        saving, loading, files = zip(*trials, strict=True)
        row(f"{size:,}", name, with_range(saving, ".2f"), with_range(loading, ".2f"), max(files))
    seconds, share = in_new_process(direct.one_record, folder)
    click.echo(
        f"\nOpening took {seconds:.3f} s. With one record, it read {share:.2%} of the store."
    )
    shutil.rmtree(folder)


def startup(cases: list[Case]) -> None:
    heading("Start-up, with Python's own", "Command", "Seconds")
    for arguments in (["-c", "import chunkflow"], ["-m", "chunkflow", "--help"]):
        seconds = []
        for _ in range(cases[0].runs):
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            seconds.append(time.perf_counter() - started)
        row(f"`python {subprocess.list2cmdline(arguments)}`", f"{statistics.median(seconds):.2f}")


def mixing(cases: list[Case]) -> None:
    heading("Data sorted by 100 labels", "Order", "Entropy against a full shuffle", "Accuracy")
    scores = sorted_data.scores(cases[0].folder, cases[0].scale, cases[0].runs)
    for name, (entropy, accuracy) in scores.items():
        row(name, f"{entropy / scores[sorted_data.FULL][0]:.1%}", f"{accuracy:.1%}")


def pytorch(cases: list[Case]) -> None:
    from benchmarks import pytorch_loaders as loaders

    heading("An epoch of tensors", "Workload", "Loader", "Rows a second (range)", "Against NumPy")
    for case in (case for case in cases if case.name == "reviews"):
        inputs = case.store, case.source, case.batch_size
        for name in loaders.WHOLE_EPOCHS:
            case.check(f"The epoch of {name}", in_new_process(loaders.digest_epoch, name, *inputs))
        rounds = [
            {name: in_new_process(loaders.rows_a_second, name, *inputs) for name in loaders.LOADERS}
            for _ in range(case.runs)
        ]
        rates = {name: [trials[name] for trials in rounds] for name in loaders.LOADERS}
        for name, found in rates.items():
            median = statistics.median(found)
            ratio = median / statistics.median(rates["NumPy batches"])
            row(
                case.name,
                name,
                with_range(found, ",.0f"),
                f"{ratio:.2g}x",
            )


def waiting(cases: list[Case]) -> None:
    columns = ("Workload", "Step, ms", "First batch, ms", "Waiting after it", "Waiting in all")
    heading("A consumer half as fast as the loader", *columns)
    for case in cases:
        trials = [
            in_new_process(trial.slow_consumer, case.store, case.batch_size)
            for _ in range(case.runs)
        ]
        step, first, later, total = map(statistics.median, zip(*trials, strict=True))
        row(case.name, f"{step * 1000:.1f}", f"{first * 1000:.0f}", f"{later:.1%}", f"{total:.1%}")


def cluster(cases: list[Case]) -> None:
    heading("On a local cluster", "Workers", "Counting the values of boxes with", "Seconds (range)")
    for case in (case for case in cases if case.name == "boxes"):
        expected = sum(chunkflow.open_dataset(case.source).map_partitions(on_cluster.count))
        slow = {"`map_partitions`, in a Python loop": on_cluster.count_slowly}
        with on_cluster.cluster(1) as one, on_cluster.cluster(2) as two:
            contenders = [(2, two, *each) for each in (on_cluster.COUNTERS | slow).items()]
            contenders += [(1, one, *each) for each in slow.items()]
            rounds = [
                [
                    on_cluster.timed(counter, case.store, client)
                    for _, client, _, counter in contenders
                ]
                for _ in range(1 + case.runs)  # the first has the workers import
            ]
            reread = on_cluster.second_pass(case.store, folder_nbytes(case.store), two)
            rate = on_cluster.tasks_a_second(case.store, two)
        for (workers, _, name, _), trials in zip(
            contenders, zip(*rounds[1:], strict=True), strict=True
        ):
            seconds, counts = zip(*trials, strict=True)
            if set(counts) != {expected}:
                raise click.ClickException(f"The count of {name} differs from {case.source}.")
            row(workers, name, with_range(seconds, ".2f"))
        click.echo(f"\nA second pass read {reread:.1%} of the store again.")
        click.echo(f"Tasks that do next to nothing ran at {rate:.0f} a second.")
    heading("Planning an epoch over 100 TB", "Start", "Seconds", "Memory, MiB")
    for start, resumed in (("Fresh", False), ("Resumed under another world size", True)):
        planning = in_new_process(on_cluster.plan_100_terabytes, resumed)
        row(start, f"{planning.seconds:.2f}", planning.growth // MiB)


def remote(cases: list[Case]) -> None:
    from benchmarks import distant

    heading(f"A shuffled epoch from S3, {1000 * slow_server.DELAY_SECONDS:.0f} ms away", *RACE)
    with slow_server.serving(cases[0].folder) as endpoint:
        for case in cases:
            inputs = endpoint, case.store, case.source, case.batch_size
            for name in distant.LOADERS:
                case.check(
                    f"The epoch of {name}", in_new_process(distant.digest_epoch, name, *inputs)
                )
            case.race(
                [*distant.LOADERS, distant.SLICING],
                lambda name, inputs=inputs: in_new_process(distant.time_epoch, name, *inputs),
            )


SUITES = {
    suite.__name__: suite
    for suite in (
        epoch,
        conversion,
        shuffling,
        memory,
        objects,
        writing,
        records,
        startup,
        mixing,
        pytorch,
        waiting,
        cluster,
        remote,
    )
}


@click.command(context_settings={"show_default": True})
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--workload", "names", multiple=True, type=click.Choice(list(WORKLOADS)))
@click.option("--scale", default=1.0, help="1 makes each workload about 0.9 GB.")
@click.option("--runs", default=5)
@click.option("--folder", default="build/benchmarks", type=Path, help="Where the data is kept.")
def main(
    suites: tuple[str, ...], names: tuple[str, ...], scale: float, runs: int, folder: Path
) -> None:
    """Run the suites named, or all. Memory is read from /proc, so this needs Linux."""
    folder.mkdir(parents=True, exist_ok=True)
    cases = [Case(name, scale, folder.resolve(), runs) for name in names or WORKLOADS]
    for suite in suites or SUITES:
        SUITES[suite](cases)


if __name__ == "__main__":
    main()
