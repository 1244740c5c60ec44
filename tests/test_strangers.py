"""A file from a stranger reads nothing but its own folder, and writes nothing but the target."""

import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.store.spec import names
from tests.helpers import add_unknown_filter, reseal, run_command, snapshot, write_hdf5

SECRET = np.arange(4, dtype="i2") + 7


def add_link(file, name):
    file["x"] = h5py.ExternalLink(f"{name}.h5", "x")


def add_storage(file, name):
    file.create_dataset("x", (4,), "i2", external=[(f"{name}.bin", 0, 8)])


def add_virtual(file, name):
    layout = h5py.VirtualLayout((4,), "i2")
    layout[:] = h5py.VirtualSource(f"{name}.h5", "x", (4,))
    file.create_virtual_dataset("x", layout)


def through(outer, inner):
    def add(file, name):
        with h5py.File(Path(file.filename).with_name("middle.h5"), "w") as middle:
            inner(middle, name)
        outer(file, "middle")

    return add


WAYS = {
    "link": add_link,
    "storage": add_storage,
    "virtual": add_virtual,
    "link to storage": through(add_link, add_storage),
    "virtual of a link": through(add_virtual, add_link),
    "virtual of storage": through(add_virtual, add_storage),
}


@pytest.fixture
def download(tmp_path):
    """An empty folder, beside files that are not to be read."""
    write_hdf5(tmp_path / "secret.h5", {"x": SECRET})
    SECRET.tofile(tmp_path / "secret.bin")
    (tmp_path / "download").mkdir()
    return tmp_path / "download"


def write_source(folder, add, name):
    with h5py.File(write_hdf5(folder / "in.h5", {"y": SECRET * 0}), "a") as file:
        add(file, name)
    return folder / "in.h5"


@pytest.mark.parametrize("spelling", ["relative", "absolute", "symbolic link"])
@pytest.mark.parametrize("add", WAYS.values(), ids=WAYS)
def test_files_outside_the_folder_need_the_option(
    download, tmp_path, target, add, spelling, monkeypatch
):
    monkeypatch.chdir(download)
    (download / "up").symlink_to(tmp_path)
    name = {"relative": "..", "absolute": tmp_path, "symbolic link": "up"}[spelling]
    source = write_source(download, add, f"{name}/secret")
    with pytest.raises(ChunkflowError, match=r"/x: .*secret\.\w+ lies outside.*--allow-outside"):
        chunkflow.convert(source, target)
    assert list(chunkflow.convert(source, target, skip_unreadable=True).arrays) == ["y"]
    chunkflow.convert(source, target, overwrite=True, allow_outside=True)
    assert chunkflow.load(target, "x").tolist() == SECRET.tolist()


def copy_with_a_writer(source, **options):
    with chunkflow.Writer(source.with_name("copy.zarr")) as writer:
        writer.copy(source, "x", **options)
    return chunkflow.load(source.with_name("copy.zarr"), "x")


@pytest.mark.parametrize(
    "read",
    [
        lambda source, **options: chunkflow.open_dataset(source, **options)["x"].compute(),
        lambda source, **options: chunkflow.open_datatree(source, **options)["x"].values,
        lambda source, **options: chunkflow.load(source, **options)["x"],
        lambda source, **options: chunkflow.open_mapping(source, **options)["x"],
        copy_with_a_writer,
    ],
)
@pytest.mark.parametrize("add", [add_link, add_storage])
def test_every_reader_has_that_option(download, read, add):
    source = write_source(download, add, "../secret")
    with pytest.raises(ChunkflowError, match="allow_outside=True"):
        read(source)
    with pytest.raises(ChunkflowError, match="True or False"):
        read(source, allow_outside="no")
    assert read(source, allow_outside=True).tolist() == SECRET.tolist()


def test_every_command_has_it(download, target):
    source = write_source(download, add_link, "../secret")
    for command in (
        ("convert", source, target),
        ("verify", target, source),
        ("info", source),
        ("bench", source),
    ):
        assert "lies outside" in run_command(*command).output
        result = run_command(*command, "--allow-outside")
        assert (result.exit_code, "lies outside" in result.output) == (0, False)


def test_a_remote_file_stays_in_its_folder_too(bucket, download, tmp_path):
    write_source(download, add_link, "../secret")
    bucket.upload(tmp_path / "secret.h5")
    url = f"{bucket.upload(download)}/in.h5"
    with pytest.raises(ChunkflowError, match="lies outside"):
        chunkflow.load(url, **bucket.access)
    assert chunkflow.load(url, "x", allow_outside=True, **bucket.access).tolist() == SECRET.tolist()


@pytest.mark.parametrize("add", WAYS.values(), ids=WAYS)
def test_the_working_directory_is_never_searched(download, tmp_path, monkeypatch, add):
    write_hdf5(download / "secret.h5", {"x": -SECRET})
    (-SECRET).tofile(download / "secret.bin")
    source = write_source(download, add, "secret")
    (link := tmp_path / "links" / "in.h5").parent.mkdir()
    link.symlink_to(source)
    monkeypatch.chdir(tmp_path)
    if add is WAYS["virtual of storage"]:
        with pytest.raises(ChunkflowError, match=f"work in {download}"):
            chunkflow.load(source, "x")
    else:
        assert chunkflow.load(source, "x").tolist() == (-SECRET).tolist()
    if add in (add_virtual, WAYS["virtual of storage"]):
        with pytest.raises(ChunkflowError, match="work in"):
            chunkflow.load(link, "x")
        monkeypatch.chdir(download)
    assert chunkflow.load(link, "x").tolist() == (-SECRET).tolist()


