"""The share of an epoch that holds the GIL, by py-spy."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.processes import CHECKOUT, Code

PY_SPY = Path(sys.executable).with_name("py-spy")

_EPOCHS, _SAMPLES_A_SECOND = 5, 300


def share(code: Code, store: Path, source: Path, size: int) -> float:
    """Divide the samples of threads that hold the GIL by those of all that are not idle."""
    arguments = [*map(str, (code.folder, store, source, size)), code.kernel]
    return _count_samples(arguments, "--gil") / _count_samples(arguments)


def _count_samples(arguments: list[str], *options: str) -> int:
    with TemporaryDirectory() as folder:
        stacks = Path(folder, "stacks")
        record = [PY_SPY, "record", f"--rate={_SAMPLES_A_SECOND}", "--format=raw", "-o", stacks]
        command = [*record, *options, "--", sys.executable, "-m", __name__, *arguments]
        # py-spy's status says nothing of the program's, so that prints its last word.
        done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
        if "finished" not in done.stdout.split() or not stacks.exists():
            raise RuntimeError(f"py-spy did not sample the epochs:\n{done.stdout}{done.stderr}")
        lines = stacks.read_text().splitlines()
    # The main thread's other samples are of imports.
    return sum(
        int(line.rpartition(" ")[2])
        for line in lines
        if "_read_epochs (" in line or not line.startswith("_run_module_as_main")
    )


def _main(folder: str, store: str, source: str, size: str, kernel: str) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    Code(Path(folder), kernel).choose()
    from benchmarks.contenders import prepared
    from benchmarks.trial import consume

    def _read_epochs() -> None:
        for _ in range(_EPOCHS):
            consume(epoch())

    epoch = prepared("chunkflow", Path(store), Path(source), int(size))
    _read_epochs()
    print("finished", flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
