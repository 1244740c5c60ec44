"""Every HDF5 type goes there and back, and is of use on the way."""

import ctypes
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
import zarr
from h5py import h5a, h5d, h5s, h5t

import chunkflow
from chunkflow.formats.hdf5.library import DEFAULT, call, open_with
from tests.helpers import assert_same, joined, read_with_tensorstore, read_with_zarr, record_of
from tests.oracle import there_and_back

TEXT, RAGGED = h5py.string_dtype(), h5py.vlen_dtype("i2")
COLOUR = h5py.enum_dtype({"red": 1, "grün": 300}, ">i2")


def objects(*items, dtype):
    return np.fromiter(items, dtype)


def records():
    inner = np.dtype({"names": ["colour", "m/s"], "formats": [COLOUR, ">f4"], "offsets": [0, 4]})
    layout = [("name", TEXT), ("v", "f8", (8,)), ("m", ">i2", (5, 5)), ("pair", inner, (2,))]
    values = np.zeros(3, [*layout, ("steps", RAGGED), ("..", "S3")])
    values["name"], values[".."] = ["a", "", "é" * 40], [b"x", b"", b"\xff\x01"]
    values["v"], values["m"] = np.arange(24).reshape(3, 8), np.arange(75).reshape(3, 5, 5)
    values["pair"]["colour"], values["pair"]["m/s"] = 300, [[1, 2], [3, 4], [5, 6]]
    values["steps"] = objects(*(np.arange(n, dtype="i2") for n in (2, 1, 4)), dtype=object)
    return values


VALUES = {
    "long double": np.arange(3, dtype=np.longdouble) / 3,
    "long complex": np.arange(3, dtype=np.clongdouble) / 3j,
    "enum": np.array([1, 300, 7], COLOUR),
    "opaque": np.array([b"\0a\0", b"xyz", b"\0\0\0"], "V3"),
    "dates": np.array(["2020-01-01", "NaT", "1900-01-01"], "M8[s]").view(
        h5py.opaque_dtype("M8[s]")
    ),
    "latin": objects(b"caf\xe9", b"", b"ok", dtype=h5py.string_dtype("ascii")),
    "ragged": objects(*(np.arange(n, dtype="i2") for n in (3, 0, 1)), dtype=RAGGED),
    "ragged records": objects(
        *(np.ones(n, "i1,f8") for n in (3, 2, 1)), dtype=h5py.vlen_dtype(np.dtype("i1,f8"))
    ),
    "padded": np.ones(3, {"names": ["b", "a"], "formats": [">i2", "f8"], "offsets": [17, 2]}),
    "records": records(),
}


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as opened:
        yield opened


def finished(file, **options):
    path = Path(file.filename)
    file.close()
    return there_and_back(path, **options)


@pytest.mark.parametrize("name", VALUES)
def test_as_datasets_and_attributes_of_every_shape(file, name):
    values = VALUES[name]
    grid = np.stack([values, values[::-1]]).astype(values.dtype)
    for label, own in (("rows", values), ("grid", grid), ("none", values[:0])):
        file.create_dataset(label, data=own, dtype=values.dtype)
        file.attrs.create(label, own, dtype=values.dtype)
    file.create_dataset("chunked", data=grid, dtype=values.dtype, chunks=(1, 2), compression="gzip")
    file.create_dataset("scalar", (), values.dtype)[()] = values[0]
    file.create_dataset("unwritten", (2,), values.dtype)
    file["null"] = file.attrs["null"] = h5py.Empty(values.dtype)
    store = finished(file, chunks=2)
    for document in store.rglob("zarr.json"):
        json.loads(document.read_bytes(), parse_constant=pytest.fail)
    for group in xarray.open_groups(store, engine="zarr").values():
        group.load()
    chunkflow.open_datatree(store).load()


