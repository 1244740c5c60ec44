"""`chunkflow bench`, by what it counts. Its verdicts are tested on given times."""

import re
import sys

import numpy as np
import pytest

import chunkflow
from chunkflow.base.sizes import MiB
from chunkflow.cli.bench.advice import Bottleneck, find_bottleneck, remedies
from chunkflow.cli.bench.trials import Epoch, Setup
from tests.helpers import run_command, write_hdf5

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """16 MB, sorted by `label`."""
    random = np.random.default_rng(0)
    columns = {
        "label": np.arange(4000) // 100,
        "mixed": random.integers(0, 40, 4000),
        "x": random.integers(0, 2**30, (4000, 500)),
    }
    return write_hdf5(tmp_path_factory.mktemp("bench") / "sorted.h5", columns)


@pytest.fixture(scope="module")
def converted(source):
    return chunkflow.convert(source, source.with_suffix(".zarr"), chunks=10).target


def hit_rates(output):
    return [int(rate) for rate in re.findall(r"^ +\S.* (\d+)% +[\d.]+ \w*B ", output, re.M)]


def test_it_reports_each_epoch_and_a_bottleneck(converted):
    result = run_command("bench", converted, "--epochs", 2)
    assert (result.exit_code, hit_rates(result.stdout)) == (0, [0, 100])
    for part in ("rows/s", "Peak memory: ", "The bottleneck of the last epoch is "):
        assert part in result.stdout


@pytest.mark.parametrize(
    ("flags", "scores", "is_sorted", "should_convert"),
    [
        ("--label label", range(95, 101), True, False),
        ("--label label --shuffle-window 2 --columns x", range(40, 90), True, True),
        ("--label label --no-shuffle", range(20), True, True),
        ("--label mixed --no-shuffle", range(95, 101), False, False),
    ],
)
def test_it_scores_the_shuffle(converted, flags, scores, is_sorted, should_convert):
    output = run_command("bench", converted, "--batch-size", 64, *flags.split()).stdout
    assert int(re.search(r"Batches have (\d+)%", output)[1]) in scores
    assert ("batches(shuffle=True)" in output) == is_sorted
    assert ("convert it with shuffle=True" in output) == should_convert


def test_it_plots_budgets(converted, tmp_path):
    result = run_command("bench", converted, "--batch-size", 64, "--plot", tmp_path / "out.svg")
    rates = hit_rates(result.stdout.partition("bottleneck")[2])
    assert (rates == sorted(rates), rates[0] < 30, rates[-1]) == (True, True, 100)
    assert "Memory budget" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label labels", "Did you mean 'label'?"),
        ("--label *", "takes one column"),
        ("--plot out.doc", ".png"),
        ("--plot gone/out.png", "a folder that exists"),
        ("--batch-size 0", "batch_size"),
        ("--step-ms nan", "--step-ms"),
        ("--memory-budget 1kB", "smallest that works"),
    ],
)
def test_bad_input_is_refused_before_any_epoch(converted, flags, message):
    result = run_command("bench", converted, *flags.split())
    assert (bool(result.exit_code), result.stdout) == (True, "")
    assert message in result.stderr


def test_a_plot_names_the_package_that_it_lacks(converted, monkeypatch):
    monkeypatch.delitem(sys.modules, "chunkflow.cli.bench.plot", raising=False)
    monkeypatch.delattr("chunkflow.cli.bench.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in run_command("bench", converted, "--plot", "a.png").stderr


@pytest.mark.parametrize(
    ("waiting", "bytes_read", "decodes", "rate_without_storage", "expected"),
    [
        (0.05, 9, 9, 900, Bottleneck.CONSUMER),
        (0.9, 9, 9, 900, Bottleneck.STORAGE),
        (0.9, 9, 9, 150, Bottleneck.DECODING),
        (0.9, 0, 9, 900, Bottleneck.DECODING),
        (0.9, 0, 0, 900, Bottleneck.COPYING),
    ],
)
def test_the_bottleneck(waiting, bytes_read, decodes, rate_without_storage, expected):
    epoch = Epoch(100, 1.0, waiting, 0, bytes_read, decodes, 0)
    assert find_bottleneck(epoch, lambda: rate_without_storage) is expected


@pytest.mark.parametrize(
    ("bottleneck", "cost"), [(Bottleneck.STORAGE, "bytes_read"), (Bottleneck.DECODING, "decodes")]
)
def test_the_budget_that_it_advises_does_what_it_says(converted, bottleneck, cost):
    setup = Setup({"source": converted}, {"batch_size": 64, "shuffle": True}, 0)
    advised = re.search(r"memory_budget of (.*?),", " ".join(remedies(bottleneck, setup, 4 * MiB)))
    for budget, is_free in ((advised[1], True), (4 * MiB, False)):
        epochs = setup.epochs(setup.open(budget))
        next(epochs)
        assert (getattr(next(epochs), cost) == 0) == is_free


def test_it_advises_to_convert_only_what_is_no_store(source, converted):
    for path in (source, converted):
        setup = Setup({"source": path}, {"batch_size": 64}, 0)
        advice = " ".join(remedies(Bottleneck.DECODING, setup, 8 * MiB))
        assert ("chunkflow convert" in advice) == (path == source)


def test_the_sample_without_storage_takes_the_same_steps(converted, monkeypatch):
    monkeypatch.setattr("chunkflow.cli.bench.trials.time.sleep", (pauses := []).append)
    Setup({"source": converted}, {"batch_size": 400}, 0.25).rate_without_storage(64 * MiB)
    assert pauses == [0.25] * 10
