import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import h5py
import pytest
import zarr

from tests.helpers import add_unknown_filter, read_with_zarr, run_command, write_hdf5


def test_convert_prints_one_line_and_follows_its_flags(hdf5, target):
    flags = "--chunks x=5,2,8 --chunks 20 --shards 100 --compression zstd --exclude nested"
    result = run_command("convert", hdf5, target, *flags.split())
    assert (result.exit_code, result.stderr, result.stdout.count("\n")) == (0, "", 1)
    assert result.stdout.startswith("Converted 2 arrays")
    layouts = {name: (a.chunks, a.shards) for name, a in zarr.open_group(target, mode="r").arrays()}
    assert layouts == {"id": ((20,), (100,)), "x": ((5, 2, 8), (100, 4, 8))}


def test_a_dry_run_prints_the_plan(hdf5, target):
    output = run_command("convert", hdf5, target, "--dry-run", "--chunks", "10").stdout
    for part in ("10 x 4 x 8", "lz4", "in 8 files", "Peak memory: "):
        assert part in output
    assert not target.exists()


def shown_on_a_terminal(*arguments, stdout=None):
    screen, terminal = pty.openpty()
    streams, shown = {"stdout": stdout or terminal, "stderr": terminal}, b""
    with subprocess.Popen(
        [sys.executable, *arguments], **streams, env={**os.environ, "TERM": "xterm"}
    ):
        os.close(terminal)
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as stream:
            while part := stream.read(4096):
                shown += part
    return shown


def test_a_terminal_gets_a_progress_bar(hdf5, target):
    shown = shown_on_a_terminal("-m", "chunkflow", "convert", hdf5, target)
    assert b"Converting" in shown
    assert b"100%" in shown


def test_an_epoch_s_bar_is_the_first_rank_s_and_leaves_a_log_alone(store, tmp_path):
    script = """
import sys, chunkflow
ds = chunkflow.open_dataset(sys.argv[1])
for epoch, (rank, progress) in enumerate([(0, True), (1, True), (0, False)]):
    loader = ds.batches(100, rank=rank, world_size=2, progress=progress)
    loader.set_epoch(epoch)
    for batch in loader:
        print("step")
"""
    with (tmp_path / "log").open("w") as log:
        shown = shown_on_a_terminal("-c", script, store, stdout=log)
    assert set(re.findall(rb"Epoch \d", shown)) == {b"Epoch 0"}
    assert b"6/6" in shown
    assert (tmp_path / "log").read_text() == "step\n" * 18


def test_a_log_gets_a_line_for_each_tenth_if_it_asks(ds, capsys):
    assert len(list(ds.subset(slice(1000)).batches(50, progress=True))) == 20
    assert capsys.readouterr().err.splitlines() == [f"Epoch 0: {n}0%" for n in range(1, 11)]


def test_a_lone_path_is_taken_for_the_source(hdf5):
    result = run_command("convert", hdf5)
    assert (result.exit_code, "Name the store to write" in result.stderr) == (2, True)


def test_a_target_named_as_hdf5_points_to_export(store, tmp_path):
    assert "chunkflow export" in run_command("convert", store, tmp_path / "new.h5").stderr
    assert not (tmp_path / "new.h5").exists()


def test_info(store, hdf5):
    lines = [line.split() for line in run_command("info", store).stdout.splitlines()]
    assert ["nested/"] in lines
    assert any(line[:5] == ["tokens", "int64", "1003", "x", "64"] for line in lines)
    facts = json.loads(run_command("info", store, "--json").stdout)
    x = facts["arrays"]["x"]
    assert (x["shape"], x["chunks"], x["shards"]) == ([1003, 4, 8], [10, 4, 8], [100, 4, 8])
    assert x["nbytes"] == 1003 * 128 < x["stored_bytes"]
    facts = json.loads(run_command("info", hdf5, "--json").stdout)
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
    result = run_command("convert", hdf5, target, *flags)
    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr


def test_info_lists_links_and_what_cannot_be_read_beside_the_rest(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file[b"caf\xe9"], file["link"] = [b"caf\xe9"], h5py.ExternalLink("gone.h5", "/x")
        add_unknown_filter(file, "odd")
    facts = json.loads(run_command("info", tmp_path / "in.h5", "--json").stdout)
    assert (set(facts["arrays"]), set(facts["unreadable"])) == ({"caf\udce9"}, {"/odd"})
    output = run_command("info", tmp_path / "in.h5").stdout
    assert "caf\\xe9  " in output
    assert "/link: external link to /x in gone.h5, which leads nowhere" in output


def test_there_and_back(hdf5, tmp_path, target):
    assert run_command("convert", hdf5, target).exit_code == 0
    for arguments, word in (
        (["verify", target], "is intact"),
        (["verify", target, hdf5], "matches"),
        (["export", target, tmp_path / "back.h5"], "Exported 3 datasets"),
        (["verify", target, "--source", tmp_path / "back.h5"], "matches"),
    ):
        result = run_command(*arguments)
        assert (result.exit_code, result.stdout.count("\n")) == (0, 1)
        assert word in result.stdout
    (target / "id/c/0").unlink()
    result = run_command("verify", target)
    assert (result.exit_code, "id/c/0 is missing" in result.stdout) == (1, True)


def test_several_sources_need_concat(tmp_path, target):
    parts = [write_hdf5(tmp_path / f"part{n}.h5", {"x": [n]}) for n in (10, 2)]
    result = run_command("convert", *parts, target)
    assert (result.exit_code, "--concat" in result.stderr) == (2, True)
    assert run_command("convert", *parts, target, "--concat").exit_code == 0
    assert read_with_zarr(target, "x").tolist() == [2, 10]
    assert run_command("verify", target, *parts).exit_code == 0


def test_skip_unreadable_prints_what_it_left(tmp_path, target):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        add_unknown_filter(file, "odd")
    result = run_command("convert", tmp_path / "in.h5", target)
    assert (result.exit_code, "--skip-unreadable" in result.stderr) == (1, True)
    assert (
        "Left out /odd: "
        in run_command("convert", tmp_path / "in.h5", target, "--skip-unreadable").stdout
    )
    assert "left out /odd: " in run_command("info", target).stdout


def test_a_missing_source(tmp_path):
    result = run_command("info", tmp_path / "gone.h5")
    assert (result.exit_code, result.stderr) == (
        1,
        f"Error: {tmp_path}/gone.h5 does not exist. Check the path.\n",
    )
