"""A workload at one scale: its files, and races on them."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import click

import chunkflow
from benchmarks import trial
from benchmarks.tables import MiB, row, with_range
from benchmarks.trial import Trial, in_new_process
from benchmarks.workloads import WORKLOADS

RACE = ("Workload", "Contender", "Seconds", "GB/s", "Time against chunkflow", "Memory, MiB")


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
        workload = WORKLOADS[self.name]
        path = self.folder / f"{self.name}-{self.scale:g}{workload.suffix}"
        if not path.exists():
            workload.write(path, self.scale)
        return path

    @cached_property
    def store(self) -> Path:
        target = self.source.with_suffix(".zarr")
        return chunkflow.convert(self.source, target, overwrite=True, progress=False).target

    @cached_property
    def expected(self) -> tuple[int, int]:
        return in_new_process(trial.digest_source, self.source, self.batch_size)

    def check(self, what: str, digest: tuple[int, int], copies: int = 1) -> None:
        if digest != tuple(copies * part % 2**64 for part in self.expected):
            raise click.ClickException(f"{what} differs from {self.source}.")

    def race(
        self,
        contenders: Iterable[str],
        run: Callable[[str], Trial],
        nbytes: int = 0,
        label: str = "",
    ) -> None:
        """Have the contenders take turns, and print each one's median."""
        rounds = [{name: run(name) for name in contenders} for _ in range(self.runs)]
        times = {name: [trials[name].seconds for trials in rounds] for name in contenders}
        nbytes = nbytes or chunkflow.open_dataset(self.source).nbytes
        ours = statistics.median(times["chunkflow"])
        for name, seconds in times.items():
            median, growth = statistics.median(seconds), max(each[name].growth for each in rounds)
            row(
                label or self.name,
                name,
                with_range(seconds, ".2f" if ours > 0.2 else ".3f"),
                f"{nbytes / median / 1e9:.2f}",
                "" if name == "chunkflow" else f"{median / ours:.2f}x",
                growth // MiB if growth else "",
            )