def test_fields_are_plain_arrays_and_columns(file):
    file["t"] = values = records()
    store = finished(file)
    assert_same(read_with_tensorstore(store, "t/m"), values["m"])
    assert_same(read_with_tensorstore(store, "t/pair/m%2Fs"), values["pair"]["m/s"])
    assert read_with_zarr(store, "t/name").tolist() == values["name"].tolist()
    assert np.frombuffer(read_with_zarr(store, "t/steps")[2], "<i2").tolist() == [0, 1, 2, 3]
    record = record_of(store, "t/pair/colour")
    assert record["hdf5"]["enum"] == {"red": 1, "grün": 300}
    for source in (store, store.with_name("in.h5")):
        ds = chunkflow.open_dataset(source, group="t")
        assert ds.columns == ["name", "v", "m", "pair/colour", "pair/m%2Fs", "steps", ".."]
        lazy = {name: ds[name][::-1].compute()[::-1] for name in ds.columns}
        for batch in (ds.take([0, 1, 2]), joined(ds.batches(2)), ds.partitions(1)[0].load(), lazy):
            for name in ("name", "v", "m", ".."):
                assert_same(batch[name], values[name])
            assert [steps.tolist() for steps in batch["steps"]] == [[0, 1], [0], [0, 1, 2, 3]]


def test_attributes_read_naturally_and_come_back(file):
    for name in ("enum", "opaque", "ragged", "padded", "long double", "latin"):
        file.attrs[name] = VALUES[name]
    file.attrs["large"] = np.arange(5000) / 7
    store = finished(file)
    shown = zarr.open_group(store, mode="r").attrs
    assert (shown["enum"], shown["opaque"][0]) == ([1, 300, 7], "006100")
    assert (shown["ragged"], shown["padded"]) == (
        [[0, 1, 2], [], [0]],
        {"b": [1] * 3, "a": [1] * 3},
    )
    found = chunkflow.open_datatree(store).attrs
    assert found["latin"].tolist() == ["caf\udce9", "", "ok"]
    assert (found["long double"] == VALUES["long double"]).all()
    assert (found["padded"]["a"].tolist(), found["ragged"][0].dtype) == ([1, 1, 1], "i2")


