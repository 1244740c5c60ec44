"""Files of very many small things: packed, or gathered into columns."""

import h5py
import numpy as np
import pytest
import zarr
from click.testing import CliRunner

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.cli.main import main
from tests.helpers import (
    assert_same,
    flip,
    forget_stamps,
    joined,
    read_with_zarr,
    shard_files,
    write_hdf5,
)

LENGTHS = {0: 5, 1: 3, 2: 0, 10: 4}


@pytest.fixture
def many(tmp_path):
    with h5py.File(path := tmp_path / "many.h5", "w", track_order=True) as file:
        for number in reversed(range(260)):
            file[f"g{number}/x"], file[f"g{number}/s"] = np.full((2, 3), number), f"é{number}"
            file[f"g{number}"].attrs["n"] = np.int8(number % 100)
        file["g7/large"] = np.arange(100_000)
        file["table"] = np.rec.fromarrays([[1, 2], [b"a", b"b"]])
        file["soft"], file["hard"], file["to"] = (
            h5py.SoftLink("/nowhere"),
            file["g3/x"],
            file["g4"].ref,
        )
        file.create_dataset("filled", (9,), "f4", fillvalue=3, chunks=(2,), compression="gzip")[
            0
        ] = 1
    return path


@pytest.mark.slow
def test_a_packed_store_has_few_files_and_loses_nothing(many, target, tmp_path):
    plan = repr(chunkflow.convert(many, target, dry_run=True))
    assert "in 1,312 files" in plan
    assert "--pack" in plan
    report = chunkflow.convert(many, target, pack=True)
    assert (report.files, list(report.dangling)) == (9, ["/soft"])
    assert "525 arrays" in repr(report)
    assert chunkflow.verify(target, many).problems == []
    assert_same(read_with_zarr(target, "g7/large"), np.arange(100_000))
    assert chunkflow.open_dataset(target, "g9").take([1])["x"].tolist() == [[9, 9, 9]]
    chunkflow.export(target, back := tmp_path / "back.h5")
    with h5py.File(back, "r+") as file, h5py.File(many) as original:
        assert (list(file), file["filled"].fillvalue) == (list(original), 3)
        assert file["hard"] == file["g3/x"]
        file["g5/x"][0, 0] = -1
    assert chunkflow.verify(target, back).problems == ["/g5/x differs in 1 value, first in row 0."]
    flip(shard_files(target / "chunkflow.pack/values")[0], 40)
    assert "damaged" in chunkflow.verify(target).problems[0]
    with pytest.raises(ChunkflowError, match="is packed"):
        chunkflow.save(1, target)


@pytest.mark.slow
def test_one_damaged_array_does_not_take_the_pack_with_it(many, target):
    with h5py.File(many) as file:
        offset = file["filled"].id.get_chunk_info(0).byte_offset
    flip(many, offset + 4)
    assert list(chunkflow.convert(many, target, pack=True, skip_unreadable=True).skipped) == [
        "/filled"
    ]
    assert chunkflow.verify(target, many).problems == []


@pytest.mark.filterwarnings("ignore")  # zarr-python's, of types without a specification
@pytest.mark.parametrize(
    ("row", "text"),
    [
        (0, "[[1]]"),
        (0, "no JSON"),
        (0, '[["x", []]]'),
        (0, "[[1, {}]]"),
        (0, '[["x", {"dtype": "<i8", "shape": ["1"]}]]'),
        (0, '[["x", {"dtype": "<i8", "shape": [2]}]]'),
        (1, "{}"),
        (1, '{"members": {"x": null}, "orders": {}}'),
    ],
)
def test_a_malformed_row_of_a_pack_is_named(tmp_path, target, row, text):
    chunkflow.convert(write_hdf5(tmp_path / "in.h5", {"x": [1]}), target, pack=True)
    forget_stamps(target)
    zarr.open_array(target / "chunkflow.pack/index")[row : row + 1] = np.array([text])
    for read in (chunkflow.load, lambda store: chunkflow.open_dataset(store).take([0])):
        with pytest.raises(ChunkflowError, match=r"pack is malformed.*Restore it"):
            read(target)


@pytest.fixture
def demos(tmp_path):
    with h5py.File(path := tmp_path / "demos.h5", "w") as file:
        for number, length in LENGTHS.items():
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/state"], demo["done"] = np.full((length, 2), number), np.arange(length)
            demo["success"], demo.attrs["num_samples"] = number > 0, length
        file["best"] = file["data/demo_1"]  # the shorter path makes that one the link
        file["mask/train"] = [b"demo_0"]
    return path