def test_a_virtual_series_does_not_go_on_in_the_working_directory(download, tmp_path, monkeypatch):
    write_hdf5(download / "part0.h5", {"x": -SECRET})
    write_hdf5(tmp_path / "part1.h5", {"x": SECRET})
    with h5py.File(source := download / "in.h5", "w") as file:
        space = h5py.h5s.create_simple((0,), (h5py.h5s.UNLIMITED,))
        space.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (4,), (4,))
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_virtual(space, b"part%b.h5", b"x", h5py.h5s.create_simple((4,)))
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I16LE, space, properties)
    monkeypatch.chdir(download)
    assert chunkflow.load(source, "x").tolist() == (-SECRET).tolist()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ChunkflowError, match=r"part1\.h5; work in another folder"):
        chunkflow.load(source, "x")


@pytest.mark.parametrize("add", [add_link, add_virtual])
@pytest.mark.parametrize("is_known", [False, True])
def test_nor_does_a_virtual_source_behind_a_symbolic_link(
    download, tmp_path, monkeypatch, add, is_known
):
    (download / "a").mkdir(), (download / "b").mkdir()
    write_hdf5(download / "b/secret.h5", {"x": -SECRET})
    (download / "a/in.h5").symlink_to(write_source(download / "b", add, "secret"))
    with h5py.File(source := write_source(download, add_virtual, "a/in"), "a") as file:
        if is_known:  # by its own path, before the link is met
            file["first"] = h5py.ExternalLink("b/in.h5", "y")
    monkeypatch.chdir(download)
    assert chunkflow.load(source, "x").tolist() == (-SECRET).tolist()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ChunkflowError, match="work in another folder"):
        chunkflow.load(source, "x")
    with pytest.raises(ChunkflowError, match="work in another folder"):
        chunkflow.convert(source, tmp_path / "out.zarr")


@pytest.fixture
def theirs(store, download):
    return shutil.copytree(store, download / "theirs.zarr")


def mark(root):
    return root["attributes"]["_nc_chunkflow"]


def copies(root):
    return root["consolidated_metadata"]["metadata"]


FORGERIES = {
    "leftovers above": lambda root, _: mark(root).update(begun=["../../mine"]),
    "leftovers anywhere": lambda root, mine: mark(root).update(begun=[str(mine)]),
    "leftovers behind a link": lambda root, mine: mark(root).update(begun=["up/mine"]),
    "a document above": lambda root, _: (
        mark(root).update(settling=True),
        copies(root).update({"../../mine": copies(root)["nested"]}),
    ),
    "a name with steps": lambda root, _: copies(root)["x"]["attributes"].update(
        _nc_chunkflow='{"name": "../../../mine/x"}'
    ),
    "a member below a link": lambda root, mine: mark(root).update(
        members={
            "far": {"link": "external", "file": str(mine / "data.h5"), "target": "/"},
            "far/planted": {"link": "soft", "target": "/"},
        }
    ),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_store_changes_nothing_outside_the_target(theirs, download, tmp_path, forgery):
    (mine := tmp_path / "mine").mkdir()
    write_hdf5(mine / "data.h5", {"x": [1]})
    if "behind a link" in forgery:
        (theirs / "up").symlink_to(tmp_path)
    reseal(theirs, lambda root: FORGERIES[forgery](root, mine))
    before, refusals = snapshot(mine), 0
    for use in (
        lambda: chunkflow.convert(theirs, download / "out.zarr"),
        lambda: chunkflow.export(theirs, download / "out.h5"),
        lambda: chunkflow.set_attrs(theirs, {"a": 1}),
        lambda: chunkflow.save(1, theirs),
    ):
        try:
            use()
        except ChunkflowError:
            refusals += 1
    assert refusals >= 2
    assert snapshot(mine) == before


def test_on_windows_no_name_is_a_drive_a_device_or_a_step_up(monkeypatch):
    hostile = ["c:evil", ".. ", "NUL", "com1.txt", "a|b", "x."]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        keys = [names.escape(name, is_netcdf=False) for name in [*hostile, "console"]]
    assert keys == ["c%3Aevil", "..%20", "%4EUL", "%63om1.txt", "a%7Cb", "x%2E", "console"]


HOSTILE = "\x1b]0;title\x07\x9b2J\r\u202e<img src=x onerror=alert(1)>&$x$\nforged"


def test_names_and_attributes_stay_text(tmp_path, target):
    source = write_hdf5(tmp_path / "in.h5", {HOSTILE: [1, 2]})
    with h5py.File(source, "a") as file:
        file.attrs[HOSTILE], file["link"] = HOSTILE, h5py.SoftLink(HOSTILE + "?")
        add_unknown_filter(file, f"g/{HOSTILE}")
    ds = chunkflow.open_dataset(source, columns=HOSTILE)
    commands = [
        ("convert", source, target),
        ("convert", source, target, "--include", "nothing"),
        ("convert", source, target, "--skip-unreadable", "--dry-run"),
        ("convert", source, target, "--skip-unreadable"),
        ("info", source),
        ("info", source, "--json"),
        ("verify", target, source),
        ("export", target, tmp_path / "back.h5"),
        ("bench", source, "--columns", HOSTILE, "--label", HOSTILE),
    ]
    for text in [repr(ds), ds._repr_html_(), *(run_command(*c).output for c in commands)]:
        assert "title" in text
        assert text.replace("\n", "").isprintable()
        assert "\nforged" not in text
    page = ElementTree.fromstring(ds._repr_html_())
    assert not list(page.iter("img"))
    assert "".join(page.itertext()).count("<img src=x onerror=alert(1)>&$x$") == 3
