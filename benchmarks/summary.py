"""How many times as fast as each other contender chunkflow is, worked out from the other tables."""

from collections.abc import Callable, Iterator

from benchmarks.cases import EARLIER, TWIN
from benchmarks.contenders import DIRECT
from benchmarks.tables import Rows, heading, row
from benchmarks.workloads import RAGGED, WORKLOADS

_PEERS = ("insitubatch", "annbatch")
_SHUFFLING = ("tensorstore", "h5py windows", "memory map windows", *_PEERS)
_SOURCES = ("h5py", "memory map")
_RATIOS = (  # a title, the suites, our contender, and those whose fastest it is set against
    ("First shuffled epoch, against the earlier commit", "epoch tokens", "chunkflow", (EARLIER,)),
    ("The same with the NumPy twin", "epoch tokens", TWIN, (EARLIER,)),
    ("Against the limit", "epoch", "chunkflow", ("the limit",)),
    ("Against the fastest shuffling peer", "epoch", "chunkflow", _SHUFFLING),
    ("Against tensorstore", "epoch", "chunkflow", ("tensorstore",)),
    ("Against insitubatch or annbatch", "epoch", "chunkflow", _PEERS),
    ("Against parts, which does not shuffle", "epoch", "chunkflow", ("parts",)),
    ("Later epochs, against NumPy: large and small", "later", "chunkflow", ("NumPy",)),
    ("In order from the source, against parts", "ordered", "chunkflow", ("parts",)),
    ("`take` from the source, against h5py or a memory map", "take", DIRECT, _SOURCES),
    ("Conversion, against Dask", "conversion", "chunkflow", ("Dask",)),
)
_SHARES = (  # a title, the suite and its column
    ("Share of an epoch under the GIL", "gil", "chunkflow"),
    ("Cold epoch, against the slower of disk and warm: 1 and 10 GB", "scale", "Against the slower"),
)


def summarise(rows_of: Callable[[str], Rows]) -> None:
    lines: dict[str, list[tuple[str, str]]] = {}
    for title, suites, ours, others in _RATIOS:
        rows = [each for suite in suites.split() for each in rows_of(suite)]
        lines[title] = list(_ratios(rows, ours, others))
    for title, suite, column in _SHARES:
        lines[title] = [(each["Workload"], each[column]) for each in rows_of(suite)]
    names = [*WORKLOADS, *RAGGED]
    if any(lines.values()):
        heading("Measure", *names)
    for title, figures in lines.items():
        if figures:
            row(title, *(", ".join(f for of, f in figures if of == name) for name in names))


def _ratios(rows: Rows, ours: str, others: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    races: dict[str, dict[str, float]] = {}
    for each in rows:
        races.setdefault(each["Workload"], {})[each["Contender"]] = float(
            each["Seconds"].split()[0]
        )
    for label, seconds in races.items():
        theirs = [
            time for name, time in seconds.items() if name.startswith(others) and name != ours
        ]
        if theirs and ours in seconds:
            yield label.split()[0], f"{min(theirs) / seconds[ours]:.2f}x"