def test_episodes_are_joined_and_no_sequence_crosses_one(demos, target, tmp_path):
    words = ["convert", demos, target, "--gather", "data/demo_*", "--gather-as", "episodes"]
    assert CliRunner().invoke(main, list(map(str, words))).exit_code == 0
    assert chunkflow.verify(target, demos).problems == []
    assert (
        chunkflow.open_dataset(target, "data").take(slice(None))["episode"].tolist()
        == [0] * 5 + [1] * 3 + [3] * 4
    )
    assert chunkflow.open_datatree(target)["data/episode"].attrs["episode_names"] == [
        f"demo_{n}" for n in LENGTHS
    ]
    part = chunkflow.convert(target, tmp_path / "part.zarr", include="data/obs").target
    assert all(chunkflow.verify(part, source).ok for source in (demos, target))
    for source, copies in (
        (target, 1),
        (part, 1),
        ([target, chunkflow.convert(target, tmp_path / "z").target], 2),
    ):
        runs = joined(chunkflow.open_dataset(source, "data/obs").sequences(3).batches(4))["state"]
        assert runs[:, :, 0].tolist() == [[n] * 3 for n in (0, 0, 0, 1, 10, 10)] * copies


@pytest.mark.parametrize("pack", [False, True])
def test_the_mark_of_episodes_is_no_attribute(demos, tmp_path, pack):
    options = {"gather": "data/demo_*", "gather_as": "episodes", "include": "data/demo_0"}
    stores = [chunkflow.convert(demos, tmp_path / n, pack=pack, **options).target for n in "ab"]
    if not pack:
        chunkflow.set_attrs(stores[0], {"episode_names": 7}, "data/episode")
    assert chunkflow.load(stores, "data/episode").tolist() == [0] * 5 + [1] * 5
    assert len(chunkflow.open_dataset(stores, "data/obs").sequences(5)) == 2
    exported = chunkflow.export(stores[1], tmp_path / "b.h5").target
    with pytest.raises(ChunkflowError, match="a column of gathered episodes"):
        chunkflow.open_dataset([stores[0], exported], "data")


def test_episodes_stay_apart_in_parts_and_joins_of_stores(demos, tmp_path):
    options = {"gather": "data/demo_*", "gather_as": "episodes", "include": "data/demo_0"}
    stores = [chunkflow.convert(demos, tmp_path / name, **options).target for name in "ab"]
    both = chunkflow.convert(stores, tmp_path / "both").target
    for source in (both / "data", both / "data/obs", [store / "data/obs" for store in stores]):
        assert len(chunkflow.open_dataset(source).sequences(5)) == 2
    with pytest.raises(ChunkflowError, match="data/episode too"):
        chunkflow.Writer(both, "append", schema={"data/done": int})


@pytest.mark.slow
def test_each_group_becomes_a_row(demos, target, tmp_path):
    with pytest.raises(ChunkflowError, match="gather_as='episodes'"):
        chunkflow.convert(demos, target, gather="data/demo_*")
    with h5py.File(source := tmp_path / "samples.h5", "w") as file:
        for n in range(12):
            file[f"s{n}/image"], file[f"s{n}/label"], file[f"s{n}/name"] = (
                np.full((2, 2), n),
                n,
                "é" * n,
            )
            file[f"s{n}/box"] = np.array((n, 0.5), "i4,f4")
    chunkflow.convert(source, target, gather="s*", shuffle=True)
    assert chunkflow.verify(target, source).problems == []
    found = joined(chunkflow.open_dataset(target).batches(5))
    assert (
        found["label"].tolist()
        == found["image"][:, 1, 1].tolist()
        == found["group_number"].tolist()
        == list(map(len, found["name"]))
        == found["box/f0"].tolist()
    )
    chunkflow.export(target, tmp_path / "back.h5")
    assert chunkflow.load(tmp_path / "back.h5", "label").tolist() == list(range(12))
    for options, message in (
        ({"gather": "t*"}, "No group matches"),
        ({"gather_as": "episodes"}, "needs the groups"),
    ):
        with pytest.raises(ChunkflowError, match=message):
            chunkflow.convert(source, tmp_path / "other.zarr", **options)
