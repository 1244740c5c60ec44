"""Which workers can take a job's tasks: those that run, have this chunkflow, and see its data."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from distributed import Client

from chunkflow.base.errors import ClusterError, counted, listing
from chunkflow.cluster.worker_state import inspect_worker
from chunkflow.io.paths import AnyPath

POLL_SECONDS = 0.5
_log = logging.getLogger("chunkflow")


class Roster:
    """Making one refuses a cluster with an unfit worker. One that joins later is only left out."""

    def __init__(self, client: Client, paths: Sequence[AnyPath]) -> None:
        self._client, self._paths = client, paths
        self.rooms: dict[str, int] = {}
        """The most memory that each fit worker has for chunkflow."""
        self._faults: dict[str, str] = {}
        if fault := _release_fault(client.run_on_scheduler(_release_finder())):
            raise ClusterError(f"The Dask scheduler {fault}")
        self.wait(is_strict=True)

    def threads(self, *, is_strict: bool = False) -> dict[str, int]:
        """Return the threads of each worker that is fit, and not paused."""
        scheduler: Any = self._client.scheduler
        running = dict(self._client.sync(scheduler.ncores_running))
        if new := sorted(running.keys() - self.rooms.keys() - self._faults.keys()):
            self._faults |= (faults := self._inspect(new))
            if faults:
                who = f"{counted(len(faults), 'worker')} ({listing(faults, 3)})"
                message = f"{who} {next(iter(faults.values()))}"
                if is_strict:
                    raise ClusterError(message)
                _log.warning("%s It gets no tasks.", message)
        return {worker: count for worker, count in running.items() if worker in self.rooms}

    def _inspect(self, workers: list[str]) -> dict[str, str]:
        """A task that a worker cannot import would shut it down, so its release is asked first."""
        releases = self._client.run(_release_finder(), workers=workers, on_error="ignore")
        faults = {w: fault for w in releases if (fault := _release_fault(releases[w]))}
        current = sorted(releases.keys() - faults.keys())
        found = (
            self._client.run(inspect_worker, self._paths, workers=current, on_error="return")
            if current
            else {}
        )
        for worker, answer in found.items():
            if isinstance(answer, OSError):  # it has just left
                continue
            if isinstance(answer, Exception):
                faults[worker] = f"cannot open the data ({answer!r:.200})."
            elif unseen := answer[1]:
                faults[worker] = (
                    f"cannot see {listing(unseen, 3)}. Use a URL that all machines can read, or a "
                    "file system that they have at the same path."
                )
            else:
                self.rooms[worker] = answer[0]
        return faults

    def wait(self, *, is_strict: bool = False) -> dict[str, int]:
        """Return `threads`, once there is a worker."""
        demand = None
        while not (threads := self.threads(is_strict=is_strict)):
            if demand is None:
                _log.warning("Waiting for the Dask cluster to have a worker that is not paused.")
                demand = self._client.submit(int, pure=False)  # so that an adaptive cluster grows
            time.sleep(POLL_SECONDS / 5)
        return threads


def _release_finder() -> Callable[[], str | None]:
    """Return a function that is pickled whole, so that it runs where there is no chunkflow."""

    def find() -> str | None:
        from importlib import import_module

        try:
            import_module("chunkflow.cluster.worker_state")
        except ImportError:
            return None
        return str(import_module("chunkflow").__version__)

    return find


def _release_fault(release: str | None) -> str | None:
    if release == (ours := _release_finder()()):
        return None
    found = f"has chunkflow {release}" if release else "cannot import chunkflow"
    return f"{found}. Install {ours} there, as it is here."
