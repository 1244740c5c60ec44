"""A process for each measurement, so that none warms the next, and each can run other code."""

import multiprocessing
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from io import BytesIO
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

CHECKOUT = Path(__file__).resolve().parents[1]


class Code(NamedTuple):
    """Which chunkflow a process imports."""

    folder: Path = CHECKOUT
    kernel: str = ""

    def choose(self) -> None:
        os.environ["CHUNKFLOW_KERNEL"] = self.kernel
        sys.path.insert(0, str(self.folder))
        import chunkflow

        if not Path(chunkflow.__file__).is_relative_to(self.folder):
            raise ImportError(f"chunkflow came from {chunkflow.__file__}, not from {self.folder}.")


OURS = Code()


def in_new_process(function: Callable[..., T], *arguments: object, code: Code = OURS) -> T:
    # The function's module is imported once the code is chosen.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), code.choose) as process:
        return process.submit(function, *arguments).result()


def code_of(commit: str, parent: Path) -> Code:
    """Unpack the package as it was at a commit. It is not built, so it has no compiled kernel."""
    folder = parent / _git("rev-parse", "--short", f"{commit}^{{commit}}").decode().strip()
    if not folder.exists():
        with tarfile.open(fileobj=BytesIO(_git("archive", commit, "chunkflow"))) as archive:
            archive.extractall(partial := folder.with_suffix(".partial"), filter="data")
        subprocess.run([sys.executable, "-m", "compileall", "-q", partial], check=True)
        partial.rename(folder)
    return Code(folder)


def _git(*arguments: str) -> bytes:
    return subprocess.run(
        ["git", "-C", CHECKOUT, *arguments], check=True, capture_output=True
    ).stdout
