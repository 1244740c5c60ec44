import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import h5py
import pytest
import zarr
from click.testing import CliRunner

from chunkflow.cli.main import main


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_convert_prints_one_line_and_follows_its_flags(hdf5, target):
    flags = "--chunks x=5,2,8 --chunks 20 --shards 100 --compression zstd --exclude nested"
    result = run("convert", hdf5, target, *flags.split())
    assert (result.exit_code, result.stderr, result.stdout.count("\n")) == (0, "", 1)
    assert result.stdout.startswith("Converted 2 arrays")
    layouts = {name: (a.chunks, a.shards) for name, a in zarr.open_group(target, mode="r").arrays()}
    assert layouts == {"id": ((20,), (100,)), "x": ((5, 2, 8), (100, 4, 8))}


def test_a_dry_run_prints_the_plan(hdf5, target):
    output = run("convert", hdf5, target, "--dry-run", "--chunks", "10").stdout
    for part in ("10 x 4 x 8", "lz4", "in 8 files", "Peak memory: "):
        assert part in output
    assert not target.exists()


def test_a_terminal_gets_a_progress_bar(hdf5, target):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "chunkflow", "convert", hdf5, target]
    shown = b""
    with subprocess.Popen(
        command, stdout=terminal, stderr=terminal, env={**os.environ, "TERM": "xterm"}
    ):
        os.close(terminal)
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as stream:
            while part := stream.read(4096):
                shown += part
    assert b"Converting" in shown
    assert b"100%" in shown


def test_info(store, hdf5):
    lines = [line.split() for line in run("info", store).stdout.splitlines()]
    assert ["nested/"] in lines
    assert any(line[:5] == ["tokens", "int64", "1003", "x", "64"] for line in lines)
    facts = json.loads(run("info", store, "--json").stdout)
    x = facts["arrays"]["x"]
    assert (x["shape"], x["chunks"], x["shards"]) == ([1003, 4, 8], [10, 4, 8], [100, 4, 8])
    assert x["nbytes"] == 1003 * 128 < x["stored_bytes"]
    facts = json.loads(run("info", hdf5, "--json").stdout)
    assert (facts["format"], facts["arrays"]["x"]["compression"]) == ("HDF5", "gzip")


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--memory-budget", "1,5GB"], 2, "Use a point"),
        (["--memory-budget", "-1"], 2, "not a positive size"),
        (["--memory-budget", "1kB"], 1, "smallest that works"),
        (["--include", "y"], 1, "No path matches 'y'"),
        (["--chunks", "many"], 2, "chunks"),
        (["--frobnicate"], 2, "No such option"),
    ],
)
def test_bad_input_gets_a_message_and_an_exit_code(hdf5, target, flags, code, message):
    result = run("convert", hdf5, target, *flags)
    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr


def test_info_lists_what_cannot_be_read_beside_the_rest(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["fine"], file["latin"], file["link"] = [1], [b"caf\xe9"], h5py.SoftLink("/fine")
    facts = json.loads(run("info", tmp_path / "in.h5", "--json").stdout)
    assert (set(facts["arrays"]), set(facts["unsupported"])) == ({"fine"}, {"latin", "link"})


def test_a_missing_source(tmp_path):
    result = run("info", tmp_path / "gone.h5")
    assert (result.exit_code, result.stderr) == (
        1,
        f"Error: {tmp_path}/gone.h5 does not exist. Check the path.\n",
    )