def test_an_attribute_beyond_the_old_format(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w", libver="latest") as file:
        file.attrs["large"] = np.arange(100_000) / 7
    there_and_back(tmp_path / "in.h5")


def changed(base, **settings):
    stored = base.copy()
    for name, value in settings.items():
        getattr(stored, f"set_{name}")(*np.atleast_1d(value).tolist())
    return stored


def tagged():
    stored = h5t.create(h5t.OPAQUE, 4)
    stored.set_tag(b"a tag")
    return stored


def write_raw(file, stored, content):
    """Write the very bytes as a dataset and an attribute, both named x."""
    raw = np.frombuffer(content, f"V{stored.get_size()}").copy()
    space = h5s.create_simple(raw.shape)
    h5d.create(file.id, b"x", stored, space).write(h5s.ALL, h5s.ALL, raw, stored)
    h5a.create(file["x"].id, b"x", stored, space).write(raw, stored)


BFLOAT16 = changed(h5t.IEEE_F32LE, fields=(15, 7, 8, 0, 7), precision=16, size=2)
RAW = {
    "int128": (changed(h5t.STD_I64BE, size=16, precision=128), bytes(range(32)), None),
    "time": (h5t.UNIX_D32BE, bytes(range(8)), None),
    "tagged": (tagged(), bytes(range(8)), None),
    "int24": (changed(h5t.STD_I32BE, size=3), b"\xff\xff\xfe\0\1\0", [-2, 256]),
    "bitfield": (h5t.STD_B16BE, b"\1\2\xff\0", [258, 65280]),
    "bfloat16": (BFLOAT16, b"\x80\x3f\x00\xff", [1, -(2.0**127)]),
    "spaces": (changed(h5t.FORTRAN_S1, size=4), b"ab  a\0b ", [b"ab", b"a\0b"]),
    "terminated": (changed(h5t.C_S1, size=4), b"ab\0Xfull", [b"ab", b"full"]),
}


@pytest.mark.parametrize(("stored", "content", "values"), RAW.values(), ids=RAW)
def test_types_that_numpy_lacks_keep_their_bytes(file, stored, content, values):
    write_raw(file, stored, content)
    store = finished(file)
    found = chunkflow.open_dataset(store).take([0, 1])["x"]
    if values is None:
        assert found.tobytes() == read_with_tensorstore(store, "x").tobytes() == content
    else:
        assert found.tolist() == values
    with h5py.File(store.with_name("back.h5")) as copy:
        raw = np.zeros((2, 2), f"V{stored.get_size()}")
        copy["x"].id.read(h5s.ALL, h5s.ALL, raw[0], stored)
        copy["x"].attrs.get_id("x").read(raw[1], stored)
    assert raw.tobytes() == content * 2


def test_array_types(file):
    values = np.arange(24, dtype=">f4").reshape(2, 3, 4)
    file.create_dataset("x", (2,), (">f4", (3, 4)))[...] = values
    file.create_dataset("text", (2,), (TEXT, (2,)))[...] = np.array([["a", "b"], ["c", ""]], TEXT)
    file.attrs.create("x", values, dtype=(">f4", (3, 4)))
    store = finished(file, chunks={"x": (1, 2, 2), "text": (1, 1)})
    assert_same(read_with_zarr(store, "x"), values)
    assert read_with_zarr(store, "text").tolist() == [["a", "b"], ["c", ""]]


def test_ragged_types_that_h5py_misreads(file):
    """Ragged big-endian numbers, in ragged items. The rows are [[1, 2], [3]] and []."""
    numbers = np.array([1, 2, 3], ">i4")
    inner = np.array([2, numbers.ctypes.data, 1, numbers[2:].ctypes.data], np.uintp)
    outer = np.array([2, inner.ctypes.data, 0, 0], np.uintp)
    stored = h5t.vlen_create(h5t.vlen_create(h5t.STD_I32BE))
    dataset = h5d.create(file.id, b"x", stored, h5s.create_simple((2,)))
    call("H5Dwrite", dataset, stored, DEFAULT, DEFAULT, DEFAULT, outer)
    store = finished(file)
    for source in (store, store.with_name("back.h5")):
        rows = chunkflow.open_dataset(source).take([0, 1])["x"]
        assert [[item.tolist() for item in row] for row in rows] == [[[1, 2], [3]], []]


def test_references(file):
    x = file.create_dataset("g/x", data=np.arange(20).reshape(4, 5))
    file["objects"] = objects(x.ref, h5py.Reference(), file.ref, dtype=h5py.ref_dtype)
    mask = x[()] % 7 == 0
    regions = [
        x.regionref[1:3, ::2],
        x.regionref[mask],
        x.regionref[[0, 1, 3], :],
        x.regionref[...],
    ]
    file["regions"] = objects(*regions, h5py.RegionReference(), dtype=h5py.regionref_dtype)
    file["records"] = np.array([(x.ref, 1)], [("to", h5py.ref_dtype), ("n", "i1")])
    x.attrs.update(own=x.ref, part=regions[0])
    store = finished(file)
    assert read_with_zarr(store, "objects").tolist() == ["/g/x", "", "/"]
    assert json.loads(read_with_zarr(store, "regions")[1])["points"] == [[0, 0], [1, 2], [2, 4]]
    assert zarr.open_array(store, path="g/x", mode="r").attrs["own"] == "/g/x"


def test_references_of_hdf5_1_12(file):
    x = file.create_dataset("x", data=np.arange(9))
    x.attrs["unit"] = "m"
    library = ctypes.CDLL(h5py.defs.__file__)
    stored = open_with("H5Tcopy", ctypes.c_int64.in_dll(library, "H5T_STD_REF_g"))
    space, made = x.id.get_space(), np.zeros(4, "V64")
    space.select_hyperslab((2,), (3,))
    call("H5Rcreate_object", file.id, b"x", DEFAULT, made[0:])
    call("H5Rcreate_region", file.id, b"x", space, DEFAULT, made[1:])
    call("H5Rcreate_attr", file.id, b"x", b"unit", DEFAULT, made[2:])
    dataset = h5d.create(file.id, b"new", stored, h5s.create_simple((4,)))
    call("H5Dwrite", dataset, stored, DEFAULT, DEFAULT, DEFAULT, made)
    for number in range(3):
        call("H5Rdestroy", made[number:])
    plain, region, attribute, null = read_with_zarr(finished(file), "new")
    assert (plain, null, json.loads(attribute)) == ("/x", "", {"path": "/x", "attribute": "unit"})
    assert json.loads(region)["hyperslab"]["start"] == [2]


def test_named_types_keep_their_users_and_attributes(file):
    file["types/point"] = np.dtype("f4,f4")
    point = file["types/point"]
    point.attrs["unit"] = "m"
    file.create_dataset("a", data=np.ones(2, "f4,f4"), dtype=point)
    file.attrs.create("origin", np.zeros((), "f4,f4"), dtype=point)
    with h5py.File(finished(file).with_name("back.h5")) as copy:
        assert copy.attrs.get_id("origin").get_type().committed()


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (">f4", -np.nan),
        ("c8", 1 + 2j),
        ("S3", b"no"),
        (TEXT, "none"),
        (np.longdouble, 1.5),
        ("i2,f4", (1, 2)),
        ([("v", "i1", (2,))], ([1, 2],)),
    ],
)
def test_fill_values_and_maximum_shapes(file, dtype, fill):
    fill = fill if dtype is TEXT else np.array(fill, dtype)[()]
    dataset = file.create_dataset("x", (90,), dtype, chunks=(10,), maxshape=(200,), fillvalue=fill)
    dataset[15] = np.zeros((), dtype) if dtype is not TEXT else "a"
    expected = dataset[0]
    store = finished(file, chunks=5, shards=10)
    if dtype is TEXT:
        assert read_with_zarr(store, "x")[[0, 14, 15]].tolist() == ["none", "none", "a"]
    with h5py.File(store.with_name("back.h5"), "a") as copy:
        copy["x"].resize((200,))
        assert repr(copy["x"][199]) == repr(expected)


