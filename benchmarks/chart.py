"""The chart of the README, drawn from the tables in docs/performance.md."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.cases import EARLIER, TWIN
from benchmarks.tables import published

_TITLES = {"epoch": "A first shuffled epoch", "conversion": "Conversion"}
_OURS, _PEER, _BOUND = "#1667b1", "#9aa4ae", "#e2e6ea"
_NAMES = {"parts": "parts, no shuffle"}
_BOUNDS = ("the limit", "parts")


def draw(path: Path) -> None:
    suites = {suite: published(suite) for suite in _TITLES}
    workloads = list(dict.fromkeys(row["Workload"] for row in suites["epoch"]))
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": "chunkflow", "font.size": 9}
    ):
        figure = Figure(figsize=(10, 4), layout="constrained", facecolor="white")
        bands = figure.subfigures(len(suites), height_ratios=(5, 3))
        for band, (suite, rows) in zip(bands, suites.items(), strict=True):
            band.suptitle(f"{_TITLES[suite]}, GB/s", x=0.005, ha="left", weight="bold")
            for axes, name in zip(band.subplots(1, len(workloads)), workloads, strict=True):
                _bars(axes, name, [row for row in rows if row["Workload"] == name])
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _bars(axes: Axes, workload: str, rows: list[dict[str, str]]) -> None:
    rates = {row["Contender"]: float(row["GB/s"]) for row in rows}
    rates.pop("disk alone", None)  # it would dwarf the others
    rates = {name: rate for name, rate in rates.items() if not name.startswith((TWIN, EARLIER))}
    colours = [_OURS if n == "chunkflow" else _BOUND if n in _BOUNDS else _PEER for n in rates]
    bars = axes.barh([_NAMES.get(name, name) for name in rates], rates.values(), color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.set_title(workload, loc="left", fontsize="medium")
    axes.set(xticks=[], xlim=(0, 1.3 * max(rates.values())))
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
