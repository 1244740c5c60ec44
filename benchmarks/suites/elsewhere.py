"""Other processes: a cluster, an S3 server, and the command as it starts."""

import statistics
import subprocess
import sys
import time

import click
import numpy as np

import chunkflow
from benchmarks import on_cluster, slow_server
from benchmarks.cases import RACE, Case
from benchmarks.processes import in_new_process
from benchmarks.tables import MiB, heading, row, say, with_range
from chunkflow.io.paths import folder_nbytes


def cluster(cases: list[Case]) -> None:
    heading("Workers", "Counting the values of boxes with", "Seconds (range)")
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
        for (workers, _, name, _), trials in zip(
            contenders, zip(*rounds[1:], strict=True), strict=True
        ):
            seconds, counts = zip(*trials, strict=True)
            if set(counts) != {expected}:
                raise click.ClickException(f"The count of {name} differs from {case.source}.")
            row(workers, name, with_range(seconds, ".2f"))
        say(f"\nA second pass read {reread:.1%} of the store again.")
    heading("Start", "Seconds", "Memory, MiB")
    for start, resumed in (("Fresh", False), ("Resumed under another world size", True)):
        planning = in_new_process(on_cluster.plan_100_terabytes, resumed)
        row(start, f"{planning.seconds:.2f}", planning.growth // MiB)


def tasks(cases: list[Case]) -> None:
    heading(
        "Threads", "A partition takes, ms", "Partitions a second", "Tasks a second", "Threads busy"
    )
    store = cases[0].folder / "numbers.zarr"
    chunkflow.convert({"n": np.arange(10**5)}, store, overwrite=True, chunks=1000)
    for threads, seconds, count in ((1, 0, 30_000), (50, 0.1, 15_000), (50, 0.5, 3000)):
        with on_cluster.cluster(2, threads) as client:
            rate, task_rate = on_cluster.rates(store, client, seconds, count)
        busy = f"{rate * seconds / (2 * threads):.0%}" if seconds else ""
        row(2 * threads, round(1000 * seconds), f"{rate:,.0f}", f"{task_rate:.0f}", busy)


def remote(cases: list[Case]) -> None:
    from benchmarks import distant

    heading(*RACE)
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


def startup(cases: list[Case]) -> None:
    heading("Command", "Seconds")
    for arguments in (["-c", "import chunkflow"], ["-m", "chunkflow", "--help"]):
        seconds = []
        for _ in range(cases[0].runs):
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            seconds.append(time.perf_counter() - started)
        row(f"`python {subprocess.list2cmdline(arguments)}`", f"{statistics.median(seconds):.2f}")
