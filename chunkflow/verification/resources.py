"""What each stage of a verification runs on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from chunkflow.base.progress import Advance, progress_bar
from chunkflow.base.workers import Executor, Workers, core_count
from chunkflow.cluster.connection import Connection
from chunkflow.io.paths import AnyPath, is_remote
from chunkflow.memory.ledger import Ledger
from chunkflow.plans.working_set import ReadCosts, fit_reads


@dataclass(frozen=True)
class Resources:
    """The budget, the choice of a progress bar and the cluster of one verification."""

    ledger: Ledger
    progress: bool | None
    connection: Connection | None

    @contextmanager
    def running(
        self, job: str, costs: ReadCosts, files: Sequence[AnyPath], title: str, nbytes: int
    ) -> Iterator[tuple[Workers, Executor, Advance]]:
        """Yield this machine's threads, the cluster or else those threads, and a progress bar."""
        ledger, cluster = self.ledger, self.connection
        costs = costs._replace(is_remote=any(map(is_remote, files)))
        ledger.require(costs.total(1), job)
        with (
            ledger.reserve(partial(fit_reads, costs, cores=core_count())) as reads,
            progress_bar(title, nbytes, self.progress) as advance,
            Workers(reads.threads) as workers,
        ):
            executor = cluster.executor(files, ledger.limit, costs.total(1)) if cluster else workers
            yield workers, executor, advance
