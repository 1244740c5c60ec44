"""Converting, appending and saving."""

import shutil
import statistics
from functools import partial
from itertools import product

import click

import chunkflow
from benchmarks import digests, direct, trial
from benchmarks.cases import RACE, Case
from benchmarks.processes import in_new_process
from benchmarks.tables import MiB, heading, row, say, with_range
from benchmarks.trial import Trial
from benchmarks.workloads import write_small_datasets


def conversion(cases: list[Case]) -> None:
    heading(*RACE)
    for case in cases:
        case.race(("chunkflow", "tensorstore", "Dask", "disk alone"), partial(convert_once, case))


def shuffling(cases: list[Case]) -> None:
    heading(*RACE)
    for case in cases:
        case.race(("chunkflow", "shuffled"), partial(convert_once, case))


def convert_once(case: Case, contender: str) -> Trial:
    target = case.folder / "converted.zarr"
    result = in_new_process(trial.time_conversion, contender, case.source, target, case.store)
    case.check(f"The store of {contender}", in_new_process(digests.of_store, target, case.source))
    shutil.rmtree(target)
    return result


def objects(cases: list[Case]) -> None:
    columns = ("Datasets", "Packed", "Seconds", "Datasets a second", "Memory, MiB")
    heading(*columns)
    folder, runs = cases[0].folder, cases[0].runs
    for count, contender in product((1000, 16_000), ("chunkflow", "packed")):
        source = write_small_datasets(folder / f"small-{count}.h5", count)
        # A folder of its own for each run, as ext4 is slow to reuse what was just deleted.
        targets = [folder / "small" / f"{contender}-{count}-{run}.zarr" for run in range(runs)]
        trials = [
            in_new_process(trial.time_conversion, contender, source, t, None) for t in targets
        ]
        if not (report := chunkflow.verify(targets[0], source)):
            raise click.ClickException(str(report))
        seconds, packed = statistics.median(each.seconds for each in trials), contender == "packed"
        figures = f"{seconds:.1f}", round(count / seconds), trials[0].growth // MiB
        row(f"{count:,}", "yes" if packed else "no", *figures)
    shutil.rmtree(folder / "small")


def writing(cases: list[Case]) -> None:
    heading(*RACE)
    for case in (case for case in cases if case.name == "boxes"):

        def write(name: str, case: Case = case) -> Trial:
            target = case.folder / "written" / name
            result = in_new_process(
                direct.time_appending, name, case.source, target, case.batch_size
            )
            digest = digests.of_store if name == "chunkflow" else direct.digest_file
            case.check(f"What {name} wrote", in_new_process(digest, target, case.source))
            shutil.rmtree(target.parent)
            return result

        case.race(direct.APPENDERS, write)


def records(cases: list[Case]) -> None:
    folder, count = cases[0].folder / "records", max(20, int(1000 * cases[0].scale))
    heading("Records", "With", "Saving, s", "Loading, s", "Files")
    for name, size in (("HDFStore", 20), ("chunkflow", 20), ("chunkflow", count)):
        runs = cases[0].runs if size == 20 else 1
        trials = [in_new_process(direct.time_records, name, size, folder) for _ in range(runs)]
        saving, loading, files = zip(*trials, strict=True)
        row(f"{size:,}", name, with_range(saving, ".2f"), with_range(loading, ".2f"), max(files))
    seconds, share = in_new_process(direct.one_record, folder)
    say(f"\nOpening took {seconds:.3f} s. With one record, it read {share:.2%} of the store.")
    shutil.rmtree(folder)
