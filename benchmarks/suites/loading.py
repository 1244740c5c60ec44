"""Reading from a local disk."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product

import click

from benchmarks import cold, limit, padded, picking, trial
from benchmarks import gil as sampling
from benchmarks import mixing as sorted_data
from benchmarks.cases import RACE, TWIN, Case
from benchmarks.contenders import BUDGET, DIRECT, shuffling_loaders
from benchmarks.processes import OURS, in_new_process
from benchmarks.suites.writing import convert_once
from benchmarks.tables import MiB, heading, row, with_range
from benchmarks.trial import Trial
from benchmarks.workloads import RAGGED
from chunkflow.io.paths import folder_nbytes

LIMIT = "the limit"
_FITTING_SCALE = 0.1
_COPIES = 11  # which makes 10 GB


def epoch(cases: list[Case]) -> None:
    heading(*RACE)
    for case in cases:
        names = [*case.versions, *shuffling_loaders(case.source), "parts", LIMIT]
        case.race(names, _epoch_timer(case))


def ordered(cases: list[Case]) -> None:
    heading(*RACE)
    for case in cases:
        case.race(["chunkflow", "parts"], _epoch_timer(case, DIRECT))


def tokens(cases: list[Case]) -> None:
    heading(*(column.replace("GB/s", "Million rows a second") for column in RACE))
    for case in (replace(cases[0], name=name) for name in RAGGED):
        count, _ = case.expected
        case.race(case.versions, _epoch_timer(case), count / 1e6)


def padding(cases: list[Case]) -> None:
    if not (find_spec("torch") and find_spec("datasets")):
        click.echo("Left out, as torch or datasets is not installed.")
        return
    case = replace(cases[0], name="tokens")
    if not (arrow := case.store.with_suffix(".arrow")).exists():
        in_new_process(padded.write_arrow, case.store, arrow)
    places = dict.fromkeys(padded.OURS, case.store) | {padded.PEER: arrow}
    heading(*(column.replace("GB/s", "Million rows a second") for column in RACE))

    def run(name: str) -> Trial:
        return in_new_process(padded.time_epoch, name, places[name], case.batch_size)

    case.race(places, run, case.expected[0] / 1e6)
    heading("Contender", "Padding in a batch")
    for name, place in places.items():
        digest, share = in_new_process(padded.inspect_epoch, name, place, case.batch_size)
        case.check(f"The epoch of {name}", digest)
        row(name, f"{share:.1%}")


def _epoch_timer(case: Case, our_loader: str = "chunkflow") -> Callable[[str], Trial]:
    """Return what times a contender, and checks its batches in its first trial."""
    checked = set()

    def run(name: str) -> Trial:
        code = case.versions.get(name, OURS)
        inputs = case.store_of(code), case.source, case.batch_size
        if name == LIMIT:
            return in_new_process(limit.time_limit, *inputs)
        loader, is_first = our_loader if name in case.versions else name, name not in checked
        result, digest = in_new_process(trial.time_epoch, loader, *inputs, is_first, code=code)
        if is_first:
            case.check(f"The epoch of {name}", digest)
            checked.add(name)
        return result

    return run


def gil(cases: list[Case]) -> None:
    if not sampling.PY_SPY.exists():
        click.echo("Left out, as py-spy is not installed.")
        return
    versions = {name: code for name, code in cases[0].versions.items() if name != TWIN}
    heading("Workload", *versions)
    for case in cases:
        shares = (
            sampling.share(code, case.store_of(code), case.source, case.batch_size)
            for code in versions.values()
        )
        row(case.name, *(f"{share:.0%}" for share in shares))


def later(cases: list[Case]) -> None:
    heading(*RACE)
    for share, case in product((1, _FITTING_SCALE), cases):
        case, budget = replace(case, scale=case.scale * share), int(BUDGET * share / _FITTING_SCALE)

        def run(name: str, case: Case = case, budget: int = budget) -> Trial:
            inputs = case.store, case.source, case.batch_size, budget
            result, digest = in_new_process(trial.later_epochs, name, *inputs)
            case.check(f"A later epoch of {name}", digest)
            return result

        case.race(("chunkflow", "NumPy"), run, label=f"{case.name} in {budget // MiB:,} MiB")


def take(cases: list[Case]) -> None:
    heading(*RACE)
    for case in cases:
        results = set()

        def run(name: str, case: Case = case, results: set = results) -> Trial:
            result, digest = in_new_process(picking.time_take, name, case.store, case.source)
            results.add(digest)
            if len(results) > 1:
                raise click.ClickException(f"The rows of {name} differ from the others'.")
            return result

        count, _ = case.expected
        case.race(
            picking.takers(case.source), run, min(1, picking.ROWS / count) * case.nbytes / 1e9
        )


def scale(cases: list[Case]) -> None:
    seconds = ("First batch, s", "Cold epoch, s", "Warm epoch, s", "Disk alone, s")
    heading("Workload", "GB", *seconds, "Against the slower", "Memory, MiB")
    for case in cases:
        large = case.store_of(OURS, _COPIES)
        digest = in_new_process(
            trial.digest_epoch, "chunkflow", large, case.source, case.batch_size
        )
        case.check("The large epoch", digest, _COPIES)
        for store, copies, runs in ((case.store, 1, min(3, case.runs)), (large, _COPIES, 1)):
            measure = partial(in_new_process, cold.measure_store, store, case.batch_size)
            *times, growths = zip(*(measure() for _ in range(runs)), strict=True)
            first, chilled, warm, disk = map(statistics.median, times)
            size = copies * case.nbytes / 1e9
            figures = (f"{figure:.2f}" for figure in (first, chilled, warm, disk))
            share = f"{max(warm, disk) / chilled:.0%}"
            row(case.name, f"{size:.1f}", *figures, share, max(growths) // MiB)


def memory(cases: list[Case]) -> None:
    columns = ("Converting", "Ten epochs", "Partitions", "Stored", "Read in a later epoch")
    heading("Workload", *columns)
    for case in cases:
        converting = convert_once(case, "chunkflow")
        epochs, reread = in_new_process(trial.many_epochs, case.store, case.batch_size)
        partitions = in_new_process(trial.two_passes_of_partitions, case.store)
        sizes = (
            converting.growth,
            epochs.growth,
            partitions.growth,
            folder_nbytes(case.store),
            reread,
        )
        row(case.name, *(round(size / MiB) for size in sizes))


def waiting(cases: list[Case]) -> None:
    columns = ("Workload", "Step, ms", "First batch, ms", "Waiting after it", "Waiting in all")
    heading(*columns)
    for case in cases:
        trials = [
            in_new_process(trial.slow_consumer, case.store, case.batch_size)
            for _ in range(case.runs)
        ]
        step, first, later, total = map(statistics.median, zip(*trials, strict=True))
        row(case.name, f"{step * 1000:.1f}", f"{first * 1000:.0f}", f"{later:.1%}", f"{total:.1%}")


def mixing(cases: list[Case]) -> None:
    heading("Order", "Entropy against a full shuffle", "Accuracy")
    scores = sorted_data.scores(cases[0].folder, cases[0].scale, cases[0].runs)
    for name, (entropy, accuracy) in scores.items():
        row(name, f"{entropy / scores[sorted_data.FULL][0]:.1%}", f"{accuracy:.1%}")


def pytorch(cases: list[Case]) -> None:
    if not find_spec("torch"):
        click.echo("Left out, as torch is not installed.")
        return
    from benchmarks import pytorch_loaders as loaders

    heading("Workload", "Loader", "Rows a second (range)", "Against NumPy")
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
