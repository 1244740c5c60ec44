"""Links, names, and data that lies in other files."""

import h5py
import numpy as np
import pytest
import xarray
import zarr
from h5py import ExternalLink, SoftLink

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import add_unknown_filter, flip, read_with_zarr, shard_files, write_hdf5
from tests.oracle import contents, there_and_back


@pytest.fixture
def linked(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", {"raw/x": [1, 2], "raw/y": [3, 4]}), "a") as file:
        file["view/hard"], file["view/soft"] = file["raw/x"], SoftLink("/raw/y")
        file["raw/near"], file["view/top"], file["also"] = SoftLink("./x"), file["/"], file["raw"]
        file["loop"], file["broken"] = SoftLink("/loop"), SoftLink("/nothing")
        file["far"] = ExternalLink("gone.h5", "/x")
    return tmp_path / "in.h5"


def test_links_are_kept_and_objects_stored_once(linked, target):
    assert len(shard_files(there_and_back(linked))) == 2
    report = chunkflow.convert(linked, target)
    assert (set(report.dangling), report.skipped) == ({"/loop", "/broken", "/far"}, {})
    assert "gone.h5" in str(report)


def test_columns_and_groups_are_found_through_links(linked, target):
    for source in (linked, chunkflow.convert(linked, target).target):
        ds = chunkflow.open_dataset(source, columns=["view/hard", "view/top/raw/near", "view/soft"])
        assert [values.tolist() for values in ds.take([0]).values()] == [[1], [1], [3]]
        assert chunkflow.open_dataset(source, group="raw").columns == ["x", "y"]
        assert chunkflow.open_datatree(source)["view/soft"].values.tolist() == [3, 4]
        for columns in (None, "far"):
            with pytest.raises(ChunkflowError, match=r"'far' \(its external link to /x in gone.h5"):
                chunkflow.open_dataset(source, columns=columns)


def test_a_selection_brings_what_its_links_lead_to(linked, tmp_path, target):
    chunkflow.convert(linked, target, include=["view/hard", "view/soft"])
    assert [read_with_zarr(target, f"view/{name}")[0] for name in ("hard", "soft")] == [1, 3]
    report = chunkflow.verify(target, linked)
    assert (report.ok, "include=['view/hard', 'view/soft']" in str(report)) == (True, True)
    chunkflow.convert(linked, target, exclude="also", overwrite=True)
    assert read_with_zarr(target, "raw/y").tolist() == [3, 4]


def test_a_group_of_a_store_opens_by_its_own_path(linked, target):
    chunkflow.convert(linked, target)
    assert chunkflow.open_dataset(target / "view", columns="soft").take([1])["soft"] == [4]


@pytest.fixture
def spread(tmp_path, monkeypatch):
    """A file with its values in others, seen from a folder that has wrong files of their names."""
    for folder, values in (
        (tmp_path / "decoy", np.zeros(4, "i2")),
        (tmp_path / "data", np.arange(4, dtype="i2")),
    ):
        (folder / "sub").mkdir(parents=True)
        values.tofile(folder / "raw.bin")
        for name in ("sub/linked.h5", "part.h5", "100%.h5"):
            write_hdf5(folder / name, {"g/x": values, "outside": values + 1})
    with h5py.File(folder / "sub/linked.h5", "a") as file:
        file["g/inner"], file["g/outer"] = SoftLink("/g/x"), SoftLink("/outside")
        file["g/on"] = ExternalLink("../part.h5", "outside")
    with h5py.File(folder / "in.h5", "w") as file:
        file["link"] = ExternalLink("sub/linked.h5", "/g")
        file.create_dataset("storage", (4,), "i2", external=[("raw.bin", 4, 4), ("raw.bin", 0, 4)])
        layout = h5py.VirtualLayout((3, 4), "i2")
        layout[0] = h5py.VirtualSource("part.h5", "g/x", (4,))
        layout[2] = h5py.VirtualSource("100%%.h5", "outside", (4,))
        file.create_virtual_dataset("virtual", layout, fillvalue=-1)
    monkeypatch.chdir(tmp_path / "decoy")
    return folder / "in.h5"


SPREAD = {
    "link/x": [0, 1, 2, 3],
    "link/outer": [1, 2, 3, 4],
    "link/on": [1, 2, 3, 4],
    "storage": [2, 3, 0, 1],
    "virtual": [[0, 1, 2, 3], [-1] * 4, [1, 2, 3, 4]],
}


def test_values_in_other_files_are_copied(spread, tmp_path, target):
    assert set(chunkflow.convert(spread, target).arrays) == set(SPREAD)
    assert chunkflow.verify(target, spread).problems == []
    spread.parent.rename(tmp_path / "away")
    with h5py.File(chunkflow.export(target, tmp_path / "back.h5").target) as file:
        for path, values in SPREAD.items():
            assert read_with_zarr(target, path).tolist() == file[path][()].tolist() == values
        assert file["link/inner"] == file["link/x"]


def test_other_files_are_found_beside_a_symbolic_link(spread, tmp_path, target):
    spread.symlink_to(spread.rename(tmp_path / "blob"))
    chunkflow.convert(spread, target)
    assert {path: read_with_zarr(target, path).tolist() for path in SPREAD} == SPREAD


@pytest.mark.parametrize(
    ("name", "harm", "path", "reason"),
    [
        ("part.h5", lambda path: path.unlink(), "/virtual", "g/x in part.h5 is missing"),
        ("part.h5", lambda path: write_hdf5(path, {"outside": [1]}), "/virtual", "is missing"),
        ("100%.h5", lambda path: write_hdf5(path, {"outside": [1]}), "/virtual", "smaller"),
        ("100%.h5", lambda path: path.write_text("?"), "/virtual", "damaged HDF5"),
        ("raw.bin", lambda path: path.unlink(), "/storage", "raw.bin is missing"),
        ("raw.bin", lambda path: path.write_bytes(b"12345"), "/storage", "truncated"),
        ("sub/linked.h5", lambda path: path.write_text("?"), "/link", "damaged HDF5"),
    ],
)
def test_missing_values_are_named_and_never_filled_in(spread, target, name, harm, path, reason):
    harm(spread.parent / name)
    with pytest.raises(ChunkflowError, match=f"{path}: .*{reason}"):
        chunkflow.convert(spread, target)
    with pytest.raises(ChunkflowError, match=reason):
        chunkflow.open_dataset(spread, columns=path)
    assert list(chunkflow.convert(spread, target, skip_unreadable=True).skipped) == [path]
    assert not (target / path[1:]).exists()


def test_a_target_may_not_contain_a_linked_file(spread):
    with pytest.raises(ChunkflowError, match=r"contains the source .*linked\.h5"):
        chunkflow.convert(spread, spread.parent / "sub", overwrite=True)


def test_what_cannot_be_read_is_listed_in_full_and_can_be_skipped(tmp_path, target):
    arrays = {"fine": np.arange(9), "torn": np.arange(3000), "rent": np.ones(3000, "i4,f4")}
    source = write_hdf5(tmp_path / "in.h5", arrays, compression="gzip")
    with h5py.File(source, "a") as file:
        offsets = [file[name].id.get_chunk_info(1).byte_offset for name in ("torn", "rent")]
        add_unknown_filter(file, "g/odd")
        add_unknown_filter(file, "g/vbz", 32020)
        file["g/z"] = file["g/vbz"]
        file.create_dataset("unfiltered", data=[7], compression=40_000, allow_unknown_filter=True)
    for offset in offsets:
        flip(source, offset + 20)
    with pytest.raises(ChunkflowError, match=r"(?s)/g/odd: .*40000.*/g/vbz: .*ont-vbz-hdf-plugin"):
        chunkflow.convert(source, target)
    assert not target.exists()
    with pytest.raises(ChunkflowError, match=r"(?s)/rent: .*damaged.*/torn: .*skip_unreadable"):
        chunkflow.convert(source, target, exclude="g")
    report = chunkflow.convert(source, target, exclude="g", skip_unreadable=True)
    assert (set(report.arrays), report.reused_shards) == ({"fine", "unfiltered"}, 2)
    report = chunkflow.convert(source, target, skip_unreadable=True, overwrite=True)
    assert set(report.skipped) == {"/g/odd", "/g/vbz", "/g/z", "/torn", "/rent"}
    assert zarr.open_group(target, mode="r").attrs["_nc_chunkflow"]["skipped"] == report.skipped
    assert len(shard_files(target)) == 2
    for later in (chunkflow.verify(target, source), chunkflow.export(target, tmp_path / "back.h5")):
        assert len(later.omissions) == 5
    assert chunkflow.verify(target, source)


KEPT = ["a b", " ", "a:0", "#refs#", "a?b;c", "100%", "%41", "a\nb", "c", "é", "x.zarr", "n" * 255]
ESCAPED = ["..", "...", "zarr.json", "ZARR.JSON.partial", ".zarray", "__x", "a\\b", "\\", "%5C"]
ESCAPED += ["A", "a", "a~2", "e\u0301", "n" * 300, "n" * 301, "é" * 130, b"caf\xe9", b"\xff%"]


def test_every_legal_name(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for number, name in enumerate(KEPT + ESCAPED):
            group = file.create_group(name)
            group[name], group.attrs[name] = [number], number
            file.require_group("links")[name] = SoftLink(f"/{KEPT[number % 9]}")
    store = there_and_back(tmp_path / "in.h5")
    keys = [path.name.lower() for path in store.iterdir()]
    assert len(set(keys)) == len(keys) == len(KEPT + ESCAPED) + 2
    for number, name in enumerate(KEPT[:9]):
        assert read_with_zarr(store, f"{name}/{name}") == [number]
    assert len(xarray.open_groups(store, engine="zarr")) == len(keys)
    assert len(chunkflow.open_datatree(store).children) == len(keys) - 1
    row = chunkflow.open_dataset(store).take([0])
    for number, name in enumerate(KEPT + ESCAPED):
        name = name if isinstance(name, str) else name.decode(errors="surrogateescape")
        assert row[f"{name}/{name}"] == [number]


def test_a_store_laid_out_again_loses_nothing(linked, tmp_path, target):
    with h5py.File(linked, "a") as file:
        file["a\\b"], file["null"] = np.ones(3, ">i2,S2"), h5py.Empty("f4")
    first = chunkflow.convert(linked, tmp_path / "first.zarr").target
    chunkflow.convert(first, target, chunks=1, compression="zstd")
    assert (
        chunkflow.verify(target, first).problems == chunkflow.verify(target, linked).problems == []
    )
    assert contents(chunkflow.export(target, tmp_path / "back.h5").target) == contents(linked)


def test_a_gap_in_a_series_of_virtual_sources_is_named(tmp_path, target):
    for number in (0, 1, 3):
        write_hdf5(tmp_path / f"p{number}.h5", {"x": np.full(4, number)})
    with h5py.File(tmp_path / "in.h5", "w") as file:
        space = h5py.h5s.create_simple((0,), (h5py.h5s.UNLIMITED,))
        space.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (4,), (4,))
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_virtual(space, b"p%b.h5", b"x", h5py.h5s.create_simple((4,)))
        h5py.h5d.create(file.id, b"v", h5py.h5t.STD_I64LE, space, properties)
    with pytest.raises(ChunkflowError, match=r"x in p2\.h5 is missing"):
        chunkflow.convert(tmp_path / "in.h5", target)
    (tmp_path / "p3.h5").rename(tmp_path / "p2.h5")
    chunkflow.convert(tmp_path / "in.h5", target)
    assert read_with_zarr(target, "v")[::4].tolist() == [0, 1, 3]


def test_files_that_link_to_each_other(tmp_path):
    for own, other in ("ab", "ba"):
        with h5py.File(write_hdf5(tmp_path / f"{own}.h5", {own: [1]}), "a") as file:
            file["next"] = ExternalLink(f"{other}.h5", "/")
    assert len(shard_files(there_and_back(tmp_path / "a.h5"))) == 2
