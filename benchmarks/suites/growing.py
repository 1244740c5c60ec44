"""The same jobs on ten times the data."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import growth
from benchmarks.cases import Case
from benchmarks.processes import in_new_process
from benchmarks.tables import MiB, heading, row
from benchmarks.trial import Trial


def tenfold(cases: list[Case]) -> None:
    heading("Job", "Usual size", "Budget, MiB", "Seconds", "At 10x", "Memory, MiB", "At 10x")
    for number, job in enumerate(growth.JOBS):
        size = max(1, round(job.usual * cases[0].scale))
        trials = [_once(number, cases[0].folder, times * size) for times in (1, 10)]
        seconds, memory = (f"{t.seconds:.2f}" for t in trials), (t.growth // MiB for t in trials)
        row(job.title, f"{size:,} {job.unit}", job.budget_mib, *seconds, *memory)


def _once(number: int, parent: Path, size: int) -> Trial:
    with TemporaryDirectory(dir=parent) as folder:
        growth.JOBS[number].write(Path(folder), size)
        return in_new_process(growth.run, number, Path(folder), size)
