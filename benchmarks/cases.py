"""A workload at one scale: its files, and races on them."""

import hashlib
import json
import math
import shutil
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import click

from benchmarks import converters, digests
from benchmarks.digests import Digest
from benchmarks.processes import CHECKOUT, OURS, Code, code_of, in_new_process
from benchmarks.tables import MiB, row, with_range
from benchmarks.trial import Trial
from benchmarks.workloads import RAGGED, WORKLOADS, Workload, opened

RACE = ("Workload", "Contender", "Seconds", "GB/s", "Time against chunkflow", "Memory, MiB")
TWIN = "NumPy twin"
EARLIER = "commit "

_SLOW_SECONDS, _SLOW_RUNS = 1, 3
_WRITING_CODE = ("conversion/*.py", "plans/layout*.py", "store/spec/*.py", "store/write/*.py")


@dataclass
class Case:
    name: str
    scale: float
    folder: Path
    runs: int
    against: str
    """An earlier commit to race, if any."""

    @property
    def workload(self) -> Workload:
        return (WORKLOADS | RAGGED)[self.name]

    @property
    def batch_size(self) -> int:
        return self.workload.batch_size

    @cached_property
    def source(self) -> Path:
        path = self.folder / f"{self.name}-{self.scale:g}{self.workload.suffix}"
        if not path.exists():
            self.workload.write(path, self.scale)
        return path

    @cached_property
    def nbytes(self) -> int:
        with opened(self.source) as columns:
            return sum(column.nbytes for column in columns.values())

    @cached_property
    def versions(self) -> dict[str, Code]:
        """The contenders that are chunkflow."""
        versions = {"chunkflow": OURS, TWIN: Code(kernel="numpy")}
        if self.against:
            versions[EARLIER + self.against] = code_of(self.against, self.folder / "commits")
        return versions

    @cached_property
    def store(self) -> Path:
        return self.store_of(OURS)

    def store_of(self, code: Code, copies: int = 1) -> Path:
        """Convert the source, unless that is done. Another commit may have another format."""
        parent = self.folder if code.folder == CHECKOUT else code.folder
        target = parent / f"{self.source.stem}{f'x{copies}' if copies > 1 else ''}.zarr"
        package, writer = code.folder / "chunkflow", hashlib.sha256()
        for path in sorted(path for pattern in _WRITING_CODE for path in package.glob(pattern)):
            writer.update(path.read_bytes())

        def convert() -> None:
            shutil.rmtree(target, ignore_errors=True)
            in_new_process(converters.convert_copies, self.source, target, copies, code=code)

        if not target.exists():
            target.with_suffix(".made").unlink(missing_ok=True)
        self._once(target.with_suffix(".made"), writer.hexdigest(), convert)
        return target

    @cached_property
    def expected(self) -> Digest:
        return self._once(
            self.source.with_suffix(".digest"),
            hashlib.sha256(Path(digests.__file__).read_bytes()).hexdigest(),
            lambda: in_new_process(digests.of_source, self.source, self.batch_size),
        )

    def _once(self, note: Path, code: str, make: Callable[[], object]) -> object:
        """Return what `make` gave for this source and this code, calling it if no note says."""
        key = f"{code} {self.source.stat().st_mtime_ns}"
        if not note.exists() or key not in json.loads(note.read_text()):
            note.unlink(missing_ok=True)
            note.write_text(json.dumps({key: make()}))
        return json.loads(note.read_text())[key]

    def check(self, what: str, digest: Digest, copies: int = 1) -> None:
        if digest != tuple(copies * part % 2**64 for part in self.expected):
            raise click.ClickException(f"{what} differs from {self.source}.")

    def race(
        self,
        contenders: Iterable[str],
        run: Callable[[str], Trial],
        amount: float = 0,
        label: str = "",
        notes: Mapping[str, str] | None = None,
    ) -> None:
        """Have the contenders take turns, and print each one's median.

        The rate is of `amount`, which by default is the workload's GB.
        """
        trials: dict[str, list[Trial]] = {name: [] for name in contenders}
        for number in range(self.runs):
            for name, own in trials.items():
                if number < _SLOW_RUNS or name == "chunkflow" or _median(own) < _SLOW_SECONDS:
                    own.append(run(name))
        for name, own in trials.items():
            median, growth = _median(own), max(each.growth for each in own)
            decimals = max(0, 2 - math.floor(math.log10(median)))
            row(
                label or self.name,
                name,
                with_range([each.seconds for each in own], f".{decimals}f"),
                f"{(amount or self.nbytes / 1e9) / median:.2f}",
                "" if name == "chunkflow" else f"{median / _median(trials['chunkflow']):.2f}x",
                growth // MiB if growth else "",
                *([notes[name]] if notes else []),
            )


def _median(trials: list[Trial]) -> float:
    return statistics.median(each.seconds for each in trials)
