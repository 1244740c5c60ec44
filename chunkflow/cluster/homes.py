"""Which worker gets a task, so that the same rows go back to the cache that has them."""

from collections import Counter
from collections.abc import Hashable, Mapping

Homes = dict[Hashable, str]
"""The worker that last had each key."""


class WorkerChooser:
    """Deals out one run of tasks by the workers' threads, and a key to its home if that is fair."""

    def __init__(self, homes: Homes) -> None:
        self._homes = homes
        self._dealt: Counter[str] = Counter()

    def worker_for(self, key: Hashable | None, threads: Mapping[str, int]) -> str:
        # One that joins takes its turn from now on, and has no backlog to make up.
        rounds = min((self._dealt[w] // threads[w] for w in threads if w in self._dealt), default=0)
        for worker in threads.keys() - self._dealt.keys():
            self._dealt[worker] = rounds * threads[worker]

        def load(worker: str) -> float:
            return (self._dealt[worker] + 1) / threads[worker]

        chosen, home = min(threads, key=load), self._homes.get(key, "")
        if home in threads and load(home) <= load(chosen) + 1:
            chosen = home
        self._dealt[chosen] += 1
        if key is not None:
            self._homes[key] = chosen
        return chosen