def test_creation_order_and_comments(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w", track_order=True) as file:
        for name in "zam":
            file[name] = file.attrs[name] = [1]
        call("H5Oset_comment", file["a"].id, b"a comment")
        group = file.create_group("g", track_order=True)
        file["late"], file["type"] = [2], np.dtype("i1")
        group["link"], group["first"] = file["late"], 1
        group.create_dataset("user", (), file["type"])
    store = there_and_back(tmp_path / "in.h5")
    assert chunkflow.open_dataset(store).columns == [*"zam", "late"]
    with h5py.File(tmp_path / "back.h5") as copy:
        assert (list(copy), list(copy.attrs)) == ([*"zamg", "late", "type"], list("zam"))
        assert list(copy["g"]) == ["link", "first", "user"]
        assert copy.id.get_comment(b"a") == b"a comment"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpy_types_that_hdf5_has_no_word_for(tmp_path, target, save):
    table = np.array([("é", 1.5, (1, 2))], [("name", "U2"), ("g", "g"), ("pair", ">i2", (2,))])
    save(tmp_path / "in.npz", table=table, day=np.array(["2020-01-01"], "M8[D]"))
    chunkflow.convert(tmp_path / "in.npz", target)
    assert chunkflow.verify(target, tmp_path / "in.npz").problems == []
    with h5py.File(chunkflow.export(target, tmp_path / "out.h5").target) as file:
        (row,) = file["table"]
        assert (row["name"], row["g"], row["pair"].tolist()) == ("é".encode(), 1.5, [1, 2])
        assert file["day"][0] == np.datetime64("2020-01-01")
